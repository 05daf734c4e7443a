import os
import subprocess
import sys

import pytest

from support import SCRIPT, WINDOWS, without_fts5

INSTALLED = ["__pycache__", "memfs-search", "memfs_search.mjs", "memfs_search.py"]


@pytest.fixture
def mods(memory):
    return memory.home / ".letta/mods"


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_install_can_be_repeated_and_uninstall_removes_only_its_own(memory, mods):
    assert memory.run("--install").stdout.endswith("run /reload.\n")
    (mods / "other.mjs").write_text("")
    (mods / "memfs_search.py").write_text("old version")
    assert memory.json("--install")["ok"] and (mods / "memfs_search.py").read_bytes() == SCRIPT.read_bytes()
    subprocess.run([sys.executable, mods / "memfs_search.py", "--install"], env=memory.env, check=True)
    assert names(mods) == [*INSTALLED, "other.mjs"]
    assert memory.json("--uninstall")["ok"] and names(mods) == ["other.mjs"]
    assert memory.json("--uninstall")["message"] == "Nothing was installed."


def test_a_script_that_the_user_copied_stays(memory, mods):
    mods.mkdir(parents=True)
    (mods / "memfs_search.py").write_bytes(SCRIPT.read_bytes())
    for action in ("--install", "--uninstall"):
        subprocess.run([sys.executable, mods / "memfs_search.py", action], env=memory.env, check=True)
    assert names(mods) == ["memfs_search.py"]


@pytest.mark.parametrize("name", ["memfs_search.mjs", "memfs-search"])
def test_a_strangers_file_is_neither_replaced_nor_removed(memory, mods, name):
    mods.mkdir(parents=True)
    (mods / name).write_text("mine")
    assert not memory.json("--install")["ok"] and memory.json("--uninstall")["message"] == "Nothing was installed."
    assert (mods / name).read_text() == "mine"


def test_letta_config_dir_is_honoured(memory):
    memory.run("--install", env={"LETTA_CONFIG_DIR": memory.home / "config"})
    assert names(memory.home / "config/mods") == INSTALLED


def launch(memory, *argv, **env):
    argv = [sys.executable, *argv] if WINDOWS else argv
    return subprocess.run(argv, env=memory.env | env, input="", capture_output=True, text=True)


def test_the_launcher_takes_the_same_arguments_and_starts_from_bytecode(memory, mods):
    memory.write({"a.md": "it's $HOME"}).run("--install")
    script = mods / "memfs_search.py"
    before = script.stat()
    script.write_bytes(b"?" * before.st_size)  # Only the bytecode can run now.
    os.utime(script, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert launch(memory, mods / "memfs-search", "--exact", "it's $HOME").stdout.endswith("a.md:1: it's $HOME\n")
    assert launch(memory, mods / "memfs-search", "--absent").returncode == 2


@pytest.mark.posix
def test_the_launcher_works_through_a_link_and_outlives_the_python_that_installed_it(memory, mods):
    folder = memory.home / "it's a \\N 'bin'''"
    folder.mkdir()
    os.symlink(os.path.realpath(sys.executable), folder / "installer")
    launch(memory, folder / "installer", SCRIPT, "--install")
    os.symlink(mods / "memfs-search", folder / "mem")
    assert launch(memory, folder / "mem", "--version", PATH="").stdout.startswith("memfs_search")
    (folder / "installer").rename(folder / "python3")
    assert launch(memory, folder / "mem", "--version", PATH=str(folder)).stdout.startswith("memfs_search")


def test_a_python_without_fts5_installs_nothing(memory, mods):
    assert memory.json("--install", env=without_fts5(memory))["error"]["code"] == "no_fts5" and not mods.exists()


def test_a_copy_of_the_js_mod_is_named(memory, mods):
    copy = memory.home / ".letta/agents/one/memory/mods/memfs-search.mjs"
    copy.parent.mkdir(parents=True)
    copy.touch()
    assert f"delete {copy}" in memory.run("--install").stderr
