#!/usr/bin/env python3
# /// script
# requires-python = ">=3.9"
# dependencies = []
# ///
"""Search a Letta Code agent's memory: a folder of markdown notes, usually a git repository.

    argv | JSON | MCP | Letta -> Request -> Memory -> Notes -> Index -> Hits -> Report -> JSON | text

The files are the truth. The index is a cache that every search first checks against them.
Each section uses only those above it; a pure one does no I/O.

     1 Limits and weights          the bounds that users meet, and the numbers that ranking uses
     2 Records and the error       what flows between the sections
     3 Text (pure)                 bytes, patterns, and printing safely
     4 Finding the memory          whose memory: never a guess
     5 Paths and private files     where the cache goes; which paths are notes, and core
     6 Frontmatter (pure)          the YAML that agents write
     7 Markdown (pure)             a body to blocks, pages, sentences and passages
     8 Notes (pure)                a file's dates, fields and links
     9 Words (pure)                folding and splitting, the same for notes and queries
    10 Terms                       stemming; drafts to pages
    11 Reading files               the walk, and why a file is left out
    12 Index tables                what SQLite and FTS5 store and answer
    13 Keeping the index fresh     stamps, the lock and the seal
    14 Query                       words to weighted terms; prefixes and typos
    15 Ranking (pure)              BM25, closeness, links, fusion with vectors
    16 Snippets (pure)             the sentences that answer
    17 Child processes             time limits and cancelling
    18 QMD's model and index       a private vector index, and the only download
    19 Vector search               passages to QMD, and its answers back to hits
    20 Git                         running it safely; dates of files
    21 History                     text that commits removed
    22 Comparing with the remote   sync status and diff
    23 Resolving conflicts         the only code that changes memory
    24 Arguments (pure)            one table for the schema, the options and the checks
    25 Filters (pure)              path, exclude, where, since and until
    26 Search commands             search and history, from request to report
    27 Status and upkeep           status, reindex and QMD set-up
    28 The session                 what is kept between calls
    29 Output (pure)               a report as JSON or text
    30 The budget (pure)           a report cut to max_chars
    31 MCP server                  JSON-RPC on standard input and output
    32 Letta bridge                the JavaScript that --install writes
    33 Options (pure)              argparse
    34 Serving Letta               the bridge's calls and the slash command
    35 The terminal                colour, progress, and which stream gets what
    36 Main                        argv to an action and an exit status

A script is compiled on every run, so modules that a plain search does not need are imported where used.
"""

from __future__ import annotations

import gc

if __name__ == "__main__":
    gc.set_threshold(100_000)  # Importing and searching make many objects and almost no cycles.

import argparse
import fcntl
import json
import math
import os
import re
import sqlite3
import stat
import sys
import time
import unicodedata
import zlib
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from functools import lru_cache
from heapq import heappop, heappush
from itertools import accumulate, chain, filterfalse, groupby, islice, takewhile
from itertools import count as count_from
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn, TypeVar

if TYPE_CHECKING:
    import subprocess
    import threading

# ==== 1. Limits and weights ===========================================================================================

TOOL_NAME, VERSION = "memfs_search", "1.0.0"
IDENTITY = {"name": TOOL_NAME, "version": VERSION}  # as an MCP server, and as QMD's client
INDEX_FORMAT = 2  # Raise it when the tables or the analysis of text change.

MAX_FILE_BYTES = 16 * 2**20
MAX_REQUEST_BYTES = 2**20
MAX_HEADER_CHARS = 64_000
MAX_QUERY_CHARS = 4_000
MAX_QUERY_TERMS = 32  # A pasted paragraph is searched by its rarest words.
MAX_PHRASE_WORDS = 32
MAX_LIST_ITEMS = 100
DEFAULT_RESULTS = 8
MAX_RESULTS = 50
MAX_ANSWER_CHARS = 30_000
MAX_HISTORY_COMMITS = 5_000
MAX_HISTORY_BYTES = 32 * 2**20

SENTENCE_CHARS = 300
SNIPPET_CHARS = 600
FULL_CHARS = 6_000
PAGE_CHARS = 20_000  # Letta's default limit on a file, so nearly every note is one page.
PAGE_SLACK_CHARS = 2_000  # how far a full page runs on to reach the end of a paragraph
PAGE_BITS = 10  # A page's id is its note's id, then its number in this many bits.

CLOCK_TICK_NS = 2 * 10**9  # The coarsest file timestamps in use, FAT's.
LOCK_WAIT_SECONDS = 20
DISK_RETRY_SECONDS = 60
CHILD_SECONDS = 45
EMBED_WAIT_SECONDS = 7

# What a term of the query is worth, as a share of its rarity.
RARITY_POWER = 0.7  # Under 1, so that one rare word does not outvote all the others.
PART_WEIGHT = 0.4  # one part of an identifier, or one character of a Chinese word
EXACT_WEIGHT = 0.8  # an identifier exactly as typed
SPLIT_WEIGHT = 0.6  # an identifier's parts in order, however they are joined
PREFIX_WEIGHT = 0.3  # a longer word that starts with the query's
FILLER_WEIGHT = 0.3
STOP_WEIGHT = 0.4
STOP_BUDGET = 0.9  # All stop words together are worth at most this share of an average term.
PAIR_WEIGHT = 0.7  # two of the query's words side by side
STOP_PAIR_WEIGHT = 0.15  # the same, where one is a stop word
PHRASE_WEIGHT = 0.3  # the whole query word for word, for each of its words
PHRASE_SAMPLE = 50  # Candidates are chosen for their phrases, so a phrase is rarer than it looks among them.
DATE_WEIGHT = 2.0  # a day or a month, however it was typed
MIN_PREFIX_LETTERS = 4
MIN_TYPO_LETTERS = 6
TWO_TYPOS_LETTERS = 9
SPELLING_LETTERS = range(MIN_TYPO_LETTERS - 1, 31)  # the words that a typo can be corrected to
SHORT_QUERY_WORDS = 3  # People abbreviate in keywords, not in sentences.
PASTED_QUERY_WORDS = 40  # Unknown words in a pasted paragraph are news, not typos.

# How a note earns its score.
SATURATION = 0.4  # BM25's k1
LENGTH_PENALTY = 0.6  # BM25's b
USUAL_NOTE_CHARS = 2_500  # Fixed rather than averaged, so that all short notes count as about equally short.
ABOUT_WEIGHT = 1.1  # a term in the path, frontmatter or title
SENTENCE_WEIGHT = 0.3  # the best sentence
PASSAGE_WEIGHT = 0.6  # the best three sentences in a row, with their heading
COVERAGE_WEIGHT = 0.5  # the share of the score that depends on how much of the query is found
TYPED_FORM_BOOST = 1.1  # a short query's words as typed: universe, not only university
CORE_BOOST = 1.05
RECENCY_BOOST = 1.02  # the newest dated candidate against the oldest
INDEX_FILE_PENALTY = 0.6
INDEX_TARGET_MARGIN = 1.05  # the note that an index file's best line points to, against that file
LINK_PULL = 0.45  # how far a note that the best hit links to moves toward its score
LINK_FIT_PULL = 0.2  # and how much further, if the link stands in the sentence that matches best
PROPOSAL_ABOUT_WEIGHT = 4.0  # ABOUT_WEIGHT's counterpart where FTS5 proposes candidates
SPARE_CANDIDATES = 12  # scored beyond the limit, unless FTS5 rates them under this share of its best:
CANDIDATE_CUTOFF = 0.35

# How much of a sentence's worth passes to its neighbour in a snippet.
BOUND_CARRY = 0.9  # to what a heading, lead-in or question introduces, and within a code block
FORWARD_CARRY = 0.85
BACKWARD_CARRY = 0.7
PARAGRAPH_CARRY = 0.4
OWN_WORTH_SHARE = 0.5  # what a neighbour adds for its own matches
REPEAT_POWER = 0.4  # A word that is all over a note does not point at the answer in it.
LINK_LINE_WEIGHT = 0.3  # a line in a list of links
OPENING_BOOST = 2.0  # Asked for its very subject, a note answers in its first sentences.
OPENING_SENTENCES = 4  # The boost has halved by here.

# Hybrid mode adds this, for QMD's first hit, to a keyword score that is 1 for the best.
VECTOR_WEIGHT = 0.15
VECTOR_DOUBT_WEIGHT = 0.9  # more, by the share of the query that the best keyword hit does not hold in one sentence
VECTOR_RANK_OFFSET = 5  # The bonus has halved by this rank.

# ==== 2. Records and the error ========================================================================================

Json = dict[str, Any]
Env = Mapping[str, str]
T = TypeVar("T")


class MemfsError(Exception):
    """A failure the caller can act on. `code` is stable; `fix` is the next step."""

    def __init__(self, code: str, cause: str, fix: str) -> None:
        super().__init__(f"{cause} {fix}")
        self.code, self.cause = code, cause


class Request(NamedTuple):
    """The tool's arguments, checked, with their defaults."""

    action: str = "search"
    query: str = ""
    mode: str = "keyword"
    limit: int = DEFAULT_RESULTS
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
    warnings: Sequence[str] = ()


class Note(NamedTuple):
    """What holds for a file as a whole."""

    path: str
    fields: dict[str, list[str]]
    description: str
    dates: list[str]  # every reading of those in the path and the frontmatter
    day: str  # the first that is whole and unambiguous, else ""
    is_index: bool
    conflict: bool


class Draft(NamedTuple):
    """About PAGE_CHARS of a note's body. Pages keep a huge note cheap to score and to update."""

    note: Note
    number: int
    first_line: int  # 1-based and counting the frontmatter, as an editor shows it
    heading: str  # in force where the page starts
    blocks: list[tuple[str, str]]  # (kind, text)


class Page(NamedTuple):
    """A draft as sentences and as terms."""

    first_line: int
    heading: str
    text: str
    kinds: str  # a letter a sentence: HEADING, CODE or PROSE
    cuts: Sequence[int]  # where each sentence starts in `text`, then its length
    about: str  # terms of the path, frontmatter and title; only on a note's first page
    terms: str  # the words of every sentence, then the extra terms of every sentence
    term_cuts: Sequence[int]  # where each of those runs ends in `terms`


class Candidate(NamedTuple):
    """A page as the index returns it, with what ranking and the report need of its note."""

    id: int
    path: str
    core: bool
    description: str
    day: str
    is_index: bool
    conflict: bool
    page: Page

    @property
    def note_id(self) -> int:
        return self.id >> PAGE_BITS

    @property
    def page_number(self) -> int:
        return self.id % (1 << PAGE_BITS)


class Term(NamedTuple):
    needle: str  # as it stands in a page's terms: " red team ", or " auth" for a prefix
    weight: float
    admits: bool = False  # whether it alone makes a note a result
    needs: int = 0  # for a phrase, the bits of the terms in it


class Query(NamedTuple):
    terms: list[Term]  # weighed by their rarity in the whole memory
    hints: list[Term]  # phrases and stop words, still to be weighed by their rarity among the candidates
    quoted: list[str]  # needles of the phrases in quotes
    typed: list[str]  # a short query's words, unstemmed
    unknown: list[str]
    warnings: list[str]


class Hit(NamedTuple):
    """Term i of the query is bit i in every mask; the hints follow the terms."""

    candidate: Candidate
    counts: dict[int, int]  # bit -> occurrences in the page
    masks: dict[int, int]  # sentence -> the terms in it
    about_mask: int
    score: float = 0.0
    passage: range = range(0)  # the sentences that QMD matched


# ==== 3. Text (pure) ==================================================================================================

# Patterns are strings, compiled on first use: most runs need few of them. A look-up here is quicker than `re`'s.
regex: Callable[[str], re.Pattern[str]] = lru_cache(re.compile)
UNSAFE = "[\x00-\x08\n-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"


def decode(data: bytes) -> str:
    """A file name or git's output as text; `encode` gives the same bytes back."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def checksum(data: bytes) -> str:
    """Without hashlib, which is slow to import."""
    return f"{zlib.crc32(data):08x}{zlib.adler32(data):08x}"


def digest_of(data: bytes) -> str:
    """Tells the versions of a text apart."""
    return f"{len(data)} {checksum(data)}"


def printable(text: str) -> str:
    """One line that cannot drive a terminal: controls, direction overrides and stray bytes are spelled out."""
    return text if text.isprintable() else re.sub(UNSAFE, lambda char: ascii(char[0])[1:-1], text)


def fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence, *map(printable, text.removesuffix("\n").split("\n")), fence])


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


# ==== 4. Finding the memory ===========================================================================================


class NoMemoryError(MemfsError):
    """`tried` is the folder that status reports."""

    def __init__(self, cause: str, tried: str = "", fix: str = "Pass --memory-dir DIR or --agent ID_OR_NAME.") -> None:
        super().__init__("no_memory_dir", cause, fix)
        self.tried = tried


def home_path(env: Env, variable: str, default: str) -> str:
    return os.path.abspath(env.get(variable) or os.path.expanduser(f"~/{default}"))


def letta_dir(env: Env) -> str:
    return home_path(env, "LETTA_CONFIG_DIR", ".letta")


def agent_stores(env: Env) -> list[str]:
    """The folders that hold agents: the local backend's, then the cloud's."""
    local = env.get("LETTA_LOCAL_BACKEND_DIR") or os.path.join(letta_dir(env), "lc-local-backend")
    return [os.path.join(local, "memfs"), os.path.join(letta_dir(env), "agents")]


def agent_folders(env: Env) -> dict[str, str]:
    """Every agent's memory folder, by id."""
    folders: dict[str, str] = {}
    for store in agent_stores(env):
        for agent_id in sorted(os.listdir(store)) if os.path.isdir(store) else ():
            if os.path.isdir(folder := os.path.join(store, agent_id, "memory")):
                folders.setdefault(agent_id, folder)
    return folders


def agent_name(folder: str) -> str:
    """`user.name` in the memory's git config, read without starting git."""
    name = section = ""
    with suppress(OSError), open(os.path.join(folder, ".git", "config"), encoding="utf-8", errors="replace") as config:
        for line in config:
            key, _, value = (part.strip() for part in line.partition("="))
            if key.startswith("["):
                section = key.lower()
            elif (section, key.lower()) == ("[user]", "name"):
                name = re.sub(r'\\(.)|"', r"\1", value)
    return name


def list_agents(folders: dict[str, str]) -> str:
    return ", ".join(f"{agent_id} ({agent_name(folder) or 'no name'})" for agent_id, folder in folders.items())


def named_memory(folder: str, found_by: str) -> Memory:
    root = os.path.abspath(os.path.expanduser(folder)) if folder else ""
    if not os.path.isdir(root):
        raise NoMemoryError(f"The memory folder '{root}', from {found_by}, does not exist or is not a folder.", root)
    return Memory(root, found_by)


def agent_memory(env: Env, agent: str, found_by: str, by_name: bool = False) -> Memory:
    folders = agent_folders(env)
    if agent in folders:
        return named_memory(folders[agent], found_by)
    named = {key: path for key, path in folders.items() if by_name and agent_name(path).casefold() == agent.casefold()}
    if len(named) > 1:
        raise NoMemoryError(f"Several agents are named '{agent}': {list_agents(named)}.", fix="Pass --agent ID.")
    if not (named and agent):
        known = f" Agents here: {list_agents(folders)}." if by_name and folders else ""
        tried = os.path.join(agent_stores(env)[not agent.startswith("agent-local-")], agent, "memory")
        raise NoMemoryError(f"The agent '{agent}', from {found_by}, has no memory folder.{known}", tried)
    return named_memory(named.popitem()[1], found_by)


def find_memory(env: Env, folder: str | None, agent: str | None) -> Memory:
    """What the caller names, else what the environment names, else the machine's only agent. Never a guess."""
    if folder is not None:
        return named_memory(folder, "--memory-dir")
    if agent is not None:
        return agent_memory(env, agent, "--agent", by_name=True)
    folder_variable = next(filter(env.get, ("MEMORY_DIR", "LETTA_MEMORY_DIR")), "")
    agent_variable = next(filter(env.get, ("AGENT_ID", "LETTA_AGENT_ID")), "")
    warnings = []
    if folder_variable:
        try:
            return named_memory(env[folder_variable], folder_variable)
        except NoMemoryError as error:
            if not agent_variable:
                raise
            warnings.append(f"{folder_variable} ({error.tried}) does not exist; used {agent_variable} instead.")
    if agent_variable:
        return agent_memory(env, env[agent_variable], agent_variable)._replace(warnings=warnings)
    folders = agent_folders(env)
    if len(folders) != 1:
        found = f"several agents: {list_agents(folders)}" if folders else "no Letta agent"
        raise NoMemoryError(f"No memory was named, and this machine has {found}.")
    return named_memory(folders.popitem()[1], "the only agent on this machine")


def host_memory(env: Env, context: Json) -> Memory:
    """The memory of the agent that Letta Code is running. An inherited MEMORY_DIR may be another agent's."""
    if context.get("enabled") is False:
        raise NoMemoryError("Memory (MemFS) is off for this agent.", fix="Turn it on, and run without --stateless.")
    if context.get("memoryDir"):
        return named_memory(context["memoryDir"], "Letta Code")
    if context.get("agentId"):
        return agent_memory(env, context["agentId"], "Letta Code")
    raise NoMemoryError("Letta Code named no agent and no memory.", fix="Select an agent, or update Letta Code.")


# ==== 5. Paths and private files ======================================================================================


def outside_cache_dir(root: str, env: Env) -> str:
    name = checksum(os.fsencode(os.path.realpath(root)))
    return os.path.join(home_path(env, "XDG_CACHE_HOME", ".cache"), "memfs-search", name)


def cache_dir(root: str, env: Env) -> str:
    """Inside .git where possible: there Letta guards the cache as it guards the memory."""
    git_dir = os.path.join(root, ".git")
    return os.path.join(git_dir, "memfs-search") if os.path.isdir(git_dir) else outside_cache_dir(root, env)


def make_private_dir(path: str) -> None:
    parent = os.path.dirname(path)
    if not os.path.exists(parent):
        make_private_dir(parent)
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)


def write_file(path: str, data: bytes, mode: int = 0o600) -> None:
    """Readers see the old file or the new one, never half of it."""
    draft = os.path.join(os.path.dirname(path), f".{os.path.basename(path)}.{os.getpid()}")
    try:
        with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
            file.write(data)
        os.replace(draft, path)
    except BaseException:
        with suppress(OSError):
            os.remove(draft)
        raise


def read_file(path: str | bytes) -> bytes:
    """Empty if it cannot be read."""
    with suppress(OSError), open(path, "rb", buffering=0) as file:
        return file.read()
    return b""


def has_root_layout(root: str) -> bool:
    # On a disk that ignores case, exists() would also say yes to a note named memory.md.
    return os.path.exists(os.path.join(root, "MEMORY.md")) and "MEMORY.md" in os.listdir(root)


def is_note_name(path: str) -> bool:
    return path.lower().endswith((".md", ".markdown"))


def is_hidden(path: str) -> bool:
    return "/." in f"/{path}" or "/node_modules/" in f"/{path}/"


def is_core(path: str, root_layout: bool) -> bool:
    return is_note_name(path) and ("/" not in path if root_layout else path.startswith("system/"))


# ==== 6. Frontmatter (pure) ===========================================================================================

QUOTED = r""""(?:[^"\\]|\\.)*"|'(?:[^']|'')*'"""
YAML_KEY = r"""("[^"]{1,80}"|'[^']{1,80}'|[\w$@][\w./-]{0,80}(?: [\w./-]{1,40}){0,3}) ?:(?:[ \t]+|$)"""
YAML_ESCAPES = dict(zip("0abtnvfreN_LP", "\0\a\b\t\n\v\f\r\x1b\x85\xa0\u2028\u2029"))


def unescape_yaml(escape: re.Match[str]) -> str:
    code = escape[1]
    return chr(min(int(code[1:], 16), sys.maxunicode)) if len(code) > 1 else YAML_ESCAPES.get(code, code)


def parse_scalar(text: str) -> str:
    """A plain or quoted value whose lines are already folded."""
    quoted = text.startswith(('"', "'")) and regex(rf"(?s)({QUOTED})(?:\s+#.*)?").fullmatch(text)
    if not quoted:
        return text.partition(" # ")[0].strip()  # YAML would also cut at "see #12", which agents mean as text.
    if text[0] == "'":
        return quoted[1][1:-1].replace("''", "'")
    value = regex(r"(?s)\\(x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}|.)").sub(unescape_yaml, quoted[1][1:-1])
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def fold_lines(lines: Sequence[str], quoted: bool = False) -> str:
    """YAML's folding: a line break is a space, an empty line is a break, and indented lines keep theirs."""
    pieces: list[str] = []
    previous, blanks = "", 0
    for line in lines:
        if not line:
            blanks += 1
            continue
        if quoted and (len(previous) - len(previous.rstrip("\\"))) % 2:
            pieces[-1] = previous[:-1] + "\n" * blanks
        elif previous and (line[0] in " \t" or previous[0] in " \t"):
            pieces.append("\n" * (blanks + 1))
        else:
            pieces.append("\n" * blanks or (" " if previous else ""))
        pieces.append(line)
        previous, blanks = line, 0
    return "".join(pieces)


def parse_block_scalar(header: str, lines: list[str], key_indent: int) -> str:
    stated = [key_indent + int(char) for char in header if char.isdigit()]
    indent = min(stated or [indent_of(line) for line in lines if line.strip()] or [0])
    lines = [line[indent:] for line in lines]
    literal = "".join(line + "\n" for line in lines)
    content = literal.rstrip("\n")
    ending = literal[len(content) :] if "+" in header else "\n" if content and "-" not in header else ""
    return (content if header[0] == "|" else fold_lines(lines)) + ending


def parse_value(key: str, first: str, rest: list[str], key_indent: int) -> Iterator[tuple[str, str]]:
    """The (key, value) pairs in the text that follows a key: one, or those of a flow list or map."""
    if block := regex(r"([|>][-+1-9]{0,2})(?:\s+#.*)?").fullmatch(first):
        yield key, parse_block_scalar(block[1], rest, key_indent)
        return
    text = fold_lines([first, *(line.strip(" \t") for line in rest)], quoted=first.startswith('"'))
    flow = text if text.endswith(("]", "}")) else text.partition(" # ")[0].rstrip()
    if flow[:1] + flow[-1:] not in ("[]", "{}"):
        yield key, parse_scalar(text)
        return
    item = rf"(?:{QUOTED}|[^\s,\[\]{{}}][^,\[\]{{}}]*)"
    for name, value in re.findall(rf"""(?:["']?([\w-]{{1,80}})["']?: )?({item})""", flow):
        yield f"{key}.{name.lower()}".lstrip(".") if name else key, parse_scalar(value.strip())


def indent_of(line: str) -> int:
    return len(line) - len(line.lstrip(" \t"))


def parse_fields(lines: list[str]) -> dict[str, list[str]] | None:
    """YAML's common forms, with nested keys joined by dots. None if the lines are prose instead."""
    fields: dict[str, list[str]] = {}
    parents: list[tuple[int, str]] = []
    number = 0
    while number < len(lines):
        line, number = lines[number].rstrip(" \t"), number + 1
        content = line.lstrip(" \t")
        if not content or content[0] == "#":
            continue
        content = regex(r"^(?:-(?: +|$))+").sub("", content) if content[0] == "-" else content
        column, in_list = len(line) - len(content), len(content) + indent_of(line) < len(line)
        while parents and parents[-1][0] >= column:
            parents.pop()
        key_indent, key = parents[-1] if parents else (0, "")
        if named := regex(YAML_KEY).match(content):
            key_indent, key = column, (key + "." + named[1].strip("\"'").lower()).lstrip(".")
            content = content[named.end() :]
        elif not parents:
            return None
        elif in_list:
            key_indent = indent_of(line)
        if named and content.partition(" ")[0] in ("", "#"):
            parents.append((column, key))
            continue
        start, number = number, end_of_value(lines, number, key_indent)
        for name, value in parse_value(key, content, lines[start:number], key_indent):
            fields.setdefault(name, []).append(value)
    return fields


def end_of_value(lines: list[str], start: int, key_indent: int) -> int:
    """A value runs on through indented lines and, as people write it, through unindented ones that hold no key."""
    for number in range(start, len(lines)):
        line = lines[number]
        if line.strip() and indent_of(line) <= key_indent:
            starts_anew = line.lstrip()[0] in "-#" or regex(YAML_KEY).match(line.lstrip())
            if starts_anew or not lines[number - 1].strip():
                return number
    return len(lines)


def split_frontmatter(text: str) -> tuple[dict[str, list[str]], int]:
    """The fields, and where the body starts. A header that is unclosed or is prose stays in the body."""
    if opening := regex(r"\s*---[ \t]*\n").match(text):
        start = opening.end()
        closer = regex(r"\n(?:---|\.\.\.)[ \t]*(?:\n|\Z)").search(text, start - 1, start + MAX_HEADER_CHARS)
        if closer:
            header = text[start : closer.start()]
            fields = parse_fields(header.split("\n"))
            if fields is not None and (":" in header or not header.strip()):
                return fields, closer.end()
    return {}, 0


# ==== 7. Markdown (pure) ==============================================================================================

BLOCK_LINE = r"\n(?:(#{1,6})[ \t]|[ \t]{0,12}(```+|~~~+))(.*)"
SENTENCE_END = (
    r"[.!?\n。！？।](?:(?<=\n)(?![ \t]{0,8}[a-z(`])\n*"  # a line end, unless the sentence is only wrapped there
    r"""|(?<=[.!?])(?<!\n\d\.)["')*]{0,2}(?: {1,2}(?![a-z \n])|\n+)"""
    r"|(?<=[。！？।])\n*)"
)
LINE_END = r"\n+"
HEADING, CODE, PROSE = "h", "c", "p"


def cut_blocks(body: str) -> Iterator[tuple[str, str]]:
    """The body as (kind, text) runs. Inside a code fence nothing is a heading."""
    start, fence = 0, ""
    for line in regex(BLOCK_LINE).finditer("\n" + body):
        hashes, mark, rest = line.groups()
        if fence and not (mark and mark.startswith(fence) and not rest.strip()):
            continue
        if fence:
            yield CODE, body[start : line.end()]
            start, fence = line.end(), ""
        elif hashes:
            yield PROSE, body[start : line.start()]
            yield HEADING, body[line.start() : line.end()]
            start = line.end()
        elif "`" not in rest:
            yield PROSE, body[start : line.start()]
            start, fence = line.start(), mark
    yield CODE if fence else PROSE, body[start:]


def clean_cut(text: str, start: int, limit: int) -> int:
    """The last place up to `limit` that splits no word or, failing that, no character."""
    if (space := max(text.rfind(" ", start, limit), text.rfind("\n", start, limit))) > (start + limit) // 2:
        return space + 1
    whole_characters = limit
    for cut in range(limit, max(start, limit - 60), -1):
        before, after = text[cut - 1], text[cut]
        if not before.isalnum() and before.isascii() and after.isalnum():
            return cut
        is_modifier = "\U0001f1e6" <= after <= "\U0001f1ff" or "\U0001f3fb" <= after <= "\U0001f3ff"
        if cut == whole_characters and (is_modifier or "\u200d" in before + after or is_mark(after)):
            whole_characters -= 1
    return whole_characters if whole_characters > start else limit


def shortened(text: str, size: int) -> str:
    return text if len(text) <= size else text[: clean_cut(text, 0, size - 1)].rstrip() + "…" if size > 1 else ""


def is_mark(char: str) -> bool:
    return unicodedata.category(char)[0] == "M"


def cut_sentences(text: str, boundary: str = SENTENCE_END) -> list[str]:
    """Pieces of at most SENTENCE_CHARS that add up to `text`."""
    sentences, start = [], 0
    for end in [*map(re.Match.end, regex(boundary).finditer(text, 1)), len(text)]:
        while start < end:
            cut = end if end - start <= SENTENCE_CHARS else clean_cut(text, start, start + SENTENCE_CHARS)
            sentences.append(text[start:cut])
            start = cut
    return sentences


def page_end(text: str, full_at: int) -> int:
    """A paragraph's end if one is near, since most edits above it then leave the pages below as they were."""
    if len(text) <= full_at + PAGE_SLACK_CHARS:
        return len(text)
    for boundary in ("\n\n+", SENTENCE_END):
        if found := regex(boundary).search(text, full_at, full_at + PAGE_SLACK_CHARS):
            return found.end()
    return clean_cut(text, full_at, full_at + PAGE_SLACK_CHARS)


def cut_pages(note: Note, body: str, first_line: int) -> Iterator[Draft]:
    """Even an empty body has one page."""
    draft, room, heading = Draft(note, 0, first_line, "", []), PAGE_CHARS, ""
    for kind, block in cut_blocks(body) if is_note_name(note.path) else [(CODE, body)]:
        start = 0
        while start < len(block):
            if room <= 0:
                yield draft
                first_line += sum(text.count("\n") for _, text in draft.blocks)
                draft, room = Draft(note, draft.number + 1, first_line, heading_text(heading), []), PAGE_CHARS
            end = page_end(block, start + room)
            draft.blocks.append((kind, block[start:end]))
            start, room = end, room - (end - start)
        heading = block if kind == HEADING else heading
    yield draft


def sentences_of(draft: Draft) -> tuple[str, list[str]]:
    """The kind of each sentence, and the sentences."""
    kinds, sentences = "", []
    for kind, block in draft.blocks:
        pieces = cut_sentences(block, SENTENCE_END if kind == PROSE else LINE_END)
        kinds += kind * len(pieces)
        sentences += pieces
    return kinds, sentences


def span_text(page: Page, start: int, stop: int) -> str:
    return page.text[page.cuts[start] : page.cuts[stop]]


def heading_text(line: str) -> str:
    heading = line[:SENTENCE_CHARS].lstrip("#").strip()
    return heading.rstrip("#").rstrip() if heading.rstrip("#").endswith(" ") else heading


def heading_of(page: Page, sentence: int) -> str:
    at = page.kinds.rfind(HEADING, 0, sentence + 1)
    return page.heading if at < 0 else heading_text(span_text(page, at, at + 1))


def line_of(page: Page, sentence: int) -> int:
    text = span_text(page, sentence, min(sentence + 1, len(page.kinds)))
    return page.first_line + page.text.count("\n", 0, page.cuts[sentence] + len(text) - len(text.lstrip()))


def cut_passages(page: Page) -> Iterator[range]:
    """Runs of sentences that fit a snippet. They end with a section or paragraph, so an edit changes few of them."""
    start, has_text = 0, False
    for stop in range(1, len(page.kinds)):
        size = page.cuts[stop] - page.cuts[start]
        has_text = has_text or (page.kinds[stop - 1] != HEADING and not span_text(page, stop - 1, stop).isspace())
        new_section = page.kinds[stop] == HEADING and has_text
        new_paragraph = page.text.endswith("\n\n", 0, page.cuts[stop]) and size > SNIPPET_CHARS * 2 // 3
        if new_section or new_paragraph or page.cuts[stop + 1] - page.cuts[start] > SNIPPET_CHARS:
            yield range(start, stop)
            start, has_text = stop, False
    yield range(start, len(page.kinds))


# ==== 8. Notes (pure) =================================================================================================

LINK = r"\]\(<?([^()\[\]<>#\n]{1,300})|\[\[([^\[\]|#\n]{1,300})"
MONTHS = "january february march april may june july august september october november december".split()
NUMERIC_DATE = r"(?<!\d)(?:((?:19|20)\d\d)([-_./ ]?)(\d\d?)\2(\d\d?)|(\d\d?)([-_./])(\d\d?)\6((?:19|20)\d\d))(?!\d)"
SHORT_MONTH = "jan|feb|ma[ry]|apr|ju[nl]|aug|sep|oct|nov|dec"
SPOKEN_DATE = (
    rf"(?<![a-z\d])(?:(\d\d?)(?:st|nd|rd|th)?[-_ .]{{0,2}}(?:of )?)?({SHORT_MONTH})"
    r"([a-z]*)(?:[-_ .]{0,2}(\d\d?)(?:st|nd|rd|th)?(?!\d))?(?:[-_ .,]{0,2}((?:19|20)\d\d))?"
)


def find_dates(text: str) -> list[str]:
    """Every date in `text` as ISO, "x" standing for a missing year. 03/04/2026 gives both of its readings."""
    if not regex(r"\d").search(text):
        return []
    if not text.isascii():
        text = regex(r"[年月년월] ?").sub("-", text)
    found: list[tuple[str, int, int]] = []
    for date in regex(NUMERIC_DATE).finditer(text):
        year, separator, month, day, first, _, second, last_year = date.groups()
        if last_year:
            found += [(last_year, int(second), int(first)), (last_year, int(first), int(second))]
        elif separator or len(date[0]) == len("20260314"):
            found.append((year, int(month), int(day)))
    found = [date for date in found if date[2]]
    for before, short, rest, after, year in regex(SPOKEN_DATE).findall(text.lower()):
        if before or after or year:
            months = [number for number, name in enumerate(MONTHS, 1) if name.startswith(short + rest)]
            found += [(year or "x", number, int(before or after or 0)) for number in months]
    dates = (f"{year}-{month:02}-{day:02}" for year, month, day in found if 1 <= month <= 12 and day <= 31)
    return list(dict.fromkeys(date.removesuffix("-00") for date in dates))


def is_whole_date(date: str) -> bool:
    return len(date) == len("2026-03-14")


def month_of(date: str) -> str:
    return date.rpartition("-")[0]


def caseless(text: str) -> str:
    return text.lower() if text.isascii() else unicodedata.normalize("NFC", text[:MAX_QUERY_CHARS]).casefold()


def fact(key: str, value: str) -> str:
    """A field between control characters, so that `where` is a substring test. metadata.type also matches as type."""
    return "\1" + caseless(key.strip()).replace(".", "\1") + "\2" + caseless(value.strip()) + "\3"


def has_field(facts: str, key: str) -> bool:
    """At the top level, not nested."""
    return f"\3\1{key}\2" in f"\3{facts}"


def fact_values(facts: str) -> str:
    return " ".join(entry.partition("\2")[2] for entry in facts.split("\3"))


def facts_of(note: Note) -> str:
    return "".join([fact(key, value) for key, values in note.fields.items() for value in values])


def link_targets(text: str) -> list[str]:
    if "](" not in text and "[[" not in text:
        return []
    targets = ((inline.partition(' "')[0] or wiki).strip() for inline, wiki in regex(LINK).findall(text))
    return [target.replace("%20", " ") for target in targets if target and "://" not in target]


def is_list_of_links(path: str, body: str) -> bool:
    links = body.count("](") + body.count("[[")
    if links and path.rpartition("/")[2] == "MEMORY.md":
        return True
    if links < 2:
        return False
    lines = [line for line in body.split("\n") if line and line[0] != "#"]
    pointers = (line for line in lines if line.lstrip().startswith(("-", "*", "|", "[")) and link_targets(line))
    return links > len(lines) / 2 and len(list(pointers)) > len(lines) / 2


def parse_note(path: str, text: str) -> tuple[Note, int]:
    """The note, and where its body starts."""
    fields, body_start = split_frontmatter(text) if is_note_name(path) else ({}, 0)
    readings = [find_dates(source) for source in (path, *fields.get("date", ())[:1])]
    whole = [[date for date in dates if is_whole_date(date)] for dates in readings]
    dates, day = sum(readings, []), next((days[0] for days in whole if len(days) == 1), "")
    is_index = "[" in text and is_list_of_links(path, text[body_start : body_start + PAGE_CHARS])
    conflict = "<<<<<<<" in text and all(regex(f"(?m)^{mark}{{7}}(?: |$)").search(text) for mark in "<>")
    return Note(path, fields, ", ".join(fields.get("description", ())), dates, day, is_index, conflict), body_start


# ==== 9. Words (pure) =================================================================================================

STOP_WORDS = frozenset(
    """a about after again all also am an and any are arent as at be because been before being between both but by can
    cant could couldnt did didnt do does doesnt doing dont during each for from had has have having he her here hers him
    his how i if in into is isnt it its just many may me might more most much my no nor not of on once only or other our
    ours out over she should shouldnt so some such than that the their theirs them then there these they this those
    through to too until up us very was wasnt we were what when where which while who whom whose why will with wont
    would you your yours""".split()
)
EVERYWHERE = frozenset("a and for i in is it of on that the to with".split())  # not worth looking for
# How people ask, rather than what they ask about.
FILLER_WORDS = frozenset(
    "anything know kind mention please recall remember said say something tell thing things".split()
)

# Scripts written without spaces, and how many of their characters in a row are about one word.
UNSPACED = (
    ("\u0e00", "\u0eff", 3),  # Thai, Lao
    ("\u1000", "\u109f", 3),  # Myanmar
    ("\u1780", "\u17ff", 3),  # Khmer
    ("\u3040", "\u30ff", 3),  # kana
    ("\u3400", "\u9fff", 2),  # Han
    ("\uac00", "\ud7af", 2),  # Hangul, whose particles join the word
    ("\U00020000", "\U0003ffff", 2),  # more Han
)
# Accents, Hebrew and Arabic vowel points, variation selectors and skin tones: people type words without them.
OPTIONAL_MARKS = (
    ("\u0300", "\u036f"),
    ("\u0591", "\u05bd"),
    ("\u05c1", "\u05c2"),
    ("\u064b", "\u065f"),
    ("\u20d0", "\u20ff"),
    ("\ufe00", "\ufe0f"),
    ("\U0001f3fb", "\U0001f3ff"),
)
PLAIN_FORMS = dict(zip("’‘ʼ‐‑−øØłŁđĐıæÆœŒ", [*"'''---oOlLdDi", "ae", "Ae", "oe", "Oe"]))
LETTER = r"[^\x00-/:-@\[-`{-\x7f]"  # After `fold`, all that is not ASCII is a letter.
LETTERS = LETTER + "+"
COMPOUND = rf"((?<!{LETTER})(?:--?|[.#@$]))?({LETTER}+(?:[-_./:@'&]{{1,3}}{LETTER}+)*)(\+\+|#(?!{LETTER}))?"
CONTRACTION = rf"(?i)'(?:s|re|ve|ll|d|m)(?!{LETTER})|(?<=n)'(?=t)"
COLOUR_CODE = r"\x1b\[[\d;]{0,40}[A-Za-z]"  # as in pasted logs
GROUPED_NUMBER = r"\b\d{1,3}(?:,\d{3}){1,5}\b"
CAMEL_PART = r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+"
WRAPPING = "\"'`*_,;:!?()[]{}<>|"


def gram_size(char: str) -> int:
    """0 for a script that has spaces."""
    return next((size for low, high, size in UNSPACED if low <= char <= high), 0) if char >= UNSPACED[0][0] else 0


class CharacterFolds(dict[int, str]):
    """A table for `str.translate`, filled as characters are met."""

    def __missing__(self, code: int) -> str:
        char = chr(code)
        category = unicodedata.category(char)
        if char.isascii() or char in PLAIN_FORMS:
            folded = PLAIN_FORMS.get(char, char)
        elif (category == "Cf" and char != "\u200b") or any(low <= char <= high for low, high in OPTIONAL_MARKS):
            folded = ""
        elif category in ("So", "Sc", "Cn") and char != "\ufffd":  # Cn: an emoji newer than this Python
            folded = f" {char} "
        elif category[0] not in "LMN":
            folded = " "
        elif gram_size(char):
            folded = f" {char} "
        elif (plain := unicodedata.normalize("NFKD", char)) != char:
            folded = plain.translate(self)
        else:
            folded = char
        self[code] = folded
        return folded


FOLDS = CharacterFolds()


def fold(text: str) -> str:
    """Without accents, and with spaces around each emoji and each character of an unspaced script."""
    if text.isascii():
        return text
    return unicodedata.normalize("NFKC", text.replace("™", " ")).translate(FOLDS)


def camel_parts(word: str) -> list[str]:
    """parseLabel, HTTPServer and sha256 have parts; a word or a hash has none."""
    if word.isdigit() or (word.isalpha() and (word[1:].islower() or word.isupper())) or not word.isascii():
        return []
    parts: list[str] = regex(CAMEL_PART).findall(word)
    is_hash = sum(map(str.isdigit, parts)) > 1 or (len(parts) > 2 and (word.islower() or word.isupper()))
    return [] if is_hash or len(parts) < 2 else [part.lower() for part in parts]


def split_chunk(chunk: str) -> tuple[list[str], list[str]]:
    """The words in a run of non-spaces, and its extra terms: identifiers as a whole, and camelCase in parts."""
    bare = chunk.lstrip(WRAPPING).rstrip(WRAPPING + ".").removesuffix("'s")
    if bare.isascii() and (bare.isalpha() and (bare.islower() or bare.istitle() or bare.isupper()) or bare.isdigit()):
        return [bare.lower()], []
    text = fold(regex(COLOUR_CODE).sub("", chunk) if "\x1b" in chunk else chunk)
    if "'" in text:
        text = regex(CONTRACTION).sub("", text)
    words: list[str] = []
    extras = [number.replace(",", "") for number in regex(GROUPED_NUMBER).findall(text)] if "," in bare else []
    for sigil, compound, suffix in regex(COMPOUND).findall(text):
        if compound[0] in "vV" and compound[1:2].isdigit() and "." in compound:
            compound = compound[1:]
        pieces = [compound] if compound.isalnum() else regex(LETTERS).findall(compound)
        pieces[-1] += suffix
        for piece in pieces:
            words.append(piece.casefold())
            if parts := camel_parts(piece):
                extras += [*parts, "^".join(parts)]  # The last tells parseLabel from parse_label.
        if sigil or len(pieces) > 1:
            whole = (sigil + compound + suffix).casefold()
            extras.append(whole)
            if "/" in whole:
                extras += [segment for segment in whole.split("/") if "." in segment]
            elif len(pieces) > 1 and not sigil and compound[0].isalpha():
                extras.append("".join(pieces).casefold())  # e-mail is also email
    return words, extras


def words_of(text: str) -> list[str]:
    return [word for chunk in text.split() for word in split_chunk(chunk)[0]]


def holds_word(text: str, word: str) -> bool:
    around = text.split(word)
    return any(not (before[-1:].isalnum() or after[:1].isalnum()) for before, after in zip(around, around[1:]))


def within_edits(first: str, second: str, edits: int) -> bool:
    """Whether so many insertions, deletions, changes or swaps of neighbours turn one word into the other."""
    if first == second or not edits or abs(len(first) - len(second)) > edits:
        return first == second
    while first and first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    rests = [(first[1:], second), (first, second[1:]), (first[1:], second[1:])]
    if first[:2] == second[1::-1]:
        rests.append((first[2:], second[2:]))
    return any(within_edits(*rest, edits - 1) for rest in rests)


# ==== 10. Terms =======================================================================================================

BREAK, ASIDE = "\0", "\1"  # Markers for analysing many sentences in one pass; no term holds either.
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


def date_terms(date: str) -> list[str]:
    """What a dated note can be asked for by: its day, its month, and its day in any year."""
    return [date, month_of(date), f"x{date[4:]}"] if is_whole_date(date) else [date]


def about_sentences(note: Note, title: str) -> list[str]:
    """What says what a note is about. Frontmatter keys do not."""
    name = note.path.rpartition(".")[0] if is_note_name(note.path) else note.path
    parts = [name, title, *(value for values in note.fields.values() for value in values)]
    for date in note.dates:
        _, month, *day = date.split("-")
        parts += [*date_terms(date), MONTHS[int(month) - 1], *(number.lstrip("0") for number in day)]
    return cut_sentences("\n".join(parts).replace(BREAK, " "), LINE_END)


class Stemmer:
    """FTS5's Porter stemmer, which can only be reached by indexing words and reading the index."""

    def __init__(self) -> None:
        self.db = sqlite3.connect(":memory:", isolation_level=None)
        try:
            self.db.execute(
                "CREATE VIRTUAL TABLE words USING fts5(text, content='', columnsize=0, tokenize='porter ascii')"
            )
        except sqlite3.OperationalError as error:
            fix = "Use a Python from python.org, Homebrew or your Linux distribution."
            raise MemfsError("no_fts5", f"This Python's SQLite has no FTS5 ({error}).", fix) from None
        self.db.execute("CREATE VIRTUAL TABLE stems USING fts5vocab(words, instance)")

    def stems(self, words: Iterable[str]) -> dict[str, str]:
        stems = {word: word for word in words}
        if english := [word for word in stems if word.isalpha() and word.isascii() and word not in STOP_WORDS]:
            self.db.execute("BEGIN")
            try:
                regular = " ".join(map(IRREGULAR_FORMS.get, english, english))
                self.db.execute("INSERT INTO words (rowid, text) VALUES (1, ?)", [regular])
                for place, stem in self.db.execute("SELECT offset, term FROM stems").fetchall():
                    stems[english[place]] = stem + "e" if stem in STOP_WORDS else stem  # "used" is not "us"
            finally:
                self.db.rollback()
        return stems


class Analyser:
    """Turns text into terms. Each distinct chunk, or run of non-spaces, is analysed once: that makes indexing quick."""

    def __init__(self, stemmer: Stemmer) -> None:
        self.stemmer = stemmer
        self.forget()

    def forget(self) -> None:
        self.stems: dict[str, str] = {}  # only of words that are all letters; any other is its own stem
        self.numbers = defaultdict[str, int](count_from(1).__next__, {BREAK: 0})  # of chunks, as they are met
        self.terms = [f"{BREAK}{ASIDE}{BREAK}{ASIDE}"]  # by number: a chunk's words, then any extras between ASIDEs

    def size(self) -> int:
        return len(self.terms) + len(self.stems)

    def number(self, sentences: Sequence[str]) -> list[int]:
        """The number of each chunk. New chunks get the next numbers, and wait for `learn`."""
        return list(map(self.numbers.__getitem__, f" {BREAK} ".join(sentences).split()))

    def learn(self) -> None:
        new = list(map(split_chunk, islice(reversed(self.numbers), len(self.numbers) - len(self.terms))))
        self.stems |= self.stemmer.stems(filter(str.isalpha, set(chain(*chain(*new))).difference(self.stems)))
        stem = self.stems.get
        for words, extras in reversed(new):
            if len(words) == 1 and not extras:  # nearly all
                self.terms.append(stem(words[0], words[0]) + " ")
            else:
                terms = " ".join([*map(stem, words, words), ""])
                self.terms.append(f"{terms}{ASIDE}{' '.join(map(stem, extras, extras))} {ASIDE}" if extras else terms)

    def runs(self, numbers: list[int]) -> tuple[list[str], list[str]]:
        """The words of each numbered sentence, and the extras of each. A space follows every term."""
        if len(self.terms) < len(self.numbers):
            self.learn()
        pieces = "".join(itemgetter(*numbers)(self.terms) if numbers else ()).split(ASIDE)
        return "".join(pieces[::2]).split(BREAK), "".join(pieces[1::2]).split(BREAK)

    def needle(self, text: str) -> str:
        """The words of `text` as they would stand in a page's terms."""
        return " " + self.runs(self.number([text]))[0][0]

    def pages(self, drafts: Iterable[Draft]) -> Iterator[Page]:
        """All are numbered before any is learnt, since each visit to the stemmer has a price."""
        numbered = []
        for draft in drafts:
            kinds, sentences = sentences_of(draft)
            title = sentences[kinds.index(HEADING)] if HEADING in kinds[:2] else ""
            about = [] if draft.number else about_sentences(draft.note, title)
            numbered.append((draft, kinds, sentences, self.number(sentences + about)))
        for draft, kinds, sentences, numbers in numbered:
            (words, extras), count = self.runs(numbers), len(sentences)
            own, about = words[:count] + extras[:count], words[count:] + extras[count:]
            cuts, term_cuts = [0, *accumulate(map(len, sentences))], list(accumulate(map(len, own)))
            text, about_terms, terms = "".join(sentences), " " + "".join(about), " " + "".join(own)
            yield Page(draft.first_line, draft.heading, text, kinds, cuts, about_terms, terms, term_cuts)


# ==== 11. Reading files ===============================================================================================

# No program can set a file's ctime back, so an edit that keeps size and mtime still changes its stamp.
stamp_of = attrgetter("st_mode", "st_size", "st_mtime_ns", "st_ctime_ns", "st_ino")
Stamp = tuple[int, int, int, int, int]
DOT, NOT_MEMORY = ord("."), b"node_modules"


def list_folder(path: bytes) -> dict[bytes, Stamp]:
    """On a large memory this loop is most of a search."""
    stamps, lstat = {}, os.lstat
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        for name in os.listdir(path):
            if name[0] != DOT:
                try:
                    stamps[name] = stamp_of(lstat(name, dir_fd=descriptor))
                except FileNotFoundError:
                    continue
    finally:
        os.close(descriptor)
    stamps.pop(NOT_MEMORY, None)
    return stamps


def link_problem(root: bytes, path: bytes, assets: bool) -> str:
    """Why a symlink is worth a warning. None is followed, but most that stay inside lose nothing by that."""
    link, real_root = os.path.join(root, path), os.path.realpath(root)
    wanted = assets or is_note_name(decode(path))
    try:
        is_folder = stat.S_ISDIR(os.stat(link).st_mode)
    except OSError as error:
        return f"a broken symlink: {error.strerror}" if wanted or os.path.islink(os.path.realpath(link)) else ""
    target = decode(os.path.relpath(os.path.realpath(link), real_root))
    if not (is_folder or wanted):
        return ""
    if target.partition("/")[0] == "..":
        return "a symlink that leads out of the memory"
    if target == "." or decode(path).startswith(target + "/"):
        return "a symlink loop"
    searched = not is_hidden(target) and (is_folder or assets or is_note_name(target))
    return "" if searched else "a symlink to a file that is not memory"


def walk(root: bytes, assets: bool, skipped: dict[str, str]) -> Iterator[tuple[bytes, dict[bytes, Stamp]]]:
    """Each folder ("" or ending in "/") with the stamps of its files. What cannot be entered goes into `skipped`."""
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
                skipped[decode(folder)] = f"an unreadable folder: {error.strerror}"
            continue
        for name in [name for name, stamp in stamps.items() if stamp[0] & 0o170000 != 0o100000]:  # S_ISREG, inline
            mode, path = stamps.pop(name)[0], folder + name
            if stat.S_ISDIR(mode):
                pending.append(path + b"/")
            elif stat.S_ISLNK(mode):
                if problem := link_problem(root, path, assets):
                    skipped[decode(path)] = problem
            elif assets or is_note_name(decode(name)):
                skipped[decode(path)] = "not a regular file"
        yield folder, stamps


def read_note(path: bytes) -> bytes | None:
    """None if it is too large. The flags hold even if a link or a FIFO has just taken the file's place."""
    with open(path, "rb", opener=lambda name, flags: os.open(name, flags | os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
        size = os.fstat(file.fileno()).st_size
        return file.read(size) if size <= MAX_FILE_BYTES else None


def note_text(path: str, data: bytes | None) -> tuple[str | None, str]:
    """A file's text, or None if it is left out, and what is wrong with it. Binary assets are found by name."""
    if data is None:
        cause = f"over {MAX_FILE_BYTES >> 20} MB"
        return (None, cause) if is_note_name(path) else ("", f"{cause}, so found by name only")
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data:
        return (None, "binary or UTF-16; save it as UTF-8") if is_note_name(path) else ("", "")
    text = data.decode("utf-8", "replace").removeprefix("\ufeff")
    damaged = "\ufffd" in text and text.count("\ufffd") > data.count("\ufffd".encode())
    if "\r" in text:
        text = text.replace("\r\n", "\n").replace("\r", "\n")
    return text, "holds bytes that are not UTF-8; save it as UTF-8" if damaged else ""


# ==== 12. Index tables ================================================================================================

MAX_REMEMBERED_CHUNKS = 100_000
KEPT_CHUNKS = 20_000  # between searches, so that most words of an edited note are known
PAGES_AT_ONCE, CHARS_AT_ONCE = 64, 200_000  # analysed together
SPELLINGS_AT_ONCE = 50  # A statement for each word is slower, and a very long one is slow to prepare.
LAYOUT_BITS = {False: 1, True: 2}  # `core_in` has one for each layout, since that can change without the note
SCHEMA = """
    CREATE TABLE folders (path BLOB PRIMARY KEY, signature) WITHOUT ROWID;
    CREATE TABLE notes (
        id INTEGER PRIMARY KEY, path, folder, name, stamp, digest, problem, skipped,
        core_in, day, is_index, conflict, description, facts);
    CREATE INDEX notes_by_folder ON notes (folder);
    CREATE INDEX notes_by_name ON notes (name);
    CREATE INDEX notes_with_problems ON notes (path) WHERE problem != '';
    CREATE TABLE pages (
        id INTEGER PRIMARY KEY, digest, first_line, heading, text, kinds, cuts, about, terms, term_cuts);
    CREATE TABLE spellings (word PRIMARY KEY, ending) WITHOUT ROWID;
    CREATE INDEX spellings_by_ending ON spellings (ending);
    CREATE VIRTUAL TABLE fts USING fts5(about, terms, content='', tokenize="ascii tokenchars '-_./:@''&#$+^'");
    INSERT INTO fts (fts, rank) VALUES ('hashsize', 8000000);  -- bytes gathered before a write: fewer segments to merge
"""


def fts_literal(needle: str) -> str:
    # Unquoted, FTS5 takes node-gyp for a column filter and c++ for bad syntax.
    return '"' + needle.replace('"', '""') + ('"' if needle.endswith(" ") else '"*')


def file_uri(path: str) -> str:
    return "file:%" + os.fsencode(os.path.abspath(path)).hex("%")


def folder_of(path: str) -> bytes:
    """As the walk names it: empty, or ending in a slash."""
    return encode(path[: path.rfind("/") + 1])


def link_name(path: str) -> bytes:
    """What a link can name a note by, without its folder."""
    name = path.rpartition("/")[2].lower()
    return encode(name.rpartition(".")[0] if is_note_name(name) else name)


class Tables:
    """Notes and their pages in one SQLite database."""

    def __init__(self, stemmer: Stemmer, uri: str = ":memory:", fresh: bool = True) -> None:
        self.db = sqlite3.connect(uri, isolation_level=None, uri=True)
        self.analyser = Analyser(stemmer)
        self.root_layout = False
        self.waiting: list[tuple[int, str, Draft]] = []  # a page's id and digest, until it is analysed
        self.waiting_chars = self.saved_words = 0
        # The seal stands in for SQLite's journal, and for its check before each statement that nobody else has written.
        for setting in ("journal_mode=OFF", "synchronous=OFF", "locking_mode=EXCLUSIVE", "temp_store=MEMORY"):
            self.db.execute(f"PRAGMA {setting}")
        if fresh:
            self.db.executescript(f"PRAGMA page_size=16384; BEGIN; {SCHEMA} COMMIT;")

    def value(self, sql: str, *parameters: object) -> Any:
        return self.db.execute(sql, parameters).fetchone()[0]

    def store(self, path: str, text: str | None, problem: str = "", old_id: int | None = None) -> int:
        """Add a file, or replace the one at `old_id`, and return its id. It can be found after `commit`."""
        note, body_start = parse_note(path, text or "")
        core_in = sum([bit for root_layout, bit in LAYOUT_BITS.items() if is_core(path, root_layout)])
        names = (old_id, encode(path), folder_of(path), link_name(path))
        traits = (core_in, note.day, note.is_index, note.conflict, note.description, facts_of(note))
        sql = "INSERT OR REPLACE INTO notes VALUES (?, ?, ?, ?, NULL, NULL, ?, ?, ?, ?, ?, ?, ?, ?)"
        note_id = self.db.execute(sql, (*names, problem, text is None, *traits)).lastrowid
        assert note_id is not None
        old_digests = self.page_digests(old_id) if old_id else {}
        if text is not None:
            for draft in cut_pages(note, text[body_start:], 1 + text.count("\n", 0, body_start)):
                page_id = (note_id << PAGE_BITS) + draft.number
                self.store_page(page_id, draft, old_digests.pop(page_id, None))
        self.remove_pages(old_digests)
        return note_id

    def store_page(self, page_id: int, draft: Draft, old_digest: str | None) -> None:
        """An unchanged page only moves. The first never counts as such, since it holds the frontmatter's terms."""
        source = BREAK.join(chain([draft.heading], *draft.blocks))
        digest = digest_of(encode(source)) if draft.number else ""
        if digest and digest == old_digest:
            sql = "UPDATE pages SET first_line = ?1 WHERE id = ?2 AND first_line != ?1"
            self.db.execute(sql, (draft.first_line, page_id))
            return
        if old_digest is not None:
            self.remove_pages([page_id])
        self.waiting.append((page_id, digest, draft))
        self.waiting_chars += len(source)
        if self.waiting_chars > CHARS_AT_ONCE or len(self.waiting) > PAGES_AT_ONCE:
            self.flush()

    def flush(self) -> None:
        from array import array

        batch, self.waiting, self.waiting_chars = self.waiting, [], 0
        for (page_id, digest, _), page in zip(batch, self.analyser.pages(draft for _, _, draft in batch)):
            row = (page_id, digest, *page._replace(cuts=array("I", page.cuts), term_cuts=array("I", page.term_cuts)))
            self.db.execute("INSERT INTO pages VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
            self.db.execute("INSERT INTO fts (rowid, about, terms) VALUES (?, ?, ?)", (page_id, page.about, page.terms))
        if self.analyser.size() > MAX_REMEMBERED_CHUNKS:
            self.save_spellings()

    def commit(self) -> None:
        self.flush()
        self.save_spellings()
        self.db.commit()

    def save_spellings(self) -> None:
        """Keep the analyser's new words for correcting typos. Words outlive their notes here."""
        new = islice(reversed(self.analyser.stems), len(self.analyser.stems) - self.saved_words)
        words = sorted([word for word in new if len(word) in SPELLING_LETTERS])
        insert = "INSERT OR IGNORE INTO spellings SELECT column1, substr(column1, -3) FROM (VALUES {})"
        for start in range(0, len(words), SPELLINGS_AT_ONCE):
            batch = words[start : start + SPELLINGS_AT_ONCE]
            self.db.execute(insert.format(", ".join(["(?)"] * len(batch))), batch)
        if self.analyser.size() > KEPT_CHUNKS:
            self.analyser.forget()
        self.saved_words = len(self.analyser.stems)

    def page_digests(self, note_id: int) -> dict[int, str]:
        bounds = (note_id << PAGE_BITS, (note_id + 1) << PAGE_BITS)
        return dict(self.db.execute("SELECT id, digest FROM pages WHERE id >= ? AND id < ?", bounds))

    def remove_pages(self, page_ids: Iterable[int]) -> None:
        for page_id in page_ids:
            row = self.db.execute("SELECT id, about, terms FROM pages WHERE id = ?", [page_id]).fetchone()
            self.db.execute("INSERT INTO fts (fts, rowid, about, terms) VALUES ('delete', ?, ?, ?)", row)
            self.db.execute("DELETE FROM pages WHERE id = ?", [page_id])

    def remove(self, note_id: int) -> None:
        self.remove_pages(self.page_digests(note_id))
        self.db.execute("DELETE FROM notes WHERE id = ?", [note_id])

    def note_count(self) -> int:
        return int(self.value("SELECT count(*) FROM notes WHERE NOT skipped"))

    def page_count(self) -> int:
        return int(self.value("SELECT count(*) FROM fts_docsize"))  # far smaller than `pages`

    def count(self, needle: str) -> int:
        """How many pages hold a term or phrase."""
        return int(self.value("SELECT count(*) FROM fts WHERE fts MATCH ?", fts_literal(needle)))

    def sources(self, needle: str) -> Iterator[str]:
        """The lower-cased text of each page that holds a term or phrase, for when stems are not exact enough."""
        sql = f"""SELECT path, facts, text FROM fts CROSS JOIN pages ON pages.id = fts.rowid
            CROSS JOIN notes ON notes.id = fts.rowid >> {PAGE_BITS} WHERE fts MATCH ?"""
        for path, facts, text in self.db.execute(sql, [fts_literal(needle)]):
            yield caseless(decode(path)) + " " + fact_values(facts) + text.casefold()

    def pages_of(self, note_id: int) -> list[Candidate]:
        return list(map(self.load, self.page_digests(note_id)))

    def propose(self, match: str, expected: int, admitted: Iterable[int] | None = None) -> Iterator[tuple[int, float]]:
        """Each page that matches and FTS5's score for it, in an order that depends only on the files."""
        among = "" if admitted is None else f"AND +notes.id IN ({','.join(map(str, admitted))})"
        sql = f"""SELECT fts.rowid, -bm25(fts, ?) * (CASE WHEN core_in & ? THEN ? ELSE 1 END) AS score
            FROM fts CROSS JOIN notes ON notes.id = fts.rowid >> {PAGE_BITS} WHERE fts MATCH ? {among}
            ORDER BY score DESC, day DESC, path, fts.rowid LIMIT ? OFFSET ?"""
        weights = (PROPOSAL_ABOUT_WEIGHT, LAYOUT_BITS[self.root_layout], CORE_BOOST)
        for window in ((expected, 0), (-1, expected)):  # Sorting all matches is slower, and seldom needed.
            yield from (rows := self.db.execute(sql, (*weights, match, *window)).fetchall())
            if len(rows) < expected:
                return

    def load(self, page_id: int) -> Candidate:
        path, core_in, *note, line, heading, text, kinds, cuts, about, terms, term_cuts = self.db.execute(
            """SELECT path, core_in, description, day, is_index, conflict, first_line, heading, text, kinds, cuts,
            about, terms, term_cuts FROM notes, pages WHERE notes.id = ? AND pages.id = ?""",
            (page_id >> PAGE_BITS, page_id),
        ).fetchone()
        cuts, term_cuts = memoryview(cuts).cast("I"), memoryview(term_cuts).cast("I")
        page = Page(line, heading, text, kinds, cuts, about, terms, term_cuts)
        return Candidate._make((page_id, decode(path), bool(core_in & LAYOUT_BITS[self.root_layout]), *note, page))

    def linked(self, source: str, target: str) -> int | None:
        """The note that a link leads to: from its own folder, else from the root, else by a name that only one has."""
        sql = "SELECT folder, id FROM notes WHERE name = ? AND NOT skipped ORDER BY path"
        named: dict[bytes, int] = dict(self.db.execute(sql, [link_name(target)]))
        for path in (os.path.join(os.path.dirname(source), target), target):
            path = os.path.normpath(path).lstrip("/")
            if note_id := named.get(folder_of(path)):
                return note_id
        return named.popitem()[1] if len(named) == 1 and "/" not in target else None

    def spelled_like(self, word: str, edits: int) -> list[str]:
        """Words that complete `word`, or start or end as it does: one edit cannot change both ends."""
        sql = """SELECT word FROM spellings WHERE (word BETWEEN ?1 AND ?1 || char(1114111) OR ending = ?2)
            AND (abs(length(word) - length(?3)) <= ?4 OR substr(word, 1, length(?3)) = ?3)"""
        return [row[0] for row in self.db.execute(sql, (word[:2], word[-3:], word, edits))]


# ==== 13. Keeping the index fresh =====================================================================================


@contextmanager
def locked(path: str, wait: float) -> Iterator[int]:
    """An open private file that no other process holds. The system frees it if we are killed."""
    try:
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except FileNotFoundError:
        make_private_dir(os.path.dirname(path))
        descriptor = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    try:
        deadline = time.monotonic() + wait
        while True:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            if time.monotonic() >= deadline:
                raise TimeoutError(f"another process holds {path}")
            time.sleep(0.005)
        yield descriptor
    finally:
        os.close(descriptor)


class Index:
    """Tables that follow one memory folder.

    After each write the database file's own stamp is noted beside it, as a seal. A file that does not match its seal
    was cut short, overwritten, restored, half written or made by another version, and is rebuilt without being read.
    """

    def __init__(self, root: str, file: str, assets: bool, stemmer: Stemmer, progress: Callable[[], None]) -> None:
        self.root, self.file, self.assets, self.stemmer, self.progress = root, file, assets, stemmer, progress
        self.tables: Tables | None = None
        self.seal = b""  # of the file as we left it; empty while the tables are in memory
        self.signatures: dict[bytes, int | None] = {}
        self.skipped: dict[str, str] = {}
        self.disk_problem, self.disk_retry_at = "", 0.0

    def use(self, job: Callable[[Tables], T]) -> T:
        """Run `job` on tables that match the files as they are now: on disk, at the second try, or else in memory."""
        for _ in range(2 if time.monotonic() >= self.disk_retry_at else 0):
            try:
                return self.use_disk(job)
            except (sqlite3.Error, OSError) as error:
                self.close()
                self.disk_problem, self.disk_retry_at = str(error), time.monotonic() + DISK_RETRY_SECONDS
                if isinstance(error, TimeoutError):
                    break
        return job(self.refresh(self.tables or self.adopt(Tables(self.stemmer))))

    def use_disk(self, job: Callable[[Tables], T]) -> T:
        with locked(self.file, LOCK_WAIT_SECONDS) as descriptor:
            try:
                tables = self.refresh(self.open(descriptor))
                if not self.seal:
                    os.fsync(descriptor)
                    # Two writes in one clock tick can leave the same stamp, so each seal also has a mark of its own.
                    self.seal = self.seal_of(descriptor) + os.urandom(8)
                    write_file(self.file + ".seal", self.seal)
                self.disk_problem, self.disk_retry_at = "", 0.0
                return job(tables)
            except sqlite3.Error:
                os.ftruncate(descriptor, 0)
                raise

    def seal_of(self, descriptor: int) -> bytes:
        return f"{INDEX_FORMAT} {VERSION} {stamp_of(os.fstat(descriptor))}".encode()

    def open(self, descriptor: int) -> Tables:
        seal = read_file(self.file + ".seal")
        sound = seal.startswith(self.seal_of(descriptor))
        if sound and self.tables and seal == self.seal:
            return self.tables
        self.close()
        if not sound:
            os.ftruncate(descriptor, 0)
            os.fchmod(descriptor, 0o600)
            os.chmod(os.path.dirname(self.file), 0o700)
        # We hold the lock ourselves, and on macOS SQLite's would collide with it.
        tables = Tables(self.stemmer, f"{file_uri(self.file)}?nolock=1&mode=rw", fresh=not sound)
        if not os.path.samestat(os.stat(self.file), os.fstat(descriptor)):
            raise OSError("the index was replaced while it was being opened")
        self.seal = seal if sound else b""
        return self.adopt(tables)

    def adopt(self, tables: Tables) -> Tables:
        self.tables, self.signatures = tables, dict(tables.db.execute("SELECT path, signature FROM folders"))
        return tables

    def close(self) -> None:
        if self.tables:
            self.tables.db.close()
        self.tables, self.seal = None, b""

    def write(self, tables: Tables) -> sqlite3.Connection:
        """The connection, in a transaction, with the seal broken."""
        if not tables.db.in_transaction:
            if self.seal:
                self.seal = b""
                os.remove(self.file + ".seal")
            tables.db.execute("BEGIN")
        return tables.db

    def refresh(self, tables: Tables) -> Tables:
        self.skipped, gone, now = {}, set(self.signatures), time.time_ns()
        try:
            for folder, stamps in walk(os.fsencode(self.root), self.assets, self.skipped):
                gone.discard(folder)
                signature = hash((zlib.crc32(b"/".join(stamps)), *stamps.values()))
                if signature != self.signatures.get(folder):
                    settled = self.update_folder(tables, folder, stamps, now)
                    self.sign(tables, folder, signature if settled else None)
            for folder in gone:
                self.update_folder(tables, folder, {}, now)
                self.write(tables).execute("DELETE FROM folders WHERE path = ?", [folder])
                del self.signatures[folder]
            if tables.db.in_transaction:
                tables.commit()
        except BaseException:
            self.close()
            raise
        tables.root_layout = has_root_layout(self.root)
        return tables

    def sign(self, tables: Tables, folder: bytes, signature: int | None) -> None:
        if self.signatures.get(folder, "new") != signature:
            self.write(tables).execute("INSERT OR REPLACE INTO folders VALUES (?, ?)", (folder, signature))
            self.signatures[folder] = signature

    def update_folder(self, tables: Tables, folder: bytes, stamps: dict[bytes, Stamp], now: int) -> bool:
        """Whether every file's stamp can be trusted from now on."""
        rows = tables.db.execute("SELECT path, id, stamp, digest FROM notes WHERE folder = ?", [folder])
        known = {path: row for path, *row in rows}
        settled = True
        for name, stamp in stamps.items():
            path = folder + name
            note_id, old_stamp, digest = known.pop(path, (None, None, None))
            if hash(stamp) != old_stamp and (self.assets or is_note_name(decode(name))):
                # A second edit in the same clock tick would leave the same stamp, so recent files are read again.
                is_old = min(abs(now - stamp[2]), abs(now - stamp[3])) > CLOCK_TICK_NS
                settled &= self.update_file(tables, path, note_id, digest, hash(stamp) if is_old else None)
        for note_id, _, _ in known.values():
            self.write(tables)
            tables.remove(note_id)
        return settled

    def update_file(self, tables: Tables, path: bytes, note_id: int | None, old_digest: str, stamp: int | None) -> bool:
        """Whether its stamp was kept. Without one, the file is read again by the next search."""
        name = decode(path)
        try:
            data = read_note(os.fsencode(self.root) + b"/" + path)
            digest = "large" if data is None else digest_of(data)
            text, problem = note_text(name, data)
        except OSError as error:
            digest = problem = f"unreadable: {error.strerror}"
            text = stamp = None  # The cause may pass without the file changing.
            if isinstance(error, FileNotFoundError):
                problem = ""  # deleted since it was listed
        if digest != old_digest:
            self.progress()
            self.write(tables)
            note_id = tables.store(name, text, problem, note_id)
        elif stamp is None:
            return False
        self.write(tables).execute("UPDATE notes SET stamp = ?, digest = ? WHERE id = ?", (stamp, digest, note_id))
        return stamp is not None

    def problems(self, tables: Tables) -> list[Json]:
        """Every file that is left out or was read only in part."""
        stored = tables.db.execute("SELECT path, problem, skipped FROM notes WHERE problem != ''")
        found = [(decode(path), cause, bool(skipped)) for path, cause, skipped in stored]
        found += [(path, cause, True) for path, cause in self.skipped.items()]
        return [{"path": path, "cause": cause, "skipped": skipped} for path, cause, skipped in sorted(found)]


# ==== 14. Query =======================================================================================================

QUOTE_MARKS = '"“”„«»「」'
VOWEL_ENDINGS = "аеиоуыьэюя"  # Russian inflects by them, and Porter knows only English.
KOREAN_PARTICLES = "은는이가을를에의도로과와"
# The stop words of unspaced scripts. Hiragana after a kanji or katakana is nearly always an ending or a particle.
UNSPACED_GRAMMAR = "为?什么|怎么|哪[里个]?|多少|[的了吗呢是何]|(?<=[^ぁ-ゖ])[ぁ-ゖ]+|무엇|언제|어디|อะไร|ที่ไหน|ไหน|ไหม"


class Wish(NamedTuple):
    """Something to look for, before the index has said how rare it is."""

    words: tuple[str, ...]  # several for a phrase
    share: float = 1.0
    admits: bool = True
    is_word: bool = False  # a plain word, which may be cut short or misspelled


def rarity(count: int, total: int) -> float:
    """BM25's IDF, in the form that stays above zero for a word found in most notes."""
    return math.pow(math.log(1 + (total - count + 0.5) / (count + 0.5)), RARITY_POWER)


def unspaced_wishes(run: list[str]) -> Iterator[Wish]:
    """With no dictionary to find the words, every few characters in a row are taken for one."""
    if len(run) > 2:
        yield Wish(tuple(run), SPLIT_WEIGHT)
    if len(run) > 1 and run[-1] in KOREAN_PARTICLES:
        yield Wish(tuple(run), PART_WEIGHT)
        run = run[:-1]
    text = "".join(run)
    for part in re.split(UNSPACED_GRAMMAR, text) if len(run) > 2 else [text]:
        for size, group in groupby(part, gram_size):
            chars = tuple(group)
            yield from (Wish(chars[start : start + size]) for start in range(max(1, len(chars) - size + 1)))
            if len(run) > 3 and "\u3400" <= chars[0] <= "\u9fff":  # In a sentence, one character may be the word.
                yield from (Wish((char,), PART_WEIGHT) for char in chars)


def word_wishes(word: str, keep_stop_words: bool) -> Iterator[Wish]:
    if keep_stop_words or not (word in STOP_WORDS or word in FILLER_WORDS):
        yield Wish((word,), is_word=True)
    elif word in FILLER_WORDS:
        yield Wish((word,), FILLER_WEIGHT, False)


def chunk_wishes(chunk: str, keep_stop_words: bool) -> Iterator[Wish]:
    words, extras = split_chunk(chunk)
    # The 2 of 2.10.0 and the OPS of OPS-4312 would bring in every other version and ticket.
    is_ticket = len(words) == 2 and words[1].isdigit() and len(words[1]) > 2
    for unspaced, group in groupby(words, lambda word: gram_size(word[0]) > 0):
        if unspaced:
            yield from unspaced_wishes(list(group))
            continue
        for word in group:
            if not extras or len(words) == 1:
                yield from word_wishes(word, keep_stop_words or bool(extras))
            elif word not in STOP_WORDS:
                yield Wish((word,), PART_WEIGHT, admits=len(word) > 2 if word.isdigit() else not is_ticket)
    if extras:
        parts = [part for extra in extras if "^" in extra for part in extra.split("^")]
        yield from (Wish((part,), PART_WEIGHT, len(parts) > 2) for part in parts if part not in STOP_WORDS)
        yield from (Wish((extra,), EXACT_WEIGHT) for extra in extras if extra not in parts)
        yield from (Wish(tuple(run), SPLIT_WEIGHT) for run in (words, parts) if len(run) > 1)


def parse_wishes(text: str) -> dict[str, list[Wish]]:
    """By chunk. Stop words count on their own only if they are all there is, or are written as names: IT, Will."""
    chunks, wishes = text.split(), dict[str, list[Wish]]()
    for before, chunk in zip([".", *chunks], chunks):
        is_name = chunk[0].isupper() and chunk[1:2].isalpha() and before[-1] not in ".!?:" and not text.isupper()
        if not wishes.get(chunk):
            wishes[chunk] = list(chunk_wishes(chunk, is_name and chunk not in ("AND", "OR", "NOT")))
    if any(wish.admits for group in wishes.values() for wish in group):
        return wishes
    return {chunk: list(chunk_wishes(chunk, True)) for chunk in chunks}


def correct_typo(word: str, tables: Tables, analyser: Analyser) -> str | None:
    """The nearest word that a note holds, and among those the most common."""
    edits = 1 if len(word) < TWO_TYPOS_LETTERS else 2
    letters = set(word)
    near = [
        other
        for other in tables.spelled_like(word, edits)
        if other.startswith(word) or (len(letters ^ set(other)) <= edits + 1 and within_edits(word, other, edits))
    ]
    for other in sorted(near, key=lambda it: (not within_edits(word, it, 1), -tables.count(analyser.needle(it)), it)):
        # The note that spelled it this way may be gone, while its stem lives on in another.
        texts = map(fold, tables.sources(analyser.needle(other)))
        if any(holds_word(text, other) for text in texts):
            return other
    return None


class QueryPlanner:
    """Weighs a query's wishes against one index. A word in `also_known` is never taken for a typo."""

    def __init__(self, text: str, tables: Tables, also_known: Tables | None = None) -> None:
        self.text, self.tables, self.also_known = text.replace(BREAK, " "), tables, also_known
        self.analyser = Analyser(tables.analyser.stemmer)
        chunks = self.analyser.number([self.text])
        self.analyser.learn()
        self.is_short, self.is_pasted = len(chunks) <= SHORT_QUERY_WORDS, len(chunks) > PASTED_QUERY_WORDS
        self.total = tables.page_count()
        self.terms: dict[str, Term] = {}
        self.corrections: dict[str, str] = {}

    def needle(self, words: Sequence[str]) -> str:
        corrected = [self.corrections.get(word, word) for word in words[:MAX_PHRASE_WORDS]]
        return f" {' '.join(map(self.analyser.stems.get, corrected, corrected))} "

    def add(self, needle: str, share: float, admits: bool = True, above: int = 0) -> int:
        """Make it a term if more than `above` pages hold it, and return how many do."""
        if (count := self.tables.count(needle)) > above:
            self.terms.setdefault(needle, Term(needle, share * rarity(count, self.total), admits))
        return count

    def grant(self, wish: Wish) -> bool:
        """Add what is wished for and words that start with it; failing both, a word spelled nearly so."""
        word, needle = wish.words[0], self.needle(wish.words)
        count = self.add(needle, wish.share, wish.admits)
        if not wish.is_word or (count and not self.is_short):
            return bool(count)
        is_hash = len(word) > 6 and not word.isdigit() and not word.strip("0123456789abcdef")
        prefix = word.rstrip(VOWEL_ENDINGS)
        if len(prefix) >= MIN_PREFIX_LETTERS and (word.isalpha() or is_hash):
            itself = count if needle == f" {word} " else 0  # A prefix that finds nothing more would count twice.
            count += self.add(f" {prefix}", PREFIX_WEIGHT if count else 1, above=itself)
        may_be_typo = len(word) >= MIN_TYPO_LETTERS and word.isalpha() and not self.is_pasted
        if count or not may_be_typo or (self.also_known and self.also_known.count(needle)):
            return bool(count)
        if better := correct_typo(word, self.tables, self.analyser):
            self.corrections[word] = better
            self.add(self.needle([word]), 1)
        return bool(better)

    def hints(self, words: list[str], terms: list[Term]) -> Iterator[Term]:
        """Counting these over a large memory would take longer than all the rest of the search."""
        bit_of = {term.needle: 1 << place for place, term in enumerate(terms)}
        bits = [bit_of.get(self.needle([word]), 0) for word in words]
        if 2 < len(words) <= MAX_PHRASE_WORDS:
            yield Term(self.needle(words), PHRASE_WEIGHT * len(words), needs=sum(set(bits)))
        for pair, pair_bits in zip(zip(words, words[1:]), zip(bits, bits[1:])):
            if any(pair_bits) and all(bit or word in STOP_WORDS for word, bit in zip(pair, pair_bits)):
                share = PAIR_WEIGHT if all(pair_bits) else STOP_PAIR_WEIGHT
                yield Term(self.needle(pair), share, needs=sum(set(pair_bits)))
        yield from (Term(f" {word} ", STOP_WEIGHT) for word in words if word in STOP_WORDS and word not in EVERYWHERE)

    def grant_all(self) -> list[str]:
        """Add the query's words and dates, and return the chunks that occur nowhere."""
        unknown = []
        for chunk, wishes in parse_wishes(self.text).items():
            found = [self.grant(wish) and wish.share > PART_WEIGHT for wish in dict.fromkeys(wishes)]
            if any(wish.admits for wish in wishes) and not any(found):
                unknown.append(chunk.strip(WRAPPING + QUOTE_MARKS + "？。").rstrip("."))
        for date in find_dates(self.text):
            if self.add(f" {date} ", DATE_WEIGHT):
                unknown = [chunk for chunk in unknown if not re.match(rf"\d|(?i:{SHORT_MONTH})", chunk)]
            if is_whole_date(date):
                self.add(f" {month_of(date)} ", DATE_WEIGHT)
        return unknown

    def plan(self) -> Query:
        unknown = self.grant_all()
        in_quotes = self.text.translate(dict.fromkeys(map(ord, QUOTE_MARKS), '"')).split('"')[1:-1:2]
        quoted = [self.needle(words) for words in map(words_of, in_quotes[:MAX_QUERY_TERMS]) if words]
        for needle in quoted:
            self.add(needle, 1)
        terms = sorted(self.terms.values(), key=lambda term: (not term.admits, -term.weight))[:MAX_QUERY_TERMS]
        words = words_of(self.text)
        hints = [hint for hint in dict.fromkeys(self.hints(words, terms)) if hint.needle not in self.terms]
        typed = [chunk.strip("\"'()?!,.") for chunk in self.text.lower().split() if self.is_short and chunk.isascii()]
        warnings = [f'"{word}" occurs nowhere; searched for "{better}".' for word, better in self.corrections.items()]
        if not words:
            warnings.append("The query holds no words, and punctuation alone is not indexed.")
        return Query(terms, hints[:MAX_QUERY_TERMS], quoted, [*filter(None, typed)], unknown, warnings)


def fts_queries(query: Query) -> list[str]:
    """What to ask FTS5 for candidates, the strictest first."""
    admitting = " OR ".join(fts_literal(term.needle) for term in query.terms if term.admits)
    pairs = [hint.needle for hint in query.hints if hint.weight >= PAIR_WEIGHT]
    broad = " OR ".join([admitting, *map(fts_literal, pairs)]) if admitting else ""
    quoted = [fts_literal(needle) for needle in query.quoted]
    return list(filter(None, dict.fromkeys([" AND ".join(quoted), " OR ".join(quoted), broad])))


# ==== 15. Ranking (pure) ==============================================================================================


class MaskWeights(dict[int, float]):
    """Given the weight of each bit, the summed weight of any mask, worked out once."""

    def __missing__(self, mask: int) -> float:
        lowest = mask & -mask
        weight = self[mask] = self[lowest] + self[mask ^ lowest] if mask else 0.0
        return weight


def locate(terms: Sequence[Term], candidate: Candidate) -> Hit:
    """Where each term stands in a page."""
    page = candidate.page
    find, about, term_cuts, sentences = page.terms.find, page.about, page.term_cuts, len(page.kinds)
    counts: dict[int, int] = {}
    masks: dict[int, int] = {}
    found, about_mask, bit = 0, 0, 1
    for needle, _, _, needs in terms:
        if needle in about:
            about_mask |= bit
        if found & needs == needs and (at := find(needle)) >= 0:
            count = 0
            while at >= 0:
                sentence = bisect_right(term_cuts, at) % sentences
                masks[sentence] = masks.get(sentence, 0) | bit
                count += 1
                at = find(needle, at + 1)
            found |= bit
            counts[bit] = count
        bit <<= 1
    return Hit(candidate, counts, masks, about_mask)


def term_weights(query: Query, sample: Sequence[Hit]) -> MaskWeights:
    """The weight of each term, then of each hint."""
    weights, found = [term.weight for term in query.terms], [sum(hit.counts) | hit.about_mask for hit in sample]
    budget, stop_words = STOP_BUDGET * sum(weights) / max(1, len(weights)), []
    for place, hint in enumerate(query.hints, len(weights)):
        count = sum([mask >> place & 1 for mask in found])
        weights.append(hint.weight * rarity(count, PHRASE_SAMPLE if hint.needs else len(sample)) if count else 0.0)
        if not hint.needs:
            stop_words.append(place)
    if (spent := sum(weights[place] for place in stop_words)) > budget:
        for place in stop_words:
            weights[place] *= budget / spent
    return MaskWeights({1 << place: weight for place, weight in enumerate(weights)})


class Scorer:
    """Scores pages for one query. `hits` are the candidates that it was made with."""

    def __init__(self, query: Query, candidates: Sequence[Candidate]) -> None:
        self.query, self.terms = query, query.terms + query.hints
        located = [locate(self.terms, candidate) for candidate in candidates]
        self.weights = term_weights(query, located[: DEFAULT_RESULTS + SPARE_CANDIDATES])
        self.own_terms = (1 << len(query.terms)) - 1
        self.words = sum(1 << place for place, term in enumerate(self.terms) if not term.needs)
        self.admitting = sum(1 << place for place, term in enumerate(query.terms) if term.admits)
        self.hits = list(map(self.weigh, located))

    def score(self, candidate: Candidate) -> Hit:
        return self.weigh(locate(self.terms, candidate))

    def weigh(self, hit: Hit) -> Hit:
        """BM25 over the body, plus what the note is about, plus its best sentence and passage."""
        candidate, counts, masks, about_mask = hit[:4]
        weights, found = self.weights, (sum(counts) | about_mask) & self.words
        if not found & self.admitting:
            return hit
        damping = SATURATION * (1 - LENGTH_PENALTY + LENGTH_PENALTY * len(candidate.page.text) / USUAL_NOTE_CHARS)
        score = (SATURATION + 1) * sum([weights[bit] * count / (count + damping) for bit, count in counts.items()])
        score += ABOUT_WEIGHT * weights[about_mask] + self.closeness(candidate.page, masks)
        score *= 1 - COVERAGE_WEIGHT * (1 - weights[found] / weights[self.words])
        score *= (CORE_BOOST if candidate.core else 1) * (INDEX_FILE_PENALTY if candidate.is_index else 1)
        if self.query.typed:
            text = f"{candidate.path} {candidate.description} {candidate.page.text} ".lower()
            score *= TYPED_FORM_BOOST if all(holds_word(text, word) for word in self.query.typed) else 1
        return Hit(candidate, counts, masks, about_mask, score)

    def closeness(self, page: Page, masks: dict[int, int]) -> float:
        if not masks:
            return 0.0
        weigh, get, last = self.weights.__getitem__, masks.get, page.kinds.rfind
        passages = [mask | get(at - 1, 0) | get(at - 2, 0) for at, mask in masks.items()]
        if HEADING in page.kinds:
            passages = [mask | get(last(HEADING, 0, at), 0) for at, mask in zip(masks, passages)]
        return SENTENCE_WEIGHT * max(map(weigh, masks.values())) + PASSAGE_WEIGHT * max(map(weigh, passages))

    def links(self, hit: Hit) -> dict[str, float]:
        """Where a hit links to, each with how well the sentence around the link fits the query, from 0 to 1."""
        page = hit.candidate.page
        links = dict.fromkeys(link_targets(page.text), 0.0)
        best = max(map(self.weights.__getitem__, hit.masks.values()), default=0)
        if links and best:
            for sentence, mask in hit.masks.items():
                for target in link_targets(span_text(page, sentence, sentence + 1)):
                    links[target] = max(links.get(target, 0), self.weights[mask] / best)
        return links

    def doubt(self, hit: Hit) -> float:
        """The share of the query that the hit's best sentence and its description lack."""
        held = max(self.weights[(mask | hit.about_mask) & self.own_terms] for mask in (0, *hit.masks.values()))
        return 1 - held / self.weights[self.own_terms]

    def quotes_held(self, hit: Hit) -> int:
        page = hit.candidate.page
        return sum([needle in page.terms or needle in page.about for needle in self.query.quoted])

    def order(self, hits: Iterable[Hit]) -> list[Hit]:
        """One hit a file, best first. Quoted phrases come before score, and the path settles ties."""
        best: dict[str, Hit] = {}
        for hit in sorted(hits, key=lambda hit: (-self.quotes_held(hit), -hit.score, hit.candidate.path)):
            best.setdefault(hit.candidate.path, hit)
        return list(best.values())


def favour_recent(hits: list[Hit]) -> list[Hit]:
    days = sorted({hit.candidate.day for hit in hits} - {""})
    if len(days) < 2:
        return hits
    boosts = {day: RECENCY_BOOST ** (place / (len(days) - 1)) for place, day in enumerate(days)}
    return [Hit(*hit[:4], hit.score * boosts.get(hit.candidate.day, 1)) for hit in hits]


def follow_link(source: Hit, target: Hit, fit: float) -> Hit:
    """A note's links lead to related notes; an index file's fitting line is itself a description of its target."""
    if source.candidate.is_index:
        return target._replace(score=max(target.score, fit * source.score * INDEX_TARGET_MARGIN))
    return target._replace(score=target.score + (LINK_PULL + LINK_FIT_PULL * fit) * max(0, source.score - target.score))


def fuse(keyword: list[Hit], vector: list[Hit], doubt: float) -> list[Hit]:
    """Keyword scores keep their margins, so vectors count for little against a sure winner."""
    best, weight = max((hit.score for hit in keyword), default=1.0), VECTOR_WEIGHT + VECTOR_DOUBT_WEIGHT * doubt
    fused = {hit.candidate.path: hit._replace(score=hit.score / best) for hit in keyword}
    for rank, hit in enumerate(vector):
        bonus = weight * VECTOR_RANK_OFFSET / (VECTOR_RANK_OFFSET + rank)
        known = fused.get(hit.candidate.path)
        fused[hit.candidate.path] = known._replace(score=known.score + bonus) if known else hit._replace(score=bonus)
    return list(fused.values())


# ==== 16. Snippets (pure) =============================================================================================

GAP = "\n…\n"
CUT_MARK = "[… cut]"
LINK_LINE = r"[-*] \[(?:\[|[^\]\n]{1,200}\]\()"


def carries(page: Page, sentence: int) -> tuple[float, float]:
    """How much worth passes from the sentence before this one to it, and back."""
    if (kind := page.kinds[sentence]) != PROSE:
        return (BOUND_CARRY, BOUND_CARRY) if kind == CODE else (0.0, 0.0)
    before, previous = page.kinds[sentence - 1], span_text(page, sentence - 1, sentence)
    last = previous.rstrip()[-1:]
    if last == ":":
        return BOUND_CARRY, BOUND_CARRY
    if before == HEADING or last == "?":
        return BOUND_CARRY, PARAGRAPH_CARRY
    if before == CODE or previous[-2:] == "\n\n":
        return PARAGRAPH_CARRY, PARAGRAPH_CARRY
    return FORWARD_CARRY, BACKWARD_CARRY


def sentence_worths(hit: Hit, scorer: Scorer) -> dict[int, float]:
    """QMD's passage, else the sentences that match, else the start of the note."""
    page, weights, own_terms = hit.candidate.page, scorer.weights, scorer.own_terms
    if hit.passage or not sum(hit.counts) & own_terms:
        return dict.fromkeys(hit.passage or [0], 1.0)
    boost = OPENING_BOOST * OPENING_SENTENCES * weights[hit.about_mask & own_terms] / weights[own_terms]
    local = MaskWeights({bit: weights[bit] / count**REPEAT_POWER for bit, count in hit.counts.items()})
    is_link_line = regex(LINK_LINE).match
    return {
        at: local[mask]
        * (1 + boost / (OPENING_SENTENCES + at))
        * (LINK_LINE_WEIGHT if is_link_line(page.text, page.cuts[at]) else 1)
        for at, mask in hit.masks.items()
        if mask & own_terms
    }


def choose_sentences(page: Page, worths: dict[int, float]) -> list[int]:
    """Take the best sentence, offer its neighbours a share of its worth, and repeat until two do not fit."""
    offers = sorted([(-worth, at) for at, worth in worths.items()])  # a heap, most worth first
    chosen: set[int] = set()
    cuts, gap, last, misses = page.cuts, len(GAP), len(page.kinds) - 1, 0
    room = SNIPPET_CHARS + gap
    while offers and misses < 2:
        offer, at = heappop(offers)
        if at in chosen:
            continue
        joins_before, joins_after = at - 1 in chosen, at + 1 in chosen
        size = cuts[at + 1] - cuts[at] + gap * (1 - joins_before - joins_after)
        if size > room:
            misses += 1
            continue
        chosen.add(at)
        room -= size
        if at < last and not joins_after:
            heappush(offers, (offer * carries(page, at + 1)[0] - OWN_WORTH_SHARE * worths.get(at + 1, 0), at + 1))
        if at and not joins_before:
            heappush(offers, (offer * carries(page, at)[1] - OWN_WORTH_SHARE * worths.get(at - 1, 0), at - 1))
    return sorted(chosen)


def snippet_of(page: Page, worths: dict[int, float]) -> str:
    if len(page.text) <= SNIPPET_CHARS:
        return page.text.strip("\n").rstrip()
    spans: list[list[int]] = []
    for sentence in choose_sentences(page, worths):
        if spans and spans[-1][1] == sentence:
            spans[-1][1] += 1
        else:
            spans.append([sentence, sentence + 1])
    return GAP.join(filter(None, (span_text(page, start, stop).strip("\n").rstrip() for start, stop in spans)))


def body_around(candidate: Candidate, sentence: int) -> tuple[str, bool]:
    """The whole body or, past FULL_CHARS, the part around a sentence; and whether it was cut."""
    page, room = candidate.page, FULL_CHARS - 2 * len(CUT_MARK + "\n")
    later_page = candidate.page_number > 0
    if len(page.text.strip("\n")) <= FULL_CHARS and not later_page:
        return page.text.strip("\n"), False
    begin = max(0, min(page.cuts[sentence] - room // 3, len(page.text) - room))
    start = bisect_right(page.cuts, begin - 1)
    stop = bisect_right(page.cuts, page.cuts[start] + room) - 1
    lead = CUT_MARK + "\n" if start or later_page else ""
    tail = "\n" + CUT_MARK if stop < len(page.kinds) or len(page.text) >= PAGE_CHARS else ""
    return lead + span_text(page, start, stop).strip("\n") + tail, True


def describe_hit(hit: Hit, scorer: Scorer, full: bool) -> Json:
    """One result of the report."""
    candidate, page = hit.candidate, hit.candidate.page
    worths = sentence_worths(hit, scorer)
    best = min(worths, key=lambda sentence: (-worths[sentence], sentence))
    snippet, is_cut = body_around(candidate, best) if full else (snippet_of(page, worths), False)
    result = {
        "path": candidate.path,
        "line": line_of(page, best) if page.kinds else 1,
        "score": round(hit.score, 3),
        "core": candidate.core,
        "description": candidate.description,
        "heading": heading_of(page, hit.passage[-1] if hit.passage else best),
        "snippet": snippet,
    }
    return result | {flag: True for flag, holds in (("cut", is_cut), ("conflict", candidate.conflict)) if holds}


# ==== 17. Child processes =============================================================================================


class Finished(NamedTuple):
    status: int
    output: bytes
    errors: str


def timed_out(program: str) -> MemfsError:
    return MemfsError("timeout", f"{os.path.basename(program)} timed out after {CHILD_SECONDS} seconds.", "Try again.")


class Children:
    """The programs running for one memory. Each leads a process group, since QMD's launcher has a child of its own."""

    def __init__(self) -> None:
        self.running: set[subprocess.Popen[bytes]] = set()
        self.cancelled = False

    def start(self, argv: Sequence[str], env: Env, cwd: str, errors: int = -1) -> subprocess.Popen[bytes]:
        """`errors` is a descriptor for its standard error; -1 is a pipe."""
        from subprocess import PIPE, Popen

        try:
            child = Popen(argv, stdin=PIPE, stdout=PIPE, stderr=errors, env=env, cwd=cwd, start_new_session=True)
        except OSError as error:
            name = os.path.basename(argv[0])
            raise MemfsError(f"no_{name}", f"Cannot run {name}: {error.strerror}.", f"Put {name} on PATH.") from None
        self.running.add(child)
        if self.cancelled:
            self.stop(child)
            raise MemfsError("cancelled", "The call was cancelled.", "Try again.")
        return child

    def run(
        self, argv: Sequence[str], env: Env, cwd: str, stdin: bytes = b"", busy: Callable[[], bool] = bool
    ) -> Finished:
        """Run a program to its end. Past CHILD_SECONDS it is stopped, unless `busy` says that it is getting on."""
        from subprocess import TimeoutExpired

        child = self.start(argv, env, cwd)
        try:
            while True:
                with suppress(TimeoutExpired):
                    output, errors = child.communicate(stdin, CHILD_SECONDS)
                    return Finished(child.returncode, output, errors.decode("utf-8", "replace"))
                if not busy():
                    raise timed_out(argv[0])
        finally:
            self.stop(child)

    @contextmanager
    def stream(self, argv: Sequence[str], env: Env, cwd: str) -> Iterator[subprocess.Popen[bytes]]:
        """A program to read from as it runs, for at most CHILD_SECONDS."""
        from threading import Timer

        child, deadline = self.start(argv, env, cwd), time.monotonic() + CHILD_SECONDS
        (timer := Timer(CHILD_SECONDS, self.kill, [child])).start()
        try:
            yield child
        finally:
            timer.cancel()
            self.stop(child)
            if time.monotonic() >= deadline:  # What was read is cut short, whatever became of it.
                raise timed_out(argv[0])

    def kill(self, child: subprocess.Popen[bytes]) -> None:
        import signal

        with suppress(OSError):
            os.killpg(child.pid, signal.SIGKILL)

    def stop(self, child: subprocess.Popen[bytes]) -> None:
        self.kill(child)
        self.running.discard(child)
        with suppress(OSError), child:  # Leaving closes its pipes and waits for it.
            pass

    def cancel(self) -> None:
        """Safe from any thread: whoever waits for a child sees it end."""
        self.cancelled = True
        for child in list(self.running):
            self.kill(child)


def changing(measure: Callable[[], object]) -> Callable[[], bool]:
    """A test of whether `measure` has moved since it was last asked."""
    last = [measure()]

    def moved() -> bool:
        last.append(measure())
        return last.pop(0) != last[0]

    return moved


def without(env: Env, *prefixes: str) -> dict[str, str]:
    return {name: value for name, value in env.items() if not name.startswith(prefixes)}


def last_words(errors: str) -> str:
    """The line of a program's standard error that most likely names the cause."""
    lines = [line.strip() for line in errors.splitlines() if line.strip()] or ["no message"]
    named = (line for line in lines if re.search(r"(?i)(?:error|fatal)[^:(]{0,30}:", line))
    return next(named, lines[-1])[:300].rstrip(".")


def own_command(root: str, action: str) -> str:
    import shlex

    return shlex.join(["python3", os.path.abspath(__file__), "--memory-dir", root, action])


# ==== 18. QMD's model and index =======================================================================================

QMD_DEFAULT_MODEL = "hf:ggml-org/embeddinggemma-300M-GGUF/embeddinggemma-300M-Q8_0.gguf"
QMD_BATCH = 1_000  # `qmd update` must leave a short call time to embed something.
QMD_MAX_ORPHANS = 30  # QMD looks at the 60 nearest vectors, live or not, for its 20 hits.


def find_qmd(env: Env) -> str | None:
    import shutil

    return shutil.which("qmd", path=env.get("PATH"))


def chosen_model(env: Env) -> str:
    """The user's embedding model, by QMD's own order."""
    folder = env.get("QMD_CONFIG_DIR") or os.path.join(home_path(env, "XDG_CONFIG_HOME", ".config"), "qmd")
    lines = read_file(os.path.join(folder, "index.yml")).decode("utf-8-sig", "replace").splitlines()
    configured = (parse_fields([line for line in lines if line != "---"]) or {}).get("models.embed", [""])[0]
    with suppress(ValueError, LookupError, TypeError):
        configured = str(json.loads("\n".join(lines))["models"]["embed"])
    return configured or env.get("QMD_EMBED_MODEL") or QMD_DEFAULT_MODEL


def is_remote(model: str) -> bool:
    return model.startswith(("hf:", "hf.co/", "huggingface.co/", "http:", "https:"))


def model_files(env: Env, model: str, suffix: str = "") -> list[str]:
    """Where the model is on disk. Downloads are named like hf_OWNER_FILE.gguf, or hf_OWNER_REPO.TAG.gguf."""
    import glob

    if not is_remote(model):
        return glob.glob(glob.escape(os.path.abspath(os.path.expanduser(model))) + suffix)
    *folders, name = map(glob.escape, re.split("[?#]", model.removeprefix("hf:"))[0].split("/"))
    if not name.endswith(".gguf"):
        repository, _, tag = name.partition(":")
        name = f"{re.sub('(?i)-gguf$', '', repository)}.{tag.upper()}*gguf"
    owner = f"hf_{folders[0]}_" if model.startswith("hf:") and folders else ""
    models = os.path.join(home_path(env, "XDG_CACHE_HOME", ".cache"), "qmd", "models")
    return sorted(glob.glob(os.path.join(glob.escape(models), f"{owner}*{name}{suffix}")))


class QmdStore:
    """A QMD index of our own, in one folder, and the `qmd` command pointed at it."""

    def __init__(self, root: str, folder: str, env: Env, children: Children) -> None:
        self.root, self.folder, self.env, self.children = root, folder, env, children
        self.documents, self.database = os.path.join(folder, "passages"), os.path.join(folder, "index.sqlite")

    def program(self) -> str:
        if program := find_qmd(self.env):
            return os.path.abspath(program)
        raise MemfsError("no_qmd", "QMD is not on PATH.", "Run: npm install -g @tobilu/qmd")

    def command(self, *arguments: str) -> tuple[list[str], Env, str]:
        # Its native modules need the Node that installed it, which lies beside it. Under CI it refuses vector queries.
        program, env = self.program(), without(self.env, "BUN_INSTALL")
        env.pop("CI", None)
        path = os.path.dirname(program) + os.pathsep + env.get("PATH", "")
        env |= {"PATH": path, "QMD_CONFIG_DIR": self.folder, "INDEX_PATH": self.database, "NO_COLOR": "1"}
        return [program, *arguments, "--index", "index"], env, self.folder

    def failure(self, what: str, errors: str) -> MemfsError:
        fix = own_command(self.root, "--qmd-setup")
        if re.search("NODE_MODULE_VERSION|ERR_DLOPEN_FAILED|bindings file", errors):
            what, fix = "has a native module built for another Node", "npm rebuild -g @tobilu/qmd"
        elif re.search("SQLITE_CORRUPT|SQLITE_NOTADB|malformed", errors):
            self.clear()
        cause = last_words("\n".join(line for line in errors.splitlines() if "qmd doctor" not in line))  # stock advice
        return MemfsError("qmd_failed", f"QMD {what} ({cause}).", f"Run: {fix}")

    def run(self, action: str, busy: Callable[[], bool] = bool) -> Finished:
        try:
            finished = self.children.run(*self.command(action), busy=busy)
        except MemfsError as error:
            raise self.failure(f"did not finish `qmd {action}`", error.cause) from None
        if finished.status:
            raise self.failure(f"failed in `qmd {action}`", finished.errors)
        return finished

    def clear(self) -> None:
        import shutil

        shutil.rmtree(self.folder, ignore_errors=True)

    def configure(self, model: str) -> None:
        """Models given as local paths are never downloaded, so the two that we do not use point at nothing."""
        absent, file = os.path.join(self.folder, "unused.gguf"), os.path.join(self.folder, "index.yml")
        collections = {"memory": {"path": self.documents, "pattern": "*.md"}}
        config = {"collections": collections, "models": {"embed": model, "generate": absent, "rerank": absent}}
        text = encode(json.dumps(config, ensure_ascii=False))
        if read_file(file) not in (text, b""):
            self.clear()  # Another model's vectors are of no use.
        make_private_dir(self.documents)
        if not read_file(file):
            write_file(file, text)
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

    def embed(self, wanted: Mapping[str, bytes]) -> bool:
        """Take one step toward holding just `wanted`; False when there was none to take."""
        known = self.known()
        pending = [name for name in wanted if not known.get(name)][:QMD_BATCH]
        kept = {name for name in wanted if known.get(name)}.union(pending)
        if not pending and kept == set(known):
            return False
        staged = set(os.listdir(self.documents))
        for name in staged - kept:
            os.remove(os.path.join(self.documents, name))
        for name in kept - staged | staged.intersection(pending):
            write_file(os.path.join(self.documents, name), wanted[name])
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


def download_model(store: QmdStore, model: str, say: Callable[[str], None]) -> None:
    """Have QMD embed one document with the remote model. `qmd pull` would drop a partial download, and fetch more."""
    import threading

    def downloaded() -> int:
        with suppress(OSError):
            return sum(os.stat(file).st_blocks * 512 for file in model_files(store.env, model, ".ipull"))
        return 0

    def report() -> None:
        while not done.wait(2):
            say(f"Downloaded {downloaded() // 10**6:,} MB")

    size = "about 330 MB" if model == QMD_DEFAULT_MODEL else "size unknown; such models are 30 MB to several GB"
    say(f"Downloading QMD's embedding model {model} ({size}). Ctrl-C stops it; the same command resumes.")
    store.configure(model)
    write_file(os.path.join(store.documents, "0.md"), b"memory\n")
    done = threading.Event()
    threading.Thread(target=report, daemon=True).start()
    try:
        store.run("update")
        finished = store.run("embed", busy=changing(downloaded))
        if not model_files(store.env, model):
            raise store.failure("did not download the model", finished.errors)
    finally:
        done.set()


def qmd_version(store: QmdStore) -> str:
    """Its package says so 300 ms sooner than `qmd --version`, which only a version manager's wrapper needs."""
    package = os.path.join(os.path.dirname(os.path.realpath(store.program())), "..", "package.json")
    with suppress(ValueError, LookupError, TypeError):
        if (manifest := json.loads(read_file(package)))["name"] == "@tobilu/qmd":
            return str(manifest["version"])
    argv, env, _ = store.command("--version")
    finished = store.children.run(argv, env, store.root)
    if finished.status:
        raise store.failure("does not start", finished.errors)
    return last_words(decode(finished.output)).removeprefix("qmd ")


# ==== 19. Vector search ===============================================================================================

QMD_MAX_HITS = 20
QMD_FEW_PENDING = 64  # A call waits for so many passages, but not for a backlog that an earlier one began.


class Passage(NamedTuple):
    page: int  # its number within the note
    sentences: range
    document: bytes


def passages_of(candidate: Candidate) -> Iterator[tuple[str, Passage]]:
    """Named by their content: an unchanged passage keeps its vector, and no QMD version rewrites such a name."""
    import hashlib

    page = candidate.page
    about = candidate.description[:SENTENCE_CHARS] or re.sub("[-_]", " ", decode(link_name(candidate.path)))
    for sentences in cut_passages(page):
        text = span_text(page, sentences.start, sentences.stop).strip()
        if text or not page.text.strip():
            title = " ".join(f"{about} {heading_of(page, sentences.stop - 1)}".split())
            document = f"# {title}\n{text}\n".encode("utf-8", "replace")
            name = hashlib.sha256(document).hexdigest()[:24] + ".md"
            yield name, Passage(candidate.page_number, sentences, document)


class QmdServer:
    """A `qmd mcp` child. It keeps the model loaded, which makes each query after the first quick."""

    def __init__(self, store: QmdStore) -> None:
        self.store, self.database = store, os.stat(store.database)
        self.log = os.path.join(store.folder, "errors.log")
        with open(os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_APPEND, 0o600), "wb") as log:
            self.child = store.children.start(*store.command("mcp"), errors=log.fileno())
        self.unread, self.last_id = b"", 0

    def is_current(self) -> bool:
        return self.child.poll() is None and os.path.samestat(self.database, os.stat(self.store.database))

    def failure(self, what: str, errors: str = "") -> MemfsError:
        return self.store.failure(what, errors + "\n" + decode(read_file(self.log)[-20_000:]))

    def send(self, message: Json) -> None:
        assert self.child.stdin
        with suppress(BrokenPipeError):  # The reader reports that, with the cause.
            os.write(self.child.stdin.fileno(), json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def ask(self, method: str, params: Json, deadline: float) -> Any:
        import select

        assert self.child.stdout
        self.last_id += 1
        self.send({"id": self.last_id, "method": method, "params": params})
        while True:
            while b"\n" not in self.unread:
                if not select.select([self.child.stdout], [], [], max(0, deadline - time.monotonic()))[0]:
                    raise self.failure(f"timed out after {CHILD_SECONDS} seconds")
                if not (data := os.read(self.child.stdout.fileno(), 2**16)):
                    raise self.failure("stopped")
                self.unread += data
            line, _, self.unread = self.unread.partition(b"\n")
            if (reply := json.loads(line)).get("id") == self.last_id:
                return reply["result"]

    def nearest(self, text: str) -> list[str]:
        """Names of the documents nearest to `text`."""
        deadline = time.monotonic() + CHILD_SECONDS
        try:
            if not self.last_id:
                hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": IDENTITY}
                self.ask("initialize", hello, deadline)
                self.send({"method": "notifications/initialized"})
            # Given a collection, even by default, QMD fetches its vectors one by one, which is many times slower.
            searches = [{"type": "vec", "query": text}]
            arguments = {"searches": searches, "collections": [], "limit": QMD_MAX_HITS, "rerank": False}
            result = self.ask("tools/call", {"name": "query", "arguments": arguments}, deadline)
            if result.get("isError"):
                raise self.failure("refused the query", result["content"][0]["text"])
            names = [hit["file"].rpartition("/")[2] for hit in result["structuredContent"]["results"]]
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
        self.worker: threading.Thread | None = None
        self.worker_error: MemfsError | None = None
        self.cut: dict[tuple[bytes, str], dict[str, Passage]] = {}  # by a note's path and digest
        self.wanted: dict[str, bytes] = {}

    def survey(self, tables: Tables) -> dict[int, dict[str, Passage]]:
        """The passages of every note as it is now, by note id."""
        rows = tables.db.execute("SELECT path, digest, id FROM notes WHERE NOT skipped ORDER BY path")
        notes = {(path, digest): note_id for path, digest, note_id in rows if is_note_name(decode(path))}
        if notes.keys() != self.cut.keys():
            self.cut = {
                key: self.cut.get(key) or dict(pair for page in tables.pages_of(note_id) for pair in passages_of(page))
                for key, note_id in notes.items()
            }
            self.wanted = {name: passage.document for cut in self.cut.values() for name, passage in cut.items()}
        return {note_id: self.cut[key] for key, note_id in notes.items()}

    def pending(self) -> int:
        known = self.store.known()
        return sum(not known.get(name) for name in self.wanted)

    def model(self) -> str:
        model = chosen_model(self.store.env)
        if files := model_files(self.store.env, model):
            return files[0]
        fix = "Run: " if is_remote(model) else "Correct QMD_EMBED_MODEL or QMD's index.yml, then run: "
        cause = f"QMD's embedding model {model} is not on this machine."
        raise MemfsError("no_model", cause, fix + own_command(self.store.root, "--qmd-setup"))

    def embed_all(self) -> None:
        try:
            with locked(os.path.join(self.store.folder, "lock"), math.inf):
                while self.store.embed(self.wanted):
                    pass
        except MemfsError as error:
            self.worker_error = error
        except OSError as error:
            self.worker_error = self.store.failure("cannot write its index", str(error))

    def catch_up(self, seconds: float) -> int:
        """Start embedding what changed, wait a while, and return how many passages are left."""
        import threading

        self.store.configure(self.model())
        known = self.store.known()
        if known == dict.fromkeys(self.wanted, True):
            return 0
        if not (self.worker and self.worker.is_alive()):
            self.worker, self.worker_error = threading.Thread(target=self.embed_all, daemon=True), None
            self.worker.start()
        elif any(known.values()) and self.pending() > QMD_FEW_PENDING:
            seconds = min(seconds, 0.5)  # Waiting would not see the end of it.
        self.worker.join(seconds)
        if self.worker_error:
            raise self.worker_error
        return self.pending()

    def nearest(self, query: str) -> tuple[list[str], list[str]]:
        """Names of the passages nearest to the query, and warnings. Call `survey` first."""
        try:
            pending = self.catch_up(EMBED_WAIT_SECONDS)
            progress = f"{len(self.wanted) - pending:,} of {counted(len(self.wanted), 'passage')} are embedded."
            resume = f"Later calls go on; to finish now, run: {own_command(self.store.root, '--qmd-setup')}"
            if not self.wanted:
                return [], []
            if pending == len(self.wanted):
                raise MemfsError("not_embedded", progress, resume)
            if not (self.server and self.server.is_current()):
                self.close()
                self.server = QmdServer(self.store)
            # QMD reads a leading hyphen as negation and refuses it.
            text = " ".join(re.sub(r'[\x00-\x1f"\ud800-\udfff-]', " ", query).split())[:1000] or "punctuation"
            warnings = [f"{progress} Keyword results cover the rest. {resume}"] if pending else []
            return self.server.nearest(text), warnings
        except OSError as error:
            raise self.store.failure("cannot write its index", str(error)) from None
        except MemfsError:
            self.close()
            raise

    def hits(self, names: list[str], tables: Tables, scorer: Scorer) -> list[Hit]:
        """The best passage of each note. A passage that is no longer in any note maps to nothing."""
        hits: dict[int, Hit] = {}
        wanted = set(names)
        notes = {note_id: cut for note_id, cut in self.survey(tables).items() if not wanted.isdisjoint(cut)}
        for name in names:
            for note_id, cut in notes.items():
                if name in cut and note_id not in hits:
                    hit = scorer.score(tables.load((note_id << PAGE_BITS) + cut[name].page))
                    hits[note_id] = hit._replace(score=1 / (1 + len(hits)), passage=cut[name].sentences)
        return list(hits.values())

    def close(self) -> None:
        if self.server:
            self.store.children.stop(self.server.child)
        self.server = None


# ==== 20. Git =========================================================================================================

GIT_SETTINGS = """core.fsmonitor=false core.quotePath=false core.splitIndex=false core.hooksPath=/dev/null
    core.attributesFile=/dev/null color.ui=false protocol.allow=never log.showSignature=false log.diffMerges=separate
    log.showRoot=true diff.orderFile=/dev/null diff.renameLimit=1000 diff.algorithm=histogram merge.renames=true
    merge.renameLimit=7000 merge.directoryRenames=false merge.renormalize=false merge.default=text
    i18n.logOutputEncoding=UTF-8 gc.auto=0 maintenance.auto=false""".split()
KEPT_GIT_VARIABLES = ("GIT_AUTHOR_", "GIT_COMMITTER_", "GIT_EXEC_PATH", "GIT_CONFIG_GLOBAL", "GIT_CONFIG_NOSYSTEM")
PATCH_OPTIONS = """--patch --unified=0 --inter-hunk-context=0 -m --find-renames --full-index --no-ext-diff --no-textconv
    --no-notes --no-color --src-prefix=a/ --dst-prefix=b/""".split()


def is_repository(root: str) -> bool:
    return os.path.exists(os.path.join(root, ".git"))


def git_failure(command: str, finished: Finished) -> MemfsError:
    fix = "It needs git 2.38 or newer." if finished.status == 129 else "Run `git status` in the memory folder."
    return MemfsError("git_failed", f"git {command} failed: {last_words(finished.errors)}.", fix)


class Git:
    """Git on the memory's own repository, out of reach of the user's settings and of inherited GIT_ variables."""

    def __init__(self, root: str, env: Env, children: Children) -> None:
        self.root, self.children = os.path.realpath(root), children
        if not is_repository(root):
            raise MemfsError("no_repository", f"{root} is not a git repository.", "Use a plain search instead.")
        self.env = without(env, "GIT_") | {name: env[name] for name in env if name.startswith(KEPT_GIT_VARIABLES)}
        self.env |= {"GIT_CEILING_DIRECTORIES": os.path.dirname(self.root), "GIT_OPTIONAL_LOCKS": "0", "LC_ALL": "C"}
        self.argv = ["git", *(word for setting in GIT_SETTINGS for word in ("-c", setting))]

    def attempt(self, *arguments: str, stdin: bytes = b"") -> Finished:
        """Exit status 1 is an answer: no such ref, or conflicts."""
        finished = self.children.run([*self.argv, *arguments], self.env, self.root, stdin)
        if finished.status not in (0, 1):
            raise git_failure(arguments[0], finished)
        return finished

    def output(self, *arguments: str, stdin: bytes = b"") -> bytes:
        finished = self.attempt(*arguments, stdin=stdin)
        if finished.status:
            raise git_failure(arguments[0], finished)
        return finished.output

    def line(self, *arguments: str) -> str:
        return decode(self.output(*arguments)).rstrip("\n")

    def fields(self, *arguments: str) -> list[str]:
        return decode(self.output(*arguments)).split("\0")[:-1]

    def commit_of(self, name: str) -> str:
        """Empty if there is none."""
        finished = self.children.run([*self.argv, "rev-parse", "--quiet", "--verify", name], self.env, self.root)
        if finished.status and name == "HEAD" and finished.errors.startswith("fatal"):
            raise git_failure("rev-parse", finished)
        return decode(finished.output).strip()

    def uncommitted(self) -> list[str]:
        entries = self.fields("status", "--porcelain", "-z", "--no-renames", "--untracked-files=all")
        return [entry[len("XY ") :] for entry in entries]

    def stream(self, *arguments: str) -> AbstractContextManager[subprocess.Popen[bytes]]:
        return self.children.stream([*self.argv, *arguments], self.env, self.root)


def commit_days(git: Git) -> dict[str, str]:
    """The day of each file's last commit, unless it has changed since."""
    days: dict[str, str] = {}
    day = ""
    if git.commit_of("HEAD"):
        for field in git.fields("log", "-z", "--name-only", "--no-renames", "--format=/%as", "HEAD", "--"):
            if field.startswith("/"):  # No path does.
                day = field[1:]
            else:
                days.setdefault(field.removeprefix("\n"), day)
        for path in git.uncommitted():
            days.pop(path, None)
    return days


# ==== 21. History =====================================================================================================


class Removal(NamedTuple):
    """Lines that one commit took out of one place."""

    commit: str
    date: str
    subject: str
    path: str
    blob: str  # the file before
    line: int
    lines: list[bytes]


def parse_patch(commit: Sequence[str], patch: bytes) -> Iterator[Removal]:
    """Every line of content starts with + or -, so no note's text can pass for a header."""
    import codecs

    header, *hunks = patch.split(b"\n@@ -")
    named = re.search(rb'\nindex (\w+)\.\.\w+(?: \d+)?\n--- ("?)a/(.*)', header)
    if named and not re.search(rb"(?m)^(?:index|deleted file mode) .*1[26]0000$", header):  # symlinks, submodules
        quoted = named[3].removesuffix(b"\t")
        path = decode(codecs.decode(quoted[:-1], "unicode_escape").encode("latin-1") if named[2] else quoted)
        for hunk in hunks:
            numbers, *lines = hunk.split(b"\n")
            if removed := [line[1:] for line in lines if line.startswith(b"-")]:
                yield Removal._make((*commit, path, decode(named[1]), int(numbers.split()[0].split(b",")[0]), removed))


def read_removals(git: Git, assets: bool) -> tuple[list[Removal], list[str]]:
    """What the newest commits removed, and a warning if there are older ones. Each line is listed once."""
    if not git.commit_of("HEAD"):
        return [], []
    bounds = (f"--max-count={MAX_HISTORY_COMMITS}", "--diff-filter=DMRT", "--format=%x01%P%x00%H%x00%aI%x00%s")
    with git.stream("log", *PATCH_OPTIONS, *bounds, "HEAD", "--") as child:
        assert child.stdout and child.stderr
        log = child.stdout.read(MAX_HISTORY_BYTES)
        if len(log) < MAX_HISTORY_BYTES and child.wait():
            raise git_failure("log", Finished(child.returncode, log, decode(child.stderr.read())))
    entries = (b"\n" + log[: log.rfind(b"\n")]).split(b"\n\x01")[1:]
    removals, seen, commits = list[Removal](), set[tuple[str, bytes]](), set[str]()
    # A merge repeats what its branches removed, so it is credited last, with only the side of a conflict that lost.
    for entry in sorted(entries, key=lambda entry: b" " in entry[: entry.find(b"\0")]):
        title, *patches = entry.split(b"\ndiff --git ")
        commit = title.decode("utf-8", "replace").rstrip("\n").split("\0")[1:4]
        commits.add(commit[0])
        added = {line[1:].strip() for line in entry.split(b"\n") if line.startswith(b"+")}
        for removal in (removal for patch in patches for removal in parse_patch(commit, patch)):
            lines = [b"" if (removal.path, line) in seen else line for line in removal.lines]
            seen.update((removal.path, line) for line in lines)
            admitted = (assets or is_note_name(removal.path)) and not is_hidden(removal.path)
            if admitted and any(line.strip() and line.strip() not in added for line in lines):
                removals.append(removal._replace(lines=lines))
    if len(log) == MAX_HISTORY_BYTES or len(commits) == MAX_HISTORY_COMMITS:
        return removals, [f"Only the newest {counted(len(commits), 'commit')} that changed text were searched."]
    return removals, []


def read_blob(reader: subprocess.Popen[bytes], blob: str) -> bytes | None:
    """From a running `git cat-file --batch-command`. None if it is missing or too large."""
    assert reader.stdin and reader.stdout
    for command in ("info", "contents"):
        os.write(reader.stdin.fileno(), f"{command} {blob}\n".encode())
        size = reader.stdout.readline().rpartition(b" ")[2].strip()
        if not size.isdigit() or int(size) > MAX_FILE_BYTES:
            return None
    return reader.stdout.read(int(size) + 1)[:-1]


def removal_text(removal: Removal) -> str:
    return note_text(removal.path, b"\n".join(removal.lines) + b"\n")[0] or ""


def forgotten_text(removal: Removal, header_lines: int, present: Tables, analyser: Analyser) -> str:
    """The removed lines without frontmatter syntax, and without the sentences that memory still holds."""
    lines = removal_text(removal).split("\n")
    for place in range(min(len(lines), header_lines + 1 - removal.line)):
        lines[place] = parse_scalar(re.sub(rf"^(?:{YAML_KEY}|---$)", "", lines[place].strip())) + "\v"
    kept = []
    for part in "\n".join(lines).split("\v"):
        for sentence in cut_sentences(part):
            words = " ".join(sentence.lstrip(" \t\n#*->").casefold().split())
            needle = analyser.needle(words)
            is_gone = needle.strip() and not any(words in " ".join(text.split()) for text in present.sources(needle))
            kept.append(sentence if is_gone else "\n" * sentence.count("\n"))
    return "".join(kept)


def recall(removal: Removal, old_text: str, present: Tables, analyser: Analyser) -> Iterator[tuple[Note, Candidate]]:
    """A removal as pages to score, with the description and heading that its file had then."""
    note, body_start = parse_note(removal.path, old_text)
    header_lines = old_text.count("\n", 0, body_start)
    above = "\n".join(old_text.split("\n", removal.line)[header_lines : removal.line - 1]) + "\n"
    headings = [heading_text(block) for kind, block in cut_blocks(above) if kind == HEADING] or [""]
    text = forgotten_text(removal, header_lines, present, analyser)
    if not text.strip():
        return
    core = is_core(note.path, present.root_layout)
    for page in analyser.pages(cut_pages(note._replace(fields={}), text, removal.line)):
        page = page._replace(heading=page.heading or headings[-1])
        yield note, Candidate(0, note.path, core, note.description, removal.date, note.is_index, note.conflict, page)


# ==== 22. Comparing with the remote ===================================================================================

FILE_LISTS, BLOCK_LISTS = ("pendingFromFile", "newFiles"), ("pendingFromBlock", "newBlocks")
Entries = dict[str, str]  # path -> "mode object"


class Heads(NamedTuple):
    """Commit ids; "" where there is none."""

    local: str
    remote: str
    base: str


class Conflict(NamedTuple):
    paths: set[str]  # several when it involves a rename
    file: Entries
    block: Entries


def label_of(path: str) -> str:
    return path.removesuffix(".md")


def find_heads(git: Git) -> Heads:
    """The remote is the upstream branch, or else the one of the same name on origin, which is what Letta pulls."""
    local = git.commit_of("HEAD")
    branch = decode(git.attempt("symbolic-ref", "--quiet", "HEAD").output).strip().removeprefix("refs/heads/")
    remote = branch and (git.commit_of("@{upstream}") or git.commit_of(f"refs/remotes/origin/{branch}"))
    if local and remote and local != remote:
        return Heads(local, remote, decode(git.attempt("merge-base", local, remote).output).strip())
    return Heads(local, remote, local)


@contextmanager
def scratch_git(git: Git, keep_objects: bool = False) -> Iterator[Git]:
    """The same repository with a copy of its index and, unless asked to keep them, another place for new objects."""
    import copy
    import shutil
    import tempfile

    places = git.line("rev-parse", "--path-format=absolute", "--git-path", "index", "--git-path", "objects")
    index, objects = places.split("\n")
    with tempfile.TemporaryDirectory(prefix="memfs-search-") as folder:
        scratch = copy.copy(git)
        scratch.env = git.env | {"GIT_INDEX_FILE": os.path.join(folder, "index")}
        with suppress(FileNotFoundError):
            shutil.copy2(index, scratch.env["GIT_INDEX_FILE"])
        if not keep_objects:
            make_private_dir(os.path.join(folder, "info"))
            write_file(os.path.join(folder, "info", "alternates"), os.fsencode(objects))
            scratch.env["GIT_OBJECT_DIRECTORY"] = folder
        yield scratch


def tree_entries(git: Git, tree: str) -> Entries:
    rows = (row.split("\t", 1) for row in (git.fields("ls-tree", "-r", "-z", tree) if tree else ()))
    return {path: " ".join(entry.split()[::2]) for entry, path in rows}


def differing(old: Entries, new: Entries) -> set[str]:
    return {path for path, _ in old.items() ^ new.items()}


def try_merge(git: Git, heads: Heads) -> tuple[str, dict[str, Conflict]]:
    """The merged tree and its conflicts by label, touching neither the index nor the work tree."""
    if not (heads.local and heads.remote) or heads.base in (heads.local, heads.remote):
        return "", {}
    merge = git.attempt("merge-tree", "--write-tree", "-z", "--allow-unrelated-histories", heads.local, heads.remote)
    if not merge.output:
        raise git_failure("merge-tree", merge)
    fields = iter(decode(merge.output).split("\0"))
    tree, stages = next(fields), {stage: Entries() for stage in "123"}
    for row in iter(fields.__next__, ""):
        entry, path = row.split("\t", 1)
        stages[entry[-1]][path] = entry[:-2]
    groups = [{path} for entries in stages.values() for path in entries]
    for count in iter(fields.__next__, ""):
        *named, kind, _ = islice(fields, int(count) + 2)
        if kind.startswith("CONFLICT"):
            groups.append(set(named))
    sides = [(tree_entries(git, heads.local), stages["2"]), (tree_entries(git, heads.remote), stages["3"])]
    conflicts = {}
    for paths in join_overlapping(groups):
        file, block = (side_of(paths, entries, staged) for entries, staged in sides)
        conflicts[label_of(min(paths & file.keys() or paths & block.keys() or paths))] = Conflict(paths, file, block)
    return tree, conflicts


def join_overlapping(groups: Iterable[set[str]]) -> Iterable[set[str]]:
    """Conflicts that share a label are settled together."""
    joined: dict[str, set[str]] = {}
    for group in groups:
        paths = group.union(*(joined.get(label_of(path), ()) for path in group))
        joined.update((label_of(path), paths) for path in paths)
    return {min(paths): paths for paths in joined.values()}.values()


def side_of(paths: set[str], entries: Entries, staged: Entries) -> Entries:
    """What one side has at these paths. If the other side renamed the file, only the merge knows where it went."""
    folders = tuple(path + "/" for path in paths)
    own = {path: entry for path, entry in entries.items() if path in paths or path.startswith(folders)}
    return own or {path: staged[path] for path in paths if path in staged}


def moved_across_core(git: Git, base: str, tree: str, entries: Entries) -> dict[str, str]:
    """New path by old, for the notes that moved into or out of core memory."""
    if not base or base == tree:
        return {}
    fields = git.fields("diff-tree", "-r", "-z", "--find-renames", "--diff-filter=R", "--name-status", base, tree)
    moves, root_layout = zip(fields[1::3], fields[2::3]), "MEMORY.md" in entries
    return {old: new for old, new in moves if is_core(old, root_layout) != is_core(new, root_layout)}


def sync_status(git: Git) -> Json:
    heads = find_heads(git)
    with scratch_git(git) as scratch:
        conflicts = try_merge(scratch, heads)[1]
        scratch.output("add", "--all")
        trees = (scratch.line("write-tree"), heads.remote or heads.base)
        base, file, block = (tree_entries(scratch, tree) for tree in (heads.base, *trees))
        moves = [move for tree in trees for move in moved_across_core(scratch, heads.base, tree, file).items()]
    open_paths = differing(file, block).difference(*(conflict.paths for conflict in conflicts.values()))
    moves = [(old, new) for old, new in moves if new in open_paths]
    arrived = {new for _, new in moves}
    lists = {"locationMismatches": arrived}
    for side, other, pending, added in ((file, block, *FILE_LISTS), (block, file, *BLOCK_LISTS)):
        changed = (differing(base, side) & open_paths) - arrived - {old for old, new in moves if new in side}
        lists[added] = changed - base.keys() - other.keys()
        lists[pending] = changed - lists[added]
    labels = {"conflicts": sorted(conflicts)} | {key: sorted(set(map(label_of, paths))) for key, paths in lists.items()}
    last_sync = git.line("log", "-1", "--format=%cI", heads.base, "--") if heads.base and heads.remote else None
    return {"ok": True, **labels, "isClean": not any(labels.values()), "lastSync": last_sync}


def sync_summary(git: Git) -> str:
    """One line for status."""
    heads, states = find_heads(git), []
    if heads.remote and heads.base not in (heads.local, heads.remote):
        with scratch_git(git) as scratch:
            if conflicts := try_merge(scratch, heads)[1]:
                states.append(f"in conflict ({counted(len(conflicts), 'file')}; see --sync diff)")
    if git.uncommitted():
        states.append("uncommitted")
    for state, head in (("ahead", heads.local), ("behind", heads.remote)):
        if heads.remote and head != heads.base:
            commits = f"{heads.base}..{head}" if heads.base else head
            states.append(f"{state} {git.line('rev-list', '--count', commits, '--')}")
    return (", ".join(states) or "clean") + ("" if heads.remote else " (no remote)")


def sync_diff(git: Git, cache: str) -> Json:
    sections, metadata_only = ["# Memory conflicts"], []
    with scratch_git(git) as scratch:
        conflicts = try_merge(scratch, find_heads(git))[1]
        for label, conflict in sorted(conflicts.items()):
            sections.append(f"## {printable(label)}")
            bodies = []
            for title, entries in (("file (local)", conflict.file), ("block (remote)", conflict.block)):
                sections.append(f"### {title}" if entries else f"### {title}\n\nDeleted on this side.")
                for path, entry in entries.items():
                    data = scratch.attempt("cat-file", "-p", entry.split()[1]).output
                    text = note_text("side.md", data)[0]
                    sections += [printable(path), f"Binary, {len(data):,} bytes." if text is None else fenced(text)]
                    bodies.append(data if text is None else text[split_frontmatter(text)[1] :].strip())
            if conflict.file.keys() == conflict.block.keys() and len(bodies) == 2 and bodies[0] == bodies[1]:
                metadata_only.append(label)
    make_private_dir(cache)
    path = os.path.join(cache, "conflicts.md")
    write_file(path, "\n\n".join([*sections, "" if conflicts else "None.\n"]).encode())
    return {"ok": True, "diffPath": path, "conflicts": sorted(conflicts), "metadataOnly": metadata_only}


# ==== 23. Resolving conflicts =========================================================================================

SIDES = ("file", "block")
UNFINISHED = ("MERGE_HEAD", "rebase-merge", "rebase-apply", "CHERRY_PICK_HEAD", "REVERT_HEAD")
PENDING_MERGE = "memfs-search-merge"  # in the git folder while the work tree moves: the old commit and the new
FAST_FORWARD = "merge --ff-only --quiet --no-squash --no-autostash --no-overwrite-ignore --no-verify-signatures".split()


def refusal(code: str, cause: str, fix: str) -> MemfsError:
    return MemfsError(code, cause, f"Nothing was changed. {fix}")


def has_dead_owner(lock: str) -> bool:
    try:
        os.kill(json.loads(read_file(lock))["pid"], 0)
    except (OSError, ValueError, LookupError, TypeError, OverflowError) as error:
        return isinstance(error, ProcessLookupError)
    return False


@contextmanager
def letta_lock(lock: str) -> Iterator[None]:
    """A lock file as Letta takes one: by a hard link, so that nobody sees it half written."""
    import uuid

    if has_dead_owner(lock):
        with letta_lock(lock + ".reap"):  # so that two processes cannot both clear it
            if has_dead_owner(lock):
                os.remove(lock)
    owner = {"pid": os.getpid(), "acquiredAt": time.time_ns() // 10**6, "token": str(uuid.uuid4())}
    draft = f"{lock}.{os.getpid()}.tmp"
    write_file(draft, json.dumps(owner).encode())
    try:
        os.link(draft, lock)
    except FileExistsError:
        raise refusal("memory_locked", f"Another process holds {lock}.", "Try again when it has finished.") from None
    finally:
        os.remove(draft)
    try:
        yield
    finally:
        os.remove(lock)


def half_merged(commit: str, cause: str) -> MemfsError:
    state = "Some of its files may be written, but the branch has not moved, and no edit was overwritten."
    fix = f'git add --all && git commit --allow-empty -m "Save work" && git merge --no-edit {commit}'
    fix = f"If a killed git left .git/index.lock, delete it. To finish, run: {fix}"
    return MemfsError("merge_unfinished", f"The merge stopped half way ({cause}). {state}", fix)


def check_ready_to_merge(git: Git, git_dir: str, heads: Heads) -> None:
    if any(os.path.exists(os.path.join(git_dir, name)) for name in UNFINISHED):
        raise refusal("merge_in_progress", "A merge or rebase is under way.", "Finish or abort it first.")
    if uncommitted := git.uncommitted():
        start, _, commit = decode(read_file(os.path.join(git_dir, PENDING_MERGE))).partition(" ")
        if commit and start == heads.local:
            raise half_merged(commit, "an earlier run did not finish")
        raise refusal("dirty_tree", f"There are uncommitted changes ({uncommitted[0]}).", "Commit them first.")
    if not heads.local:
        raise refusal("no_commits", "This memory has no commits.", "Commit or pull first.")
    if not heads.remote:
        raise refusal("no_remote", "This branch has no remote copy.", "Check out main, and fetch it.")
    if not heads.base:
        raise refusal("unrelated_histories", "The local and remote histories are unrelated.", "Merge them by hand.")


def settle(git: Git, tree: str, conflicts: dict[str, Conflict], choices: Mapping[str, str]) -> str:
    """The merged tree with each conflict replaced by its chosen side. `git` must have a scratch index."""
    entries = tree_entries(git, tree)
    for label, conflict in conflicts.items():
        for path in side_of(conflict.paths, entries, {}):
            del entries[path]
        entries |= conflict.file if choices[label] == "file" else conflict.block
    git.output("read-tree", "--empty")
    listing = "".join(f"{entry}\t{path}\0" for path, entry in entries.items())
    git.output("update-index", "-z", "--index-info", stdin=encode(listing))
    return git.line("write-tree")


def run_pre_commit(scratch: Git) -> None:
    """The hook sees the merge staged and checked out, as in any commit, but in a folder of its own."""
    asked = ["git", "rev-parse", "--path-format=absolute", "--git-dir", "--git-path", "hooks/pre-commit"]
    git_dir, hook = decode(scratch.children.run(asked, scratch.env, scratch.root).output).splitlines()
    if os.access(hook, os.X_OK):
        work_tree = os.path.join(os.path.dirname(scratch.env["GIT_INDEX_FILE"]), "tree")
        make_private_dir(work_tree)
        scratch.output(f"--work-tree={work_tree}", "checkout-index", "--all", "--index")
        argv = ["git", "-c", f"core.hooksPath={os.path.dirname(hook)}", "hook", "run", "pre-commit"]
        finished = scratch.children.run(argv, scratch.env | {"GIT_DIR": git_dir, "GIT_WORK_TREE": work_tree}, work_tree)
        if finished.status:
            cause = f"The pre-commit hook rejected the merge: {' '.join(finished.errors.split())[:2000]}."
            raise refusal("hook_rejected", cause, "Mend that, or pick the other side.")


def check_choices(choices: Mapping[str, str], conflicts: Mapping[str, Conflict]) -> None:
    fix = f"Name each conflict once: {json.dumps(sorted(conflicts))}."
    if unknown := sorted(choices.keys() - conflicts.keys()):
        raise refusal("bad_arguments", f"Not in conflict: {', '.join(unknown)}.", fix)
    if missing := sorted(conflicts.keys() - choices.keys()):
        raise refusal("bad_arguments", f"No resolution for: {', '.join(missing)}.", fix)


def commit_merge(git: Git, heads: Heads, choices: Mapping[str, str]) -> str:
    """A commit that holds both heads, made with plumbing so that the post-commit hook, which pushes, never runs."""
    with scratch_git(git, keep_objects=True) as scratch:
        tree, conflicts = try_merge(scratch, heads)
        check_choices(choices, conflicts)
        if not tree:
            return heads.remote if heads.base == heads.local else heads.local
        tree = settle(scratch, tree, conflicts, choices)
        run_pre_commit(scratch)
        if not all(git.attempt("config", key).output for key in ("user.name", "user.email")):
            scratch.argv = [*scratch.argv, "-c", "user.name=memfs_search", "-c", "user.email=memfs_search@localhost"]
        message = "Merge remote memory\n\n" + "".join(f"{label}: kept {choices[label]}\n" for label in sorted(choices))
        parents = ("-p", heads.local, "-p", heads.remote)
        return decode(scratch.output("commit-tree", "--no-gpg-sign", *parents, tree, stdin=encode(message))).strip()


def check_writable(git: Git, paths: set[str]) -> None:
    """Git would only meet these obstacles after it had changed some files."""
    for ref in ("HEAD", git.line("symbolic-ref", "HEAD")):
        lock = os.path.join(git.root, git.line("rev-parse", "--git-path", ref) + ".lock")
        if os.path.exists(lock):
            raise refusal("git_failed", f"{lock} exists.", "Wait for the git that made it, or delete it.")
    for path in paths:
        folder = os.path.dirname(os.path.join(git.root, path))
        while not os.path.isdir(folder):
            folder = os.path.dirname(folder)
        if not os.access(folder, os.W_OK):
            raise refusal("io_error", f"{folder} cannot be written.", "Check its permissions.")


def fast_forward(git: Git, git_dir: str, old: str, new: str, paths: set[str]) -> None:
    """Git itself moves the tree, and refuses to overwrite anyone's edit. Nothing is ever rolled back."""
    import signal

    for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.SIG_IGN)  # This is the last step, and stopping git in it would do harm.
    pending = os.path.join(git_dir, PENDING_MERGE)
    write_file(pending, f"{old} {new}".encode())
    try:
        git.output(*FAST_FORWARD, new)
    except MemfsError as error:
        if "would be overwritten" not in error.cause and paths.intersection(git.uncommitted()):
            raise half_merged(new, error.cause) from None
        os.remove(pending)
        code = "dirty_tree" if "would be overwritten" in error.cause else error.code
        raise refusal(code, error.cause, "Commit or move what `git status --ignored` lists, and try again.") from None
    os.remove(pending)


def sync_resolve(git: Git, choices: Mapping[str, str]) -> Json:
    git_dir = git.line("rev-parse", "--absolute-git-dir")
    with letta_lock(os.path.join(git_dir, "letta-memory-operation.lock")):
        heads = find_heads(git)
        check_ready_to_merge(git, git_dir, heads)
        commit = commit_merge(git, heads, choices)
        before, after = tree_entries(git, heads.local), tree_entries(git, commit)
        check_writable(git, differing(before, after))
        fast_forward(git, git_dir, heads.local, commit, differing(before, after))
    created, deleted = after.keys() - before.keys(), before.keys() - after.keys()
    changes = {"created": created, "updated": differing(before, after) - created - deleted, "deleted": deleted}
    return {"ok": True, **{key: sorted(map(label_of, paths)) for key, paths in changes.items()}, "commit": commit}


# ==== 24. Arguments (pure) ============================================================================================

TOOL_DESCRIPTION = (
    "Search your own memory files (MemFS), including those not in your prompt. Returns the best files with the "
    "passages that answer. Search before saying that you do not know or remember something, and before writing a new "
    "memory, so that you update the note you have. After a miss, try other or fewer words, mode=hybrid, or "
    "action=history. Read-only."
)


class Argument(NamedTuple):
    kind: str  # a JSON Schema type, or "date"
    help: str
    choices: Sequence[str] = ()


MODES = ("keyword", "semantic", "hybrid")
# The tool's schema, the command's options and the checks all come from this table; the defaults are Request's.
ARGUMENTS = {
    "action": Argument("string", "history searches deleted or overwritten text", ("search", "status", "history")),
    "query": Argument("string", 'Words or a question, as plain text. Files holding a "quoted phrase" come first'),
    "mode": Argument("string", "semantic and hybrid also match by meaning (need QMD)", MODES),
    "limit": Argument("integer", f"Most files to return, up to {MAX_RESULTS}"),
    "files_only": Argument("boolean", "Paths alone"),
    "full": Argument("boolean", f"Each file's body, up to {FULL_CHARS} characters, instead of a snippet"),
    "path": Argument("array", "Only these folders or globs"),
    "exclude": Argument("array", "Not these folders or globs"),
    "where": Argument("array", "Only notes with this frontmatter, each as key=value"),
    "since": Argument("date", "Only notes dated on or after YYYY-MM-DD"),
    "until": Argument("date", "Only notes dated on or before YYYY-MM-DD"),
    "assets": Argument("boolean", "Also search other text files by content, and binary files by name"),
    "max_chars": Argument("integer", "Budget for the whole answer"),
    "format": Argument("string", "Form of the answer", ("text", "json")),
}
BOOLEAN_WORDS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


def bad_arguments(cause: str, fix: str) -> MemfsError:
    return MemfsError("bad_arguments", cause, fix)


def tool_schema() -> Json:
    properties: Json = {}
    for name, (kind, description, choices) in ARGUMENTS.items():
        default = Request._field_defaults[name]
        extras = {"enum": list(choices), "items": kind == "array" and {"type": "string"}, "default": default}
        properties[name] = {"type": "string" if kind == "date" else kind, "description": description}
        properties[name] |= {key: value for key, value in extras.items() if value}
    return {"type": "object", "properties": properties, "additionalProperties": False}


def parse_json(data: bytes, what: str) -> Any:
    if len(data) > MAX_REQUEST_BYTES:
        raise bad_arguments(f"{what} is over {MAX_REQUEST_BYTES >> 20} MB.", "Send less.")
    try:
        return json.loads(data)
    except (ValueError, RecursionError) as error:
        raise bad_arguments(f"{what} is not valid JSON ({error}).", "See --help for examples.") from None


def coerce(argument: Argument, value: object) -> object:
    """The value in its proper type, or ValueError with what is allowed. Hosts pass on whatever a model wrote."""
    text = str(value).strip() if isinstance(value, (str, int, float)) else ""
    if argument.choices:
        if text.lower() in argument.choices:
            return text.lower()
        raise ValueError(f"one of {', '.join(argument.choices)}")
    if argument.kind == "boolean":
        if text.lower() in BOOLEAN_WORDS:
            return BOOLEAN_WORDS[text.lower()]
        raise ValueError("true or false")
    if argument.kind == "integer":
        if re.fullmatch(r"\+?0*[1-9][0-9]{0,17}(?:\.0*)?", text):
            return int(text.partition(".")[0])
        raise ValueError("a whole number, 1 or more")
    if argument.kind == "date":
        return coerce_date(text)
    if argument.kind == "array":
        items: list[Any] = value if isinstance(value, list) else [value]
        if len(items) <= MAX_LIST_ITEMS and all(isinstance(item, str) and len(item) < 1_000 for item in items):
            return [item.strip() for item in items if item.strip()]
        raise ValueError(f"a list of up to {MAX_LIST_ITEMS} strings, each under 1,000 characters")
    if isinstance(value, (bool, list, dict)):
        raise ValueError("a string")
    return text


def coerce_date(text: str) -> str:
    import datetime

    readings = [text] if re.fullmatch(r"\d{4}-\d\d-\d\d", text) else find_dates(text[:40])
    if len(readings) == 1:
        with suppress(ValueError):
            return datetime.date.fromisoformat(readings[0]).isoformat()
    raise ValueError("a date, as YYYY-MM-DD")


def parse_request(arguments: object) -> Request:
    if not isinstance(arguments, dict):
        raise bad_arguments("The arguments are not a JSON object.", 'Send one like {"query": "deploy steps"}.')
    values: Json = {}
    for name, value in arguments.items():
        if name not in ARGUMENTS:
            raise bad_arguments(f"Unknown argument '{shortened(name, 60)}'.", f"Allowed: {', '.join(ARGUMENTS)}.")
        if value is not None and value != "":
            try:
                values[name] = coerce(ARGUMENTS[name], value)
            except ValueError as allowed:
                given = "that" if isinstance(value, (list, dict)) else shortened(json.dumps(value), 60)
                raise bad_arguments(f"{name} cannot be {given}.", f"It must be {allowed}.") from None
    request = Request(**values)
    if not request.query and request.action != "status":
        raise bad_arguments("The query is empty.", "Give words to search for, or ask for status.")
    if len(request.query) > MAX_QUERY_CHARS:
        raise bad_arguments(f"The query is over {MAX_QUERY_CHARS:,} characters.", "Send its key words.")
    if any(not pair.partition("=")[0] or "=" not in pair for pair in request.where):
        raise bad_arguments("A where filter is not key=value.", "Write it like type=person.")
    if request.until and request.since > request.until:
        raise bad_arguments("since is after until.", "Swap them.")
    return request


def parse_resolutions(text: str) -> dict[str, str]:
    """The chosen side by label."""
    items, choices = parse_json(encode(text), "--resolutions"), {}
    for item in items if isinstance(items, list) else [None]:
        if not (isinstance(item, dict) and isinstance(item.get("label"), str) and item.get("resolution") in SIDES):
            example = '[{"label": "system/persona", "resolution": "file"}]'
            raise bad_arguments("--resolutions has the wrong form.", f"Write {example}, with file or block.")
        if item["label"] in choices:
            raise bad_arguments(f"The label {item['label']} is repeated.", "Name each conflict once.")
        choices[item["label"]] = item["resolution"]
    return choices


# ==== 25. Filters (pure) ==============================================================================================


def path_test(patterns: Sequence[str], root: str) -> Callable[[str], object]:
    """Whether a path is, or is inside, one of the patterns. As in git, * crosses folders."""
    import fnmatch

    globs = []
    for given in patterns:
        pattern = caseless(os.path.normpath((given + "/").removeprefix(root + "/")).strip("/"))
        literal = "*" if pattern == "." else re.sub(r"([*?\[])", r"[\1]", pattern)  # A name may hold glob characters.
        forms = {literal, pattern, pattern.replace("**/", "")}
        if "/" not in pattern and literal != pattern:  # A bare glob matches at any depth.
            forms.add(f"*/{pattern}")
        globs += [form + ending for form in forms for ending in ("", "/*", ".md")]
    matches = re.compile("|".join(map(fnmatch.translate, globs))).match
    return lambda path: matches(caseless(path))


class Filter:
    """A request's path, exclude, where, since and until."""

    def __init__(self, request: Request, root: str) -> None:
        self.request = request
        self.is_set = any((request.path, request.exclude, request.where, request.since, request.until))
        self.facts = [fact(*pair.split("=", 1)) for pair in request.where]
        self.included = path_test(request.path, root) if request.path else None
        self.excluded = path_test(request.exclude, root) if request.exclude else None

    def admits_path(self, path: str) -> bool:
        return bool(not self.included or self.included(path)) and not (self.excluded and self.excluded(path))

    def admits_facts(self, facts: str) -> bool:
        return all(wanted in facts for wanted in self.facts)

    def admits_day(self, day: str) -> bool:
        return self.request.since <= day[:10] <= (self.request.until or "9999")


# ==== 26. Search commands =============================================================================================

MAX_NAMED_FILES = 5  # in one warning
MAX_LINKS_FOLLOWED = 8
MAX_OLDER_VERSIONS = 3
MAX_VERSIONS_CHECKED = 300
NO_FILES_LEFT = "The filters leave no files to search. Widen or drop them."


class Workspace:
    """All that is kept between calls for one memory."""

    def __init__(self, root: str, cache: str, env: Env, stemmer: Stemmer, progress: Callable[[], None]) -> None:
        self.root, self.cache, self.env, self.children = root, cache, env, Children()
        # Assets have an index of their own, so that they neither slow nor sway a plain search.
        self.notes, self.with_assets = (
            Index(root, os.path.join(self.cache, name), name == "assets.sqlite", stemmer, progress)
            for name in ("notes.sqlite", "assets.sqlite")
        )
        self.qmd = Qmd(QmdStore(root, os.path.join(self.cache, "qmd"), env, self.children))

    def git(self) -> Git:
        return Git(self.root, self.env, self.children)

    def index_for(self, request: Request) -> Index:
        return self.with_assets if request.assets else self.notes

    def close(self) -> None:
        self.children.cancel()
        self.qmd.close()
        self.notes.close()
        self.with_assets.close()


def change_days(space: Workspace, paths: list[str], warnings: list[str]) -> dict[str, str]:
    """When each file last changed. A fresh clone gives every file today's time, so git comes first."""
    days: dict[str, str] = {}
    try:
        days = commit_days(space.git()) if paths and is_repository(space.root) else {}
    except MemfsError as error:
        warnings.append(f"Dates come from modification times. {error}")
    for path in filterfalse(days.__contains__, paths):
        with suppress(OSError, OverflowError):
            seconds = os.lstat(os.fsencode(space.root) + b"/" + encode(path)).st_mtime
            days[path] = time.strftime("%Y-%m-%d", time.localtime(seconds))
    return days


def admitted_notes(space: Workspace, tables: Tables, request: Request, warnings: list[str]) -> set[int] | None:
    """Ids of the notes that pass the filters; None if there are no filters."""
    if not (test := Filter(request, space.root)).is_set:
        return None
    rows = tables.db.execute("SELECT path, id, day, facts FROM notes WHERE NOT skipped")
    notes = {decode(row[0]): row[1:] for row in rows if not request.where or test.admits_facts(row[3])}
    if request.path or request.exclude:
        notes = {path: notes[path] for path in filter(test.admits_path, notes)}
    if request.since or request.until:
        undated = [path for path, (_, day, _) in notes.items() if not day]
        if unclear := sorted(path for path in undated if has_field(notes[path][2], "date"))[:MAX_NAMED_FILES]:
            cause = f"The date in {', '.join(unclear)} is ambiguous or unreadable, so its last change counted."
            warnings.append(f"{cause} Write it as YYYY-MM-DD.")
        days = change_days(space, undated, warnings)
        notes = {path: row for path, row in notes.items() if test.admits_day(row[1] or days.get(path, ""))}
    if not notes:
        warnings.append(NO_FILES_LEFT)
    return {row[0] for row in notes.values()}


def find_candidates(tables: Tables, query: Query, admitted: set[int] | None, limit: int) -> list[Candidate]:
    """The best page of enough notes to fill the limit, and of those beyond it that could still move up."""
    needed, pages = max(limit, DEFAULT_RESULTS), dict[int, int]()
    for match in fts_queries(query):
        best = 0.0
        for page_id, score in tables.propose(match, 2 * (needed + SPARE_CANDIDATES), admitted):
            best = best or score
            if len(pages) >= needed + (SPARE_CANDIDATES if score >= CANDIDATE_CUTOFF * best else 0):
                break
            pages.setdefault(page_id >> PAGE_BITS, page_id)
    return list(map(tables.load, pages.values()))


def keyword_hits(tables: Tables, scorer: Scorer, admitted: set[int] | None) -> list[Hit]:
    """The candidates in order, after following the best one's links."""
    pool = {hit.candidate.note_id: hit for hit in scorer.hits if hit.score}
    for source in scorer.order(pool.values())[:1]:
        links = sorted(scorer.links(source).items(), key=lambda link: -link[1])
        for target, fit in links[:MAX_LINKS_FOLLOWED]:
            linked = tables.linked(source.candidate.path, target)
            if linked and linked != source.candidate.note_id and (admitted is None or linked in admitted):
                hit = pool.get(linked) or scorer.score(tables.load(linked << PAGE_BITS))
                if hit.score:
                    pool[linked] = follow_link(source, hit, fit)
    return scorer.order(favour_recent(list(pool.values())))


def fill_up(vector: list[Hit], keyword: list[Hit], limit: int, warnings: list[str]) -> list[Hit]:
    found = {hit.candidate.path for hit in vector}
    rest = [hit for hit in keyword if hit.candidate.path not in found][: max(0, limit - len(vector))]
    if rest:
        cause = f"QMD gives at most {QMD_MAX_HITS} passages, here from {counted(len(vector), 'file')}"
        warnings.append(f"{cause}; keyword results fill the rest.")
    return vector + [hit._replace(score=1 / rank) for rank, hit in enumerate(rest, len(vector) + 1)]


def problem_warnings(problems: list[Json]) -> Iterator[str]:
    for skipped, verb in ((True, "Skipped"), (False, "Could not fully read")):
        if named := [f"{item['path']} ({item['cause']})" for item in problems if item["skipped"] == skipped]:
            shown, rest = named[:MAX_NAMED_FILES], named[MAX_NAMED_FILES:]
            more = f"; and {len(rest):,} more, which status lists" if rest else ""
            yield f"{verb} {counted(len(named), 'file')}: {'; '.join(shown)}{more}."


def search_report(root: str, request: Request, query: Query, results: list[Json], warnings: list[str]) -> Json:
    warnings = warnings + query.warnings
    if cut := [result["path"] for result in results if result.get("cut") and not request.files_only]:
        warnings.append(f"Cut to {FULL_CHARS:,} characters around the match: {', '.join(cut)}.")
    return {
        "ok": True,
        "query": request.query,
        "mode": request.mode,
        "memory_dir": root,
        "results": [{"path": result["path"]} for result in results] if request.files_only else results,
        "unknown_words": query.unknown[:MAX_QUERY_TERMS],
        "warnings": warnings,
    }


def search(space: Workspace, request: Request) -> Json:
    index, nearest, qmd_warnings = space.index_for(request), list[str](), list[str]()
    if request.mode != "keyword":
        try:
            space.qmd.store.program()  # Fail before any passage is cut.
            index.use(space.qmd.survey)
            nearest, qmd_warnings = space.qmd.nearest(request.query)
        except MemfsError as error:
            request, qmd_warnings = request._replace(mode="keyword"), [f"Keyword results only. {error}"]

    def answer(tables: Tables) -> Json:
        warnings = [*qmd_warnings, *problem_warnings(index.problems(tables))]
        query, admitted = QueryPlanner(request.query, tables).plan(), admitted_notes(space, tables, request, warnings)
        scorer = Scorer(query, find_candidates(tables, query, admitted, request.limit))
        hits = keyword_hits(tables, scorer, admitted)
        if request.mode != "keyword":
            vector = space.qmd.hits(nearest, tables, scorer)
            vector = [hit for hit in vector if admitted is None or hit.candidate.note_id in admitted]
            # While embedding is unfinished, the nearest of what is ready must not bury a keyword match.
            if request.mode == "hybrid" or qmd_warnings:
                hits = scorer.order(fuse(hits, vector, scorer.doubt(hits[0]) if hits else 1))
            else:
                hits = fill_up(vector, hits, request.limit, warnings)
        results = [describe_hit(hit, scorer, request.full) for hit in hits[: request.limit]]
        return search_report(space.root, request, scorer.query, results, warnings)

    return index.use(answer)


def forgotten_hits(git: Git, request: Request, removals: list[Removal], present: Tables) -> tuple[Scorer, list[Hit]]:
    """Index what was removed, then check its best candidates against their old files and against today's memory."""
    past, test, hits = Tables(present.analyser.stemmer), Filter(request, git.root), list[Hit]()
    with closing(past.db), git.stream("cat-file", "--batch-command") as reader:
        past.db.execute("BEGIN")
        for removal in removals:
            past.store(removal.path, removal_text(removal))
        past.commit()
        query = QueryPlanner(request.query, past, present).plan()
        scorer = Scorer(query, find_candidates(past, query, None, 0))
        proposals = chain(*(past.propose(match, len(removals) + 1) for match in fts_queries(query)))
        for number in dict.fromkeys(page_id >> PAGE_BITS for page_id, _ in proposals):
            removal = removals[number - 1]  # Note ids count from 1.
            if not (old_text := note_text(removal.path, read_blob(reader, removal.blob))[0]):
                continue
            for note, candidate in recall(removal, old_text, present, past.analyser):
                hit = scorer.score(candidate._replace(id=number << PAGE_BITS))
                if hit.score and test.admits_facts(facts_of(note)):
                    hits.append(hit)
            enough = len({hit.candidate.path for hit in hits}) >= request.limit + SPARE_CANDIDATES
            if enough or len(hits) >= MAX_VERSIONS_CHECKED:
                break
    return scorer, favour_recent(hits)


def history(space: Workspace, request: Request) -> Json:
    git, test = space.git(), Filter(request, space.root)
    everything, warnings = read_removals(git, request.assets)
    removals = [removal for removal in everything if test.admits_path(removal.path) and test.admits_day(removal.date)]
    if everything and not removals:
        warnings.append(NO_FILES_LEFT)
    if request.mode != "keyword":
        warnings.append("History is searched by keyword only.")
    scorer, hits = space.index_for(request).use(lambda present: forgotten_hits(git, request, removals, present))

    def describe(hit: Hit) -> Json:
        removal, result = removals[hit.candidate.note_id - 1], describe_hit(hit, scorer, request.full)
        snippet = re.sub(r"\n{3,}", "\n\n", result["snippet"])
        return result | {"snippet": snippet, "commit": removal.commit, "date": removal.date, "subject": removal.subject}

    results = []
    for best in scorer.order(hits)[: request.limit]:
        others = [hit for hit in hits if hit.candidate.path == best.candidate.path and hit is not best and hit.masks]
        also = list(map(describe, sorted(others, key=lambda hit: -hit.score)[:MAX_OLDER_VERSIONS]))
        results.append(describe(best) | ({"also": also} if also else {}))
    report = search_report(space.root, request._replace(mode="keyword"), scorer.query, results, warnings)
    return report | {"action": "history"}


# ==== 27. Status and upkeep ===========================================================================================


def qmd_presence(env: Env) -> str:
    return "available" if find_qmd(env) else "not found"


def missing_status(error: NoMemoryError, env: Env) -> Json:
    facts = {"memory_dir": error.tried or None, "exists": False, "qmd": qmd_presence(env), "markdown_files": 0}
    return {"ok": True, **facts, "problem": str(error), "skipped": [], "warnings": []}


def qmd_status(space: Workspace) -> Json:
    facts: Json = {}
    try:
        facts["qmd_version"] = qmd_version(space.qmd.store)
        facts["qmd_model"] = chosen_model(space.env)
        space.notes.use(space.qmd.survey)
        facts["qmd_passages"], facts["qmd_pending"] = len(space.qmd.wanted), space.qmd.pending()
        space.qmd.model()
    except MemfsError as error:
        return facts | {"semantic": f"not ready. {error}"}
    waiting = f"{counted(facts['qmd_pending'], 'passage')} await embedding"
    return facts | {"semantic": waiting if facts["qmd_pending"] else "ready"}


def status(space: Workspace, memory: Memory) -> Json:
    index = space.notes
    count, problems = index.use(lambda tables: (tables.note_count(), index.problems(tables)))
    where_kept = f"in memory ({index.file}: {index.disk_problem})" if index.disk_problem else index.file
    try:
        sync = sync_summary(space.git()) if is_repository(space.root) else "not a git repository"
    except (MemfsError, OSError) as error:
        sync = f"unknown. {error}"
    return {
        "ok": True,
        "memory_dir": space.root,
        "exists": True,
        "qmd": qmd_presence(space.env),
        "markdown_files": count,
        "found_by": memory.found_by,
        "layout": "MEMORY.md (root notes are core)" if has_root_layout(space.root) else "system/ (its notes are core)",
        "index": where_kept,
        "sync": sync,
        **qmd_status(space),
        "skipped": problems,
        "warnings": [],
    }


def reindex(space: Workspace) -> Json:
    import shutil

    for cache in filter(os.path.isdir, (space.cache, outside_cache_dir(space.root, space.env))):
        doomed = f"{cache}.old"  # Renamed first, so that no other search writes into it as it is emptied.
        shutil.rmtree(doomed, ignore_errors=True)
        os.rename(cache, doomed)
        shutil.rmtree(doomed)
    count = space.notes.use(Tables.note_count)
    return {"ok": True, "markdown_files": count, "message": f"Indexed {counted(count, 'file')} in {space.root}."}


def qmd_setup(space: Workspace, say: Callable[[str], None]) -> Json:
    qmd, model = space.qmd, chosen_model(space.env)
    qmd.store.program()
    if is_remote(model) and not model_files(space.env, model):
        download_model(qmd.store, model, say)
    space.notes.use(qmd.survey)
    total, tell_anew = len(qmd.wanted), changing(qmd.pending)
    while pending := qmd.catch_up(2):
        if tell_anew():
            say(f"Embedded {total - pending:,} of {counted(total, 'passage')}")
    qmd.nearest("memory")  # Ready means that a query works.
    message = f"Semantic search is ready: {counted(total, 'passage')}."
    return {"ok": True, "model": model, "passages": total, "message": message}


# ==== 28. The session =================================================================================================

MAX_OPEN_MEMORIES = 8


class Session:
    """Runs the tool, for any number of memories."""

    def __init__(self, env: Env, progress: Callable[[], None] = lambda: None) -> None:
        self.env, self.progress, self.cancelled = env, progress, False
        self.stemmer: Stemmer | None = None
        self.spaces: dict[tuple[str, str], Workspace] = {}  # the one in use comes last

    def workspace(self, memory: Memory) -> Workspace:
        self.stemmer = self.stemmer or Stemmer()
        key = (memory.root, cache_dir(memory.root, self.env))  # .git may come or go between calls.
        space = self.spaces.pop(key, None) or Workspace(*key, self.env, self.stemmer, self.progress)
        if len(self.spaces) >= MAX_OPEN_MEMORIES:
            self.spaces.pop(next(iter(self.spaces))).close()
        self.spaces[key], space.children.cancelled = space, self.cancelled
        return space

    def call(self, request: Request, find: Callable[[], Memory]) -> Json:
        try:
            memory = find()
        except NoMemoryError as error:
            if request.action == "status":
                return missing_status(error, self.env)
            raise
        space, warnings = self.workspace(memory), list(memory.warnings)
        if request.limit > MAX_RESULTS:
            request = request._replace(limit=MAX_RESULTS)
            warnings.append(f"limit was lowered to {MAX_RESULTS}, the most allowed.")
        if request.action == "status":
            report = status(space, memory)
        else:
            report = (history if request.action == "history" else search)(space, request)
        return report | {"warnings": warnings + report["warnings"]}

    def cancel(self, everything: bool = False) -> None:
        """Stop the children of the memory in use, or of all. None starts until `cancelled` is cleared."""
        self.cancelled = True
        for space in list(self.spaces.values())[0 if everything else -1 :]:
            space.children.cancel()


# ==== 29. Output (pure) ===============================================================================================

QUOTE_BAR = "  | "  # Before every line of a note, so that none can pass for a result's header.


class Style(NamedTuple):
    """How a terminal shows results; the default is plain text."""

    prefix: str = ""  # makes a path one that an editor can open
    paint: Callable[[str, str], str] = lambda role, text: text


def to_json(value: object, ascii_only: bool = False) -> str:
    text = json.dumps(value, ensure_ascii=ascii_only)
    return text if text.isprintable() else re.sub(UNSAFE, lambda char: f"\\u{ord(char[0]):04x}", text)


def error_report(error: Exception) -> Json:
    if isinstance(error, MemfsError):
        code, message = error.code, str(error)
    elif isinstance(error, OSError):
        code, message = "io_error", f"{error}. Check the permissions and free space there."
    else:
        code, message = "internal", f"Unexpected {error!r:.300}. Try --reindex, and please report this."
    return {"ok": False, "error": {"code": code, "message": message}}


def result_lines(title: str, result: Json, style: Style) -> Iterator[str]:
    place = style.paint("path", printable(f"{style.prefix}{result['path']}:{result['line']}"))
    core = ", core: in the prompt" if result["core"] else ""
    conflict = ", CONFLICT: holds unmerged versions" if "conflict" in result else ""
    yield f"{title} {place} (score {result['score']:.2f}{core}{conflict})"
    if "commit" in result:
        yield printable(f"  removed: {result['date'][:10]} in {result['commit'][:10]} {result['subject']}")
    for label in ("description", "heading"):
        if result[label]:
            yield f"  {label}: {style.paint('text', printable(' '.join(result[label].split())))}"
    if result["snippet"]:
        lines = "\n".join(map(printable, result["snippet"].split("\n")))
        yield QUOTE_BAR + style.paint("text", lines).replace("\n", "\n" + QUOTE_BAR)
    for other in result.get("also", ()):
        yield from result_lines("  also", other | {"description": ""}, style)


def search_lines(report: Json, style: Style) -> Iterator[str]:
    results, in_history = report["results"], "action" in report
    unknown = printable(", ".join(report["unknown_words"]))
    nowhere = f" Found nowhere{' in removed text' if in_history else ''}: {unknown}." if unknown else ""
    if not results:
        if report.get("omitted"):
            yield "No result fits in max_chars."
        elif NO_FILES_LEFT in report["warnings"]:
            yield f"No matches. {NO_FILES_LEFT}"
        else:
            further = "" if in_history else ", or history for text that was deleted or overwritten"
            yield f"No matches.{nowhere} Try other words{further}."
    elif "line" not in results[0]:
        yield from (printable(result["path"]) for result in results)
    else:
        query, mode = shortened(" ".join(report["query"].split()), 80), "history" if in_history else report["mode"]
        yield printable(f'{counted(len(results), "file")} for "{query}" ({mode}), best {results[0]["path"]}.{nowhere}')
        for rank, result in enumerate(results, 1):
            yield ""
            yield from result_lines(f"{rank}.", result, style)


def status_lines(report: Json) -> Iterator[str]:
    for key, value in report.items():
        if key not in ("ok", "skipped", "warnings", "omitted"):
            shown = ("yes" if value else "no") if isinstance(value, bool) else "not set" if value is None else value
            yield printable(f"{key.upper() if key == 'memory_dir' else key}: {shown}")
    for item in report["skipped"]:
        yield printable(f"{'skipped' if item['skipped'] else 'partly read'}: {item['path']} ({item['cause']})")


def to_text(report: Json, style: Style) -> str:
    """The report without its warnings, which a shell wants on another stream."""
    if not report["ok"]:
        return printable(f"Error: {report['error']['message']}")
    if "message" in report:
        return printable(report["message"])
    return "\n".join(search_lines(report, style) if "results" in report else status_lines(report))


def warning_lines(report: Json) -> list[str]:
    return [printable(f"Warning: {warning}") for warning in report.get("warnings", ())]


def to_answer(report: Json) -> str:
    return "\n".join([to_text(report, Style()), *warning_lines(report)])


# ==== 30. The budget (pure) ===========================================================================================


def shorter_result(result: Json, size: int, query: str) -> Json:
    """Cut around the longest word of the query that the snippet holds."""
    snippet = result["snippet"]
    places = (snippet.lower().find(word) for word in sorted(query.lower().split(), key=len, reverse=True))
    start = min(next((place for place in places if place >= 0), 0) - size // 3, len(snippet) - size)
    snippet = "…" + snippet[clean_cut(snippet, max(0, start - 40), start) :] if start > 0 else snippet
    texts = {key: shortened(result[key], size // 3) for key in ("description", "heading")}
    return {key: result[key] for key in result if key != "also"} | texts | {"snippet": shortened(snippet, size)}


def smaller_report(report: Json, key: str, keep: int, size: int) -> Json:
    """With only `keep` of the items under `key` and, unless `size` is 0, with its texts cut to about that size."""
    kept, total = report[key][:keep], len(report[key])
    if size:
        kept = [shorter_result(item, size, report["query"]) if "snippet" in item else item for item in kept]
        report = report | {"warnings": [shortened(warning, max(size, 80)) for warning in report["warnings"]]}
        if "query" in report:
            report |= {"query": shortened(report["query"], size), "unknown_words": []}
    cut = f"Cut to fit max_chars; {total - len(kept)} of {total} {key} left out."
    return report | {key: kept, "omitted": total - len(kept), "warnings": [*report["warnings"], cut]}


def fit(report: Json, max_chars: int, render: Callable[[Json], str]) -> tuple[Json, str]:
    """The fullest form of the report within the budget, and its text. Letta counts UTF-16 units, so we do."""

    def size(text: str) -> int:
        return len(text) if text.isascii() else len(text.encode("utf-16-le")) // 2

    if size(text := render(report)) <= max_chars:
        return report, text
    # Ever smaller forms: fewer items, then a shorter first one, then none.
    key = "results" if "results" in report else "skipped"
    forms = [(keep, 0) for keep in range(len(report[key]) - 1, 0, -1)]
    forms += [(1, int(FULL_CHARS * 0.8**step)) for step in range(24)] + [(0, 40)]
    low, high = 0, len(forms) - 1
    while low < high:
        middle = (low + high) // 2
        fits = size(render(smaller_report(report, key, *forms[middle]))) <= max_chars
        low, high = (low, middle) if fits else (middle + 1, high)
    report = smaller_report(report, key, *forms[low])
    if size(text := render(report)) > max_chars:
        raise bad_arguments("max_chars is too small.", f"Use {size(text)} or more.")
    return report, text


# ==== 31. MCP server ==================================================================================================

NEW_PROTOCOL = "2026-07-28"
OLD_PROTOCOLS = ("2025-11-25", "2025-06-18", "2024-11-05")  # Not 2025-03-26, which would oblige us to take batches.
META = "io.modelcontextprotocol/"
PARSE_ERROR, BAD_REQUEST, NO_METHOD, BAD_PARAMS, BAD_VERSION = -32700, -32600, -32601, -32602, -32022
LAST_CALL_SECONDS = 1.5  # Clients wait two seconds for us to exit.


class RpcError(Exception):
    def __init__(self, code: int, message: str, **details: object) -> None:
        super().__init__(message)
        self.reply = {"error": {"code": code, "message": message, **details}}


def tool_result(session: Session, get_arguments: Callable[[], Any], find: Callable[[], Memory], ceiling: float) -> Json:
    """No failure of a call ends the server."""
    arguments = None
    try:
        request = parse_request(arguments := get_arguments())
        render = to_json if request.format == "json" else to_answer
        text, failed = fit(session.call(request, find), int(min(request.max_chars, ceiling)), render)[1], False
    except Exception as error:
        wants_json = isinstance(arguments, dict) and str(arguments.get("format")).lower() == "json"
        text, failed = (to_json if wants_json else to_answer)(error_report(error)), True
    return {"content": [{"type": "text", "text": text}], "isError": failed}


def read_lines(read_line: Callable[[int], bytes]) -> Iterator[bytes]:
    """A line past the limit comes cut, and its rest is dropped unread."""
    while line := read_line(MAX_REQUEST_BYTES + 1):
        if line.strip():
            yield line
        while line and not line.endswith(b"\n"):
            line = read_line(MAX_REQUEST_BYTES)


def read_message(line: bytes) -> Json:
    try:
        message = parse_json(line, "The request")
    except MemfsError as error:
        raise RpcError(PARSE_ERROR, str(error)) from None
    if not isinstance(message, dict) or type(message.get("id", 0)) not in (int, str):
        raise RpcError(BAD_REQUEST, "Send one request object a line, with a string or integer id.")
    return message


class Server:
    """JSON-RPC on standard input and output. One thread reads, so that a slow call cannot hide a ping or a cancel."""

    def __init__(self, session: Session, find: Callable[[], Memory]) -> None:
        import queue
        import threading

        self.session, self.find, self.initialized = session, find, False
        self.calls: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        self.awaited: set[int | str] = set()
        self.running: int | str | None = None
        self.output_lock = threading.Lock()
        self.reader = threading.Thread(target=self.read, daemon=True)

    def serve(self) -> None:
        self.reader.start()
        while call := self.calls.get():
            self.session.cancelled, self.running = False, call["id"]
            if self.running in self.awaited:
                self.respond(call)
            self.running = None

    def read(self) -> None:
        try:
            for line in read_lines(sys.stdin.buffer.readline):
                try:
                    self.receive(read_message(line))
                except RpcError as error:
                    self.send(error.reply)
        finally:
            self.calls.put(None)
        time.sleep(LAST_CALL_SECONDS)
        while True:  # Calls still queued are answered, but no longer wait for a child.
            self.session.cancel(everything=True)
            time.sleep(0.05)

    def receive(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params")
        if "id" in message and "result" not in message and "error" not in message:
            self.awaited.add(message["id"])
            (self.calls.put if method == "tools/call" else self.respond)(message)
        elif method == "notifications/cancelled" and isinstance(params, dict):
            cancelled = params.get("requestId")
            if isinstance(cancelled, (int, str)) and cancelled in self.awaited:
                self.awaited.discard(cancelled)
                if cancelled == self.running:
                    self.session.cancel()

    def send(self, reply: Json) -> None:
        with self.output_lock:
            sys.stdout.buffer.write(json.dumps({"jsonrpc": "2.0", **reply}).encode() + b"\n")
            sys.stdout.buffer.flush()

    def respond(self, message: Json) -> None:
        method, params = message.get("method"), message.get("params", {})
        try:
            if message.get("jsonrpc") != "2.0" or not isinstance(method, str):
                raise RpcError(BAD_REQUEST, "Not a JSON-RPC 2.0 request.")
            if not isinstance(params, (dict, type(None))):
                raise RpcError(BAD_PARAMS, "params must be an object.")
            reply: Json = {"result": self.result(method, params or {})}
        except RpcError as error:
            reply = dict(error.reply)
        if message["id"] in self.awaited:
            self.awaited.discard(message["id"])
            self.send({"id": message["id"], **reply})

    def result(self, method: str, params: Json) -> Json:
        """A new client states its protocol in every request; an old one, once, in `initialize`."""
        meta = params["_meta"] if isinstance(params.get("_meta"), dict) else {}
        if (version := meta.get(META + "protocolVersion")) is None:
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
        caching = {} if method == "tools/call" else {"ttlMs": 3_600_000, "cacheScope": "public"}
        return result | caching | {"resultType": "complete", "_meta": {META + "serverInfo": IDENTITY}}

    def old_result(self, method: str, params: Json) -> Json:
        if method == "initialize":
            self.initialized, asked = True, params.get("protocolVersion")
            version = asked if asked in OLD_PROTOCOLS else OLD_PROTOCOLS[0]
            return {"protocolVersion": version, "capabilities": {"tools": {}}, "serverInfo": IDENTITY}
        if method.startswith(("tools/", "server/")) and not self.initialized:
            raise RpcError(BAD_PARAMS, "Send initialize first, or a protocol version in _meta.")
        return {} if method == "ping" else self.tools_result(method, params)

    def tools_result(self, method: str, params: Json) -> Json:
        if method == "tools/list":
            tool = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "inputSchema": tool_schema()}
            return {"tools": [tool | {"annotations": {"readOnlyHint": True, "openWorldHint": False}}]}
        if method != "tools/call":
            raise RpcError(NO_METHOD, "Unknown method. This server has tools only.")
        arguments = {} if params.get("arguments") is None else params["arguments"]
        if params.get("name") != TOOL_NAME or not isinstance(arguments, dict):
            raise RpcError(BAD_PARAMS, f"The only tool is {TOOL_NAME}, and its arguments are an object.")
        return tool_result(self.session, lambda: arguments, self.find, math.inf)


# ==== 32. Letta bridge ================================================================================================

SCRIPT_NAME, BRIDGE_NAME = "memfs_search.py", "memfs_search.mjs"
BRIDGE_MARK = "// Written by memfs_search.py"
BRIDGE = """, which holds all the logic. Letta Code loads only JavaScript.
import { spawn } from "node:child_process";
import { existsSync } from "node:fs";
import { dirname } from "node:path";
import { createInterface } from "node:readline";
import { fileURLToPath } from "node:url";

const CONFIG = __CONFIG__;
const SCRIPT = CONFIG.script.startsWith("/") ? CONFIG.script : fileURLToPath(new URL(CONFIG.script, import.meta.url));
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

  function start([python, ...others]) {
    const started = (child = spawn(python, ["-I", "-S", SCRIPT, "--letta"], { cwd: dirname(SCRIPT) }));
    let ready = false, errors = "";
    const ended = (cause) => {
      if (child !== started) return;
      child = null;
      if (!ready && others.length) return start(others);
      const text = ready
        ? `memfs_search stopped (${cause}). Try again.`
        : `memfs_search needs Python 3.9 or newer as python3 on PATH (${cause}). Install it, and try again.`;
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
      finish(id, failure("The search was cancelled."));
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
        const { content: [{ text }] } = await ask(ctx, { command: ctx.args ?? "" });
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


def bridge_source(script: str, pythons: Sequence[str], owns_script: bool = False) -> str:
    """`script` is absolute for a loose mod, which runs from a cached copy, and relative for a package."""
    tool = {"name": TOOL_NAME, "description": TOOL_DESCRIPTION, "parameters": tool_schema()}
    config = {"script": script, "ownsScript": owns_script, "pythons": pythons, "maxBytes": MAX_REQUEST_BYTES - 100}
    return BRIDGE_MARK + BRIDGE.replace("__CONFIG__", json.dumps(config | {"tool": tool}))


def installed_files(env: Env) -> tuple[str, str, list[str]]:
    """Where the script and the bridge go, and which of them an earlier install wrote."""
    script, bridge = (os.path.join(letta_dir(env), "mods", name) for name in (SCRIPT_NAME, BRIDGE_NAME))
    source = decode(read_file(bridge))
    if not source.startswith(BRIDGE_MARK):
        return script, bridge, []
    return script, bridge, [bridge, script] if '"ownsScript": true' in source else [bridge]


def install(env: Env) -> Json:
    script, bridge, ours = installed_files(env)
    if os.path.lexists(bridge) and bridge not in ours:
        raise MemfsError("not_ours", f"{bridge} was not written by this script.", "Move it away, and install again.")
    os.makedirs(os.path.dirname(script), exist_ok=True)
    copies = os.path.islink(script) or not (os.path.exists(script) and os.path.samefile(script, __file__))
    if copies:
        with open(__file__, "rb") as source:
            write_file(script, source.read(), 0o755)
    write_file(bridge, bridge_source(script, [sys.executable, "python3"], copies or script in ours).encode(), 0o644)
    message = f"Installed {script} and {bridge}. In Letta Code, run /reload."
    return {"ok": True, "files": [script, bridge], "message": message}


def uninstall(env: Env) -> Json:
    ours = [path for path in installed_files(env)[2] if os.path.lexists(path)]
    for path in ours:
        os.remove(path)
    message = f"Removed {' and '.join(ours)}. In Letta Code, run /reload." if ours else "Nothing was installed."
    return {"ok": True, "files": ours, "message": message}


# ==== 33. Options (pure) ==============================================================================================

EXAMPLES = """examples:
  memfs_search.py when is the dentist
  memfs_search.py --agent Ada --path projects --since 2026-01-01 deploy
  memfs_search.py --history home address
  memfs_search.py -- rm -rf          (words after -- are never options)
  echo '{"query": "deploy", "limit": 3}' | memfs_search.py --json
  memfs_search.py --sync resolve --resolutions '[{"label": "system/persona", "resolution": "file"}]'
"""
ACTIONS = {
    "status": "show which memory is searched, and what is skipped",
    "history": "search text that commits deleted or overwrote",
    "mcp": "serve the tool over MCP on standard input and output",
    "install": "add the tool to Letta Code",
    "uninstall": "remove it from Letta Code",
    "qmd_setup": "prepare semantic search; the only command that may download",
    "reindex": "throw away this memory's cache, and rebuild the keyword index",
    "version": "print the version",
    "letta": argparse.SUPPRESS,
}
METAVARS = {"path": "GLOB", "exclude": "GLOB", "where": "KEY=VALUE", "since": "DATE", "until": "DATE", "query": "TEXT"}
DASH_HINT = "Put -- before words that start with a dash, or see --help."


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
        formatter_class=lambda prog: argparse.RawDescriptionHelpFormatter(prog, max_help_position=30, width=100),
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
        add_help=False,
    )
    add = parser.add_argument_group("search").add_argument
    for name, (kind, description, choices) in ARGUMENTS.items():
        form: Json = {"action": "store_true"}
        if kind != "boolean":
            metavar = "|".join(choices) or METAVARS.get(name, "N")
            form = {"action": "append" if kind == "array" else "store", "metavar": metavar}
        flags = ["-n", flag(name)] if name == "limit" else [flag(name)]
        add(*flags, help=description, **form)
    add("--memory-dir", metavar="DIR", help="The memory folder (default: MEMORY_DIR, AGENT_ID, or the only agent)")
    add("--agent", metavar="ID_OR_NAME", help="The agent whose memory to search")
    add("--json", action="store_true", help="Answer in JSON; with no words, read arguments as JSON from standard input")
    add = parser.add_argument_group("other actions").add_argument
    for name, description in ACTIONS.items():
        add(flag(name), action="store_true", help=description)
    add("--sync", choices=("status", "diff", "resolve"), help="compare with the remote copy, or settle conflicts")
    add("--resolutions", metavar="JSON", help="for --sync resolve: file (local) or block (remote) for each conflict")
    add("-h", "--help", action="store_true", help="show this help")
    return parser


def parse_command_line(argv: Sequence[str]) -> tuple[str, Json, Json]:
    """The action ("" for a search), the tool's arguments, and the other options."""
    end = argv.index("--") if "--" in argv else len(argv)
    namespace, words = build_parser().parse_known_args(argv[:end])
    options = vars(namespace)
    if "help" in options:
        return "help", {}, options
    for word in words:
        if word.startswith("-") and word.lstrip("-")[:1].isalpha() and " " not in word:
            raise bad_arguments(f"Unknown option {shortened(word, 60)}.", DASH_HINT)
    arguments = {name: options.pop(name) for name in ARGUMENTS if name in options}
    if words := [*filter(None, [arguments.get("query")]), *words, *argv[end + 1 :]]:
        arguments["query"] = decode(encode(" ".join(words)))  # Under LANG=C, UTF-8 arrives as stray bytes.
    actions = [name for name in (*ACTIONS, "sync") if name in options]
    if len(actions) > 1:
        raise bad_arguments(f"{' and '.join(map(flag, actions))} cannot be combined.", DASH_HINT)
    action = actions[0] if actions else ""
    if words and action not in ("", "history"):
        raise bad_arguments(f"{flag(action)} takes no words.", DASH_HINT)
    if ("resolutions" in options) != (options.get("sync") == "resolve"):
        raise bad_arguments("--sync resolve and --resolutions go together.", "See --help for an example.")
    if action in ("status", "history"):
        arguments["action"], action = action, ""
    if action and (unused := sorted(arguments.keys() - {"format"})):
        raise bad_arguments(f"{flag(unused[0])} does not apply to {flag(action)}.", "Leave it out.")
    return action, arguments, options


# ==== 34. Serving Letta ===============================================================================================


def slash_arguments(command: str) -> Json:
    """/memfs-search takes the command line's search options, and none that writes or picks a memory."""
    action, arguments, options = parse_command_line(command.split() or ["--status"])
    if action or options.keys() - {"status", "history"}:
        raise bad_arguments("/memfs-search only searches.", "It takes words, search options, --history and --status.")
    return arguments


class LettaServer(Server):
    """For the bridge: one process serves many agents, so each call names its memory."""

    def result(self, method: str, params: Json) -> Json:
        if method == "ping":
            return {}
        is_command = "command" in params
        result = tool_result(
            self.session,
            lambda: slash_arguments(params["command"]) if is_command else params["arguments"],
            lambda: host_memory(self.session.env, params["memory"]),
            MAX_ANSWER_CHARS,
        )
        if is_command:  # Letta renders a command's output as markdown.
            result["content"][0]["text"] = fenced(result["content"][0]["text"])
        return result


# ==== 35. The terminal ================================================================================================

COLOURS = {"path": "\x1b[1;36m", "match": "\x1b[1;33m", "plain": "\x1b[0m"}


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


class IndexProgress:
    """Silent for the first second, which is all that most indexing takes."""

    def __init__(self) -> None:
        self.files, self.next_report = 0, 0.0

    def __call__(self) -> None:
        self.files += 1
        if time.monotonic() > self.next_report:
            if self.next_report:
                say(f"Indexing: {counted(self.files, 'file')} so far")
            self.next_report = time.monotonic() + 1


def terminal_style(report: Json, session: Session) -> Style:
    """Paths that open from here and, unless NO_COLOR is set, the query's words in colour."""
    if not (sys.stdout.isatty() and session.stemmer and "results" in report):
        return Style()
    root = report["memory_dir"]
    prefix = min(root, os.path.relpath(root), key=len).removeprefix("./") + "/"
    style = Style("" if prefix == "./" else prefix)
    if session.env.get("NO_COLOR") or session.env.get("TERM") == "dumb":
        return style
    analyser = Analyser(session.stemmer)
    words = [word for wishes in parse_wishes(report["query"]).values() for wish in wishes for word in wish.words]
    words += re.findall(r'searched for "(\w+)"', " ".join(report["warnings"]))
    stems = set(session.stemmer.stems(words).values())
    prefixes = tuple(word for word in words if len(word) >= MIN_PREFIX_LETTERS and word.isalpha())
    unspaced = "".join(f"{low}-{high}" for low, high, _ in UNSPACED)

    def highlight(word: re.Match[str]) -> str:
        matches = any(
            term in stems or term.startswith(prefixes)
            for term in "".join(chain(*analyser.runs(analyser.number([word[0]])))).split()
        )
        return COLOURS["match"] + word[0] + COLOURS["plain"] if matches else word[0]

    def paint(role: str, text: str) -> str:
        if role == "text":
            return re.sub(f"[{unspaced}]|[^\\s!-/:-@\\[-`{{-~{unspaced}]+[+#]*", highlight, text)
        return COLOURS[role] + text + COLOURS["plain"]

    return style._replace(paint=paint)


def console_json(report: Json) -> str:
    return to_json(report, ascii_only=sys.stdout.encoding.lower() != "utf-8")


def show(report: Json, session: Session, as_json: bool, is_piped: bool = False) -> None:
    """With `is_piped`, standard output holds paths or nothing."""
    if as_json:
        print(console_json(report), flush=True)
        return
    is_aside = not report["ok"] or (is_piped and not report.get("results", True))
    print(to_text(report, terminal_style(report, session)), file=sys.stderr if is_aside else sys.stdout, flush=True)
    for line in warning_lines(report):
        say(line)


# ==== 36. Main ========================================================================================================


def read_arguments() -> Any:
    if sys.stdin is None or sys.stdin.isatty():
        raise bad_arguments("--json needs words, or a JSON object on standard input.", "See --help for examples.")
    return parse_json(sys.stdin.buffer.read(MAX_REQUEST_BYTES + 1), "Standard input")


def run_action(action: str, options: Json, session: Session, find: Callable[[], Memory]) -> Json:
    """Every action but the tool's own three."""
    if action == "version":
        return {"ok": True, "version": VERSION, "message": f"{TOOL_NAME} {VERSION}"}
    if action in ("install", "uninstall"):
        return (install if action == "install" else uninstall)(session.env)
    choices = parse_resolutions(options["resolutions"]) if "resolutions" in options else {}
    space = session.workspace(memory := find())
    if action != "sync":
        report = reindex(space) if action == "reindex" else qmd_setup(space, say)
    elif options["sync"] == "resolve":
        report = sync_resolve(space.git(), choices)
    else:
        report = sync_status(space.git()) if options["sync"] == "status" else sync_diff(space.git(), space.cache)
    return report | ({"warnings": list(memory.warnings)} if memory.warnings else {})


def run(argv: Sequence[str], session: Session, as_json: bool) -> None:
    action, arguments, options = parse_command_line(argv)

    def find() -> Memory:
        return find_memory(session.env, options.get("memory_dir"), options.get("agent"))

    if action in ("mcp", "letta"):
        return (Server if action == "mcp" else LettaServer)(session, find).serve()
    if action == "help":
        return print(build_parser().format_help(), end="", flush=True)
    session.progress = IndexProgress()
    if action:
        return show(run_action(action, options, session, find), session, as_json)
    if "json" in options and not arguments.keys() & {"query", "action"}:
        given = read_arguments()
        arguments = arguments | given if isinstance(given, dict) else given
    request, render = parse_request(arguments), console_json if as_json else to_answer
    report = fit(session.call(request, find), request.max_chars, lambda report: render(report) + "\n")[0]
    return show(report, session, as_json, request.files_only)


def main(argv: Sequence[str]) -> int:
    # Read before argparse runs, so that its errors too come as JSON.
    flags = [part.lower() for word in takewhile("--".__ne__, argv) for part in word.split("=")]
    as_json = "--json" in flags or "--sync" in flags or ("--format", "json") in zip(flags, flags[1:])
    session = Session(os.environ)
    try:
        run(argv, session, as_json)
    except BrokenPipeError:
        pass
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        with suppress(BrokenPipeError):
            show(error_report(error), session, as_json)
        return 2 if isinstance(error, MemfsError) and error.code == "bad_arguments" else 1
    finally:
        session.cancel(everything=True)
    return 0


if __name__ == "__main__":
    import signal

    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)  # as for Ctrl-C, so that children are stopped
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    # All is flushed and closed, and tearing down the interpreter would add a tenth to a search.
    os._exit(main(sys.argv[1:]))
