import pytest

from support import Memory, as_ordinary_user, paths

LOCAL, CLOUD = ".letta/lc-local-backend/memfs", ".letta/agents"


def add_agent(memory, store, agent_id, name="Ada"):
    return Memory(memory.home, memory.home / store / agent_id / "memory").init(name).write({f"{agent_id}.md": "secret"})


def search(memory, *argv, **env):
    return memory.json("secret", *argv, env={"MEMORY_DIR": None} | env)


@pytest.fixture
def agents(memory):
    return add_agent(memory, LOCAL, "one", "Ada"), add_agent(memory, CLOUD, "two", "Bo B")


def test_what_the_caller_names_beats_the_environment(memory, agents):
    inherited = {"MEMORY_DIR": agents[0].root, "AGENT_ID": "one"}
    for argv in (["--memory-dir", agents[1].root], ["--agent", "two"], ["--agent", "bo b"]):
        assert paths(search(memory, *argv, **inherited)) == ["two.md"]


@pytest.mark.parametrize("argv", [("--memory-dir", "/absent"), ("--memory-dir", ""), ("--agent", "x"), ("--agent", "")])
def test_a_named_memory_that_is_missing_is_an_error(memory, agents, argv):
    assert search(memory, *argv, MEMORY_DIR=agents[0].root)["error"]["code"] == "no_memory_dir"


def test_the_environment_is_read_in_order(memory, agents):
    one, two = (agent.root for agent in agents)
    assert paths(search(memory, MEMORY_DIR=one, LETTA_MEMORY_DIR=two)) == ["one.md"]
    assert paths(search(memory, LETTA_MEMORY_DIR=two, AGENT_ID="one")) == ["two.md"]
    assert paths(search(memory, AGENT_ID="one", LETTA_AGENT_ID="two")) == ["one.md"]
    assert paths(search(memory, LETTA_AGENT_ID="two")) == ["two.md"]


def test_a_missing_memory_dir_falls_back_only_to_an_agent_id(memory):
    only = add_agent(memory, LOCAL, "one")
    assert not search(memory, MEMORY_DIR="/absent", LETTA_MEMORY_DIR=only.root)["ok"]
    report = search(memory, MEMORY_DIR="/absent", AGENT_ID="one")
    assert paths(report) == ["one.md"] and "absent" in report["warnings"][0]


def test_the_only_agent_is_used_unless_another_is_named(memory):
    add_agent(memory, CLOUD, "one")
    assert paths(search(memory)) == ["one.md"]
    assert not search(memory, AGENT_ID="gone")["ok"]
    assert not search(memory, AGENT_ID="../agents/one")["ok"]


def test_several_agents_are_listed_not_guessed_among(memory, agents):
    assert "one (Ada), two (Bo B)" in search(memory)["error"]["message"]
    add_agent(memory, CLOUD, "three", "Ada")
    assert "Several agents" in search(memory, "--agent", "Ada")["error"]["message"]


def test_a_subagent_without_a_memory_searches_its_parents_and_no_other(memory, agents):
    subagent = {"LETTA_CODE_AGENT_ROLE": "subagent", "LETTA_PARENT_AGENT_ID": "one"}
    assert paths(search(memory, AGENT_ID="fresh", **subagent)) == paths(search(memory, **subagent)) == ["one.md"]
    assert paths(search(memory, AGENT_ID="two", **subagent)) == ["two.md"]
    assert not search(memory, AGENT_ID="fresh", LETTA_PARENT_AGENT_ID="one")["ok"]
    assert not search(memory, "--agent", "fresh", **subagent)["ok"]
    assert not search(memory, **subagent | {"LETTA_PARENT_AGENT_ID": "gone"})["ok"]


def test_relocated_storage_is_followed(memory):
    add_agent(memory, "config/agents", "one")
    add_agent(memory, "store/memfs", "two")
    assert paths(search(memory, LETTA_CONFIG_DIR=memory.home / "config")) == ["one.md"]
    assert paths(search(memory, LETTA_LOCAL_BACKEND_DIR=memory.home / "store")) == ["two.md"]


def test_core_depends_on_the_layout(memory):
    def core():
        return {result["path"] for result in memory.search("tea")["results"] if result["core"]}

    memory.write({"root.md": "tea", "system/a.md": "tea"})
    assert core() == {"system/a.md"}
    memory.write({"MEMORY.md": "# Index", "upper.MD": "tea", "long.markdown": "tea"})
    assert core() == {"root.md"}
    memory.init().commit({})
    memory.write({"uncommitted.md": "tea"})
    assert core() == {"root.md"}


def test_status_starts_with_four_fixed_lines_even_without_a_memory(memory):
    lines = memory.write({"a.md": "", "b.txt": ""}).run("--status", env={"PATH": ""}).stdout.splitlines()
    assert lines[:4] == [f"MEMORY_DIR: {memory.root}", "exists: yes", "qmd: not found", "markdown_files: 1"]
    for given, shown in ((memory.home / "absent",) * 2, (None, "not set")):
        done = memory.run("--status", env={"MEMORY_DIR": given})
        assert (done.returncode, done.stdout.splitlines()[:2]) == (0, [f"MEMORY_DIR: {shown}", "exists: no"])


@pytest.mark.posix
def test_an_agent_is_found_where_the_agents_folder_cannot_be_listed(memory, agents):
    (memory.home / CLOUD).chmod(0o311)  # as in Letta's sandbox on macOS
    subagent = {"LETTA_CODE_AGENT_ROLE": "subagent", "AGENT_ID": "fresh", "LETTA_PARENT_AGENT_ID": "two"}
    for argv, env in ((["--agent", "two"], {}), ([], subagent), ([], {"AGENT_ID": "two"})):
        report = memory.json("secret", *argv, env={"MEMORY_DIR": None} | env, preexec_fn=as_ordinary_user)
        assert paths(report) == ["two.md"]
