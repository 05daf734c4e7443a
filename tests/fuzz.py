"""Coverage-guided fuzzing with atheris: fuzz.py TARGET [libFuzzer options]"""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(include=["memfs_search"]):
    import memfs_search as m

SYNTAX = [
    *"-\n :#>|\"'[]{},`.\\猫の é",
    *("---\n", "key: ", "\n  ", "- ", "```", "\n# ", "](a.md)", "\\u00e9", "~~", "&amp;", "**", "\n|a|\n|---|\n"),
    *("2026-03-14", "March 4", "camelCase", "C++", "kestrel", " der ", "1,200", "v7", "IT", "x" * 150, "Gx7" * 70),
]
PIECES = dict(zip([*range(32), *range(0x80, 0xA0), 0xFFFD], SYNTAX * 2)) | dict(zip(b"ABCDEFGHIJKL", SYNTAX[-12:]))


def as_text(data):
    """Some bytes become pieces of syntax, since coverage cannot see into regular expressions."""
    return data.decode("utf-8", "replace").translate(PIECES)


@contextlib.contextmanager
def indexed(text):
    tables = m.Tables(":memory:")
    writer = m.Writer(tables)
    with contextlib.closing(tables.db), contextlib.closing(writer.helper):
        tables.begin()
        for path, content in (("a.md", text), ("b.md", "The kestrels nest in C++.")):
            description = m.describe_note(path, content)
            writer.store(description.note, m.passages_in(content, description), content, core_layout="")
        writer.flush()
        yield m.Scope("/memory", tables, tables)


def frontmatter(data):
    text = f"---\n{as_text(data)}\n---\nbody"
    _, body_start = m.split_frontmatter(text)
    assert text[body_start:].endswith("body")
    m.describe_note("a.md", text).note.description.encode()


def passages(data):
    text = as_text(data)
    assert "".join(passage.text for passage in m.cut_passages(m.cut_blocks(text))) == text.rstrip() + "\n"
    lines = text.split("\n")
    for passage in m.passages_in(text, m.describe_note("a.md", text))[1:]:
        assert len(passage.text) <= m.MAX_PASSAGE_CHARS and any(m.split_evidence(passage))
        assert passage.text.partition("\n")[0].strip() in lines[passage.line - 1] or m.LEFT_OUT in passage.text


def query(data):
    text = as_text(data)
    half = len(text) // 2
    arguments = {"query": text[half:][:900], "also": text[:half][::-1][:900], "max_chars": 1000 + len(data)}
    with indexed(text) as scope, contextlib.suppress(m.MemfsError):
        request = m.parse_request(arguments)
        report, reply = m.fit(m.answer_in(scope, request, ()), request.max_chars, m.to_answer)
        assert len(reply) <= request.max_chars and "\x1b" not in reply
        for result in report.results:
            assert 1 <= getattr(result, "line", 1) <= text.count("\n") + 1


def exact(data):
    """The index must find what a plain scan finds."""
    text = as_text(data[2:])
    start, size = data[:2].ljust(2)
    literal = m.caseless(text[start : start + size].partition("\n")[0])
    if literal.strip():
        with indexed(text) as scope:
            report = m.answer_in(scope, m.Request(query=literal, exact=True, max_chars=10**6), ())(10**6)
        found = [line.line for result in report.results if result.path == "a.md" for line in result.lines]
        assert found == [number for number, line in enumerate(m.caseless(text).split("\n"), 1) if literal in line]


def removals(data):
    old, _, new = as_text(data).partition("@")
    lines = old.split("\n")
    for hunk in m.find_hunks(old, new):
        for passage in m.lost_passages(hunk, set(), set()):
            for number, line in enumerate(passage.text.rstrip("\n").split("\n"), passage.line):
                assert line.rstrip() in lines[number - 1] or m.LEFT_OUT in line


def request(data):
    with contextlib.suppress(m.MemfsError):
        m.parse_request(m.slash_options(as_text(data)).arguments)
    name = list(m.ARGUMENTS)[len(data) % len(m.ARGUMENTS)]
    for value in (as_text(data), json.dumps(as_text(data))):
        with contextlib.suppress(m.MemfsError):
            parsed = m.parse_request(m.parse_json(f'{{"query": "x", "{name}": {value}}}'.encode(), "It"))
            with indexed("tea") as scope:
                assert m.answer_in(m.filtered(scope, parsed), parsed, ())(1000).total <= 2


if __name__ == "__main__":
    targets = {target.__name__: target for target in (frontmatter, passages, query, exact, removals, request)}
    atheris.Setup(sys.argv, targets[sys.argv.pop(1)])
    atheris.Fuzz()
