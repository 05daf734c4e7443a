"""The bridge under bare Node, where its life cycle can be steered."""

import json
import os
import subprocess
import sys

import pytest

from bridge_host import host, slash
from support import Memory, eventually, processes, without_fts5


@pytest.fixture
def memory(tmp_path):
    memory = Memory(tmp_path.resolve() / 'it\'s "a" `${home}`').write({"a.md": "kestrel"})
    memory.run("--install")
    yield memory
    assert eventually(lambda: not processes(memory.home))


def test_the_child_starts_lazily_is_reused_and_lets_node_exit(memory):
    body = """const before = children(); await call({query: 'x'});
        return [before, children(), await call({query: 'kestrel'}), children()]"""
    before, first, answer, second = host(memory, body)
    assert (before, len(first), answer, second) == ([], 1, "a.md", first)


def test_parallel_calls_each_get_their_own_agents_memory(memory):
    other = Memory(memory.home, memory.home / ".letta/agents/other/memory").write({"b.md": "kestrel"})
    contexts = [{}, {"memfs": {"memoryDir": str(other.root)}}, {"memfs": None, "agent": {"id": "other"}}] * 10
    body = f"return Promise.all({json.dumps(contexts)}.map((ctx) => call({{query: 'kestrel'}}, ctx)))"
    assert host(memory, body) == ["a.md", "b.md", "b.md"] * 10


@pytest.mark.parametrize("ctx", ["{memfs: {enabled: false}}", "{memfs: null}", "{memfs: {}, agent: {id: 'gone'}}"])
def test_without_a_memory_from_the_host_there_is_no_search(memory, ctx):
    answer = host(memory, f"return call({{query: 'kestrel'}}, {ctx})", MEMORY_DIR=str(memory.root))
    assert answer["status"] == "error" and answer["content"].startswith("Error:")


def test_a_dead_child_is_replaced_and_dispose_ends_it(memory):
    body = """await call({query: 'x'}); process.kill(children()[0], 'SIGKILL');
        const answer = await call({query: 'kestrel'}); dispose();
        while (children().length) await new Promise((done) => setTimeout(done, 50));
        return answer"""
    assert host(memory, body) == "a.md"


def test_an_abort_answers_at_once_and_the_next_call_works(memory):
    body = """const abort = new AbortController(), slow = call({query: 'x'}, {signal: abort.signal});
        abort.abort(); return [(await slow).content, await call({query: 'kestrel'})]"""
    assert host(memory, body) == ["Error: The search was cancelled.", "a.md"]


def test_an_answer_never_passes_lettas_limit(memory):
    memory.write({f"{n}.md": "kestrel " + "😀" * 5000 for n in range(9)})
    body = "return (await call({query: 'kestrel', files_only: false, full: true, limit: 9, max_chars: 99999})).length"
    assert 10_000 < host(memory, body) <= 30_000


def test_the_slash_command_only_searches(memory):
    found, *refused = slash(memory, "kestrel -n 1", "--reindex", "x --memory-dir /")
    assert "a.md:1" in found and all("only searches" in text for text in refused)


def test_the_slash_command_honours_quotes_and_takes_unknown_options_for_words(memory):
    memory.write({"my notes/a.md": "Don't git push --force.", "b.md": "force git push, push, don't"})
    lines = ['push --path "my notes"', "don't --path='my notes'", "git push --force", '"git push --force" --exact']
    assert all(text.split("\n")[2].removeprefix("1. ").startswith("my notes/a.md:1") for text in slash(memory, *lines))
    assert all("--exact" in text and "--install" not in text for text in slash(memory, "--help", "x -h"))


def test_the_slash_command_answers_within_lettas_thirty_seconds(memory):
    os.mkfifo(memory.init().write({".git/config": None}).root / ".git/config")  # Git waits for ever to read it.
    body = """const began = Date.now(), {output} = await command.run({args: '--history x', memfs});
        return [output, Date.now() - began]"""
    output, milliseconds = host(memory, body, COMMANDS="1")
    assert "No answer in time" in output and milliseconds < 30_000


def test_a_python_without_fts5_is_passed_over(memory):
    wrapper = f'#!/bin/sh\nshift 2\nPYTHONPATH=$HOME exec {sys.executable} "$@"\n'  # without -I -S
    assert without_fts5(memory) == {"PYTHONPATH": memory.env["HOME"]}
    folder = Memory(memory.home, memory.home / "bin").write({"python3": wrapper}).root
    (folder / "python3").chmod(0o755)
    bridge = memory.home / ".letta/mods/memfs_search.mjs"
    bridge.write_text(bridge.read_text().replace(json.dumps(sys.executable), '"/absent"'))
    assert "has no FTS5" in host(memory, "return call({query: 'kestrel'})", PATH=str(folder))["content"]
    os.symlink(os.path.realpath(sys.executable), folder / "python")
    assert host(memory, "return call({query: 'kestrel'})", PATH=str(folder)) == "a.md"


def test_any_python3_serves_once_the_installing_one_is_gone(memory):
    folder = memory.home / "bin"
    folder.mkdir()
    os.symlink(os.path.realpath(sys.executable), folder / "installer")
    subprocess.run([folder / "installer", memory.home / ".letta/mods/memfs_search.py", "--install"], env=memory.env)
    (folder / "installer").rename(folder / "python3")
    assert host(memory, "return call({query: 'kestrel'})", PATH=str(folder)) == "a.md"
    (folder / "python3").unlink()
    assert "python3 on PATH" in host(memory, "return call({query: 'kestrel'})", PATH=str(folder))["content"]
