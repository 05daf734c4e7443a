"""Drive memfs_search.py from outside, as a shell or a host does."""

import ctypes
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import mean

import memfs_search

PROJECT = Path(__file__).resolve().parent.parent
SCRIPT = PROJECT / "memfs_search.py"
COMMAND = [sys.executable, str(SCRIPT)]
WINDOWS = sys.platform == "win32"
SESSIONS = []  # opened in this process


def note(body, **fields):
    return "".join(["---\n", *(f"{key}: {value}\n" for key, value in fields.items()), "---\n", body, "\n"])


def filler(lines):
    return "".join(f"Watered plant number {number} and swept the floor.\n" for number in range(lines))


def paths(report):
    return [result["path"] for result in report["results"]]


def changes(memory, query, **arguments):
    return memory.search(query, action="history", **arguments)["results"]


def shows(text, evidence):
    """Whether most of the evidence's three-word runs can be read in the text."""
    shown, wanted = (re.findall(r"[^\W_]+", part.casefold()) for part in (text, evidence))
    runs = [" ".join(wanted[start : start + 3]) for start in range(max(1, len(wanted) - 2))]
    return mean(f" {run} " in f" {' '.join(shown)} " for run in runs) >= 0.6


def eventually(condition, seconds=30):
    deadline = time.monotonic() + seconds
    while not (outcome := condition()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return outcome


def processes(marker):
    """Ids of the live processes whose command line holds `marker`."""
    table = subprocess.run(["ps", "-Aww", "-o", "pid=,args="], capture_output=True, text=True, errors="replace").stdout
    return [int(line.split()[0]) for line in table.splitlines() if str(marker) in line]


def without_fts5(memory):
    """The environment for a stand-in, since no Python here lacks it."""
    (memory.home / "sitecustomize.py").write_text(
        "import sqlite3\n"
        "class Plain(sqlite3.Connection):\n"
        "    def executescript(self, sql):\n"
        "        return super().executescript(sql.replace('fts5', 'absent'))\n"
        "sqlite3.connect = lambda *args, **options: Plain(*args, **options)\n"
    )
    return {"PYTHONPATH": str(memory.home)}


def heed_ctrl_c():
    """For `preexec_fn`. A shell's background job, and so all that it starts, ignores SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def as_ordinary_user():
    """For `preexec_fn`. Where root runs the tests, as in containers, it gives up its right to ignore permissions."""
    if os.geteuid() == 0:
        drop_capability, override_permissions = 24, (1, 2, 3)
        for capability in override_permissions:
            assert ctypes.CDLL(None).prctl(drop_capability, capability, 0, 0, 0) == 0


class Memory:
    """A memory folder, and a home of its own for the programs that search it."""

    def __init__(self, home, root=None):
        self.home, self.root = Path(home), Path(root or Path(home) / "memory")
        self.root.mkdir(parents=True, exist_ok=True)
        self.env = {"PATH": os.environ["PATH"], "HOME": str(home), "MEMORY_DIR": str(self.root), "LANG": "C.UTF-8"}
        self.env |= {"GIT_CONFIG_NOSYSTEM": "1", "PYTHONWARNINGS": "error"}
        if WINDOWS:
            self.env |= {name: os.environ[name] for name in ("SYSTEMROOT", "TEMP", "PATHEXT")}
            self.env |= {"USERPROFILE": str(home), "LOCALAPPDATA": str(self.home / ".cache")}

    def write(self, files):
        """None deletes a file."""
        for name, content in files.items():
            path = self.root / name
            path.parent.mkdir(parents=True, exist_ok=True)
            if content is None:
                path.unlink()
            else:
                path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return self

    def run(self, *argv, stdin="", env=None, **options):
        env = {name: str(value) for name, value in (self.env | (env or {})).items() if value is not None}
        options = {"cwd": self.home, "timeout": 120, "encoding": "utf-8"} | options
        done = subprocess.run([*COMMAND, *map(str, argv)], input=stdin, env=env, capture_output=True, **options)
        assert not re.search(r"\wWarning\b", done.stderr), done.stderr  # one that Python could not raise
        return done

    def json(self, *argv, **options):
        return json.loads(self.run("--json", *argv, **options).stdout)

    def search(self, query, **arguments):
        report = self.json(stdin=json.dumps({"query": query, **arguments}))
        assert report["ok"], report
        return report

    def find(self, query, **arguments):
        return paths(self.search(query, **arguments))

    def session(self, cache=".cache"):
        SESSIONS.append(memfs_search.Session(self.env | {memfs_search.CACHE_HOME[0]: str(self.home / cache)}))
        return SESSIONS[-1]

    def search_here(self, query, session=None, **arguments):
        """In this process, for tests that patch the script or keep a session."""
        session = session or self.session()
        request = memfs_search.parse_request({"query": query, "format": "json", **arguments})
        reply = session.call(request, lambda: memfs_search.Memory(str(self.root), "test"))
        return json.loads(memfs_search.to_json(reply(request.max_chars)))

    def git(self, *argv, env=None, check=True):
        options = {"cwd": self.root, "env": self.env | (env or {}), "capture_output": True, "encoding": "utf-8"}
        return subprocess.run(["git", *map(str, argv)], check=check, input="", **options).stdout.strip()

    def init(self, name="Ada"):
        self.git("init", "--initial-branch=main")
        return self.identify(name)

    def identify(self, name):
        self.git("config", "user.name", name)
        self.git("config", "user.email", "agent@example.org")
        return self

    def commit(self, files, subject="Edit", date="2026-01-01"):
        self.write(files).git("add", "--all")
        dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), f"{date}T12:00:00Z")
        self.git("commit", "--allow-empty", "--no-verify", "--message", subject, env=dates)
        return self.git("rev-parse", "HEAD")

    @property
    def cache(self):
        return Path(self.json("--status")["index"]).parent


def close_sessions():
    while SESSIONS:
        SESSIONS.pop().close()


@contextmanager
def scratch_memory():
    """For property-based tests, which need one for each example."""
    with tempfile.TemporaryDirectory() as home:
        try:
            yield Memory(home)
        finally:
            close_sessions()


class Server:
    """A `--mcp` child."""

    def __init__(self, memory, handshake=True):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        self.child = subprocess.Popen([*COMMAND, "--mcp"], env=memory.env, encoding="utf-8", **pipes)
        self.last_id = 0
        if handshake:
            self.request("initialize", {"protocolVersion": "2025-11-25", "capabilities": {}})

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.child.communicate(timeout=30)

    def write(self, line):
        print(line, file=self.child.stdin, flush=True)

    def read(self):
        return json.loads(self.child.stdout.readline())

    def send(self, method, params, **message):
        self.write(json.dumps({"jsonrpc": "2.0", "method": method, "params": params, **message}))

    def request(self, method, params):
        self.last_id += 1
        self.send(method, params, id=self.last_id)
        return self.read()

    def call(self, **arguments):
        return self.request("tools/call", {"name": "memfs_search", "arguments": arguments})["result"]

    def search(self, query, **arguments):
        result = self.call(query=query, format="json", **arguments)
        assert not result["isError"], result
        return json.loads(result["content"][0]["text"])

    def find(self, query, **arguments):
        return paths(self.search(query, **arguments))

    def text(self, query, **arguments):
        return self.call(query=query, **arguments)["content"][0]["text"]
