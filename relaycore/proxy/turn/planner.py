"""Turns a client's request into the plan of an attempt: recall, repair and encode."""

import asyncio
import time
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from itertools import takewhile

from relaycore.config.models import default_effort, is_named_as_codex_does
from relaycore.config.price_list import ContextWindowCache
from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Credential, account_of
from relaycore.config.routing.keys import Keys, expected_key_id, key_id
from relaycore.config.routing.routes import Destination
from relaycore.config.routing.side_jobs import CodexMetadata, SideJobKind
from relaycore.config.settings import Settings
from relaycore.core.dialects import DIALECTS, Encoded
from relaycore.core.repair import Change, LossKind, Repaired, Target, repair
from relaycore.core.repair.compaction import summary_wanted
from relaycore.core.repair.images import url_of
from relaycore.core.repair.rules.settings import ChatgptBackend
from relaycore.core.wire.incremental import HistoryIndex, index_of
from relaycore.core.wire.item_types import TRIGGER, is_from_model
from relaycore.core.wire.items import Json, digest, effort_of, input_items, json_text, without
from relaycore.core.wire.limits import MIB, decode_body
from relaycore.core.wire.request import SurrogateFreeBody, parse_request, parse_tail, prefix_of
from relaycore.profiles import Profile
from relaycore.profiles.layers import for_model, with_remedy
from relaycore.proxy.healing.lessons import RECHECK_SECONDS, Lesson, LessonStore, TurnLessons, lessons_for_turn
from relaycore.proxy.healing.remedy import Remedies, combined, keeps_restrictions_and_tools
from relaycore.proxy.history.recall import RecallContext, Recalled
from relaycore.proxy.history.store import HistoryStore
from relaycore.proxy.turn.threads import ThreadCache, ThreadStore
from storage import SessionLog

# Larger work goes to a worker thread, since it would delay other streams for longer than the handover takes.
_INLINE_BYTES = MIB
_INLINE_ITEMS = 500
_CACHE_FOR_AN_HOUR = {"cache": {"ttl": "1h"}}
_NO_STREAM_OR_STORE = {"drop": ["stream", "store"]}
_DEFAULT_EFFORTS = ("low", "medium")
"""The default reasoning efforts of Codex's own models."""
_DEFAULT_SEARCH_FIELDS = {"type", "external_web_access", "search_content_types"}


@dataclass(frozen=True)
class ClientRequest:
    """A client's request, parsed."""

    client: ClientIdentity
    owner: str
    thread: str
    body: Json
    size: int = 0
    encoding: str | None = None
    """The content encoding of the client's bytes, or None if they cannot be forwarded."""
    addressed: Sequence[Channel] = ()
    """The channels at the host that the client asked for."""
    endpoint: str = ""
    """What follows `/responses/` in its path."""

    @cached_property
    def metadata(self) -> CodexMetadata:
        return self.client.metadata.merged_with(self.body)

    @property
    def side_job(self) -> SideJobKind | None:
        return self.metadata.side_job(self.body["model"])

    @property
    def is_users_turn(self) -> bool:
        """Whether the user has said something since the model last did."""
        items = input_items(self.body)
        since = takewhile(lambda item: not is_from_model(item) and "call_id" not in item, reversed(items))
        return any(item.get("role") == "user" for item in since) and not summary_wanted(self.body, items)


@dataclass(frozen=True, repr=False)  # `asyncio.run` takes the repr of its result, which would take seconds.
class Plan:
    """What one attempt sends, and where."""

    request: ClientRequest
    destination: Destination
    target: Target
    credential: Credential
    recalled: Recalled
    repaired: Repaired
    encoded: Encoded
    cache: ThreadCache = field(default_factory=ThreadCache)
    is_repaired: bool = True
    lessons: TurnLessons = field(default_factory=TurnLessons)
    remedies: Remedies = ()
    endpoint: str = ""
    """The upstream's endpoint. A compaction that the relay writes goes to `/responses` itself."""

    @property
    def path(self) -> str:
        return f"{DIALECTS[self.target.profile.api].path}/{self.endpoint}".rstrip("/")

    @property
    def url(self) -> str:
        return self.destination.channel.url + self.path

    @property
    def content(self) -> bytes | None:
        """The bytes to send, or None to forward the client's own."""
        return None if _is_as_given(self.request, self.repaired, self.target) else self.encoded.content

    @property
    def is_to_be_compressed(self) -> bool:
        """Whether to compress a WebSocket's turn, as Codex compresses what it posts with a ChatGPT login."""
        has_login = bool(self.request.client.chatgpt_account) and self.credential.key is None
        return has_login and self.request.encoding is None and "zstd" in self.target.profile.compression

    @property
    def is_summary(self) -> bool:
        body = self.request.body
        return self.request.endpoint == "compact" or bool(summary_wanted(body, input_items(body)))

    @cached_property
    def losses(self) -> list[Change]:
        """The changes by which the model misses something."""
        return [change for change in (*self.recalled.changes, *self.repaired.changes) if change.loss]

    @cached_property
    def users_losses(self) -> list[Change]:
        """The losses of what the user gave or chose, as opposed to what Codex sends by default."""
        if not (self.losses and self.request.client.is_codex):
            return self.losses
        return [one for one in self.losses if not _is_codex_default(one, self.request.body, self.configured_profile)]

    @property
    def loss_phrases(self) -> list[str]:
        return list(dict.fromkeys(change.loss_phrase for change in self.users_losses))

    @property
    def configured_profile(self) -> Profile:
        """The model's profile, without lessons and remedies."""
        return for_model(self.destination.channel.profile, self.destination.model, self.request.body["model"])

    @property
    def changes(self) -> list[Change]:
        """All changes, with positions in the client's request, whose items recall may have shifted."""
        given, recalled = self.request.body, self.recalled
        if recalled.body is given:
            return self.repaired.changes
        positions = {id(item): position for position, item in enumerate(input_items(given))}
        origins = dict(enumerate(positions.get(id(item)) for item in input_items(recalled.body)))
        return recalled.changes + [
            change if change.position is None else change._replace(position=origins.get(change.position))
            for change in self.repaired.changes
        ]


def _is_as_given(request: ClientRequest, repaired: Repaired, target: Target) -> bool:
    is_readable = request.encoding == "" or request.encoding in target.profile.compression
    return is_readable and repaired.body is request.body and target.profile.api == "responses"


def _is_codex_default(change: Change, body: Json, profile: Profile) -> bool:
    """Whether a change loses only what Codex sends unasked. A request does not mark what its user chose."""
    if change.loss == "effort":
        effort = effort_of(body)
        is_codex_own = is_named_as_codex_does(body["model"].rpartition("/")[2])
        return effort in _DEFAULT_EFFORTS if is_codex_own else effort == default_effort(profile)
    if change.loss == "tool" and change.detail in ("web_search", "tools[web_search]"):
        searches = (tool for tool in body.get("tools") or () if tool.get("type") == "web_search")
        return all(tool.keys() <= _DEFAULT_SEARCH_FIELDS for tool in searches)
    if change.loss == "setting" and change.detail in ("text", "text.verbosity"):
        text = body.get("text") or {}
        return text.get("verbosity") == "low" and (change.detail != "text" or len(text) == 1)
    return change.loss == "setting" and change.detail == "parallel_tool_calls"


class Planner:
    """Makes plans, for the relay and the commands alike. It opens the keys, the session log and the lessons."""

    def __init__(self, settings: Settings, environment: Mapping[str, str], threads: ThreadStore | None = None) -> None:
        self.repairs: bool = settings.options.repair
        self.heals: bool = self.repairs and settings.options.heal
        self.keys = Keys(settings.router.channels.values(), environment)
        self.history = HistoryStore(SessionLog(settings.storage) if settings.options.session_log else None)
        self.lessons = LessonStore(settings.home, settings.options.lesson_seconds)
        self._sizes = ContextWindowCache(settings.home)
        self.threads = threads or ThreadStore(settings)

    async def read(self, client: ClientIdentity, owner: str, raw: bytes, encoding: str) -> ClientRequest:
        """Parse a request's body, or raise a `RelayError`."""
        is_packed = len(raw) > _INLINE_BYTES and encoding
        plain = await asyncio.to_thread(decode_body, raw, encoding) if is_packed else decode_body(raw, encoding)
        cache = self.threads.cache_of(owner, client.thread, len(plain))
        seen, cache.parsed = cache.parsed, None
        if seen and len(plain) - len(seen.prefix) < _INLINE_BYTES and (body := parse_tail(plain, seen)):
            pass
        elif len(plain) < _INLINE_BYTES:
            body = parse_request(plain)
        else:
            body = await asyncio.to_thread(lambda: parse_tail(plain, seen) or parse_request(plain))
        cache.parsed = prefix_of(body, plain)
        usable = None if isinstance(body, SurrogateFreeBody) else encoding.strip().lower().replace("identity", "")
        return ClientRequest(client, owner, client.thread or unnamed_thread(body), body, len(plain), usable)

    async def credential(
        self, request: ClientRequest, destination: Destination, is_offline: bool = False
    ) -> Credential:
        """Return the key for a destination. A request that `is_offline` goes nowhere, and so needs none."""
        channel = destination.channel
        if is_offline and (self.keys.needs_fetching(channel) or not self.keys.has_key(channel)):
            return Credential(None, account_of(channel, request.client))
        return await self.keys.credential_when_ready(channel, request.client, request.addressed)

    async def plan(
        self, request: ClientRequest, destination: Destination, credential: Credential, may_recheck: bool = False
    ) -> Plan:
        """Plan the first attempt at a destination, or raise a `RelayError` if the request must not go there."""
        body, thread = request.body, request.thread
        if self.heals and body.get("previous_response_id") and not request.client.thread:
            thread = await self.history.thread_of(request.owner, body["previous_response_id"]) or thread
        request = request if thread == request.thread else replace(request, thread=thread)
        known = self._lessons_for(request, destination, credential) if self.heals else TurnLessons()
        plan = await self._plan(request, destination, credential, known)
        if not known.applied:
            return plan
        keeps = partial(keeps_restrictions_and_tools, sent=plan.repaired.body, is_codex=request.client.is_codex)
        if not (plan.repaired.summary or keeps({**body, "model": destination.model})):
            # If the lessons lift one of this request's restrictions and the profile alone does not, plan without them.
            plain = await self._plan(request, destination, credential, known._replace(applied=(), guesses=()))
            if not keeps(plain.repaired.body):
                return plain
        lost = {change.loss for change in plan.losses}
        in_doubt = known.in_doubt(includes_stale=may_recheck and _is_cache_cold(plan))
        if doubted := [one for one in in_doubt if _has_effect(one, request, lost)]:
            return await self._plan(request, destination, credential, known.with_as_guesses(doubted))
        return plan

    def _lessons_for(self, request: ClientRequest, destination: Destination, credential: Credential) -> TurnLessons:
        channel = destination.channel
        if credential.key is None and not request.addressed:  # A plan that is made offline lacks the channel's key.
            key = expected_key_id(channel, self.keys, request.owner)
        else:
            key = key_id(channel, credential, request.owner)
        return lessons_for_turn(self.lessons, destination, key, request.thread, request.body, request.endpoint)

    async def amended(self, plan: Plan, remedies: Remedies) -> Plan:
        """Plan the same request with remedies. Raises a `RelayError` or `ValueError` if they do not fit it."""
        return await self._plan(plan.request, plan.destination, plan.credential, plan.lessons, remedies)

    async def with_body(self, plan: Plan, body: Json) -> Plan:
        """Plan a side request like `plan`, from a recalled `body`. The thread's caches stay as they are."""
        cache, target = replace(plan.cache, repair=plan.repaired.cache), plan.target
        history_index = index_of(input_items(body), cache.repair.history_index)
        repaired = await self._repaired(body, target, cache, history_index, is_amended=False)
        request = replace(plan.request, body=body, encoding=None)
        return replace(plan, request=request, cache=cache, repaired=repaired, encoded=_encoded(repaired, target, cache))

    async def _plan(
        self,
        request: ClientRequest,
        destination: Destination,
        credential: Credential,
        lessons: TurnLessons,
        remedies: Remedies = (),
    ) -> Plan:
        """Work out the profile under these lessons and remedies, and plan for it."""
        body, endpoint = request.body, request.endpoint
        overlay = combined([*(one.remedy for one in lessons.applied), *(one.overlay for one in remedies)])
        profile = for_model(destination.channel.profile, destination.model, body["model"])
        if not profile.context and (listed := self._sizes.known(destination)):
            profile = with_remedy(profile, {"context": listed})
        profile = Target(with_remedy(profile, overlay), destination.model).profile
        if profile.cache.ttl == "auto" and profile.cache.needs_marks(destination.model) and _is_worth_an_hour(request):
            profile = with_remedy(profile, _CACHE_FOR_AN_HOUR)
        if endpoint == "compact" and self.repairs and "compact" not in profile.endpoints:
            endpoint, profile = "", with_remedy(profile, {"refuses": {"items": [TRIGGER]}})
            body = {**without(body, "stream"), "input": [*input_items(body), {"type": TRIGGER}]}
        elif endpoint and ChatgptBackend.is_on(profile):
            profile = with_remedy(profile, _NO_STREAM_OR_STORE)
        target = Target(profile, destination.model, origin=digest(destination.channel.url, 8))
        plan = await self.plan_for_target(request, body, destination, target, credential, remedies)
        return replace(plan, lessons=lessons, endpoint=endpoint)

    async def plan_for_target(
        self,
        request: ClientRequest,
        body: Json,
        destination: Destination,
        target: Target,
        credential: Credential,
        remedies: Remedies = (),
    ) -> Plan:
        """Recall, repair and encode `body` for a target whose profile is final, such as the one a turn recorded."""
        account = credential.account
        context = RecallContext(request.owner, request.thread, bool(request.client.thread), target.profile, account)
        recalled = await self.history.recall_by_id(body, context)
        refused = self.threads.refused_ciphertexts(recalled.thread, account)
        recalled.foreign = refused.union(*(one.refused_ciphertexts for one in remedies))
        cache = self.threads.cache_of(request.owner, recalled.thread, request.size, adds=recalled.whole is not body)
        scan = await self.history.recall_remaining(recalled, context, cache.recall, self.repairs)
        target = replace(target, foreign=recalled.foreign)
        repaired = await self._repaired(recalled.body, target, cache, scan.history_index, is_amended=bool(remedies))
        encoded = Encoded(b"") if _is_as_given(request, repaired, target) else _encoded(repaired, target, cache)
        is_repaired = _needs_repair(target, self.repairs)
        return Plan(
            request, destination, target, credential, recalled, repaired, encoded, cache, is_repaired, remedies=remedies
        )

    async def _repaired(
        self, body: Json, target: Target, cache: ThreadCache, history_index: HistoryIndex, is_amended: bool
    ) -> Repaired:
        """Repair a request, in a worker thread if that may take long."""
        if not _needs_repair(target, self.repairs):
            return repaired_for(body, target, repairs=False)
        reused, items = replace(cache.repair, history_index=history_index), history_index.items
        urls = map(url_of, history_index.image_parts())
        has_new_image = target.profile.reads_images and any(
            url[:5] == "data:" and url not in reused.pictures for url in urls
        )
        is_other_target = not (isinstance(reused.context, tuple) and reused.context[0] == target.profile)
        new_items = len(items) - (0 if is_other_target else len(reused.given))
        if has_new_image or new_items > _INLINE_ITEMS or (history_index.images and (is_amended or is_other_target)):
            repaired = await asyncio.to_thread(repair, body, target, reused)
        else:
            repaired = repair(body, target, reused)
        cache.repair = repaired.cache
        return repaired


def _needs_repair(target: Target, repairs: bool) -> bool:
    # Chat and Messages need repair even when it is switched off, or the request could not be translated.
    return repairs or target.profile.api != "responses"


def repaired_for(body: Json, target: Target, repairs: bool) -> Repaired:
    """Repair a request by the rules alone. Without `repairs`, a Responses request only gets the target's model."""
    if _needs_repair(target, repairs):
        return repair(body, target)
    return Repaired(body if body["model"] == target.model else {**body, "model": target.model}, [])


def _encoded(repaired: Repaired, target: Target, cache: ThreadCache) -> Encoded:
    encoded = DIALECTS[target.profile.api].encode(repaired, target, cache.encoded)
    cache.encoded = encoded if encoded.memory else None
    return encoded


def _is_worth_an_hour(request: ClientRequest) -> bool:
    """Whether the one-hour prompt cache is likely to be worth its higher write price.

    It is in a thread that waits for a person, unless the model searches for tools, since each find breaks the cache.
    """
    if not request.client.is_interactive or request.metadata.subagent or request.metadata.parent or request.side_job:
        return False
    return not any(item.get("type") == "tool_search_output" for item in input_items(request.body))


def _has_effect(lesson: Lesson, request: ClientRequest, lost: Set[LossKind | None]) -> bool:
    """Whether leaving out this lesson would change the request, and so test whether the lesson is still needed."""
    if "endpoints" in lesson.remedy:
        return request.endpoint == "compact"
    if "api" in lesson.remedy:
        return not request.endpoint
    return not lost.isdisjoint(lesson.loses)


def _is_cache_cold(plan: Plan) -> bool:
    """Whether the upstream's prompt cache is cold anyway: the thread is new, was idle or has just been compacted."""
    cache = plan.cache
    if not cache.accepted or time.time() - cache.accepted_at > RECHECK_SECONDS:
        return True
    return len(input_items(plan.repaired.body)) < len(input_items(cache.accepted))


def unnamed_thread(body: Json) -> str:
    """Return an id for the thread of a client that names none, from how its history opens."""
    opening: list[object] = [body.get("prompt_cache_key"), body.get("previous_response_id")]
    for item in input_items(body):
        opening.append(item)
        if item.get("role") == "user":
            break
    return f"unnamed-{digest(json_text(opening))}"
