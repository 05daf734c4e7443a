"""The manual's recipes work as typed."""

import re
import subprocess

import pytest

from support import PROJECT

README = (PROJECT / "README.md").read_text("utf-8")
RECIPES = README.partition("## Recipes")[2].partition("\n## ")[0]
ROWS = re.findall(r"(?m)^\| .+? \| `(.+)` \| `(.+)` \|$", RECIPES)


@pytest.mark.posix
def test_every_recipe_shows_what_the_table_says(memory):
    def shell(script):
        alias = 'mem() { "$HOME/.letta/mods/memfs-search" "$@"; }\n'
        argv = ["bash", "-euo", "pipefail", "-c", alias + script.replace("\\|", "|")]
        return subprocess.run(
            argv, env=memory.env, cwd=PROJECT, capture_output=True, encoding="utf-8", check=True
        ).stdout

    del memory.env["MEMORY_DIR"]
    memory.run("--install")
    for setting in ("user.name Ada", "user.email ada@example.org"):
        memory.git("config", "--global", *setting.split())
    [set_up] = re.findall(r"(?s)```sh\n(.*?)```", RECIPES)
    memory.env["MEMORY_DIR"] = shell(set_up + 'echo "$MEMORY_DIR"').splitlines()[-1]
    assert len(ROWS) == RECIPES.count("\n| ") - 1
    for command, shown in ROWS:
        assert shown in shell(command), command


def test_the_first_search_gives_the_reply_that_is_shown(memory):
    [words] = re.findall(r"(?m)^python3 memfs_search.py (--memory-dir .*?) +#", README)
    reply = re.search(r"(?s)```text\n(.*?)```", README)[1]
    undated = [re.sub(r"edited [\d-]+", "", text) for text in (reply, memory.run(*words.split(), cwd=PROJECT).stdout)]
    assert undated[0] == undated[1]
