"""The request side of a turn, and what the relay remembers between turns."""

from collections.abc import Mapping
from dataclasses import replace
from operator import itemgetter

from cachetools import LRUCache

from relaycore.history.store import HistoryStore
from relaycore.relay.choice import choose_destination
from relaycore.relay.turn import Plan, Replay, Turn
from relaycore.repair import RepairCache, Repaired, repair
from relaycore.routing import affinity
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Credential, account_of
from relaycore.routing.keys import Keys
from relaycore.settings import Settings
from relaycore.wire.items import Json, digest, input_items, json_or_none, json_text
from relaycore.wire.limits import decode_body
from relaycore.wire.tail import REMEMBERED_BYTES, TailParser
from storage import SessionLog


class Engine:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self.settings, self.router = settings, settings.router
        self.keys = Keys(self.router.channels.values(), environment)
        self.history = HistoryStore(SessionLog(settings.storage) if settings["relay_session_log"] else None)
        self.affinity = affinity.Affinity()
        self._parser = TailParser()
        self._settled: LRUCache[str, tuple[RepairCache, int]] = LRUCache(REMEMBERED_BYTES, getsizeof=itemgetter(1))

    async def prepare(self, turn: Turn, raw: bytes, encoding: str, addressed: list[Channel]) -> Plan:
        """Decide what to send where, or raise a `RelayError`. `addressed` are the channels at the host asked for."""
        client, owner = turn.client, turn.owner
        plain = decode_body(raw, encoding)
        body = self._parser.parse(client.thread or owner, plain)
        turn.entry.client_model = body["model"]
        turn.entry.thread = thread = client.thread or _unnamed_thread(body)

        options = self.router.destinations(body["model"], self.router.default_channel(client, addressed))
        destination, _ = await choose_destination(
            self.router, self.affinity, self.history, turn.client, owner, thread, body, options
        )
        channel, target = destination.channel, destination.target(body["model"])
        turn.entry.channel, turn.entry.upstream_model = channel.name, destination.model
        if turn.replay == "server" and not self.keys.has_key(channel):
            credential = Credential(None, account_of(channel, client))  # A recording answers, so no key is needed.
        else:
            credential = self.keys.credential(channel, client, addressed)

        recalled = await self.history.recall(
            body, owner, thread, bool(client.thread), target.profile, credential.account
        )
        turn.entry.thread = recalled.thread
        if self.settings["relay_repair"]:
            settled, _ = self._settled.pop(recalled.thread, (RepairCache(), 0))
            repaired = repair(recalled.body, replace(target, foreign=recalled.foreign), settled)
        else:
            routed = {**recalled.body, "model": destination.model}
            repaired = Repaired(recalled.body if routed == recalled.body else routed, [])
        if not turn.replay:
            self.affinity.keep(owner, recalled.thread, body["model"], destination)
        content = None if repaired.body is body and type(body) is dict else repaired.content
        self._settled[recalled.thread] = repaired.cache, min(len(content or plain), REMEMBERED_BYTES)
        plan = Plan(body, options, destination, target, credential, recalled, repaired, content)
        turn.follow(plan, self.settings["relay_recover_dsml"])
        return plan

    def route_other(
        self, client: Client, raw: bytes, encoding: str, addressed: list[Channel]
    ) -> tuple[Channel, Credential]:
        """For any path but `/responses`, such as `/models`."""
        body = json_or_none(decode_body(raw, encoding))
        default = self.router.default_channel(client, addressed)
        if addressed:
            channel = min(addressed, key=lambda channel: bool(channel.key_source))
        elif isinstance(body, dict) and isinstance(body.get("model"), str):
            channel = self.router.destinations(body["model"], default)[0].channel
        else:
            channel = self.router.catch_all() or self.keys.channel_of(client.key) or default
        return channel, self.keys.credential(channel, client, addressed)

    def begin(self, client: Client, replay: Replay = None, is_retry: bool = False) -> Turn:
        return Turn(
            client,
            self.keys.redactor(client.key, client.chatgpt_account),
            self.history,
            self.affinity,
            replay,
            is_retry,
        )


def _unnamed_thread(body: Json) -> str:
    """A client that names no thread is known by how its history opens."""
    opening: list[object] = [body.get("prompt_cache_key"), body.get("previous_response_id")]
    for item in input_items(body):
        opening.append(item)
        if item.get("role") == "user":
            break
    return f"unnamed-{digest(json_text(opening))}"
