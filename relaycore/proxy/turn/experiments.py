"""The requests that a turn sends to find something out: controls and confirmations.

A control is a tiny request with none of the user's content, sent to the model and key that refused one. If it is
refused alike, the user's request is not at fault. That holds in whatever language the error is written.

A confirmation asks the model whether the markup that ends its answer is a call, or text that it only showed.
"""

import asyncio
from base64 import b64encode
from contextlib import suppress
from dataclasses import replace

from cachetools import TTLCache

from relaycore.core.answer.client_stream import ClientEvent
from relaycore.core.answer.written_calls import ProposedCalls
from relaycore.core.repair.rules.caching import NoCacheControl
from relaycore.core.wire.errors import RelayError
from relaycore.core.wire.item_types import CLIENT_TOOL_TYPES
from relaycore.core.wire.items import LITE_HEADER, Json, input_items, json_or_none, json_text, message, without
from relaycore.proxy.healing.features import tools_in
from relaycore.proxy.healing.remedy import Remedy, edited_settings
from relaycore.proxy.turn.attempt import Attempt, Completed, Cut, PassOn, Purpose, Refused
from relaycore.proxy.turn.planner import Plan, Planner
from relaycore.proxy.turn.policy import ControlResult, ControlSample
from relaycore.proxy.turn.ports import Transport
from relaycore.proxy.turn.refused_images import is_plain
from relaycore.proxy.turn.spending import BudgetGuard
from relaycore.proxy.turn.turn import Control, ControlQuestion, Turn

MAX_CONTROLS = 2
_PROMPT = "This is a connection check. Reply with OK."
_THREAD = "relaycore-control"
_OUTPUT_TOKENS = 16  # The Responses API refuses fewer.
_FRESH_SECONDS = 60
_TIMEOUT_SECONDS = 20
_UNMARKED = Remedy({"select": [NoCacheControl.name]})
_FUNCTION: Json = {"type": "function", "name": "check", "parameters": {"type": "object", "properties": {}}}
_BLANK_PDF = b"""%PDF-1.4
1 0 obj<</Type/Catalog/Pages 2 0 R>>endobj
2 0 obj<</Type/Pages/Kids[3 0 R]/Count 1>>endobj
3 0 obj<</Type/Page/Parent 2 0 R/MediaBox[0 0 72 72]>>endobj
trailer<</Root 1 0 R>>
%%EOF
"""
_FILE: Json = {
    "type": "input_file",
    "filename": "blank.pdf",
    "file_data": f"data:application/pdf;base64,{b64encode(_BLANK_PDF).decode()}",
}


class ControlSender:
    """Sends controls, and remembers their results while they are fresh."""

    def __init__(self, planner: Planner, budgets: BudgetGuard) -> None:
        self._planner, self._budgets = planner, budgets
        self._fresh: TTLCache[ControlQuestion, ControlResult] = TTLCache(256, _FRESH_SECONDS)

    async def send(
        self, turn: Turn, refused: Attempt, transport: Transport, sample: ControlSample | None = None
    ) -> Control:
        """Find out whether a control gets the error that `refused` got, and keep the result on the turn."""
        question = ControlQuestion.about(refused, sample.kind if sample else "")
        if fresh := self._fresh.get(question):
            turn.controls.append(Control(question, fresh, None, len(turn.attempts)))
            return turn.controls[-1]
        for limits_output in (True, False):
            attempt = await self._prepare(turn, refused.plan, sample, limits_output)
            if not (attempt or limits_output):
                break
            result = await _run_control(attempt, refused, transport, sample) if attempt else ControlResult.INCONCLUSIVE
            turn.controls.append(Control(question, result, attempt, len(turn.attempts)))
            if attempt:
                self._fresh[question] = result
            # Some servers refuse any output limit, so retry without one. A stream is dropped at its first word anyway.
            if not (result is ControlResult.INCONCLUSIVE and attempt and _may_refuse_the_limit(attempt)):
                break
        return turn.controls[-1]

    async def check_guesses(self, turn: Turn, transport: Transport) -> None:
        """Before a guess becomes a lesson, send a control to test that the kind of thing it drops is refused."""
        plan = turn.attempts[-1].plan
        for remedy in filter(plan.lessons.has_guessed, plan.remedies):
            refused = turn.refusal_before(remedy)
            if sample := sample_for(remedy, refused.plan):
                await self.send(turn, refused, transport, sample)

    def note_answer(self, attempt: Attempt) -> None:
        """Forget that a target refused every request, now that it has answered one."""
        for question, result in list(self._fresh.items()):
            is_refusal = not question.kind and result is not ControlResult.PASSED
            if is_refusal and question.target == ControlQuestion.about(attempt).target:
                self._fresh.pop(question, None)

    async def _prepare(
        self, turn: Turn, real: Plan, sample: ControlSample | None, limits_output: bool
    ) -> Attempt | None:
        if turn.replay or sum(one.attempt is not None for one in turn.controls) >= MAX_CONTROLS:
            return None
        if await self._budgets.refusal(turn, real):
            return None
        body = _control_body(real.request.body, sample, limits_output)
        request = replace(real.request, thread=_THREAD, body=body, size=0, encoding=None, endpoint="")
        protocol = tuple(one for one in real.remedies if one.scope == "channel")
        try:
            plan = await self._planner.amended(replace(real, request=request), (*protocol, _UNMARKED))
        except (RelayError, ValueError):
            return None
        if sample and plan.losses:
            return None
        headers = without(turn.incoming.headers, LITE_HEADER)
        return Attempt.of(plan, turn.incoming._replace(headers=headers), Purpose.CONTROL, recovers_dsml=False)


def _control_body(real: Json, sample: ControlSample | None, limits_output: bool) -> Json:
    """Build the plainest request, since whatever it shares with the real one may be what is refused."""
    content = [{"type": "input_text", "text": _PROMPT}, *sample.parts] if sample and sample.parts else _PROMPT
    body = {"model": real["model"], "input": [{"type": "message", "role": "user", "content": content}], "store": False}
    if real.get("stream"):
        body["stream"] = True
    if limits_output:
        body["max_output_tokens"] = _OUTPUT_TOKENS
    return body | (sample.fields if sample else {})


async def _run_control(
    control: Attempt, refused: Attempt, transport: Transport, sample: ControlSample | None
) -> ControlResult:
    with suppress(TimeoutError):
        await asyncio.wait_for(control.make_until_output(transport), _TIMEOUT_SECONDS)
    match control.outcome:
        case Completed() | Cut(kind="empty"):
            return ControlResult.PASSED
        case Refused(_, verdict) if ControlQuestion.about(control).error == ControlQuestion.about(refused).error:
            # If the error names a field of the plain control, both requests share a fault that a remedy may fix.
            if sample or not (verdict.is_exact and verdict.remedies and control.status != 413):
                return ControlResult.REFUSED_ALIKE
    return ControlResult.INCONCLUSIVE


def _may_refuse_the_limit(control: Attempt) -> bool:
    return control.status in (400, 422) and bool(control.plan.request.body.get("stream"))


def sample_for(remedy: Remedy, refused: Plan) -> ControlSample | None:
    """Return a sample of the hosted tools, files or settings that a remedy takes from a refused request."""
    body, overlay, lost = refused.repaired.body, remedy.overlay, {kind for kind, _ in remedy.loses}
    refuses = overlay.get("refuses", {})
    if "file" in lost and "input_file" in refuses.get("parts", ()):
        return ControlSample("file", (_FILE,))
    hosted = [one for one in tools_in(body) if one["type"] in {*refuses.get("tools", ())} - {*CLIENT_TOOL_TYPES}]
    if "tool" in lost and hosted:
        tools = [{name: value for name, value in one.items() if is_plain(value)} for one in hosted]
        return ControlSample(f"tool {', '.join(one['type'] for one in hosted)}", fields=_beside_a_function(body, tools))
    fields: Json = {}
    for path, value in edited_settings(overlay, body).items():
        group, _, name = path.partition(".")
        if is_plain(value):
            fields[group] = fields.get(group, {}) | {name: value} if name else value
    if fields and lost & {"effort", "setting"}:
        return ControlSample(f"setting {json_text(fields)}", fields=fields | _beside_a_function(body, []))
    return None


def _beside_a_function(body: Json, tools: list[Json]) -> Json:
    """Add a function if the request has one, since some models refuse a thing only together with functions."""
    if any(one["type"] in CLIENT_TOOL_TYPES for one in tools_in(body)):
        tools = [*tools, _FUNCTION]
    return {"tools": tools} if tools else {}


# The question does not quote the markup, or the model might take it for the user's instruction.
QUESTION = (
    "This is an automatic check, not a message from the user. Your last message ends in text that has the form of a "
    "tool call. Nothing has been run for it. If you were quoting, showing or only considering it, or do not want it "
    "run, reply with the one word: no. If you yourself meant to make that call now, reply with exactly that call "
    "(all of them, if there are several) and no other text."
)
_PATIENCE_SECONDS = 120
"""The reply gets this long, and twice the time that the answer took."""


async def settle_written_calls(
    turn: Turn, planner: Planner, budgets: BudgetGuard, transport: Transport, pass_on: PassOn, recovers_dsml: bool
) -> None:
    """Finish an answer whose text ends in call markup: as calls if the model meant them, or else as text.

    If that is in doubt, a confirmation request asks the model.
    """
    attempt = turn.attempts[-1]
    if not (proposal := attempt.reader.proposal):
        return
    sent = json_or_none(attempt.post.content) if turn.is_edited else attempt.plan.repaired.body
    is_meant = isinstance(sent, dict) and await asyncio.to_thread(
        proposal.needs_no_confirmation, turn.stream.request, sent
    )
    if not is_meant and _may_ask(turn, attempt) and not await budgets.refusal(turn, attempt.plan):
        with suppress(RelayError, TimeoutError):
            attempt.confirmation = await _question(turn, attempt, proposal, planner, recovers_dsml)
            await _ask(attempt.confirmation, attempt, transport)
            is_meant = attempt.is_confirmed = proposal.is_confirmed_by(attempt.confirmation.answer)
    await attempt.settle(is_meant, pass_on)


def _may_ask(turn: Turn, attempt: Attempt) -> bool:
    """Whether to ask. A replay is one request, and a question would undo an edit or join a `conversation`."""
    body = attempt.plan.repaired.body
    return not (turn.replay or turn.is_edited or attempt.plan.is_summary or body.get("conversation"))


async def _question(
    turn: Turn, attempt: Attempt, proposal: ProposedCalls, planner: Planner, recovers_dsml: bool
) -> Attempt:
    body = without(attempt.plan.recalled.body, "background")
    body["input"] = [*input_items(body), *proposal.answer, message("user", QUESTION)]
    plan = await planner.with_body(attempt.plan, _with_free_choice(body))
    # Under the same idempotency key, the first answer would come back and confirm itself.
    incoming = turn.incoming._replace(headers=without(turn.incoming.headers, "idempotency-key"))
    return Attempt.of(plan, incoming, Purpose.CONFIRMATION, recovers_dsml=recovers_dsml)


def _with_free_choice(body: Json) -> Json:
    """Lift a forced tool choice, under which the model could not say no."""
    choice = body.get("tool_choice")
    if isinstance(choice, dict) and choice.get("type") == "allowed_tools":
        return body | {"tool_choice": choice | {"mode": "auto"}}
    return body | {"tool_choice": "auto"} if choice else body


async def _ask(question: Attempt, attempt: Attempt, transport: Transport) -> None:
    async def discard(events: list[ClientEvent]) -> None:
        attempt.timing.hear()  # The turn is not stalled while the reply comes.

    async with asyncio.timeout(_PATIENCE_SECONDS + 2 * attempt.timing.last_byte):
        await question.make(transport, discard)
    if repeated := question.reader.proposal:
        await question.settle(repeated.is_alone, discard)
