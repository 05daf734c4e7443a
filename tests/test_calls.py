"""Calls are taken as hosts and models really send them."""

import pytest

from support import note, paths

FILES = {"in/a.md": note("tea 2026", type="project", done="true", tags="[x, y]"), "in/b.md": "tea 2026", "c.md": "tea"}


def test_unambiguous_arguments_are_accepted(memory):
    loose = {"limit": "1", "max_chars": 5000.0, "full": "false", "mode": "Keyword", "since": None, "path": "in/b"}
    assert memory.write(FILES).find(2026, **loose) == ["in/b.md"]
    assert len(paths(memory.json(stdin='\ufeff{"query": "tea"}'))) == 3


@pytest.mark.parametrize(("limit", "count"), [(0, 3), (-1, 3), ("0", 3), (2.5, 2), (1, 1)])
def test_a_limit_is_read_as_in_the_js_mod(server, memory, limit, count):
    memory.write(FILES)
    assert len(server.find("tea", limit=limit)) == count


def test_a_model_may_fill_every_argument(server, memory):
    memory.write(FILES)
    empty = {
        "also": [""],
        "path": "[]",
        "exclude": [],
        "where": {},
        "since": "",
        "until": " ",
        "mode": "",
        "action": "",
    }
    assert server.text("tea", **empty, limit=0, max_chars=0, exact=False, full=False) == server.text("tea")


@pytest.mark.parametrize(
    "arguments",
    [
        {"path": ' ["in/a.md"]'},
        {"path": ['["in/a.md"]']},
        {"exclude": '["c.md", "in/b.md"]'},
        {"exclude": str(["c.md", "in/b.md", "ann's"])},
        {"where": '["type=project"]'},
        {"where": {"type": "project", "done": True, "tags": ["x", "y"], "other": None}},
        {"where": '{"type": "project"}'},
        {"where": [{"type": "project"}]},
        {"path": "*/[a].md"},
        {"query": "walrus", "also": '["project"]'},
    ],
    ids=str,
)
def test_a_list_may_come_as_json_text_and_where_as_an_object(server, memory, arguments):
    memory.write(FILES)
    assert server.find(**{"query": "tea"} | arguments) == ["in/a.md"]


def test_only_where_may_be_an_object(server):
    assert server.call(query="tea", exclude={"a": "b"})["isError"]


def test_a_star_is_no_query_unless_it_is_exact(server, memory):
    memory.write({"2026-07-16.md": "Repotted the fern.", "b.md": "* A list."})
    assert server.find("*", since="2026-07-16", until="2026-07-16") == ["2026-07-16.md"]
    assert len(server.find(" * ")) == 2 and server.find("*", exact=True) == ["b.md"]


def test_history_needs_neither_a_query_nor_a_filter(memory):
    memory.init().commit(FILES, "First notes")
    assert "First notes" in memory.run("--history").stdout and memory.search("*", action="history")["total"] == 1


@pytest.mark.parametrize(
    ("arguments", "ignored"),
    [
        ({"exact": True, "also": ["x"], "mode": "hybrid", "full": True}, ["also", "mode", "full"]),
        ({"action": "history", "exact": True, "mode": "hybrid", "also": ["x"]}, ["also", "mode"]),
        ({"action": "history", "mode": "semantic", "limit": 99}, ["mode", "limit"]),
        ({"exact": True, "limit": 99}, []),
    ],
)
def test_each_argument_that_is_not_followed_is_named(memory, arguments, ignored):
    memory.init().commit({"a.md": "tea"})
    assert [warning.split()[0] for warning in memory.search("tea", **arguments)["warnings"]] == ignored
