"""The script reads from top to bottom, as its docstring says."""

import ast
import re
import symtable

import memfs_search
from support import SCRIPT

SOURCE = SCRIPT.read_text("utf-8")
_, *BANNERS_AND_CODE = re.split(r"(?m)^# ==== (\d+\. .*?) =+$", SOURCE)
SECTIONS = dict(zip(BANNERS_AND_CODE[::2], BANNERS_AND_CODE[1::2]))


def scope_of(code):
    return symtable.symtable(code, "section", "exec")


def globals_used(scope):
    own = {symbol.get_name() for symbol in scope.get_symbols() if symbol.is_global() and symbol.is_referenced()}
    return own.union(*map(globals_used, scope.get_children()))


def test_the_docstring_lists_every_section():
    listed = re.findall(r"(?m)^ +(\d+) (.+?)  ", memfs_search.__doc__)
    assert [f"{number}. {title}" for number, title in listed] == list(SECTIONS)


def test_a_section_uses_only_those_above_it():
    below = set()
    for title, code in reversed(SECTIONS.items()):
        assert not globals_used(scope_of(code)) & below, title
        below |= {symbol.get_name() for symbol in scope_of(code).get_symbols() if symbol.is_assigned()}


def test_no_function_needs_scrolling():
    functions = [node for node in ast.walk(ast.parse(SOURCE)) if isinstance(node, ast.FunctionDef)]
    assert [node.name for node in functions if node.end_lineno - node.lineno >= 40] == []
