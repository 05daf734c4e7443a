"""The cache is a copy of the notes, so it must lie where nothing carries it out, and go when it should."""

import os
import subprocess
import time

import pytest

import memfs_search
from remotes import diverge
from support import WINDOWS, Memory, Server, as_ordinary_user, paths

AGENTS = [".letta/agents/one", ".letta/lc-local-backend/memfs/one"]


def copies(folder, text=b"zanzibar"):
    return [file for file in folder.rglob("*") if file.is_file() and file.suffix != ".md" and text in file.read_bytes()]


@pytest.mark.parametrize("in_git", [True, False])
def test_the_cache_is_private_and_outside_the_memory(memory, in_git):
    cache = (memory.init() if in_git else memory).write({"a.md": "zanzibar"}).cache
    assert cache.parent == memory.home / ".cache/memfs-search" and copies(cache) and not copies(memory.root)
    assert WINDOWS or cache.stat().st_mode & 0o777 == 0o700
    assert WINDOWS or {file.stat().st_mode & 0o777 for file in cache.iterdir()} == {0o600}


@pytest.mark.parametrize("agent", AGENTS)
@pytest.mark.parametrize("folder", ["memory", "shared-notes", "memory/projects"])
def test_an_agents_cache_lies_in_the_folder_that_letta_guards(tmp_path, agent, folder):
    memory = Memory(tmp_path.resolve(), tmp_path.resolve() / agent / folder).init().write({"a.md": "zanzibar"})
    assert memory.cache.parent == memory.home / agent / ".memfs-search"
    assert not copies(memory.root) and not (memory.home / ".cache").exists()


def test_a_memory_that_would_hold_its_own_cache_gets_none(memory):
    home = Memory(memory.home, memory.home).write({"a.md": "zanzibar"})
    assert home.find("zanzibar") == ["a.md"] and not copies(memory.home)


def test_a_linked_worktree_leaves_nothing_behind(memory):
    memory.init().commit({"a.md": "zanzibar"})
    memory.git("worktree", "add", memory.home / "tree")
    tree = Memory(memory.home, memory.home / "tree")
    assert tree.find("zanzibar") == tree.find("zanzibar", assets=True) == ["a.md"] and tree.json("--reindex")["ok"]
    assert not copies(memory.home) and "worktree" in tree.json("--status")["index"]


def test_the_conflict_diff_lies_outside_the_memory(memory):
    diverge(memory, {"a.md": "0"}, {"a.md": "1"}, {"a.md": "2"}).git("worktree", "add", memory.home / "tree")
    for searched in (memory, Memory(memory.home, memory.home / "tree")):
        assert searched.json("--sync", "diff")["diffPath"] == str(memory.cache / "conflicts.md")


def test_the_cache_that_version_1_left_in_git_is_deleted(server, memory):
    for _ in range(2):  # The second time, a restored backup has brought it back.
        memory.init().write({".git/memfs-search/qmd/index.sqlite": "zanzibar", ".git/memfs-search.old/a": "zanzibar"})
        assert server.search("x")["ok"] and not copies(memory.root)


@pytest.mark.parametrize(("link", "target"), [(".git/memfs-search", "memfs-search"), (".git", ".")])
@pytest.mark.posix
def test_deleting_it_follows_no_symlink(memory, link, target):
    elsewhere = Memory(memory.home, memory.home / "elsewhere").write({"memfs-search/precious": "zanzibar"})
    (memory.root / link).parent.mkdir(exist_ok=True)
    os.symlink(elsewhere.root / target, memory.root / link)
    assert memory.search("x")["ok"] and copies(elsewhere.root)


def test_reindex_leaves_no_trace_of_deleted_text(memory):
    memory.write({"a.md": "zanzibar", "b.md": "kept", "c.txt": "zanzibar"}).search("zanzibar", assets=True)
    with Server(memory) as server:
        server.search("zanzibar")
        assert memory.write({"a.md": None, "c.txt": None}).json("--reindex")["message"].startswith("Indexed 1 file ")
        assert not copies(memory.home)


@pytest.mark.posix
def test_a_cache_that_cannot_be_written_is_still_used(memory):
    memory.write({"a.md": "alpha", "b.md": "bravo"})
    time.sleep(memfs_search.CLOCK_TICK_NS / 1e9 + 0.1)
    cache = memory.cache
    (cache / "notes.sqlite").chmod(0o400)
    spy = "import sys; sys.addaudithook(lambda event, args: event == 'open' and print(args[0], file=sys.stderr))"
    (memory.home / "sitecustomize.py").write_text(spy)
    memory.write({"b.md": "alpha too"})
    done = memory.run("alpha", "--files-only", env={"PYTHONPATH": memory.home}, preexec_fn=as_ordinary_user)
    assert done.stdout.split() == ["a.md", "b.md"] and "/b.md" in done.stderr and "/a.md" not in done.stderr


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="needs root")
def test_a_search_under_sudo_leaves_nothing_that_the_user_cannot_delete(memory):
    memory.init().write({"a.md": "alpha"})
    subprocess.run(["chown", "-R", "65534", memory.home], check=True)
    assert paths(memory.json("alpha")) == ["a.md"] and memory.json("--reindex")["ok"]
    assert {path.stat().st_uid for path in memory.home.rglob("*")} == {65534}
