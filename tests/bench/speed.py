"""Time memfs_search beside ripgrep and QMD, where they are on PATH; with --wide, every feature through every interface.

Figures are medians in milliseconds. Semantic and hybrid search are timed if QMD_EMBED_MODEL names a model file.
"""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from corpus import Writer
from support import COMMAND, Memory, Server

RUNS = 9
LAUNCHER = ".letta/mods/memfs-search"


def timed(call, *arguments):
    started = time.perf_counter()
    call(*arguments)
    return 1000 * (time.perf_counter() - started)


def race(label, ours, peer, theirs, inputs):
    """The two sides take turns, so that a busy moment costs both."""
    rounds = [(timed(ours, given), timed(theirs, given) if shutil.which(peer) else 0) for given in inputs]
    mine, other = map(median, zip(*rounds))
    print(f"  {label:<14}{mine:9.1f}" + (f"   {peer:<4}{other:9.1f}{other / mine:7.1f}x" if other else ""), flush=True)


def run(memory, *argv):
    return subprocess.run(argv, env=memory.env, cwd=memory.home, capture_output=True)


def peak_megabytes(memory, query):
    """Through a small parent, since a child's peak starts at its parent's size."""
    peak = "import os, sys; print(os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0)[2].ru_maxrss)"
    output = run(memory, sys.executable, "-c", peak, *COMMAND, "--", query).stdout
    return int(output.split()[-1]) / (2**20 if sys.platform == "darwin" else 2**10)


def wordings(query):
    words = query.split()
    return [" ".join(words[start : start + 4][::-1]) for start in range(3)]


def against_peers(memory, queries):
    def ripgrep(query):
        run(memory, "rg", "-ilF", *(f"-e{word}" for word in sorted(query.split(), key=len)[-3:]), memory.root)

    def ripgrep_lines(query):
        run(memory, "rg", "-inF", f"-e{query}", memory.root)

    def edit(query):
        with open(edited, "a", encoding="utf-8") as file:
            print(query, file=file)
        server.call(query=query)

    def search(query):
        assert memory.json("--", query)["ok"]

    def launch(query):
        run(memory, memory.home / LAUNCHER, "--json", "--", query).check_returncode()

    def search_qmd(query):
        run(memory, "qmd", "search", "--json", query)

    def first_search(fresh):
        assert fresh.json("--", queries[0])["ok"]

    def add_collection(fresh):
        run(fresh, "qmd", "collection", "add", memory.root, "--name", "memory")

    edited = next(memory.root.rglob("*.md"))
    other_homes = [Memory(tempfile.mkdtemp(dir=memory.home), memory.root) for _ in range(2)]
    race("first search", first_search, "qmd", add_collection, [*other_homes, memory])
    race("the script", search, "qmd", search_qmd, queries[:RUNS])
    memory.run("--install").check_returncode()
    race("the launcher", launch, "qmd", search_qmd, queries[:RUNS])
    with Server(memory) as server:
        server.call(query="warm up")
        race("warm call", lambda query: server.call(query=query), "rg", ripgrep, queries)
        race("with also", lambda query: server.call(query=query, also=wordings(query)), "rg", ripgrep, queries)
        race("exact", lambda query: server.call(query=query, exact=True), "rg", ripgrep_lines, queries)
        race("after an edit", edit, "rg", ripgrep, queries[:RUNS])
    [index] = memory.home.glob(".cache/memfs-search/*/notes.sqlite")
    size = index.stat().st_size / 2**20
    index.unlink()
    print(f"  index {size:.1f} MB, peak memory while building it {peak_megabytes(memory, queries[0]):.0f} MB")


def against_qmd_query(memory, queries):
    memory.run("--qmd-setup", timeout=None).check_returncode()
    folder = memory.cache / "qmd"
    private = ["env", f"QMD_CONFIG_DIR={folder}", f"INDEX_PATH={folder}/index.sqlite", "qmd", "--index", "index"]

    def query_qmd(query):
        run(memory, *private, "query", f"vec: {query}", "--no-rerank", "--json").check_returncode()

    with Server(memory) as server:
        assert server.search("warm up", mode="semantic")["mode"] == "semantic"
        race("warm semantic", lambda query: server.call(query=query, mode="semantic"), "qmd", query_qmd, queries[:5])


def features(writer, queries, semantic):
    query = {"query": queries[0]}
    rare = max(writer.words[100:200], key=len)
    return {
        "question": query,
        "also": query | {"also": queries[1:4]},
        "exact": {"query": rare, "exact": True},
        "exact, common": {"query": "the", "exact": True},
        "miss": {"query": "which xylophone quartz", "path": "topic-0"},
        "typo": {"query": rare[:3] + rare[4:]},
        "Chinese": {"query": writer.chinese(12)},
        "common word": {"query": "the"},
        "paragraph": {"query": " ".join(writer.paragraph() for _ in range(10))[:4000]},
        "path": query | {"path": "topic-1"},
        "exclude": query | {"exclude": "topic-1*"},
        "where": query | {"where": "type=kind3"},
        "since": query | {"since": "2026-01-01"},
        "full": query | {"full": True},
        "assets": query | {"assets": True},
        "status": {"action": "status"},
        "list": {"path": "."},
        "recent list": {"since": "7d"},
        "commit list": {"action": "history", "path": "."},
        "history": query | {"action": "history"},
        "exact history": {"query": rare, "exact": True, "action": "history"},
        **{mode: query | {"mode": mode} for mode in ("semantic", "hybrid") if semantic},
    }


def flags(arguments):
    for name, given in arguments.items():
        for value in given if isinstance(given, list) else [given]:
            yield f"--{name}" if value is True else f"--{name}={value}"


def after_a_commit(memory, server, action):
    memory.commit({"log/0.md": str(time.time())})
    return timed(lambda: server.call(query="ticket", action=action))


def through_every_interface(memory, cases):
    def shell(arguments):
        return timed(lambda: run(memory, memory.home / LAUNCHER, *flags(arguments)).check_returncode())

    def mod(arguments):
        print(json.dumps(arguments), file=node.stdin, flush=True)
        return float(node.stdout.readline())

    host = ["node", Path(__file__).with_name("mod_host.mjs")] if shutil.which("node") else ["true"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Server(memory) as server, subprocess.Popen(host, env=memory.env, **pipes) as node:
        interfaces = {
            "shell": shell,
            "--json": lambda arguments: timed(lambda: memory.json(stdin=json.dumps(arguments))),
            "MCP": lambda arguments: timed(lambda: server.call(**arguments)),
            **({"mod": mod} if shutil.which("node") else {}),
        }
        print(" " * 16 + "".join(f"{name:>9}" for name in interfaces))
        for name, arguments in cases.items():
            times = [median(call(arguments) for _ in range(5)) for call in interfaces.values()]
            print(f"  {name:<14}" + "".join(f"{spent:9.1f}" for spent in times), flush=True)
        for label, action in (("after a commit", "search"), ("history after a commit", "history")):
            print(f"  {label:<32}{median(after_a_commit(memory, server, action) for _ in range(5)):9.1f}")
        message = cases["question"]["query"]
        hook = median(timed(lambda: memory.run("--hook", stdin=json.dumps({"prompt": message}))) for _ in range(5))
        print(f"  {'--hook':<23}{hook:9.1f}")
        if "mod" in interfaces:
            memory.write({"../.letta/mods/memfs_search.state/bench.json": '{"version": 1, "recall": true}'})
            print(f"  {'recall':<41}{median(mod({'message': message}) for _ in range(5)):9.1f}")
    for action in ("status", "diff"):
        print(f"  sync {action:<9}{median(timed(memory.run, '--sync', action) for _ in range(3)):9.1f}")


def measure(home, count, options):
    writer, memory = Writer(options.seed), Memory(home)
    if semantic := "QMD_EMBED_MODEL" in os.environ:  # before QMD first runs, and writes its default into its config
        memory.env["QMD_EMBED_MODEL"] = os.environ["QMD_EMBED_MODEL"]
    if options.folder:
        shutil.copytree(options.folder, memory.root, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
        lines = [line for path in memory.root.rglob("*.md") for line in path.read_text("utf-8", "replace").split("\n")]
        phrases = [" ".join(words[:7]) for line in lines if len(words := re.findall(r"\w+", line)) > 6]
        queries = writer.chance.choices(phrases, k=30)
    else:
        writer.fill(memory, count, options.size)
        queries = [writer.phrase(7) for _ in range(30)]
    memory.init().git("config", "gc.auto", "0")
    memory.commit({})
    print(f"{sum(1 for _ in memory.root.rglob('*.md')):,} files")
    time.sleep(2.5)  # Files changed within the last two seconds are read again on every search.
    against_peers(memory, queries)
    if options.wide:
        writer.add_history(memory, 2000)
        time.sleep(2.5)
    if semantic:
        against_qmd_query(memory, queries)
    if options.wide:
        through_every_interface(memory, features(writer, queries, semantic))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[70, 1000, 10_000])
    parser.add_argument("--size", type=int, default=2700, help="characters in a generated note")
    parser.add_argument("--folder", type=Path, help="time a copy of this memory instead")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--wide", action="store_true", help="also adds 2,000 commits, for history and sync")
    options = parser.parse_args()
    for count in [0] if options.folder else options.files:
        with tempfile.TemporaryDirectory() as home:
            measure(Path(home).resolve(), count, options)


if __name__ == "__main__":
    main()
