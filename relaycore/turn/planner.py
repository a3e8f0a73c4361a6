"""Recall and repair: what one attempt sends. The relay and the commands share this, so both see the same."""

import asyncio
from collections.abc import Mapping
from dataclasses import replace
from operator import attrgetter

from cachetools import LRUCache

from relaycore.healing.lessons import LessonBook
from relaycore.healing.next_step import Remedies
from relaycore.healing.remedy import combined, keeps_the_essentials
from relaycore.history.store import Asker, HistoryStore
from relaycore.profiles.layers import with_remedy
from relaycore.repair import Repaired, Target, repair
from relaycore.repair.rules.images import url_of
from relaycore.repair.rules.settings import ChatgptBackend
from relaycore.routing.credentials import Client, Credential, account_of
from relaycore.routing.keys import Keys
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.turn.plan import ClientRequest, Plan, ThreadState
from relaycore.wire.items import TRIGGER, Json, digest, input_items, json_text, without
from relaycore.wire.limits import MIB, decode_body
from relaycore.wire.outline import Outline
from relaycore.wire.request import MendedBody, parse_request
from relaycore.wire.tail import parse_tail, prefix_of
from storage import SessionLog

# Past these, the work would hold up other threads' streams for longer than handing it to a thread costs.
_INLINE_BYTES = MIB
_INLINE_ITEMS = 500
_BYTES_FOR_AN_IDLE_THREAD = 20_000
_NO_STREAM_OR_STORE = {"drop": ["stream", "store"]}


class Planner:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self.repairs: bool = settings["relay_repair"]
        self.heals: bool = self.repairs and settings["relay_heal"]
        self.keys = Keys(settings.router.channels.values(), environment)
        self.history = HistoryStore(SessionLog(settings.storage) if settings["relay_session_log"] else None)
        self.lessons = LessonBook(settings.home, settings["relay_lesson_seconds"])
        budget = max(settings["relay_cache_bytes"], _BYTES_FOR_AN_IDLE_THREAD)
        self._states: LRUCache[tuple[str, str], ThreadState] = LRUCache(budget, getsizeof=attrgetter("size"))

    async def read(self, client: Client, owner: str, raw: bytes, encoding: str) -> ClientRequest:
        """Raises a `RelayError` for a request that cannot be read."""
        is_packed = len(raw) > _INLINE_BYTES and encoding
        plain = await asyncio.to_thread(decode_body, raw, encoding) if is_packed else decode_body(raw, encoding)
        state = self._state_of(owner, client.thread, len(plain))
        seen, state.parsed = state.parsed, None
        if seen and len(plain) - len(seen.prefix) < _INLINE_BYTES and (body := parse_tail(plain, seen)):
            pass
        elif len(plain) < _INLINE_BYTES:
            body = parse_request(plain)
        else:
            body = await asyncio.to_thread(lambda: parse_tail(plain, seen) or parse_request(plain))
        state.parsed = prefix_of(body, plain)
        usable = None if isinstance(body, MendedBody) else encoding.strip().lower().replace("identity", "")
        return ClientRequest(client, owner, client.thread or unnamed_thread(body), body, len(plain), usable)

    async def credential(
        self, request: ClientRequest, destination: Destination, is_offline: bool = False
    ) -> Credential:
        """A request that `is_offline` goes nowhere, and so needs no key."""
        channel = destination.channel
        if is_offline and (self.keys.needs_fetching(channel) or not self.keys.has_key(channel)):
            return Credential(None, account_of(channel, request.client))
        if self.keys.needs_fetching(channel):
            await asyncio.to_thread(self.keys.fetch, channel)
        return self.keys.credential(channel, request.client, request.addressed)

    async def plan(
        self, request: ClientRequest, destination: Destination, credential: Credential, remedies: Remedies = ()
    ) -> Plan:
        """Raises a `RelayError` for a request that must not go there."""
        overlay = combined(remedy.overlay for remedy in remedies)
        plan = await self._plan(request, destination, credential, overlay, self.heals)
        if plan is None:  # A lesson from other requests would take something that this one cannot do without.
            plan = await self._plan(request, destination, credential, overlay, False)
        assert plan
        return replace(plan, remedies=remedies) if remedies else plan

    async def _plan(
        self,
        request: ClientRequest,
        destination: Destination,
        credential: Credential,
        overlay: Json,
        with_lessons: bool,
    ) -> Plan | None:
        body, client = request.body, request.client
        thread = request.thread
        if with_lessons and body.get("previous_response_id") and not client.thread:
            thread = await self.history.thread_of(request.owner, body["previous_response_id"]) or thread
        learned = self.lessons.overlay_for(destination, thread) if with_lessons else {}
        profile = with_remedy(destination.target(body["model"]).profile, combined([learned, overlay]))
        endpoint = request.endpoint
        if endpoint == "compact" and self.repairs and "compact" not in profile.endpoints:
            endpoint, profile = "", with_remedy(profile, {"refuses": {"items": [TRIGGER]}})
            body = {**without(body, "stream"), "input": [*input_items(body), {"type": TRIGGER}]}
        elif endpoint and ChatgptBackend.is_on(profile):
            profile = with_remedy(profile, _NO_STREAM_OR_STORE)

        asker = Asker(request.owner, thread, bool(client.thread), profile, credential.account)
        recalled = await self.history.recall_by_id(body, asker)
        state = self._state_of(request.owner, recalled.thread, request.size, adds=recalled.whole is not body)
        survey = await self.history.recall_the_rest(recalled, asker, state.recall, self.repairs)
        target = Target(profile, destination.model, recalled.foreign, digest(destination.channel.url, 8))
        if self.repairs:
            repaired = await self._repaired(recalled.body, target, state, survey.outline, bool(overlay))
            if learned and not (
                repaired.summary or keeps_the_essentials({**recalled.body, "model": target.model}, repaired.body)
            ):
                return None
        else:
            routed = recalled.body["model"] == target.model
            repaired = Repaired(recalled.body if routed else {**recalled.body, "model": target.model}, [])
        return Plan(request, state, destination, target, credential, recalled, repaired, endpoint=endpoint)

    async def _repaired(
        self, body: Json, target: Target, state: ThreadState, outline: Outline, is_new: bool
    ) -> Repaired:
        cache, items = replace(state.repair, outline=outline), outline.items
        urls = (url_of(items[position][name][index]) for position, name, index in outline.images)
        has_new_image = target.profile.reads_images and any(
            url[:5] == "data:" and url not in cache.pictures for url in urls
        )
        is_other_target = not (isinstance(cache.context, tuple) and cache.context[0] == target.profile)
        new_items = len(items) - (0 if is_other_target else len(cache.given))
        if has_new_image or new_items > _INLINE_ITEMS or (outline.images and (is_new or is_other_target)):
            repaired = await asyncio.to_thread(repair, body, target, cache)
        else:
            repaired = repair(body, target, cache)
        state.repair = repaired.cache
        return repaired

    def _state_of(self, owner: str, thread: str, size: int, adds: bool = False) -> ThreadState:
        """A request that `adds` to a stored history is only the end of its thread."""
        state = self._states.pop((owner, thread), None) or ThreadState()
        # A single thread that is larger than the budget is remembered alone.
        state.size = int(min(max(size + state.size * adds, _BYTES_FOR_AN_IDLE_THREAD), self._states.maxsize))
        self._states[owner, thread] = state
        return state


def unnamed_thread(body: Json) -> str:
    """A client that names no thread is known by how its history opens."""
    opening: list[object] = [body.get("prompt_cache_key"), body.get("previous_response_id")]
    for item in input_items(body):
        opening.append(item)
        if item.get("role") == "user":
            break
    return f"unnamed-{digest(json_text(opening))}"
