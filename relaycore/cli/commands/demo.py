import asyncio
import tempfile
from dataclasses import replace
from pathlib import Path

import aiohttp
import click
import orjson

from relaycore import sim
from relaycore.cli.explanation import print_explanation
from relaycore.cli.output import print_field
from relaycore.cli.processes import attached_relay
from relaycore.config.routing.routes import DEFAULT_DEEPSEEK_MODEL as MODEL
from relaycore.config.routing.routes import Router
from relaycore.core.answer.reader import read_saved
from relaycore.core.wire.errors import read_error
from relaycore.core.wire.items import Json, json_text, message
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.tools.explain import explain
from relaycore.debug.tools.sent import SentRequest
from relaycore.debug.tools.transcript import describe
from relaycore.proxy.healing.lessons import LessonStore
from relaycore.sim.script import Rejection

_NEW_FIELD = "prompt_cache_key"
_SHELL = {"type": "function", "name": "shell", "parameters": {"type": "object", "properties": {}}}
# A model that speaks after its call leaves this order in Codex's history, and DeepSeek then refuses every turn.
_BROKEN_THREAD = [
    message("user", "Draw a pelican on a bicycle."),
    {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Look around first."}]},
    {"type": "function_call", "call_id": "call_1", "name": "shell", "arguments": '{"cmd": "ls"}'},
    message("assistant", "I will check the folder."),
    {"type": "function_call_output", "call_id": "call_1", "output": "(empty)"},
]


@click.command()
def demo() -> None:
    """Show a known fault being repaired and an unknown one healed, on the DeepSeek simulator."""
    thread: Json = {"model": MODEL, "stream": True, "tools": [_SHELL], "input": _BROKEN_THREAD}
    upstream = sim.DeepSeek(lambda _: sim.Say("The folder is empty. Drawing the pelican."), check=_refuse_new_field)
    with sim.Server(upstream) as server, tempfile.TemporaryDirectory() as home:
        click.secho(f"1. With no relay, the thread is refused by {upstream.judge.name}", bold=True)
        status, content = asyncio.run(_post(server.url, thread))
        print_field(str(status), read_error(content).message, "red")

        click.secho("\n2. What `relaycore explain` says of it", bold=True)
        target = Router().destinations(MODEL)[0].target()
        explanation = explain(Exchange("the thread", orjson.dumps(thread)), SentRequest.foreseen(thread, target))
        print_explanation(replace(explanation, next_step=""))

        click.secho("\n3. Through the relay, the same thread goes on", bold=True)
        channel = f"relay_channel=name=deepseek kind=deepseek url={server.url} proxy=none"
        with attached_relay(Path(home), ["--home", home, "--set", channel]) as relay:
            status, content = asyncio.run(_post(relay.url, thread))
            _print_answer(status, content)
            answers = [content]

            click.secho("\n4. Now the upstream refuses a field that no rule knows of", bold=True)
            for label in ("this turn", "next turn"):
                server.requests.clear()
                status, content = asyncio.run(_post(relay.url, {**thread, _NEW_FIELD: "pelican"}))
                answers.append(content)
                statuses = " then ".join(str(seen.status) for seen in server.requests)
                print_field(label, f"the upstream answered {statuses}; the client got {status}")
            for lesson in LessonStore(Path(home)).all():
                print_field("healed", f"{lesson.error} -> {json_text(lesson.remedy)}", "green")
    click.get_current_context().exit(any(read_saved(one).answer.ending != "completed" for one in answers))


async def _post(base_url: str, body: Json) -> tuple[int, bytes]:
    async with aiohttp.request("POST", f"{base_url}/responses", json=body) as response:
        return response.status, await response.read()


def _refuse_new_field(body: Json) -> None:
    if _NEW_FIELD in body:
        raise Rejection(f"Unsupported parameter: '{_NEW_FIELD}'.")


def _print_answer(status: int, content: bytes) -> None:
    answer = read_saved(content).answer
    print_field(str(status), answer.ending, "green" if answer.ending == "completed" else "red")
    for item in answer.items:
        if item.get("type") == "message":
            print_field("", describe(item))
