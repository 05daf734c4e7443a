"""Memories that have diverged from a remote copy, and the sync commands."""

import json

import pytest

from support import WINDOWS, Memory, filler

LISTS = ("conflicts", "pendingFromFile", "pendingFromBlock", "newFiles", "newBlocks", "locationMismatches")
LONG = filler(20)


def diverge(local, base, ours, theirs):
    """A memory whose remote copy, as last fetched, has moved on. Its files are in `other`."""
    local.init().commit(base)
    local.git("remote", "add", "origin", local.home / "remote.git")
    local.git("worktree", "add", "--detach", local.home / "other")
    other = Memory(local.home, local.home / "other")
    remote = other.commit(theirs, "Theirs") if theirs else other.git("rev-parse", "HEAD")
    local.git("update-ref", "refs/remotes/origin/main", remote)
    local.git("branch", "--set-upstream-to", "origin/main")
    if ours:
        local.commit(ours, "Ours")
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
    return {path.relative_to(memory.root).as_posix(): path.read_bytes().decode("latin-1") for path in files}


def state(memory):
    return work_tree(memory), memory.git("show-ref", "--head"), memory.git("status", "--porcelain")


def add_hook(memory, name, script):
    if WINDOWS:
        pytest.skip("no shell to run a hook")
    memory.write({f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
    (memory.root / ".git/hooks" / name).chmod(0o755)
