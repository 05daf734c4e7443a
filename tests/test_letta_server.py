"""The Python side of the Letta bridge, spoken to as the bridge does."""

import json

import pytest

from support import Memory

FACT = "The kestrel nests in the old barn by the quarry."


@pytest.fixture
def agent(agent):
    agent.commit({"MEMORY.md": "# Memory", "human.md": "Likes tea.", "birds/kestrel barn.md": FACT})
    agent.env["MEMORY_DIR"] = str(Memory(agent.home, agent.home / "inherited").write({"other.md": FACT}).root)
    return agent


def ask(agent, context=None, env=None, **params):
    context = context or {"enabled": True, "memoryDir": str(agent.root), "agentId": "ada"}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"memory": context, **params}}
    result = json.loads(agent.run("--letta", stdin=json.dumps(request) + "\n", env=env).stdout)["result"]
    return result["content"][0]["text"] if "content" in result else result


def test_each_call_names_its_memory(agent):
    search = {"query": "kestrel", "files_only": True}
    subagent = {"LETTA_CODE_AGENT_ROLE": "subagent", "LETTA_PARENT_AGENT_ID": "ada"}
    assert ask(agent, arguments=search) == ask(agent, {"agentId": "ada"}, arguments=search) == "birds/kestrel barn.md"
    assert ask(agent, {"enabled": False, "agentId": "child"}, subagent, arguments=search) == "birds/kestrel barn.md"
    assert "off for this agent" in ask(agent, {"enabled": False, "agentId": "ada"}, arguments=search)
    assert "named no agent" in ask(agent, {"enabled": True}, arguments=search)
    assert "in your prompt" in ask(agent, arguments={"query": "tea"})
    assert "in your prompt" not in ask(agent, env=subagent, arguments={"query": "tea"})


def test_a_reply_is_capped_at_what_letta_keeps(agent):
    agent.write({"big.md": "kestrel line\n" * 5000})
    assert 20_000 < len(ask(agent, arguments={"query": "kestrel", "exact": True, "max_chars": 90_000})) <= 30_000


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", "MEMORY_DIR: "),
        ("kestrel --path 'birds/kestrel barn.md' --files-only", "```\nbirds/kestrel barn.md\n```"),
        ('"barn old" kestrel', "Weak match"),
        ('--exact "old barn"', "Exact match"),
        ("kestrel --no-such-option", "Found nowhere: --no-such-option"),
        ("--help", "/memfs-search WORDS"),
        ("--reindex", "only searches"),
        ("kestrel --memory-dir /", "only searches"),
        ("--recall maybe", "Error: "),
    ],
)
def test_the_slash_command(agent, command, expected):
    assert expected in ask(agent, command=command)


def test_the_slash_command_switches_recall_for_the_running_agent(agent):
    assert "Recall is on for ada" in ask(agent, command="--recall on") and "recall: on" in ask(agent, command="")


def test_a_turns_message_is_answered_with_what_to_add(agent):
    message = "does the kestrel still nest in the barn"
    found = ask(agent, message=message, conversation="")
    assert FACT in found["context"] and found["notice"] == "Recalled birds/kestrel barn.md:1"
    assert ask(agent, message=message, conversation=found["context"])["context"] == ""
