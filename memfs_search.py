#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = []
# ///
"""Search a Letta Code agent's memory: a folder of markdown notes, usually a git repository.

    argv | JSON | MCP | Letta -> Request -> Memory -> Notes -> Index -> Hits -> Report -> JSON | text

The files are the truth. The index is a cache that every search first checks against them.
Each part uses only those above it.

     1 Limits and records      the bounds that users meet, the weights, and what flows between the parts
     2 Paths                   what differs on Windows; whose memory, and where its cache goes
     3 Notes                   frontmatter, dates, and markdown as blocks, pages and sentences
     4 Analysis                text to words and tokens, the same for notes and queries
     5 Index                   all the SQL, and keeping it in step with the files
     6 Queries                 wordings to weighted terms; other spellings and typos
     7 Ranking and snippets    the best notes, the verdict, and the sentences that answer
     8 Processes and QMD       time limits and cancelling; vector search
     9 Git                     commits, the text that they removed, and sync
    10 Commands                filters, search, history, status, and the tool's arguments
    11 Output                  a report as JSON or text, within its budget
    12 Front ends              MCP, the Letta bridge, and the command line

To add a filter, give it a row in FILTERS and a field in Request. An action is a row in TOOL_ACTIONS, or in ACTIONS if
only the command line has it. A field of Result reaches JSON by itself.

A script is compiled on every run, so modules that a plain search does not need are imported where used.
"""

from __future__ import annotations

import argparse
import gc
import json
import math
import os
import posixpath
import re
import signal
import sqlite3
import sys
import time
import unicodedata
import zlib
from array import array
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict, namedtuple
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from errno import EINVAL, EPIPE
from functools import cache, lru_cache, partial
from heapq import heappop, heappush
from itertools import accumulate, chain, compress, cycle, filterfalse, groupby, islice, takewhile
from itertools import count as count_from
from operator import attrgetter
from os.path import abspath, basename, dirname, exists, expanduser, isdir, join, realpath
from stat import S_ISDIR, S_ISREG

TYPE_CHECKING = False
if TYPE_CHECKING:
    from subprocess import Popen
    from threading import Thread
    from typing import IO, Any, AnyStr, NamedTuple, NoReturn, TypeVar

    Child = Popen[bytes]
    T = TypeVar("T")
else:

    class RecordType(type):
        """Makes records as typing.NamedTuple does, but unchecked: that saves a sixth of the launcher's time."""

        def __new__(cls, name: str, bases: tuple[type, ...], members: dict[str, Any]) -> type:
            fields = members["__annotations__"]
            defaults = [members.pop(field) for field in fields if field in members]
            return type(name, (namedtuple(name, fields, defaults=defaults),), members | {"__slots__": ()})

    NamedTuple = type.__new__(RecordType, "NamedTuple", (), {})
    Any = object

gc.set_threshold(100_000)  # Searching makes many objects and almost no cycles.

# ==== 1. Limits and records ===========================================================================================

TOOL_NAME = "memfs_search"
VERSION = "2.0.0"
IDENTITY = {"name": TOOL_NAME, "version": VERSION}  # as an MCP server, and as QMD's client
INDEX_FORMAT = 3  # Raise it when the tables or the analysis of text change.

MAX_FILE_BYTES = 16 * 2**20
MAX_REQUEST_BYTES = 2**20
MAX_HEADER_CHARS = 64_000
MAX_QUERY_CHARS = 4_000
MAX_QUERY_TERMS = 96  # A pasted paragraph is searched by its rarest words.
MAX_LIST_ITEMS = 100
MAX_WORDINGS = 8
DEFAULT_RESULTS = 8
MIN_TEXT_RESULTS = 3  # Text lists more only if they get a snippet.
MAX_RESULTS = 50
MAX_ANSWER_CHARS = 30_000
MAX_HISTORY_COMMITS = 5_000
MAX_HISTORY_BYTES = 32 * 2**20
CHILD_SECONDS = 45

SENTENCE_CHARS = 300
SNIPPET_CHARS = 600
MAX_SNIPPET_CHARS = 2_000
LINE_CHARS = 200  # of an exact match, or a description
FULL_CHARS = 6_000
PAGE_CHARS = 20_000  # Letta's default limit on a file, so nearly every note is one page.

# ---- Weights ----


class Kind(NamedTuple):
    """A way in which a note can hold something that was asked for."""

    weight: float  # times the term's rarity
    admits: bool = True  # whether it alone makes a note a result
    finds: bool = True  # whether a note that holds it holds the word that it came from


WORD = Kind(1.0)  # in any form with the same stem
TYPED = Kind(0.5)  # besides, as it was typed: universe, not only university
PREFIX = Kind(0.3)  # a longer word that starts with it
IDENTIFIER = Kind(0.8)  # exactly as typed
SEQUENCE = Kind(0.6)  # an identifier's parts in order, however they are joined
PART = Kind(0.4, finds=False)  # one part of an identifier, or one character of a Chinese word
DETAIL = Kind(0.4, admits=False, finds=False)  # a part that says too little by itself
PAIR = Kind(0.7, admits=False, finds=False)  # two of the query's words side by side
JOINED = Kind(2.0)  # or written as one
NAME = Kind(2.0, finds=False)  # for each word, where all the query is the name of a note
DATE = Kind(2.0)  # a day or a month, however it was typed
RARE_FORM_BONUS = 4.0  # TYPED counts so much more where it is the only word, and one page has it
ALSO_WEIGHT = 0.5  # a term that only another wording has
REPEAT_WEIGHT = 0.2  # more for each further wording that has it
RARITY_POWER = 0.5  # Under 1, so that one rare word does not outvote all the others.

# How a note earns its score.
SATURATION = 1.2  # BM25's k1
LENGTH_PENALTY = 0.6  # BM25's b
USUAL_PAGE_CHARS = 2_500  # Fixed rather than averaged, so that all short notes count as about equally short.
ABOUT_WEIGHT = 0.6  # a term in the path, frontmatter or title
PASSAGE_WEIGHT = 0.9  # the best two sentences in a row, with what they stand under
CORE_BOOST = 1.05
RECENCY_BOOST = 1.01  # the newest dated candidate against the oldest
LINK_PULL = 0.55  # how far a note that the best hit links to moves toward its score

# The verdict.
STRONG_COVERAGE = 0.38  # the share of what was asked that the first result must hold, averaged over the wordings
UNKNOWN_WEIGHT = 1.7  # A word that no note holds says more than any that one does.
GUESS_CREDIT = 0.5  # what a word counts for if only a word like it was found

# What a sentence is worth to a snippet.
CONTEXT_SHARE = 0.7  # of the terms in the headings and items that it stands under
TITLE_SHARE = 0.6  # A title says what a note is about, but seldom the answer.
SPREAD_POWER = 0.3  # A word that is all over a note does not point at the answer in it.
OPENING_BOOST = 1.5  # A note says what matters first.
OPENING_SENTENCES = 4  # The boost has halved by here.
NEWEST_ENTRY_BOOST = 1.3  # a log's newest matching entry against its oldest
CLOSE_CARRY = 0.9  # the share that passes to its neighbour in a paragraph, or to what it introduces
LOOSE_CARRY = 0.4  # and across the end of a paragraph

# How a reply spends its characters.
REPLY_CHARS = 1_300  # on snippets, if there is one likely result
DOUBT_CHARS = 800  # up to so many more, the less likely the first result is
ONE_WORDING_STRETCH = 1.35  # One wording finds the answer's sentence less surely than several.
WEAK_REPLY_CHARS = 800
MIN_SNIPPET_CHARS = 240  # With a smaller share, a result gets one line.
LIKELIHOOD_POWER = 4  # A result is as likely as its score against the best, to this power,
RANK_DECAY = 0.75  # times this for each result above it.
SECTION_SHARE = 0.7  # A section is shown whole if it leaves some room for matches elsewhere.
WHOLE_NOTE_STRETCH = 1.25  # A note may overdraw its share so much to be shown whole, which saves opening it.

# Hybrid mode adds this, for QMD's first hit, to a keyword score that is 1 for the best.
VECTOR_WEIGHT = 0.15
VECTOR_DOUBT_WEIGHT = 0.9  # more, by the share that the best keyword hit lacks of the wording that it covers best
VECTOR_RANK_OFFSET = 2  # The bonus has halved by this rank,
SEMANTIC_RANK_OFFSET = 5  # and by this one the score in semantic mode.

# ---- From a request to hits ----

Json = dict[str, Any]
Env = Mapping[str, str]
Fields = dict[str, list[str]]  # frontmatter, with nested keys joined by dots
Needles = set[str]  # terms, each as it would stand in a page's tokens


class MemfsError(Exception):
    """A failure the caller can act on. `code` is stable; `fix` is the next step."""

    def __init__(self, code: str, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.code = code
        self.cause = cause


bad_arguments = partial(MemfsError, "bad_arguments")


class Notice(NamedTuple):
    """A warning. Code goes by its kind, and people by its text."""

    kind: str
    text: str


Notices = tuple[Notice, ...]


class Request(NamedTuple):
    """The tool's arguments, checked, with their defaults."""

    action: str = "search"
    query: str = ""
    also: Sequence[str] = ()
    mode: str = "keyword"
    limit: int = 0  # none given
    exact: bool = False
    files_only: bool = False
    full: bool = False
    path: Sequence[str] = ()
    exclude: Sequence[str] = ()
    where: Sequence[str] = ()
    since: str = ""
    until: str = ""
    assets: bool = False
    max_chars: int = MAX_ANSWER_CHARS
    format: str = "text"


class Memory(NamedTuple):
    root: str
    found_by: str
    warnings: Notices = ()


class Commit(NamedTuple):
    commit: str
    date: str
    subject: str
    body: str
    blobs: dict[str, str]  # of each path that it changed; the last one of a path that it deleted


class Entry(NamedTuple):
    """What the index knows of a note as a whole."""

    id: int
    path: str
    core: bool = False
    updated: str = ""
    day: str = ""  # its own date, from its path or frontmatter
    description: str = ""
    title: str = ""
    conflict: bool = False
    fields: str = "{}"  # as JSON, since few searches read them
    commit: Commit | None = None  # for history: the one that removed this text, or whose message it is
    source: str = ""  # which of those: "removed" or "message"


class Page(NamedTuple):
    """About PAGE_CHARS of a note, as sentences and as tokens. Pages keep a huge note cheap to score and to update."""

    number: int
    is_last: bool
    first_line: int  # of `text`
    start: int  # the body's first sentence. Before it comes the frontmatter or, on a later page, the open headings.
    text: str
    kinds: str  # a letter a sentence
    about: str  # tokens of the path, frontmatter and title
    tokens: str  # the words of every sentence, then the extra tokens of every sentence
    cuts: Sequence[int]  # where each sentence starts in `text`, then its length
    token_cuts: Sequence[int]  # where each of those runs ends in `tokens`
    parents: Sequence[int]  # the heading, list item or table header that each sentence stands under, or -1
    days: Sequence[int]  # the date of the log entry that each is part of, as 20260314, or 0

    def span(self, start: int, stop: int) -> str:
        return self.text[self.cuts[start] : self.cuts[stop]]

    def sentence(self, number: int) -> str:
        return self.text[self.cuts[number] : self.cuts[number + 1]]

    def ancestors(self, number: int) -> Iterator[int]:
        while (number := self.parents[number]) >= 0:
            yield number


class Hit(NamedTuple):
    note: Entry
    page: Page
    score: float
    about: Needles  # the terms in the note's path, frontmatter and title
    held: Needles  # and those anywhere in the page
    quotes: int  # how many of the quoted phrases it holds
    sentences: dict[int, Needles] = {}  # the terms in each sentence that has some, once they are located
    passage: Needles = set()  # the terms in its best passage
    nearest: range = range(0)  # the sentences that QMD matched


# ---- Reports. A field's name is its key in JSON, which leaves out a field that has its default. ----


class Line(NamedTuple):
    line: int
    text: str


class Result(NamedTuple):
    path: str
    line: int
    score: float
    core: bool
    updated: str
    description: str
    heading: str
    snippet: str
    whole: str = ""  # "note" or "section", if the snippet holds all of it
    lines: Sequence[Line] = ()  # of an exact match
    more_lines: int = 0  # that match as well as those shown
    cut: bool = False
    conflict: bool = False
    source: str = ""
    commit: str = ""
    date: str = ""
    subject: str = ""
    also: Sequence[Any] = ()  # the Results for other versions of the same file


class FileName(NamedTuple):
    path: str


class ListedNote(NamedTuple):
    path: str
    updated: str
    core: bool
    description: str


class ListedCommit(NamedTuple):
    commit: str
    date: str
    subject: str
    paths: list[str]
    more_paths: int = 0


class SearchReport(NamedTuple):
    query: str
    mode: str
    memory_dir: str
    match: str
    total: int
    results: Sequence[Item]  # `commits` in JSON, for a list of them
    unknown_words: Sequence[str]
    warnings: Notices
    corrections: Mapping[str, str] = {}  # as typed -> as searched
    advice: Sequence[str] = ()  # what to try next
    exact: bool = False
    action: str = "search"
    omitted: int = 0


class Problem(NamedTuple):
    """A file that is left out, or was read only in part."""

    path: str
    cause: str
    skipped: bool = True


class StatusReport(NamedTuple):
    memory_dir: str | None
    exists: bool
    qmd: str
    markdown_files: int
    skipped: Sequence[Problem]
    warnings: Notices
    problem: str = ""
    other_files: int = 0  # which only `assets` searches
    found_by: str = ""
    layout: str = ""
    index: str = ""  # type: ignore[assignment]
    sync: str = ""
    qmd_version: str = ""
    qmd_model: str = ""
    qmd_passages: int | None = None
    qmd_pending: int | None = None
    semantic: str = ""
    omitted: int = 0


class SyncStatus(NamedTuple):
    conflicts: list[str]
    locationMismatches: list[str]
    pendingFromFile: list[str]
    newFiles: list[str]
    pendingFromBlock: list[str]
    newBlocks: list[str]
    isClean: bool
    lastSync: str | None
    warnings: Notices = ()


class SyncDiff(NamedTuple):
    diffPath: str
    conflicts: list[str]
    metadataOnly: list[str]
    warnings: Notices = ()


class SyncResolved(NamedTuple):
    created: list[str]
    updated: list[str]
    deleted: list[str]
    commit: str
    warnings: Notices = ()


class Done(NamedTuple):
    """What an action for upkeep did."""

    message: str
    files: list[str] | None = None
    markdown_files: int | None = None
    passages: int | None = None
    model: str = ""
    version: str = ""
    warnings: Notices = ()


if TYPE_CHECKING:
    Item = Result | FileName | ListedNote | ListedCommit
    ToolReport = SearchReport | StatusReport
    Report = ToolReport | SyncStatus | SyncDiff | SyncResolved | Done
    Reply = Callable[[int], ToolReport]  # the report that a budget of so many characters buys

# ---- Text ----

# For the loops that indexing spends its time in, where `re`'s own cache costs a tenth more.
regex: Callable[[str], re.Pattern[str]] = cache(re.compile)
UNSAFE = "[\x00-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def decode(data: bytes) -> str:
    """A file name or git's output as text; `encode` gives the same bytes back."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def digest_of(data: bytes) -> str:
    """Tells the versions of a text apart, without hashlib, which is slow to import."""
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}{len(data)}"


def printable(text: str) -> str:
    """One line that cannot drive a terminal: controls, direction overrides and stray bytes are spelled out."""
    return text if text.isprintable() else re.sub(UNSAFE, lambda char: ascii(char[0])[1:-1], text)


def fenced(text: str) -> str:
    fence = "`" + max(["``", *re.findall("`+", text)])
    return "\n".join([fence, *map(printable, text.removesuffix("\n").split("\n")), fence])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def one_line(text: str) -> str:
    return " ".join(text.split())


def caseless(text: str) -> str:
    """Composed too, unless a run of marks is so long that sorting it would take quadratic time."""
    if not (unicodedata.is_normalized("NFC", text) or re.search(r"[^\w\x00-\x7f]{200}", text)):
        text = unicodedata.normalize("NFC", text)
    return text.replace("İ", "i").lower().replace("ς", "σ").replace("ı", "i")


# ==== 2. Paths ========================================================================================================

# ---- What differs by system ----

HOST_NAMESPACE = "pid:[4026531836]"  # Linux's first, which no sandbox has


def pid_namespace() -> str:
    return basename(realpath("/proc/self/ns/pid")) if sys.platform == "linux" else HOST_NAMESPACE


if sys.platform == "win32":
    import ctypes
    import msvcrt
    from types import SimpleNamespace

    CACHE_HOME = ("LOCALAPPDATA", "AppData/Local")
    ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGBREAK)
    SAFE_OPEN = os.O_BINARY
    HAS_QMD = False
    KERNEL = ctypes.WinDLL("kernel32", use_last_error=True)
    READ_ACCESS = 0x80000000
    SHARE_ALL = 7
    OPEN_EXISTING = 3
    OPEN_ITSELF = 0x02200000  # even if it is a folder or a link

    def open_shared(path: Any, flags: int, access: int = READ_ACCESS) -> int:
        """Unlike Python's own way, this keeps nobody from deleting the file. It follows no link."""
        handle = KERNEL.CreateFileW(os.fsdecode(path), access, SHARE_ALL, None, OPEN_EXISTING, OPEN_ITSELF, None)
        if handle == -1:
            raise ctypes.WinError(ctypes.get_last_error())
        return msvcrt.open_osfhandle(handle, os.O_RDONLY)

    def fstat(descriptor: int) -> Any:
        """Python gives the time of creation as st_ctime here, so ask for that of the last change."""
        times = (ctypes.c_int64 * 5)()  # in tenths of a microsecond since 1601
        KERNEL.GetFileInformationByHandleEx(msvcrt.get_osfhandle(descriptor), 0, times, 40)
        mode, inode, *_, size = os.fstat(descriptor)[:7]
        modified, changed = (time * 100 - 11_644_473_600 * 10**9 for time in times[2:4])
        return SimpleNamespace(st_mode=mode, st_size=size, st_mtime_ns=modified, st_ctime_ns=changed, st_ino=inode)

    def lstat(path: bytes) -> Any:
        if not S_ISREG((info := os.lstat(path)).st_mode):
            return info
        with open(open_shared(path, 0, access=0), "rb", buffering=0) as file:
            return fstat(file.fileno())

    def try_lock(descriptor: int) -> None:
        """A lock here bars reading too, so it is on a byte where SQLite stores nothing."""
        os.lseek(descriptor, 2**30, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)

    def kill(child: Child) -> None:
        child.kill()

    def is_dead(pid: int, namespace: str) -> bool:
        return False  # Python's only way to ask would end the process.

    def is_sudo_in(folder: str) -> bool:
        return False

else:
    import fcntl
    from os import fstat, lstat

    CACHE_HOME = ("XDG_CACHE_HOME", ".cache")
    ENDINGS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    SAFE_OPEN = os.O_NOFOLLOW | os.O_NONBLOCK  # in case a link or a FIFO has just taken the file's place
    HAS_QMD = True

    def open_shared(path: Any, flags: int) -> int:
        return os.open(path, flags | SAFE_OPEN)

    def try_lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def kill(child: Child) -> None:
        """With its process group, since QMD's launcher has a child of its own."""
        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)

    def is_dead(pid: int, namespace: str) -> bool:
        """From inside a sandbox's PID namespace every other process looks dead, so that proves nothing."""
        try:
            os.kill(pid, 0)
        except OSError as error:
            return isinstance(error, ProcessLookupError) and namespace == pid_namespace()
        return False

    def is_sudo_in(folder: str) -> bool:
        return os.geteuid() == 0 != os.stat(folder).st_uid


def is_link(path: AnyStr) -> bool:
    """A symlink or, on Windows, a junction."""
    with suppress(OSError, ValueError):
        return bool(os.readlink(path))
    return False


def slashed(path: str) -> str:
    return path.replace(os.sep, "/")


# ---- Finding the memory ----


class NoMemoryError(MemfsError):
    """`tried` is the folder that status reports."""

    def __init__(self, cause: str, tried: str = "", fix: str = "Pass --memory-dir DIR or --agent ID_OR_NAME.") -> None:
        super().__init__("no_memory_dir", cause, fix)
        self.tried = tried


def read_file(*path: str) -> str:
    """Empty if it cannot be read."""
    with suppress(OSError), open(join(*path), "rb", buffering=0) as file:
        return decode(file.read())
    return ""


def home_path(env: Env, variable: str, default: str) -> str:
    return abspath(env.get(variable) or expanduser(f"~/{default}"))


def letta_dir(env: Env) -> str:
    return home_path(env, "LETTA_CONFIG_DIR", ".letta")


def agent_stores(env: Env) -> list[str]:
    """The folders that hold agents: the local backend's, then the cloud's."""
    local = env.get("LETTA_LOCAL_BACKEND_DIR") or join(letta_dir(env), "lc-local-backend")
    return [join(local, "memfs"), join(letta_dir(env), "agents")]


def agent_folder(env: Env, agent: str) -> str:
    """An agent's memory, if it has one. Nothing is listed, since Letta's sandbox on macOS forbids that."""
    folders = [join(store, agent, "memory") for store in agent_stores(env) if agent.strip(".") == basename(agent) != ""]
    return next(filter(isdir, folders), "")


def agent_folders(env: Env) -> dict[str, str]:
    """Every agent's memory folder, by id."""
    agents = []
    for store in agent_stores(env):
        with suppress(OSError):
            agents += sorted(os.listdir(store))
    return {agent: folder for agent in agents if (folder := agent_folder(env, agent))}


def agent_name(folder: str) -> str:
    """`user.name` in the memory's git config, read without starting git."""
    setting = r"(?im)^[ \t]*\[user\].*\n(?:(?![ \t]*\[).*\n)*?[ \t]*name[ \t]*=(.*)"
    names = re.findall(setting, read_file(folder, ".git", "config")) or [""]
    return re.sub(r'\\(.)|"', r"\1", names[-1].strip())


def list_agents(folders: dict[str, str]) -> str:
    return ", ".join(f"{agent_id} ({agent_name(folder) or 'no name'})" for agent_id, folder in folders.items())


def named_memory(folder: str, found_by: str) -> Memory:
    root = folder and abspath(expanduser(folder))
    if not isdir(root):
        raise NoMemoryError(f"The memory folder '{root}', from {found_by}, does not exist or is not a folder.", root)
    return Memory(root, found_by)


def memory_by_id(env: Env, agent: str, found_by: str, others: str = "") -> Memory:
    if folder := agent_folder(env, agent):
        return named_memory(folder, found_by)
    local, cloud = agent_stores(env)
    tried = join(local if agent.startswith("agent-local-") else cloud, agent, "memory")
    raise NoMemoryError(f"The agent '{agent}', from {found_by}, has no memory folder.{others}", tried)


def memory_by_id_or_name(env: Env, agent: str) -> Memory:
    folders = agent_folders(env)
    if agent and not agent_folder(env, agent):
        named = {key: path for key, path in folders.items() if caseless(agent_name(path)) == caseless(agent)}
        if len(named) > 1:
            raise NoMemoryError(f"Several agents are named '{agent}': {list_agents(named)}.", fix="Pass --agent ID.")
        agent = min(named, default=agent)
    return memory_by_id(env, agent, "--agent", f" Agents here: {list_agents(folders) or 'none'}.")


def parents_memory(env: Env, agent: str) -> Memory | None:
    """A subagent that has no memory of its own may search its parent's."""
    parent = env.get("LETTA_PARENT_AGENT_ID", "").strip()
    if env.get("LETTA_CODE_AGENT_ROLE") == "subagent" and parent and not agent_folder(env, agent):
        return memory_by_id(env, parent, "LETTA_PARENT_AGENT_ID")
    return None


def inherited_memory(env: Env) -> Memory:
    """What the environment names, else the machine's only agent. Never a guess."""
    folder_variable = next(filter(env.get, ("MEMORY_DIR", "LETTA_MEMORY_DIR")), "")
    agent_variable = next(filter(env.get, ("AGENT_ID", "LETTA_AGENT_ID")), "")
    warnings: Notices = ()
    if folder_variable:
        try:
            return named_memory(env[folder_variable], folder_variable)
        except NoMemoryError as error:
            if not agent_variable:
                raise
            text = f"{folder_variable} ({error.tried}) does not exist; used {agent_variable} instead."
            warnings = (Notice("memory", text),)
    if memory := parents_memory(env, env.get(agent_variable, "")):
        return memory._replace(warnings=warnings)
    if agent_variable:
        return memory_by_id(env, env[agent_variable], agent_variable)._replace(warnings=warnings)
    folders = agent_folders(env)
    if len(folders) != 1:
        found = f"several agents: {list_agents(folders)}" if folders else "no Letta agent"
        raise NoMemoryError(f"No memory was named, and this machine has {found}.")
    return named_memory(min(folders.values()), "the only agent on this machine")


def host_memory(env: Env, context: Json) -> Memory:
    """The memory of the agent that Letta Code is running. An inherited MEMORY_DIR may be another agent's."""
    if not context.get("memoryDir") and (memory := parents_memory(env, context.get("agentId") or "")):
        return memory
    if context.get("enabled") is False:
        raise NoMemoryError("Memory (MemFS) is off for this agent.", fix="Turn it on, and run without --stateless.")
    if folder := context.get("memoryDir"):
        return named_memory(folder, "Letta Code")
    if agent := context.get("agentId"):
        return memory_by_id(env, agent, "Letta Code")
    raise NoMemoryError("Letta Code named no agent and no memory.", fix="Select an agent, or update Letta Code.")


# ---- Inside the memory ----


def is_note_name(path: str) -> bool:
    return path.lower().endswith((".md", ".markdown"))


def without_extension(path: str) -> str:
    return path.rpartition(".")[0] if is_note_name(path) else path


def is_hidden(path: str) -> bool:
    return "/." in f"/{path}" or "/node_modules/" in f"/{path}/"


def core_layout(path: str) -> str:
    """The layout in which a note is core: "root", where there is a root MEMORY.md, else "system"."""
    if not path.endswith(".md"):
        return ""
    if "/" not in path:
        return "root"
    return "system" if path.startswith("system/") else ""


def is_repository(root: str) -> bool:
    return exists(join(root, ".git"))


def git_folders(root: str) -> tuple[str, str]:
    """A work tree's own git folder, and the shared one. They differ in a linked worktree."""
    own = join(root, ".git")
    if isdir(own):
        return own, own
    own = realpath(join(root, read_file(own).removeprefix("gitdir:").strip()))
    return own, realpath(join(own, read_file(own, "commondir").strip()))


# No program can set a file's ctime back, so an edit that keeps size and mtime still changes its stamp.
stamp_of = attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
Stamp = tuple[int, int, int, int, int]


def head_signature(root: str) -> str:
    """Changes whenever the commits behind HEAD may have, and starts no git."""
    own, shared = git_folders(root)
    head = read_file(own, "HEAD")
    signature = head + read_file(shared, head.removeprefix("ref:").strip())
    for name in ("packed-refs", "shallow", "reftable/tables.list"):
        with suppress(OSError):
            signature += str(stamp_of(os.stat(f"{shared}/{name}")))
    return signature


# ---- The cache ----


def is_inside(path: str, folder: str) -> bool:
    return join(path, "").startswith(join(folder, ""))


def cache_home(env: Env) -> str:
    return join(home_path(env, *CACHE_HOME), "memfs-search")


def cache_dir(root: str, env: Env) -> str:
    """Outside the memory, where exports and grep do not reach. Empty where nothing may be kept on disk."""
    own, shared = git_folders(root)
    if own != shared:  # Letta makes a worktree for every reflection, and would leave its cache behind.
        return ""
    real_root = realpath(root)
    parent = cache_home(env)
    for store in map(realpath, agent_stores(env)):
        for folder in (dirname(real_root), realpath(dirname(root))):  # The memory folder may be a symlink.
            if is_inside(dirname(folder), store):
                agent = folder[len(store) :].split(os.sep)[1]
                parent = join(store, agent, ".memfs-search")  # which Letta guards as it guards the memory
    return "" if is_inside(realpath(parent), real_root) else join(parent, digest_of(os.fsencode(real_root)))


def remove_folder(path: str) -> None:
    """As much of it as we may. Of a symlink, only the link."""
    import shutil

    shutil.rmtree(path, ignore_errors=True)
    with suppress(OSError):
        os.remove(path)


def remove_cache_in_git(root: str) -> None:
    """Version 1 kept its copy of the notes where exports and backups carried it out."""
    for name in ("memfs-search", "memfs-search.old"):
        if os.path.lexists(cache := f"{root}/.git/{name}") and not is_link(dirname(cache)):
            remove_folder(cache)


def nearest_folder(path: str) -> str:
    return path if isdir(path) or path == dirname(path) else nearest_folder(dirname(path))


def make_private_dir(path: str) -> None:
    """Refuses under sudo, since the owner could never change or delete what root left there."""
    if not path:
        raise PermissionError("nothing is kept on disk for a linked worktree, or inside the memory")
    if is_sudo_in(nearest_folder(path)):
        raise PermissionError(f"{nearest_folder(path)} is another user's")
    if not exists(path):
        make_private_dir(dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)


def write_file(path: str, text: str, mode: int = 0o600) -> None:
    """Readers see the old file or the new one, never half of it."""
    draft = join(dirname(path), f".{basename(path)}.{os.getpid()}")
    try:
        with open(draft, "wb", opener=partial(os.open, mode=mode)) as file:
            file.write(encode(text))
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.remove(draft)
        raise


@contextmanager
def locked(path: str, wait: float, flags: int = os.O_RDWR | os.O_CREAT) -> Iterator[int]:
    """An open private file that no other process holds. The system frees it if we are killed."""
    deadline = time.monotonic() + wait
    descriptor = os.open(path, flags | SAFE_OPEN, 0o600)
    try:
        while True:
            with suppress(BlockingIOError, PermissionError):
                try_lock(descriptor)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another process holds {path}")
            time.sleep(0.005)
        yield descriptor
    finally:
        os.close(descriptor)


# ==== 3. Notes ========================================================================================================

# ---- Frontmatter ----

QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""
YAML_KEY = r"""("[^"\\]{1,80}"|'[^']{1,80}'|[\w$@][\w./-]{0,80}(?: [\w./-]{1,40}){0,3}) ?:(?:[ \t]+|$)"""
YAML_ESCAPES = dict(zip("0abtnvfreN_LP", "\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029"))
MAX_KEY_CHARS = 200  # Every nested key repeats its parents, so a small header could otherwise fill the memory.


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def nested_key(parent: str, key: str) -> str:
    return (parent + "." + key.strip("\"'").lower()).strip(".")[:MAX_KEY_CHARS]


def unescape_yaml(escape: re.Match[str]) -> str:
    code = escape[1]
    if len(code) == 1:
        return YAML_ESCAPES.get(code, code)
    return chr(min(int(code[1:], 16), sys.maxunicode))


def fold_lines(text: str) -> str:
    """YAML's folding: a line break is a space, an empty line is a break, and indented lines keep theirs."""
    if "\n" not in text:
        return text
    return re.sub(r"(?m)^([^ \t\n].*)\n(\n*)(?=[^ \t\n])", lambda line: line[1] + (line[2] or " "), text)


def parse_scalar(text: str, is_prose: bool = False) -> str:
    """A plain or quoted value, on one line or several."""
    if text.startswith('"'):
        text = re.sub(r"(\\\\)|\\\n", r"\1", text)  # A backslash at the end of a line joins it to the next.
    text = fold_lines(text)
    quoted = text.startswith(('"', "'")) and re.fullmatch(rf"(?s)({QUOTED})(?:\s+#.*)?", text)
    if not quoted:
        return (text if is_prose else text.partition(" # ")[0]).strip()  # YAML would also cut at "see #12".
    value = quoted[1][1:-1]
    if text[0] == "'":
        return value.replace("''", "'")
    value = re.sub(r"(?s)\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)", unescape_yaml, value)
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def parse_block_scalar(header: str, lines: list[str], key_indent: int) -> str:
    stated = [key_indent + int(char) for char in header if char.isdigit()]
    indent = min(stated or map(indent_of, filter(str.strip, lines)), default=0)
    literal = "".join(line[indent:] + "\n" for line in lines)
    text = literal if header[0] == "|" else fold_lines(literal)
    if "+" in header:
        return text
    text = text.rstrip("\n")
    return text + "\n" if text and "-" not in header else text


def parse_value(key: str, first: str, rest: list[str], key_indent: int) -> Iterator[tuple[str, str]]:
    """The (key, value) pairs in the text that follows a key: one, or those of a flow list or map."""
    if block := re.fullmatch(r"([|>][-+1-9]{0,2})(?:\s+#.*)?", first):
        yield key, parse_block_scalar(block[1], rest, key_indent)
        return
    text = "\n".join(line.strip(" \t") for line in (first, *rest)).rstrip("\n")
    flow = text if text.endswith(("]", "}")) else text.partition(" # ")[0].rstrip()
    is_prose = key == "description"  # whose # and brackets are meant as text
    has_text_between = '"' not in flow and "'" not in flow and re.search(r"[]}]\s*[^]},\s]", flow)
    if is_prose or has_text_between or flow[:1] + flow[-1:] not in ("[]", "{}"):
        yield key, parse_scalar(text, is_prose)
        return
    item = rf"""(?s)(?:(["']?)([\w-]{{1,80}})\1:\s+)?({QUOTED}|[^\s,\[\]{{}}][^,\[\]{{}}]*)"""
    for _, name, value in re.findall(item, flow):
        yield nested_key(key, name), parse_scalar(value.strip())


def end_of_value(lines: list[str], start: int, key_indent: int) -> int:
    """A value runs on through indented lines and, as people write it, through unindented ones that hold no key."""
    for number in range(start, len(lines)):
        content = lines[number].strip()
        is_outside = content and indent_of(lines[number]) <= key_indent
        if is_outside and (re.match(f"[-#]|{YAML_KEY}", content) or not lines[number - 1].strip()):
            return number
    return len(lines)


def parse_fields(lines: list[str]) -> Fields | None:
    """YAML's common forms. None if the lines are prose instead."""
    fields: Fields = {}
    parents = [(-1, "")]  # the column and name of each key that is still open
    end = 0
    for number, line in enumerate(lines):
        if number < end or line.strip()[:1] in ("", "#"):
            continue
        column = len(re.findall(r"^[ \t]*(?:-(?: +|$))*", line)[0])
        content = line[column:].rstrip(" \t")
        while parents[-1][0] >= column:
            parents.pop()
        key_indent, key = parents[-1]
        if named := re.match(YAML_KEY, content):
            key_indent = column
            key = nested_key(key, named[1])
            content = content[named.end() :]
            if content.partition(" ")[0] in ("", "#"):
                parents.append((column, key))
                continue
        elif key_indent < 0:
            return None
        elif column > indent_of(line):  # an item of a list
            key_indent = indent_of(line)
        end = end_of_value(lines, number + 1, key_indent)
        for name, value in parse_value(key, content, lines[number + 1 : end], key_indent):
            fields.setdefault(name, []).append(value)
    return fields


def split_frontmatter(text: str) -> tuple[Fields, int]:
    """The fields, and where the body starts. A header that is unclosed or is prose stays in the body."""
    found = re.match(r"(?s)\s*---[ \t]*(?=\n)(.*?)\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)", text[:MAX_HEADER_CHARS])
    if found and (":" in found[1] or not found[1].strip()):
        fields = parse_fields(found[1].split("\n"))
        if fields is not None:
            return fields, found.end()
    return {}, 0


# ---- Dates ----

# In English, which may be cut short, then German, French, Spanish, Portuguese, Italian and Dutch.
MONTHS = """
    january januar janvier enero janeiro gennaio januari,
    february februar février febrero fevereiro febbraio februari,
    march märz mars marzo março maart,
    april avril abril aprile,
    may mai mayo maio maggio mei,
    june juni juin junio junho giugno,
    july juli juillet julio julho luglio,
    august août agosto augustus,
    september septembre septiembre setembro settembre,
    october oktober octobre octubre outubro ottobre,
    november novembre noviembre novembro,
    december dezember décembre diciembre dezembro dicembre
""".split(",")
MONTH_NUMBERS = {
    name: str(number)
    for number, names in enumerate(map(str.split, MONTHS), 1)
    for name in (*names, names[0][:3], names[0][:4])
}
NUMERIC_DATE = (
    r"(?<!\d)(?:((?:19|20)\d\d)(?:([-_./ ])|(?=\d{4}))(\d\d?)(?(2)\2)(\d\d?)"
    r"|(\d\d?)([-_./])(\d\d?)\6((?:19|20)\d\d))(?!\d)"
)
SPOKEN_DATE = (
    r"(?<![^\W_])(?:(\d\d?)(?:st|nd|rd|th|er)?[-_ .]{0,2}(?:of |de )?)?([^\W\d_]{3,})"
    r"(?=((?:[-_ .]{0,2}(\d\d?)(?:st|nd|rd|th)?(?!\d))?(?:[-_ .,]{0,2}(?:de )?((?:19|20)\d\d))?))"
)


Reading = tuple[str, str, str, str]  # a date as written, then its year or "x", its month, and its day or 0


def numeric_dates(text: str) -> Iterator[Reading]:
    for date in regex(NUMERIC_DATE).finditer(text) if "20" in text or "19" in text else ():
        year, _, month, day, first, separator, second, last_year = date.groups()
        yield date[0], year or last_year, month or second, day or first
        if last_year and (separator != "." or int(second) > 12):  # With dots, the day comes first.
            yield date[0], last_year, first, second


def spoken_dates(text: str) -> Iterator[Reading]:
    if not MONTH_NUMBERS.keys().isdisjoint(regex(r"[^\W\d_]{3,}").findall(text)):
        for date in re.finditer(SPOKEN_DATE, text):
            before, name, rest, after, year = date.groups()
            if name in MONTH_NUMBERS and (before or rest):
                yield date[0] + rest, year or "x", MONTH_NUMBERS[name], before or after or "0"


def find_dates(text: str) -> dict[str, str]:
    """Every date in `text` as ISO, with the text that it was read from. 03/04/2026 gives both of its readings."""
    if not regex(r"\d").search(text):
        return {}
    text = text.lower() if text.isascii() else re.sub(r"[年月년월] ?", "-", text.lower())
    return {
        f"{year}-{int(month):02}-{int(day):02}".removesuffix("-00"): written
        for written, year, month, day in chain(numeric_dates(text), spoken_dates(text))
        if 1 <= int(month) <= 12 and int(day) <= 31
    }


def is_whole_date(date: str) -> bool:
    return len(date) == len("2026-03-14")


def month_of(date: str) -> str:
    return date.rpartition("-")[0]


# ---- Markdown ----

BLOCK_LINE = r"\n(?:(#{1,6})[ \t]|[ \t]{0,12}(```+|~~~+)|(?=\|.*\n\|[ :]*-[-|: ]*\n).*\n)(.*)"
SENTENCE_END = (
    r"[.!?\n。！？।](?:(?<=\n)(?![ \t]{0,8}[a-z(`])\n*"  # a line end, unless the sentence is only wrapped there
    r"""|(?<=[.!?])(?<!\n\d\.)["')*]{0,2}(?: {1,2}(?![a-z \n])|\n+)"""
    r"|(?<=[。！？।])\n*)"
)
LINE_END = r"\n+"
FIELD_END = r"\n+(?![ \t]|- )"
# Indentation, a list's or table's marker, and what may be a date: in a heading, or else at the start.
LINE_START = r"([ \t]{,40})([-*+] |\d{1,3}[.)] |\|)?(#\D{,40}\d|\D{,18}\d)?"
DATE_CHARS = 24
LINK = r"(?:\]\(<?|\[\[)([^()\[\]<>|#\n]{1,300})"
# After a data URI's head, or 200 characters of mixed case. % is any character of base64.
ENCODED = (
    r"((?:data:[\w/+.-]{1,40};base64,|(?<!%)(?=%{,60}[G-Z])(?=%{,60}[g-z])(?=%{,60}\d)(?=(?:%\n?){200}))"
    r"(?:%{60,}\n?)+(?:%*=+)?)"
).replace("%", "[A-Za-z0-9+/]")
BASE64_AS_A = re.sub(b"[A-Za-z0-9+/]", b"a", bytes(range(256)))
PAGE_SLACK_CHARS = 2_000  # how far a full page runs on to reach the end of a paragraph
REPEATED_ABOUT = 8  # how much of what a note is about its later pages repeat
# Kinds of block. A heading's is its level, and those up to TABLE_HEADER sort as they nest.
TITLE, TABLE_HEADER, BASE64, CODE, FIELD, PROSE = "07bcfp"
SENTENCE_ENDS = {PROSE: SENTENCE_END, FIELD: FIELD_END}
Block = tuple[str, str]  # a kind, and text


class Note(NamedTuple):
    path: str
    blocks: list[Block]  # They add up to the file. The first is the frontmatter.
    fields: Fields = {}
    about: list[str] = []  # its dates, path, title and frontmatter values, but not the keys
    day: str = ""  # the first date in its path or frontmatter that is whole and unambiguous
    description: str = ""
    title: str = ""
    conflict: bool = False


class Draft(NamedTuple):
    """A page before analysis."""

    number: int
    first_line: int
    about: list[str]
    lead: list[Block]
    blocks: list[Block]
    is_last: bool = False


def cut_blocks(body: str) -> Iterator[Block]:
    """Inside a code fence nothing is a heading."""
    start = 0
    fence = ""
    for line in re.finditer(BLOCK_LINE, "\n" + body):
        hashes, mark, rest = line.groups("")
        if fence:
            if mark.startswith(fence) and not rest.strip():
                yield CODE, body[start : line.end()]
                start = line.end()
                fence = ""
        elif not mark or "`" not in rest:
            yield PROSE, body[start : line.start()]
            start = line.start()
            fence = mark
            if not mark:
                yield str(len(hashes) or TABLE_HEADER), body[start : line.end()]
                start = line.end()
    yield CODE if fence else PROSE, body[start:]


def heading_text(line: str) -> str:
    return re.sub(r" #+$", "", line[:SENTENCE_CHARS].lstrip("#").strip()).rstrip()


def set_base64_apart(blocks: Iterable[Block]) -> Iterator[Block]:
    for kind, block in blocks:
        if kind in (PROSE, CODE):
            yield from zip(cycle([kind, BASE64]), re.split(ENCODED, block))
        else:
            yield kind, block


def take_title(blocks: list[Block]) -> str:
    """The heading that a note opens with. It is marked as the title, unless it is one of several at its level."""
    kinds = [kind for kind, _ in blocks]
    for place, (kind, block) in enumerate(blocks[:3]):
        if kind < TABLE_HEADER:
            if kinds.count(kind) == 1:
                blocks[place] = (TITLE, block)
            return heading_text(block)
    return ""


def date_words(date: str) -> str:
    """What a date can be asked for by: its day, its month, and its day in any year."""
    _, month, *day = date.split("-")
    tokens = [date, month_of(date), f"x{date[4:]}"] if is_whole_date(date) else [date]
    return " ".join([*tokens, MONTHS[int(month) - 1].split()[0].title(), *(number.lstrip("0") for number in day)])


def own_day(readings: list[dict[str, str]]) -> str:
    for dates in readings:
        day, *others = list(filter(is_whole_date, dates)) or [""]
        if day and not others:
            return day
    return ""


def has_conflict(text: str) -> bool:
    return "<<<<<<<" in text and all(re.search(f"(?m)^{mark}{{7}}(?: |$)", text) for mark in "<>")


def parse_note(path: str, text: str) -> Note:
    fields, body_start = split_frontmatter(text) if is_note_name(path) else ({}, 0)
    body: Iterable[Block] = cut_blocks(text[body_start:]) if is_note_name(path) else [(CODE, text)]
    if b"a" * 60 in encode(text).translate(BASE64_AS_A):  # The pattern alone would slow indexing by a tenth.
        body = set_base64_apart(body)
    blocks = [(FIELD, text[:body_start]), *(block for block in body if block[1])]
    readings = [find_dates(source) for source in (path, *fields.get("date", ())[:1])]
    title = take_title(blocks)
    name = without_extension(path)
    tags = ["#" + tag for value in fields.get("tags", ()) for tag in re.findall("[^ ,#][^ ,]*", value)]
    about = [*map(date_words, chain(*readings)), name, name.rpartition("/")[2], title, *chain(*fields.values()), *tags]
    about = cut_sentences("\n".join(about).replace("\0", " "), LINE_END)
    description = ", ".join(fields.get("description", ()))
    return Note(path, blocks, fields, about, own_day(readings), description, title, has_conflict(text))


def splits_character(text: str, cut: int) -> bool:
    is_modifier = re.search("\u200d|.[\U0001f1e6-\U0001f1ff\U0001f3fb-\U0001f3ff]", text[cut - 1 : cut + 1])
    return bool(is_modifier) or unicodedata.category(text[cut])[0] == "M"


def clean_cut(text: str, start: int, limit: int) -> int:
    """The last place up to `limit` that splits no word or, failing that, no character."""
    middle = (start + limit) // 2
    for boundary in (r"(?s).*[ \n]", r'(?s).*[,;|"<>()]', r"(?s).*[!-/:-@\[-`{-~]"):
        if found := re.match(boundary, text[middle:limit]):
            return middle + found.end()
    return next((cut for cut in range(limit, max(start, limit - 60), -1) if not splits_character(text, cut)), limit)


def shortened(text: str, size: int) -> str:
    return text if len(text) <= size else text[: clean_cut(text, 0, max(0, size - 1))].rstrip() + "…"


def cut_sentences(text: str, boundary: str = SENTENCE_END) -> list[str]:
    """Pieces of at most SENTENCE_CHARS that add up to `text`."""
    sentences = []
    start = 0
    for end in [*map(re.Match.end, regex(boundary).finditer(text, 1)), len(text)]:
        while start < end:
            cut = end if end - start <= SENTENCE_CHARS else clean_cut(text, start, start + SENTENCE_CHARS)
            sentences.append(text[start:cut])
            start = cut
    return sentences


def sentences_of(blocks: Iterable[Block]) -> tuple[str, list[str]]:
    """The kind of each sentence, and the sentences. There is at least one."""
    kinds = ""
    sentences = []
    for kind, block in blocks:
        is_short = kind == BASE64 or (kind <= TABLE_HEADER and len(block) <= SENTENCE_CHARS)
        pieces = [block] if is_short else cut_sentences(block, SENTENCE_ENDS.get(kind, LINE_END))
        kinds += kind * len(pieces)
        sentences += pieces
    return kinds or PROSE, sentences or [""]


def page_end(text: str, full_at: int) -> int:
    """A paragraph's end if one is near, since most edits above it then leave the pages below as they were."""
    limit = full_at + PAGE_SLACK_CHARS
    if len(text) <= limit:
        return len(text)
    for boundary in ("\n\n+", LINE_END, SENTENCE_END):
        if found := regex(boundary).search(text, full_at, limit):
            return found.end()
    return clean_cut(text, full_at, limit)


def cut_pages(note: Note, line: int = 1) -> Iterator[Draft]:
    """Even an empty note has one page."""
    header, *body = note.blocks
    draft = Draft(0, line, note.about, [header], [])
    line += header[1].count("\n")
    headings: list[Block] = []
    room = PAGE_CHARS
    for kind, block in body:
        start = 0
        while start < len(block):
            if room <= 0:
                yield draft
                draft = Draft(draft.number + 1, line - len(headings), note.about[:REPEATED_ABOUT], headings, [])
                room = PAGE_CHARS
            if kind == BASE64:
                room += len(block)
            end = page_end(block, start + room)
            draft.blocks.append((kind, block[start:end]))
            line += block.count("\n", start, end)
            room -= end - start
            start = end
        if kind <= TABLE_HEADER:
            headings = [heading for heading in headings if heading[0] < kind]
            headings.append((kind, block[: SENTENCE_CHARS - 1].partition("\n")[0] + "\n"))
    yield draft._replace(is_last=True)


def outline(kinds: str, sentences: list[str]) -> tuple[list[int], dict[int, Collection[str]]]:
    """What each sentence stands under, and the dates of the sentences that open a log's entries."""
    parents = []
    dates: dict[int, Collection[str]] = {}
    open_lines = [(-1, -1)]  # the depth and number of each
    line_start = regex(LINE_START).match
    before = "\n"
    for number, (kind, sentence) in enumerate(zip(kinds, sentences)):
        if before[-1] == "\n" and kind not in (FIELD, CODE, BASE64) and (start := line_start(sentence)):
            indent, marker, digit = start.groups()
            depth = int(kind) if kind < TABLE_HEADER else 8 + 2 * len(indent) + (bool(marker) and kind == PROSE)
            while open_lines[-1][0] >= depth:
                open_lines.pop()
            parents.append(open_lines[-1][1])
            open_lines.append((depth, number))
            if digit and (marker or not sentence[0].isalpha()):
                dates[number] = find_dates(sentence[: start.end() + DATE_CHARS])
        else:
            parents.append(open_lines[-1][1])
        before = sentence
    return parents, {number: found for number, found in dates.items() if found}


def heading_trail(page: Page, sentence: int) -> str:
    """The title is left out where there are other headings."""
    above = [at for at in (sentence, *page.ancestors(sentence)) if page.kinds[at] < TABLE_HEADER]
    trail = [at for at in above if page.kinds[at] != TITLE] or above
    return " / ".join(heading_text(page.sentence(at)) for at in reversed(trail))


def line_of(page: Page, sentence: int) -> int:
    blank = len(page.text[page.cuts[sentence] :].lstrip())
    return page.first_line + page.text.count("\n", 0, len(page.text) - blank)


def link_targets(text: str) -> list[str]:
    targets = (target.partition(' "')[0].strip() for target in re.findall(LINK, text))
    return [target.replace("%20", " ") for target in targets if "://" not in target]


# ==== 4. Analysis =====================================================================================================

# ---- Words ----

STOP_WORDS = frozenset(
    """a about after again all also am an and any are arent as at be because been before being between both but by can
    cant could couldnt did didnt do does doesnt doing dont during each for from had hadnt has hasnt have havent having
    he her here hers him his how i if in into is isnt it its just many may me might more most much my no nor not of on
    once only or other our ours out over she should shouldnt so some such than that the their theirs them then there
    these they this those through to too until up us very was wasnt we were werent what when where which while who whom
    whose why will with wont would wouldnt you your yours""".split()
)
# Scripts written without spaces: Thai, Lao, Myanmar, Khmer and kana; then Han, and Hangul, whose particles join a word.
SYLLABIC = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff"
UNSPACED = f"{SYLLABIC}\u3400-\u9fff\uac00-\ud7af\U00020000-\U0003ffff"
# Accents, Hebrew and Arabic vowel points, variation selectors and skin tones: people type words without them.
OPTIONAL_MARK = (
    "[\u0300-\u036f\u0591-\u05bd\u05c1\u05c2\u0640\u064b-\u065f\u20d0-\u20ff\ufe00-\ufe0f\U0001f3fb-\U0001f3ff]"
)
PLAIN_FORMS = dict(zip("’‘ʼ‐‑−øØłŁđĐıæÆœŒ", "' ' ' - - - o O l L d D i ae Ae oe Oe".split()))
PLAIN_FORMS.update(zip("\u064a\u0649\u0643\u0629", "\u06cc\u06cc\u06a9\u0647"))  # Arabic and Persian yeh, kaf and heh
LETTER = r"[^\x00-/:-@\[-`{-\x7f]"  # After `fold`, all that is not ASCII is a letter.
LETTERS = LETTER + "+"
COMPOUND = (
    rf"((?<!{LETTER})(?:--?|__|[.#@$]))?([vV](?=\d+\.\d))?"
    rf"({LETTERS}(?:[-_./:@'&]{{1,3}}{LETTERS})*)(\+\+|#(?!{LETTER}))?"
)
CONTRACTION = rf"(?i)'(?:s|re|ve|ll|d|m)(?!{LETTER})|(?<=n)'(?=t)"
# Colour codes as in pasted logs, inline tags, escapes, emphasis inside a word, and entities.
UNSEEN = (
    r"\x1b\[[\d;]{0,40}[A-Za-z]|(?i:</?(?:su[bp]|[bius]|em|strong|span|mark|code|wbr)>)"
    r"|\\(?=[_*#-])|\*\*|\*(\w{1,40})\*|&#?\w{1,12};"
)
# Stop words written as names: IT, US, Will.
NAMES = {"Will", "May", *map(str.upper, STOP_WORDS)} - {"A", "I", "AND", "OR", "NOT"}
GROUPED_NUMBER = r"\b\d{1,3}(?:,\d{3}){1,5}\b"
CAMEL_PART = r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"
WRAPPING = "\"'`*,;:!?()[]{}<>|"


def is_unspaced(word: str) -> bool:
    return not word.isascii() and bool(re.match(f"[{UNSPACED}]", word))


class CharacterFolds(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        category = unicodedata.category(char)
        plain = str(int(char)) if char.isdecimal() else unicodedata.normalize("NFKD", char)
        if char.isascii() or char in PLAIN_FORMS:
            folded = PLAIN_FORMS.get(char, char)
        elif char in "\u200b\ufffd":
            folded = " "
        elif category == "Cf" or re.match(OPTIONAL_MARK, char):
            folded = ""
        elif category[0] not in "LMN":
            folded = f" {char} " if category in ("So", "Sc", "Cn") else " "  # Cn: an emoji newer than this Python
        elif is_unspaced(char) and category != "Nd":
            folded = f" {char} "
        else:
            folded = char if plain == char else plain.translate(self)
        self[code] = folded
        return folded


FOLDS = CharacterFolds()


def as_seen(markup: re.Match[str]) -> str:
    if markup[0][0] != "&":
        return markup[1] or ""
    import html

    return html.unescape(markup[0])


def fold(text: str) -> str:
    """What a reader sees, without accents, and with spaces around each emoji and character of an unspaced script."""
    text = regex(UNSEEN).sub(as_seen, text)
    if not text.isascii():
        text = unicodedata.normalize("NFKC", text.replace("™", " ")).translate(FOLDS)
    return re.sub(CONTRACTION, "", text) if "'" in text else text


def is_plain_word(word: str) -> bool:
    return (word.islower() or word.istitle() or word.isupper()) if word.isalpha() else word.isdigit()


def word_forms(word: str) -> list[str]:
    """parseLabel, HTTPServer and sha256 have parts; a word or a hash has none. A $ tells IT from it."""
    if word in NAMES:
        return [word.lower() + "$"]
    if is_plain_word(word) or not word.isascii():
        return []
    parts = [part.lower() for part in regex(CAMEL_PART).findall(word)]
    is_hash = sum(map(str.isdigit, parts)) > 1 or (len(parts) > 2 and (word.islower() or word.isupper()))
    return [] if is_hash or len(parts) < 2 else [*parts, "^".join(parts)]  # The last tells parseLabel from parse_label.


def whole_forms(whole: str) -> list[str]:
    """What an identifier can be asked for by, besides its words: e-mail is also email, and #a/b also #a."""
    if "/" in whole:
        return [whole, *chain(*(whole_forms(part) for part in whole.split("/") if "." in part or "#" in part))]
    joined = "".join(regex(LETTERS).findall(whole))
    return [whole, joined + "$" * (joined in STOP_WORDS)] if whole[0].isalpha() else [whole]


def split_chunk(chunk: str) -> tuple[list[str], list[str]]:
    """The words in a run of non-spaces, and its extras: identifiers as a whole, and camelCase in parts."""
    bare = chunk.lstrip(WRAPPING).rstrip(WRAPPING + ".")
    if bare.isascii() and is_plain_word(bare) and bare not in NAMES:  # nearly all
        return [bare.lower()], []
    text = fold(chunk)
    words: list[str] = []
    extras = [number.replace(",", "") for number in regex(GROUPED_NUMBER).findall(text)] if "," in bare else []
    for sigil, version, compound, suffix in regex(COMPOUND).findall(text):
        pieces = regex(LETTERS).findall(compound)
        pieces[-1] += suffix
        words += map(str.casefold, pieces)
        extras += chain(*map(word_forms, pieces))
        if sigil or len(pieces) > 1:
            extras += whole_forms((sigil + compound + suffix).casefold())
        if version:
            extras.append("v" + compound.casefold())
    return words, extras


@lru_cache
def words_of(text: str) -> Sequence[str]:
    return [word for chunk in text.split() for word in split_chunk(chunk)[0]]


# ---- Tokens ----

STOP = "^ "  # a token that keeps a phrase from running on into what follows
IRREGULAR_FORMS = dict(
    pair.split(":")
    for pair in """ate:eat eaten:eat became:become began:begin begun:begin bought:buy broke:break broken:break
    brought:bring built:build came:come caught:catch children:child chose:choose chosen:choose drank:drink drew:draw
    drawn:draw drove:drive driven:drive fed:feed feet:foot felt:feel flew:fly flown:fly forgot:forget forgotten:forget
    fought:fight found:find froze:freeze frozen:freeze gave:give given:give goes:go gone:go went:go got:get gotten:get
    grew:grow grown:grow heard:hear held:hold hid:hide hidden:hide kept:keep knew:know known:know knives:knife lost:lose
    made:make meant:mean men:man met:meet mice:mouse paid:pay people:person ran:run rode:ride said:say sang:sing
    sung:sing sat:sit saw:see seen:see sent:send slept:sleep sold:sell spent:spend spoke:speak spoken:speak stole:steal
    stolen:steal stood:stand swam:swim taught:teach teeth:tooth thought:think threw:throw thrown:throw told:tell
    took:take taken:take understood:understand wives:wife woke:wake women:woman won:win wore:wear worn:wear
    wrote:write written:write""".split()
)


@cache
def stemmer() -> sqlite3.Connection:
    """FTS5's Porter stemmer, which can only be reached by indexing words and reading the index."""
    db = sqlite3.connect(":memory:")
    try:
        db.executescript("""
            CREATE VIRTUAL TABLE words USING fts5(text, content='', columnsize=0, tokenize='porter ascii');
            CREATE VIRTUAL TABLE stems USING fts5vocab(words, instance)""")
    except sqlite3.OperationalError as error:
        db.close()
        fix = "Use a Python from python.org, Homebrew or your Linux distribution."
        raise MemfsError("no_fts5", f"This Python's SQLite has no FTS5 ({error}).", fix) from None
    return db


def tokens_of(words: Iterable[str]) -> dict[str, str]:
    """A word with a stem is written "import~er ", so that it can be found by its stem or as typed."""
    tokens = {word: word + " " for word in words}
    english = [word for word in tokens if word.isalpha() and word.isascii() and word not in STOP_WORDS]
    regular = " ".join(map(IRREGULAR_FORMS.get, english, english))
    db = stemmer()
    try:
        db.execute("INSERT INTO words (rowid, text) VALUES (1, ?)", [regular])
        for place, stem in db.execute("SELECT offset, term FROM stems").fetchall():
            if stem in STOP_WORDS:
                stem += "e"  # "used" is not "us"
            word = english[place]
            tokens[word] = f"{stem}~{word.removeprefix(stem)} "
    finally:
        db.rollback()
    return tokens


def any_ending(tokens: str) -> str:
    """Without the last token's ending, which leaves a prefix of every word with that stem."""
    stem, mark, ending = tokens.rpartition("~")
    return stem + mark if mark and ending.count(" ") == 1 else tokens


class Analyser:
    """Sentences to tokens. Analysing each distinct chunk once, in bulk, makes indexing 1.6 times as quick."""

    BREAK, ASIDE = "\0\1"  # between sentences, and around a chunk's extras; no token holds either

    def __init__(self) -> None:
        self.words: dict[str, str] = {}
        self.numbers = defaultdict[str, int](count_from(1).__next__, {self.BREAK: 0})  # of chunks, as they are met
        self.chunks = [(self.BREAK + self.ASIDE) * 2]  # the tokens of each, by number

    def learn(self, chunks: list[str]) -> None:
        splits = list(map(split_chunk, chunks))
        self.words |= tokens_of(set(chain(*chain(*splits))).difference(self.words))
        token = self.words.__getitem__
        for chunk, (words, extras) in zip(chunks, splits):
            tokens = "".join(map(token, words))
            if chunk.startswith("~~"):  # Struck out, it matches by its stem alone, and so counts for less.
                tokens = tokens.replace("~", "~~")
            if extras:
                tokens += self.ASIDE + STOP + "".join(map(token, extras)) + self.ASIDE
            self.chunks.append(tokens)

    def analyse(self, sentences: Iterable[str]) -> Iterator[tuple[str, str]]:
        """The tokens of each sentence's words, and of its extras. A space follows every token."""
        numbers = list(map(self.numbers.__getitem__, f" {self.BREAK} ".join(sentences).split()))
        self.learn(list(islice(reversed(self.numbers), len(self.numbers) - len(self.chunks)))[::-1])
        pieces = "".join(map(self.chunks.__getitem__, numbers)).split(self.ASIDE)
        return zip("".join(pieces[::2]).split(self.BREAK), "".join(pieces[1::2]).split(self.BREAK))


PLAIN_KEY = r"(?m)(?:^ *|[{,] ?)[a-z_][\w.-]{0,80}:(?!\S)"  # not searchable, unlike the "Locker number" of a hasty note
STRUCK = r"(?s)(?<!~)~~(?![\s~])[^~]{1,2000}~~"


class Layout(NamedTuple):
    kinds: str
    sentences: list[str]
    readable: list[str]  # what each sentence is indexed as
    parents: list[int]
    days: list[int]


def mark_struck(sentences: list[str]) -> list[str]:
    """The analyser sees one chunk at a time, so each that is struck out gets the mark."""
    text = "\0".join(sentences)
    if "~~" not in text:
        return sentences
    return re.sub(STRUCK, lambda struck: re.sub(r"(?<=[\s\0])(?=\w)", "~~", struck[0]), text).split("\0")


def lay_out(draft: Draft) -> Layout:
    kinds, sentences = sentences_of(draft.lead + draft.blocks)
    parents, dates = outline(kinds, sentences)
    readable = mark_struck(["" if kind == BASE64 else sentence for kind, sentence in zip(kinds, sentences)])
    for number in range(kinds.count(FIELD)):
        readable[number] = re.sub(PLAIN_KEY, " ", sentences[number])
    days = [0] * len(kinds)
    for number, found in dates.items():
        readable[number] += " " + " ".join(map(date_words, found))
        days[number] = int(min(found).replace("-", "").replace("x", ""))
    for number, parent in enumerate(parents if dates else ()):
        if parent >= 0:
            days[number] = days[number] or days[parent]
    return Layout(kinds, sentences, readable, parents, days)


def analyse_pages(drafts: Sequence[Draft], analyser: Analyser) -> Iterator[Page]:
    layouts = list(map(lay_out, drafts))
    runs = analyser.analyse(chain(*(layout.readable + draft.about for draft, layout in zip(drafts, layouts))))
    for draft, (kinds, sentences, _, parents, days) in zip(drafts, layouts):
        tokens = list(chain(*zip(*islice(runs, len(kinds)))))
        start = len(draft.lead) if draft.number else kinds.count(FIELD)
        yield Page(
            draft.number,
            draft.is_last,
            draft.first_line,
            start=start if draft.number or any(map(str.strip, sentences[start:])) else 0,
            text="".join(sentences),
            kinds=kinds,
            about=STOP.join([" ", *map("".join, islice(runs, len(draft.about))), ""]),
            tokens=" " + "".join(tokens),
            cuts=array("i", accumulate(map(len, sentences), initial=0)),
            token_cuts=array("i", accumulate(map(len, tokens))),
            parents=array("i", parents),
            days=array("i", days),
        )


# ==== 5. Index ========================================================================================================

# ---- Reading files ----


DOT = ord(".")


class Folder(NamedTuple):
    path: bytes  # empty, or ending in a slash
    stamps: dict[bytes, Stamp]  # of its regular files, by name
    problems: list[Problem]


def link_problem(root: bytes, path: bytes, assets: bool) -> str:
    """Why a symlink is worth a warning. None is followed, but most that stay inside lose nothing by that."""
    link = join(root, path)
    if not (assets or is_note_name(decode(path)) or isdir(link) or is_link(realpath(link))):
        return ""
    if not exists(link):
        return "a broken symlink"
    if not is_inside(decode(realpath(link)), decode(realpath(root))):
        return "a symlink that leads out of the memory"
    target = slashed(decode(os.path.relpath(realpath(link), realpath(root))))
    if target == "." or decode(path).startswith(target + "/"):
        return "a symlink loop"
    is_searched = not is_hidden(target) and (isdir(link) or assets or is_note_name(target))
    return "" if is_searched else "a symlink to a file that is not memory"


def list_folder(path: bytes) -> dict[bytes, Stamp]:
    """On a large memory this is most of a search, and a loop written in Python would add a tenth to it."""
    names = [name for name in os.listdir(path) if name[0] != DOT and name != b"node_modules"]
    with suppress(FileNotFoundError):
        return dict(zip(names, map(stamp_of, map(lstat, map(path.__add__, names)))))
    stamps = {}
    for name in names:
        with suppress(FileNotFoundError):  # deleted since it was listed
            stamps[name] = stamp_of(lstat(path + name))
    return stamps


def walk(root: bytes, assets: bool) -> Iterator[Folder]:
    pending = [b""]
    while pending:
        folder = pending.pop()
        try:
            stamps = list_folder(root + b"/" + folder)
        except OSError as error:
            if not folder:
                cause = f"Cannot read the memory folder {decode(root)}: {error.strerror}."
                raise MemfsError("unreadable_memory", cause, "Check its permissions.") from None
            if not isinstance(error, FileNotFoundError):
                yield Folder(folder, {}, [Problem(decode(folder), f"an unreadable folder: {error.strerror}")])
            continue
        problems = []
        for name in [name for name, stamp in stamps.items() if not S_ISREG(stamp[0])]:
            path = folder + name
            mode, *_ = stamps.pop(name)
            if is_link(root + b"/" + path):
                problems.append(Problem(decode(path), link_problem(root, path, assets)))
            elif S_ISDIR(mode):
                pending.append(path + b"/")
            elif assets or is_note_name(decode(path)):
                problems.append(Problem(decode(path), "not a regular file"))
        yield Folder(folder, stamps, problems)


def read_note(path: bytes) -> bytes | None:
    """None if it is too large."""
    with open(path, "rb", opener=open_shared) as file:
        size = os.fstat(file.fileno()).st_size
        return file.read(size) if size <= MAX_FILE_BYTES else None


def note_text(path: str, data: bytes | None) -> tuple[str | None, str]:
    """A file's text, or None if it is left out, and what is wrong with it. Binary assets are found by name."""
    if data is None:
        cause = f"over {MAX_FILE_BYTES >> 20} MB"
        return (None, cause) if is_note_name(path) else ("", f"{cause}, so found by name only")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data:
        return (None, "binary or UTF-16; save it as UTF-8") if is_note_name(path) else ("", "")
    text = data.decode("utf-8", "replace").removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    is_damaged = "\ufffd" in text and text.count("\ufffd") > data.count("\ufffd".encode())
    return text, "holds bytes that are not UTF-8; save it as UTF-8" if is_damaged else ""


def is_blob(data: bytes, blob: str) -> bool:
    """Whether git would store `data` as that blob. It may have changed the line ends on checkout."""
    import hashlib

    algorithm = hashlib.sha1 if len(blob) == 40 else hashlib.sha256
    forms = {data, data.replace(b"\r\n", b"\n")}
    return any(algorithm(b"blob %d\0%b" % (len(form), form)).hexdigest() == blob for form in forms)


# ---- Tables ----

MAX_REMEMBERED_WORDS = 20_000
MAX_REMEMBERED_CHUNKS = 100_000
BATCH_CHARS = 100_000  # analysed together
SPELLING_LETTERS = range(2, 41)  # the words that one which occurs nowhere can fall back on
Commits = set[tuple[bytes, str, str]]  # each committed file's path, its blob, and the date of its last commit
SCHEMA = """
    PRAGMA page_size=8192;
    BEGIN;
    CREATE TABLE head (signature);
    INSERT INTO head VALUES ('');
    CREATE TABLE commits (path PRIMARY KEY, blob, date) WITHOUT ROWID;
    CREATE TABLE folders (path PRIMARY KEY, signature, assets) WITHOUT ROWID;
    CREATE TABLE notes (
        id INTEGER PRIMARY KEY, path, folder, name, stamp, digest, updated, problem, skipped, core_layout,
        day, description, title, conflict, fields);
    CREATE INDEX notes_by_path ON notes (path);
    CREATE INDEX notes_by_folder ON notes (folder);
    CREATE INDEX notes_by_name ON notes (name);
    CREATE INDEX notes_with_problems ON notes (path) WHERE problem != '';
    CREATE VIEW layout AS SELECT
        CASE WHEN EXISTS (SELECT 1 FROM notes WHERE path = CAST('MEMORY.md' AS BLOB)) THEN 'root' ELSE 'system' END;
    CREATE VIEW entries AS
        SELECT id, path, core_layout = (SELECT * FROM layout)
            -- The prompt is built from what is committed.
            AND (path IN (SELECT path FROM commits) OR NOT EXISTS (SELECT 1 FROM commits)) AS core,
            updated, day, description, title, conflict, fields
        FROM notes WHERE NOT skipped;
    CREATE TABLE pages (id INTEGER PRIMARY KEY, note, number, is_last, first_line, digest);
    CREATE INDEX pages_by_note ON pages (note, number);
    CREATE INDEX second_pages ON pages (note) WHERE number = 1;
    CREATE VIEW long_notes AS SELECT note FROM pages WHERE number = 1;
    -- Apart from `pages`, which every match is joined to.
    CREATE TABLE texts (id INTEGER PRIMARY KEY, start, text, kinds, about, tokens, cuts, token_cuts, parents, days);
    CREATE TABLE spellings (word PRIMARY KEY, ending) WITHOUT ROWID;
    CREATE INDEX spellings_by_ending ON spellings (ending);
    CREATE VIRTUAL TABLE fts USING fts5(about, tokens, content='', tokenize="ascii tokenchars '-_./:@''&#$+^~'");
    INSERT INTO fts (fts, rank) VALUES ('hashsize', 2000000);  -- bytes gathered before a write: fewer segments to merge
    COMMIT;
"""


def fts_any(needles: Iterable[str]) -> str:
    """Unquoted, FTS5 takes node-gyp for a column filter and c++ for bad syntax. A prefix has no space after it."""
    return " OR ".join('"' + needle.replace('"', '""') + ('"' if needle[-1] == " " else '"*') for needle in needles)


def fts_all(alternatives: Iterable[Iterable[str]]) -> str:
    return " AND ".join(f"({fts_any(needles)})" for needles in alternatives)


def file_uri(path: str) -> str:
    return "file:%" + os.fsencode(abspath(path)).hex("%")


def folder_of(path: str) -> bytes:
    return encode(path[: path.rfind("/") + 1])


def link_name(path: str) -> bytes:
    """What a link can name a note by, without its folder."""
    return encode(without_extension(path.rpartition("/")[2]).lower())


def entry_from(row: Sequence[Any]) -> Entry:
    note_id, path, core, *rest = row
    return Entry(note_id, decode(path), bool(core), *rest)


class Tables:
    """Notes and their pages in one SQLite database, for searching."""

    def __init__(self, uri: str = ":memory:", fresh: bool = True) -> None:
        self.db = sqlite3.connect(uri, uri=True)
        # The seal stands in for SQLite's journal, and for its check before each statement that nobody else has written.
        self.db.executescript(
            """PRAGMA journal_mode=MEMORY; PRAGMA synchronous=OFF; PRAGMA locking_mode=EXCLUSIVE;
            PRAGMA temp_store=MEMORY"""
        )
        if fresh:
            self.db.executescript(SCHEMA)

    def rows(self, sql: str, *parameters: object) -> list[Any]:
        return self.db.execute(sql, parameters).fetchall()

    def column(self, sql: str, *parameters: object) -> list[Any]:
        return [value for (value,) in self.db.execute(sql, parameters)]

    def number(self, sql: str, *parameters: object) -> int:
        return int(self.db.execute(sql, parameters).fetchone()[0])

    def note_count(self) -> int:
        return self.number("SELECT count(*) FROM entries")

    def page_count(self) -> int:
        return self.number("SELECT count(*) FROM pages")

    def asset_count(self) -> int:
        return self.number("SELECT total(assets) FROM folders")

    def layout(self) -> str:
        return str(self.column("SELECT * FROM layout")[0])

    def count(self, *alternatives: Iterable[str]) -> int:
        """How many pages hold a term from each set."""
        return self.number("SELECT count(*) FROM fts WHERE fts MATCH ?", fts_all(alternatives))

    def entries(self) -> list[Entry]:
        return list(map(entry_from, self.rows("SELECT * FROM entries")))

    def problems(self) -> list[Problem]:
        rows = self.rows("SELECT path, problem, skipped FROM notes WHERE problem != ''")
        return [Problem(decode(path), cause, bool(skipped)) for path, cause, skipped in rows]

    def versions(self) -> dict[tuple[bytes, str], int]:
        """Each note's id, by its path and digest."""
        rows = self.rows("SELECT path, digest, id FROM notes WHERE NOT skipped ORDER BY path")
        return {(path, digest): note_id for path, digest, note_id in rows if is_note_name(decode(path))}

    def propose(self, match: str, limit: int, admitted: Collection[int] | None) -> list[tuple[int, int]]:
        """The note and id of the pages that FTS5 rates best, in an order that depends only on the files."""
        among = "" if admitted is None else f"AND +note IN ({','.join(map(str, admitted))})"
        sql = f"""SELECT note, pages.id
            FROM fts CROSS JOIN pages ON pages.id = fts.rowid CROSS JOIN entries ON entries.id = note
            WHERE fts MATCH ? {among}
            ORDER BY bm25(fts) * (CASE WHEN core THEN ? ELSE 1 END), day DESC, path, number LIMIT ?"""
        return self.rows(sql, match, CORE_BOOST, limit)

    def pages_of(self, note_id: int) -> list[int]:
        return self.column("SELECT id FROM pages WHERE note = ? ORDER BY number", note_id)

    def load(self, page_id: int) -> tuple[Entry, Page]:
        sql = """SELECT entries.*, number, is_last, first_line, start, text, kinds, about, tokens, cuts, token_cuts,
            parents, days FROM pages JOIN texts USING (id) JOIN entries ON entries.id = note WHERE pages.id = ?"""
        [row] = self.rows(sql, page_id)
        return entry_from(row[:9]), Page._make([*row[9:-4], *map(partial(array, "i"), row[-4:])])

    def notes_with(self, alternatives: list[Needles]) -> dict[int, bytes]:
        """The id and path of the notes that hold a term from each set: on one page or, if they are long, on several."""
        if not (alternatives and all(alternatives)):
            return {}
        notes = "SELECT note FROM fts CROSS JOIN pages ON pages.id = fts.rowid WHERE fts MATCH ?"
        in_long = f"{notes} AND +fts.rowid IN (SELECT id FROM pages WHERE note IN long_notes)"
        apart = list(map(fts_any, alternatives)) if self.rows("SELECT 1 FROM long_notes LIMIT 1") else []
        sql = " UNION ".join(filter(None, [" INTERSECT ".join([in_long] * len(apart)), notes]))
        return dict(self.rows(f"SELECT id, path FROM notes WHERE id IN ({sql})", *apart, fts_all(alternatives)))

    def pages_with(self, note_id: int, alternatives: list[Needles]) -> list[int]:
        sql = """SELECT id FROM fts CROSS JOIN pages ON pages.id = fts.rowid WHERE fts MATCH ? AND +note = ?
            ORDER BY number"""
        return self.column(sql, fts_all(alternatives), note_id)

    def texts_with(self, piece: str, phrases: Iterable[Iterable[str]]) -> Iterator[tuple[Entry, int, str]]:
        """The first line and whole text of each note that may hold an ASCII piece and these runs of terms, by path."""
        match = " AND ".join(" + ".join(map(fts_any, zip(needles))) for needles in phrases)
        pages = "(SELECT rowid AS id FROM fts WHERE fts MATCH :match) CROSS JOIN pages USING (id)" if match else "pages"
        sql = f"""SELECT * FROM entries WHERE id IN (
                SELECT note FROM {pages} CROSS JOIN texts USING (id) WHERE text LIKE :piece ESCAPE '!'
                UNION SELECT note FROM long_notes)  -- The piece may straddle two pages.
            ORDER BY path, id"""
        values = {"match": match, "piece": "%" + re.sub("[ik;`]", "_", re.sub("[%_!]", r"!\g<0>", piece)) + "%"}
        for note in map(entry_from, self.db.execute(sql, values).fetchall()):
            sql = """SELECT first_line, text, cuts, CASE WHEN number THEN start ELSE 0 END
                FROM pages JOIN texts USING (id) WHERE note = ? ORDER BY number"""
            rows = self.rows(sql, note.id)
            yield note, rows[0][0], "".join(text[array("i", cuts)[start] :] for _, text, cuts, start in rows)

    def linked(self, source: str, target: str) -> int | None:
        """The note that a link leads to: from its own folder, else from the root, else by a name that only one has."""
        sql = "SELECT folder, id FROM notes WHERE name = ? AND NOT skipped ORDER BY path"
        named: dict[bytes, int] = dict(self.rows(sql, link_name(target)))
        for path in (f"{dirname(source)}/{target}", target):
            if note_id := named.get(folder_of(posixpath.normpath(path).lstrip("/"))):
                return note_id
        return min(named.values()) if len(named) == 1 and "/" not in target else None

    def spelled_like(self, word: str) -> list[str]:
        """What may be another form of `word`: one edit cannot change both its ends. Words outlive their notes here."""
        sql = """SELECT word FROM spellings WHERE (word BETWEEN :start AND :start || char(1114111) OR ending = :ending)
            AND (abs(length(word) - length(:word)) <= 2 OR instr(word, substr(:word, 1, 4)) OR instr(word, :word)
                OR instr(:word, word))"""
        return [other for (other,) in self.db.execute(sql, {"word": word, "start": word[:2], "ending": word[-3:]})]


class Writer:
    """Changes to the tables. They can be found after `commit`."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.run = tables.rows
        self.analyser = Analyser()
        self.waiting: dict[int, Draft] = {}  # by page id
        self.waiting_chars = 0

    def insert(self, table: str, *row: object) -> int:
        sql = f"INSERT OR REPLACE INTO {table} VALUES ({', '.join('?' * len(row))})"
        return self.tables.db.execute(sql, row).lastrowid or 0

    def store(self, note: Note, drafts: Sequence[Draft], problem: str = "", note_id: int | None = None) -> int:
        """Add a note, or replace the one at `note_id`, and return its id. Without drafts it is skipped."""
        names = (note_id, encode(note.path), folder_of(note.path), link_name(note.path))
        traits = (core_layout(note.path), note.day, note.description, note.title, note.conflict)
        note_id = self.insert("notes", *names, None, None, "", problem, not drafts, *traits, json.dumps(note.fields))
        old_pages = dict(self.run("SELECT digest, id FROM pages WHERE note = ?", note_id))
        for draft in drafts:
            source = "\0".join([str(draft.number), *chain(draft.about, *draft.lead, *draft.blocks)])
            digest = digest_of(encode(source))
            old_page = old_pages.pop(digest, None)  # An unchanged page only moves.
            page_id = self.insert("pages", old_page, note_id, draft.number, draft.is_last, draft.first_line, digest)
            if not old_page:
                self.waiting[page_id] = draft
                self.waiting_chars += len(source)
            if self.waiting_chars > BATCH_CHARS:
                self.flush()
        self.remove_pages(old_pages.values())
        return note_id

    def flush(self) -> None:
        for page_id, page in zip(self.waiting, analyse_pages(list(self.waiting.values()), self.analyser)):
            self.insert("texts", page_id, *page[Page._fields.index("start") :])
            self.insert("fts (rowid, about, tokens)", page_id, page.about, page.tokens)
        self.waiting.clear()
        self.waiting_chars = 0
        if len(self.analyser.words) > MAX_REMEMBERED_WORDS or len(self.analyser.chunks) > MAX_REMEMBERED_CHUNKS:
            self.save_spellings()

    def save_spellings(self) -> None:
        """Moves the analyser's words into the tables, which also bounds its memory."""
        words = sorted(filter(str.isalpha, self.analyser.words))
        rows = [(word, word[-3:]) for word in words if len(word) in SPELLING_LETTERS]
        self.tables.db.executemany("INSERT OR IGNORE INTO spellings VALUES (?, ?)", rows)
        self.analyser.words.clear()
        if len(self.analyser.chunks) > MAX_REMEMBERED_CHUNKS:
            self.analyser = Analyser()

    def commit(self) -> None:
        self.flush()
        self.save_spellings()
        self.tables.db.commit()

    def remove_pages(self, page_ids: Iterable[int]) -> None:
        for page_id in page_ids:
            sql = """INSERT INTO fts (fts, rowid, about, tokens)
                SELECT 'delete', id, about, tokens FROM texts WHERE id = ?"""
            self.run(sql, page_id)
            self.run("DELETE FROM texts WHERE id = ?", page_id)
            self.run("DELETE FROM pages WHERE id = ?", page_id)

    def remove(self, note_id: int) -> None:
        self.remove_pages(self.tables.pages_of(note_id))
        self.run("DELETE FROM notes WHERE id = ?", note_id)

    def set_commits(self, commits: Commits) -> None:
        """A file whose last commit is another one now is read again, which settles its date."""
        known = set(self.run("SELECT * FROM commits"))
        self.tables.db.executemany("DELETE FROM commits WHERE path = ? AND blob = ? AND date = ?", known - commits)
        self.tables.db.executemany("INSERT INTO commits VALUES (?, ?, ?)", sorted(commits - known))
        self.tables.db.executemany("UPDATE notes SET stamp = NULL WHERE path = ?", (row[:1] for row in known ^ commits))
        self.run("UPDATE folders SET signature = NULL")


# ---- Following the files ----

CLOCK_TICK_NS = 2 * 10**9  # The coarsest file timestamps in use, FAT's.
LOCK_WAIT_SECONDS = 20
DISK_RETRY_SECONDS = 60


class Source(NamedTuple):
    root: str
    assets: bool
    last_commits: Callable[[], Commits]
    progress: Callable[[], None]  # told of each file that is indexed


class Mirror(Writer):
    """Tables that follow one memory folder. `unseal` is called before anything can reach the disk."""

    def __init__(self, tables: Tables, source: Source, unseal: Callable[[], None]) -> None:
        super().__init__(tables)
        self.source = source
        self.unseal = unseal
        self.signatures: dict[bytes, int | None] = dict(self.run("SELECT path, signature FROM folders"))
        [self.head] = tables.column("SELECT * FROM head")
        self.skipped: list[Problem] = []
        self.git_error: MemfsError | None = None

    def refresh(self) -> None:
        self.follow_head()
        self.skipped = []
        gone = set(self.signatures)
        now = time.time_ns()
        for folder, stamps, problems in walk(os.fsencode(self.source.root), self.source.assets):
            self.skipped += [problem for problem in problems if problem.cause]
            gone.discard(folder)
            signature = hash((zlib.crc32(b"/".join(stamps)), *stamps.values()))
            if signature != self.signatures.get(folder):
                is_settled = self.update_folder(folder, stamps, now)
                self.sign(folder, signature if is_settled else None, stamps)
        for folder in gone:
            self.update_folder(folder, {}, now)
            self.run("DELETE FROM folders WHERE path = ?", folder)
            del self.signatures[folder]
        if self.tables.db.in_transaction:
            self.unseal()
            self.commit()

    def follow_head(self) -> None:
        head = digest_of(encode(head_signature(self.source.root))) if is_repository(self.source.root) else ""
        if head == self.head:
            return
        self.head = head
        self.git_error = None
        self.unseal()
        try:
            commits = self.source.last_commits() if head else set()
        except MemfsError as error:
            if error.code == "cancelled":
                raise
            self.git_error = error
            commits = set()
            head = ""  # so that the next process tries again
        self.set_commits(commits)
        self.signatures = dict.fromkeys(self.signatures)
        self.run("UPDATE head SET signature = ?", head)

    def sign(self, folder: bytes, signature: int | None, names: Iterable[bytes]) -> None:
        row = (folder, signature, sum(not is_note_name(decode(name)) for name in names))
        if [row] != self.run("SELECT * FROM folders WHERE path = ?", folder):
            self.insert("folders", *row)
            self.signatures[folder] = signature

    def update_folder(self, folder: bytes, stamps: dict[bytes, Stamp], now: int) -> bool:
        """Whether every file's stamp can be trusted from now on."""
        known = dict(self.run("SELECT path, stamp FROM notes WHERE folder = ?", folder))
        is_settled = True
        for name, stamp in stamps.items():
            path = folder + name
            if hash(stamp) != known.pop(path, None) and (self.source.assets or is_note_name(decode(name))):
                is_settled &= self.update_file(path, stamp, now)
        for path in known:
            self.unseal()
            self.remove(self.tables.number("SELECT id FROM notes WHERE path = ?", path))
        return is_settled

    def update_file(self, path: bytes, stamp: Stamp, now: int) -> bool:
        """Whether its stamp was kept. Without one, the file is read again by the next search."""
        *_, modified, changed, _ = stamp
        # A second edit in the same clock tick would leave the same stamp.
        is_settled = min(abs(now - modified), abs(now - changed)) > CLOCK_TICK_NS
        try:
            data = read_note(os.fsencode(self.source.root) + b"/" + path)
            digest = "large" if data is None else digest_of(data)
            text, problem = note_text(decode(path), data)
        except OSError as error:
            data = text = None
            digest = f"unreadable: {error.strerror}"
            problem = "" if isinstance(error, FileNotFoundError) else digest
            is_settled = False  # The cause may pass without the file changing.
        state = (digest, hash(stamp) if is_settled else None, self.last_change(path, data, modified))
        known = self.run("SELECT id, digest, stamp, updated FROM notes WHERE path = ?", path)
        note_id, *old_state = known[0] if known else (None, None)
        if digest != old_state[0]:
            self.source.progress()
            self.unseal()
            note = parse_note(decode(path), text or "")
            note_id = self.store(note, [] if text is None else list(cut_pages(note)), problem, note_id)
        if list(state) != old_state:
            self.run("UPDATE notes SET digest = ?, stamp = ?, updated = ? WHERE id = ?", *state, note_id)
        return is_settled

    def last_change(self, path: bytes, data: bytes | None, modified: int) -> str:
        """A fresh clone gives every file today's time, so a commit comes first."""
        for blob, date in self.run("SELECT blob, date FROM commits WHERE path = ?", path):
            if data is None or is_blob(data, blob):
                return str(date)
        with suppress(OSError, OverflowError):
            return time.strftime("%Y-%m-%dT%H:%M:%S%z", time.localtime(modified // 10**9))
        return ""


def is_disk_error(error: Exception) -> bool:
    """Any other error of SQLite's is a mistake in our SQL."""
    return isinstance(error, OSError) or bool(re.search("disk|database|corrupt", str(error)))


class Index:
    """A mirror of one memory folder, kept on disk where that can be.

    After each write the database file's own stamp is noted beside it, as a seal. A file that does not match its seal
    was cut short, overwritten, restored, half written or made by another version of this script or of Unicode,
    and is rebuilt without being read.
    """

    def __init__(self, source: Source, cache: str) -> None:
        self.source = source
        self.cache = cache
        # Assets have an index of their own, so that they neither slow nor sway a plain search.
        self.file = join(cache, "assets.sqlite" if source.assets else "notes.sqlite")
        self.mirror: Mirror | None = None
        self.seal = ""  # of the file as we left it; empty while the tables are in memory
        self.disk_problem = ""
        self.disk_retry_at = 0.0

    def use(self, job: Callable[[Mirror], T]) -> T:
        """Run `job` on tables that match the files as they are now: on disk, at the second try, or else in memory."""
        for _ in range(2 if time.monotonic() >= self.disk_retry_at else 0):
            try:
                return self.use_disk(job)
            except (sqlite3.Error, OSError) as error:
                if not is_disk_error(error):
                    raise
                if not self.disk_problem:
                    self.close()
                self.disk_problem = str(error)
                self.disk_retry_at = time.monotonic() + DISK_RETRY_SECONDS
                if isinstance(error, TimeoutError):
                    break
        self.mirror = self.mirror or Mirror(self.copy_to_memory(), self.source, self.unseal)
        return job(self.refresh(self.mirror))

    def use_disk(self, job: Callable[[Mirror], T]) -> T:
        make_private_dir(self.cache)
        with locked(self.file, LOCK_WAIT_SECONDS) as descriptor:
            try:
                mirror = self.refresh(self.open(descriptor))
                if not self.seal:
                    os.fsync(descriptor)
                    # Two writes in one clock tick can leave the same stamp, so each seal also has a mark of its own.
                    self.seal = self.seal_of(descriptor) + os.urandom(8).hex()
                    write_file(self.file + ".seal", self.seal)
                self.disk_retry_at = 0.0
                return job(mirror)
            except sqlite3.Error as error:
                if is_disk_error(error):
                    self.close()
                    os.ftruncate(descriptor, 0)
                raise

    def seal_of(self, descriptor: int) -> str:
        return f"{INDEX_FORMAT} {VERSION} {unicodedata.unidata_version} {stamp_of(fstat(descriptor))}"

    def open(self, descriptor: int) -> Mirror:
        seal = read_file(self.file + ".seal")
        is_sound = seal.startswith(self.seal_of(descriptor))
        if is_sound and self.mirror and seal == self.seal:
            return self.mirror
        self.close()
        self.disk_problem = ""
        if not is_sound:
            os.ftruncate(descriptor, 0)
            os.chmod(self.file, 0o600)
            os.chmod(self.cache, 0o700)
        # We hold the lock ourselves, and on macOS SQLite's would collide with it.
        tables = Tables(f"{file_uri(self.file)}?nolock=1&mode=rw", fresh=not is_sound)
        if not os.path.samestat(os.stat(self.file), os.fstat(descriptor)):
            raise OSError("the index was replaced while it was being opened")
        self.seal = seal if is_sound else ""
        self.mirror = Mirror(tables, self.source, self.unseal)
        return self.mirror

    def copy_to_memory(self) -> Tables:
        """An index that can be read but not written, as in a sandbox, still saves reading every file."""
        tables = Tables()
        with suppress(OSError, sqlite3.DatabaseError), locked(self.file, 1, os.O_RDONLY) as descriptor:
            if self.cache and read_file(self.file + ".seal").startswith(self.seal_of(descriptor)):
                with closing(sqlite3.connect(f"{file_uri(self.file)}?immutable=1", uri=True)) as stored:
                    stored.backup(tables.db)
        return tables

    def unseal(self) -> None:
        if self.seal:
            self.seal = ""
            os.remove(self.file + ".seal")

    def refresh(self, mirror: Mirror) -> Mirror:
        try:
            mirror.refresh()
        except BaseException:
            self.close()
            raise
        return mirror

    def close(self) -> None:
        if self.mirror:
            self.mirror.tables.db.close()
        self.mirror = None
        self.seal = ""


# ==== 6. Queries ======================================================================================================

MAX_PHRASE_WORDS = 32
MAX_NUMBER_CHARS = 24
MIN_PREFIX_LETTERS = 4
MIN_TAIL_LETTERS = 7
MIN_TYPO_LETTERS = (6, 9)  # for one typo, and for two
SHORT_QUERY_WORDS = 3  # People abbreviate in keywords, not in sentences.
PASTED_QUERY_WORDS = 40  # Unknown words in a pasted paragraph are news, not typos.
MAY_BE_PREFIX = r"[^\d+#]{4,}|(?!\d+$)[\da-f]{7,}"  # a word, or the start of a hash
NEIGHBOURS = r"(?<!\S)(\w+) (?=(\w+)\W*(?!\S))"  # two words, neither part of an identifier
QUOTE_MARKS = '"“”„«»「」'
# How people ask, rather than what they ask about.
ASKING_WORDS = """anything currently know kind latest mention newest please recall remember said say something tell
    thing things""".split()
# The stop words of other languages, commonest first. Some are English words, so a query must show its language.
LANGUAGES = """
    der die das und ist ein eine nicht mit den im von zu auf fur dem des ich wo wie wer wann warum welche welcher mein
        meine meinen hat habe haben sind war wird wir sie es er bei nach aus einen einem zum zur oder uber,
    le la les de et est un une des du que pas dans pour je il ou qui quel quelle quand comment quoi ce cette mon ma mes
        sur avec au aux en ne se sont ai nous elle l d j qu pourquoi,
    el la los las de que en un una es y del por con para se donde cual cuando como quien cuanto mi mis su al lo esta,
    os de da que em um uma para com nao o e do na dos das ao por onde qual quando como quem quanto meu minha eu foi esta
        se nos nas ele ela tem sobre pelo pela,
    il la di che un una per con non le e gli del della dove quale quando chi cosa mio mia sono ho si al nel lo da,
    de het een en van dat niet op te met voor ik waar wat wie wanneer hoe mijn zijn er heb heeft aan bij,
    och att det som en ett ar pa av med inte jag var vad vem nar hur min mitt har till den,
    na nie sie jest ze jak od po dla czy w z gdzie kiedy kto co moj moja,
    ve bir bu ile icin de da ne nerede nasil kim mi benim,
    ja ei se etta oli missa mika milloin kuka minun kanssa,
    не на что по как это для из где когда и в с кто какои мои моя я у о к
""".split(",")
LANGUAGE_WORDS = 10  # so many of a language's first words show that a note is written in it
FOREIGN_ENDINGS = "aeiomnsаеиоуыьэюя"  # Many languages inflect by them, and Porter knows only English.
# What tells spellings of one word apart: colour, centre, licence, catalogue, organise, grey, and Koeln.
SPELLING_HABITS = (
    r"(?<=[aou])e|(?<=o)u(?=r)|(?<=og)ue|(?<=[iy])[sz](?=[aei])|(?<=en)[cs](?=e)|(?<=[tb])e(?=r)|(?<=[tb]r)e"
    r"|(?<=gr)[ae](?=y)"
)
ARTICLED_SCRIPT = "[\u0590-\u06ff]"  # Hebrew and Arabic join articles and prepositions to the word.
KOREAN_PARTICLES = "은는이가을를에의도로과와"
# The stop words of unspaced scripts. Hiragana after a kanji or katakana is nearly always an ending or a particle.
UNSPACED_GRAMMAR = "为?什么|怎么|哪[里个]?|多少|[的了吗呢是何]|(?<=[^ぁ-ゖ])[ぁ-ゖ]+|무엇|언제|어디|อะไร|ที่ไหน|ไหน|ไหม"

Phrase = tuple[Sequence[str], Kind]  # one word, or several in a row


class Keyword(NamedTuple):
    """One thing that a query asks for, and the phrases that stand for it."""

    text: str  # as typed
    phrases: list[Phrase]
    word: str = ""  # if it is one word, which may be cut short or misspelled


class Clue(NamedTuple):
    """A keyword as the index knows it. A note that holds any of its needles holds it."""

    needles: Needles
    weight: float
    credit: float = 1.0


class Query(NamedTuple):
    weights: dict[str, float]  # by needle
    admitting: dict[str, int]  # the terms that make a note a result, and how many pages hold each
    wordings: list[list[Clue]]  # the query's own comes first
    apart: dict[str, str]  # for two words written as one: the same words as a phrase
    quoted: list[str]
    unknown: list[str]
    corrections: dict[str, str]

    def weigh(self, needles: Iterable[str]) -> float:
        return sum(map(self.weights.__getitem__, needles))


# ---- From text to keywords ----


def unspaced_keywords(text: str, run: str) -> Iterator[Keyword]:
    """With no dictionary to find the words, every few characters in a row are taken for one."""
    whole: list[Phrase] = [(run, SEQUENCE)] if len(run) > 2 else []
    if len(run) > 1 and run[-1] in KOREAN_PARTICLES:
        whole.append((run, PART))
        run = run[:-1]
    content = re.sub(UNSPACED_GRAMMAR, " ", run) if len(run) > 2 else run
    for part in re.findall(f"[{SYLLABIC}]+|[^ {SYLLABIC}]+", content):
        size = 3 if re.match(f"[{SYLLABIC}]", part) else 2
        grams = [(part[start : start + size], WORD) for start in range(max(1, len(part) - size + 1))]
        for place, char in enumerate(part):
            phrases = [*grams[max(0, place - size + 1) : place + 1], *whole]
            if len(run) > 3 and "\u3400" <= char <= "\u9fff":  # In a sentence, one Han character may be the word.
                phrases.append((char, PART))
            yield Keyword(text, phrases)


def part_kind(word: str, words: list[str]) -> Kind:
    """The 2 of 2.10.0 and the OPS of OPS-4312 would bring in every other version and ticket."""
    if len(words) == 1:
        return WORD
    if word.isdigit():
        return PART if len(word) > 2 else DETAIL
    return DETAIL if re.fullmatch(r"\S+ \d{3,}", " ".join(words)) else PART


def identifier_phrases(words: list[str], extras: list[str]) -> Iterator[Phrase]:
    camel = [part for extra in extras if "^" in extra for part in extra.split("^")]
    for word in filterfalse(STOP_WORDS.__contains__, words):
        yield [word], part_kind(word, words)
    for part in filterfalse(STOP_WORDS.__contains__, camel):
        yield [part], PART if len(camel) > 2 else DETAIL
    for whole in filterfalse(camel.__contains__, extras):
        yield [whole], SEQUENCE if whole.isalnum() else IDENTIFIER
    yield from ((run, SEQUENCE) for run in (words, camel) if len(run) > 1)


def chunk_keywords(chunk: str, ignored: Collection[str]) -> Iterator[Keyword]:
    text = chunk.strip(WRAPPING + QUOTE_MARKS + "？。").rstrip(".")
    for unspaced, group in groupby(fold(chunk).split(), is_unspaced):
        if unspaced:
            yield from unspaced_keywords(text, "".join(group))
            continue
        for words, extras in map(split_chunk, group):
            if extras:
                yield Keyword(text, list(identifier_phrases(words, extras)), words[0] if len(words) == 1 else "")
            else:
                yield from (Keyword(text, [([word], WORD)], word) for word in words if word not in ignored)


def find_keywords(text: str, foreign_stop_words: Iterable[str] = ()) -> list[Keyword]:
    """Stop words count only if they are all there is, or are written as names: IT, The Who."""
    if text.isupper() and " " in text:
        text = text.lower()
    text = re.sub(r"^(?:Will|May) (?=.*\?|I |we |you |the |it )", "", text)
    ignored = STOP_WORDS.union(ASKING_WORDS, foreign_stop_words)
    if ignored.issuperset(words_of(text)):
        ignored = frozenset()
    chunks = text.split()
    keywords: list[Keyword] = []
    for before, chunk in zip([".", *chunks], chunks):
        is_name = re.match(r"(?!AND$|OR$|NOT$)[A-Z]\w", chunk) and before[-1] not in ".!?:"
        keywords += chunk_keywords(chunk, () if is_name else ignored)
    return keywords


def within_edits(first: str, second: str, edits: int) -> bool:
    """Whether so many insertions, deletions, changes or swaps of neighbours turn one word into the other."""
    if first == second or not edits or abs(len(first) - len(second)) > edits:
        return first == second
    same = len(os.path.commonprefix([first, second]))
    first = first[same:]
    second = second[same:]
    rests = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        rests.append((first[2:], second[2:]))
    return any(within_edits(*rest, edits - 1) for rest in rests)


def is_other_ending(word: str, other: str) -> bool:
    same = len(os.path.commonprefix([word, other])) if word[:4] == other[:4] else 0
    return len(word) > 4 and same >= 0.7 * len(word) and (len(other) - same <= 3 or same == len(word))


def is_tail(short: str, long: str, min_letters: int = MIN_TAIL_LETTERS) -> bool:
    """Whether a word is the end of a compound, or lacks an attached article."""
    head = long.removesuffix(short)
    if re.match(ARTICLED_SCRIPT, long):
        return len(head) <= 3 <= len(short) and head != long
    return len(head) >= 3 and len(short) >= min_letters and head != long


# ---- From keywords to weighted terms ----


class Lexicon:
    """What one index knows of words. Each answer is asked for once."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables
        self.pages = tables.page_count()
        self.tokens: dict[str, str] = {}
        self.count = cache(lambda needle: tables.count([needle]))
        self.spelled_like = cache(tables.spelled_like)

    def learn(self, words: Iterable[str]) -> None:
        """Stemming many words takes little longer than one."""
        if new := list(filterfalse(self.tokens.__contains__, words)):
            self.tokens |= tokens_of(new)

    def typed(self, *words: str) -> str:
        """The needle for a word or phrase as it was typed."""
        self.learn(words)
        return " " + "".join(map(self.tokens.__getitem__, words[:MAX_PHRASE_WORDS]))

    def stemmed(self, *words: str) -> str:
        """The same, except that the last word may have any ending."""
        return any_ending(self.typed(*words))

    def rarity(self, count: int) -> float:
        """BM25's IDF, in the form that stays above zero for a word found in most notes."""
        return math.pow(math.log(1 + (self.pages - count + 0.5) / (count + 0.5)), RARITY_POWER)

    def is_written_in(self, language: str, words: Collection[str]) -> bool:
        """Whether most pages that hold these words hold the language's commonest ones too."""
        common = set(language.split()[:LANGUAGE_WORDS]).difference(words, STOP_WORDS)
        self.learn([*words, *common])
        own = list(map(self.typed, words))
        return 2 * self.tables.count(own, map(self.typed, common)) > self.tables.count(own)

    def foreign_stop_words(self, words: set[str]) -> set[str]:
        """Those of each language that the words are in: by their number, or by the company they keep in the notes."""
        found: set[str] = set()
        for language in LANGUAGES:
            shared = words.intersection(language.split())
            if len(shared) > max(1, len(words & STOP_WORDS)) or (shared and self.is_written_in(language, shared)):
                found.update(language.split())
        return found

    def groupings(self, digits: str, *before: str) -> Iterator[str]:
        """Needles for the ways in which notes group a number: 12.500, 020 7946 0857."""
        for size in range(2 if before else 1, len(digits) + 1):
            needle = self.typed(*before, digits[:size])
            if self.count(needle):
                yield from self.groupings(digits[size:], *before, digits[:size]) if digits[size:] else [needle]

    def number_spellings(self, text: str) -> Iterator[str]:
        """Needles for the same number grouped otherwise, or with other leading zeros; and for v7, those of v7.1."""
        if len(text) > MAX_NUMBER_CHARS:
            return
        if re.fullmatch(r"\d{1,4}(?:[ .,'-]?\d{3})+[\d .,'-]*", text):
            yield from self.groupings(re.sub(r"\D", "", text))
        if number := re.fullmatch(r"([^\d.]*)0*(\d+)([^.]*)", text):
            for width in range(1, 5):
                yield self.stemmed(*words_of(number[1] + number[2].zfill(width) + number[3]))
        if re.fullmatch(r"[vV]\d+", text):
            yield f" {text.lower()}."

    def word_spellings(self, word: str) -> Iterator[str]:
        """Needles for the same word written apart, or as another country spells it."""
        others = self.spelled_like(word)
        for head in filter(word.startswith, others):
            rest = word.removeprefix(head)
            if len(rest) == 2 or rest in others:
                yield self.stemmed(head, rest)
        similar = [other for other in others if abs(len(other) - len(word)) <= 2 and len(other) > 3 < len(word)]
        plain, *plains = re.sub(SPELLING_HABITS, "", " ".join([word, *similar])).split(" ")
        yield from map(self.stemmed, compress(similar, map(plain.__eq__, plains)))

    def near_words(self, word: str) -> Iterator[Iterable[str]]:
        """The words that may have been meant, the nearest kind first: typos, other endings, ends of compounds."""
        others = self.spelled_like(word)
        similar = [other for other in others if len(set(word).symmetric_difference(other)) <= 3]
        for edits, min_letters in enumerate(MIN_TYPO_LETTERS, 1):
            if len(word) >= min_letters:
                yield filter(partial(within_edits, word, edits=edits), similar)
        yield filter(partial(is_other_ending, word), others)
        compounds = [other for other in others if other.endswith(word)]
        tails = filter(partial(is_tail, long=word), filter(word.endswith, others))
        yield chain(filter(partial(is_tail, word), compounds), tails)
        # A short one only outside English, where rent is no part of different.
        yield filter(self.is_foreign, filter(partial(is_tail, word, min_letters=MIN_PREFIX_LETTERS), compounds))

    def is_foreign(self, word: str) -> bool:
        return any(self.is_written_in(language, [word]) for language in LANGUAGES)

    def nearest_word(self, word: str) -> str:
        """Of those that a note holds, and among them the most common."""
        for words in self.near_words(word):
            count, nearest = max(((self.count(self.typed(other)), other) for other in words), default=(0, ""))
            if count:
                return nearest
        return ""


class Wording:
    """The terms of one way to put the question. Other spellings are tried only for a word that `present` lacks."""

    def __init__(self, text: str, lexicon: Lexicon, foreign: set[str], present: Lexicon | None = None) -> None:
        self.lexicon = lexicon
        self.present = present
        self.is_foreign = bool(foreign) or not text.isascii()
        self.is_terse = len(text.split()) <= SHORT_QUERY_WORDS
        self.keywords = find_keywords(text, foreign)
        self.weights: dict[str, float] = {}
        self.admitting: Needles = set()
        self.corrections: dict[str, str] = {}
        self.apart: dict[str, str] = {}
        self.found_within: dict[str, Needles] = defaultdict(set)  # by word: a date, compound or number that it is in
        self.add_dates(text)
        if present:
            self.add_wholes(text)
        self.clues = list(map(self.add_keyword, self.keywords))
        words = [self.corrections.get(word, word) for word in words_of(text)[:MAX_QUERY_TERMS]]
        self.add_pairs(words)
        if present and all(clue.needles for clue in self.clues):
            self.add_name(words)
        in_quotes = map(words_of, re.split(f"[{QUOTE_MARKS}]", text)[1:-1:2][:MAX_QUERY_TERMS])
        self.quoted = [lexicon.typed(*words) for words in in_quotes if words]
        for needle in self.quoted:
            self.add(needle, WORD)

    def add(self, needle: str, kind: Kind, times: float = 1, parts: Iterable[str] = ()) -> Needles:
        """Make it a term if a note holds it. Returns it if such a note counts as holding the word it came from."""
        if not (count := self.lexicon.count(needle)):
            return set()
        self.weights.setdefault(needle, times * kind.weight * self.lexicon.rarity(count))
        if kind.admits:
            self.admitting.add(needle)
        for word in parts:
            self.found_within[word].add(needle)
        return {needle} if kind.finds else set()

    def add_dates(self, text: str) -> None:
        for date, written in find_dates(text).items():
            self.add(f" {date} ", DATE, parts=words_of(written))
            if is_whole_date(date):
                self.add(f" {month_of(date)} ", DATE)

    def add_wholes(self, text: str) -> None:
        """What several words may be written as: a compound, or a number in other groups."""
        pairs = re.findall(NEIGHBOURS, fold(text).casefold())[:MAX_QUERY_TERMS]
        pairs = [pair for pair in pairs if pair[0] not in STOP_WORDS]
        self.lexicon.learn(map("".join, pairs))
        for pair in pairs:
            for joined in self.add(self.lexicon.stemmed("".join(pair)), JOINED, parts=pair):
                self.apart[joined] = self.lexicon.stemmed(*pair)
        for number in re.findall(r"\b\d+(?: \d{2,})+\b", text)[:MAX_WORDINGS]:
            for needle in self.lexicon.number_spellings(number):
                self.add(needle, WORD, parts=number.split())

    def add_name(self, words: list[str]) -> None:
        """A note whose name, title, alias or description is the query, or is what the query asks about."""
        asked = words_of(" ".join(dict.fromkeys(keyword.text for keyword in self.keywords)))
        for name in filter(None, (words, asked)):
            self.add(f" {STOP}{self.lexicon.typed(*name).lstrip()}{STOP}", NAME, len(self.keywords))

    def add_pairs(self, words: list[str]) -> None:
        """Counting a pair over a large memory would be slow, so it is taken to be as rare as its words."""
        weights = [self.weights.get(self.lexicon.stemmed(word), 0) for word in words]
        for pair, (first, second) in zip(zip(words, words[1:]), zip(weights, weights[1:])):
            if first and second:
                self.weights.setdefault(self.lexicon.stemmed(*pair), PAIR.weight * (first + second) / 2)

    def add_typed(self, word: str) -> None:
        """The fewer pages spell it so among those with its stem, and the shorter the query, the more it is meant."""
        typed = self.lexicon.typed(word)
        count = self.lexicon.count(typed)
        is_rarer = 0 < count < self.lexicon.count(any_ending(typed))
        self.add(typed, TYPED, 1 + RARE_FORM_BONUS / (len(self.keywords) * count) if is_rarer else 1)

    def add_prefix(self, word: str) -> Needles:
        count = self.lexicon.count(self.lexicon.stemmed(word))
        if (count and not (self.is_terse or self.is_foreign)) or not re.fullmatch(MAY_BE_PREFIX, word):
            return set()
        needle = f" {word[:MIN_PREFIX_LETTERS]}{word[MIN_PREFIX_LETTERS:].rstrip(FOREIGN_ENDINGS * self.is_foreign)}"
        # A prefix that finds nothing more than the word would count twice.
        return self.add(needle, PREFIX if count else WORD) if self.lexicon.count(needle) > count else set()

    def add_keyword(self, keyword: Keyword) -> Clue:
        text, phrases, word = keyword
        found = set().union(*(self.add(self.lexicon.stemmed(*words), kind) for words, kind in phrases))
        weight = self.lexicon.rarity(max(map(self.lexicon.count, found), default=0))
        if found and phrases == [([word], WORD)]:
            self.add_typed(word)
        if self.found_within:
            found = found.union(*map(self.found_within.__getitem__, words_of(text)))
        if not found and self.present and not self.present.count(self.lexicon.stemmed(*phrases[-1][0])):
            return self.add_fallbacks(keyword, weight)
        return Clue(found | self.add_prefix(word), weight)

    def add_fallbacks(self, keyword: Keyword, weight: float) -> Clue:
        """For a word that occurs nowhere: its other spellings and longer words, else a guess."""
        text, _, word = keyword
        spellings = self.lexicon.word_spellings(word) if word.isalpha() else self.lexicon.number_spellings(text)
        found = self.add_prefix(word).union(*(self.add(needle, WORD) for needle in spellings))
        if not found and word.isalpha() and (nearest := self.lexicon.nearest_word(word)):
            self.corrections[word] = nearest
            return Clue(self.add(self.lexicon.stemmed(nearest), WORD), weight, GUESS_CREDIT)
        return Clue(found, weight)

    def unknown(self) -> list[str]:
        found = {keyword.text for keyword, clue in zip(self.keywords, self.clues) if clue.needles}
        return list(dict.fromkeys(keyword.text for keyword in self.keywords if keyword.text not in found))


def plan_query(request: Request, tables: Tables, present: Tables) -> Query:
    """One set of terms for all wordings. Only the query's own words are corrected, and none that `present` holds."""
    lexicon = Lexicon(tables)
    words = set(chain(words_of(request.query), *map(words_of, request.also)))
    lexicon.learn(words)
    foreign = lexicon.foreign_stop_words(words)
    known = lexicon if present is tables else Lexicon(present)
    own = Wording(request.query, lexicon, foreign, known if len(request.query.split()) <= PASTED_QUERY_WORDS else None)
    wordings = [own.clues]
    for text in request.also:
        other = Wording(text, lexicon, foreign)
        wordings.append(other.clues)
        own.admitting |= other.admitting
        for needle, weight in other.weights.items():
            share = REPEAT_WEIGHT if needle in own.weights else ALSO_WEIGHT
            own.weights[needle] = own.weights.get(needle, 0) + share * weight
    kept = sorted(own.weights, key=lambda needle: (needle not in own.admitting, -own.weights[needle]))[:MAX_QUERY_TERMS]
    counts = {needle: lexicon.count(needle) for needle in kept if needle in own.admitting}
    weights = {needle: own.weights[needle] for needle in kept}
    return Query(weights, counts, wordings, own.apart, own.quoted, own.unknown()[:MAX_QUERY_TERMS], own.corrections)


# ==== 7. Ranking and snippets =========================================================================================

# ---- Ranking ----

POOL = 16  # pages scored against each other. Lower ones follow in pools of their own, so that `limit` changes no order.
PROPOSAL_MATCHES = 1_500  # FTS5 rates every match, so beyond so many the commoner terms are left to our own scoring.
MAX_LINKS_FOLLOWED = 8
MAX_PAGES_SCORED = 6  # of one note, so that a huge one leaves room for others
CLOSE_READS = 5  # of a pool, the pages whose passages are scored


def score_page(query: Query, note: Entry, page: Page) -> Hit:
    """BM25 over the text, plus what the note is about. 0 if no term admits it."""
    counts = {needle: count for needle in query.weights if (count := page.tokens.count(needle))}
    about = set(filter(page.about.__contains__, query.weights))
    for joined, phrase in query.apart.items():
        if phrase in page.tokens or phrase in page.about:  # as in rate-limit, where each word counts already
            counts.pop(joined, 0)
            about.discard(joined)
    damping = SATURATION * (1 - LENGTH_PENALTY + LENGTH_PENALTY * len(page.tokens) / USUAL_PAGE_CHARS)
    saturated = [query.weights[needle] * count / (count + damping) for needle, count in counts.items()]
    score = (SATURATION + 1) * sum(saturated) + ABOUT_WEIGHT * query.weigh(about)
    if note.core:
        score *= CORE_BOOST
    held = about.union(counts)
    if held.isdisjoint(query.admitting):
        score = 0
    return Hit(note, page, score, about, held, len(held.intersection(query.quoted)))


def locate(hit: Hit) -> dict[int, Needles]:
    """The terms in each sentence that has some."""
    if hit.sentences:
        return hit.sentences
    page = hit.page
    sentences: dict[int, Needles] = defaultdict(set)
    for needle in hit.held:
        at = page.tokens.find(needle)
        while at >= 0:
            sentences[bisect_right(page.token_cuts, at) % len(page.kinds)].add(needle)
            at = page.tokens.find(needle, at + 1)
    return dict(sentences)


def context(page: Page, sentences: dict[int, Needles], sentence: int) -> Needles:
    """The terms in what a sentence stands under."""
    return set().union(*(sentences.get(at, ()) for at in page.ancestors(sentence) if page.kinds[at] != TITLE))


def with_passage(query: Query, hit: Hit) -> Hit:
    """Adds the score of its best two sentences in a row, read with what they stand under and what the note is about."""
    sentences = locate(hit)
    passages = [
        own.union(hit.about, sentences.get(at - 1, ()), context(hit.page, sentences, at))
        for at, own in sentences.items()
    ]
    passage = max(passages, key=query.weigh, default=hit.about)
    return hit._replace(score=hit.score + PASSAGE_WEIGHT * query.weigh(passage), sentences=sentences, passage=passage)


def in_order(hits: Iterable[Hit]) -> list[Hit]:
    """Quoted phrases come before score, and the path settles ties."""
    return sorted(hits, key=lambda hit: (-hit.quotes, -round(hit.score, 9), hit.note.path))


def favour_recent(hits: list[Hit]) -> Iterator[Hit]:
    days = sorted({hit.note.day for hit in hits} - {""})
    for hit in hits:
        recency = bisect_left(days, hit.note.day) / max(1, len(days))
        yield hit._replace(score=hit.score * RECENCY_BOOST**recency)


def follow_links(tables: Tables, query: Query, hits: list[Hit], admitted: set[int] | None) -> list[Hit]:
    """The notes that the best hit links to are related to it. Those that match at all move toward it."""
    best = hits[0]
    fitting = sorted(best.sentences, key=lambda at: -query.weigh(best.sentences[at]))
    targets = dict.fromkeys(link_targets("\n".join([*map(best.page.sentence, fitting), best.page.text])))
    linked = {tables.linked(best.note.path, target) for target in islice(targets, MAX_LINKS_FOLLOWED)}
    for note_id in linked.difference(hit.note.id for hit in hits):
        if note_id and (admitted is None or note_id in admitted):
            hits = [*hits, score_page(query, *tables.load(tables.pages_of(note_id)[0]))]
    return in_order(
        hit._replace(score=hit.score + LINK_PULL * max(0, best.score - hit.score)) if hit.note.id in linked else hit
        for hit in hits
        if hit.score
    )


def proposals(tables: Tables, query: Query, admitted: set[int] | None) -> Iterator[int]:
    """Pages to score, from FTS5's strictest query first. Sorting all matches is slower, and seldom needed."""
    terms = sorted(query.admitting, key=query.admitting.__getitem__)
    rarest = terms[: 1 + bisect_left(list(accumulate(map(query.admitting.__getitem__, terms))), PROPOSAL_MATCHES)]
    matches = [fts_all(zip(query.quoted)), fts_any(query.quoted), fts_any(rarest), fts_any(terms)]
    seen: dict[int, set[int]] = defaultdict(set)  # by note
    for match in filter(None, dict.fromkeys(matches)):
        for limit in (POOL, -1):
            rows = tables.propose(match, limit, admitted)
            for note_id, page_id in rows:
                if page_id not in seen[note_id] and len(seen[note_id]) < MAX_PAGES_SCORED:
                    seen[note_id].add(page_id)
                    yield page_id
            if len(rows) < POOL:
                break


def keyword_pools(tables: Tables, query: Query, admitted: set[int] | None) -> Iterator[list[Hit]]:
    pages = proposals(tables, query, admitted)
    is_first = True
    while hits := [score_page(query, *tables.load(page_id)) for page_id in islice(pages, POOL)]:
        hits = in_order(favour_recent(hits))
        hits = in_order([with_passage(query, hit) for hit in hits[:CLOSE_READS]] + hits[CLOSE_READS:])
        yield follow_links(tables, query, hits, admitted) if is_first else hits
        is_first = False


def coverage(clues: list[Clue], hit: Hit) -> float:
    """The share of a wording that a hit holds. Half of a word is for being in it, and half for its passage."""
    asked = held = 0.0
    for needles, weight, credit in clues:
        asked += weight if needles else weight * UNKNOWN_WEIGHT
        held += weight * credit * (bool(needles & hit.held) + bool(needles & hit.passage)) / 2
    return held and held / asked


def by_rank(hits: list[Hit], offset: int) -> list[Hit]:
    """QMD gives an order, but no scores."""
    return [hit._replace(score=offset / (offset + rank)) for rank, hit in enumerate(hits)]


def fuse(query: Query, keyword: list[Hit], vector: list[Hit]) -> list[Hit]:
    """Keyword scores keep their margins, so vectors count for little against a sure winner."""
    fused = {}
    doubt = 1.0
    if keyword:
        best = keyword[0]
        doubt -= max(coverage(clues, best) for clues in query.wordings)
        fused = {hit.note.id: hit._replace(score=hit.score / best.score) for hit in reversed(keyword)}
    for hit in by_rank(vector, VECTOR_RANK_OFFSET):
        bonus = (VECTOR_WEIGHT + VECTOR_DOUBT_WEIGHT * doubt) * hit.score
        known = fused.get(hit.note.id, hit._replace(score=0))
        fused[hit.note.id] = known._replace(score=known.score + bonus)
    return in_order(fused.values())


def by_file(hits: Iterable[Hit]) -> list[list[Hit]]:
    """Scores never rise, although each pool has its own order."""
    files: dict[str, dict[tuple[int, int], Hit]] = defaultdict(dict)
    ceiling = math.inf
    for hit in hits:
        ceiling = min(ceiling, hit.score)
        files[hit.note.path].setdefault((hit.note.id, hit.page.number), hit._replace(score=ceiling))
    return [list(pages.values()) for pages in files.values()]


# ---- The verdict ----


def answers(query: Query, hit: Hit) -> bool:
    """Whether it holds all of one wording, or enough of them all. A guess at the only word never does."""
    shares = [coverage(clues, hit) for clues in query.wordings]
    is_whole = math.isclose(max(shares), 1)
    is_guess = len(query.wordings[0]) == 1 and query.wordings[0][0].credit < 1
    is_enough = sum(shares) >= STRONG_COVERAGE * len(shares) and not is_guess
    return (is_whole or is_enough) and hit.held.issuperset(query.quoted)


def verdict(query: Query, hits: list[Hit], mode: str) -> str:
    judged = hits[: 1 if mode == "keyword" else MIN_TEXT_RESULTS]  # Vectors may put another note first.
    if any(answers(query, hit) for hit in judged):
        return "strong"
    return "weak" if hits else "none"


def fullest_match(query: Query, hit: Hit) -> list[Needles]:
    """The query's words that the hit's best sentence holds. Another line matches as well if it holds them too."""
    best = max(locate(hit).values(), key=query.weigh, default=set())
    return [clue.needles for clue in query.wordings[0] if clue.needles & best]


# ---- Snippets ----

GAP = "\n…\n"
CUT_MARK = "[… cut]"


def likelihoods(hits: list[Hit]) -> list[float]:
    odds = [(hit.score / hits[0].score) ** LIKELIHOOD_POWER * RANK_DECAY**rank for rank, hit in enumerate(hits)]
    total = sum(odds)
    return [share / total for share in odds]


def share_out(chars: int, hits: list[Hit]) -> list[int]:
    """Characters for each hit, by how likely it is. Those whose share would be of no use get none."""
    count = len(hits)
    while count > 1 and chars * likelihoods(hits[:count])[-1] < MIN_SNIPPET_CHARS:
        count -= 1
    return [int(chars * share) for share in likelihoods(hits[:count])] + [0] * (len(hits) - count)


def place_boost(page: Page, sentence: int, days: list[int]) -> float:
    """For being new among a log's `days`, or else early in the note."""
    if page.days[sentence]:
        return math.pow(NEWEST_ENTRY_BOOST, days.index(page.days[sentence]) / max(1, len(days) - 1))
    if sentence < page.start:
        return 1
    boost = 1 + OPENING_BOOST / (1 + (sentence - page.start) / OPENING_SENTENCES)
    return boost * TITLE_SHARE if page.kinds[sentence] == TITLE else boost


def is_quotable(page: Page, sentence: int) -> bool:
    """The body, and the frontmatter but for a description that the result has anyway."""
    if sentence >= page.start:
        return True
    return not (page.number or re.fullmatch(f"(?is)description:.{{,{LINE_CHARS}}}", page.sentence(sentence)))


def sentence_worths(query: Query, hit: Hit) -> dict[int, float]:
    """QMD's passage, else the sentences that match. The start of the body stands in if none of its own does."""
    if hit.nearest:
        return dict.fromkeys(hit.nearest, 1.0)
    page = hit.page
    sentences = locate(hit)
    spread = Counter(chain(*sentences.values()))
    weight = {needle: query.weights[needle] / count**SPREAD_POWER for needle, count in spread.items()}.__getitem__
    days = sorted(set(map(page.days.__getitem__, sentences)))
    worths = {}
    for at, needles in sentences.items():
        if is_quotable(page, at):
            above = context(page, sentences, at) - needles
            worth = sum(map(weight, needles)) + CONTEXT_SHARE * sum(map(weight, above))
            worths[at] = worth * place_boost(page, at, days)
    if max(worths, default=-1) < page.start:
        worths[min(page.start, len(page.kinds) - 1)] = 0
    return worths


def best_sentence(worths: dict[int, float]) -> int:
    return max(sorted(worths), key=worths.__getitem__)


def carry(page: Page, sentence: int) -> float:
    """How much worth passes between a sentence and the one before it."""
    if page.kinds[sentence] < TABLE_HEADER:
        return 0
    before = page.sentence(sentence - 1)
    introduces = page.kinds[sentence - 1] <= TABLE_HEADER or before.rstrip().endswith((":", "?"))
    is_close = introduces or page.kinds[sentence] == CODE or not before.endswith("\n\n")
    return CLOSE_CARRY if is_close else LOOSE_CARRY


def body_of(page: Page) -> range:
    return range(page.start, len(page.kinds))


def section_around(page: Page, sentence: int) -> range:
    """From a heading to the next one. Empty unless all of that is on this page."""
    outline = re.sub("[0-6]", "#", page.kinds)
    start = outline.rfind("#", page.start, sentence + 1)
    stop = (outline + "#" * page.is_last).find("#", sentence + 1)
    return range(start, stop) if start >= 0 else range(0)


def size_of(page: Page, sentences: Iterable[int]) -> int:
    return sum(page.cuts[at + 1] - page.cuts[at] for at in sentences)


def in_outline(page: Page, sentence: int) -> set[int]:
    return {sentence, *(at for at in page.ancestors(sentence) if page.kinds[at] != TITLE)}


def first_sentences(page: Page, best: int, room: int) -> set[int]:
    """The most that fits of the note, the section, and the best sentence with what it stands under."""
    if len(page.span(page.start, len(page.kinds))) <= room * WHOLE_NOTE_STRETCH:
        return {best, *body_of(page)}
    sentences = in_outline(page, best)
    section = sentences.union(section_around(page, best))
    if size_of(page, section) <= room * SECTION_SHARE:
        return section
    return sentences if size_of(page, sentences) <= room else {best}


def choose_sentences(page: Page, worths: dict[int, float], room: int) -> set[int]:
    """Take the sentence that is worth most, offer its neighbours a share of that, and repeat until two do not fit."""
    chosen = first_sentences(page, best_sentence(worths), room)
    room -= size_of(page, chosen)
    offers = sorted((-worth, at) for at, worth in worths.items())  # a heap, most worth first
    seen = set()
    misses = 0
    while offers and misses < 2:
        offer, at = heappop(offers)
        if at in seen:
            continue
        seen.add(at)
        if at not in chosen and page.kinds[at] != BASE64:
            new = in_outline(page, at) - chosen
            size = size_of(page, new) + len(GAP) * (1 - len(chosen & {at - 1, at + 1}))
            if size > room:
                misses += 1
                continue
            chosen |= new
            room -= size
        for other in (at - 1, at + 1):
            if page.start <= min(at, other) and other < len(page.kinds):
                heappush(offers, (offer * carry(page, max(at, other)), other))
    return chosen


def body_around(page: Page, sentence: int, room: int) -> set[int]:
    if size_of(page, body_of(page)) > room:
        room -= 2 * len(CUT_MARK + "\n")
    begin = min(page.cuts[sentence] - room // 3, len(page.text) - room)
    start = max(page.start, min(sentence, bisect_left(page.cuts, begin)))
    return {start, *range(start, max(sentence + 1, bisect_right(page.cuts, page.cuts[start] + room) - 1))}


def text_of(page: Page, sentences: set[int]) -> str:
    """With a mark where text between them is left out."""
    sentences = {at for at in sentences if page.kinds[at] != BASE64}
    starts = sorted(at for at in sentences if at - 1 not in sentences or at == page.start)
    ends = sorted(at + 1 for at in sentences if at + 1 not in sentences or at + 1 == page.start)
    pieces = (page.span(start, end).strip("\n").rstrip() for start, end in zip(starts, ends))
    return GAP.join(filter(None, pieces))


def around(text: str, piece: str, size: int) -> str:
    """About `size` characters of a text, from a little before a piece of it."""
    start = min(caseless(text).find(piece) - size // 3, len(text) - size)
    return shortened("…" + text[clean_cut(text, max(0, start - 20), start) :] if start > 0 else text, size)


def unshown_lines(hit: Hit, wanted: list[Needles], shown: set[int]) -> int:
    page = hit.page
    matching = {at for at, held in locate(hit).items() if at >= page.start and not any(map(held.isdisjoint, wanted))}
    line_starts = {at: page.text.rfind("\n", 0, page.cuts[at]) for at in matching}
    return len(set(line_starts.values()).difference(map(line_starts.get, shown))) if wanted else 0


def extent(page: Page, best: int, shown: set[int]) -> str:
    if page.is_last and not page.number and shown.issuperset(body_of(page)):
        return "note"
    section = section_around(page, best)
    return "section" if len(section) > 1 and shown.issuperset(section) else ""


def with_cut_marks(page: Page, shown: set[int], text: str) -> str:
    if page.number or page.start not in shown:
        text = f"{CUT_MARK}\n{text}"
    return text if page.is_last and len(page.kinds) - 1 in shown else f"{text}\n{CUT_MARK}"


def result_for(note: Entry, line: int, score: float, heading: str, snippet: str) -> Result:
    facts = (note.core, note.updated[:10], note.description)
    result = Result(note.path, line, round(score, 3), *facts, heading, snippet, conflict=bool(note.conflict))
    if not note.commit:
        return result
    commit, date, subject, *_ = note.commit
    snippet = re.sub(r"\n{3,}", GAP, snippet)
    return result._replace(
        heading=heading or note.title, snippet=snippet, source=note.source, commit=commit, date=date, subject=subject
    )


def describe(query: Query, hits: list[Hit], room: int, full: bool) -> Result:
    """A note, with about `room` characters from the pages that matched, the best of which comes first."""
    hit, *others = hits
    page = hit.page
    worths = sentence_worths(query, hit)
    best = best_sentence(worths)
    share, *shares = [room] + [0] * len(others) if full else share_out(room, hits)
    shown: set[int] = set()
    if room:
        shown = body_around(page, best, room) if full else choose_sentences(page, worths, share)
    pieces = {page.number: text_of(page, shown)}
    wanted = fullest_match(query, hit)
    more_lines = unshown_lines(hit, wanted, shown)
    for other, share in zip(others, shares):
        sentences = choose_sentences(other.page, sentence_worths(query, other), share) if share else set()
        pieces[other.page.number] = text_of(other.page, sentences)
        more_lines += unshown_lines(other, wanted, sentences)
    snippet = GAP.join(filter(None, map(pieces.get, sorted(pieces))))
    whole = extent(page, best, shown)
    if full and whole != "note":
        snippet = with_cut_marks(page, shown, snippet)
    heading = heading_trail(page, max(hit.nearest, default=best))
    result = result_for(hit.note, line_of(page, best), hit.score, heading, snippet)
    return result._replace(whole="" if hit.note.commit else whole, more_lines=more_lines, cut=full and whole != "note")


def matching_lines(text: str, first_line: int, literal: str) -> Iterator[Line]:
    """Where a caseless literal starts."""
    lines = text.split("\n")
    folded = caseless(text)
    number = start = 0
    while (at := folded.find(literal, start)) >= 0:
        number += folded.count("\n", start, at)
        yield Line(first_line + number, lines[number])
        number += 1
        start = folded.find("\n", at) + 1 or len(folded)


# ==== 8. Processes and QMD ============================================================================================

# ---- Child processes ----


class Command(NamedTuple):
    argv: list[str]
    env: Env
    cwd: str


class Finished(NamedTuple):
    status: int
    output: bytes
    errors: str


def timed_out(command: Command) -> MemfsError:
    return MemfsError("timeout", f"{basename(command.argv[0])} timed out after {CHILD_SECONDS} seconds.", "Try again.")


@contextmanager
def time_limit(child: Child, command: Command) -> Iterator[None]:
    """For reading from a program as it runs."""
    from threading import Timer

    deadline = time.monotonic() + CHILD_SECONDS
    timer = Timer(CHILD_SECONDS, kill, [child])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        if time.monotonic() >= deadline:  # What was read is cut short, whatever became of it.
            raise timed_out(command)


class Children:
    """The programs running for one memory."""

    def __init__(self) -> None:
        self.running: set[Child] = set()
        self.cancelled = False

    def start(self, command: Command, errors: IO[bytes] | None = None) -> Child:
        from subprocess import PIPE, Popen

        argv, env, cwd = command
        try:
            child = Popen(
                argv, stdin=PIPE, stdout=PIPE, stderr=errors or PIPE, env=env, cwd=cwd, start_new_session=True
            )
        except OSError as error:
            name = basename(argv[0])
            raise MemfsError(f"no_{name}", f"Cannot run {name}: {error.strerror}.", f"Put {name} on PATH.") from None
        self.running.add(child)
        if self.cancelled:
            self.stop(child)
        return child

    def run(self, command: Command, stdin: bytes = b"", busy: Callable[[], bool] = bool) -> Finished:
        """Run a program to its end. Past CHILD_SECONDS it is stopped, unless `busy` says that it is getting on."""
        from subprocess import TimeoutExpired

        child = self.start(command)
        try:
            while True:
                with suppress(TimeoutExpired):
                    output, errors = child.communicate(stdin, CHILD_SECONDS)
                    return Finished(child.returncode, output, decode(errors))
                if not busy():
                    raise timed_out(command)
        finally:
            self.stop(child)

    @contextmanager
    def stream(self, command: Command) -> Iterator[Child]:
        child = self.start(command)
        try:
            with time_limit(child, command):
                yield child
        finally:
            self.stop(child)

    def stop(self, child: Child) -> None:
        kill(child)
        self.running.discard(child)
        with suppress(OSError), child:  # Leaving closes its pipes and waits for it.
            pass
        if self.cancelled:
            raise MemfsError("cancelled", "The call was cancelled.", "Try again.")

    def cancel(self) -> None:
        """Safe from any thread: whoever waits for a child sees it end."""
        self.cancelled = True
        for child in list(self.running):
            kill(child)


def changing(measure: Callable[[], object]) -> Callable[[], bool]:
    """A test of whether `measure` has moved since it was last asked."""
    last = [measure()]

    def moved() -> bool:
        last.append(measure())
        return last.pop(0) != last[0]

    return moved


def last_words(errors: str) -> str:
    """The line of a program's standard error that most likely names the cause."""
    lines = [line for line in errors.splitlines() if line.strip() and "qmd doctor" not in line]  # QMD's stock advice
    named = (line for line in lines if re.search(r"(?i)(?:error|fatal)[^:(]{0,30}:", line))
    return next(named, lines[-1] if lines else "no message").strip()[:300].rstrip(".")


# ---- QMD's model and index ----

QMD_DEFAULT_MODEL = "hf:ggml-org/embeddinggemma-300M-GGUF/embeddinggemma-300M-Q8_0.gguf"
QMD_BATCH = 1_000  # `qmd update` must leave a short call time to embed something.
QMD_MAX_ORPHANS = 30  # QMD looks at the 60 nearest vectors, live or not, for its 20 hits.
Say = Callable[[str], None]


def remembered_path_file(env: Env) -> str:
    return join(cache_home(env), "qmd-path")


def search_paths(env: Env, children: Children) -> Iterator[str]:
    """A desktop app has neither the PATH that --qmd-setup ran with, nor a login shell's."""
    yield env.get("PATH", "")
    yield read_file(remembered_path_file(env))
    for shell in filter(None, (env.get("SHELL"), "/bin/sh")):
        with suppress(MemfsError):
            login = children.run(Command([shell, "-lc", 'echo "\nPATH=$PATH"'], env, "/"))
            yield decode(login.output).rpartition("\nPATH=")[2].partition("\n")[0]


def find_qmd(env: Env, children: Children) -> tuple[str, str]:
    """The program, if there is one, and the PATH to run it with."""
    import shutil

    for path in search_paths(env, children) if HAS_QMD else ():
        if program := shutil.which("qmd", path=path):
            return abspath(program), path
    return "", ""


def chosen_model(env: Env) -> str:
    """The user's embedding model, by QMD's own order."""
    folder = env.get("QMD_CONFIG_DIR") or join(home_path(env, "XDG_CONFIG_HOME", ".config"), "qmd")
    config = read_file(folder, "index.yml").removeprefix("\ufeff")
    fields = parse_fields([line for line in config.splitlines() if line != "---"]) or {}
    configured = fields.get("models.embed", [""])[0]
    with suppress(ValueError, LookupError, TypeError):
        configured = str(json.loads(config)["models"]["embed"])
    return configured or env.get("QMD_EMBED_MODEL") or QMD_DEFAULT_MODEL


def is_remote(model: str) -> bool:
    return model.startswith(("hf:", "hf.co/", "huggingface.co/", "http:", "https:"))


def model_files(env: Env, model: str, suffix: str = "") -> list[str]:
    """Where the model is on disk. Downloads are named like hf_OWNER_FILE.gguf, or hf_OWNER_REPO.TAG.gguf."""
    from glob import escape, glob

    if not is_remote(model):
        return glob(escape(abspath(expanduser(model))) + suffix)
    *folders, name = map(escape, re.split("[?#]", model.removeprefix("hf:"))[0].split("/"))
    if not name.endswith(".gguf"):
        repository, _, tag = name.partition(":")
        name = f"{re.sub('(?i)-gguf$', '', repository)}.{tag.upper()}*gguf"
    owner = f"hf_{folders[0]}_" if model.startswith("hf:") and folders else ""
    models = join(home_path(env, "XDG_CACHE_HOME", ".cache"), "qmd", "models")
    return sorted(glob(join(escape(models), f"{owner}*{name}{suffix}")))


class QmdStore:
    """A QMD index of our own, in one folder, and the `qmd` command pointed at it."""

    def __init__(self, root: str, cache: str, env: Env, children: Children) -> None:
        self.root = root
        self.env = env
        self.children = children
        self.found = ("", "")
        self.folder = cache and join(cache, "qmd")
        self.documents = cache and join(self.folder, "passages")
        self.database = cache and join(self.folder, "index.sqlite")

    def program(self) -> str:
        if not exists(self.found[0]):
            self.found = find_qmd(self.env, self.children)
        if program := self.found[0]:
            return program
        if HAS_QMD:
            raise MemfsError("no_qmd", "QMD is not on PATH.", "Run: npm install -g @tobilu/qmd")
        raise MemfsError("no_qmd", "Semantic search does not run on Windows.", "Use other wordings in also, or WSL.")

    def command(self, *arguments: str) -> Command:
        # Its native modules need the Node that installed it, which lies beside it. Under CI it refuses vector queries.
        program = self.program()
        env = {name: value for name, value in self.env.items() if name not in ("CI", "BUN_INSTALL")}
        path = dirname(program) + os.pathsep + self.found[1]
        env.update(PATH=path, QMD_CONFIG_DIR=self.folder, INDEX_PATH=self.database, NO_COLOR="1")
        return Command([program, *arguments, "--index", "index"], env, self.folder)

    def setup_command(self) -> str:
        import shlex

        return shlex.join(["python3", abspath(__file__), "--memory-dir", self.root, "--qmd-setup"])

    def failure(self, what: str, errors: str) -> MemfsError:
        fix = self.setup_command()
        if re.search("NODE_MODULE_VERSION|ERR_DLOPEN_FAILED|bindings file", errors):
            what = "has a native module built for another Node"
            fix = "npm rebuild -g @tobilu/qmd"
        elif re.search("SQLITE_CORRUPT|SQLITE_NOTADB|malformed", errors):
            remove_folder(self.folder)
        return MemfsError("qmd_failed", f"QMD {what} ({last_words(errors)}).", f"Run: {fix}")

    def run(self, action: str, busy: Callable[[], bool] = bool) -> Finished:
        try:
            finished = self.children.run(self.command(action), busy=busy)
        except MemfsError as error:
            raise self.failure(f"did not finish `qmd {action}`", error.cause) from None
        if finished.status:
            raise self.failure(f"failed in `qmd {action}`", finished.errors)
        return finished

    def configure(self, model: str) -> None:
        """Models given as local paths are never downloaded, so the two that we do not use point at nothing."""
        make_private_dir(self.folder)
        absent = join(self.folder, "unused.gguf")
        collections = {"memory": {"path": self.documents, "pattern": "*.md"}}
        models = {"embed": model, "generate": absent, "rerank": absent}
        config = json.dumps({"collections": collections, "models": models}, ensure_ascii=False)
        if read_file(self.folder, "index.yml") not in (config, ""):
            remove_folder(self.folder)  # Another model's vectors are of no use.
        make_private_dir(self.documents)
        if not read_file(self.folder, "index.yml"):
            write_file(join(self.folder, "index.yml"), config)
        os.close(os.open(self.database, os.O_CREAT | os.O_RDWR, 0o600))  # SQLite gives its side files the same mode.

    def read(self, sql: str) -> list[Any]:
        """QMD has no quick command for this, so ask its database."""
        try:
            with closing(sqlite3.connect(f"{file_uri(self.database)}?mode=rw", uri=True)) as db:
                return db.execute(sql).fetchall()
        except sqlite3.OperationalError:  # not made yet
            return []
        except sqlite3.DatabaseError:
            for suffix in ("", "-wal", "-shm"):
                with suppress(OSError):
                    os.remove(self.database + suffix)
            return []

    def known(self) -> dict[str, bool]:
        """Each document that QMD has, and whether it has its vector."""
        return dict(self.read("SELECT path, hash IN (SELECT hash FROM content_vectors) FROM documents WHERE active"))

    def embed(self, wanted: Mapping[str, str]) -> bool:
        """Take one step toward holding just `wanted`; False when there was none to take."""
        known = self.known()
        pending = list(filterfalse(known.get, wanted))[:QMD_BATCH]
        kept = {*filter(known.get, wanted), *pending}
        if not pending and kept == set(known):
            return False
        staged = set(os.listdir(self.documents))
        for name in staged - kept:
            os.remove(join(self.documents, name))
        for name in (kept - staged).union(pending):
            write_file(join(self.documents, name), wanted[name])
        finished = self.run("update")
        orphans = self.read("SELECT 1 FROM content_vectors WHERE hash NOT IN (SELECT hash FROM documents WHERE active)")
        if len(orphans) > QMD_MAX_ORPHANS:
            self.run("cleanup")
        if pending:
            finished = self.run("embed", busy=changing(self.known))
        now = self.known()
        if not (any(map(now.get, pending)) if pending else now != known):
            raise self.failure("embedded nothing", finished.errors or decode(finished.output))
        return True

    def download(self, model: str, say: Say) -> None:
        """Have QMD embed one document with the model. `qmd pull` would drop a partial download, and fetch more."""
        from threading import Event, Thread

        def downloaded() -> int:
            with suppress(OSError):
                return sum(os.stat(file).st_blocks * 512 for file in model_files(self.env, model, ".ipull"))
            return 0

        def report() -> None:
            while not done.wait(2):
                say(f"Downloaded {downloaded() // 10**6:,} MB")

        size = "about 330 MB" if model == QMD_DEFAULT_MODEL else "size unknown; such models are 30 MB to several GB"
        say(f"Downloading QMD's embedding model {model} ({size}). Ctrl-C stops it; the same command resumes.")
        self.configure(model)
        write_file(join(self.documents, "0.md"), "memory\n")
        done = Event()
        Thread(target=report, daemon=True).start()
        try:
            self.run("update")
            finished = self.run("embed", busy=changing(downloaded))
            if not model_files(self.env, model):
                raise self.failure("did not download the model", finished.errors)
        finally:
            done.set()

    def version(self) -> str:
        """Its package says so 300 ms sooner than `qmd --version`, which only a version manager's wrapper needs."""
        with suppress(ValueError, LookupError, TypeError):
            manifest = json.loads(read_file(dirname(realpath(self.program())), "..", "package.json"))
            if manifest["name"] == "@tobilu/qmd":
                return str(manifest["version"])
        finished = self.children.run(self.command("--version")._replace(cwd=self.root))
        if finished.status:
            raise self.failure("does not start", finished.errors)
        return last_words(decode(finished.output)).removeprefix("qmd ")


# ---- Vector search ----

QMD_MAX_HITS = 20
QMD_FEW_PENDING = 64  # A call waits for so many passages, but not for a backlog that an earlier one began.
EMBED_WAIT_SECONDS = 7


class Passage(NamedTuple):
    page: int  # its number within the note
    sentences: range
    document: str


def cut_passages(page: Page) -> Iterator[range]:
    """Runs of sentences that fit a snippet. They end with a section or paragraph, so an edit changes few of them."""
    start = page.start
    has_text = False
    for stop in range(start + 1, len(page.kinds)):
        last = page.sentence(stop - 1)
        has_text |= page.kinds[stop - 1] >= TABLE_HEADER and not last.isspace()
        ends_section = page.kinds[stop] < TABLE_HEADER and has_text
        ends_paragraph = last.endswith("\n\n") and len(page.span(start, stop)) > SNIPPET_CHARS * 2 // 3
        if ends_section or ends_paragraph or len(page.span(start, stop + 1)) > SNIPPET_CHARS:
            yield range(start, stop)
            start = stop
            has_text = False
    yield range(start, len(page.kinds))


def passages_of(tables: Tables, note_id: int) -> Iterator[tuple[str, Passage]]:
    """Named by their content: an unchanged passage keeps its vector, and no QMD version rewrites such a name."""
    import hashlib

    for note, page in map(tables.load, tables.pages_of(note_id)):
        about = note.description[:SENTENCE_CHARS] or re.sub("[-_]", " ", decode(link_name(note.path)))
        for sentences in cut_passages(page):
            text = text_of(page, set(sentences))
            if text or sentences == body_of(page):
                document = f"# {one_line(about + ' ' + heading_trail(page, sentences[-1]))}\n{text}\n"
                name = hashlib.sha256(encode(document)).hexdigest()[:24] + ".md"
                yield name, Passage(page.number, sentences, document)


def vector_hit(query: Query, tables: Tables, note_id: int, passage: Passage) -> Hit:
    hit = score_page(query, *tables.load(tables.pages_of(note_id)[passage.page]))
    return with_passage(query, hit)._replace(nearest=passage.sentences)


class QmdServer:
    """A `qmd mcp` child. It keeps the model loaded, which makes each query after the first quick."""

    def __init__(self, store: QmdStore) -> None:
        self.store = store
        self.database = os.stat(store.database)
        self.command = store.command("mcp")
        self.last_id = 0
        self.log = join(store.folder, "errors.log")
        write_file(self.log, "")
        with open(self.log, "ab") as log:
            self.child = store.children.start(self.command, log)

    def is_current(self) -> bool:
        return self.child.poll() is None and os.path.samestat(self.database, os.stat(self.store.database))

    def failure(self, what: str, errors: str = "") -> MemfsError:
        return self.store.failure(what, errors + "\n" + read_file(self.log)[-20_000:])

    def send(self, **message: object) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):  # The reader reports that, with the cause.
            os.write(self.child.stdin.fileno(), json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def ask(self, method: str, **params: object) -> Any:
        self.last_id += 1
        self.send(id=self.last_id, method=method, params=params)
        with time_limit(self.child, self.command):
            for reply in map(json.loads, self.child.stdout or ()):
                if reply.get("id") == self.last_id:
                    return reply["result"]
        raise self.failure("stopped")

    def nearest(self, texts: list[str]) -> list[str]:
        """Names of the documents nearest to the texts, in one ranking."""
        try:
            if not self.last_id:
                self.ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=IDENTITY)
                self.send(method="notifications/initialized")
            # Given a collection, even by default, QMD fetches its vectors one by one, which is many times slower.
            searches = [{"type": "vec", "query": text} for text in texts]
            arguments = {"searches": searches, "collections": [], "limit": QMD_MAX_HITS, "rerank": False}
            result = self.ask("tools/call", name="query", arguments=arguments)
            if result.get("isError"):
                raise self.failure("refused the query", result["content"][0]["text"])
            names = [basename(hit["file"]) for hit in result["structuredContent"]["results"]]
        except (ValueError, LookupError, TypeError, AttributeError):
            raise self.failure("gave unreadable output") from None
        if not names:  # Some vector is always nearest, so this is how QMD fails when its model does not load.
            raise self.failure("returned nothing")
        return names


class Qmd:
    """Vector search over one memory's passages. Embedding runs on a thread, so that a call need not wait it out."""

    def __init__(self, store: QmdStore) -> None:
        self.store = store
        self.server: QmdServer | None = None
        self.worker: Thread | None = None
        self.worker_error: Exception | None = None
        self.passages: dict[tuple[bytes, str], dict[str, Passage]] = {}  # by a note's path and digest, then by name
        self.wanted: dict[str, str] = {}

    def survey(self, mirror: Mirror) -> dict[int, dict[str, Passage]]:
        """The passages of every note as it is now, by note id."""
        notes = mirror.tables.versions()
        if notes.keys() != self.passages.keys():
            self.passages = {
                key: self.passages.get(key) or dict(passages_of(mirror.tables, notes[key])) for key in notes
            }
            self.wanted = {name: passage.document for cut in self.passages.values() for name, passage in cut.items()}
        return {notes[key]: cut for key, cut in self.passages.items()}

    def pending(self) -> int:
        return len(list(filterfalse(self.store.known().get, self.wanted)))

    def model(self) -> str:
        model = chosen_model(self.store.env)
        if files := model_files(self.store.env, model):
            return files[0]
        fix = "Run: " if is_remote(model) else "Correct QMD_EMBED_MODEL or QMD's index.yml, then run: "
        cause = f"QMD's embedding model {model} is not on this machine."
        raise MemfsError("no_model", cause, fix + self.store.setup_command())

    def embed_all(self) -> None:
        try:
            with locked(join(self.store.folder, "lock"), math.inf):
                while self.store.embed(self.wanted):
                    pass
        except (MemfsError, OSError) as error:
            self.worker_error = error

    def catch_up(self, seconds: float) -> int:
        """Start embedding what changed, wait a while, and return how many passages are left."""
        from threading import Thread

        self.store.configure(self.model())
        known = self.store.known()
        if known == dict.fromkeys(self.wanted, True):
            return 0
        if not (self.worker and self.worker.is_alive()):
            self.worker_error = None
            self.worker = Thread(target=self.embed_all, daemon=True)
            self.worker.start()
        elif any(known.values()) and self.pending() > QMD_FEW_PENDING:
            seconds = min(seconds, 0.5)  # Waiting would not see the end of it.
        self.worker.join(seconds)
        if self.worker_error:
            raise self.worker_error
        return self.pending()

    def nearest(self, *wordings: str) -> tuple[list[str], Notices]:
        """Names of the passages nearest to the query. Call `survey` first."""
        try:
            pending = self.catch_up(EMBED_WAIT_SECONDS)
            progress = f"{len(self.wanted) - pending:,} of {counted(len(self.wanted), 'passage')} are embedded."
            resume = f"Later calls go on; to finish now, run: {self.store.setup_command()}"
            if not self.wanted:
                return [], ()
            if pending == len(self.wanted):
                raise MemfsError("not_embedded", progress, resume)
            if not (self.server and self.server.is_current()):
                self.close()
                self.server = QmdServer(self.store)
            # QMD reads a leading hyphen as negation and refuses it.
            texts = [one_line(re.sub(r'[\x00-\x1f"\ud800-\udfff-]', " ", text))[:1000] or "." for text in wordings]
            backlog = Notice("backlog", f"{progress} Keyword results cover the rest. {resume}")
            return self.server.nearest(texts), (backlog,) if pending else ()
        except OSError as error:
            raise self.store.failure("cannot write its index", str(error)) from None
        except MemfsError:
            self.close()
            raise

    def places(self, names: list[str], mirror: Mirror) -> Iterable[tuple[int, Passage]]:
        """Each note's id and best passage. A passage that is no longer in any note maps to nothing."""
        best: dict[int, Passage] = {}
        notes = {note_id: cut for note_id, cut in self.survey(mirror).items() if not cut.keys().isdisjoint(names)}
        for name in names:
            for note_id, cut in notes.items():
                if name in cut:
                    best.setdefault(note_id, cut[name])
        return best.items()

    def close(self) -> None:
        if self.server:
            with suppress(MemfsError):
                self.store.children.stop(self.server.child)
        self.server = None


# ==== 9. Git ==========================================================================================================

# ---- Running git ----

GIT = """git -c core.fsmonitor=false -c core.quotePath=false -c core.splitIndex=false -c core.hooksPath=/dev/null
    -c core.attributesFile=/dev/null -c color.ui=false -c log.showSignature=false -c log.diffMerges=separate
    -c log.showRoot=false -c log.follow=false -c diff.orderFile=/dev/null -c diff.renameLimit=1000
    -c diff.algorithm=histogram -c merge.renames=true -c merge.renameLimit=7000 -c merge.directoryRenames=false
    -c merge.renormalize=false -c merge.default=text -c i18n.logOutputEncoding=UTF-8 -c gc.auto=0
    -c maintenance.auto=false -c core.safecrlf=false""".split()
DROPPED_GIT_VARIABLE = "GIT_(?!AUTHOR_|COMMITTER_|EXEC_PATH|CONFIG_)"  # Containers give safe.directory by the last.


def git_failure(command: str, finished: Finished) -> MemfsError:
    fix = "Run `git status` in the memory folder."
    if finished.status == 129:
        fix = "It needs git 2.38 or newer."
    elif "promisor" in finished.errors:
        fix = "This partial clone lacks the old files. To get them, run: git fetch --refetch --no-filter"
    return MemfsError("git_failed", f"git {command} failed: {last_words(finished.errors)}.", fix)


class Git(NamedTuple):
    root: str
    env: dict[str, str]
    children: Children

    def command(self, *arguments: str) -> Command:
        return Command([*GIT, *arguments], self.env, self.root)

    def attempt(self, *arguments: str, stdin: str = "", answers: Collection[int] = (0, 1)) -> bytes:
        """Exit status 1 is an answer: no such ref, or conflicts."""
        finished = self.children.run(self.command(*arguments), encode(stdin))
        if finished.status not in answers:
            raise git_failure(arguments[0], finished)
        return finished.output

    def run(self, *arguments: str, stdin: str = "") -> str:
        return decode(self.attempt(*arguments, stdin=stdin, answers=[0])).rstrip("\n")

    def fields(self, *arguments: str) -> list[str]:
        return self.run(*arguments).split("\0")[:-1]

    def commit_of(self, name: str) -> str:
        """Empty if there is none."""
        return decode(self.attempt("rev-parse", "--quiet", "--verify", name)).strip()

    def uncommitted(self) -> list[str]:
        entries = self.fields("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        return [entry[len("XY ") :] for entry in entries]

    def tree(self, name: str) -> dict[str, str]:
        """Each file's "mode blob", by path."""
        listing = self.run("ls-tree", "-r", "-z", name) if name else ""
        return {path: f"{mode} {blob}" for mode, blob, path in re.findall(r"(\d+) \w+ (\w+)\t([^\0]+)", listing)}


def open_git(root: str, env: Env, children: Children) -> Git:
    """Git on the memory's own repository, out of reach of the network, the user's settings and inherited variables."""
    if not is_repository(root):
        raise MemfsError("no_repository", f"{root} is not a git repository.", "Use a plain search instead.")
    root = realpath(root)
    kept = {name: value for name, value in env.items() if not re.match(DROPPED_GIT_VARIABLE, name)}
    kept.update(GIT_CEILING_DIRECTORIES=dirname(root), GIT_OPTIONAL_LOCKS="0", GIT_ALLOW_PROTOCOL="none", LC_ALL="C")
    return Git(root, kept, children)


# ---- Commits ----

COMMIT_LOG = """log -z --raw -c --root --no-abbrev --no-renames --no-notes --ignore-missing
    --format=%H%x00%aI%x00%s%x00%b HEAD --""".split()


def read_commits(git: Git) -> list[Commit]:
    """Newest first. A merge changed only the files that differ from all its parents."""
    commits: list[Commit] = []
    fields = iter(git.fields(*COMMIT_LOG))
    for field in filter(None, map(str.strip, fields)):
        if field.startswith(":"):  # modes, then blobs from old to new, then a letter
            commits[-1].blobs[next(fields)] = [blob for blob in field.split() if blob.strip("0")][-2]
        else:
            commits.append(Commit(field, next(fields), next(fields), next(fields), {}))
    return commits


def last_commits(git: Git) -> Commits:
    """For each file, the newest commit that made it as it is."""
    commits = read_commits(git)
    dates = {change: commit.date for commit in reversed(commits) for change in commit.blobs.items()}
    files = [(path, entry.split()[1]) for path, entry in git.tree(commits[0].commit if commits else "").items()]
    return {(encode(path), blob, dates.get((path, blob), "")) for path, blob in files}


def shallow_notices(root: str) -> Notices:
    text = "This is a shallow clone: older commits, and their dates, are unknown. To get them: git fetch --unshallow"
    return (Notice("shallow", text),) if exists(join(git_folders(root)[1], "shallow")) else ()


# ---- Text that commits removed ----

# Without --root: the first commit removed nothing, and may be most of the memory.
PATCH_LOG = """log --patch --text --unified=0 --inter-hunk-context=0 -m --full-history --find-renames --full-index
    --no-ext-diff --no-textconv --no-notes --no-color --src-prefix=a/ --dst-prefix=b/ --ignore-missing
    --format=%x01%H%x20%P HEAD --""".split()
PATCH_HEADER = rb"\nindex (\w+)\.\.\w+.*\n--- (.*)\n\+\+\+ (.*)"
LINK_OR_SUBMODULE = rb"(?m)^(?:index|\w+ file mode) .*1[26]0000$"
LINE_MARKS = r"\A(?:\s|[-*+>#]+\s|\d+[.)]\s)+"


class Hunk(NamedTuple):
    path: str
    blob: str  # the file before
    line: int
    removed: str
    lost: set[str]  # statements
    gained: set[str]


class Patch(NamedTuple):
    commit: str
    is_merge: bool
    hunks: list[Hunk]


class Removal(NamedTuple):
    """What one commit took out of one file, with blank lines in place of the rest."""

    commit: str
    path: str
    blob: str
    line: int
    text: str


def statement(text: str) -> str:
    """A line or sentence, however it is wrapped, indented or bulleted."""
    return one_line(regex(LINE_MARKS).sub("", text, 1))


def statements(text: str) -> set[str]:
    return set(map(statement, {*cut_sentences(text), *text.split("\n")})) - {"", "---"}


def parse_hunks(patch: bytes) -> Iterator[Hunk]:
    """Every line of content starts with + or -, so no note's text can pass for a header."""
    import codecs

    header, *hunks = patch.split(b"\n@@ -")
    named = re.search(PATCH_HEADER, header)
    if not named or re.search(LINK_OR_SUBMODULE, header):
        return
    name = (named[3] if named[2] == b"/dev/null" else named[2]).removesuffix(b"\t")
    if name.startswith(b'"'):
        name = codecs.decode(name[1:-1], "unicode_escape").encode("latin-1")
    path = decode(name[len("a/") :])
    for hunk in () if is_hidden(path) else hunks:
        removed, added = (
            note_text(path, b"".join(re.findall(sign, hunk)))[0] or ""
            for sign in (rb"(?m)^-(.*\n?)", rb"(?m)^\+(.*\n?)")
        )
        before = statements(removed)
        after = statements(added)
        yield Hunk(path, decode(named[1]), int(re.findall(rb"^\d+", hunk)[0]), removed, before - after, after - before)


def log_records(log: IO[bytes]) -> Iterator[bytes]:
    """Each commit's heading, and each file's patch. One that is binary or too large for a note is left out."""
    record = bytearray()
    for line in chain(iter(partial(log.readline, MAX_FILE_BYTES), b""), [b"\1"]):
        if line.startswith((b"\1", b"diff --git ")):
            if len(record) <= MAX_FILE_BYTES and 0 not in record:
                yield bytes(record)
            record.clear()
        if len(record) <= MAX_FILE_BYTES:
            record += line


def read_patches(git: Git, assets: bool) -> tuple[list[Patch], Notices]:
    """Newest first, and a warning if there is more that was not read."""
    patches: list[Patch] = []
    size = 0
    commits: set[str] = set()
    paths = [] if assets else [":(icase)*.md", ":(icase)*.markdown"]
    with git.children.stream(git.command(*PATCH_LOG, *paths)) as child:
        assert child.stdout and child.stderr
        for record in log_records(child.stdout):
            size += len(record)
            if not record.startswith(b"\1"):
                for patch in patches[-1:]:
                    patch.hunks.extend(parse_hunks(record))
            elif len(commits) < MAX_HISTORY_COMMITS and size < MAX_HISTORY_BYTES:
                commit, *parents = decode(record[1:]).split()
                patches.append(Patch(commit, len(parents) > 1, []))
                commits.add(commit)
            else:
                text = f"Only the newest {counted(len(commits), 'commit')} were searched."
                return patches, (Notice("history", text),)
        if child.wait():
            failure = git_failure("log", Finished(child.returncode, b"", decode(child.stderr.read())))
            return patches, (Notice("history", f"Not all removed text was searched: {failure}"),)
    return patches, ()


def removed_lines(hunk: Hunk, gone: set[str]) -> Iterator[tuple[int, str]]:
    """By line number, without the statements that were kept."""
    kept = statements(hunk.removed) - gone
    text = "".join("\n" * part.count("\n") if statement(part) in kept else part for part in cut_sentences(hunk.removed))
    return ((at, line) for at, line in enumerate(text.split("\n"), hunk.line) if line and statement(line) not in kept)


class Hindsight:
    """What later commits did, learnt by reading them newest first."""

    def __init__(self) -> None:
        self.holds: dict[tuple[str, str], bool] = {}  # whether a file holds a statement today
        self.written_since: set[str] = set()

    def forgotten(self, hunks: list[Hunk]) -> Iterator[tuple[Hunk, set[str]]]:
        """The statements that each of a commit's hunks lost, and that neither came back nor merely moved.

        An overwritten fact stays a result even if another note says the same, unless this commit inserted it there.
        """
        written: set[str] = set()
        inserted: set[str] = set()
        for hunk in hunks:
            (written if hunk.lost else inserted).update(hunk.gained)
            self.written_since |= {text for text in hunk.gained if self.holds.setdefault((hunk.path, text), True)}
        for hunk in hunks:
            gone = {text for text in hunk.lost if not self.holds.setdefault((hunk.path, text), False)} - inserted
            yield hunk, gone if hunk.gained else gone - written - self.written_since


def forgotten(patches: list[Patch]) -> Iterator[tuple[str, Hunk, set[str]]]:
    """A merge repeats what its branches removed, so it is credited only with the side of a conflict that lost."""
    lost_on_branches = {text for patch in patches if not patch.is_merge for hunk in patch.hunks for text in hunk.lost}
    hindsight = Hindsight()
    for commit, is_merge, hunks in patches:
        for hunk, gone in hindsight.forgotten(hunks):
            yield commit, hunk, gone - lost_on_branches if is_merge else gone


def find_removals(patches: list[Patch]) -> Iterator[Removal]:
    files: dict[tuple[str, str, str], dict[int, str]] = defaultdict(dict)
    for commit, hunk, gone in forgotten(patches):
        if gone:
            files[commit, hunk.path, hunk.blob].update(removed_lines(hunk, gone))
    for file, lines in files.items():
        if lines:
            yield Removal(*file, min(lines), "\n".join(lines.get(at, "") for at in range(min(lines), max(lines) + 1)))


def read_blob(reader: Child, blob: str) -> bytes | None:
    """From a running `git cat-file --batch-command`. None if it is missing or too large."""
    assert reader.stdin and reader.stdout
    for command in ("info", "contents"):
        os.write(reader.stdin.fileno(), f"{command} {blob}\n".encode())
        size = reader.stdout.readline().rpartition(b" ")[2].strip()
        if not size.isdigit() or int(size) > MAX_FILE_BYTES:
            return None
    return reader.stdout.read(int(size) + 1)[:-1]


# ---- Comparing with the remote ----

Tree = dict[str, str]  # as `Git.tree` gives it


class Heads(NamedTuple):
    """Commit ids; "" where there is none."""

    local: str
    remote: str
    base: str

    def have_diverged(self) -> bool:
        return bool(self.local and self.remote) and self.base not in (self.local, self.remote)


class Conflict(NamedTuple):
    paths: set[str]  # several when it involves a rename
    file: Tree
    block: Tree


def label_of(path: str) -> str:
    return path.removesuffix(".md")


def labels(paths: Iterable[str]) -> list[str]:
    return sorted(set(map(label_of, paths)))


def find_heads(git: Git) -> Heads:
    """The remote is the upstream branch, or else the one of the same name on origin, which is what Letta pulls."""
    local = git.commit_of("HEAD")
    branch = git.run("branch", "--show-current")
    upstream = branch and git.run("for-each-ref", "--format=%(upstream)", f"refs/heads/{branch}")
    remote = branch and git.commit_of(upstream or f"refs/remotes/origin/{branch}")
    if local and remote:
        return Heads(local, remote, decode(git.attempt("merge-base", local, remote)).strip())
    return Heads(local, remote, local)


@contextmanager
def scratch_git(git: Git, keep_objects: bool = False, parent: str | None = None) -> Iterator[Git]:
    """The same repository with a copy of its index and, unless asked to keep them, another place for new objects."""
    import shutil
    import tempfile

    own, shared = git_folders(git.root)
    with tempfile.TemporaryDirectory(prefix="memfs-search-", dir=parent) as folder:
        env = git.env | {"GIT_INDEX_FILE": join(folder, "index")}
        with suppress(FileNotFoundError):
            shutil.copy2(join(own, "index"), folder)
        if not keep_objects:
            os.mkdir(join(folder, "info"))
            write_file(join(folder, "info", "alternates"), slashed(join(shared, "objects")))
            env["GIT_OBJECT_DIRECTORY"] = folder
        yield git._replace(env=env)


def differing(old: Tree, new: Tree) -> set[str]:
    return {path for path, _ in old.items() ^ new.items()}


def join_overlapping(groups: Iterable[set[str]]) -> Iterable[set[str]]:
    """Conflicts that share a label are settled together."""
    joined: dict[str, set[str]] = {}
    for group in groups:
        paths = group.union(*(joined.get(label, ()) for label in labels(group)))
        joined |= dict.fromkeys(labels(paths), paths)
    return {min(paths): paths for paths in joined.values()}.values()


def side_of(paths: set[str], tree: Tree, staged: Tree) -> Tree:
    """What one side has at these paths. If the other side renamed the file, only the merge knows where it went."""
    folders = tuple(path + "/" for path in paths)
    own = {path: entry for path, entry in tree.items() if f"{path}/".startswith(folders)}
    return own or {path: staged[path] for path in paths if path in staged}


def try_merge(git: Git, heads: Heads) -> tuple[str, dict[str, Conflict]]:
    """The merged tree and its conflicts by label, touching neither the index nor the work tree."""
    if not heads.have_diverged():
        return "", {}
    merge = git.attempt("merge-tree", "--write-tree", "-z", "--allow-unrelated-histories", heads.local, heads.remote)
    if not merge:
        raise git_failure("merge-tree", Finished(1, merge, ""))
    fields = iter(decode(merge).split("\0"))
    tree = next(fields)
    stages: dict[str, Tree] = defaultdict(dict)
    groups = []
    for row in takewhile(bool, fields):
        entry, path = row.split("\t", 1)
        stages[entry[-1]][path] = entry[:-2]
        groups.append({path})
    for count in takewhile(bool, fields):
        *named, kind, _ = islice(fields, int(count) + 2)
        if kind.startswith("CONFLICT"):
            groups.append(set(named))
    local = git.tree(heads.local)
    remote = git.tree(heads.remote)
    conflicts = {}
    for paths in join_overlapping(groups):
        file = side_of(paths, local, stages["2"])
        block = side_of(paths, remote, stages["3"])
        conflicts[label_of(min(paths & set(file) or paths & set(block) or paths))] = Conflict(paths, file, block)
    return tree, conflicts


def moves_across_core(git: Git, base: str, tree: str, layout: str) -> list[tuple[str, str]]:
    """The old and new path of each note that moved into or out of core memory."""
    if not base:
        return []
    fields = git.fields("diff-tree", "-r", "-z", "--find-renames", "--diff-filter=R", "--name-status", base, tree)
    moves = zip(fields[1::3], fields[2::3])
    return [(old, new) for old, new in moves if (core_layout(old) == layout) != (core_layout(new) == layout)]


def sync_status(git: Git) -> SyncStatus:
    heads = find_heads(git)
    with scratch_git(git) as scratch:
        conflicts = try_merge(scratch, heads)[1]
        scratch.run("add", "--all")
        sides = (scratch.run("write-tree"), heads.remote or heads.base)
        base, file, block = map(scratch.tree, (heads.base, *sides))
        layout = "root" if "MEMORY.md" in file else "system"
        moves = [move for side in sides for move in moves_across_core(scratch, heads.base, side, layout)]
    open_paths = differing(file, block).difference(*(conflict.paths for conflict in conflicts.values()))
    arrived = open_paths.intersection(new for _, new in moves)

    def pending_and_new(side: Tree, other: Tree) -> tuple[list[str], list[str]]:
        left = {old for old, new in moves if new in arrived and new in side}
        changed = (differing(base, side) & open_paths) - arrived - left
        new = changed.difference(base, other)
        return labels(changed - new), labels(new)

    lists = (sorted(conflicts), labels(arrived), *pending_and_new(file, block), *pending_and_new(block, file))
    last_sync = git.run("log", "-1", "--format=%cI", heads.base, "--") if heads.base and heads.remote else None
    return SyncStatus(*lists, not any(lists), last_sync)


def sync_summary(git: Git) -> str:
    """One line for status."""
    heads = find_heads(git)
    states = []
    if heads.have_diverged():
        with scratch_git(git) as scratch:
            if conflicts := try_merge(scratch, heads)[1]:
                states.append(f"in conflict ({counted(len(conflicts), 'file')}; see --sync diff)")
    if git.uncommitted():
        states.append("uncommitted")
    for state, head in (("ahead", heads.local), ("behind", heads.remote)):
        if heads.remote and head != heads.base:
            commits = f"{heads.base}..{head}" if heads.base else head
            states.append(f"{state} {git.run('rev-list', '--count', commits, '--')}")
    return (", ".join(states) or "clean") + ("" if heads.remote else " (no remote)")


def sync_diff(git: Git, cache: str) -> SyncDiff:
    sections = ["# Memory conflicts"]
    metadata_only = []
    with scratch_git(git) as scratch:
        conflicts = try_merge(scratch, find_heads(git))[1]
        for label, (_, file, block) in sorted(conflicts.items()):
            sections.append(f"## {printable(label)}")
            bodies = []
            for title, tree in (("file (local)", file), ("block (remote)", block)):
                sections.append(f"### {title}" if tree else f"### {title}\n\nDeleted on this side.")
                for path, entry in tree.items():
                    data = scratch.attempt("cat-file", "-p", entry.split()[1])
                    text = note_text("side.md", data)[0]
                    sections += [printable(path), f"Binary, {len(data):,} bytes." if text is None else fenced(text)]
                    bodies.append(data if text is None else text[split_frontmatter(text)[1] :].strip())
            if file.keys() == block.keys() and bodies[: len(file)] == bodies[len(file) :]:
                metadata_only.append(label)
    make_private_dir(cache)
    path = join(cache, "conflicts.md")
    write_file(path, "\n\n".join([*sections, "" if conflicts else "None.\n"]))
    return SyncDiff(path, sorted(conflicts), metadata_only)


# ---- Resolving conflicts: the only code that changes memory ----

UNFINISHED = ("MERGE_HEAD", "rebase-merge", "rebase-apply", "CHERRY_PICK_HEAD", "REVERT_HEAD")
PENDING_MERGE = "memfs-search-merge"  # in the git folder while the work tree moves: the old commit and the new
FAST_FORWARD = "merge --ff-only --quiet --no-squash --no-autostash --no-overwrite-ignore --no-verify-signatures".split()
Choices = dict[str, str]  # "file" or "block", by label


def refusal(code: str, cause: str, fix: str) -> MemfsError:
    return MemfsError(code, cause, f"Nothing was changed. {fix}")


def half_merged(commit: str, cause: str) -> MemfsError:
    return MemfsError(
        "merge_unfinished",
        f"The merge stopped half way ({cause}). Some of its files may be written, but the branch has not moved, and no "
        "edit was overwritten.",
        "If a killed git left .git/index.lock, delete it. To finish, run: "
        f'git add --all && git commit --allow-empty -m "Save work" && git merge --no-edit {commit}',
    )


def has_dead_owner(lock: str) -> bool:
    with suppress(ValueError, LookupError, TypeError, OverflowError):
        owner = json.loads(read_file(lock))
        return is_dead(owner["pid"], owner.get("pidNamespace", HOST_NAMESPACE))
    return False


@contextmanager
def letta_lock(lock: str) -> Iterator[None]:
    """A lock file as Letta takes one: by a hard link, so that nobody sees it half written."""
    import uuid

    if has_dead_owner(lock):
        with letta_lock(lock + ".reap"):  # so that two processes cannot both clear it
            if has_dead_owner(lock):
                os.remove(lock)
    token = str(uuid.uuid4())
    draft = f"{lock}.{token}.tmp"
    owner = {"pid": os.getpid(), "pidNamespace": pid_namespace(), "acquiredAt": int(time.time() * 1000), "token": token}
    write_file(draft, json.dumps(owner))
    try:
        os.link(draft, lock)
    except FileExistsError:
        fix = "Try again when it has finished. If it has died, delete that file."
        raise refusal("memory_locked", f"Another process holds {lock}.", fix) from None
    finally:
        os.remove(draft)
    try:
        yield
    finally:
        os.remove(lock)


def check_ready_to_merge(git: Git, git_dir: str, heads: Heads) -> None:
    if any(exists(join(git_dir, name)) for name in UNFINISHED):
        raise refusal("merge_in_progress", "A merge or rebase is under way.", "Finish or abort it first.")
    if uncommitted := git.uncommitted():
        start, _, commit = read_file(git_dir, PENDING_MERGE).partition(" ")
        if commit and start == heads.local:
            raise half_merged(commit, "an earlier run did not finish")
        raise refusal("dirty_tree", f"There are uncommitted changes ({uncommitted[0]}).", "Commit them first.")
    if not heads.local:
        raise refusal("no_commits", "This memory has no commits.", "Commit or pull first.")
    if not heads.remote:
        raise refusal("no_remote", "This branch has no remote copy.", "Check out main, and fetch it.")
    if not heads.base:
        raise refusal("unrelated_histories", "The local and remote histories are unrelated.", "Merge them by hand.")


def check_choices(choices: Choices, conflicts: Collection[str]) -> None:
    fix = f"Name each conflict once: {json.dumps(sorted(conflicts))}."
    if unknown := sorted(choices.keys() - conflicts):
        raise refusal("bad_arguments", f"Not in conflict: {', '.join(unknown)}.", fix)
    if missing := sorted(conflicts - choices.keys()):
        raise refusal("bad_arguments", f"No resolution for: {', '.join(missing)}.", fix)


def settle(scratch: Git, merged: str, conflicts: dict[str, Conflict], choices: Choices) -> str:
    """The merged tree with each conflict replaced by its chosen side."""
    tree = scratch.tree(merged)
    for label, conflict in conflicts.items():
        for path in side_of(conflict.paths, tree, {}):
            del tree[path]
        tree |= conflict.file if choices[label] == "file" else conflict.block
    scratch.run("read-tree", "--empty")
    scratch.run("update-index", "-z", "--index-info", stdin="".join(f"{tree[path]}\t{path}\0" for path in tree))
    return scratch.run("write-tree")


def run_pre_commit(scratch: Git) -> None:
    """The hook sees the merge staged and checked out, as in any commit, but in a folder of its own."""
    asked = Command(["git", "rev-parse", "--git-path", "hooks"], scratch.env, scratch.root)
    hooks = join(scratch.root, decode(scratch.children.run(asked).output).rstrip("\n"))
    if os.access(join(hooks, "pre-commit"), os.X_OK):
        work_tree = join(dirname(scratch.env["GIT_INDEX_FILE"]), "tree")
        os.mkdir(work_tree)
        scratch.run(f"--work-tree={work_tree}", "checkout-index", "--all", "--index")
        env = scratch.env | {"GIT_DIR": git_folders(scratch.root)[0], "GIT_WORK_TREE": work_tree}
        argv = ["git", "-c", f"core.hooksPath={hooks}", "hook", "run", "pre-commit"]
        finished = scratch.children.run(Command(argv, env, work_tree))
        if finished.status:
            cause = f"The pre-commit hook rejected the merge: {one_line(finished.errors)[:2000]}."
            raise refusal("hook_rejected", cause, "Mend that, or pick the other side.")


def commit_merge(git: Git, heads: Heads, choices: Choices, folder: str | None) -> str:
    """A commit that holds both heads, made with plumbing so that the post-commit hook, which pushes, never runs."""
    with scratch_git(git, keep_objects=True, parent=folder) as scratch:
        tree, conflicts = try_merge(scratch, heads)
        check_choices(choices, conflicts)
        if not tree:
            return heads.remote if heads.base == heads.local else heads.local
        tree = settle(scratch, tree, conflicts, choices)
        run_pre_commit(scratch)
    has_identity = git.attempt("config", "user.name") and git.attempt("config", "user.email")
    identity = () if has_identity else ("-c", "user.name=memfs_search", "-c", "user.email=memfs_search@localhost")
    message = "Merge remote memory\n\n" + "".join(f"{label}: kept {choices[label]}\n" for label in sorted(choices))
    parents = ("-p", heads.local, "-p", heads.remote)
    return git.run(*identity, "commit-tree", "--no-gpg-sign", *parents, tree, stdin=message)


def check_writable(git: Git, paths: set[str]) -> None:
    """Git would only meet these obstacles after it had changed some files."""
    for folder, ref in zip(git_folders(git.root), ("HEAD", git.run("symbolic-ref", "HEAD"))):
        if exists(lock := join(folder, ref + ".lock")):
            raise refusal("git_failed", f"{lock} exists.", "Wait for the git that made it, or delete it.")
    for path in paths:
        if not os.access(folder := nearest_folder(join(git.root, path)), os.W_OK):
            raise refusal("io_error", f"{folder} cannot be written.", "Check its permissions.")


def fast_forward(git: Git, pending: str, commit: str, paths: set[str]) -> None:
    """Git itself moves the tree, and refuses to overwrite anyone's edit. Nothing is ever rolled back."""
    for ending in ENDINGS:
        signal.signal(ending, signal.SIG_IGN)  # This is the last step, and stopping git in it would do harm.
    try:
        git.run(*FAST_FORWARD, commit)
    except MemfsError as error:
        was_refused = "would be overwritten" in error.cause
        if not was_refused and paths.intersection(git.uncommitted()):
            raise half_merged(commit, error.cause) from None
        os.remove(pending)
        fix = "Commit or move what `git status --ignored` lists, and try again."
        raise refusal("dirty_tree" if was_refused else error.code, error.cause, fix) from None
    os.remove(pending)


def empty_merge_folder(git: Git, cache: str) -> str | None:
    """For the hook's copy of the notes, which a killed run leaves behind. None if the cache cannot be written."""
    with suppress(OSError):
        make_private_dir(cache)
        folder = join(cache, "merge-" + digest_of(encode(git.root)))
        remove_folder(folder)
        make_private_dir(folder)
        return folder
    return None


def sync_resolve(git: Git, choices: Choices, cache: str) -> SyncResolved:
    git_dir = git_folders(git.root)[0]
    with letta_lock(join(git_dir, "letta-memory-operation.lock")):
        folder = empty_merge_folder(git, cache)
        heads = find_heads(git)
        check_ready_to_merge(git, git_dir, heads)
        commit = commit_merge(git, heads, choices, folder)
        before = git.tree(heads.local)
        after = git.tree(commit)
        changed = differing(before, after)
        check_writable(git, changed)
        pending = join(git_dir, PENDING_MERGE)
        write_file(pending, f"{heads.local} {commit}")
        fast_forward(git, pending, commit, changed)
    updated = changed.intersection(before, after)
    return SyncResolved(labels(changed.difference(before)), labels(updated), labels(changed.difference(after)), commit)


# ==== 10. Commands ====================================================================================================

# ---- Filters ----

Test = Callable[[Entry], object]


def path_test(patterns: Sequence[str], root: str) -> Test:
    """Whether a path is, or is inside, one of the patterns. As in git, * crosses folders."""
    import fnmatch

    globs = []
    for given in map(slashed, patterns):
        pattern = caseless(posixpath.normpath((given + "/").removeprefix(slashed(root) + "/")).strip("/"))
        if pattern == ".":
            return bool
        literal = re.sub(r"([*?\[])", r"[\1]", pattern)  # A name may hold glob characters.
        forms = {literal, pattern, pattern.replace("**/", "")}
        if "/" not in pattern and literal != pattern:  # A bare glob matches at any depth.
            forms.add(f"*/{pattern}")
        endings = ["/*"] if given.endswith("/") else ["/*", "", ".md"]
        globs += [form + ending for form in forms for ending in endings]
    matches = re.compile("|".join(map(fnmatch.translate, globs))).match
    return lambda note: matches(caseless(note.path))


def exclude_test(patterns: Sequence[str], root: str) -> Test:
    matches = path_test(patterns, root)
    return lambda note: not matches(note)


def where_test(pairs: Sequence[str], root: str) -> Test:
    """Fields under `metadata:` count as the note's own, where it has none of that name."""
    wanted = [[caseless(side.strip()) for side in pair.split("=", 1)] for pair in pairs]

    def test(note: Entry) -> bool:
        fields = {caseless(key): values for key, values in json.loads(note.fields).items()}
        return all(
            value in (caseless(held.strip()) for held in fields.get(key) or fields.get(f"metadata.{key}", ()))
            for key, value in wanted
        )

    return test


def day_of(note: Entry) -> str:
    return (note.day or note.updated)[:10]


class Argument(NamedTuple):
    kind: str  # a key of READERS
    help: str
    metavar: str = ""
    choices: Collection[str] = ()


class Filter(NamedTuple):
    test: Callable[[Any, str], Test]  # from the argument's value, and the memory folder
    argument: Argument


FILTERS = {
    "path": Filter(path_test, Argument("array", 'Only these folders or globs; "." is all', "GLOB")),
    "exclude": Filter(exclude_test, Argument("array", "Not these folders or globs", "GLOB")),
    "where": Filter(where_test, Argument("pairs", "Frontmatter, each as key=value", "KEY=VALUE")),
    "since": Filter(
        lambda day, _: lambda note: day_of(note) >= day,
        Argument("date", "Dated on or after: 2026-08-03, 2026-08 or 7d", "DATE"),
    ),
    "until": Filter(
        lambda day, _: lambda note: day_of(note)[: len(day)] <= day,
        Argument("date", "Dated on or before", "DATE"),
    ),
}


def filters_in(request: Request) -> list[str]:
    return [name for name in FILTERS if getattr(request, name)]


def filter_test(request: Request, root: str) -> Test:
    tests = [FILTERS[name].test(getattr(request, name), root) for name in filters_in(request)]
    return lambda note: all(test(note) for test in tests)


# ---- Three ways to find: ranked, exact, and a list ----

MAX_OLDER_VERSIONS = 3
END_PAGES = 16  # of a huge note's matching pages, so many are read at each end, where a log has its newest entry
MIN_ITEM_CHARS = 4  # No result or line costs less, so a budget never buys more than it could show.


class Scope(NamedTuple):
    """What is searched: the notes, or their history."""

    root: str
    tables: Tables
    admitted: set[int] | None  # the ids of the notes that pass the filters, if there are any
    present: Tables  # the notes as they are now
    recall: Callable[[Entry], Entry] = lambda note: note  # adds what history knows of a text
    blend: Callable[[Query, list[Hit]], list[Hit]] = lambda query, hits: hits  # adds what vectors found

    def admits(self, note_id: int) -> bool:
        return self.admitted is None or note_id in self.admitted


class Findings(NamedTuple):
    match: str
    total: int
    wanted: int  # how many results to show
    results: Callable[[int], Iterable[Item]]  # as many of those as a budget buys
    query: Query | None = None


def listed(items: Sequence[Item], request: Request) -> Findings:
    shown = items[: request.limit or None]
    match = "strong" if items else "none"
    return Findings(match, len(items), len(shown), lambda budget: shown[: budget // MIN_ITEM_CHARS])


def rooms_for(hits: list[Hit], request: Request, match: str, budget: int) -> list[int]:
    """How many characters of each file to show. With none, it gets one line."""
    if request.full:
        return [FULL_CHARS] * len(hits)
    chars = REPLY_CHARS + DOUBT_CHARS * (1 - likelihoods(hits[:DEFAULT_RESULTS])[0])
    if not request.also:
        chars *= ONE_WORDING_STRETCH
    if match == "weak" and request.mode == "keyword":
        chars = WEAK_REPLY_CHARS
    least = int(bool(request.limit) or request.format == "json")  # which buys one sentence
    if request.limit and request.format == "json":
        least = SNIPPET_CHARS
    most = int(MAX_SNIPPET_CHARS / WHOLE_NOTE_STRETCH)
    rooms = [max(least, min(room, most)) for room in share_out(min(int(chars), budget), hits)]
    return rooms if least else rooms[: max(MIN_TEXT_RESULTS, len(rooms) - rooms.count(0))]


def describe_versions(query: Query, hits: list[Hit], room: int, full: bool) -> Result:
    """In history, each hit in a file is another version of it. None can be opened, so each gets a sentence."""
    shares = [room] * len(hits) if full else share_out(room, hits)
    best, *others = (describe(query, [hit], share or 1, full) for hit, share in zip(hits, shares))
    return best._replace(also=tuple(others))


def squeezed(result: Result, query: Query, size: int) -> Result:
    """For a budget that may not buy even the best sentence, or the description."""
    if size < min(len(result.snippet), SENTENCE_CHARS):
        stem = max(query.admitting, key=query.weights.__getitem__, default="").split("~")[0].strip()
        result = result._replace(snippet=around(result.snippet, stem, size), whole="")
    return result._replace(description=shortened(result.description, size), heading=shortened(result.heading, size))


def describe_files(query: Query, files: list[list[Hit]], rooms: list[int], full: bool, budget: int) -> Iterator[Result]:
    for hits, room in zip(files, rooms):
        if budget <= 0:
            return
        result = (describe_versions if hits[0].note.commit else describe)(query, hits, min(room, budget), full)
        result = squeezed(result, query, budget)
        yield result
        budget -= len(result.snippet + result.path + result.description)


def newest_entry(hit: Hit) -> int:
    return max((hit.page.days[at] for at, needles in hit.sentences.items() if needles & hit.passage), default=0)


def with_other_pages(hits: list[Hit], query: Query, scope: Scope) -> list[Hit]:
    """The pages of a long note that match as well as its best. In a log, the newest of them takes the lead."""
    best = hits[0]
    if (best.page.is_last and not best.page.number) or not (wanted := fullest_match(query, best)):
        return hits
    pages = {hit.page.number: hit for hit in hits}
    matching = scope.tables.pages_with(best.note.id, wanted)
    del matching[END_PAGES:-END_PAGES]
    for note, page in map(scope.tables.load, matching):
        hit = pages.get(page.number) or score_page(query, note, page)._replace(score=0)
        pages[page.number] = with_passage(query, hit)._replace(score=hit.score)
    newest = max((hit for hit in pages.values() if hit.passage >= best.passage), key=newest_entry)
    del pages[newest.page.number]
    return [newest._replace(score=best.score), *pages.values()]


def hits_to_show(hits: list[Hit], query: Query, scope: Scope) -> list[Hit]:
    """Of one file: its pages or, in history, a few of its versions."""
    if scope.tables is scope.present:
        return with_other_pages(hits, query, scope)
    return [hit._replace(note=scope.recall(hit.note)) for hit in hits[: 1 + MAX_OLDER_VERSIONS]]


def ranked_files(query: Query, scope: Scope, limit: int) -> list[list[Hit]]:
    pools = keyword_pools(scope.tables, query, scope.admitted)
    hits = scope.blend(query, next(pools, []))
    while len({hit.note.path for hit in hits}) < limit and (pool := next(pools, None)):
        hits += pool
    return by_file(hits)[:limit]


def files_with_every_word(query: Query, scope: Scope) -> int:
    notes = scope.tables.notes_with([clue.needles for clue in query.wordings[0][:MAX_QUERY_TERMS]])
    return len({path for note_id, path in notes.items() if scope.admits(note_id)})


def find_ranked(request: Request, scope: Scope) -> Findings:
    query = plan_query(request, scope.tables, scope.present)
    files = ranked_files(query, scope, request.limit or DEFAULT_RESULTS)
    leaders = [hits[0] for hits in files]
    findings = listed([FileName(hit.note.path) for hit in leaders], request)
    total = files_with_every_word(query, scope)
    findings = findings._replace(match=verdict(query, leaders, request.mode), total=total, query=query)
    if request.files_only or not files:
        return findings
    rooms = partial(rooms_for, leaders, request, findings.match)
    files = [hits_to_show(hits, query, scope) for hits in files[: len(rooms(request.max_chars))]]
    return findings._replace(
        wanted=len(files), results=lambda budget: describe_files(query, files, rooms(budget), request.full, budget)
    )


def notes_holding(literal: str, scope: Scope) -> Iterator[tuple[Entry, int, str]]:
    """The index narrows the search by what is sure to be in it: the longest ASCII piece, and plain inner chunks."""
    piece = max(re.findall("[ -~]*", literal), key=len)
    inner = [chunk for chunk in literal.split(" ")[1:-1] if re.fullmatch(r"(?a)[\w.,()/-]{1,40}", chunk)]
    lexicon = Lexicon(scope.tables)
    phrases = [map(lexicon.stemmed, words) for words in map(words_of, inner[:MAX_WORDINGS]) if words]
    for note, first_line, text in scope.tables.texts_with(piece, phrases):
        if scope.admits(note.id) and literal in caseless(text):
            yield note, first_line, text


def find_exact(request: Request, scope: Scope) -> Findings:
    literal = caseless(request.query)
    paths = {}
    found = []
    room = request.max_chars // MIN_ITEM_CHARS  # in lines
    for note, first_line, text in notes_holding(literal, scope):
        paths[note.path] = FileName(note.path)
        if room > 0 and not request.files_only and len(paths) <= (request.limit or math.inf):
            lines = matching_lines(text, first_line, literal)
            shown = [Line(line, around(text, literal, LINE_CHARS + len(literal))) for line, text in islice(lines, room)]
            found.append((scope.recall(note), shown, len(shown) + sum(1 for _ in lines)))
            room -= len(shown)

    def results(budget: int) -> Iterator[Result]:
        room = budget // MIN_ITEM_CHARS
        for note, lines, count in found:
            if shown := lines[:room]:
                snippet = shortened(GAP.join(line.text for line in shown), SNIPPET_CHARS)
                result = result_for(note, shown[0].line, count, "", snippet)
                yield result._replace(lines=shown, more_lines=count - len(shown))
            room -= len(shown)

    names = listed(list(paths.values()), request)
    return names if request.files_only else names._replace(results=results)


def list_notes(request: Request, scope: Scope) -> Findings:
    notes = sorted((note for note in scope.tables.entries() if scope.admits(note.id)), key=attrgetter("path"))
    notes.sort(key=attrgetter("updated"), reverse=True)
    if request.files_only:
        return listed([FileName(note.path) for note in notes], request)
    return listed([ListedNote(note.path, note.updated[:10], note.core, note.description) for note in notes], request)


def find(request: Request, scope: Scope) -> Findings:
    if not request.query:
        return list_notes(request, scope)
    return find_exact(request, scope) if request.exact else find_ranked(request, scope)


def advice_on_filters(request: Request, scope: Scope, match: str) -> Iterator[str]:
    if scope.admitted is not None:
        excluded = {note.id for note in scope.tables.entries()} - scope.admitted
        outside = find(request._replace(files_only=True), Scope(scope.root, scope.tables, excluded, scope.present))
        if outside.match not in (match, "none"):
            matching = counted(outside.total or outside.wanted, "matching file")
            yield f"without {' or '.join(filters_in(request))} ({matching} outside)"


def advice_for(request: Request, scope: Scope, match: str) -> Iterator[str]:
    """After a weak or empty reply: only what would help."""
    yield from advice_on_filters(request, scope, match)
    if not request.query:
        return
    if not (request.also or request.exact):
        yield "other wordings in also"
    if not request.assets and (assets := scope.tables.asset_count()):
        yield f"assets ({counted(assets, 'other file')})"
    if request.action != "history" and is_repository(scope.root):
        yield "history, for deleted or overwritten text"


def reply_with(findings: Findings, request: Request, root: str, notices: Notices, advice: Iterable[str]) -> Reply:
    match, total, wanted, results_within, query = findings
    unknown = query.unknown if query else []
    corrections = query.corrections if query else {}
    advice = () if match == "strong" else tuple(advice)
    for word, better in corrections.items():
        notices += (Notice("correction", f'"{word}" occurs nowhere; searched for "{better}".'),)

    def reply(budget: int) -> SearchReport:
        results = list(results_within(budget))
        cut = ", ".join(result.path for result in results if isinstance(result, Result) and result.cut)
        return SearchReport(
            shortened(request.query, max(budget, 40)),
            request.mode,
            root,
            match,
            max(total, wanted),
            results,
            unknown[: budget // 40],
            (*notices, Notice("cut", f"Cut around the match: {cut}.")) if cut else notices,
            corrections,
            advice,
            request.exact,
            request.action,
            omitted=max(0, wanted - len(results)),
        )

    return reply


def answer_in(scope: Scope, request: Request, notices: Notices) -> Reply:
    if scope.admitted == set():
        notices += (Notice("no_files", "The filters leave no files to search."),)
    findings = find(request, scope)
    return reply_with(findings, request, scope.root, notices, advice_for(request, scope, findings.match))


# ---- Search ----

MAX_NAMED_FILES = 5  # in one warning or line


class Workspace:
    """All that is kept between calls for one memory."""

    def __init__(self, root: str, cache: str, env: Env, progress: Callable[[], None]) -> None:
        self.root = root
        self.cache = cache
        self.env = env
        self.found_by = ""
        self.children = Children()
        self.notes, self.with_assets = (
            Index(Source(root, assets, lambda: last_commits(self.git()), progress), cache) for assets in (False, True)
        )
        self.qmd = Qmd(QmdStore(root, cache, env, self.children))

    def git(self) -> Git:
        return open_git(self.root, self.env, self.children)

    def index_for(self, request: Request) -> Index:
        return self.with_assets if request.assets else self.notes

    def close(self) -> None:
        self.children.cancel()
        self.qmd.close()
        self.notes.close()
        self.with_assets.close()


def problems_in(mirror: Mirror) -> list[Problem]:
    return sorted(mirror.tables.problems() + mirror.skipped)


def first_few(names: list[str], total: int) -> list[str]:
    more = total - MAX_NAMED_FILES
    return [*names[:MAX_NAMED_FILES], f"and {more:,} more"] if more > 0 else names


def problem_notices(problems: list[Problem]) -> Iterator[Notice]:
    for skipped, verb in ((True, "Skipped"), (False, "Could not fully read")):
        if named := [f"{problem.path} ({problem.cause})" for problem in problems if problem.skipped == skipped]:
            files = "; ".join(first_few(named, len(named)))
            if len(named) > MAX_NAMED_FILES:
                files += ", which status lists"
            yield Notice("skipped", f"{verb} {counted(len(named), 'file')}: {files}.")


def date_notices(mirror: Mirror, notes: Iterable[Entry]) -> Iterator[Notice]:
    """Why a filter by date may be wrong."""
    if unclear := sorted(note.path for note in notes if not note.day and '"date": [' in note.fields):
        cause = f"The date in {', '.join(first_few(unclear, len(unclear)))} is ambiguous or unreadable"
        yield Notice("dates", f"{cause}, so its last change counted. Write it as YYYY-MM-DD.")
    if mirror.git_error:
        yield Notice("dates", f"Dates come from modification times. {mirror.git_error}")
    yield from shallow_notices(mirror.source.root)


def admit(mirror: Mirror, request: Request) -> tuple[set[int] | None, Notices]:
    if not filters_in(request):
        return None, ()
    notes = mirror.tables.entries()
    passes = filter_test(request, mirror.source.root)
    admitted = {note.id for note in notes if passes(note)}
    if not request.query:  # An old log that was edited today is among last week's changes.
        admitted.update(note.id for note in notes if note.day and passes(note._replace(day="")))
    if not (request.since or request.until):
        return admitted, ()
    passes = filter_test(request._replace(since="", until=""), mirror.source.root)
    return admitted, tuple(date_notices(mirror, filter(passes, notes)))


def search(space: Workspace, request: Request) -> Reply:
    index = space.index_for(request)
    nearest: list[str] = []
    qmd_notices: Notices = ()
    if request.mode != "keyword":
        try:
            space.qmd.store.program()  # Fail before any passage is cut.
            index.use(space.qmd.survey)
            nearest, qmd_notices = space.qmd.nearest(request.query, *request.also)
        except MemfsError as error:
            request = request._replace(mode="keyword")
            qmd_notices = (Notice("qmd", f"Keyword results only. {error}"),)
    # While embedding is unfinished, the nearest of what is ready must not bury a keyword match.
    vectors_first = request.mode == "semantic" and not qmd_notices

    def answer(mirror: Mirror) -> Reply:
        admitted, notices = admit(mirror, request)
        notices = (*qmd_notices, *problem_notices(problems_in(mirror)), *notices)
        scope = Scope(space.root, mirror.tables, admitted, mirror.tables)
        if not nearest:
            return answer_in(scope, request, notices)
        places = [place for place in space.qmd.places(nearest, mirror) if scope.admits(place[0])]
        if vectors_first and len(places) < request.limit:
            cause = f"QMD gives at most {QMD_MAX_HITS} passages, here from {counted(len(places), 'file')}"
            notices += (Notice("qmd", f"{cause}; keyword results fill the rest."),)

        def blend(query: Query, hits: list[Hit]) -> list[Hit]:
            vector = [vector_hit(query, mirror.tables, *place) for place in places]
            return by_rank(vector + hits, SEMANTIC_RANK_OFFSET) if vectors_first else fuse(query, hits, vector)

        return answer_in(scope._replace(blend=blend), request, notices)

    return index.use(answer)


# ---- History ----


MAX_LISTED_PATHS = 100  # of one commit
NO_FILE = {".": "none"}  # A commit that changed no file counts as one to the whole memory.


class Past:
    """What history can find, as notes of their own: the text that each commit removed from a file, and its message."""

    def __init__(self, reader: Child, request: Request, root: str) -> None:
        self.reader = reader
        self.request = request
        self.test = filter_test(request, root)
        self.writer = Writer(Tables())
        self.versions: dict[int, tuple[Entry, str, int]] = {}  # by note id, with a blob and a line in it
        self.admitted: set[int] = set()

    def as_it_was(self, note: Entry, blob: str, line: int = 0) -> Entry:
        """With the frontmatter that its file had, and the heading above a line."""
        text = note_text(note.path, read_blob(self.reader, blob))[0] or ""
        old = parse_note(note.path, text)
        above = parse_note(note.path, "\n".join(text.split("\n", line)[:line]))
        headings = ["", *(block for kind, block in above.blocks if kind < TABLE_HEADER)]
        title = heading_text(headings[-1])
        return note._replace(description=old.description, fields=json.dumps(old.fields), title=title)

    def recall(self, note: Entry) -> Entry:
        entry, blob, line = self.versions[note.id]
        return entry if entry.source == "message" else self.as_it_was(entry, blob, line)

    def passes(self, commit: Commit, path: str, blob: str) -> object:
        note = Entry(0, path, day=commit.date)
        return self.test(self.as_it_was(note, blob) if self.request.where else note)

    def passing_paths(self, commit: Commit) -> list[str]:
        return [path for path, blob in (commit.blobs or NO_FILE).items() if self.passes(commit, path, blob)]

    def add(self, note: Note, commit: Commit, source: str, blob: str, line: int = 1) -> None:
        note_id = self.writer.store(note._replace(day=commit.date), list(cut_pages(note, line)))
        entry = Entry(note_id, note.path, updated=commit.date, commit=commit, source=source)
        self.versions[note_id] = (entry, blob, line)
        if self.passes(commit, note.path, blob):
            self.admitted.add(note_id)

    def add_message(self, commit: Commit) -> None:
        """It is filed under one of the commit's paths: a note that passes the filters, if there is one."""
        blobs = commit.blobs or NO_FILE
        path = min(self.passing_paths(commit) or blobs, key=lambda path: is_hidden(path) or not is_note_name(path))
        message = [(FIELD, ""), (PROSE, f"{commit.subject}\n\n{commit.body}")]
        self.add(Note(path, message), commit, "message", blobs[path])

    def fill(self, commits: list[Commit], removals: Iterable[Removal]) -> None:
        by_id = {commit.commit: commit for commit in commits}
        for commit_id, path, blob, line, text in removals:
            if commit_id in by_id:  # unless it was made just now
                self.add(parse_note(path, text), by_id[commit_id], "removed", blob, line)
        for commit in commits:
            self.add_message(commit)
        self.writer.commit()

    def list_commits(self, commits: list[Commit]) -> Sequence[Item]:
        changes = [(commit, paths) for commit in commits if (paths := self.passing_paths(commit))]
        if self.request.files_only:
            return list(dict.fromkeys(FileName(path) for _, paths in changes for path in paths))
        return [
            ListedCommit(*commit[:3], paths[:MAX_LISTED_PATHS], len(paths[MAX_LISTED_PATHS:]))
            for commit, paths in changes
        ]


def history(space: Workspace, request: Request) -> Reply:
    git = space.git()
    commits = read_commits(git)
    patches, notices = read_patches(git, request.assets) if request.query else ([], ())
    notices += shallow_notices(git.root)
    with git.children.stream(git.command("cat-file", "--batch-command")) as reader:
        past = Past(reader, request, space.root)
        with closing(past.writer.tables.db):
            if not request.query:
                advice = [f"without {' or '.join(filters_in(request))} ({counted(len(commits), 'commit')} outside)"]
                return reply_with(listed(past.list_commits(commits), request), request, space.root, notices, advice)
            past.fill(commits, find_removals(patches))
            admitted = past.admitted if filters_in(request) else None

            def answer(mirror: Mirror) -> Reply:
                scope = Scope(space.root, past.writer.tables, admitted, mirror.tables, past.recall)
                return answer_in(scope, request, notices)

            return space.index_for(request).use(answer)


# ---- Status and upkeep ----


def qmd_presence(env: Env) -> str:
    return "available" if find_qmd(env, Children())[0] else "not found"


def with_qmd_status(space: Workspace, report: StatusReport) -> StatusReport:
    qmd = space.qmd
    try:
        report = report._replace(qmd_version=qmd.store.version(), qmd_model=chosen_model(space.env))
        space.notes.use(qmd.survey)
        report = report._replace(qmd_passages=len(qmd.wanted), qmd_pending=qmd.pending())
        qmd.model()
    except MemfsError as error:
        return report._replace(semantic=f"not ready. {error}")
    pending = report.qmd_pending
    return report._replace(semantic=f"{counted(pending, 'passage')} await embedding" if pending else "ready")


def status(space: Workspace, request: Request) -> Reply:
    index = space.notes
    try:
        sync = sync_summary(space.git()) if is_repository(space.root) else "not a git repository"
    except (MemfsError, OSError) as error:
        sync = f"unknown. {error}"
    qmd = qmd_presence(space.env)

    def survey(mirror: Mirror) -> StatusReport:
        tables = mirror.tables
        return StatusReport(
            space.root,
            True,
            qmd,
            tables.note_count(),
            problems_in(mirror),
            (),
            found_by=space.found_by,
            layout="MEMORY.md (root notes are core)" if tables.layout() == "root" else "system/ (its notes are core)",
            other_files=tables.asset_count(),
            index=f"in memory ({index.disk_problem})" if index.disk_problem else index.file,
            sync=sync,
        )

    report = with_qmd_status(space, index.use(survey))
    return lambda budget: report._replace(skipped=report.skipped[:budget], omitted=len(report.skipped[budget:]))


def reindex(space: Workspace) -> Done:
    for index in (space.notes, space.with_assets) if space.cache else ():
        with suppress(OSError), locked(index.file, LOCK_WAIT_SECONDS, os.O_RDWR) as descriptor:
            os.ftruncate(descriptor, 0)  # Windows cannot delete a file that a server has open.
    remove_folder(space.cache)
    left = filter(exists, (space.cache, join(space.root, ".git", "memfs-search")))
    locked_out = (cache for cache in left if not os.access(cache, os.W_OK))
    warnings = tuple(Notice("cache", f"Could not delete {cache}. Check whose it is.") for cache in locked_out)
    count = space.notes.use(lambda mirror: mirror.tables.note_count())
    return Done(f"Indexed {counted(count, 'file')} in {space.root}.", markdown_files=count, warnings=warnings)


def qmd_setup(space: Workspace, say: Say) -> Done:
    qmd = space.qmd
    qmd.store.program()
    model = chosen_model(space.env)
    if is_remote(model) and not model_files(space.env, model):
        qmd.store.download(model, say)
    space.notes.use(qmd.survey)
    total = len(qmd.wanted)
    has_moved = changing(qmd.pending)
    while pending := qmd.catch_up(2):
        if has_moved():
            say(f"Embedded {total - pending:,} of {counted(total, 'passage')}")
    qmd.nearest("memory")  # Ready means that a query works.
    with suppress(OSError):  # as in a sandbox
        make_private_dir(cache_home(space.env))
        write_file(remembered_path_file(space.env), qmd.store.found[1])
    return Done(f"Semantic search is ready: {counted(total, 'passage')}.", passages=total, model=model)


# ---- The tool's arguments ----


class ToolAction(NamedTuple):
    run: Callable[[Workspace, Request], Reply]
    help: str  # for its flag on the command line
    takes_query: bool = True


TOOL_ACTIONS = {
    "search": ToolAction(search, ""),
    "status": ToolAction(status, "show which memory is searched, and what is skipped", takes_query=False),
    "history": ToolAction(history, "search deleted or overwritten text, and commit messages"),
}
TOOL_DESCRIPTION = (
    "Search your own memory files (MemFS), including those not in your prompt. Use it instead of grep, before saying "
    "that you do not know something, and before writing a new memory. It matches words, not meaning, so always fill "
    "`also` with 2-4 wordings that the note itself might use. The first line is a verdict: strong means that the "
    "passages below cover the question; weak, that memory probably lacks it. A result marked whole need not be opened. "
    "With a filter and no query, it lists notes, last changed first. Read-only."
)
# The tool's schema, the command's options and the checks all come from this table; the defaults are Request's.
ARGUMENTS = {
    "query": Argument("string", 'Key words or a question. Files holding a "quoted phrase" come first', "TEXT"),
    "also": Argument("array", "Other wordings: synonyms, technical terms, likely words of the answer", "TEXT"),
    "exact": Argument("boolean", "Every line holding the query as literal text, ignoring case: all mentions, links"),
    "action": Argument(
        "string",
        "history: deleted or overwritten text and commit messages; with no query, commits",
        choices=TOOL_ACTIONS,
    ),
    "mode": Argument("string", "semantic and hybrid need QMD", choices=("keyword", "semantic", "hybrid")),
    "limit": Argument("integer", "Most files to return", "N"),
    "files_only": Argument("boolean", "Paths alone"),
    "full": Argument("boolean", f"Each file's body, up to {FULL_CHARS} characters"),
    **{name: row.argument for name, row in FILTERS.items()},
    "assets": Argument("boolean", "Also search files that are not markdown"),
    "max_chars": Argument("integer", "Cap on the whole reply", "N"),
    "format": Argument("string", "Form of the reply", choices=("text", "json")),
}
JSON_TYPES = {"date": "string", "pairs": "array"}


def tool_schema() -> Json:
    properties = {}
    for name, argument in ARGUMENTS.items():
        json_type = JSON_TYPES.get(argument.kind, argument.kind)
        facts = {
            "type": json_type,
            "description": argument.help,
            "enum": list(argument.choices),
            "items": json_type == "array" and {"type": "string"},
            "default": Request._field_defaults[name],
        }
        properties[name] = {key: value for key, value in facts.items() if value}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def parse_json(data: bytes, what: str) -> Any:
    if len(data) > MAX_REQUEST_BYTES:
        raise bad_arguments(f"{what} is over {MAX_REQUEST_BYTES >> 20} MB.", "Send less.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise bad_arguments(f"{what} is not valid JSON ({error}).", "See --help for examples.") from None


def read_string(value: object) -> str:
    if type(value) not in (str, int, float):
        raise ValueError("a string")
    return str(value)


def read_choice(value: object, choices: Collection[str]) -> str:
    if (choice := str(value).strip().lower()) not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return choice


def read_boolean(value: object) -> bool:
    return read_choice(value, ("true", "false", "yes", "no", "1", "0")) in ("true", "yes", "1")


def read_integer(value: object) -> int | None:
    """Some providers make a model fill every argument, so 0 or less means that none was given."""
    with suppress(ValueError, OverflowError):
        return max(0, int(float(read_string(value)))) or None
    raise ValueError("a number")


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else [value]


def list_items(value: Any, takes_pairs: bool) -> list[Any]:
    """Some hosts send a list as JSON text. An object stands for its key=value pairs."""
    if isinstance(value, str) and re.match(r"""\s*(?:\[\s*[]"]|\{\s*[}"])""", value):
        with suppress(ValueError, RecursionError):
            value = json.loads(value)
    if isinstance(value, dict) and takes_pairs:
        return [f"{key}={item}" for key, given in value.items() for item in as_list(given) if item is not None]
    return as_list(value)


def read_array(value: object, takes_pairs: bool = False) -> Sequence[str]:
    items = [item for given in as_list(value) for item in list_items(given, takes_pairs)]
    if len(items) > MAX_LIST_ITEMS or not all(isinstance(item, str) and len(item) < 1_000 for item in items):
        raise ValueError(f"a list of up to {MAX_LIST_ITEMS} strings, each under 1,000 characters")
    return tuple(item.strip() for item in items if item.strip())


def read_date(value: object) -> str:
    """A day or a month, as ISO."""
    from datetime import date, timedelta

    text = str(value).strip()[:40]
    with suppress(ValueError, OverflowError):
        if ago := re.fullmatch(r"(?i)(\d+)d", text):
            return str(date.today() - timedelta(int(ago[1])))
        [reading] = [text] if re.fullmatch(r"\d{4}(-\d\d){1,2}", text) else find_dates(text)
        date.fromisoformat(f"{reading}-01"[:10])
        return str(reading)
    raise ValueError("a date as YYYY-MM-DD, a month as YYYY-MM, or days ago as 7d")


# Hosts pass on whatever a model wrote. Each reader gives the proper type, or raises ValueError with what is allowed.
READERS: dict[str, Callable[[object], object]] = {
    "string": read_string,
    "boolean": read_boolean,
    "integer": read_integer,
    "array": read_array,
    "pairs": partial(read_array, takes_pairs=True),
    "date": read_date,
}


def read_argument(name: str, value: object) -> Any:
    argument = ARGUMENTS[name]
    try:
        return read_choice(value, argument.choices) if argument.choices else READERS[argument.kind](value)
    except ValueError as allowed:
        given = "that" if isinstance(value, (list, dict)) else shortened(json.dumps(value), 60)
        raise bad_arguments(f"{name} cannot be {given}.", f"It must be {allowed}.") from None


def check_request(request: Request) -> None:
    if not (request.query or filters_in(request)) and request.action == "search":
        raise bad_arguments("The query is empty.", 'Give words to search for or, for a list, a filter like path ".".')
    if len(request.query) > MAX_QUERY_CHARS:
        raise bad_arguments(f"The query is over {MAX_QUERY_CHARS:,} characters.", "Send its key words.")
    if len(request.also) > MAX_WORDINGS:
        raise bad_arguments(f"also has over {MAX_WORDINGS} wordings.", "Send the likeliest.")
    if any(pair.find("=") < 1 for pair in request.where):
        raise bad_arguments("A where filter is not key=value.", "Write it like type=person.")
    if request.until and request.since[: len(request.until)] > request.until:
        raise bad_arguments("since is after until.", "Swap them.")


def is_blank(value: object) -> bool:
    return value is None or (isinstance(value, str) and not value.strip())


def parse_request(arguments: object) -> Request:
    if not isinstance(arguments, dict):
        raise bad_arguments("The arguments are not a JSON object.", 'Send one like {"query": "deploy steps"}.')
    if unknown := arguments.keys() - ARGUMENTS:
        raise bad_arguments(f"Unknown argument '{shortened(min(unknown), 60)}'.", f"Allowed: {', '.join(ARGUMENTS)}.")
    given = {name: read_argument(name, value) for name, value in arguments.items() if not is_blank(value)}
    request = Request(**{name: value for name, value in given.items() if value is not None})
    query = request.query.strip()
    if query == "*" and not request.exact:
        request = request._replace(query="", path=request.path or ["."])
    elif not (request.exact and query):
        request = request._replace(query=query, exact=bool(query) and not words_of(query[:MAX_QUERY_CHARS]))
    check_request(request)
    return request


def ignored_arguments(request: Request) -> tuple[Request, Notices]:
    """The request without what does not apply to it, and why."""
    if request.query and not request.exact and request.limit > MAX_RESULTS:
        request, notices = ignored_arguments(request._replace(limit=MAX_RESULTS))
        return request, (Notice("limit", f"limit was lowered to {MAX_RESULTS}, the most allowed."), *notices)
    if request.action == "history" and request.mode != "keyword":
        return request._replace(mode="keyword"), (Notice("qmd", "History is searched by keyword only."),)
    plain = request if request.query and not request.exact else request._replace(mode="keyword", also=(), full=False)
    if plain != request and request.action != "status":
        return plain, (Notice("arguments", "also, mode and full do not apply to exact matches and lists."),)
    return request, ()


def parse_resolutions(text: str) -> Choices:
    example = '[{"label": "system/persona", "resolution": "file"}]'
    wrong_form = bad_arguments("--resolutions has the wrong form.", f"Write {example}, with file or block.")
    items = parse_json(encode(text), "--resolutions")
    choices = {}
    for item in items if isinstance(items, list) else [None]:
        if not (isinstance(item, dict) and isinstance(label := item.get("label"), str)):
            raise wrong_form
        if label in choices:
            raise bad_arguments(f"The label {label} is repeated.", "Name each conflict once.")
        if item.get("resolution") not in ("file", "block"):
            raise wrong_form
        choices[label] = item["resolution"]
    return choices


# ---- The session ----

MAX_OPEN_MEMORIES = 8
Finder = Callable[[], Memory]


class Session:
    """Runs the tool, for any number of memories."""

    def __init__(self, env: Env) -> None:
        self.env = env
        self.progress: Callable[[], None] = lambda: None
        self.cancelled = False
        self.spaces: dict[str, Workspace] = {}  # the one in use comes last

    def workspace(self, memory: Memory) -> Workspace:
        stemmer()  # which fails clearly without FTS5
        root = memory.root
        remove_cache_in_git(root)
        space = self.spaces.pop(root, None) or Workspace(root, cache_dir(root, self.env), self.env, self.progress)
        if len(self.spaces) >= MAX_OPEN_MEMORIES:
            self.spaces.pop(next(iter(self.spaces))).close()
        self.spaces[root] = space
        space.children.cancelled = self.cancelled
        space.found_by = memory.found_by
        return space

    def call(self, request: Request, find: Finder) -> Reply:
        try:
            memory = find()
        except NoMemoryError as error:
            if request.action != "status":
                raise
            missing = StatusReport(error.tried or None, False, qmd_presence(self.env), 0, [], (), str(error))
            return lambda _: missing
        request, warnings = ignored_arguments(request)
        reply = TOOL_ACTIONS[request.action].run(self.workspace(memory), request)
        return lambda budget: warned(reply(budget), memory.warnings + warnings)

    def cancel(self, everything: bool = False) -> None:
        """Stop the children of the memory in use, or of all. None starts until `cancelled` is cleared."""
        self.cancelled = True
        for space in list(self.spaces.values())[0 if everything else -1 :]:
            space.children.cancel()

    def close(self) -> None:
        for space in self.spaces.values():
            space.close()


def warned(report: Any, warnings: Notices) -> Any:
    return report._replace(warnings=warnings + report.warnings)


# ==== 11. Output ======================================================================================================

VERDICT_NOTICES = ("correction", "no_files")  # the warnings that the first line of text holds
INDENT = "  "  # Before every line of a note, so that none can pass for a result's header.


class Style(NamedTuple):
    """How a terminal shows results; the default is plain text."""

    path: Callable[[str], str] = str
    text: Callable[[str], str] = str


def plain(value: Any) -> Any:
    """Records as dictionaries, without the fields that have their defaults."""
    if isinstance(value, Notice):
        return value.text
    if hasattr(value, "_fields"):
        defaults = value._field_defaults
        return {name: plain(item) for name, item in value._asdict().items() if item != defaults.get(name, ...)}
    return list(map(plain, value)) if isinstance(value, (list, tuple)) else value


def to_json(report: Report) -> str:
    fields = {"ok": True, **plain(report)}
    if isinstance(report, SearchReport) and report.action == "history" and not report.query:
        fields["commits"] = fields.pop("results")
    text = json.dumps(fields, ensure_ascii=False)
    return text if text.isprintable() else re.sub(UNSAFE, lambda char: f"\\u{ord(char[0]):04x}", text)


def as_failure(error: Exception) -> MemfsError:
    if isinstance(error, MemfsError):
        return error
    if isinstance(error, OSError):
        return MemfsError("io_error", f"{error}.", "Check the permissions and free space there.")
    return MemfsError("internal", f"Unexpected {error!r:.300}.", "Try --reindex, and please report this.")


def failure_text(failure: MemfsError, as_json: bool) -> str:
    if as_json:
        return json.dumps({"ok": False, "error": {"code": failure.code, "message": str(failure)}})
    return printable(f"Error: {failure}")


def facts_of(result: Result) -> str:
    """What a result's first line says in brackets."""
    commit = f"{result.updated} in {result.commit[:8]}"
    origin = {"removed": f"removed {commit} {shortened(result.subject, 80)}", "message": f"commit message, {commit}"}
    facts = (
        origin.get(result.source, result.updated),
        result.core and "in your prompt",
        result.conflict and "CONFLICT: holds unmerged versions",
        result.whole and f"whole {result.whole}",
        result.snippet and result.more_lines and f"{result.more_lines:,} more matching",
    )
    return ", ".join(map(str, filter(None, facts)))


def result_lines(number: str, result: Result, style: Style) -> Iterator[str]:
    """Nothing is said twice, and lines that hold no text are left out."""
    needs_heading = result.snippet and result.heading.rpartition(" / ")[2] not in result.snippet
    label = " / ".join(filter(None, (result.description, result.heading if needs_heading else "")))
    label = printable(shortened(one_line(label), LINE_CHARS if result.snippet else 60))
    place = style.path(printable(f"{result.path}:{result.line}"))
    yield f"{number} {place} ({printable(facts_of(result))}) {style.text(label)}".rstrip()
    for line in result.snippet.split("\n"):
        if line.strip(" -|:="):
            yield INDENT + style.text(printable(line))
    for other in result.also:
        yield from result_lines("also", other._replace(description=""), style)


def exact_lines(result: Result, style: Style) -> Iterator[str]:
    path = printable(result.path)
    origin = f" ({printable(facts_of(result._replace(more_lines=0)))})" if result.commit else ""
    for line, text in result.lines:
        yield f"{style.path(f'{path}:{line}')}: {style.text(printable(text.strip()))}{origin}"
    if result.more_lines:
        yield f"{INDENT}and {counted(result.more_lines, 'more line')}"


def item_lines(rank: int, item: Item, style: Style) -> Iterable[str]:
    if isinstance(item, Result):
        return exact_lines(item, style) if item.lines else result_lines(f"{rank}.", item, style)
    if isinstance(item, ListedCommit):
        paths = first_few(item.paths, len(item.paths) + item.more_paths)
        return [printable(f"{item.date[:10]} {item.commit[:8]} {item.subject} ({', '.join(paths)})")]
    if isinstance(item, ListedNote):
        label = "(in your prompt) " * item.core + shortened(one_line(item.description), LINE_CHARS)
        return [f"{item.updated} {style.path(printable(item.path))} {printable(label)}".rstrip()]
    return [printable(item.path)]


def headline(report: SearchReport) -> str:
    shown = len({item[0] for item in report.results})
    is_commits = any(isinstance(item, ListedCommit) for item in report.results)
    count = f"{shown} of " * (shown < report.total) + counted(report.total, "commit" if is_commits else "file")
    if report.match == "none":
        return "No matches."
    if not report.query:
        return f"{count}, {'newest' if is_commits else 'last changed'} first."
    where = " in history" if report.action == "history" else ""
    if report.match == "weak":
        return f"Weak match{where}: no note covers this. Nearest: {count}."
    return f"{'Exact' if report.exact else 'Strong'} match{where}: {count}."


def verdict_line(report: SearchReport) -> str:
    """All that Letta Code shows a person."""
    parts = [headline(report), *(notice.text for notice in report.warnings if notice.kind in VERDICT_NOTICES)]
    if report.unknown_words:
        where = " in history" if report.action == "history" else ""
        parts.append(f"Found nowhere{where}: {shortened(', '.join(report.unknown_words), LINE_CHARS)}.")
    if report.advice:
        parts.append(f"Try: {'; '.join(report.advice)}.")
    return printable(" ".join(parts))


def is_paths_alone(report: SearchReport) -> bool:
    return any(isinstance(item, FileName) for item in report.results)


def search_lines(report: SearchReport, style: Style) -> Iterator[str]:
    if not is_paths_alone(report):
        yield verdict_line(report)
    for rank, item in enumerate(report.results, 1):
        yield from item_lines(rank, item, style)


def status_lines(report: StatusReport) -> Iterator[str]:
    yield f"MEMORY_DIR: {report.memory_dir or 'not set'}"
    yield f"exists: {'yes' if report.exists else 'no'}"
    for key, value in plain(report).items():
        if key not in ("memory_dir", "exists", "skipped", "warnings", "omitted"):
            yield f"{key}: {value}"
    for problem in report.skipped:
        yield f"{'skipped' if problem.skipped else 'partly read'}: {problem.path} ({problem.cause})"


def to_text(report: Report, style: Style) -> str:
    """The report without its warnings, which a shell wants on another stream."""
    if isinstance(report, SearchReport):
        return "\n".join(search_lines(report, style))
    if isinstance(report, StatusReport):
        return "\n".join(map(printable, status_lines(report)))
    return printable(report.message) if isinstance(report, Done) else to_json(report)


def warning_lines(report: Report) -> list[str]:
    """Beside paths alone the verdict is a warning too, unless they are all that match."""
    texts = [notice.text for notice in report.warnings if notice.kind not in VERDICT_NOTICES]
    if isinstance(report, SearchReport) and is_paths_alone(report):
        is_plain = report.match == "strong" and report.total == len(report.results)
        if report.corrections or report.unknown_words or not is_plain:
            texts.insert(0, verdict_line(report))
    return [printable(f"Warning: {text}") for text in texts]


def emit(text: str, stream: IO[str]) -> None:
    try:
        print(text, file=stream, flush=True)
    except OSError as error:
        if error.errno not in (EPIPE, EINVAL):  # Whoever read it has gone. Windows calls that an invalid argument.
            raise


def to_answer(report: Report) -> str:
    return "\n".join([to_text(report, Style()), *warning_lines(report)])


def fit(reply: Reply, max_chars: int, render: Callable[[Report], str]) -> tuple[ToolReport, str]:
    """The report from the largest budget that fits, and its text. Letta counts UTF-16 units, so we do."""

    def size(text: str) -> int:
        return len(text.encode("utf-16-le")) // 2

    def cut_to(budget: int) -> ToolReport:
        report = reply(budget)
        warnings = [notice._replace(text=shortened(notice.text, max(budget, 80))) for notice in report.warnings]
        return report._replace(warnings=(*warnings, Notice("cut", f"Cut to fit max_chars; {report.omitted} left out.")))

    report = reply(max_chars)
    if size(text := render(report)) <= max_chars and not report.omitted:
        return report, text
    budget = 0
    step = max_chars // 2
    while step > budget // 64:  # a binary search, to within a few percent
        if size(render(cut_to(budget + step))) <= max_chars:
            budget += step
        step //= 2
    report = cut_to(budget)
    if size(text := render(report)) > max_chars:
        raise bad_arguments("max_chars is too small.", f"Use {size(text)} or more.")
    return report, text


# ==== 12. Front ends ==================================================================================================

# ---- MCP ----

NEW_PROTOCOL = "2026-07-28"
OLD_PROTOCOLS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
META = "io.modelcontextprotocol/"
PARSE_ERROR = -32700
BAD_REQUEST = -32600
NO_METHOD = -32601
BAD_PARAMS = -32602
BAD_VERSION = -32022
LAST_CALL_SECONDS = 1.5  # Clients wait two seconds for us to exit.


class RpcError(Exception):
    def __init__(self, code: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.reply: Json = {"jsonrpc": "2.0", "error": {"code": code, "message": message, **details}}


def tool_result(session: Session, get_arguments: Callable[[], Any], find: Finder, ceiling: float = math.inf) -> Json:
    """No failure of a call ends the server."""
    as_json = False
    try:
        arguments = get_arguments()
        as_json = isinstance(arguments, dict) and str(arguments.get("format")).lower() == "json"
        request = parse_request(arguments)
        reply = session.call(request, find)
        _, text = fit(reply, int(min(request.max_chars, ceiling)), to_json if as_json else to_answer)
    except Exception as error:
        return {"content": [{"type": "text", "text": failure_text(as_failure(error), as_json)}], "isError": True}
    return {"content": [{"type": "text", "text": text}], "isError": False}


def read_lines(stream: IO[bytes]) -> Iterator[bytes]:
    """A line past the limit comes cut, and its rest is dropped unread."""
    while line := stream.readline(MAX_REQUEST_BYTES + 1):
        if line.strip():
            yield line
        while line and not line.endswith(b"\n"):
            line = stream.readline(MAX_REQUEST_BYTES)


def is_request(message: object) -> bool:
    return isinstance(message, dict) and type(message.get("id")) in (int, str)


class Server:
    """JSON-RPC on standard input and output. One thread reads, so that a slow call cannot hide a ping or a cancel."""

    def __init__(self, session: Session, find: Finder) -> None:
        from queue import SimpleQueue
        from threading import Lock, Thread

        self.session = session
        session.progress = lambda: None  # Edits hours apart are no long job.
        self.find = find
        self.initialized = False
        self.calls: SimpleQueue[Any] = SimpleQueue()
        self.awaited: set[int | str] = set()
        self.running: int | str | None = None
        self.output_lock = Lock()
        self.reader = Thread(target=self.read, daemon=True)

    def serve(self) -> None:
        self.reader.start()
        for call in iter(self.calls.get, None):
            # A batch, which clients of 2025-03-26 may send, is answered as one.
            self.send(list(filter(None, map(self.run, call))) if isinstance(call, list) else self.run(call))

    def run(self, message: Any) -> Json | None:
        self.session.cancelled = False
        self.running = message["id"] if is_request(message) else None
        try:
            return self.respond(message)
        finally:
            self.running = None

    def read(self) -> None:
        try:
            for line in read_lines(sys.stdin.buffer):
                try:
                    self.receive(parse_json(line, "The request"))
                except MemfsError as error:
                    self.send(RpcError(PARSE_ERROR, str(error)).reply)
        finally:
            self.calls.put(None)
        time.sleep(LAST_CALL_SECONDS)
        while True:  # Calls still queued are answered, but no longer wait for a child.
            self.session.cancel(everything=True)
            time.sleep(0.05)

    def receive(self, message: Any) -> None:
        if message and isinstance(message, list):
            self.calls.put(list(filter(self.needs_answer, message)))
        elif not self.needs_answer(message):
            return
        elif is_request(message) and message.get("method") == "tools/call":
            self.calls.put(message)
        else:
            self.send(self.respond(message))

    def needs_answer(self, message: Any) -> bool:
        """Takes note of a request, or of its cancellation."""
        if not isinstance(message, dict):
            return True
        if "id" in message and "result" not in message and "error" not in message:
            if is_request(message):
                self.awaited.add(message["id"])
            return True
        if message.get("method") == "notifications/cancelled":
            with suppress(LookupError, TypeError):
                cancelled = message["params"]["requestId"]
                self.awaited.remove(cancelled)
                if cancelled == self.running:
                    self.session.cancel()
        return False

    def send(self, reply: object) -> None:
        if reply:
            with self.output_lock:
                emit(json.dumps(reply), sys.stdout)

    def respond(self, message: Any) -> Json | None:
        """None if the request has been cancelled."""
        if not is_request(message):
            return RpcError(BAD_REQUEST, "Send request objects, each with a string or integer id.").reply
        method = message.get("method")
        params = message.get("params")
        try:
            if message.get("jsonrpc") != "2.0" or not isinstance(method, str):
                raise RpcError(BAD_REQUEST, "Not a JSON-RPC 2.0 request.")
            if not isinstance(params, (dict, type(None))):
                raise RpcError(BAD_PARAMS, "params must be an object.")
            reply = {"jsonrpc": "2.0", "result": message["id"] in self.awaited and self.result(method, params or {})}
        except RpcError as error:
            reply = error.reply
        with suppress(KeyError):
            self.awaited.remove(message["id"])
            return reply | {"id": message["id"]}
        return None

    def result(self, method: str, params: Json) -> Json:
        """A new client states its protocol in every request; an old one, once, in `initialize`."""
        meta = params.get("_meta")
        if not isinstance(meta, dict) or (version := meta.get(META + "protocolVersion")) is None:
            return self.old_result(method, params)
        supported = [NEW_PROTOCOL, *OLD_PROTOCOLS]
        if not isinstance(version, str) or META + "clientCapabilities" not in meta:
            raise RpcError(BAD_PARAMS, "_meta needs protocolVersion and clientCapabilities.")
        if version != NEW_PROTOCOL:
            versions = {"supported": supported, "requested": version}
            raise RpcError(BAD_VERSION, "Unsupported protocol version.", data=versions)
        if method == "server/discover":
            result: Json = {"supportedVersions": supported, "capabilities": {"tools": {}}}
        else:
            result = self.tools_result(method, params)
        if method != "tools/call":
            result.update(ttlMs=3_600_000, cacheScope="public")
        return result | {"resultType": "complete", "_meta": {META + "serverInfo": IDENTITY}}

    def old_result(self, method: str, params: Json) -> Json:
        if method == "initialize":
            self.initialized = True
            asked = str(params.get("protocolVersion"))
            version = next((known for known in OLD_PROTOCOLS if known <= asked), OLD_PROTOCOLS[0])
            return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": IDENTITY}
        if method.startswith(("tools/", "server/")) and not self.initialized:
            raise RpcError(BAD_PARAMS, "Send initialize first, or a protocol version in _meta.")
        return {} if method == "ping" else self.tools_result(method, params)

    def tools_result(self, method: str, params: Json) -> Json:
        if method == "tools/list":
            hints = {"readOnlyHint": True, "openWorldHint": False}
            tool = {
                "name": TOOL_NAME,
                "description": TOOL_DESCRIPTION,
                "inputSchema": tool_schema(),
                "annotations": hints,
            }
            return {"tools": [tool]}
        if method != "tools/call":
            raise RpcError(NO_METHOD, "Unknown method. This server has tools only.")
        arguments = params.get("arguments")
        if params.get("name") != TOOL_NAME or not isinstance(arguments, (dict, type(None))):
            raise RpcError(BAD_PARAMS, f"The only tool is {TOOL_NAME}, and its arguments are an object.")
        return tool_result(self.session, lambda: arguments or {}, self.find)


# ---- The Letta bridge ----

SCRIPT_NAME = "memfs_search.py"
BRIDGE_NAME = "memfs_search.mjs"
MARK = "Written by memfs_search.py"
BRIDGE = """, which holds all the logic. Letta Code loads only JavaScript.
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { dirname, isAbsolute } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const CONFIG = __CONFIG__;
const SCRIPT = isAbsolute(CONFIG.script) ? CONFIG.script : fileURLToPath(new URL(CONFIG.script, import.meta.url));
const failure = (text) => ({ isError: true, content: [{ text: `Error: ${text}` }] });

export default function activate(letta) {
  const calls = new Map();
  let child = null, lastId = 0, disposed = false;

  const send = (message) => child?.stdin.write(JSON.stringify({ jsonrpc: "2.0", ...message }) + "\\n");
  // The child keeps Node alive only while a call waits for it.
  const hold = () => {
    for (const handle of child ? [child, child.stdin, child.stdout, child.stderr] : [])
      handle[calls.size ? "ref" : "unref"]?.();
  };
  const finish = (id, result) => {
    calls.get(id)?.resolve(result);
    calls.delete(id);
    hold();
  };

  function start([python, ...others], earlier) {
    const options = { cwd: dirname(SCRIPT), windowsHide: true };
    const started = (child = spawn(python, ["-I", "-S", SCRIPT, "--letta"], options));
    let ready = false, errors = "";
    const ended = (cause) => {
      if (child !== started) return;
      child = null;
      // A name that is not on PATH says less than a Python that is too old or lacks FTS5.
      cause = ready || errors ? cause : earlier ?? cause;
      if (!ready && others.length) return start(others, cause);
      const text = ready
        ? `memfs_search stopped (${cause}). Try again.`
        : `memfs_search needs Python 3.9 or newer, with FTS5, as python3 on PATH (${cause}).`;
      // A call may have been sent to a child that was already dying, so each gets a second chance.
      for (const [id, call] of calls) if (!ready || call.tries++) finish(id, failure(text));
      if (calls.size) start(CONFIG.pythons);
    };
    started.on("error", (error) => ended(error.message));
    started.on("close", (code, signal) => ended(errors.trim().split("\\n").pop() || `exit ${signal ?? code}`));
    started.stdin.on("error", () => {});
    started.stderr.on("data", (data) => (errors = (errors + data).slice(-500)));
    createInterface({ input: started.stdout }).on("line", (line) => {
      if (!line.startsWith('{"jsonrpc"')) return;
      const reply = JSON.parse(line);
      ready = true;
      finish(reply.id, reply.result ?? failure(reply.error.message));
    });
    send({ id: 0, method: "ping" });
    for (const call of calls.values()) send(call.request);
  }

  async function ask(ctx, given) {
    const id = ++lastId, memory = { ...ctx.memfs, agentId: ctx.agent?.id };
    const request = { id, method: "tools/call", params: { ...given, memory } };
    if (disposed || ctx.signal?.aborted) return failure("The search was cancelled.");
    if (Buffer.byteLength(JSON.stringify(request)) > CONFIG.maxBytes)
      return failure("The request is over 1 MB. Send less.");
    if (!child && !existsSync(SCRIPT)) return failure(`${SCRIPT} is missing. Run memfs_search.py --install again.`);
    const cancel = () => {
      send({ method: "notifications/cancelled", params: { requestId: id } });
      const late = ctx.signal.reason?.name === "TimeoutError";
      finish(id, failure(late ? "No answer in time. Indexing goes on, so try again." : "The search was cancelled."));
    };
    ctx.signal?.addEventListener("abort", cancel);
    return new Promise((resolve) => {
      calls.set(id, { request, resolve, tries: 0 });
      child ? send(request) : start(CONFIG.pythons);
      hold();
    }).finally(() => ctx.signal?.removeEventListener("abort", cancel));
  }

  const disposers = [
    letta.capabilities.tools && letta.tools.register({
      ...CONFIG.tool, requiresApproval: false, parallelSafe: true, override: true,
      async run(ctx) {
        const { isError, content: [{ text }] } = await ask(ctx, { arguments: ctx.args ?? {} });
        return isError ? { status: "error", content: text } : text;
      },
    }),
    letta.capabilities.commands && letta.commands.register({
      id: "memfs-search", description: "Search this agent's memory", args: "<words> [options]", override: true,
      async run(ctx) {
        const signal = AbortSignal.timeout(27000); // Letta gives a command 30 seconds.
        const { content: [{ text }] } = await ask({ ...ctx, signal }, { command: ctx.args ?? "" });
        return { type: "output", output: text };
      },
    }),
  ];

  return () => {
    disposed = true;
    for (const dispose of disposers) if (typeof dispose === "function") dispose();
    child?.kill();
    child = null;
    for (const id of calls.keys()) finish(id, failure("The mod was reloaded. Try again."));
  };
}
"""


LAUNCHER_NAME = "memfs-search"
# A shell runs the quoted part, and Python the rest. An import, unlike a script, starts from cached bytecode.
LAUNCHER = """#!/bin/sh
# Written by memfs_search.py
# {python}
''':'
{{ read -r _; read -r _; read -r _ python; }} <"$0"
[ -x "$python" ] || python=python3
exec "$python" -I -S "$0" "$@"
'''
import os, sys
sys.path.append(os.path.dirname(os.path.realpath(__file__)))
import memfs_search
memfs_search.start()
"""


def bridge_source(script: str, python: str = "python3", owns_script: bool = False) -> str:
    """`script` is absolute for a loose mod, which runs from a cached copy, and relative for a package."""
    tool = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": tool_schema()}
    pythons = list(dict.fromkeys([python, "python3", "python", "py"]))
    config = {"script": script, "ownsScript": owns_script, "pythons": pythons, "maxBytes": MAX_REQUEST_BYTES - 100}
    return f"// {MARK}" + BRIDGE.replace("__CONFIG__", json.dumps(config | {"tool": tool}))


def mod_files(env: Env) -> list[str]:
    return [join(letta_dir(env), "mods", name) for name in (SCRIPT_NAME, BRIDGE_NAME, LAUNCHER_NAME)]


def is_ours(path: str) -> bool:
    return MARK in read_file(path)[:60]


def owns_script(bridge: str) -> bool:
    """Whether an earlier install copied the script, rather than the user."""
    return is_ours(bridge) and '"ownsScript": true' in read_file(bridge)


def js_mod_advice(env: Env) -> Iterator[str]:
    """The JS mod logs an error at each load, and a copy of it in a memory takes our place for that agent."""
    from glob import escape, glob

    package = "npm:@letta-ai/memfs-search"
    if package in read_file(letta_dir(env), "mods", "packages.json"):
        yield f"The JS mod is still installed. To remove it, run: letta mods remove {package}"
    for folder in (letta_dir(env), *agent_folders(env).values()):
        for copy in glob(join(escape(folder), "mods", "memfs-search.*[jt]s")):
            yield f"A copy of the JS mod is still installed. To remove it, delete {copy}"


def install(env: Env) -> Done:
    import py_compile

    stemmer()  # which refuses a Python without FTS5
    script, bridge, launcher = files = mod_files(env)
    for path in (bridge, launcher):
        if os.path.lexists(path) and not is_ours(path):
            raise MemfsError("not_ours", f"{path} was not written by this script.", "Move it away, and install again.")
    os.makedirs(dirname(script), exist_ok=True)
    copies = is_link(script) or not (exists(script) and os.path.samefile(script, __file__))
    if copies:
        with open(__file__, "rb") as source:
            write_file(script, decode(source.read()), 0o755)
    py_compile.compile(script)
    write_file(bridge, bridge_source(script, sys.executable, copies or owns_script(bridge)), 0o644)
    write_file(launcher, LAUNCHER.format(python=printable(sys.executable)), 0o755)
    warnings = tuple(Notice("js_mod", advice) for advice in js_mod_advice(env))
    return Done(f"Installed {', '.join(files)}. In Letta Code, run /reload.", files, warnings=warnings)


def uninstall(env: Env) -> Done:
    from glob import escape, glob

    script, bridge, launcher = mod_files(env)
    bytecode = join(dirname(script), "__pycache__")
    ours = [*filter(is_ours, (bridge, launcher)), *glob(join(escape(bytecode), "memfs_search.*.pyc"))]
    if owns_script(bridge) and os.path.lexists(script):
        ours.append(script)
    for path in ours:
        os.remove(path)
    with suppress(OSError):
        os.rmdir(bytecode)
    return Done(f"Removed {', '.join(ours)}. In Letta Code, run /reload." if ours else "Nothing was installed.", ours)


# ---- The terminal ----

PATH_COLOUR = "\x1b[1;36m{}\x1b[0m"
MATCH_COLOUR = "\x1b[1;33m{}\x1b[0m"
SHOWN_WORD = f"[{UNSPACED}]|[^\\s!-/:-@\\[-`{{-~{UNSPACED}]+[+#]*"


def say(message: str) -> None:
    emit(printable(message), sys.stderr)


class IndexProgress:
    """Silent for the first second, which is all that most indexing takes."""

    def __init__(self) -> None:
        self.files = 0
        self.next_report = 0.0

    def __call__(self) -> None:
        self.files += 1
        if time.monotonic() > self.next_report:
            if self.next_report:
                say(f"Indexing: {counted(self.files, 'file')} so far")
            self.next_report = time.monotonic() + 1


def highlighter(text: str) -> Callable[[str], str]:
    """Colours the words that share a stem with one in `text`, or start with it."""

    def stems(words: Iterable[str]) -> set[str]:
        return set(map(any_ending, tokens_of(words).values()))

    words = [word for keyword in find_keywords(text) for phrase, _ in keyword.phrases for word in phrase]
    asked = stems(words)
    prefixes = tuple(word for word in words if len(word) >= MIN_PREFIX_LETTERS)

    def paint(word: re.Match[str]) -> str:
        matches = asked & stems(chain(*split_chunk(word[0]))) or word[0].lower().startswith(prefixes)
        return MATCH_COLOUR.format(word[0]) if matches else word[0]

    return partial(re.sub, SHOWN_WORD, paint)


def terminal_style(report: Report) -> Style:
    """Paths that open from here and, unless NO_COLOR is set, the query's words in colour."""
    if not (sys.stdout.isatty() and isinstance(report, SearchReport)):
        return Style()
    folder = report.memory_dir
    with suppress(ValueError):  # on another drive
        folder = min(folder, os.path.relpath(folder), key=len)
    folder = slashed(join(folder, "")).removeprefix("./")
    if os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb":
        return Style(partial(join, folder))
    words = " ".join([report.query, *report.corrections.values()])
    return Style(lambda path: PATH_COLOUR.format(join(folder, path)), highlighter(words))


def show(report: Report, as_json: bool, is_piped: bool = False) -> None:
    """With `is_piped`, standard output holds paths or nothing."""
    if as_json:
        emit(to_json(report), sys.stdout)
        return
    is_aside = is_piped and isinstance(report, SearchReport) and not report.results
    emit(to_text(report, terminal_style(report)), sys.stderr if is_aside else sys.stdout)
    for line in warning_lines(report):
        say(line)


# ---- The command line ----

EXAMPLES = """examples:
  memfs_search.py when is the dentist
  memfs_search.py --agent Ada --path projects --since 2026-01-01 deploy
  memfs_search.py --history home address
  memfs_search.py -- rm -rf          (words after -- are never options)
  echo '{"query": "deploy", "limit": 3}' | memfs_search.py --json
  memfs_search.py --sync resolve --resolutions '[{"label": "system/persona", "resolution": "file"}]'
"""
DASH_HINT = "Put -- before words that start with a dash, or see --help."


class Options(NamedTuple):
    """A command line."""

    arguments: Json  # the tool's
    action: str = ""  # one of ACTIONS, or none for a call of the tool
    memory_dir: str | None = None
    agent: str | None = None
    json: bool = False
    absolute: bool = False
    sync: str = ""
    resolutions: str = ""

    def memory(self) -> Memory:
        """What the caller names comes before the environment."""
        if self.memory_dir is not None:
            return named_memory(self.memory_dir, "--memory-dir")
        return inherited_memory(os.environ) if self.agent is None else memory_by_id_or_name(os.environ, self.agent)


class Action(NamedTuple):
    run: Callable[[Session, Options], Report | None]
    help: str
    choices: Sequence[str] = ()  # if its flag takes a value


def in_memory(job: Callable[[Workspace, Options], Report]) -> Callable[[Session, Options], Report]:
    def run(session: Session, options: Options) -> Any:
        memory = options.memory()
        return warned(job(session.workspace(memory), options), memory.warnings)

    return run


def sync(space: Workspace, options: Options) -> Report:
    # A linked worktree has no cache, and borrows that of the main one.
    cache = space.cache or cache_dir(dirname(git_folders(space.root)[1]), space.env)
    if options.sync == "resolve":
        choices = parse_resolutions(options.resolutions)
        return sync_resolve(space.git(), choices, cache)
    return sync_status(space.git()) if options.sync == "status" else sync_diff(space.git(), cache)


ACTIONS = {
    "mcp": Action(lambda session, options: Server(session, options.memory).serve(), "serve the tool over MCP"),
    "letta": Action(lambda session, options: LettaServer(session, options.memory).serve(), argparse.SUPPRESS),
    "install": Action(lambda session, _: install(session.env), "add the tool to Letta Code"),
    "uninstall": Action(lambda session, _: uninstall(session.env), "remove it from Letta Code"),
    "qmd_setup": Action(in_memory(lambda space, _: qmd_setup(space, say)), "prepare semantic search; may download"),
    "reindex": Action(in_memory(lambda space, _: reindex(space)), "throw away this memory's cache, and index it again"),
    "sync": Action(in_memory(sync), "compare with the remote copy, or settle conflicts", ("status", "diff", "resolve")),
    "version": Action(lambda *_: Done(f"{TOOL_NAME} {VERSION}", version=VERSION), "print the version"),
    "help": Action(lambda *_: emit(build_parser().format_help().rstrip(), sys.stdout), "show this help"),
}
SHORT_FLAGS = {"limit": ["-n"], "help": ["-h"]}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise bad_arguments(f"{message[:1].upper()}{message[1:]}.", DASH_HINT)


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def build_parser() -> Parser:
    parser = Parser(
        prog=SCRIPT_NAME,
        usage="%(prog)s [options] WORDS...",
        description="Search a Letta Code agent's memory.",
        epilog=EXAMPLES,
        formatter_class=partial(argparse.RawDescriptionHelpFormatter, max_help_position=30, width=100),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )

    def add(name: str, help: str, metavar: str = "", action: str = "store", choices: Sequence[str] = ()) -> None:
        form: Json = {"action": "store_true"}
        if metavar:
            form = {"action": action, "metavar": metavar, "choices": choices or None}
        parser.add_argument(*SHORT_FLAGS.get(name, ()), flag(name), help=help, **form)

    for name, (kind, help, metavar, choices) in ARGUMENTS.items():
        add(name, help, metavar or "|".join(choices), "append" if kind in ("array", "pairs") else "store")
    add("memory_dir", "The memory folder (default: MEMORY_DIR, AGENT_ID, or the only agent)", "DIR")
    add("agent", "The agent whose memory to search", "ID_OR_NAME")
    add("absolute", "Print paths that work from any folder")
    add("json", "Answer in JSON; with no words, read arguments as JSON from standard input")
    for name, tool_action in TOOL_ACTIONS.items():
        if tool_action.help:
            add(name, tool_action.help)
    for name, (_, help, choices) in ACTIONS.items():
        add(name, help, "|".join(choices), choices=choices)
    add("resolutions", "for --sync resolve: file (local) or block (remote) for each conflict", "JSON")
    return parser


def chosen_action(given: Json, arguments: Json) -> str:
    """The one action among the flags, or none."""
    action, *others = [name for name in (*TOOL_ACTIONS, *ACTIONS) if name in given] or ["search"]
    if others:
        raise bad_arguments(f"{flag(action)} and {flag(others[0])} cannot be combined.", DASH_HINT)
    if "query" in arguments and (action in ACTIONS or not TOOL_ACTIONS[action].takes_query):
        raise bad_arguments(f"{flag(action)} takes no words.", DASH_HINT)
    if action in ACTIONS and (unused := arguments.keys() - {"format"}):
        raise bad_arguments(f"{flag(min(unused))} does not apply to {flag(action)}.", "Leave it out.")
    if ("resolutions" in given) != (given.get("sync") == "resolve"):
        raise bad_arguments("--sync resolve and --resolutions go together.", "See --help for an example.")
    return action


def read_flags(argv: Sequence[str], knows_all_options: bool) -> tuple[Json, list[str]]:
    """The options, and the words."""
    end = argv.index("--") if "--" in argv else len(argv)
    namespace, words = build_parser().parse_known_args(argv[:end])
    if knows_all_options and "help" not in namespace:
        for word in words:
            if re.fullmatch(r"-+[^\W\d_][^ ]*", word):
                raise bad_arguments(f"Unknown option {shortened(word, 60)}.", DASH_HINT)
    return vars(namespace), [*words, *argv[end + 1 :]]


def parse_command_line(argv: Sequence[str], knows_all_options: bool = True) -> Options:
    given, words = read_flags(argv, knows_all_options)
    if "help" in given:
        return Options({}, "help")
    arguments = {name: given[name] for name in ARGUMENTS if name in given}
    if words := [*filter(None, [arguments.get("query")]), *words]:
        arguments["query"] = decode(encode(" ".join(words)))  # Under LANG=C, UTF-8 arrives as stray bytes.
    action = chosen_action(given, arguments)
    if action in TOOL_ACTIONS and action in given:
        arguments["action"] = action
    settings = {name: given[name] for name in Options._fields[2:] if name in given}
    return Options(arguments, action if action in ACTIONS else "", **settings)


def slash_arguments(command: str) -> Json:
    """/memfs-search takes the command line's search options, and none that writes or picks a memory.

    Quotes group an option's value, but stay around a phrase of the query. What only looks like an option is a word.
    """
    words = re.findall(r"""(?:"[^"]*"|(?<![^\s=])'[^']*'(?!\S)|\S)+""", command) or ["--status"]
    options = parse_command_line(words, knows_all_options=False)
    if options != Options(options.arguments):
        raise bad_arguments("/memfs-search only searches.", "See /memfs-search --help.")

    def unquoted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(unquoted, value))
        return re.sub(r"""^(["'])(.*)\1$""", r"\2", value) if isinstance(value, str) else value

    arguments = {name: unquoted(value) for name, value in options.arguments.items()}
    if "query" in arguments and "exact" not in arguments:
        arguments["query"] = options.arguments["query"]
    return arguments


def slash_help() -> str:
    lines = ["/memfs-search WORDS [options], or --history, or --status. Words after -- are never options."]
    for name, argument in ARGUMENTS.items():
        usage = f"{flag(name)} {argument.metavar or '|'.join(argument.choices)}"
        lines.append(usage.ljust(32) + argument.help)
    return "\n".join(lines)


class LettaServer(Server):
    """For the bridge: one process serves many agents, so each call names its memory."""

    def serve(self) -> None:
        stemmer()  # Without FTS5 we exit before the first answer, and the bridge tries the next Python.
        super().serve()

    def result(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        find = partial(host_memory, self.session.env, params["memory"])
        if "command" not in params:
            return tool_result(self.session, lambda: params["arguments"], find, MAX_ANSWER_CHARS)
        if re.match(r"(?:(?!-- )\S+\s+)*(?:-h|--help)(?!\S)", params["command"].strip()):
            text = slash_help()
        else:
            result = tool_result(self.session, lambda: slash_arguments(params["command"]), find, MAX_ANSWER_CHARS)
            text = result["content"][0]["text"]
        return {"content": [{"text": fenced(text)}]}  # Letta renders a command's output as markdown.


def with_absolute_paths(report: ToolReport) -> ToolReport:
    if isinstance(report, StatusReport):
        return report

    def absolute(item: Item) -> Item:
        if isinstance(item, ListedCommit):
            return item._replace(paths=[slashed(join(report.memory_dir, path)) for path in item.paths])
        if isinstance(item, Result):
            item = item._replace(also=tuple(map(absolute, item.also)))
        return item._replace(path=slashed(join(report.memory_dir, item.path)))

    return report._replace(results=list(map(absolute, report.results)))


def call_tool(session: Session, options: Options, as_json: bool) -> None:
    arguments = options.arguments
    if options.json and not arguments.keys() & {"query", "action"} and sys.stdin and not sys.stdin.isatty():
        given = parse_json(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1) or b"{}", "Standard input")
        arguments = arguments | given if isinstance(given, dict) else given
    request = parse_request(arguments)._replace(format="json" if as_json else "text")
    reply = session.call(request, options.memory)
    render = to_json if as_json else to_answer

    def report_for(budget: int) -> ToolReport:
        return with_absolute_paths(reply(budget)) if options.absolute else reply(budget)

    report, _ = fit(report_for, request.max_chars, lambda report: render(report) + "\n")
    show(report, as_json, request.files_only)


def asks_for_json(argv: Sequence[str]) -> bool:
    """Read before argparse runs, so that its errors too come as JSON."""
    flags = "\0".join(takewhile("--".__ne__, argv))
    return bool(re.search(r"(?:^|\0)(?:--json|--sync(?:=[^\0]*)?|--format[=\0](?i:json))(?:\0|\Z)", flags))


def main(argv: Sequence[str]) -> int:
    as_json = asks_for_json(argv)
    session = Session(os.environ)
    session.progress = IndexProgress()
    try:
        options = parse_command_line(argv)
        if not options.action:
            call_tool(session, options, as_json)
        elif report := ACTIONS[options.action].run(session, options):
            show(report, as_json)
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        failure = as_failure(error)
        emit(failure_text(failure, as_json), sys.stdout if as_json else sys.stderr)
        return 2 if failure.code == "bad_arguments" else 1
    finally:
        session.close()
    return 0


def start() -> NoReturn:
    for ending in ENDINGS[1:]:
        signal.signal(ending, signal.default_int_handler)  # as for Ctrl-C, so that children are stopped
    for stream in filter(None, (sys.stdout, sys.stderr)):
        stream.reconfigure(encoding="utf-8", errors="replace", newline="\n")  # type: ignore[union-attr]
    # All is flushed and closed, and tearing down the interpreter would add a tenth to a search.
    os._exit(main(sys.argv[1:]))


if __name__ == "__main__":
    start()
