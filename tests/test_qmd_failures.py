"""Stand-ins for the ways QMD breaks that the real one cannot be made to show. See integration/ for the real one."""

import json
import signal
import subprocess

import pytest

import memfs_search
from support import COMMAND, Server, eventually, paths, processes

pytestmark = pytest.mark.posix


def fake_qmd(memory, script):
    folder = memory.home / "bin"
    folder.mkdir()
    (folder / "qmd").write_text(f"#!/bin/sh\n{script}\n")
    (folder / "qmd").chmod(0o755)
    (folder / "model.gguf").write_text("GGUF")
    memory.env |= {"PATH": f"{folder}:{memory.env['PATH']}", "QMD_EMBED_MODEL": str(folder / "model.gguf")}
    return memory.write({"a.md": "kestrel"})


@pytest.fixture
def stuck(memory):
    """Like QMD, a launcher with a child; both name the home folder."""
    return fake_qmd(memory, 'sh -c "sleep 600; : $HOME/bin" & wait')


def assert_falls_back(report, *phrases):
    assert (report["mode"], paths(report)) == ("keyword", ["a.md"])
    assert all(phrase in report["warnings"][0] for phrase in phrases), report


def test_without_qmd_the_answer_is_by_keyword(memory):
    memory.write({"a.md": "kestrel"}).env["PATH"] = ""
    (memory.home / ".profile").write_text("PATH=")
    assert_falls_back(memory.search("kestrel", mode="hybrid"), "npm install -g @tobilu/qmd")
    assert memory.json("--qmd-setup")["error"]["code"] == "no_qmd"


def test_only_a_semantic_search_starts_a_login_shell(memory):
    (memory.home / ".profile").write_text("touch ~/started; PATH=")
    memory.env["PATH"] = ""
    assert memory.write({"a.md": "kestrel"}).find("kestrel") and not (memory.home / "started").exists()
    assert memory.find("kestrel", mode="hybrid") and (memory.home / "started").exists()


@pytest.mark.parametrize(
    ("script", "phrases"),
    [
        ("echo 'Error: NODE_MODULE_VERSION 115' >&2; exit 1", ["npm rebuild -g @tobilu/qmd"]),
        ("echo 'TypeError: boom' >&2; exit 1", ["boom", "--qmd-setup"]),
        ("kill -SEGV $$", ["failed", "--qmd-setup"]),
        ("exit 0", ["embedded nothing", "--qmd-setup"]),
    ],
)
def test_a_broken_qmd_gives_keyword_results_and_the_next_command(memory, script, phrases):
    assert_falls_back(fake_qmd(memory, script).search("kestrel", mode="semantic"), *phrases)


def test_a_time_out_leaves_no_child(stuck, monkeypatch):
    monkeypatch.setattr(memfs_search, "CHILD_SECONDS", 0.3)
    report = stuck.search_here("kestrel", mode="semantic")
    assert_falls_back(report, "timed out", "--qmd-setup")
    assert eventually(lambda: not processes(stuck.home / "bin"))


def test_a_cancel_stops_the_child_and_gets_no_answer(stuck):
    with Server(stuck) as server:
        server.send("tools/call", {"name": "memfs_search", "arguments": {"query": "x", "mode": "hybrid"}}, id="slow")
        assert eventually(lambda: processes(stuck.home / "bin"))
        assert server.request("ping", {})["result"] == {}
        server.send("notifications/cancelled", {"requestId": "slow"})
        assert server.find("kestrel") == ["a.md"]
        assert eventually(lambda: not processes(stuck.home / "bin"))


@pytest.mark.parametrize("ending", [None, signal.SIGTERM, signal.SIGINT])
def test_no_child_outlives_the_server(stuck, ending):
    server = Server(stuck)
    server.send("tools/call", {"name": "memfs_search", "arguments": {"query": "x", "mode": "hybrid"}}, id="slow")
    assert eventually(lambda: processes(stuck.home / "bin"))
    if ending:
        server.child.send_signal(ending)
    server.child.communicate(timeout=30)
    assert eventually(lambda: not processes(stuck.home / "bin"))


def test_a_command_answers_without_waiting_out_a_stuck_qmd(stuck):
    output = subprocess.check_output([*COMMAND, "--json", "--mode", "hybrid", "kestrel"], env=stuck.env, timeout=40)
    assert_falls_back(json.loads(output), "0 of 1 passage")
    assert eventually(lambda: not processes(stuck.home / "bin"))
