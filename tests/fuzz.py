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
    writer = m.Writer(m.Tables())
    with contextlib.closing(writer.tables.db):
        for note in (m.parse_note("a.md", text), m.parse_note("b.md", "The kestrels nest in C++.")):
            writer.store(note, list(m.cut_pages(note)))
        writer.commit()
        yield m.Scope("/memory", writer.tables, None, writer.tables)


def frontmatter(data):
    text = f"---\n{as_text(data)}\n---\nbody"
    _, body_start = m.split_frontmatter(text)
    assert text[body_start:].endswith("body")
    m.parse_note("a.md", text).description.encode()


def passages(data):
    text = as_text(data)
    pages = list(m.analyse_pages(list(m.cut_pages(m.parse_note("a.md", text))), m.Analyser()))
    assert "".join(page.text[page.cuts[page.start if page.number else 0] :] for page in pages) == text
    for page in pages:
        assert [at for passage in m.cut_passages(page) for at in passage] == list(m.body_of(page))
        assert len(page.token_cuts) == 2 * len(page.kinds)


def query(data):
    text = as_text(data)
    half = len(text) // 2
    arguments = {"query": text[half:][:900], "also": text[:half][::-1][:900], "max_chars": 1000 + len(data)}
    with indexed(text) as scope, contextlib.suppress(m.MemfsError):
        request = m.parse_request(arguments)
        report, reply = m.fit(m.answer_in(scope, request, ()), request.max_chars, m.to_answer)
        assert len(reply) <= request.max_chars and "\x1b" not in reply
        for result in report.results:
            assert 1 <= result.line <= text.count("\n") + 1 and len(result.snippet) <= m.MAX_SNIPPET_CHARS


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
    lines = [*("-" + line for line in old.split("\n")), *("+" + line for line in new.split("\n"))]
    patch = "\n".join(["diff --git a/a.md b/a.md\nindex 1..2 100644\n--- a/a.md\n+++ b/a.md\n@@ -3,1 +3,1 @@", *lines])
    [hunk] = m.parse_hunks(patch.encode())
    for removal in m.find_removals([m.Patch("commit", False, [hunk])]):
        for number, line in enumerate(removal.text.split("\n"), removal.line):
            assert set(line) <= set(hunk.removed.split("\n")[number - hunk.line])


def request(data):
    with contextlib.suppress(m.MemfsError):
        m.parse_request(m.slash_arguments(as_text(data)))
    name = list(m.ARGUMENTS)[len(data) % len(m.ARGUMENTS)]
    for value in (as_text(data), json.dumps(as_text(data))):
        with contextlib.suppress(m.MemfsError):
            parsed = m.parse_request(m.parse_json(f'{{"query": "x", "{name}": {value}}}'.encode(), "It"))
            assert m.filter_test(parsed, "/memory")(m.Entry(1, "a/b.md")) in (True, False)


if __name__ == "__main__":
    targets = {target.__name__: target for target in (frontmatter, passages, query, exact, removals, request)}
    atheris.Setup(sys.argv, targets[sys.argv.pop(1)])
    atheris.Fuzz()
