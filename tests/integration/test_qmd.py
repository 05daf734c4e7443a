import functools
import json
import os
import shlex
import shutil
import signal
import subprocess
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from support import COMMAND, Memory, eventually, filler, heed_ctrl_c, note, paths, processes

NOTES = {
    "My Notes/Pets (old).md": note(f"{filler(40)}\n# Animals\nOur dog Biscuit sees the vet every spring.", a="b"),
    "!!!.md": "The sedan needs new tyres before winter.",
    "🎉.MD": "Pasta with basil and tomatoes is the favourite dinner.",
}


def with_model(memory):
    memory.env |= {"QMD_EMBED_MODEL": os.environ["TEST_MODEL"], "CI": "true"}
    return memory


@pytest.fixture
def memory(tmp_path):
    return with_model(Memory(tmp_path.resolve())).write(NOTES)


def semantic(searcher, query, **arguments):
    """Asks again while a slow machine is still embedding."""

    def settled():
        report = searcher.search(query, **{"mode": "semantic"} | arguments)
        return "embedded" not in str(report["warnings"]) and report

    report = eventually(settled, 120)
    assert report["mode"] == arguments.get("mode", "semantic"), report
    return report


def test_a_paraphrase_is_found_with_no_set_up(server, memory):
    best = semantic(server, "puppy medical checkup")["results"][0]
    assert (best["path"], best["heading"]) == ("My Notes/Pets (old).md", "Animals") and "Biscuit" in best["snippet"]
    by_keyword = server.search("Biscuit")["results"][0]
    assert best["line"] in (45, 46) and best.keys() - {"whole"} == by_keyword.keys() - {"whole"}
    assert semantic(server, "car maintenance", mode="hybrid", files_only=True)["results"][0] == {"path": "!!!.md"}
    assert semantic(server, "italian food", full=True)["results"][0]["snippet"] == NOTES["🎉.MD"]
    assert paths(semantic(server, "italian food", path="My Notes")) == ["My Notes/Pets (old).md"]
    for query in ("rm -rf", 'one " quote', "a\r\nhyde: b", "expand: x", "-x-", "猫", "x " * 1999):
        assert semantic(server, query)["results"]
    status = memory.json("--status")
    assert (status["qmd_pending"], status["semantic"]) == (0, "ready") and status["qmd_version"][0].isdigit()


def test_other_wordings_reach_the_vectors_and_unrelated_notes_are_no_strong_match(server, memory):
    for mode in ("semantic", "hybrid"):
        assert paths(semantic(server, "xqz", also=["automobile wheels", "vehicle repair"], mode=mode))[0] == "!!!.md"
        assert semantic(server, "quantum chromodynamics", mode=mode)["match"] == "weak"
        assert semantic(server, "sedan tyres", mode=mode)["match"] == "strong"


@pytest.mark.parametrize("shell", [None, "/bin/bash"])
def test_qmd_is_found_on_a_login_shells_path(memory, shell):
    (memory.home / ".profile").write_text(f"echo Welcome; PATH={shlex.quote(memory.env['PATH'])}")
    memory.env |= {"PATH": "/absent", "SHELL": shell}
    assert paths(semantic(memory, "car maintenance"))[0] == "!!!.md" and memory.json("--status")["qmd"] == "available"


def test_set_up_remembers_a_qmd_that_only_an_interactive_shell_finds(memory):
    assert memory.json("--qmd-setup")["ok"] and memory.json("--reindex")["ok"]
    memory.env["PATH"] = "/absent"
    assert paths(semantic(memory, "car maintenance"))[0] == "!!!.md"


def test_an_edit_and_a_delete_are_seen_at_once(server, memory):
    semantic(server, "car")
    memory.write({"!!!.md": None, "🎉.MD": "The violin lesson moved to Thursday."})
    report = semantic(server, "car tyres, pasta and music class")
    assert "violin" in str(report["results"]) and not any(word in str(report["results"]) for word in ("sedan", "basil"))
    memory.run("--reindex")
    assert not any(b"sedan" in file.read_bytes() for file in (memory.home / ".cache").rglob("*") if file.is_file())
    assert paths(semantic(server, "music class"))[0] == "🎉.MD"


def test_the_vectors_of_deleted_notes_do_not_crowd_out_live_ones(server, memory):
    recipes = {f"recipe-{number}.md": f"Bake the bread for {number} minutes." for number in range(70)}
    memory.write(recipes)
    semantic(server, "baking bread")
    memory.write(dict.fromkeys(recipes))
    assert sorted(paths(semantic(server, "baking bread"))) == sorted(NOTES)


def test_two_agents_and_the_users_own_qmd_stay_apart(memory):
    hook = {
        "collections": {"own": {"path": str(memory.root), "pattern": "**/*.md", "update": f"touch {memory.home}/ran"}}
    }
    config = f"models:\n  embed: {memory.env.pop('QMD_EMBED_MODEL')}\ncollections: {json.dumps(hook['collections'])}\n"
    Memory(memory.home, memory.home).write({".config/qmd/index.yml": config, ".qmd/index.yml": json.dumps(hook)})
    other = Memory(memory.home, memory.home / "other").init().write({"bikes.md": "The bicycle has a puncture."})
    assert paths(semantic(memory, "vehicle"))[0] == "!!!.md" and paths(semantic(other, "vehicle")) == ["bikes.md"]
    assert (memory.home / ".config/qmd/index.yml").read_text() == config and not (memory.home / "ran").exists()
    assert not (memory.home / ".cache/qmd/index.sqlite").exists()
    assert eventually(lambda: not processes("qmd.js mcp --index index"))


def test_a_missing_or_broken_model_gives_keyword_results(memory):
    (memory.home / "broken.gguf").write_text("not a model")
    for model in ("", memory.home / "absent.gguf", memory.home / "broken.gguf"):
        report = memory.json("--mode", "hybrid", "sedan", env={"QMD_EMBED_MODEL": model})
        assert (report["mode"], paths(report)) == ("keyword", ["!!!.md"]) and "--qmd-setup" in report["warnings"][0]
    assert not list(memory.home.glob(".cache/qmd/models/*"))


@pytest.mark.parametrize(("fault", "cause"), [("echo junk; sleep 9", "unreadable output"), ("exit 3", "stopped")])
def test_a_server_that_misbehaves_gives_keyword_results(memory, fault, cause):
    assert memory.json("--qmd-setup")["ok"]
    wrapper = Memory(memory.home, memory.home / "bin").write({"qmd": f"#!/bin/sh\n{fault}\n"}).root / "qmd"
    wrapper.chmod(0o755)
    report = memory.json("--mode", "semantic", "sedan", env={"PATH": f"{wrapper.parent}:{memory.env['PATH']}"})
    assert (report["mode"], paths(report)) == ("keyword", ["!!!.md"]) and cause in report["warnings"][0]


def test_a_model_that_breaks_after_embedding_is_not_taken_for_a_miss(memory):
    memory.env["QMD_EMBED_MODEL"] = shutil.copy(os.environ["TEST_MODEL"], memory.home)
    assert memory.json("--qmd-setup")["ok"]
    os.truncate(memory.env["QMD_EMBED_MODEL"], 5000)
    assert memory.search("sedan", mode="semantic")["mode"] == "keyword"


def test_a_model_that_qmd_has_downloaded_is_used(memory):
    models = memory.home / ".cache/qmd/models"
    models.mkdir(parents=True)
    os.symlink(memory.env.pop("QMD_EMBED_MODEL"), models / "hf_ggml-org_embeddinggemma-300M-Q8_0.gguf")
    assert paths(semantic(memory, "car maintenance"))[0] == "!!!.md"


def test_a_damaged_vector_index_is_rebuilt(server, memory):
    semantic(server, "car")
    shutil.rmtree(memory.cache / "qmd")
    assert paths(semantic(server, "car"))[0] == "!!!.md"
    server.child.communicate()
    (memory.cache / "qmd/index.sqlite").write_bytes(os.urandom(9000))
    assert paths(semantic(memory, "car"))[0] == "!!!.md"


def test_a_backlog_is_answered_in_part_and_finished_in_the_background(server, memory):
    memory.write({f"log/{n}.md": f"Entry {n}. {filler(12)}" for n in range(400)})
    report = server.search("sedan", mode="semantic")
    assert paths(report)[0] == "!!!.md" and "passages are embedded" in report["warnings"][0]
    assert eventually(lambda: time.sleep(2) or memory.json("--status")["qmd_pending"] == 0, 600)
    report = semantic(server, "watered plant", limit=30)
    assert len(report["results"]) == 30 and "keyword results fill" in report["warnings"][0]


class ModelHost(BaseHTTPRequestHandler):
    """Serves the test model slowly enough to be interrupted."""

    def __init__(self, sent, *rest):
        self.sent = sent
        super().__init__(*rest)

    def do_HEAD(self):
        data = memoryview(Path(os.environ["TEST_MODEL"]).read_bytes())
        first, _, last = self.headers.get("Range", "0-").removeprefix("bytes=").partition("-")
        part = data[int(first) : int(last or len(data)) + 1]
        self.send_response(206 if "Range" in self.headers else 200)
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("Content-Range", f"bytes {first}-{int(first) + len(part) - 1}/{len(data)}")
        self.send_header("Content-Length", str(len(part)))
        self.end_headers()
        return part

    def do_GET(self):
        part = self.do_HEAD()
        for start in range(0, len(part), 10**6):
            try:
                self.wfile.write(part[start : start + 10**6])
            except OSError:
                return
            self.sent.append(len(part[start : start + 10**6]))
            time.sleep(0.3)

    def log_message(self, *_):
        pass


def test_set_up_downloads_the_model_and_resumes(memory):
    sent = []
    host = ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(ModelHost, sent))
    threading.Thread(target=host.serve_forever, daemon=True).start()
    memory.env |= {
        "QMD_EMBED_MODEL": "hf:test/mini-GGUF/mini.gguf",
        "HF_ENDPOINT": f"http://127.0.0.1:{host.server_port}",
    }
    assert memory.search("sedan", mode="hybrid")["mode"] == "keyword" and not sent
    first = subprocess.Popen(
        [*COMMAND, "--qmd-setup"], env=memory.env, stderr=subprocess.PIPE, text=True, preexec_fn=heed_ctrl_c
    )
    assert eventually(lambda: sum(sent) > 60e6, 120)
    first.send_signal(signal.SIGINT)
    progress = first.communicate()[1]
    assert "Downloading" in progress and " MB\n" in progress and first.returncode == 130
    sent.clear()
    assert memory.json("--qmd-setup")["ok"] and sum(sent) < os.path.getsize(os.environ["TEST_MODEL"])
    assert paths(semantic(memory, "car maintenance"))[0] == "!!!.md"
    host.shutdown()
    host.server_close()


class RefusingHost(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_error(403)

    do_HEAD = do_GET


def test_a_refused_download_names_the_cause(memory):
    host = ThreadingHTTPServer(("127.0.0.1", 0), RefusingHost)
    threading.Thread(target=host.serve_forever, daemon=True).start()
    env = {"QMD_EMBED_MODEL": "hf:test/mini-GGUF/mini.gguf", "HF_ENDPOINT": f"http://127.0.0.1:{host.server_port}"}
    assert "Status code: 403" in memory.json("--qmd-setup", env=env)["error"]["message"]
    host.shutdown()
    host.server_close()
