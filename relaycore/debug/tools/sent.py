"""What an upstream got, or would get, for a saved request: read from a dump, rebuilt from the log, or planned."""

import asyncio
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self
from urllib.parse import urlsplit

import orjson

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.credentials import ClientIdentity, Credential, KeyRemover
from relaycore.config.routing.environment import relay_environment
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Destination, Router
from relaycore.config.settings import Settings
from relaycore.core.answer.reader import read_saved
from relaycore.core.dialects import DIALECTS, Encoded
from relaycore.core.repair import RULES, Change, Repaired, Target, repair
from relaycore.core.wire.errors import ApiError, RelayError, SettingError
from relaycore.core.wire.incremental import RequestChecksums
from relaycore.core.wire.items import Json, digest, input_items, json_or_none, loads_exactly, message, text_of, without
from relaycore.core.wire.request import parse_request
from relaycore.debug.sources.exchange import Exchange
from relaycore.proxy.history.marks import request_of
from relaycore.proxy.history.tools import PreviousRequest
from relaycore.proxy.turn.planner import ClientRequest, Plan, Planner, repaired_for, unnamed_thread
from relaycore.records.journal import JournalEntry
from storage import LoggedTurn

type Provenance = Literal["saved", "checked", "mismatch", "unchecked", "foreseen"]

PROVENANCES: dict[Provenance, str] = {
    "saved": "as it was saved",
    "checked": "rebuilt from the session log; it matches the checksum of what was sent (client_metadata is not kept)",
    "mismatch": "NOT EXACT: rebuilt from the session log, and it does not match the checksum of what was sent. "
    "A key was removed from the log, or the rules or the log have changed since",
    "unchecked": "NOT CHECKED: rebuilt from the session log, and no checksum of what was sent is recorded",
    "foreseen": "as the relay would send it now",
}
DOUBTFUL: tuple[Provenance, ...] = ("mismatch", "unchecked")


@dataclass(frozen=True)
class SentRequest:
    """A client's request, with the form in which the upstream got it or would get it."""

    client: Json
    repaired: Repaired
    translation: bytes | None
    """The Chat or Messages body, if the upstream speaks one of those."""
    changes: list[Change]
    target: Target
    proof: Provenance

    @classmethod
    def of(cls, plan: Plan, proof: Provenance) -> "SentRequest":
        translation = None if plan.target.profile.api == "responses" else plan.encoded.content
        return cls(plan.request.body, plan.repaired, translation, plan.changes, plan.target, proof)

    @classmethod
    def foreseen(cls, client: Json, target: Target, repairs: bool = True) -> "SentRequest":
        """Repair a request by the rules alone, with no lessons and no session log."""
        repaired, api = repaired_for(client, target, repairs), target.profile.api
        translation = None if api == "responses" else DIALECTS[api].encode(repaired, target).content
        return cls(client, repaired, translation, repaired.changes, target, "foreseen")

    @classmethod
    def translated(cls, content: bytes, target: Target) -> "SentRequest":
        """Wrap a saved Chat or Messages body, which is sent as it is. Raises `RelayError` for a Responses target."""
        if target.profile.api == "responses":
            raise RelayError(f"It is in Chat or Messages form, and {target} takes Responses.", "wrong_protocol")
        known, body = {"model": target.model}, {**loads_exactly(content), "model": target.model}
        return cls(known, Repaired(known, []), orjson.dumps(body), [], target, "saved")

    @property
    def body(self) -> Json:
        """The repaired request, in the Responses form."""
        return self.repaired.body

    @property
    def content(self) -> bytes:
        return self.translation or orjson.dumps(self.body)

    @property
    def encoded(self) -> Encoded:
        """What to send. A saved translation goes as it is."""
        if self.translation and self.proof == "saved":
            return Encoded(self.translation)
        return DIALECTS[self.target.profile.api].encode(self.repaired, self.target)

    def translate_error(self, error: ApiError) -> ApiError:
        """Return an upstream's error with its paths and field names as they are in `body`."""
        dialect = DIALECTS[self.target.profile.api]
        with suppress(RelayError):
            if self.translation:
                return dialect.translate_error(error, dialect.encode(self.repaired, self.target))
        return error

    def without_keys(self, remover: KeyRemover) -> "SentRequest":
        def cleaned(body: Json) -> Json:
            written = orjson.dumps(body)
            return body if (clean := remover(written)) == written else loads_exactly(clean)

        repaired = Repaired(cleaned(self.body), [], self.repaired.names)
        translation = self.translation and remover(self.translation)
        return replace(self, client=cleaned(self.client), repaired=repaired, translation=translation)


def as_saved(exchange: Exchange) -> SentRequest | None:
    """Return the request that a dump holds, or None unless it is the dump of a turn that reached an upstream."""
    if not (exchange.sent and exchange.target):
        return None
    client, target = exchange.body(), exchange.target
    # A dump has a change's rule and place; the rest of it is found by making it again.
    again = {(one.rule.name, one.position, one.detail): one for one in repair(client, target).changes}
    changes = [
        again.get((rule, position, detail)) or _recorded(rule, position, detail, exchange.entry)
        for rule, position, detail in exchange.changes
        if rule in RULES
    ]
    body = parse_request(exchange.repaired or exchange.sent)
    return SentRequest(
        client, Repaired(body, []), exchange.sent if exchange.repaired else None, changes, target, "saved"
    )


def rebuilt(settings: Settings, exchange: Exchange) -> SentRequest | None:
    """Rebuild a logged turn's request and compare it with the recorded checksum. Returns None for other sources."""
    if not (exchange.logged and exchange.target):
        return None
    recipe, entry, candidates = exchange.recipe, exchange.entry, []
    for client in _forms_of(exchange.body()):
        # If the journal lists no repairs, repair may have been on or off, so try both.
        for repairs in (True,) if entry is None or entry.repairs else (True, False):
            sent = _rebuild(settings, exchange.logged, client, exchange.target, repairs)
            if recipe and RequestChecksums().of(sent.body, sent.translation) == recipe.checksum:
                return replace(sent, proof="checked")
            candidates.append(sent)
    changes = recorded_changes(entry, candidates[0].changes) if entry else candidates[0].changes
    return replace(candidates[0], changes=changes, proof="mismatch" if recipe else "unchecked")


def recorded_changes(entry: JournalEntry, likely: list[Change]) -> list[Change]:
    """Return the repairs that the journal counts, with the positions of the `likely` ones where the counts agree."""
    counts = Counter(change.rule.name for change in likely)
    placed = [change for change in likely if counts[change.rule.name] == entry.repairs.get(change.rule.name)]
    unplaced = {rule: count for rule, count in entry.repairs.items() if rule in RULES and counts[rule] != count}
    return placed + [_recorded(rule, None, "", entry) for rule, count in unplaced.items() for _ in range(count)]


def _recorded(rule: str, position: int | None, detail: str, entry: JournalEntry | None) -> Change:
    has_effects = entry is not None and entry.longest_silence_ms is not None  # Format 3 added both fields.
    effect = entry.effects.get(rule, "adapted") if entry and has_effects else RULES[rule].effect
    return Change(RULES[rule], position, detail, is_precaution=effect == "adapted", is_refusal=effect == "rejected")


def _forms_of(client: Json) -> Iterator[Json]:
    """Yield the forms that the client may have sent: the log stores a plain-text `input` as a message."""
    yield client
    items = input_items(client)
    if len(items) == 1 and items[0] == message("user", text := text_of(items[0].get("content"))):
        yield {**client, "input": text}


def _rebuild(settings: Settings, turn: LoggedTurn, client: Json, target: Target, repairs: bool) -> SentRequest:
    """Plan a logged turn again, for the target and the account that it went to."""
    header, planner = turn.header, _planner(settings, {}, session_log=True, repair=repairs)
    request = ClientRequest(ClientIdentity(thread=header.thread), header.owner, header.thread, client)
    destination = Destination(Channel(header.channel, target.profile, ""), target.model)
    credential = Credential(None, header.details.get("account", ""))
    with closing(planner.history) as history:
        # Recall must see this turn's parent, not the thread's latest turn. Loading is slow, so only if it matters.
        last, is_compaction = turn, "client_metadata" in client
        if history.log and header.parent_id and (header.details.get("late_tools") or is_compaction):
            last = history.log.load(header.owner, header.parent_id) or turn
        cache = planner.threads.cache_of(header.owner, header.thread, 0)
        cache.recall.last = PreviousRequest(request_of(last), last.header.details.get("late_tools", []))
        try:
            plan = asyncio.run(planner.plan_for_target(request, client, destination, target, credential))
            sent = SentRequest.of(plan, "unchecked")
        except RelayError:  # A response or item that the request refers to has since been deleted.
            sent = SentRequest.foreseen(client, target, repairs)
    return replace(sent, repaired=replace(sent.repaired, body=without(sent.body, "client_metadata")))


def _planner(settings: Settings, environment: Mapping[str, str], session_log: bool, repair: bool) -> Planner:
    options = replace(settings.options, session_log=session_log, repair=repair)
    return Planner(replace(settings, options=options), environment)


def planned_for_destination(settings: Settings, exchange: Exchange, destination: Destination) -> SentRequest:
    """Plan a saved request as the relay would now, and write nothing. Raises `RelayError` if the relay refuses it."""
    body, client, channel = exchange.body(), ClientIdentity.from_headers(exchange.headers), destination.channel
    # Saved requests hold no keys, so only a channel's own key tells whose ciphertext it can open.
    knows_account = not channel.profile.reads_ciphertext or Keys([channel]).has_key(channel)
    uses_log = settings.options.session_log and settings.storage.database.exists() and knows_account
    planner = _planner(settings, relay_environment(), session_log=uses_log, repair=True)
    request = ClientRequest(client, exchange.owner or client.owner, client.thread or unnamed_thread(body), body)
    with closing(planner.history):
        credential = asyncio.run(planner.credential(request, destination, is_offline=True))
        return SentRequest.of(asyncio.run(planner.plan(request, destination, credential)), "foreseen")


@dataclass
class ReplayTarget:
    """The profile, model and channel that a saved request is sent to."""

    target: Target
    channel: Channel | None
    """None if the saved channel is not in the settings."""


def lacks_own_key(channel: Channel) -> bool:
    """Whether a channel depends on the client's key, which no saved request holds."""
    return bool(not channel.key_source and channel.profile.takes_client_key and channel.profile.url)


@dataclass
class LoadedRequest:
    """A saved request, under the settings and the flags of the command that loaded it."""

    settings: Settings
    exchange: Exchange
    source: str | None = None
    channel: str | None = None
    model: str | None = None

    @property
    def has_other_target(self) -> bool:
        return bool(self.channel or self.model)

    @property
    def was_refused(self) -> bool:
        """Whether the relay itself refused the request for this target, and so sent nothing."""
        failure = self.exchange.failure
        return failure is not None and failure.code == "relay_refused" and not self.has_other_target

    def require_body(self) -> Self:
        if not self.exchange.is_kept:
            explain = f"`relaycore explain {self.exchange.label}`"
            raise SettingError(f"The request of this turn is no longer kept; {explain} has its record.")
        return self

    def replay_target(self) -> ReplayTarget:
        """Choose a target: by the flags, else where the request went, else by the routes.

        A host named in a file only selects among the configured channels, so no key goes to it.
        """
        router, exchange = self.settings.router, self.exchange
        if (recorded := exchange.target) and not self.has_other_target:
            if exchange.channel:
                channel = router.channels.get(exchange.channel)
            else:
                channel = router.destinations(recorded.model)[0].channel
            is_same = channel and channel.profile.name == recorded.profile.name
            return ReplayTarget(recorded, channel if is_same else None)

        asked = self.model or exchange.text_field("model")
        default = _serving(router, asked) or router.default_channel(ClientIdentity.from_headers(exchange.headers), ())
        options = router.destinations(asked, default)
        if self.channel:
            channel = router.channel_named(self.channel)
        elif self.model:
            channel = options[0].channel
        else:
            host = exchange.url.partition("://")[2].partition("/")[0]
            at_url = (one for one in router.channels.values() if urlsplit(one.url).netloc == host)
            channel = next(at_url, options[0].channel)
        upstream_model = next((option.model for option in options if option.channel == channel), asked)
        is_routed = any(option.channel == channel for option in options)
        if self.channel and not (self.model or is_routed or channel.profile.entry_for(upstream_model)):
            upstream_model = channel.profile.default_model or upstream_model
        target = Destination(channel, upstream_model).target(asked)
        return ReplayTarget(replace(target, origin=digest(channel.url, 8)), channel)

    def unrepaired(self, target: Target) -> SentRequest:
        """Return the request as it was saved, ready to be sent to a target."""
        if self.exchange.is_translation:
            return SentRequest.translated(self.exchange.request, target)
        return SentRequest.foreseen(self.exchange.body(), target, repairs=False)

    def planned(self, chosen: ReplayTarget) -> SentRequest:
        """Return what a live turn would send now. Raises `RelayError` if the relay would refuse the request."""
        if chosen.channel is None:
            return SentRequest.foreseen(self.exchange.body(), chosen.target)
        return planned_for_destination(self.settings, self.exchange, Destination(chosen.channel, chosen.target.model))

    def sent(self) -> SentRequest:
        """Return what the relay sent, or what it would send if that is unknown or another target is asked for."""
        if not self.has_other_target and (sent := as_saved(self.exchange) or rebuilt(self.settings, self.exchange)):
            return sent
        chosen = self.replay_target()
        # Plan anew only for another target. A shared file keeps the profile that it was made with.
        if self.exchange.target != chosen.target:
            with suppress(RelayError):
                return self.planned(chosen)
        return SentRequest.foreseen(self.exchange.body(), chosen.target)

    @cached_property
    def remover(self) -> KeyRemover:
        return self.settings.keys.remover(ClientIdentity.from_headers(self.exchange.headers).key)

    @cached_property
    def shown(self) -> Exchange:
        """The exchange without keys."""
        return self.exchange.without_keys(self.remover)

    @cached_property
    def shown_sent(self) -> SentRequest | None:
        """What `sent` returns, without keys. None if nothing was sent, or it is not known."""
        if self.exchange.is_kept and not (self.exchange.is_translation or self.was_refused):
            with suppress(RelayError):
                return self.sent().without_keys(self.remover)
        return None

    def client_body(self) -> Json | None:
        """Return the client's request without keys, if it is known."""
        if self.shown_sent:
            return self.shown_sent.client
        return None if self.exchange.is_translation else _document(self.shown.request)

    def upstream_body(self) -> Json | None:
        """Return the request in the upstream's protocol and without keys, if it is known."""
        if sent := self.shown_sent:
            return _document(sent.translation) if sent.translation else sent.body
        return _document(self.shown.request) if self.exchange.is_translation else None

    def answer_body(self) -> Json | None:
        """Return the response without keys, if it is known. A stream's is assembled from its events."""
        content = self.shown.reply or self.shown.answer
        if isinstance(document := json_or_none(content), dict):
            return document
        answer = read_saved(content).answer
        return answer.whole() if answer.items or answer.id else None


def _serving(router: Router, upstream_model: str) -> Channel | None:
    """Find the channel whose route has this upstream model, which a saved request may name instead of the alias."""
    channels = (channel for route in router.own_routes for channel, name in route.targets if name == upstream_model)
    return next((channel for channel in channels if not channel.profile.serves_codex_models), None)


def _document(content: bytes) -> Json | None:
    with suppress(ValueError):
        if isinstance(document := loads_exactly(content), dict):
            return document
    return None
