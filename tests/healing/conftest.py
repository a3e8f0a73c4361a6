import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from relaycore.sim import DeepSeek, GenericSimulator, OpenAI, Server
from tests.harness import DEAD_END, Relay, channels

SIMULATORS = {"deepseek": DeepSeek, "openai": OpenAI, "generic": GenericSimulator}


@pytest.fixture(scope="session")
def _healing_world(tmp_path_factory):
    with ExitStack() as stack:
        servers = {name: stack.enter_context(Server(DeepSeek())) for name in SIMULATORS}
        settings = [
            *channels(servers["deepseek"].url, servers["openai"].url),
            f"relay_channel=name=generic kind=generic url={servers['generic'].url}",
            f"relay_channel=name=unknown kind=openai url={servers['generic'].url}",
            f"relay_channel=name=down kind=generic url={DEAD_END}",
            "relay_route=generic/*=generic",
            "relay_route=unknown/*=unknown",
            "relay_route=down=down",
            "relay_route=down-first=down,deepseek:deepseek-flash",
            "relay_route=either=deepseek:deepseek-flash,second:gpt-5.5",
            "relay_route=gpt-5.5=second,deepseek:deepseek-flash",
        ]
        relay = stack.enter_context(Relay(tmp_path_factory.mktemp("relay"), settings))
        yield SimpleNamespace(**servers, relay=relay, settings=settings)


@pytest.fixture
def world(_healing_world):
    """A relay that has learned nothing yet."""
    for name, simulator in SIMULATORS.items():
        getattr(_healing_world, name).upstream = simulator()
        getattr(_healing_world, name).requests.clear()
    shutil.rmtree(_healing_world.relay.home / "lessons", ignore_errors=True)
    yield _healing_world
    assert "Traceback" not in _healing_world.relay.log
