"""The oldest git that the README names."""

import os

from support import paths


def test_dates_and_history_work_on_git_2_25(memory):
    memory.init().commit({"notes/a.md": "## Home\nOslo\n", "b.md": "x"}, date="2024-01-05")
    memory.commit({"notes/a.md": "## Home\nBergen\n"}, date="2024-02-05")
    memory.git("mv", "notes/a.md", "notes/c.md")
    memory.commit({}, date="2024-03-05")
    memory.env["PATH"] = os.environ["OLD_GIT"] + os.pathsep + memory.env["PATH"]
    assert memory.git("--version") == "git version 2.25.0"
    for folder, path in ((memory.root, "notes/c.md"), (memory.root / "notes", "c.md")):
        assert memory.json("--memory-dir", folder, "Bergen")["results"][0]["updated"] == "2024-03-05"
        report = memory.json("--memory-dir", folder, "--history", "home")
        assert (paths(report), report["results"][0]["now"]) == ([path], "Bergen")
