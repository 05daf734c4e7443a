"""`exact` finds what grep finds."""

import unicodedata

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import filler, note, paths, scratch_memory


def places(report):
    return [(result["path"], line["line"]) for result in report["results"] for line in result["lines"]]


def test_every_line_that_holds_the_text_and_nothing_else(server, memory):
    memory.write(
        {"b.md": note("Never GIT PUSH --force.\ngit push\n  git push --force-with-lease", rule="git push --force")}
    )
    memory.write({"a.md": "\ufeff\r\ngit push --force\r\n", "c.md": "force git push"})
    assert server.text("git push --force", exact=True).split("\n") == [
        "Exact match: 2 files.",
        "a.md:2: git push --force",
        "b.md:2: rule: git push --force",
        "b.md:4: Never GIT PUSH --force.",
        "b.md:6: git push --force-with-lease",
    ]
    assert server.find("git push --force", exact=True, exclude="a.md", files_only=True) == ["b.md"]


@pytest.mark.parametrize("literal", ["- [ ]", "=>", "%", "_", "\\"])
def test_a_query_without_words_is_always_exact(memory, literal):
    memory.write({"a.md": f"x\n{literal} Renew the passport", "b.md": "- [x] done = > !"})
    assert places(memory.search(literal)) == [("a.md", 2)]


def test_case_and_composition_do_not_matter_but_spaces_do(server, memory):
    memory.write({"a.md": unicodedata.normalize("NFD", "ZOË on ΟΔΟΣΤΡΩΜΑ"), "b.md": "Zoe concatenates"})
    assert server.find("zoë", exact=True) == server.find("οδος", exact=True) == ["a.md"]
    assert server.find("cat", exact=True) == ["b.md"] and server.find(" cat", exact=True) == []


def test_there_is_no_limit_but_max_chars(server, memory):
    memory.write({f"{n:03}.md": "see [[deploy]]\n" * 3 for n in range(120)})
    assert len(server.text("[[deploy", exact=True).split("\n")) == 361
    assert len(server.find("[[deploy", exact=True, limit=60)) == 60
    text = server.text("[[deploy", exact=True, max_chars=1000)
    assert 900 < len(text) <= 1000 and " of 120 files" in text and "max_chars" in text


def test_a_long_line_is_cut_around_the_match_and_many_lines_are_counted(server, memory):
    memory.write({"a.md": f"{'word ' * 5000}needle{' word' * 5000}", "b.md": "needle\n" * 9000})
    first, second = server.search("needle", exact=True)["results"]
    assert "word needle word" in first["lines"][0]["text"] and len(first["lines"][0]["text"]) < 250
    assert len(second["lines"]) + second["more_lines"] == 9000


def test_text_is_found_on_every_page_of_a_long_note_and_across_them(server, memory):
    words = " ".join(f"w{n}" for n in range(9000))
    memory.write({"a.md": f"# Title\n{filler(1000)}", "b.md": words})
    assert places(server.search("title", exact=True)) == [("a.md", 1)]
    assert places(server.search("number 999 and", exact=True)) == [("a.md", 1001)]
    assert all(server.find(words[start : start + 3000], exact=True) == ["b.md"] for start in range(0, 45_000, 2500))


def test_history_can_be_searched_exactly(memory):
    memory.init().commit({"a.md": "kept\nport = 80\nport: 80\n"})
    commit = memory.commit({"a.md": "kept\n"}, "Close port = 80")
    report = memory.search("port = 80", exact=True, action="history")
    assert [(result["source"], result["line"], result["commit"]) for result in report["results"]] == [
        ("removed", 2, commit),
        ("message", 0, commit),
    ]
    assert paths(memory.search("kept", exact=True, action="history")) == []


PIECES = [
    *"  \n.,-_%!/(",
    "Ab",
    "key:",
    "key: ",
    "V2.1",
    "it's",
    "&amp;",
    "<b>",
    "é",
    "猫",
    "---\n",
    "# ",
    "```",
    "007",
    "x" * 70,
]
TEXTS = st.lists(st.sampled_from(PIECES), min_size=1, max_size=30).map("".join)


@settings(max_examples=300)
@given(TEXTS, TEXTS, st.data())
def test_exact_agrees_with_a_plain_scan(header, body, data):
    text = f"---\na: {header}\n---\n{body}"
    line = data.draw(st.sampled_from([line for line in text.split("\n") if line.strip()]))
    literal = line[data.draw(st.integers(0, len(line.rstrip()) - 1)) :].swapcase()
    expected = [("a.md", at) for at, line in enumerate(text.lower().split("\n"), 1) if literal.lower() in line]
    with scratch_memory() as memory:
        assert places(memory.write({"a.md": text}).search_here(literal, exact=True)) == expected


@pytest.mark.parametrize("literal", ["İZMİR", "izmir", "ALİ VELİ, İZ", "IŞIK", "300 k"])
def test_letters_whose_other_case_is_ascii_are_found(memory, literal):
    assert memory.write({"a.md": "ALİ VELİ, İZMİR: ışık, 300 \u212a"}).find(literal, exact=True) == ["a.md"]
