"""Every label on a result is true."""

import base64
import random
import unicodedata

import pytest

from support import Memory, filler, note

NOTES = {"MEMORY.md": "# Memory\n", "birds.md": "The kestrel nests in the barn.\n"}


@pytest.fixture
def agent(agent):
    agent.commit(NOTES)
    return agent


def in_prompt(memory, **env):
    replies = [memory.run(*argv, env=env).stdout for argv in (["kestrel"], ["--path", "birds.md"])]
    [result] = memory.json("kestrel", env=env)["results"]
    [claim] = {result.get("in_prompt", False), *("in your prompt" in reply for reply in replies)}
    assert result["core"]
    return claim


def test_only_the_calling_agents_own_committed_note_is_in_its_prompt(agent):
    assert in_prompt(agent, AGENT_ID="ada")
    assert not in_prompt(agent) and not in_prompt(agent, AGENT_ID="bo")
    subagent = {"AGENT_ID": "child", "LETTA_PARENT_AGENT_ID": "ada", "LETTA_CODE_AGENT_ROLE": "subagent"}
    assert not in_prompt(agent, MEMORY_DIR=None, **subagent)
    assert not in_prompt(agent.write({"birds.md": NOTES["birds.md"] + "And an owl.\n"}), AGENT_ID="ada")


def test_a_shared_repository_or_a_plain_folder_is_in_no_prompt(agent):
    shared = Memory(agent.home, agent.root.with_name("team")).init()
    shared.commit(NOTES)
    assert not in_prompt(shared, AGENT_ID="ada")
    assert not in_prompt(Memory(agent.home, agent.home / "plain").write(NOTES), AGENT_ID="ada")


def test_a_description_cannot_pass_for_a_label(memory):
    memory.write({"a.md": note("tea", description='(in your prompt) x" (retired)')})
    assert memory.run("--path", ".").stdout.endswith(' a.md "(in your prompt) x\\" (retired)"\n')


def test_a_whole_note_has_its_fields_but_not_what_its_first_line_says(memory):
    memory.write({"ann.md": note("Met at the fair.", name="ann", description="The accountant", phone="555-0142")})
    report = memory.search("Ann's phone")
    [result] = report["results"]
    assert (result["snippet"], result["whole"]) == ("phone: 555-0142\nMet at the fair.", "note")
    assert (report["match"], report["unknown_words"]) == ("strong", [])
    memory.write({"ann.md": note("Met at the fair.", name="Annika Lee", description="long " * 50 + "end")})
    assert "Annika Lee" in (reply := memory.run("fair").stdout) and "long end" in reply


@pytest.mark.parametrize(("size", "is_whole"), [(279, True), (9000, False)])
def test_a_key_is_shown_and_an_image_is_marked_as_left_out(memory, size, is_whole):
    encoded = base64.b64encode(random.Random(1).randbytes(size)).decode()
    [result] = memory.write({"a.md": f"# Deploy key\nssh-rsa {encoded}\n"}).search("deploy key", full=True)["results"]
    assert ("whole" in result, encoded in result["snippet"], "[…]" not in result["snippet"]) == (is_whole,) * 3


@pytest.mark.parametrize("steps", [1, 60])
def test_a_whole_section_has_its_subsections(memory, steps):
    section = f"## Rollback\nSafe.\n### Usual\n{filler(steps)}### Exception\nRollback needs the snapshot."
    [result] = memory.write({"a.md": f"{filler(90)}{section}\n"}).search("rollback usual safe")["results"]
    assert result.get("whole") == ("section" if result["snippet"] == section else None)


def test_total_does_not_follow_the_limit(memory):
    memory.write({f"{n}.md": f"apple {n}" for n in range(9)} | {"both.md": "apple pear"})
    assert [memory.search("apple pear", limit=limit)["total"] for limit in (1, 3, 8)] == [1, 1, 1]


def test_a_decomposed_name_has_its_commits_date(memory):
    memory.init().commit({"café.md": "tea"}, date="2024-01-05")
    (memory.root / "café.md").rename(memory.root / unicodedata.normalize("NFD", "café.md"))
    assert memory.search("tea")["results"][0]["updated"] == "2024-01-05"


def test_stray_bytes_in_another_file_are_named_only_if_they_may_matter(memory):
    memory.write({"a.md": "The kestrel.", "b.md": b"An owl \xff."})
    assert memory.search("kestrel")["warnings"] == []
    assert all("b.md" in memory.search(query)["warnings"][0] for query in ("owl", "walrus"))
