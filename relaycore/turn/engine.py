"""The life of a turn: its first attempt, what follows a refusal, and what is learned and recorded at its end."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b

import orjson
from cachetools import LRUCache, TTLCache
from pydantic import ValidationError

from relaycore.healing.next_step import (
    AS_TRANSCRIPT,
    MAX_ATTEMPTS,
    Remedies,
    next_remedies,
    shorter_for_a_summary,
)
from relaycore.healing.remedy import Remedy, combined, keeps_the_essentials
from relaycore.history.record import Record
from relaycore.history.store import wait_for_write
from relaycore.profiles.refusals import Cause
from relaycore.repair import repair
from relaycore.repair.rules.items import OwnNotice
from relaycore.repair.rules.summary import summary_wanted
from relaycore.routing.affinity import Affinity
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.turn.attempt import Attempt
from relaycore.turn.choice import choose_destination, own_thread
from relaycore.turn.plan import ClientRequest, Plan
from relaycore.turn.planner import Planner
from relaycore.turn.turn import Replay, Turn
from relaycore.wire.ciphertext import ciphertexts_in
from relaycore.wire.errors import RelayError
from relaycore.wire.items import Json, input_items, without
from relaycore.wire.safe_words import safe_error

_HOPELESS_SECONDS = 600
_PATIENCE_FOR_THE_LOG_SECONDS = 3
_NO_COMPACT_ENDPOINT = Remedy({"endpoints": []}, "channel")


class Engine:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self.settings, self.router = settings, settings.router
        self.planner = Planner(settings, environment)
        self.keys, self.history = self.planner.keys, self.planner.history
        self.affinity = Affinity()
        self.made_at: LRUCache[tuple[str, str], Channel] = LRUCache(4096)
        """By owner and response id, for when the session log is off or behind."""
        self._never_reached: LRUCache[tuple[str, str], bool] = LRUCache(1024)
        self._hopeless: TTLCache[bytes, str] = TTLCache(256, _HOPELESS_SECONDS)
        """The turn in which no remedy worked for a request."""

    def begin(self, client: Client, replay: Replay = None) -> Turn:
        return Turn(client, self.keys.redactor(client.key, client.chatgpt_account), replay)

    async def prepare(
        self, turn: Turn, raw: bytes, encoding: str, addressed: Sequence[Channel] = (), endpoint: str = ""
    ) -> Plan:
        """Decide what to send where, or raise a `RelayError`. `addressed` are the channels at the host asked for."""
        request = await self.planner.read(turn.client, turn.owner, raw, encoding)
        return await self.prepare_parsed(turn, replace(request, addressed=addressed, endpoint=endpoint))

    async def prepare_parsed(self, turn: Turn, request: ClientRequest) -> Plan:
        client, body, request = turn.client, request.body, replace(request, thread=own_thread(request))
        turn.entry.client_model, turn.entry.thread = body["model"], request.thread
        turn.options = self.router.destinations(body["model"], self.router.default_channel(client, request.addressed))
        destination, last = await choose_destination(
            self.router, self.affinity, self.history, client, turn.owner, request.thread, body, turn.options
        )
        turn.is_established = last is not None and (turn.owner, request.thread) not in self._never_reached
        if not turn.is_established and last and destination in turn.options:
            destination = turn.options[0]
        turn.entry.channel, turn.entry.upstream_model = destination.channel.name, destination.model
        try:
            plan = await self._plan_for(turn, request, destination)
        except RelayError as error:
            other = await self._at_another_target(turn, request, destination) if error.code.endswith("_key") else None
            if other is None:
                raise
            turn.warnings.append(f"{error} This thread moves to {other.destination}")
            plan = other
        if not turn.is_established and len(turn.options) > 1:
            self._never_reached[turn.owner, plan.recalled.thread] = True
        return self._begin_attempt(turn, plan)

    async def advance(self, turn: Turn) -> Plan | None:
        """Call when an attempt has ended. Gives the next one, or None once the turn's answer is decided."""
        attempt = turn.attempts[-1]
        if attempt.status:
            self._never_reached.pop((turn.owner, attempt.plan.recalled.thread), None)
        if attempt.error and not turn.replay:
            self._learn_from_refusal(turn, attempt)
            if len(turn.attempts) < MAX_ATTEMPTS and (plan := await self._next_plan(turn, attempt)):
                return self._begin_attempt(turn, plan)
            self._give_up(turn, attempt)
        turn.is_decided = True
        self.conclude(turn)
        await wait_for_write(turn.write, _PATIENCE_FOR_THE_LOG_SECONDS)
        return None

    def conclude(self, turn: Turn) -> None:
        """Before the client sees the last event, so that its next request finds this turn."""
        if turn.is_concluded or not (attempt := turn.attempt) or turn.replay:
            return
        turn.is_concluded = True
        plan, answer = attempt.plan, attempt.stream.answer
        if attempt.error and not turn.is_decided:
            self._learn_from_refusal(turn, attempt)
        # A stream that stopped early counts if it finished an item: the client keeps those.
        if not (answer.items or answer.ending in ("completed", "incomplete") or answer.is_in_background):
            return
        turn.note_acceptance(attempt)
        self._learn_lessons(turn, attempt)
        if not (answer.id and answer.id.isprintable()):
            return
        body, account, recalled = plan.request.body, plan.credential.account, plan.recalled
        is_kept = plan.target.profile.stores_responses and plan.repaired.body.get("store") is not False
        # Codex names its thread, stores nothing and sends its whole history. Any other client may use the ids.
        uses_ids = not (turn.client.thread and body.get("store") is False and not body.get("previous_response_id"))
        record = Record(
            owner=turn.owner,
            thread=recalled.thread,
            body=recalled.whole,
            parent_id=recalled.parent_id,
            answer=answer,
            destination=plan.destination,
            account=account,
            is_resolvable=is_kept and answer.response.get("store") is not False and not attempt.stream.continued_id,
            refused=self.history.refused(recalled.thread, account),
            redactor=turn.redactor,
            late_tools=recalled.late_tools,
            uses_ids=uses_ids,
        )
        write = self.history.record(record, plan.state.recall)
        if uses_ids:
            turn.write, self.made_at[turn.owner, answer.id] = write, plan.destination.channel

    def _begin_attempt(self, turn: Turn, plan: Plan) -> Plan:
        if not turn.replay:
            self.affinity.keep(turn.owner, plan.recalled.thread, plan.request.body["model"], plan.destination)
        turn.begin_attempt(plan, self.settings["relay_recover_dsml"], self._notice_of_failover(turn, plan))
        return plan

    def _notice_of_failover(self, turn: Turn, plan: Plan) -> str:
        """Shown when the target changes, and again for each thing that the user says."""
        body, items = plan.request.body, input_items(plan.request.body)
        can_show = turn.client.is_codex and self.planner.repairs and OwnNotice.is_on(plan.target.profile)
        is_for_a_program = summary_wanted(body, items) or (body.get("text") or {}).get("format")
        if not can_show or is_for_a_program or plan.destination not in turn.options[1:]:
            return ""
        is_news = turn.warnings or any(item.get("role") == "user" for item in items[-1:])
        return f"{plan.destination} is answering, because {turn.options[0]} failed." if is_news else ""

    async def _plan_for(self, turn: Turn, request: ClientRequest, destination: Destination) -> Plan:
        credential = await self.planner.credential(request, destination, is_offline=turn.replay == "server")
        return await self.planner.plan(request, destination, credential)

    async def _next_plan(self, turn: Turn, attempt: Attempt) -> Plan | None:
        plan, cause, request = attempt.plan, attempt.cause, attempt.plan.request
        if self._is_channel_failure(turn, attempt) or (attempt.is_unreachable and not turn.is_established):
            other = await self._at_another_target(turn, request, plan.destination)
            if other:
                name = plan.destination.channel.name
                turn.warnings.append(f"channel {name} failed, so this thread moves to {other.destination}")
            return other
        if not self.planner.repairs:
            return None
        if attempt.lacks_summary:
            return await self._first_that_differs(turn, [(*plan.remedies, AS_TRANSCRIPT)])
        if plan.endpoint == "compact" and attempt.status in (404, 405, 501):
            return await self._first_that_differs(turn, [(*plan.remedies, _NO_COMPACT_ENDPOINT)])
        if cause is Cause.CIPHERTEXT and (without_it := await self._first_that_differs(turn, [plan.remedies])):
            return without_it
        refusals = [one.as_refused() for one in turn.attempts if one.plan.destination == plan.destination and one.cause]
        items = input_items(plan.recalled.body)
        if cause is Cause.OVERFLOW and (request.endpoint == "compact" or summary_wanted(request.body, items)):
            return await self._first_that_differs(turn, shorter_for_a_summary(refusals, items))
        if cause not in (Cause.REQUEST, Cause.CIPHERTEXT) or not self.planner.heals:
            return None
        if len(refusals) == 1 and (searched := self._hopeless.get(_fingerprint(plan))):
            turn.searched_in = searched
            return None
        accepted, room = (
            await self._last_accepted(turn.attempts[-len(refusals)].plan),
            MAX_ATTEMPTS - len(turn.attempts),
        )
        return await self._first_that_differs(
            turn, await asyncio.to_thread(list, next_remedies(refusals, accepted, room))
        )

    def _is_channel_failure(self, turn: Turn, attempt: Attempt) -> bool:
        """A bad key or a spent account. Codex answers a 401 for a ChatGPT login by refreshing its token."""
        is_refreshed = turn.client.chatgpt_account and attempt.plan.credential.key is None
        return attempt.cause is Cause.ACCOUNT or (attempt.cause is Cause.KEY and not is_refreshed)

    async def _at_another_target(self, turn: Turn, request: ClientRequest, failed: Destination) -> Plan | None:
        if failed not in turn.options:
            return None
        tried, start = {failed, *(one.plan.destination for one in turn.attempts)}, turn.options.index(failed)
        for destination in turn.options[start:] + turn.options[:start]:
            if destination not in tried:
                with suppress(RelayError):
                    return await self._plan_for(turn, request, destination)
        return None

    async def _first_that_differs(self, turn: Turn, candidates: Iterable[Remedies]) -> Plan | None:
        last = turn.attempts[-1].plan
        earlier = [one.plan for one in turn.attempts if one.plan.destination == last.destination]
        for remedies in candidates:
            try:
                plan = await self.planner.plan(last.request, last.destination, last.credential, remedies)
            except (RelayError, ValidationError):
                continue  # The remedy does not fit this request, or an error's words made no valid one.
            is_new = all(_as_sent(plan) != _as_sent(other) for other in earlier)
            if is_new and (plan.repaired.summary or keeps_the_essentials(earlier[0].repaired.body, plan.repaired.body)):
                return plan
        return None

    async def _last_accepted(self, plan: Plan) -> Json | None:
        if plan.state.accepted:
            return plan.state.accepted if plan.state.accepted["model"] == plan.target.model else None
        last = await self.history.last_turn(plan.request.owner, plan.recalled.thread, plan.state.recall)
        if not last or last.request["model"] != plan.request.body["model"]:
            return None
        request = {
            **last.request,
            **{name: plan.request.body[name] for name in plan.request.body.keys() & {"client_metadata"}},
        }
        return (await asyncio.to_thread(repair, request, plan.target)).body

    def _learn_from_refusal(self, turn: Turn, attempt: Attempt) -> None:
        """What also helps the client's own retry."""
        plan = attempt.plan
        if attempt.cause is Cause.KEY:
            self.keys.forget(plan.destination.channel)
        if attempt.cause is Cause.CIPHERTEXT and plan.target.profile.reads_ciphertext:
            account = plan.credential.account
            sent, is_own = (
                frozenset(ciphertexts_in(input_items(plan.repaired.body))),
                plan.state.recall.is_own.get(account, {}),
            )
            self.history.refuse(
                plan.recalled.thread, account, frozenset(one for one in sent if not is_own.get(one)) or sent
            )
        if (
            not turn.can_wait
            and turn.is_committed
            and self._is_channel_failure(turn, attempt)
            and plan.destination in turn.options
        ):
            following = turn.options[(turn.options.index(plan.destination) + 1) % len(turn.options)]
            self.affinity.keep(turn.owner, plan.recalled.thread, plan.request.body["model"], following)

    def _give_up(self, turn: Turn, attempt: Attempt) -> None:
        """The client gets the first error, unless the last one tells it what to do: wait, compact or stop."""
        is_exhausted = attempt.cause in (Cause.REQUEST, Cause.CIPHERTEXT)
        if is_exhausted and len(turn.attempts) > 1:
            here = next(one for one in turn.attempts if one.plan.destination == attempt.plan.destination)
            self._hopeless[_fingerprint(here.plan)] = turn.searched_in or turn.entry.id
        if is_exhausted or attempt.is_unreachable or self._is_channel_failure(turn, attempt):
            has_moved = turn.attempts[0].plan.destination != attempt.plan.destination
            turn.show(turn.attempts[0] if is_exhausted or has_moved else attempt)

    def _learn_lessons(self, turn: Turn, attempt: Attempt) -> None:
        plan = attempt.plan
        if not plan.remedies:
            return
        turn.warnings.append(f"healed in {len(turn.attempts)} attempts, by: {'; '.join(map(str, plan.remedies))}")
        lessons = [(remedy.overlay, remedy) for remedy in plan.remedies if remedy.scope == "channel"]
        if of_thread := [remedy for remedy in plan.remedies if remedy.scope == "thread"]:
            lessons.append((combined(remedy.overlay for remedy in of_thread), of_thread[0]))
        for overlay, remedy in lessons if self.planner.heals else ():
            first_use = next(index for index, one in enumerate(turn.attempts) if remedy in one.plan.remedies)
            refused = turn.attempts[first_use - 1]
            error = turn.redactor.text(refused.error.message if refused.error else "")
            thread = plan.recalled.thread if remedy.scope == "thread" else ""
            self.planner.lessons.learn(plan.destination, thread, overlay, safe_error(error, refused.plan.repaired.body))


def _as_sent(plan: Plan) -> tuple[str, bytes, bool]:
    return plan.endpoint, plan.repaired.content, plan.content is None and bool(plan.request.encoding)


def _fingerprint(plan: Plan) -> bytes:
    """Equal for a client's own retries, which differ at most in their metadata."""
    request = plan.request
    asked = [request.owner, request.thread, str(plan.destination), without(request.body, "client_metadata")]
    return blake2b(orjson.dumps(asked)).digest()
