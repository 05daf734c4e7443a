import json
import subprocess
import time

import pytest

from support import Server

META = "io.modelcontextprotocol/"
NEW = {"_meta": {META + "protocolVersion": "2026-07-28", META + "clientCapabilities": {}}}


@pytest.mark.parametrize(
    ("asked", "agreed"),
    [
        ("2025-06-18", "2025-06-18"),
        ("2025-03-26", "2025-03-26"),
        ("2025-04-01", "2025-03-26"),
        ("1999-01-01", "2025-11-25"),
    ],
)
def test_an_old_client_shakes_hands(memory, asked, agreed):
    with Server(memory, handshake=False) as server:
        assert server.request("ping", {})["result"] == {}
        assert server.request("tools/list", {})["error"]["code"] == -32602
        assert server.request("initialize", {"protocolVersion": asked})["result"]["protocolVersion"] == agreed
        assert list(server.request("tools/list", {"_meta": {"progressToken": 1}})["result"]) == ["tools"]


def test_a_new_client_needs_no_handshake(memory):
    with Server(memory.write({"a.md": "kestrel"}), handshake=False) as server:
        assert "2026-07-28" in server.request("server/discover", NEW)["result"]["supportedVersions"]
        assert server.request("tools/list", NEW)["result"]["cacheScope"] == "public"
        result = server.request("tools/call", NEW | {"name": "memfs_search", "arguments": {"query": "kestrel"}})[
            "result"
        ]
        assert result["resultType"] == "complete" and "a.md" in result["content"][0]["text"]
        future = {"_meta": NEW["_meta"] | {META + "protocolVersion": "2099-01-01"}}
        assert server.request("tools/list", future)["error"]["data"]["requested"] == "2099-01-01"


def test_the_schema_is_small_and_no_argument_picks_a_memory(server, memory):
    [tool] = server.request("tools/list", {})["result"]["tools"]
    assert len(json.dumps(tool)) < 2500 and tool["annotations"]["readOnlyHint"]
    assert server.call(query="x", memory_dir="/")["isError"]
    params = {"name": "memfs_search", "arguments": {"action": "status"}, "memory": {"memoryDir": "/"}}
    assert str(memory.root) in server.request("tools/call", params)["result"]["content"][0]["text"]


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("{broken", -32700),
        ("[" * 100_000, -32700),
        ('"' + "x" * 5_000_000 + '"', -32700),
        ("[]", -32600),
        ('{"jsonrpc": "2.0", "id": null, "method": "ping"}', -32600),
        ('{"jsonrpc": "2.0", "id": 0, "method": 5}', -32600),
        ('{"jsonrpc": "2.0", "id": 0, "method": "resources/list"}', -32601),
        ('{"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": {"name": "other"}}', -32602),
        ('{"jsonrpc": "2.0", "id": 0, "method": "tools/call", "params": []}', -32602),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_gets_an_error_and_the_server_goes_on(server, line, code):
    server.write(line)
    assert server.read()["error"]["code"] == code
    assert server.search("x")["ok"]


def test_a_batch_is_answered_as_one(server):
    call = {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "memfs_search", "arguments": {"query": "x"}}}
    server.write(json.dumps([call]))
    server.write(json.dumps([call | {"id": "a"}, call, 5, {"jsonrpc": "2.0", "id": "b", "method": "ping"}]))
    called, refused, pinged = server.read()
    assert (called["id"], called["result"]["isError"], refused["error"]["code"], pinged["id"]) == (
        "a",
        False,
        -32600,
        "b",
    )


def test_a_failing_call_is_a_tool_error(server, memory):
    assert server.call(limit="many")["content"][0]["text"].startswith("Error:")
    memory.root.rmdir()
    assert server.call(query="x")["isError"]
    assert memory.write({"a.md": "x"}) and server.find("x") == ["a.md"]


def test_notifications_get_no_answer_and_queued_calls_do(server):
    server.send("notifications/cancelled", {"requestId": [1]})
    server.send("tools/call", {"name": "memfs_search"})
    server.send("tools/call", {"name": "memfs_search", "arguments": {"query": "x"}}, id="last")
    server.child.stdin.close()
    assert [json.loads(line)["id"] for line in server.child.stdout] == ["last"]
    server.child.stdin = None


@pytest.mark.posix
def test_memory_use_stays_flat_over_ten_thousand_calls(server, memory):
    def kilobytes_after(calls):
        for number in calls:
            server.search(f"kestrel word{number} {chr(0x4E00 + number)}")
        return int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(server.child.pid)]))

    memory.write({"a.md": "kestrel"})
    settled = kilobytes_after(range(1000))
    assert kilobytes_after(range(1000, 10_000)) < settled + 4000


def test_a_server_reports_no_progress_for_an_edit(memory, capfd):
    with Server(memory) as server:
        for word in ("kestrel", "merlin"):
            memory.write({"a.md": word})
            assert server.find(word)
            time.sleep(1.1)
    assert capfd.readouterr().err == ""
