"""Real Letta Code in a throwaway home, with every service address pointed at a mock model on loopback."""

import json
import os
import shlex
import shutil
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from support import Memory, eventually

TOOL = "memfs_search"


class MockModel(ThreadingHTTPServer):
    """Answers each prompt that it has calls for with those calls, all at once, and keeps their results."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.calls, self.results, self.requests = {}, {}, []
        self.awaited = {}  # The results to wait for after a call, since a subagent ends with its parent's turn.
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def plan(self, *calls):
        """A prompt, and the ids of its calls. Each is a tool's name and its arguments."""
        prompt = f"Do job {os.urandom(4).hex()}."
        self.calls[prompt] = {f"call_{os.urandom(4).hex()}": call for call in calls}
        return prompt, list(self.calls[prompt])

    def answer(self, request):
        self.requests.append(request)
        for message in request["messages"]:
            if "tool_call_id" in message:
                content = message["content"]
                text = content if isinstance(content, str) else "".join(part["text"] for part in content)
                self.results[message["tool_call_id"]] = text
        if awaited := self.awaited.pop(request["messages"][-1].get("tool_call_id"), None):
            eventually(lambda: self.results.keys() >= set(awaited), 60)
        asked = str([message["content"] for message in request["messages"] if message["role"] == "user"])
        prompt = next((prompt for prompt in list(self.calls) if prompt in asked and request.get("tools")), None)
        calls = [
            {"index": index, "id": key, "type": "function", "function": {"name": name, "arguments": json.dumps(value)}}
            for index, (key, (name, value)) in enumerate(self.calls.pop(prompt, {}).items())
        ]
        return {"role": "assistant", **({"tool_calls": calls} if calls else {"content": "done"})}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply("/v1/models", "application/json", lambda: json.dumps({"data": [{"id": "mock"}]}))

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))

        def stream():
            delta = self.server.answer(json.loads(body))
            choice = {"index": 0, "delta": delta, "finish_reason": "tool_calls" if "tool_calls" in delta else "stop"}
            return f"data: {json.dumps({'id': 'test', 'model': 'mock', 'choices': [choice]})}\n\ndata: [DONE]\n\n"

        self.reply("/v1/chat/completions", "text/event-stream", stream)

    def reply(self, path, content_type, make_body):
        if self.path != path:
            return self.send_error(404)
        data = make_body().encode()
        self.send_response(200)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        return self.wfile.write(data)

    def log_message(self, *_):
        pass


class Letta:
    def __init__(self, home):
        self.home, self.model = home, MockModel()
        url = f"http://127.0.0.1:{self.model.server_port}"
        switches = ("DO_NOT_TRACK", "DISABLE_AUTOUPDATER", "LETTA_CODE_OFFLINE", "LETTA_SKIP_KEYCHAIN_CHECK")
        services = ("LETTA", "LETTA_AUTH", "LETTA_MEMFS", "LETTA_UPDATE_REGISTRY")
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(home),
            "TMPDIR": str(home),
            "GIT_CONFIG_NOSYSTEM": "1",
            "LETTA_CODE_TELEM": "0",
            **dict.fromkeys(switches, "1"),
            **{f"{service}_BASE_URL": url for service in services},
            "LMSTUDIO_BASE_URL": f"{url}/v1",
            "OLLAMA_BASE_URL": f"{url}/absent",
            "LLAMA_CPP_BASE_URL": f"{url}/absent",
        }
        (home / "project").mkdir()

    def run(self, *argv, env=None):
        options = {"cwd": self.home / "project", "stdin": subprocess.DEVNULL, "text": True, "timeout": 120}
        return subprocess.check_output(["letta", *map(str, argv)], env=self.env | (env or {}), **options)

    def create_agent(self, files):
        created = self.run("--backend", "local", "agents", "create", "--name", "test", "--model", "lmstudio/mock")
        agent = json.loads(created)["id"]
        self.memory(agent).commit(files)
        return agent

    def memory(self, agent):
        return Memory(self.home, self.home / ".letta/lc-local-backend/memfs" / agent / "memory")

    def call(self, agent, *calls, env=None):
        """What the model got back for each call."""
        prompt, keys = self.model.plan(*((TOOL, call) for call in calls))
        self.run("--backend", "local", "--agent", agent, "-p", prompt, env=env)
        return [self.model.results[key] for key in keys]

    def delegate(self, agent, subagent, *calls, task=""):
        """What a subagent of `agent` got back for each call."""
        job, keys = self.model.plan(*calls)
        prompt, [key] = self.model.plan(("Agent", {"description": "Look it up", "prompt": f"{job} {task}", **subagent}))
        self.model.awaited[key] = keys
        self.run("--backend", "local", "--agent", agent, "--yolo", "-p", prompt)
        return [self.model.results[key] for key in keys]


@contextmanager
def terminal(letta, agent):
    """The terminal UI under tmux, as a function that enters a line and waits for some text to appear."""

    def tmux(*argv):
        command = ["tmux", "-u", "-L", "test", *argv]
        return subprocess.check_output(command, env=letta.env, cwd=letta.home / "project", encoding="utf-8")

    def screen():
        return tmux("capture-pane", "-p")

    def press(*keys, until):
        """The UI drops keys while it starts or reloads, so they are sent again."""

        def attempt():
            tmux("send-keys", *keys)
            return eventually(until, 5)

        assert eventually(attempt, 30), screen()

    def enter(line, expected):
        seen = screen().count(expected)
        press("-l", line, until=lambda: screen().rpartition("›")[2].lstrip().startswith(line))
        press("Enter", until=lambda: screen().count(expected) > seen)

    command = shlex.join([shutil.which("letta"), "--backend", "local", "--agent", agent])
    tmux("new-session", "-d", "-x", "120", "-y", "100", f"PATH={shlex.quote(letta.env['PATH'])} {command}")
    try:
        assert eventually(lambda: "test · mock" in screen(), 60), screen()
        yield enter
    finally:
        tmux("kill-server")
