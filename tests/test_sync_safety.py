"""`--sync resolve` loses no line, whoever else is writing and wherever it stops."""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import threading
import time

import pytest

from memfs_search import pid_namespace
from remotes import add_hook, diverge, resolve, state, work_tree
from support import COMMAND, Memory, as_ordinary_user, eventually

RESOLVE = ("--sync", "resolve", "--resolutions", '[{"label": "a", "resolution": "block"}]')
LOCK = ".git/letta-memory-operation.lock"
MERGED = {"a.md": "theirs\n", "mine.md": "m\n", "new.md": "n\n"}


def lock_of(pid, **more):
    return {LOCK: json.dumps({"pid": pid, "acquiredAt": 1, "token": "t", **more})}


def finish_as_told(memory, error):
    command = error["message"].partition("To finish, run: ")[2]
    subprocess.run(command, shell=True, cwd=memory.root, env=memory.env, check=True, capture_output=True)


def test_lettas_lock_is_held_while_it_works_and_then_released(torn):
    add_hook(torn, "pre-commit", f"cp {torn.root / LOCK} {torn.home}/seen")
    assert resolve(torn, ("a", "block"))["ok"] and not (torn.root / LOCK).exists()
    assert json.loads((torn.home / "seen").read_text()).keys() >= {"pid", "acquiredAt", "token"}


@pytest.mark.parametrize("lock", [lock_of(os.getpid()), {LOCK: "half writ"}])
def test_a_lock_that_may_be_live_is_respected(torn, lock):
    before = state(torn.write(lock))
    assert resolve(torn, ("a", "block"))["error"]["code"] == "memory_locked"
    assert state(torn) == before and (torn.root / LOCK).read_text() == lock[LOCK]


@pytest.mark.posix
def test_a_dead_owners_lock_is_cleared(torn):
    with subprocess.Popen([sys.executable, "-c", ""]) as dead:
        pass
    elsewhere = resolve(torn.write(lock_of(dead.pid, pidNamespace="pid:[1]")), ("a", "block"))
    assert LOCK in elsewhere["error"]["message"]
    assert resolve(torn.write(lock_of(dead.pid, pidNamespace=pid_namespace())), ("a", "block"))["ok"]


@pytest.mark.posix
def test_a_live_lock_is_respected_from_a_sandbox_that_cannot_see_its_owner(torn):
    sandbox = ["unshare", "--map-root-user", "--pid", "--fork"]
    if not shutil.which("unshare") or subprocess.run([*sandbox, "true"]).returncode:
        pytest.skip("no PID namespace to be had")
    before = state(torn.write(lock_of(os.getpid())))
    done = subprocess.run([*sandbox, *COMMAND, *RESOLVE], env=torn.env, capture_output=True, text=True)
    assert LOCK in done.stdout and (torn.root / LOCK).exists() and state(torn) == before


@pytest.mark.posix
def test_killed_in_the_hook_it_leaves_notes_only_in_the_cache_and_the_next_run_clears_them(torn):
    torn.env["TMPDIR"] = str(Memory(torn.home, torn.home / "tmp").root)
    add_hook(torn, "pre-commit", f"kill -9 $(sed 's/[^0-9]*//; s/,.*//' {torn.root / LOCK})")
    assert torn.run(*RESOLVE).returncode == -signal.SIGKILL
    assert list(torn.cache.rglob("mine.md")) and not list((torn.home / "tmp").iterdir())
    add_hook(torn, "pre-commit", "true")
    assert torn.json(*RESOLVE)["ok"] and not list(torn.cache.rglob("mine.md"))


@pytest.mark.parametrize(
    ("writer", "file", "merges"),
    [
        ("echo dentist >>mine.md", "mine.md", True),
        ("echo dentist >>a.md", "a.md", False),
        ("echo dentist >new.md", "new.md", False),
        ("echo 1 >>mine.md; git commit -qnam writer; echo dentist >>mine.md", "mine.md", False),
    ],
)
def test_an_edit_made_during_the_merge_survives(torn, writer, file, merges):
    add_hook(torn, "pre-commit", f"unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE; cd {torn.root}; {writer}")
    report = resolve(torn, ("a", "block"))
    assert "dentist" in work_tree(torn)[file] and report["ok"] == merges
    assert merges or "Nothing was changed" in report["error"]["message"]


def test_no_line_is_lost_beside_a_writer_at_random_moments(torn):
    def write(memory, delay):
        time.sleep(delay)
        for number in range(6):
            with open(memory.root / "mine.md", "a") as file:
                print(f"line {number}", file=file)
            if number % 3 == 1:
                memory.git("commit", "--message", "Writer", "mine.md", check=False)

    chance = random.Random(1)
    for attempt in range(20):
        memory = Memory(torn.home, shutil.copytree(torn.root, torn.home / f"copy-{attempt}"))
        writer = threading.Thread(target=write, args=(memory, chance.uniform(0.05, 0.3)))
        writer.start()
        report = resolve(memory, ("a", "block"))
        writer.join()
        assert work_tree(memory)["mine.md"].splitlines()[1:] == [f"line {number}" for number in range(6)]
        assert report["ok"] or any(way in report["error"]["message"] for way in ("Nothing was changed", "To finish"))


@pytest.mark.posix
def test_a_read_only_folder_is_named_before_anything_changes(memory):
    diverge(memory, {"a.md": "0", "z/b.md": "0"}, {"a.md": "1"}, {"a.md": "2", "z/b.md": "2"})
    before = state(memory)
    (memory.root / "z").chmod(0o555)
    message = memory.json(*RESOLVE, preexec_fn=as_ordinary_user)["error"]["message"]
    assert f"{memory.root / 'z'} cannot be written" in message and state(memory) == before


@pytest.fixture
def paused(torn):
    """Resolve, held by a checkout filter between writing a.md and new.md. The file `git` has git's process id."""
    wait = f"echo $PPID >{torn.home}/git; while [ ! -e {torn.home}/go ]; do sleep .05; done; cat"
    torn.write({".git/info/attributes": "new.md filter=slow"}).git("config", "filter.slow.smudge", wait)
    with subprocess.Popen([*COMMAND, *RESOLVE], env=torn.env, stdout=subprocess.PIPE) as child:
        assert eventually(lambda: (torn.home / "git").exists() and (torn.home / "git").read_text())
        yield child
        (torn.home / "go").touch()


@pytest.mark.parametrize("ending", ["SIGINT", "SIGTERM", "SIGKILL"])
@pytest.mark.posix
def test_git_finishes_the_move_even_if_we_are_stopped(torn, paused, ending):
    paused.send_signal(getattr(signal, ending))
    (torn.home / "go").touch()
    assert eventually(lambda: len(torn.git("rev-parse", "HEAD^@").split()) == 2) and work_tree(torn) == MERGED


@pytest.mark.parametrize("we_die_too", [False, True])
@pytest.mark.posix
def test_killed_half_way_the_message_says_how_to_finish(torn, paused, we_die_too):
    torn.write({"mine.md": "m\ndentist\n"})
    if we_die_too:
        paused.kill()
        paused.wait()
    os.kill(int((torn.home / "git").read_text()), signal.SIGKILL)
    (torn.home / "go").touch()
    error = (torn.json(*RESOLVE) if we_die_too else json.load(paused.stdout))["error"]
    assert error["code"] == "merge_unfinished" and ".git/index.lock" in error["message"]
    (torn.root / ".git/index.lock").unlink()
    finish_as_told(torn, error)
    assert work_tree(torn) == MERGED | {"mine.md": "m\ndentist\n"}
    assert torn.json("--status")["sync"].startswith("ahead")
