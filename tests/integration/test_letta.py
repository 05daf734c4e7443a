import shlex
import shutil
import subprocess
import sys

import pytest

from build_dist import build
from letta_host import Letta
from support import COMMAND, SCRIPT, Memory, eventually, note, processes

NOTES = {"birds.md": note("The kestrel nests in the barn.", name="birds", description="Birds")}


@pytest.fixture
def letta(tmp_path):
    host = Letta(tmp_path.resolve())
    yield host
    host.model.shutdown()
    assert eventually(lambda: not processes(host.home / ".letta/mods"))


def test_search_status_and_a_bad_argument_after_installing_from_a_clone(letta):
    origin = Memory(letta.home, letta.home / "origin").init()
    origin.commit({"memfs_search.py": SCRIPT.read_bytes()})
    origin.git("clone", origin.root.as_uri(), letta.home / "clone")
    subprocess.run([sys.executable, letta.home / "clone/memfs_search.py", "--install"], env=letta.env, check=True)
    shutil.rmtree(letta.home / "clone")
    old_mod = (
        "export default (letta) => letta.tools.register({name: 'memfs_search', description: 'old', run: () => 'old'})"
    )
    (letta.home / ".letta/mods/a-old.mjs").write_text(old_mod)
    agent = letta.create_agent(NOTES)
    old_style = {
        "action": "search",
        "query": "kestrel",
        "mode": "keyword",
        "limit": 5,
        "files_only": False,
        "full": False,
    }
    found, status, refused = letta.call(agent, old_style, {"action": "status"}, {"query": "x", "limit": "many"})
    assert "birds.md:5" in found and "in the barn" in found
    assert status.startswith(f"MEMORY_DIR: {letta.memory(agent).root}\nexists: yes")
    assert refused.startswith("Error: limit")


def test_an_inherited_memory_dir_is_ignored(letta):
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    parent, child = letta.create_agent({"secret.md": "kestrel secret"}), letta.create_agent(NOTES)
    inherited = {"MEMORY_DIR": str(letta.memory(parent).root), "AGENT_ID": parent}
    assert letta.call(child, {"query": "kestrel", "files_only": True}, env=inherited) == ["birds.md"]


def test_the_package_installs(letta):
    letta.run("install", build(letta.home / "dist"))
    shutil.rmtree(letta.home / "dist")
    assert "in the barn" in letta.call(letta.create_agent(NOTES), {"query": "kestrel"})[0]


def test_lettas_own_hook_judges_a_merge(letta):
    memory = letta.memory(letta.create_agent(NOTES))
    memory.git("checkout", "-b", "remote")
    memory.git("update-ref", "refs/remotes/origin/main", memory.commit({"birds.md": "no frontmatter\n"}))
    memory.git("checkout", "main")
    memory.commit({"birds.md": NOTES["birds.md"] + "More.\n"})
    resolve = ("--sync", "resolve", "--resolutions")
    assert memory.json(*resolve, '[{"label": "birds", "resolution": "block"}]')["error"]["code"] == "hook_rejected"
    assert memory.json(*resolve, '[{"label": "birds", "resolution": "file"}]')["ok"]


def test_the_slash_command_and_reload_in_the_terminal_ui(letta):
    def tmux(*argv):
        command = ["tmux", "-u", "-L", "test", *argv]
        return subprocess.check_output(command, env=letta.env, cwd=letta.home / "project", encoding="utf-8")

    def screen():
        return tmux("capture-pane", "-p")

    def press(*keys, until):
        """The UI drops keys while it starts or reloads, so they are sent again."""

        def attempt():
            tmux("send-keys", *keys)
            return eventually(until, 5)

        assert eventually(attempt, 30), screen()

    def enter(line, expected):
        seen = screen().count(expected)
        press("-l", line, until=lambda: screen().rpartition("›")[2].lstrip().startswith(line))
        press("Enter", until=lambda: screen().count(expected) > seen)

    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    command = shlex.join([shutil.which("letta"), "--backend", "local", "--agent", letta.create_agent(NOTES)])
    tmux("new-session", "-d", "-x", "120", "-y", "100", f"PATH={shlex.quote(letta.env['PATH'])} {command}")
    try:
        assert eventually(lambda: "test · mock" in screen(), 60), screen()
        enter("/reload", "Reloaded")
        enter("/memfs-search kestrel", "nests in the barn")
        [first] = processes(letta.home / ".letta/mods")
        enter("/reload", "Reloaded")
        assert eventually(lambda: first not in processes(letta.home / ".letta/mods"))
        enter("/memfs-search --status", "markdown_files: 4")
    finally:
        tmux("kill-server")
