import pytest
from hypothesis import HealthCheck, settings

from remotes import diverge
from support import WINDOWS, Memory, Server, close_sessions

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if WINDOWS and item.get_closest_marker("posix"):
        pytest.skip("not for Windows")


@pytest.fixture(autouse=True)
def sessions_are_closed():
    yield
    close_sessions()


@pytest.fixture
def memory(tmp_path):
    return Memory(tmp_path.resolve())


@pytest.fixture
def agent(tmp_path):
    """The memory of the Letta agent ada."""
    return Memory(tmp_path.resolve(), tmp_path.resolve() / ".letta/agents/ada/memory").init()


@pytest.fixture
def server(memory):
    with Server(memory) as running:
        yield running


@pytest.fixture
def torn(memory):
    ours, theirs = {"a.md": "ours\n", "mine.md": "m\n"}, {"a.md": "theirs\n", "new.md": "n\n"}
    return diverge(memory, {"a.md": "base\n"}, ours, theirs)
