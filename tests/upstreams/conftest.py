import pytest

from relaycore.sim import GenericSimulator, Server
from tests.harness import clean_environment
from tests.upstreams.servers import KEY, able


@pytest.fixture
def home(tmp_path, monkeypatch):
    """A state folder, for commands that run in this process with none of the machine's keys or proxies."""
    monkeypatch.setattr("os.environ", clean_environment(GW_KEY=KEY, CODEX_HOME=str(tmp_path / "codex")))
    monkeypatch.setattr("relaycore.setup.upstreams.trials._CACHE_SECONDS", 0)
    (tmp_path / "state").mkdir()
    return tmp_path / "state"


@pytest.fixture
def gateway():
    with Server(GenericSimulator(able)) as server:
        yield server
