"""Nothing that happens to the files or to the index may make an answer stale or wrong."""

import os
import shutil
import sqlite3
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import memfs_search
from support import COMMAND, SCRIPT, WINDOWS, Server, filler, paths, scratch_memory


def test_an_edit_that_keeps_size_and_time_is_seen(server, memory):
    memory.write({"a.md": "alpha"})
    time.sleep(memfs_search.CLOCK_TICK_NS / 1e9 + 0.1)
    assert server.find("alpha")
    before = os.stat(memory.root / "a.md")
    memory.write({"a.md": "bravo"})
    os.utime(memory.root / "a.md", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert server.find("bravo") and not server.find("alpha")


@pytest.fixture
def one_clock_tick(monkeypatch):
    now = time.time_ns()  # This disk's clock is too fine to show the fault.
    monkeypatch.setattr(memfs_search, "stamp_of", lambda info: (info.st_size, now, now, info.st_ino))


def test_two_edits_in_one_clock_tick_are_seen(memory, one_clock_tick):
    session = memory.session()
    for word in ("alpha", "bravo", "delta"):
        assert paths(memory.write({"a.md": word}).search_here(word, session)) == ["a.md"]


def test_a_server_notices_another_writing_the_index_in_the_same_clock_tick(memory, one_clock_tick):
    first, second = memory.session(), memory.session()
    memory.write({"a.md": "alpha"}).search_here("alpha", first)
    memory.write({"a.md": None, "b.md": "bravo"}).search_here("bravo", second)
    assert paths(memory.search_here("alpha bravo", first)) == ["b.md"]


def test_an_unchanged_memory_is_not_indexed_again(memory):
    index = memory.write({"a.md": "alpha"}).cache / "notes.sqlite"
    time.sleep(memfs_search.CLOCK_TICK_NS / 1e9 + 0.1)
    memory.search("alpha")
    before = index.stat().st_ctime_ns
    assert memory.find("alpha") and index.stat().st_ctime_ns == before


NAMES = st.sampled_from(["a.md", "b.md", "MEMORY.md", "system/c.md", "x/y/d.md", "x/2026-01-02.md"])
WORDS = ["alpha", "deployment", "deployed", "bravo", "猫", "[[b]]", "# title\n", "a-b"]
TEXTS = st.lists(st.sampled_from(WORDS), max_size=8).map(" ".join)


@settings(max_examples=60)
@given(st.lists(st.tuples(st.sampled_from(["write", "write", "rename", "delete"]), NAMES, NAMES, TEXTS), max_size=12))
def test_an_updated_index_answers_as_a_fresh_one(steps):
    with scratch_memory() as memory:
        kept = memory.session("kept")
        for step, name, other, text in steps:
            if step == "write":
                memory.write({name: text})
            elif (memory.root / name).exists():
                memory.write({other: ""} if step == "rename" and other != name else {})
                os.replace(memory.root / name, memory.root / other if step == "rename" else memory.home / "deleted")
            memory.search_here("alpha", kept)
        fresh = memory.session("fresh")
        for query in ("alpha bravo", "deploymnet", "猫 title", "a-b"):
            assert memory.search_here(query, kept) == memory.search_here(query, fresh)


INSERTS = ["", "\n", "alpha ", "\n```\n", "\n# Bravo\n", "---\ndescription: alpha\n---\n", filler(300)]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.floats(0, 1), st.sampled_from([0, 5, 30_000]), st.sampled_from(INSERTS)), max_size=4))
def test_a_long_note_edited_anywhere_answers_as_a_fresh_one(edits):
    text = "".join(f"{filler(30)}Marker{number} alpha.\n\n" for number in range(60))
    with scratch_memory() as memory:
        kept = memory.session("kept")
        for place, dropped, inserted in [(0, 0, ""), *edits]:
            at = int(place * len(text))
            text = text[:at] + inserted + text[at + dropped :]
            memory.write({"a.md": text}).search_here("alpha", kept)
        fresh = memory.session("fresh")
        for query in ("alpha", "bravo", *(f"Marker{number}" for number in range(0, 60, 7))):
            assert memory.search_here(query, kept) == memory.search_here(query, fresh)


def test_an_edit_to_a_long_note_leaves_its_other_passages_alone(memory):
    text = "".join(f"## Day {number}\n{filler(30)}\n" for number in range(100))
    session = memory.session()
    memory.write({"a.md": text}).search_here("plant", session)
    [space] = session.spaces.values()
    statements = []
    space.indexes["notes"].tables.db.set_trace_callback(statements.append)
    memory.write({"a.md": f"A new first line.\n{text}A kestrel.\n"})
    [result] = memory.search_here("kestrel", session)["results"]
    assert result["line"] == text.count("\n") + 2
    assert 2 <= sum(statement.startswith("INSERT INTO fts (") for statement in statements) < 30


def test_a_new_index_ends_as_one_segment(memory, monkeypatch):
    monkeypatch.setattr(memfs_search, "CHECKPOINT_SECONDS", -1)  # Each checkpoint writes a segment.
    memory.write({f"{n}.md": f"alpha mark{n}x" for n in range(10)})
    assert memory.search_here("alpha", memory.session())["total"] == 10
    [index] = memory.home.rglob("notes.sqlite")
    with closing(sqlite3.connect(index)) as db:
        assert db.execute("SELECT count(DISTINCT segid) FROM fts_idx").fetchone() == (1,)


def empty_tables(index):
    with closing(sqlite3.connect(index)) as db:
        # On Windows the journal cannot be deleted while a server holds it open.
        db.executescript("PRAGMA journal_mode = TRUNCATE; DELETE FROM passages; PRAGMA user_version = 99;")


DAMAGE = {
    "cut short": lambda index: os.truncate(index, index.stat().st_size // 2),
    "junk": lambda index: index.write_bytes(os.urandom(50_000)),
    "zeroed pages": lambda index: index.write_bytes(index.read_bytes()[:8192].ljust(index.stat().st_size, b"\0")),
    "other tables": empty_tables,
    "deleted": lambda index: index.unlink(),
    "folder deleted": lambda index: shutil.rmtree(index.parent),
    "a folder in its place": lambda index: (index.unlink(), index.mkdir()),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("first", ["server", "shell"])
def test_a_damaged_index_changes_no_answer(server, memory, damage, first):
    if WINDOWS and ("deleted" in damage or "folder" in damage):
        pytest.skip("an open file cannot be deleted")
    memory.write({"a.md": "alpha", "b.md": filler(50)})
    expected = server.search("alpha")
    DAMAGE[damage](memory.cache / "notes.sqlite")
    searchers = [server, memory] if first == "server" else [memory, server]
    assert [searcher.search("alpha") for searcher in searchers] == [expected, expected]


def test_a_restored_backup_is_searched_as_it_is(server, memory):
    memory.init().write({"a.md": "alpha"}).search("alpha")
    shutil.copytree(memory.root, memory.home / "backup")
    assert memory.write({"a.md": "bravo"}) and server.find("bravo")
    shutil.rmtree(memory.root)
    shutil.copytree(memory.home / "backup", memory.root)
    assert server.find("alpha") and not server.find("bravo")


def test_a_kill_in_the_middle_of_a_write_changes_no_answer(memory):
    journal = memory.cache / "notes.sqlite-journal"

    def is_writing():
        return journal.exists() and journal.stat().st_size > 0

    for attempt in range(4):
        memory.write(
            {f"{n}.md": f"{filler(900)} round{attempt} mark{n}".replace("floor", f"f{attempt}") for n in range(40)}
        )
        with subprocess.Popen([*COMMAND, "x"], env=memory.env, stdout=subprocess.DEVNULL) as child:
            while child.poll() is None and not is_writing():
                time.sleep(0.001)
            time.sleep(attempt * 0.02)
            child.kill()
        assert is_writing(), "the write was over before the kill"
        assert len(memory.find(f"round{attempt}", limit=50)) == 40 and not is_writing()


@pytest.mark.posix
def test_the_cache_may_be_deleted_under_a_search_that_waits_for_it(memory):
    cache = memory.write({"a.md": "alpha"}).cache
    with closing(sqlite3.connect(cache / "notes.sqlite")) as holder, ThreadPoolExecutor() as pool:
        holder.execute("BEGIN IMMEDIATE")
        waiting = pool.submit(memory.write({"b.md": "alpha too"}).find, "alpha")
        time.sleep(1)
        assert not waiting.done()
        shutil.rmtree(cache)
        holder.rollback()
        assert waiting.result() == ["a.md", "b.md"]


def test_any_change_to_the_script_rebuilds_the_index(memory):
    other = memory.home / "other.py"
    other.write_bytes(SCRIPT.read_bytes().replace(b'"a about after', b'"alpha a about after'))
    memory.write({"a.md": "alpha beta"})
    subprocess.run([sys.executable, other, "beta"], env=memory.env, check=True, capture_output=True)
    assert memory.find("alpha") == ["a.md"]


def test_search_works_on_a_full_disk(memory):
    resource = pytest.importorskip("resource")

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))

    memory.write({"a.md": "alpha"}).search("alpha")
    memory.write({"b.md": filler(900) + "bravo"})
    assert paths(memory.json("bravo", preexec_fn=fill_disk)) == memory.find("bravo") == ["b.md"]


def test_search_stays_fresh_where_no_cache_can_be_written(memory):
    (memory.home / ".cache").touch()
    with Server(memory.write({"a.md": "alpha"})) as server:
        assert server.find("alpha")
        assert memory.write({"a.md": "bravo"}) and server.find("bravo") and not server.find("alpha")
    assert memory.json("--status")["index"].startswith("in memory")


def test_sixteen_searches_and_a_writer_from_a_cold_start(memory):
    memory.write({f"notes/{n}.md": f"{filler(30)} mark{n}x" for n in range(200)})
    done = threading.Event()

    def churn():
        while not done.wait(0.002):
            with suppress(*[OSError] * WINDOWS):  # where a folder that is being listed cannot be deleted
                memory.write({"notes/busy.md": f"{time.time()}", "gone/soon.md": "soon"})
                shutil.rmtree(memory.root / "gone")

    with ThreadPoolExecutor(17) as pool:
        writer = pool.submit(churn)
        try:
            reports = list(pool.map(lambda n: memory.search(f"mark{n}x"), range(48)))
        finally:
            done.set()
    writer.result()
    assert [paths(report)[0] for report in reports] == [f"notes/{n}.md" for n in range(48)]
    # Windows refuses to list a folder that is being deleted.
    assert all(WINDOWS and "gone/" in warning for report in reports for warning in report["warnings"])


def test_a_mistake_in_our_sql_is_reported_and_costs_no_index(memory, monkeypatch):
    session = memory.session()
    memory.write({"a.md": "alpha"}).search_here("alpha", session)
    monkeypatch.setattr(memfs_search.Tables, "note_count", lambda tables: tables.value("SELECT absent FROM notes"))
    with pytest.raises(sqlite3.OperationalError, match="absent"):
        memory.search_here("alpha", session)
    [index] = memory.home.rglob("notes.sqlite")
    assert index.stat().st_size > 0


OLDER_UNICODE = """import unicodedata
unicodedata.category = unicodedata.ucd_3_2_0.category
unicodedata.unidata_version = "3.2.0"
"""


def test_an_index_made_with_another_version_of_unicode_is_rebuilt(memory):
    (memory.home / "sitecustomize.py").write_text(OLDER_UNICODE)
    memory.write({"a.md": "\U00010570\U00010571 x", "b.md": "\U00010571\U00010570"})  # letters since Unicode 14
    memory.json("x", env={"PYTHONPATH": memory.home})
    stored = memory.search("\U00010570\U00010571")
    memory.run("--reindex")
    assert stored == memory.search("\U00010570\U00010571")
