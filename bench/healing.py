"""How many made-up refusals the relay heals."""

import asyncio
import json
import random
import tempfile
from pathlib import Path
from statistics import median
from typing import NamedTuple

from bench import faults
from relaycore import sim
from relaycore.repair.examples import call, image, output, user_with
from relaycore.routing.credentials import Client
from relaycore.settings import load_settings
from relaycore.turn import Engine

CAPTURES = sorted((Path(__file__).parent.parent / "fixtures/captures").glob("*.json"))
MODELS = {"deepseek": "deepseek-flash", "openai": "gpt-6.1-sol", "generic": "local"}
_SCHEMA = {
    "type": "object",
    "$defs": {"name": {"type": "string", "minLength": 1}},
    "properties": {
        "page": {"type": "string", "format": "uri", "pattern": "^h"},
        "who": {"$ref": "#/$defs/name"},
        "size": {"anyOf": [{"type": "integer", "minimum": 0}, {"const": "all"}], "default": 1},
    },
}


class Result(NamedTuple):
    style: str
    faults: list
    attempts: list
    is_healed: bool
    keeps_words: bool

    @property
    def needed_transcript(self):
        return "transcript" in self.attempts[-1]["remedy"]


async def run_turn(engine, upstream, body, thread="t"):
    """One turn with no sockets: `upstream` maps a request to a simulator's reply."""
    turn = engine.begin(Client("sk-bench", thread=thread))
    turn.can_wait = True
    plan, sent = await engine.prepare(turn, json.dumps(body).encode(), ""), []
    while plan:
        sent.append(sim.Request(json.loads(plan.repaired.content)))
        reply = upstream(sent[-1])
        turn.attempts[-1].status = reply.status
        turn.attempts[-1].take_whole(b"".join(reply.chunks))
        plan = await engine.advance(turn)
    return turn, sent


def _request(chance):
    """A real request of Codex's, at times with a tool, a long result and images more."""
    body = json.loads(chance.choice(CAPTURES).read_text())["body"]
    body["input"] = [item for item in body["input"] if item["type"] != "compaction_trigger"]
    del body["client_metadata"]["x-codex-turn-metadata"]
    if chance.random() < 0.6:
        body["tools"] = [*body.get("tools", ()), {"type": "function", "name": "fetch", "parameters": _SCHEMA}]
        arguments = json.dumps({"page": "h" * chance.randrange(20_000)})
        body["input"] += [call("call_x", name="fetch", arguments=arguments), output("call_x", "a line\n" * 3000)]
        body["input"] += [
            user_with({"type": "input_text", "text": f"Look at {n}. " * 90 * n}, image()) for n in range(6)
        ]
    return body


async def _case(engine, seed):
    chance = random.Random(seed)
    profile, style = chance.choice(list(MODELS)), chance.choice(list(faults.STYLES))
    body = _request(chance) | {"model": MODELS[profile]}
    simulator = sim.for_saved_requests(profile)
    chosen = []

    def upstream(request):
        if not chosen:
            chosen.extend(faults.random_fault(chance, request.body) for _ in range(chance.choice([1, 1, 2])))
        for _, check in chosen:
            if violation := check(request.body):
                status, error = faults.STYLES[style](violation)
                return sim.Reply(status, [(error if isinstance(error, str) else json.dumps(error)).encode()])
        return simulator(request)

    turn, sent = await run_turn(engine, upstream, body, f"thread-{seed}")
    said = [
        part["text"]
        for item in body["input"]
        if item.get("role") in ("user", "developer")
        for part in item.get("content", ())
        if "text" in part
    ]
    prompt = "".join(sent[-1].prompt.replace("\\n", " ").split())
    keeps_words = all(word in prompt for text in said for word in text.split() if word.isalnum())
    attempts = [attempt.notes() for attempt in turn.attempts]
    return Result(style, [profile, *(name for name, _ in chosen)], attempts, not turn.attempt.error, keeps_words)


def measure(seeds):
    async def run(home):
        flags = [f"relay_channel=name={name} kind={name} url=http://127.0.0.1:9" for name in MODELS]
        flags += [f"relay_route={model}={name}" for name, model in MODELS.items()]
        results = []
        for seed in seeds:
            engine = Engine(load_settings(None, [f"relay_home={home}/{seed}", "relay_session_log=false", *flags]), {})
            results.append(await _case(engine, seed))
        return results

    with tempfile.TemporaryDirectory() as home:
        return asyncio.run(run(home))


def rows(results):
    groups = {"its place": faults.NAMING_THE_PLACE, "the thing": faults.NAMING_THE_THING}
    groups |= {"nothing": faults.NAMING_NOTHING, "all": faults.STYLES}
    for name, styles in groups.items():
        found = [one for one in results if one.style in styles]
        healed = [one for one in found if one.is_healed]
        yield [
            name,
            len(found),
            len(healed),
            f"{median(len(one.attempts) for one in healed):g}",
            f"{sum(one.needed_transcript for one in healed) / len(healed):.1%}",
            sum(not one.keeps_words for one in healed),
        ]


HEADINGS = ["The error names", "Refusals", "Healed", "Median attempts", "Needed a transcript", "Lost the user's words"]
