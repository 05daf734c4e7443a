"""A filter with no query lists notes or, in history, commits."""

from datetime import date, timedelta

import pytest

from support import note, paths


@pytest.fixture
def repo(memory):
    memory.init().commit({"system/a.md": note("x", description="First", type="person")}, "Add a", "2026-07-31")
    memory.commit({"b.md": "x", "log/2020-01-05.md": "x"}, "Add two\n\nInes asked for them.", "2026-08-31")
    memory.commit({"c.md": "x"}, "Add c", "2026-09-01")
    return memory


def subjects(memory, **filters):
    return [commit["subject"] for commit in memory.search("", action="history", **filters)["commits"]]


def test_notes_are_listed_last_changed_first(repo):
    report = repo.search("", path=".")
    assert paths(report) == ["c.md", "b.md", "log/2020-01-05.md", "system/a.md"] and report["total"] == 4
    assert report["results"][-1] == {
        "path": "system/a.md",
        "updated": "2026-07-31",
        "core": True,
        "description": "First",
    }
    assert repo.run("--where", "type=person").stdout == '1 file, last changed first.\n2026-07-31 system/a.md "First"\n'
    assert repo.run("--path", ".", "-n", "2", "--files-only").stdout == "c.md\nb.md\n"
    assert paths(repo.json("--exclude", "*/*")) == ["c.md", "b.md"]


def test_a_list_has_no_limit_but_max_chars(memory):
    memory.write({f"{n}.md": "x" for n in range(200)})
    assert len(memory.find("", path=".")) == 200
    report = memory.search("", path=".", max_chars=2000)
    assert report["total"] == 200 == len(report["results"]) + report["omitted"]


def test_a_month_runs_from_its_first_day_to_its_last(repo):
    assert repo.find("x", since="2026-08", until="2026-08") == ["b.md"]
    assert repo.find("x", since="2026-08-31", until="August 2026") == ["b.md"]


def test_a_list_admits_a_note_by_its_own_date_or_by_its_last_change(repo):
    assert "log/2020-01-05.md" in repo.find("", since="2026-08", until="2026-08")
    assert repo.find("", until="2020-01") == ["log/2020-01-05.md"]
    assert repo.find("", since="2023-01", until="2023-12") == []


def test_days_ago(memory):
    for days in (9, 7):
        memory.init().commit({f"{days}.md": "x"}, date=date.today() - timedelta(days))
    assert memory.find("", since="7d") == ["7.md"] and memory.find("", until="8d") == ["9.md"]


def test_commits_are_listed_newest_first_with_every_filter(repo):
    [commit] = repo.search("", action="history", since="2026-08", until="2026-08")["commits"]
    assert commit == {
        "commit": repo.git("rev-parse", "HEAD~"),
        "date": repo.git("log", "-1", "--format=%aI", "HEAD~"),
        "subject": "Add two",
        "paths": ["b.md", "log/2020-01-05.md"],
    }
    assert subjects(repo, path=".") == ["Add c", "Add two", "Add a"] and subjects(repo, path=".", limit=1) == ["Add c"]
    assert subjects(repo, where="type=person") == subjects(repo, path="system") == ["Add a"]
    assert subjects(repo, exclude="c.md") == ["Add two", "Add a"]
    assert repo.run("--history", "--path=c.md").stdout.endswith(" Add c (c.md)\n")
    assert repo.run("--history", "--path=absent").stdout.endswith("Try: without path (4 matching files).\n")


def test_a_commit_of_thousands_of_files_is_still_listed(memory):
    memory.init().commit({f"a-rather-long-name-{n}.md": "x" for n in range(2000)})
    [commit] = memory.search("", action="history", path=".")["commits"]
    assert len(commit["paths"]) + commit["more_paths"] == 2000


def test_history_searches_commit_messages(repo):
    [result] = repo.search("who asked Ines", action="history")["results"]
    assert (result["path"], result["source"], result["subject"]) == ("b.md", "message", "Add two")
    assert "Ines asked" in result["snippet"] and "commit message, 2026-08-31" in repo.run("--history", "ines").stdout
    assert repo.find("Ines", action="history", path="log") == ["log/2020-01-05.md"]
    assert repo.find("Ines", action="history", since="2026-09") == repo.find("Ines") == []
