"""A change is a passage like any other, and history is kept in the cache."""

import sqlite3
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support import Memory, Server, changes, paths, scratch_memory

HUMAN = "## Home address\n12 Elm Street\n\n## Health\n- Dentist: Dr. Smith\n- Wifi:\n  - heron42\n"


@pytest.fixture
def repo(memory):
    memory.init().commit({"human.md": HUMAN})
    return memory


def test_an_old_value_is_found_by_its_label_with_what_replaced_it(repo):
    commit = repo.commit({"human.md": HUMAN.replace("12 Elm", "34 Oak").replace("Smith", "Jones").replace("42", "7")})
    for query, line, old, now in [
        ("home address", 2, "## Home address\n12 Elm Street", "34 Oak Street"),
        ("dentist", 5, "## Health\n- Dentist: Dr. Smith", "- Dentist: Dr. Jones"),
        ("wifi", 7, "## Health\n- Wifi:\n  - heron42", "  - heron7"),
    ]:
        [result] = changes(repo, query)
        assert (result["line"], result["snippet"], result["now"]) == (line, old, now)
    assert changes(repo, "Dr. Smith", exact=True)[0]["now"] == "- Dentist: Dr. Jones"
    assert "\nreplaced by:\n  34 Oak Street" in repo.run("--history", "home", "address").stdout
    for name in (commit, commit[:7].upper()):
        reply = repo.run("--history", name).stdout
        assert all(old in reply for old in ("Elm", "Smith", "heron42"))


def test_a_note_in_the_trash_an_uncommitted_edit_and_a_life_before_a_rename(repo):
    repo.commit({"locker.md": "Locker code is egret\n", "human.md": HUMAN.replace("Elm", "Oak")})
    repo.commit({"locker.md": None, ".trash/locker.md": "Locker code is egret\n"})
    repo.commit({"human.md": None, "person.md": HUMAN.replace("Elm", "Oak")})
    repo.write({"person.md": HUMAN.replace("Elm", "Oak").replace("Smith", "Jones")})
    assert repo.find("egret", action="history") == ["locker.md"]
    for name in ("person", "human"):
        assert "Elm" in changes(repo, "street", path=f"{name}.md")[0]["snippet"]
        assert changes(repo, f"{name} street")[0]["score"] > changes(repo, "street")[0]["score"]
    [edit] = changes(repo, "Smith")
    assert edit["source"] == "uncommitted" and "commit" not in edit
    repo.git("checkout", "person.md")
    assert changes(repo, "Smith") == []


def test_the_side_of_a_conflict_that_lost_is_found_once(repo):
    repo.git("checkout", "-b", "side")
    repo.commit({"human.md": HUMAN.replace("Smith", "Aalto")})
    repo.git("checkout", "main")
    repo.commit({"human.md": HUMAN.replace("Smith", "Jones")})
    repo.git("merge", "--strategy=ours", "--no-edit", "side")
    [lost] = changes(repo, "Aalto")
    assert (lost["commit"], "also" in lost) == (repo.git("rev-parse", "HEAD"), False)


def test_what_a_rewrite_purged_is_gone_and_leaves_the_disk_with_reindex(repo):
    repo.commit({"key.md": "zanzibar"})
    repo.commit({"key.md": None})
    assert changes(repo, "zanzibar")
    repo.git("reset", "--hard", "HEAD~2")
    assert changes(repo, "zanzibar") == []
    repo.run("--reindex")
    assert not any(b"zanzibar" in file.read_bytes() for file in repo.cache.iterdir())


def test_a_warm_call_starts_no_git_and_a_plain_search_builds_no_history(repo):
    repo.commit({"human.md": "Moved."})
    assert repo.find("moved") and not (repo.cache / "history.sqlite").exists()
    assert changes(repo, "Elm") and paths(repo.json("--history", "Elm", env={"PATH": ""})) == ["human.md"]


@pytest.fixture
def folder(tmp_path):
    outer = Memory(tmp_path.resolve()).init()
    outer.commit({"notes/a.md": "Lives in Oslo.\n", "secret.md": "Lives in Narnia.\n"}, "Start", "2025-01-10")
    outer.commit({"notes/a.md": "Lives in Bergen.\n", "secret.md": "Gone.\n"}, "Move", "2025-02-10")
    outer.commit({"secret.md": None, "notes2/b.md": "x"}, "Hide Narnia", "2025-03-10")
    return Memory(outer.home, outer.root / "notes")


def test_a_folder_of_a_larger_repository_has_its_dates_and_history_and_nothing_else(folder):
    assert folder.search("Bergen")["results"][0]["updated"] == "2025-02-10" and folder.find("", since="7d") == []
    assert folder.find("lives", action="history") == ["a.md"] and changes(folder, "Narnia") == []
    commits = folder.search("", action="history")["commits"]
    assert [(commit["subject"], commit["paths"]) for commit in commits] == [("Move", ["a.md"]), ("Start", ["a.md"])]
    assert folder.json("--sync", "status")["error"]["code"] == "no_repository"


NAMES = st.sampled_from(["a.md", "b.md", "x/c.md"])
TEXTS = st.lists(st.sampled_from(["# Pets", "- cat", "- dog", "- owl", "Plain emu."]), max_size=4).map("\n".join)
STEPS = st.sampled_from(["commit", "commit", "edit", "rename", "amend", "reset", "switch", "merge"])


@pytest.mark.posix
@settings(max_examples=25)
@given(st.lists(st.tuples(STEPS, NAMES, TEXTS), min_size=4, max_size=10))
def test_a_cached_history_equals_a_fresh_one(steps):
    with scratch_memory() as memory:
        memory.init().commit({"a.md": "- cat\n- dog", "b.md": "# Pets\n- owl"})
        memory.git("branch", "side")
        kept = memory.session("kept")
        for number, (step, name, text) in enumerate(steps):
            other = "side" if memory.git("branch", "--show-current") == "main" else "main"
            commands = {
                "rename": ["mv", name, f"{number}.md"],
                "amend": ["commit", "--all", "--amend", "--allow-empty", "--message=Amended"],
                "reset": ["reset", "--hard", "HEAD~"],
                "switch": ["checkout", "--force", other],
                "merge": ["merge", "--no-edit", "--strategy-option=ours", other],
            }
            if step in ("commit", "edit", "amend"):
                memory.write({name: text})
            if step in commands:
                memory.git(*commands[step], check=False)
            if step in ("commit", "rename"):
                memory.commit({}, f"Step {number}", f"2026-02-{number + 1:02}")
            memory.search_here("cat", kept, action="history")
        fresh = memory.session("fresh")
        for query, action in [
            ("cat dog owl emu", "history"),
            ("pets step", "history"),
            ("", "history"),
            ("*", "search"),
        ]:
            assert memory.search_here(query, kept, action=action) == memory.search_here(query, fresh, action=action)


def test_an_edit_made_on_two_branches_is_dated_by_the_newer_whichever_was_indexed_first(memory):
    memory.init().commit({"a.md": "cat"})
    memory.git("branch", "side")
    memory.commit({"a.md": "dog"}, date="2026-02-01")
    memory.git("checkout", "side")
    memory.commit({"a.md": "dog"}, date="2026-03-01")
    assert memory.search("dog")["results"][0]["updated"] == "2026-03-01"
    memory.git("merge", "--no-edit", "main")
    assert memory.search("dog")["results"][0]["updated"] == "2026-03-01"


def test_a_server_sees_each_new_commit(repo):
    with Server(repo) as server:
        for old, new in (("Elm", "Oak"), ("Oak", "Ash")):
            assert server.find(old, action="history") == []
            repo.commit({"human.md": HUMAN.replace("Elm", new)})
            assert server.find(old, action="history") == ["human.md"]


def test_a_plain_search_does_not_wait_for_history(repo):
    repo.commit({"human.md": HUMAN.replace("Elm", "Oak")})
    with closing(sqlite3.connect(repo.cache / "history.sqlite")) as holder, ThreadPoolExecutor() as pool:
        holder.execute("BEGIN IMMEDIATE")
        waiting = pool.submit(changes, repo, "Elm")
        time.sleep(1)
        assert repo.find("Oak") == ["human.md"] and not waiting.done()
        holder.rollback()
        assert "12 Elm Street" in waiting.result()[0]["snippet"]
