import os
import subprocess

import pytest

import memfs_search
from support import WINDOWS, Memory, changes, note, paths


@pytest.fixture
def repo(memory):
    return memory.init()


def test_overwritten_text_comes_with_the_commit_that_removed_it(repo):
    repo.commit({"me é.md": note("# Home\nLives in Berlin. Has a cat.", description="Facts")})
    commit = repo.commit(
        {"me é.md": note("# Home\nLives in Paris. Has a cat.", description="Facts")}, "Move", "2026-02-03"
    )
    [result] = changes(repo, "where did I live")
    expected = {"path": "me é.md", "line": 5, "heading": "Home", "description": "Facts"}
    expected |= {"snippet": "# Home\nLives in Berlin. Has a cat.", "now": "Lives in Paris. Has a cat."}
    assert result.items() >= (expected | {"commit": commit, "subject": "Move"}).items()
    assert result["date"].startswith("2026-02-03")
    assert repo.find("Berlin") == []
    assert "removed 2026-02-03" in repo.run("--history", "berlin").stdout


def test_text_that_moved_or_was_rewrapped_is_no_result(repo):
    repo.commit(
        {"a.md": "alpha one\nkept\n", "b.md": "bravo two three\nfour five\n", "c.md": "charlie\n", "d.md": "delta"}
    )
    repo.commit({"a.md": "kept\n", "z.md": "- alpha one\n", "b.md": "bravo two\nthree four five\n"})
    repo.commit({"d.md": None, "renamed.md": "delta"})
    assert changes(repo, "alpha bravo three charlie delta") == []


OSLO, BERGEN = "- Lives in Oslo\n", "- Lives in Bergen\n"
HIDDEN_FACTS = {
    "reversed": [{"ann.md": "Move to Oslo.\n"}, {"ann.md": "Never move to Oslo.\n"}],
    "qualified": [{"ann.md": OSLO}, {"ann.md": "- Lives in Oslo no more\n"}],
    "another note says the same": [{"ann.md": OSLO, "bob.md": OSLO}, {"ann.md": BERGEN}],
    "deleted, and another note says the same": [{"ann.md": OSLO, "bob.md": OSLO}, {"ann.md": None}],
    "another note says it later": [{"ann.md": OSLO}, {"ann.md": BERGEN}, {"bob.md": OSLO}],
    "swapped": [{"ann.md": OSLO, "bob.md": BERGEN}, {"ann.md": BERGEN, "bob.md": OSLO}],
    "another section says the same": [
        {"ann.md": f"# Ann\n{OSLO}# Bob\n{OSLO}"},
        {"ann.md": f"# Ann\n{BERGEN}# Bob\n{OSLO}"},
    ],
    "no diff for notes": [{"ann.md": OSLO, ".gitattributes": "*.md -diff"}, {"ann.md": BERGEN}],
}


@pytest.mark.parametrize("kind", HIDDEN_FACTS)
def test_an_overwritten_fact_is_found(repo, kind):
    for files in HIDDEN_FACTS[kind]:
        repo.commit(files)
    assert repo.find("Oslo", action="history") == repo.find("Oslo", action="history", assets=True) == ["ann.md"]


def test_text_that_moved_and_left_a_pointer_is_no_result(repo):
    repo.commit({"a.md": f"# Ann\n{OSLO}"})
    repo.commit({"a.md": "# Ann\nSee [[ann]].\n", "ann.md": f"# Home\n{OSLO}"})
    assert changes(repo, "Oslo") == []


def test_a_line_removed_twice_is_found_at_both_dates(repo):
    for month, code in enumerate([1111, 2222, 1111, 3333], 1):
        repo.commit({"a.md": f"Door code {code}\n"}, date=f"2024-0{month}-01")
    assert changes(repo, "1111", until="2024-02-15")[0]["date"].startswith("2024-02-01")
    assert changes(repo, "1111", since="2024-02-15")[0]["date"].startswith("2024-04-01")


def test_removed_text_is_never_in_the_prompt(repo):
    repo.commit({"system/a.md": "gecko\nkept\n"})
    repo.commit({"system/a.md": "kept\n"})
    assert changes(repo, "gecko")[0]["core"] is False


@pytest.mark.parametrize(("name", "assets"), [("dump.log", False), ("dump.log", True), ("dump.md", False)])
def test_a_large_deleted_file_hides_nothing_older(repo, name, assets):
    for files in ({"a.md": "gecko"}, {"a.md": "other"}, {name: ("x" * 999 + "\n") * 35_000}, {name: None}):
        repo.commit(files)
    assert repo.find("gecko", action="history", assets=assets) == ["a.md"]


@pytest.mark.parametrize(("option", "advice"), [("--depth=1", "--unshallow"), ("--filter=blob:none", "--refetch")])
@pytest.mark.posix
def test_an_incomplete_clone_says_so_and_fetches_nothing(memory, option, advice):
    origin = Memory(memory.home, memory.home / "origin").init()
    origin.git("config", "uploadpack.allowFilter", "true")
    origin.git("config", "--global", "protocol.file.allow", "always")
    origin.commit({"a.md": "gecko"})
    origin.commit({"a.md": "other"})
    memory.git("clone", option, origin.root.as_uri(), ".")
    report = memory.search("gecko", action="history")
    assert report["results"] == [] and advice in report["warnings"][0]
    memory.git(*report["warnings"][0].rpartition(": git ")[2].split())
    assert memory.find("gecko", action="history") == ["a.md"]


def test_thirty_thousand_rewritten_lines_finish(repo):
    """Anything quadratic outlasts the time that a test's child process is given."""
    for state in ("fine", "late"):
        repo.commit({"a.md": "".join(f"- Task {number} is {state}.\n\n" for number in range(30_000))})
    assert "Task 29999 is fine" in changes(repo, "task 29999")[0]["snippet"]


def test_each_earlier_belief_is_shown_under_its_file(repo):
    for month, city in enumerate(["Berlin", "Vienna", "Paris"], 1):
        repo.commit({"me.md": f"Lives in {city}.\n"}, date=f"2026-0{month}-01")
    [result] = changes(repo, "lives")
    assert [version["snippet"] for version in (result, *result["also"])] == ["Lives in Vienna.", "Lives in Berlin."]
    assert changes(repo, "lives", until="2026-02-15")[0]["snippet"] == "Lives in Berlin."


@pytest.mark.posix
def test_history_keeps_the_rules_on_files_words_and_filters(repo):
    files = {
        "x/a.md": note("-- kubernetes\n@@ -1 +1 @@", type="old plan"),
        'q"\t.md': "kubernetes",
        ".env.md": "kubernetes",
    }
    files |= {"b.txt": "kubernetes", "node_modules/c.md": "kubernetes", "d.md": b"kubernetes\0"}
    repo.commit(files)
    repo.commit(dict.fromkeys(files))
    assert sorted(repo.find("kuberentes", action="history")) == ['q"\t.md', "x/a.md"]
    assert len(changes(repo, "kubernetes", assets=True)) == 3
    assert len(changes(repo, "kubernetes", path="x")) == len(changes(repo, "kubernetes", where="type=old plan")) == 1
    assert changes(repo, "plan")


def test_git_settings_and_an_inherited_git_dir_change_nothing(repo):
    repo.commit({"é.md": "alpha\n"})
    repo.commit({"é.md": "bravo\n"})
    expected = repo.json("--history", "alpha")
    for setting in ("color.ui=always", "diff.noprefix=true", "diff.external=false", "core.pager=false", "log.date=raw"):
        repo.git("config", "--global", *setting.split("="))
    other = Memory(repo.home, repo.home / "other").init()
    assert repo.json("--history", "alpha", env={"GIT_DIR": other.root / ".git"}) == expected
    assert paths(expected) == ["é.md"]


@pytest.mark.skipif(WINDOWS or os.geteuid() != 0, reason="needs root")
def test_safe_directory_from_the_environment_is_honoured(repo):
    repo.commit({"a.md": "alpha"})
    repo.commit({"a.md": "bravo"})
    subprocess.run(["chown", "-R", "65534", repo.root], check=True)
    assert repo.json("--history", "alpha")["error"]["code"] == "git_failed"
    trust = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "safe.directory", "GIT_CONFIG_VALUE_0": repo.root}
    assert paths(repo.json("--history", "alpha", env=trust)) == ["a.md"]


@pytest.mark.posix
def test_a_git_that_hangs_is_stopped(repo, monkeypatch):
    repo.commit({"a.md": "alpha"})
    repo.commit({"a.md": "bravo"})
    blob = repo.git("rev-parse", "HEAD~:a.md")
    (stored := repo.root / ".git/objects" / blob[:2] / blob[2:]).unlink()
    os.mkfifo(stored)  # Git waits for ever to open it, as on a lost network disk.
    monkeypatch.setattr(memfs_search, "CHILD_SECONDS", 1)
    with pytest.raises(memfs_search.MemfsError, match="git timed out"):
        repo.search_here("alpha", action="history")


def test_no_repository_no_git_and_no_commits(memory):
    Memory(memory.home, memory.home).init()
    assert memory.json("--history", "x")["error"]["code"] == "no_repository"
    (memory.root / ".git").mkdir()
    assert memory.json("--history", "x")["error"]["code"] == "git_failed"
    assert memory.init().json("--history", "x", env={"PATH": ""})["error"]["code"] == "no_git"
    assert changes(memory, "x") == []


def test_every_result_shows_its_text_since_none_can_be_opened(repo):
    repo.commit({"a.md": "The kestrel hunts voles.", "b.md": "An old kestrel.", "c.md": "A young kestrel."})
    repo.commit(dict.fromkeys(["a.md", "b.md", "c.md"]))
    reply = repo.run("--history", "kestrel hunts voles").stdout
    assert "An old kestrel." in reply and "A young kestrel." in reply


def test_a_commit_message_does_not_borrow_the_title_of_a_note(repo):
    repo.commit({"a.md": "# Voles\nMany."}, "Ines counted them")
    [result] = changes(repo, "Ines")
    assert (result["heading"], result["description"]) == ("", "")
