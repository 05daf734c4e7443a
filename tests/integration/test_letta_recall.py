"""Recall through real Letta Code: what reaches the model, and what the person sees."""

import os
import signal
import subprocess

import pytest

from letta_host import terminal
from support import COMMAND, note, processes

FACT = "The kestrel nests in the old barn, so keep the hayloft door shut."
NOTES = {"birds/MEMORY.md": "# Birds\n", "birds/kestrel.md": note(FACT, name="kestrel", description="The kestrel")}
ASK = "Can I open the hayloft door of the barn where the kestrel is?"


@pytest.fixture
def agent(letta):
    subprocess.run([*COMMAND, "--install"], env=letta.env, check=True)
    return letta.create_agent(NOTES)


def switch(letta, agent, setting):
    subprocess.run([*COMMAND, "--agent", agent, "--recall", setting], env=letta.env, check=True)


def recalls(letta, agent, prompt=ASK):
    """How often the fact is in the request that a turn sends. Each turn is a new Letta process."""
    letta.run("--backend", "local", "--agent", agent, "--conversation", "default", "-p", prompt)
    messages = letta.model.requests[-1]["messages"]
    assert FACT not in str([message for message in messages if message["role"] != "user"])
    return str(messages).count(FACT)


def test_nothing_when_off_then_once_in_a_conversation_and_only_for_that_agent(letta, agent):
    assert recalls(letta, agent) == 0
    assert not (letta.memory(agent).root.parent / ".memfs-search").exists()  # No process was started.
    switch(letta, agent, "on")
    assert recalls(letta, agent, f'<channel-notification source="chat">{ASK}</channel-notification>') == 0
    assert [recalls(letta, agent), recalls(letta, agent)] == [1, 1]
    assert recalls(letta, letta.create_agent(NOTES)) == 0


def test_nothing_for_a_subagent(letta, agent):
    switch(letta, agent, "on")
    letta.delegate(agent, {}, ("Bash", {"command": "true", "description": "Nothing"}), task=ASK)
    assert ASK in str(letta.model.requests) and FACT not in str(letta.model.requests)


def test_the_person_sees_a_notice_and_a_turn_outlives_a_process_that_hangs(letta, agent):
    with terminal(letta, agent) as enter:
        enter("/memfs-search --recall on", "Recall is on")
        [child] = processes(letta.home / ".letta/mods")
        os.kill(child, signal.SIGSTOP)
        try:
            enter(ASK, "done")
        finally:
            os.kill(child, signal.SIGCONT)
        assert FACT not in str(letta.model.requests)
        enter(ASK, "Recalled birds/kestrel.md:5")
