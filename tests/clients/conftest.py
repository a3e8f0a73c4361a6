from types import SimpleNamespace

import pytest

from relaycore.sim import GenericSimulator, Server
from tests.clients.kinds import KINDS, model_of
from tests.harness import Relay


@pytest.fixture(scope="session")
def _every_kind(_shared_world, tmp_path_factory):
    with Server(GenericSimulator()) as server:
        settings = [*_shared_world.settings]
        for kind in KINDS:
            settings.append(f"relay_channel=name=a-{kind} kind={kind} url={server.url}/v1 key_env=SECOND_KEY")
            settings.append(f"relay_route=on-{kind}=a-{kind}:{model_of(kind)}")
        with Relay(tmp_path_factory.mktemp("kinds"), settings) as relay:
            yield SimpleNamespace(relay=relay, server=server)


@pytest.fixture
def kinds(_every_kind, world):
    """A relay that also sends the model `on-KIND` to one server, under each built-in profile."""
    _every_kind.server.upstream = GenericSimulator()
    _every_kind.server.requests.clear()
    yield _every_kind
    assert "Traceback" not in _every_kind.relay.log
