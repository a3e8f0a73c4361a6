"""The request side of a turn, and what the relay remembers between turns."""

from collections.abc import Mapping
from operator import itemgetter

from cachetools import LRUCache

from relaycore.continuity.memory import Memory
from relaycore.relay.turn import Plan, Replay, Turn
from relaycore.repair import Repaired, Settled, repair
from relaycore.routing import affinity
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Credential, Keys, account_of
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.wire.items import Json, digest, input_items, json_or_none, json_text
from relaycore.wire.limits import decode_body
from relaycore.wire.tail import REMEMBERED_BYTES, TailParser
from storage import SessionLog


class Engine:
    def __init__(self, settings: Settings, environment: Mapping[str, str]) -> None:
        self.settings, self.router = settings, settings.router
        self.keys = Keys(self.router.channels.values(), environment)
        self.memory = Memory(SessionLog(settings.storage) if settings["relay_session_log"] else None)
        self.affinity = affinity.Affinity()
        self._parser = TailParser()
        self._settled: LRUCache[str, tuple[Settled, int]] = LRUCache(REMEMBERED_BYTES, getsizeof=itemgetter(1))

    async def prepare(self, turn: Turn, raw: bytes, encoding: str, addressed: list[Channel]) -> Plan:
        """Decide what to send where, or raise a `RelayError`. `addressed` are the channels at the host asked for."""
        client, owner = turn.client, turn.owner
        plain = decode_body(raw, encoding)
        body = self._parser.parse(client.thread or owner, plain)
        turn.entry.client_model = body["model"]
        turn.entry.thread = thread = client.thread or _unnamed_thread(body)

        options = self.router.destinations(body["model"], self.router.default_channel(client, addressed))
        destination = await self._choose(client, owner, thread, body, options)
        channel = destination.channel
        turn.entry.channel, turn.entry.upstream_model = channel.name, destination.model
        if turn.replay == "server" and not self.keys.has_key(channel):
            credential = Credential(None, account_of(channel, client))  # A recording answers, so no key is needed.
        else:
            credential = self.keys.credential(channel, client, addressed)

        recalled = await self.memory.recall(body, owner, thread, bool(client.thread), channel.kind, credential.account)
        turn.entry.thread = recalled.thread
        if self.settings["relay_repair"]:
            settled, _ = self._settled.pop(recalled.thread, (Settled(), 0))
            repaired = repair(recalled.body, destination.target(recalled.foreign), settled)
        else:
            routed = {**recalled.body, "model": destination.model}
            repaired = Repaired(recalled.body if routed == recalled.body else routed, [])
        if not turn.replay:
            self.affinity.keep(owner, recalled.thread, body["model"], destination)
        content = None if repaired.body is body else repaired.serialised()
        self._settled[recalled.thread] = repaired.settled, min(len(content or plain), REMEMBERED_BYTES)
        plan = Plan(body, options, destination, credential, recalled, repaired, content)
        turn.follow(plan, self.settings["relay_recover_dsml"])
        return plan

    def route_other(
        self, client: Client, raw: bytes, encoding: str, addressed: list[Channel]
    ) -> tuple[Channel, Credential]:
        """For any path but `/responses`, such as `/models`."""
        body = json_or_none(decode_body(raw, encoding))
        default = self.router.default_channel(client, addressed)
        if addressed:
            channel = min(addressed, key=lambda channel: channel.key_env is not None)
        elif isinstance(body, dict) and isinstance(body.get("model"), str):
            channel = self.router.destinations(body["model"], default)[0].channel
        else:
            channel = self.router.catch_all() or self.keys.channel_of(client.key) or default
        return channel, self.keys.credential(channel, client, addressed)

    def begin(self, client: Client, replay: Replay = None, is_retry: bool = False) -> Turn:
        return Turn(
            client, self.keys.censor(client.key, client.chatgpt_account), self.memory, self.affinity, replay, is_retry
        )

    async def _choose(
        self, client: Client, owner: str, thread: str, body: Json, options: list[Destination]
    ) -> Destination:
        model, previous = body["model"], body.get("previous_response_id")
        if affinity.follows_parent(self.router, model):
            threads = [client.parent_thread, thread]
        elif len(options) > 1:
            threads = [thread, client.parent_thread]
        else:
            return options[0]
        if previous and not client.thread:
            threads = [await self.memory.thread_of(owner, previous)]
        for candidate in filter(None, threads):
            if seat := self.affinity.seat(owner, candidate) or await self.memory.seat(owner, candidate):
                return affinity.choose(self.router, model, options, seat)
        return options[0]


def _unnamed_thread(body: Json) -> str:
    """A client that names no thread is known by how its history opens."""
    opening: list[object] = [body.get("prompt_cache_key"), body.get("previous_response_id")]
    for item in input_items(body):
        opening.append(item)
        if item.get("role") == "user":
            break
    return f"unnamed-{digest(json_text(opening))}"
