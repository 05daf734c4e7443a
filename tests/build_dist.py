"""Build a mod package for `letta install`: build_dist.py FOLDER"""

import json
import shutil
import sys
from pathlib import Path

import memfs_search


def build(folder):
    project = Path(memfs_search.__file__).parent
    (folder / "mods").mkdir(parents=True, exist_ok=True)
    for name in ("memfs_search.py", "README.md", "LICENSE"):
        shutil.copy(project / name, folder)
    (folder / "mods/index.mjs").write_text(
        memfs_search.bridge_source("../memfs_search.py", "python3", owns_script=False), "utf-8"
    )
    manifest = {
        "name": "memfs-search",
        "version": memfs_search.VERSION,
        "description": "Search a Letta Code agent's memory",
        "license": "MIT",
        "type": "module",
        "letta": {"manifestVersion": 1, "mods": ["./mods/index.mjs"]},
    }
    (folder / "package.json").write_text(json.dumps(manifest, indent=2) + "\n", "utf-8")
    return folder


if __name__ == "__main__":
    print(build(Path(sys.argv[1])))
