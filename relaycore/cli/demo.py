import tempfile
from pathlib import Path

import click
import httpx
import orjson

from relaycore import sim
from relaycore.cli.attached import attached_relay
from relaycore.cli.explain import print_explanation
from relaycore.cli.output import print_field
from relaycore.debug.conversation import LEGEND, describe
from relaycore.debug.explain import explain
from relaycore.routing.routes import DEFAULT_DEEPSEEK_MODEL as MODEL
from relaycore.routing.routes import Router
from relaycore.sources.exchange import Exchange, assemble
from relaycore.wire.errors import read_error
from relaycore.wire.items import message

_EXEC = {"type": "custom", "name": "exec", "description": "Run JavaScript."}
_BROKEN_THREAD = [
    {
        "type": "additional_tools",
        "role": "developer",
        "tools": [{"type": "namespace", "name": "functions", "tools": [_EXEC]}],
    },
    message("user", "Draw a pelican on a bicycle."),
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look around first."}]},
    {"type": "custom_tool_call", "call_id": "call_1", "name": "exec", "input": "text(await tools.ls())"},
    message("assistant", "I will check the folder."),
    {"type": "custom_tool_call_output", "call_id": "call_1", "output": "(empty)"},
    {"type": "custom_tool_call", "call_id": "call_2", "name": "exec", "input": "text(await tools.pwd())"},
    message("user", "Sorry, I pressed Esc. Go on."),
]


@click.command()
def demo() -> None:
    """Send a broken thread to the DeepSeek simulator, first directly and then through the relay."""
    request = orjson.dumps({"model": MODEL, "stream": True, "input": _BROKEN_THREAD})
    upstream = sim.DeepSeek(
        lambda _: sim.Say("Drawing it.", [sim.Call("functions_exec", "await tools.draw('pelican')")])
    )
    with sim.Server(upstream) as server, tempfile.TemporaryDirectory() as home, httpx.Client(trust_env=False) as client:
        click.secho("1. Straight to the simulator, which runs DeepSeek's own request converter", bold=True)
        direct = client.post(f"{server.url}/responses", content=request)
        print_field(str(direct.status_code), read_error(direct.content).message, "red")

        click.secho("\n2. What is wrong, and the repairs", bold=True)
        print_explanation(explain(Exchange("the thread", request), Router().destinations(MODEL)[0].target()))

        click.secho("3. The same request through the relay", bold=True)
        channel = f"relay_channel=name=deepseek kind=deepseek url={server.url} proxy=none"
        with attached_relay(Path(home), ["--home", home, "--set", channel]) as relay:
            relayed = client.post(f"{relay.url}/responses", content=request)
    answer = assemble(relayed.content)
    print_field(str(relayed.status_code), answer.ending, "green" if answer.ending == "completed" else "red")
    for item in answer.items:
        print_field("", describe(item))
    click.secho(f"\n{LEGEND}", dim=True)
    click.get_current_context().exit(answer.ending != "completed")
