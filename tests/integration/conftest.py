import os
import shutil

import pytest

from letta_host import Letta
from support import eventually, processes


@pytest.fixture(scope="session", autouse=True)
def real_components():
    """A missing one fails the run: these tests prove nothing without it."""
    missing = [program for program in ("node", "letta", "qmd", "git", "tmux") if not shutil.which(program)]
    assert not missing, f"not on PATH: {missing}; use `make test-integration`"
    assert os.path.isfile(os.environ.get("TEST_MODEL", "")), "no TEST_MODEL; use `make test-integration`"


@pytest.fixture
def letta(tmp_path):
    host = Letta(tmp_path.resolve())
    yield host
    host.model.shutdown()
    host.model.server_close()
    assert eventually(lambda: not processes(host.home / ".letta/mods"))
