"""What only Windows can show. `make test-windows` runs these with the rest of the suite."""

import os
import subprocess
import sys

from bridge_host import host, slash
from support import COMMAND


def test_this_is_windows():
    assert sys.platform == "win32"


def test_the_bridge_works_under_node(memory):
    memory.write({"猫/a.md": "Zoë has a kestrel"}).run("--install")
    assert host(memory, "return call({query: 'zoë'})") == "猫/a.md"
    assert "Zoë has a kestrel" in slash(memory, "kestrel")[0]


def test_paths_go_in_with_either_slash_and_come_out_with_one(memory):
    memory.write({"a/b/c.md": "tea", "d.md": "tea"})
    assert memory.find("tea", path="a\\b") == memory.find("tea", path=str(memory.root / "a")) == ["a/b/c.md"]


def test_pipes_carry_utf_8_and_bare_line_feeds(memory):
    memory.write({"猫.md": "tea"})
    done = subprocess.run([*COMMAND, "tea", "--files-only"], env=memory.env, input=b"", capture_output=True)
    assert done.stdout == "猫.md\n".encode()


def test_the_cache_is_under_local_app_data(memory):
    memory.env["LOCALAPPDATA"] = str(memory.home / "Local")
    assert memory.cache.parent == memory.home / "Local/memfs-search"


def test_an_edit_is_seen_while_its_writer_still_has_the_file_open(server, memory):
    with open(memory.write({"a.md": "alpha\n"}).root / "a.md", "a") as file:
        assert server.find("alpha")
        print("bravo", file=file, flush=True)
        os.fsync(file.fileno())
        assert server.find("bravo")


def test_semantic_search_says_that_it_does_not_run_here(memory):
    report = memory.write({"a.md": "tea"}).search("tea", mode="hybrid")
    assert report["results"] and "does not run on Windows" in report["warnings"][0]
    assert "does not run on Windows" in memory.json("--qmd-setup")["error"]["message"]
