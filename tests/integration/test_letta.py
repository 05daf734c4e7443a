import re
import shutil
import subprocess
import sys

import pytest

from build_dist import build
from letta_host import TOOL, terminal
from support import COMMAND, PROJECT, SCRIPT, Memory, eventually, note, processes

NOTES = {"birds.md": note("The kestrel nests in the barn.", name="birds", description="Birds")}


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


def test_other_wordings_exact_matches_lists_and_history(letta):
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    agent = letta.create_agent(NOTES)
    letta.memory(agent).commit(
        {"birds.md": NOTES["birds.md"].replace("barn", "tower")}, "Ines saw it move", "2030-01-01"
    )
    also, exact, notes, commits, message = letta.call(
        agent,
        {"query": "kestrel home", "also": ["kestrel nest tower"], "limit": 2.5},
        {"query": "name: bird", "exact": True},
        {"since": "2030-01"},
        {"since": "2030-01", "action": "history"},
        {"query": "Ines", "action": "history"},
    )
    assert also.startswith("Strong match") and "in your prompt" in also and exact.endswith("birds.md:2: name: birds")
    assert "2030-01-01 birds.md" in notes and "Ines saw it move (birds.md)" in commits and "commit message" in message


def test_subagents_search_their_parents_memory(letta):
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    letta.create_agent({"secret.md": "kestrel secret"})
    parent = letta.create_agent(NOTES)
    [line] = re.findall(r"Search memory with: (.*) WORDS", (PROJECT / "README.md").read_text("utf-8"))
    shell = ("Bash", {"command": f"{line} kestrel", "description": "Search"})
    [fresh] = letta.delegate(parent, {"fork_context": False}, shell)
    custom = note("Find things.", name="finder", description="Finds things", tools="Bash, memfs_search")
    Memory(letta.home, letta.home / "project").write({".letta/agents/finder.md": custom})
    for found in (fresh, *letta.delegate(parent, {"subagent_type": "finder"}, shell, (TOOL, {"query": "kestrel"}))):
        assert "in the barn" in found and "secret" not in found


def test_an_upgrade_from_the_first_release(letta):
    released = letta.home / "memfs_search.py"
    shown = subprocess.run(["git", "show", "7e3552a:memfs_search.py"], cwd=PROJECT, capture_output=True)
    if shown.returncode:
        pytest.skip("needs a clone with the project's history")
    released.write_bytes(shown.stdout)
    subprocess.run([sys.executable, released, "--install"], env=letta.env, check=True)
    agent = letta.create_agent(NOTES)
    old_cache = letta.memory(agent).root / ".git/memfs-search"
    assert "in the barn" in letta.call(agent, {"query": "kestrel"})[0] and old_cache.exists()
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    assert "in the barn" in letta.call(agent, {"query": "x", "also": ["kestrel"]})[0] and not old_cache.exists()
    subprocess.run([*COMMAND, "--uninstall"], env=letta.env, check=True)
    assert not list((letta.home / ".letta/mods").glob("*memfs*"))


def test_an_export_carries_no_copy_of_deleted_text(letta):
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    agent = letta.create_agent(NOTES)
    letta.memory(agent).write({"key.md": "correcthorsebattery"}).search("x")
    letta.memory(agent).write({"key.md": None})
    letta.run("--backend", "local", "memory", "export", "--agent", agent, "--out", letta.home / "export")
    files = [file for file in (letta.home / "export").rglob("*") if file.is_file()]
    assert files and not any(b"correcthorse" in file.read_bytes() for file in files)


def test_install_says_how_to_remove_the_js_mod(letta):
    letta.run("install", build(letta.home / "dist"))
    registry = letta.home / ".letta/mods/packages.json"
    assert not Memory(letta.home).json("--install").get("warnings")
    manifest = letta.home / "dist/package.json"
    manifest.write_text(manifest.read_text().replace('"memfs-search"', '"@letta-ai/memfs-search"'))
    letta.run("install", letta.home / "dist")
    [advice] = Memory(letta.home).json("--install")["warnings"]
    letta.run(*advice.partition("run: letta ")[2].split())
    assert "@letta-ai" not in registry.read_text()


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
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    with terminal(letta, letta.create_agent(NOTES)) as enter:
        enter("/reload", "Reloaded")
        enter("/memfs-search kestrel", "nests in the barn")
        [first] = processes(letta.home / ".letta/mods")
        enter("/reload", "Reloaded")
        assert eventually(lambda: first not in processes(letta.home / ".letta/mods"))
        enter("/memfs-search --status", "markdown_files: 4")
