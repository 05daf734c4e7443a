"""Coverage-guided fuzzing with atheris: fuzz.py frontmatter|passages|query|request [libFuzzer options]"""

import contextlib
import json
import sys

import atheris

with atheris.instrument_imports(include=["memfs_search"]):
    import memfs_search as m

STEMMER = m.Stemmer()
SYNTAX = [
    *"-\n :#>|\"'[]{},`.\\猫の é",
    *("---\n", "key: ", "\n  ", "- ", "```", "\n# ", "](a.md)", "\\u00e9"),
    *("2026-03-14", "March 4", "camelCase", "C++", "kestrel", "x" * 150),
]


def as_text(data):
    """Control bytes become pieces of syntax, since coverage cannot see into regular expressions."""
    text = data.decode("utf-8", "replace")
    return text.translate(dict(zip([*range(1, 32), *range(0x80, 0xA0), 0xFFFD], SYNTAX * 2)) | {0: SYNTAX[-1]})


def frontmatter(data):
    text = f"---\n{as_text(data)}\n---\nbody"
    note, body_start = m.parse_note("a.md", text)
    assert text[body_start:].endswith("body")
    note.description.encode()


def passages(data):
    body = as_text(data)
    pages = list(m.Analyser(STEMMER).pages(m.cut_pages(m.parse_note("a.md", "")[0], body, 1)))
    assert "".join(page.text for page in pages) == body
    for page in pages:
        pieces = [m.span_text(page, span.start, span.stop) for span in m.cut_passages(page)]
        assert "".join(pieces) == page.text and max(map(len, pieces)) <= m.SNIPPET_CHARS
        assert len(page.term_cuts) == 2 * len(page.kinds)


def query(data):
    text, tables = as_text(data), m.Tables(STEMMER)
    tables.store("a.md", text)
    tables.store("b.md", "The kestrels nest in C++.")
    tables.commit()
    plan = m.QueryPlanner(text[len(text) // 2 :][: m.MAX_QUERY_CHARS], tables).plan()
    scorer = m.Scorer(plan, m.find_candidates(tables, plan, None, 8))
    for hit in m.keyword_hits(tables, scorer, None):
        assert len(m.describe_hit(hit, scorer, False)["snippet"]) <= m.SNIPPET_CHARS
    tables.db.close()


def request(data):
    with contextlib.suppress(m.RpcError):
        assert isinstance(m.read_message(data), dict)
    name = list(m.ARGUMENTS)[len(data) % len(m.ARGUMENTS)]
    for value in (as_text(data), json.dumps(as_text(data))):
        with contextlib.suppress(m.MemfsError):
            arguments = m.parse_json(f'{{"query": "x", "{name}": {value}}}'.encode(), "It")
            assert m.Filter(m.parse_request(arguments), "/memory").admits_path("a/b.md") in (True, False)


if __name__ == "__main__":
    target = {function.__name__: function for function in (frontmatter, passages, query, request)}[sys.argv.pop(1)]
    atheris.Setup(sys.argv, target)
    atheris.Fuzz()
