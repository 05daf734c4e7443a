import subprocess
import sys

import pytest

from support import SCRIPT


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
    assert names(mods) == ["memfs_search.mjs", "memfs_search.py", "other.mjs"]
    assert memory.json("--uninstall")["ok"] and names(mods) == ["other.mjs"]
    assert memory.json("--uninstall")["files"] == []


def test_a_script_that_the_user_copied_stays(memory, mods):
    mods.mkdir(parents=True)
    (mods / "memfs_search.py").write_bytes(SCRIPT.read_bytes())
    for action in ("--install", "--uninstall"):
        subprocess.run([sys.executable, mods / "memfs_search.py", action], env=memory.env, check=True)
    assert names(mods) == ["memfs_search.py"]


def test_a_strangers_file_is_neither_replaced_nor_removed(memory, mods):
    mods.mkdir(parents=True)
    (mods / "memfs_search.mjs").write_text("mine")
    assert not memory.json("--install")["ok"] and memory.json("--uninstall")["files"] == []
    assert (mods / "memfs_search.mjs").read_text() == "mine"


def test_letta_config_dir_is_honoured(memory):
    memory.run("--install", env={"LETTA_CONFIG_DIR": memory.home / "config"})
    assert names(memory.home / "config/mods") == ["memfs_search.mjs", "memfs_search.py"]
