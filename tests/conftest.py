import pytest
from hypothesis import HealthCheck, settings

from remotes import diverge
from support import Memory, Server

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=[*HealthCheck]
)
settings.load_profile("seeded")


@pytest.fixture
def memory(tmp_path):
    return Memory(tmp_path.resolve())


@pytest.fixture
def server(memory):
    with Server(memory) as running:
        yield running


@pytest.fixture
def torn(memory):
    ours, theirs = {"a.md": "ours\n", "mine.md": "m\n"}, {"a.md": "theirs\n", "new.md": "n\n"}
    return diverge(memory, {"a.md": "base\n"}, ours, theirs)
