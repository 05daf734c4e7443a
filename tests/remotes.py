"""Memories that have diverged from a remote copy, and the sync commands."""

import json

from support import Memory, filler

LISTS = ("conflicts", "pendingFromFile", "pendingFromBlock", "newFiles", "newBlocks", "locationMismatches")
LONG = filler(20)


def diverge(local, base, ours, theirs):
    """A clone of a bare repository, which another clone has pushed to since."""
    remote, other = local.home / "remote.git", Memory(local.home, local.home / "other")
    local.init().commit(base)
    local.git("init", "--bare", "--initial-branch=main", remote)
    local.git("remote", "add", "origin", remote)
    local.git("push", "--set-upstream", "origin", "main")
    other.git("clone", remote, ".")
    if theirs:
        other.identify("Remote").commit(theirs, "Theirs")
        other.git("push")
    if ours:
        local.commit(ours, "Ours")
    local.git("fetch")
    return local


def status(memory):
    report = json.loads(memory.run("--sync", "status").stdout)
    assert report["isClean"] == (not any(report[key] for key in LISTS))
    return {key: report[key] for key in LISTS if report[key]}


def resolve(memory, *choices):
    items = [{"label": label, "resolution": side} for label, side in choices]
    return json.loads(memory.run("--sync", "resolve", "--resolutions", json.dumps(items)).stdout)


def work_tree(memory):
    files = (path for path in memory.root.rglob("*") if path.is_file() and ".git" not in path.parts)
    return {str(path.relative_to(memory.root)): path.read_bytes().decode("latin-1") for path in files}


def state(memory):
    return work_tree(memory), memory.git("show-ref", "--head"), memory.git("status", "--porcelain")


def add_hook(memory, name, script):
    (memory.root / ".git/hooks" / name).write_text(f"#!/bin/sh\n{script}\n")
    (memory.root / ".git/hooks" / name).chmod(0o755)
