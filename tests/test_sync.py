import os
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remotes import LONG, add_hook, diverge, resolve, state, status, work_tree
from support import WINDOWS, Memory, note, scratch_memory


def test_status_sorts_every_change_and_writes_nothing(memory):
    base = {"a.md": "a", "b.md": "b", "c.md": "c", "d.md": "d", "both.md": f"1\n{LONG}2\n", "notes/m.md": "moves\n"}
    ours = {"a.md": "A1", "b.md": None, "both.md": f"one\n{LONG}2\n", "same.md": "s"}
    theirs = {"a.md": "A2", "c.md": "C", "both.md": f"1\n{LONG}two\n", "same.md": "s", "n.md": "n"}
    diverge(memory, base, ours, theirs | {"notes/m.md": None, "system/m.md": "moves\n"})
    memory.write({"d.md": "uncommitted", "untracked.md": "u"})
    before = {path: path.stat().st_size for path in (memory.root / ".git").rglob("*")}
    assert status(memory) == {
        "conflicts": ["a"],
        "pendingFromFile": ["b", "both", "d"],
        "pendingFromBlock": ["both", "c"],
        "newFiles": ["untracked"],
        "newBlocks": ["n"],
        "locationMismatches": ["system/m"],
    }
    assert {path: path.stat().st_size for path in (memory.root / ".git").rglob("*")} == before
    assert memory.json("--sync", "status")["lastSync"].startswith("2026-01-01")
    assert memory.json("--status")["sync"] == "in conflict (1 file; see --sync diff), uncommitted, ahead 1, behind 1"


def test_diff_shows_both_sides_outside_the_work_tree(memory):
    def side(word):
        return {"a.md": f"```\n{word}\n```\n", "meta.md": note("same", description=word)}

    report = diverge(memory, side("base"), side("ours"), side("theirs")).json("--sync", "diff")
    assert (report["conflicts"], report["metadataOnly"]) == (["a", "meta"], ["meta"])
    assert all(f"````\n```\n{word}\n```\n````" in Path(report["diffPath"]).read_text() for word in ("ours", "theirs"))
    assert memory.git("status", "--porcelain", "--ignored") == ""


def test_resolve_makes_one_merge_commit_and_never_pushes(torn):
    add_hook(torn, "post-commit", "git push origin main")
    torn.git("init", "--bare", torn.home / "remote.git")
    torn.git("push", "origin", "origin/main:refs/heads/main")
    heads = torn.git("rev-parse", "HEAD", "origin/main").split()
    report = resolve(torn, ("a", "block"))
    assert report == {
        "ok": True,
        "created": ["new"],
        "updated": ["a"],
        "deleted": [],
        "commit": torn.git("rev-parse", "@"),
    }
    assert work_tree(torn) == {"a.md": "theirs\n", "mine.md": "m\n", "new.md": "n\n"}
    assert torn.git("rev-parse", "HEAD^@").split() == heads
    assert torn.git("ls-remote", "origin", "main").startswith(heads[1]) and torn.git("status", "--porcelain") == ""
    assert torn.find("ours", action="history") == ["a.md"]


ODD_NAME = "a [b] 猫.md" if WINDOWS else "a *[b]: 猫\n.md"
CONFLICTS = {
    "edit against delete": ({"a.md": "0"}, {"a.md": "1"}, {"a.md": None}),
    "add against add": ({}, {"a.md": "1"}, {"a.md": "2"}),
    "binary": ({"a.png": b"\0"}, {"a.png": b"\0\1"}, {"a.png": b"\0\2"}),
    "odd name": ({ODD_NAME: "0"}, {ODD_NAME: "1"}, {ODD_NAME: "2"}),
    "rename against delete": ({"a.md": LONG}, {"a.md": None, "b.md": LONG}, {"a.md": None}),
    "two renames": ({"a.md": LONG}, {"a.md": None, "b.md": LONG + "1"}, {"a.md": None, "c.md": LONG + "2"}),
    "file against folder": ({}, {"a": "1"}, {"a/b.md": "2"}),
}


@pytest.mark.parametrize("kind", CONFLICTS)
@pytest.mark.parametrize("side", ["file", "block"])
def test_the_chosen_side_wins_whole(memory, kind, side):
    diverge(memory, *CONFLICTS[kind])
    expected = work_tree(memory if side == "file" else Memory(memory.home, memory.home / "other"))
    [label] = status(memory)["conflicts"]
    assert memory.json("--sync", "diff")["conflicts"] == [label]
    assert resolve(memory, (label, side))["ok"] and work_tree(memory) == expected


def test_an_edit_follows_a_rename(memory):
    diverge(memory, {"a.md": LONG + "0"}, {"a.md": None, "b.md": LONG + "1"}, {"a.md": LONG + "2"})
    assert resolve(memory, ("b", "block"))["ok"] and work_tree(memory) == {"b.md": LONG + "2"}


def unrelate(memory):
    memory.git("update-ref", "refs/remotes/origin/main", memory.git("commit-tree", "-m", "root", "origin/main^{tree}"))


OBSTACLES = {
    "dirty_tree": lambda memory: memory.write({"draft.md": "x"}),
    "dirty_tree, by an ignored file": lambda memory: memory.write(
        {".git/info/exclude": "new.md", "new.md": "precious"}
    ),
    "merge_in_progress": lambda memory: memory.git("merge", "origin/main", check=False),
    "merge_in_progress, a rebase": lambda memory: memory.git("rebase", "origin/main", check=False),
    "unrelated_histories": unrelate,
    "no_remote": lambda memory: memory.git("remote", "remove", "origin"),
    "hook_rejected, reading the index": lambda memory: add_hook(
        memory, "pre-commit", "! git diff --cached | grep theirs"
    ),
    "hook_rejected, reading files": lambda memory: add_hook(memory, "pre-commit", "! grep theirs a.md"),
    "git_failed, at the index": lambda memory: memory.write({".git/index.lock": ""}),
    "git_failed, at the branch": lambda memory: memory.write({".git/refs/heads/main.lock": ""}),
}


@pytest.mark.parametrize("obstacle", OBSTACLES)
def test_a_refusal_changes_nothing(torn, obstacle):
    OBSTACLES[obstacle](torn)
    before = state(torn)
    assert resolve(torn, ("a", "block"))["error"]["code"] == obstacle.partition(",")[0]
    assert state(torn) == before


@pytest.mark.parametrize("choices", [[], [("a", "file"), ("b", "file")], [("a", "file")] * 2, [("a", "mine")]])
def test_every_conflict_must_be_named_once(torn, choices):
    before = state(torn)
    assert resolve(torn, *choices)["error"]["code"] == "bad_arguments" and state(torn) == before


def test_a_worktree_syncs_too(torn):
    torn.git("worktree", "add", "-b", "side", torn.home / "tree")
    tree = Memory(torn.home, torn.home / "tree")
    tree.git("branch", "--set-upstream-to", "origin/main")
    add_hook(torn, "pre-commit", f"touch {torn.home}/hook-ran")
    assert resolve(tree, ("a", "block"))["ok"] and tree.find("theirs") == ["a.md"] and torn.find("ours") == ["a.md"]
    assert os.path.exists(torn.home / "hook-ran")


def test_being_behind_is_a_fast_forward(memory):
    diverge(memory, {"a.md": "0"}, {}, {"a.md": "1"})
    assert memory.json("--status")["sync"] == "behind 1"
    assert resolve(memory)["commit"] == memory.git("rev-parse", "origin/main")
    assert memory.json("--status")["sync"] == "clean"


def test_with_no_remote_or_no_commits_the_comparison_is_with_head(memory):
    assert memory.json("--sync", "status")["error"]["code"] == "no_repository"
    assert status(memory.init().write({"a.md": "a"})) == {"newFiles": ["a"]}
    assert memory.json("--sync", "status")["lastSync"] is None
    memory.commit({})
    assert status(memory) == {} and status(memory.write({"a.md": "b"})) == {"pendingFromFile": ["a"]}


NAMES = ["a.md", "b c.md", "system/d.md"]
CHANGES = st.dictionaries(st.sampled_from(NAMES), st.sampled_from([None, "1", "2", "top\n" + LONG, LONG + "end"]))


@settings(max_examples=4 if WINDOWS else 20)
@given(CHANGES, CHANGES, st.sampled_from([{}, {"moved.md": LONG}]), st.randoms())
def test_after_any_resolve_both_heads_are_ancestors(ours, theirs, added, chance):
    with scratch_memory() as memory:
        diverge(memory, dict.fromkeys(NAMES, LONG), ours | added, theirs)
        heads = memory.git("rev-parse", "HEAD", "origin/main").split()
        choices = [(label, chance.choice(["file", "block"])) for label in status(memory).get("conflicts", [])]
        assert resolve(memory, *choices)["ok"]
        assert [memory.git("merge-base", head, "HEAD") for head in heads] == heads
        assert "conflicts" not in status(memory) and "<<<<<<<" not in "".join(work_tree(memory).values())


def test_status_works_where_git_refuses_mixed_line_ends(memory):
    memory.init().commit({"a.md": "one\n"})
    for setting in ("core.autocrlf", "core.safecrlf"):
        memory.git("config", "--global", setting, "true")
    assert status(memory.write({"b.md": "two\n"})) == {"newFiles": ["b"]}


@pytest.mark.parametrize("form", ["{}", '""', "7", "null", '["a"]', '[{"label": [], "resolution": []}]', "[{}]"])
def test_resolutions_of_another_form_are_refused(torn, form):
    assert "wrong form" in torn.json("--sync", "resolve", "--resolutions", form)["error"]["message"]
