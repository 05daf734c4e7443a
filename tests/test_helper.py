"""On Linux a second process helps with a large job. Whatever becomes of it, the index is the same, and it is gone."""

import os
import signal
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

import memfs_search
from support import COMMAND, eventually, filler, paths

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="there is no helper elsewhere")


def notes(edition, count=60):
    """About ten passages each, of which an edition changes two."""
    return {f"{n}.md": f"Kestrel{edition} mark{n}x.\n{filler(40)}- [[b{n}]]\n{edition}\n" for n in range(count)}


def contents(memory, cache):
    """Every token at its place, and every spelling."""
    [index] = (memory.home / cache).rglob("notes.sqlite")
    with closing(sqlite3.connect(index)) as db:
        db.execute("CREATE VIRTUAL TABLE temp.tokens USING fts5vocab(main, fts, instance)")
        return db.execute("SELECT * FROM tokens").fetchall(), db.execute("SELECT * FROM spellings").fetchall()


def children_of(pid):
    return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()


def refuse():
    raise BlockingIOError("no more processes")


MISHAPS = {
    "none": lambda: None,
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "stuck": lambda: time.sleep(600),
    "out of memory": lambda: bytearray(2**60),
}


@pytest.mark.parametrize("mishap", MISHAPS)
def test_the_index_is_the_same_as_without_it(memory, monkeypatch, mishap):
    statements, parent, helped = memfs_search.Writer.statements, os.getpid(), memory.home / "helped"

    def failing_at_the_second_batch(writer, changes):
        if os.getpid() != parent:
            if helped.exists():
                MISHAPS[mishap]()
            helped.touch()
        return statements(writer, changes)

    monkeypatch.setattr(memfs_search.Writer, "statements", failing_at_the_second_batch)
    monkeypatch.setattr(memfs_search, "HELPER_SECONDS", 1)
    for edition in ("alpha", "bravo"):
        helped.unlink(missing_ok=True)
        report = memory.write(notes(edition)).search_here("mark7x", memory.session("with"))
        assert paths(report) == ["7.md"] and helped.exists()
        with monkeypatch.context() as patch:
            patch.setattr(os, "fork", refuse)
            assert memory.search_here("mark7x", memory.session("without")) == report
        assert contents(memory, "with") == contents(memory, "without")


def test_an_edit_needs_none(memory, monkeypatch):
    session = memory.session()
    memory.write(notes("alpha")).search_here("alpha", session)
    monkeypatch.setattr(os, "fork", lambda: pytest.fail("forked"))
    assert paths(memory.write(notes("bravo", count=1)).search_here("bravo", session)) == ["0.md"]


def test_history_has_one_too(memory):
    memory.init().commit(notes("alpha"))
    memory.commit(dict.fromkeys(notes("alpha")))
    assert memory.find("mark7x", action="history") == ["7.md"]


def test_a_server_keeps_neither_process_nor_pipe(server, memory):
    def open_files_after(edition):
        memory.write(notes(edition))
        assert server.search(edition)["total"] == 60 and not children_of(server.child.pid)
        return len(os.listdir(f"/proc/{server.child.pid}/fd"))

    assert open_files_after("alpha") == open_files_after("bravo")


@pytest.mark.parametrize("ending", ["SIGKILL", "SIGTERM"])
def test_it_ends_with_its_parent_and_lets_go_of_the_output(memory, ending):
    memory.write(notes("alpha", count=1500))
    with subprocess.Popen([*COMMAND, "alpha"], env=memory.env, stdout=subprocess.PIPE) as child:
        assert eventually(lambda: children_of(child.pid))
        child.send_signal(getattr(signal, ending))
        assert child.communicate(timeout=memfs_search.HELPER_SECONDS - 1)[0] == b""
    assert memory.search("alpha")["total"] == 1500
