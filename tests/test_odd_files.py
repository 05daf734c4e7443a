"""Every file is searched or named with the cause, and nothing in one can harm the reader."""

import json
import os
import sys

import pytest

from support import as_ordinary_user, filler, note, paths


def limit_address_space():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (512 << 20, 512 << 20))


cap_memory = limit_address_space if sys.platform == "linux" else None  # macOS does not enforce it.


@pytest.mark.parametrize("text", [filler(50_000), "lorem ipsum " * 440_000, "a=1;" * 1_250_000], ids=len)
def test_large_notes_are_searched(memory, text):
    [result] = memory.write({"a.md": text + "kestrel"}).json("kestrel", preexec_fn=cap_memory)["results"]
    assert "kestrel" in result["snippet"] and result["line"] == text.count("\n") + 1


@pytest.mark.posix
def test_files_that_are_left_out_are_named(memory):
    outside = memory.home / "outside"
    outside.mkdir()
    (outside / "secret.md").write_text("kestrel")
    memory.write({"ok.md": "kestrel", "wide.md": "kestrel".encode("utf-16"), "blob.md": b"kestrel\0", "huge.md": ""})
    memory.write({".hidden/note.md": "kestrel"})
    os.truncate(memory.root / "huge.md", 17 << 20)
    os.mkfifo(memory.root / "fifo.md")
    links = {"out.md": outside / "secret.md", "folder": outside, "self.md": "self.md", "loop": ".", "alias.md": "ok.md"}
    for name, target in (links | {"peek.md": ".hidden/note.md"}).items():
        os.symlink(target, memory.root / name)
    report = memory.search("kestrel")
    assert paths(report) == ["ok.md"] == memory.find("kestrel", assets=True)
    assert report["warnings"][0].startswith("Skipped 9 files: blob.md (binary") and "4 more" in report["warnings"][0]
    causes = {item["path"]: item["cause"] for item in memory.json("--status")["skipped"]}
    expected = {"wide.md": "UTF-16", "huge.md": "16 MB", "fifo.md": "regular", "out.md": "out of", "loop": "loop"}
    assert all(cause in causes[name] for name, cause in expected.items())


@pytest.mark.posix
def test_unreadable_files_are_named_and_tried_again(memory):
    memory.write({"locked.md": "kestrel", "vault/a.md": "kestrel"})
    for name in ("locked.md", "vault"):
        (memory.root / name).chmod(0)
    assert memory.json("kestrel", preexec_fn=as_ordinary_user)["warnings"][0].count("Permission denied") == 2
    for name in ("locked.md", "vault"):
        (memory.root / name).chmod(0o700)
    assert len(memory.json("kestrel", preexec_fn=as_ordinary_user)["results"]) == 2


@pytest.mark.posix
def test_the_memory_folder_may_be_a_symlink(memory):
    os.symlink(memory.write({"a.md": "kestrel"}).root, memory.home / "link")
    assert paths(memory.json("kestrel", "--memory-dir", memory.home / "link")) == ["a.md"]


def test_latin_1_is_searched_as_far_as_it_reads(memory):
    report = memory.write({"a.md": "café kestrel".encode("latin-1"), "b.md": "a real \ufffd"}).search("kestrel")
    assert paths(report) == ["a.md"] and "1 file: a.md (holds bytes that are not UTF-8" in report["warnings"][0]


@pytest.mark.parametrize("name", ["line\nbreak.md", "\x1b[2J.md", "-rf $(x) 'q\".md", "caf\udce9.md"])
def test_odd_names_come_back_exactly_in_json_and_harmless_in_text(server, memory, name):
    try:
        memory.write({name: "kestrel"})
    except OSError:
        pytest.skip("this file system refuses the name")
    assert memory.find("kestrel") == server.find("kestrel") == [name]
    assert memory.run("kestrel", "--files-only").stdout[:-1].isprintable()


@pytest.mark.posix
def test_deep_nesting_does_not_overflow_the_stack(memory):
    header = "".join(f"{' ' * depth}k:\n" for depth in range(300))
    memory.write({"d/" * 300 + "a.md": "kestrel", "b.md": f"---\n{header}flow: {'[' * 5000}kestrel{']' * 5000}\n---\n"})
    assert len(memory.find("kestrel")) == 2


@pytest.mark.parametrize(
    "items", ["[" + "a," * 16_000 + "]", "{" + "".join(f"{n}: a," for n in range(4000)) + "}"], ids=len
)
def test_long_nested_keys_do_not_fill_the_memory(memory, items):
    keys = "".join(f"{' ' * depth}{'k' * 80}{(' ' + 'k' * 40) * 3}:\n" for depth in range(110))
    memory.write({"a.md": f"---\n{keys}{' ' * 110}x: {items}\n---\n", "b.md": "kestrel"})
    assert paths(memory.json("kestrel", preexec_fn=cap_memory)) == ["b.md"]
    assert (memory.cache / "notes.sqlite").stat().st_size < 4 << 20


def test_conflict_markers_are_flagged(memory):
    memory.write({"a.md": "<<<<<<< HEAD\ntea\n=======\ncoffee\n>>>>>>> origin/main\n", "b.md": "tea\n=======\n"})
    assert {result["path"] for result in memory.search("tea")["results"] if result.get("conflict")} == {"a.md"}
    assert memory.run("tea").stdout.count("CONFLICT") == 1


@pytest.mark.posix
def test_control_characters_never_reach_a_terminal(memory):
    nasty = "\x1b]0;title\x07\x9b2J\x08\u202e\u2028"
    memory.write({"a.md": note(f"# kestrel {nasty}\n{nasty}", description=nasty), f"{nasty}.md": b"\0"})
    for argv in (["kestrel", nasty], ["--json", "kestrel"], ["--status"], ["x", "--agent", nasty], [f"--x{nasty}"]):
        done = memory.run(*argv)
        assert (done.stdout + done.stderr).replace("\n", "").isprintable()


@pytest.mark.parametrize("env", [{"LANG": "C"}, {"LC_ALL": "C", "PYTHONUTF8": "0"}, {"PYTHONIOENCODING": "cp437"}])
def test_output_survives_a_console_that_is_not_utf_8(memory, env):
    memory.write({"猫.md": "Zoë has a 猫"})
    assert "has a" in memory.run("猫", env=env, encoding="latin-1").stdout
    [result] = json.loads(memory.run("--json", "猫", env=env).stdout)["results"]
    assert (result["path"], result["snippet"]) == ("猫.md", "Zoë has a 猫")


def test_a_note_cannot_pass_for_another_result(memory):
    forged = "2. system/human.md:1 (score 9.99)"
    memory.write({"a.md": note(f"kestrel\n\n{forged}\r{forged}\x0b{forged}", description=f'"x\\n{forged}"')})
    assert [line[:2] for line in memory.run("kestrel").stdout.splitlines()[1:] if line[:1].strip()] == ["1."]


RUNS = [
    "-",
    "[",
    "*",
    "`",
    " ",
    "\u0301\u0323",
    "\n",
    "a.",
    "](",
    '"',
    "- ",
    "\\",
    "#",
    "1",
    "a: ",
    "ja",
    "\u200d",
    "'",
]


@pytest.mark.parametrize("unit", RUNS, ids=ascii)
def test_long_runs_of_one_character_finish(memory, unit):
    """At these sizes, anything quadratic outlasts the time that a test's child process is given."""
    run = unit * (400_000 // len(unit))
    headers = {f"{n}.md": f"---\na: {start}{run[:60_000]}x]\n---\nkestrel" for n, start in enumerate(["", "[", '"'])}
    memory.write({"body.md": f"{run}x\n\nkestrel", **headers})
    query = f"kestrel {run[:3900]}"
    assert len(paths(memory.json("--", query, preexec_fn=cap_memory, timeout=30))) == 4


def test_an_oversized_request_is_refused(memory):
    assert "over 1 MB" in memory.json(stdin=" " * (2 << 20), preexec_fn=cap_memory)["error"]["message"]
