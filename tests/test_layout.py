"""The script reads from top to bottom, as its docstring says."""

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
        below &= vars(memfs_search).keys()  # From Python 3.12 on, a comprehension's variables are listed too.


def test_every_argument_is_a_field_of_the_request():
    assert set(memfs_search.ARGUMENTS) == set(memfs_search.Request._fields)


def test_only_the_index_writes_sql_for_its_tables():
    tables = "|".join(re.findall(r"CREATE (?:VIRTUAL )?(?:TABLE|VIEW) (\w+)", memfs_search.SCHEMA))
    assert [title for title, code in SECTIONS.items() if re.search(rf"(?:FROM|INTO) (?:{tables})\b", code)] == [
        "5. Index"
    ]
