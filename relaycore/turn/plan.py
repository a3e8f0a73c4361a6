"""A client's request, which never changes, and the plan of one attempt at it."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from relaycore.healing.next_step import Remedies
from relaycore.history.recall import RecallCache, Recalled
from relaycore.repair import Change, RepairCache, Repaired, Target
from relaycore.routing.channels import Channel
from relaycore.routing.credentials import Client, Credential
from relaycore.routing.routes import Destination
from relaycore.wire.items import Json, input_items
from relaycore.wire.tail import Parsed


@dataclass
class ThreadState:
    """What saves a thread's next turn work. Losing it costs only time."""

    size: int = 0
    parsed: Parsed | None = None
    recall: RecallCache = field(default_factory=RecallCache)
    repair: RepairCache = field(default_factory=RepairCache)
    accepted: Json | None = None
    """The last request that an upstream took, as it was sent."""
    input_tokens: int = 0
    warnings: set[tuple[str, int | None]] = field(default_factory=set)
    """Those already given, since the same repairs are made on every turn."""


@dataclass(frozen=True)
class ClientRequest:
    client: Client
    owner: str
    thread: str
    body: Json
    size: int
    encoding: str | None
    """That of the client's own bytes. None if there are none that could be forwarded."""
    addressed: Sequence[Channel] = ()
    """The channels at the host that the client asked for."""
    endpoint: str = ""
    """What follows `/responses/` in its path."""


@dataclass(frozen=True)
class Plan:
    request: ClientRequest
    state: ThreadState
    destination: Destination
    target: Target
    credential: Credential
    recalled: Recalled
    repaired: Repaired
    remedies: Remedies = ()
    endpoint: str = ""
    """The upstream's. A compaction that the relay writes goes to `/responses` itself."""

    @property
    def path(self) -> str:
        return f"/responses/{self.endpoint}".rstrip("/")

    @property
    def url(self) -> str:
        return self.destination.channel.url + self.path

    @property
    def content(self) -> bytes | None:
        """None forwards the client's own bytes."""
        encoding = self.request.encoding
        is_readable = encoding == "" or encoding in self.target.profile.compression
        return None if is_readable and self.repaired.body is self.request.body else self.repaired.content

    @property
    def is_to_be_compressed(self) -> bool:
        """Codex compresses what it posts with a ChatGPT login, so the relay does for the turns of its socket."""
        has_login = bool(self.request.client.chatgpt_account) and self.credential.key is None
        return has_login and self.request.encoding is None and "zstd" in self.target.profile.compression

    @property
    def changes(self) -> list[Change]:
        """Recall shifts items, so repair's positions are mapped back to the client's."""
        if self.recalled.body is self.request.body:
            return self.repaired.changes
        given = {id(item): position for position, item in enumerate(input_items(self.request.body))}
        origins = dict(enumerate(given.get(id(item)) for item in input_items(self.recalled.body)))
        return self.recalled.changes + [
            change if change.position is None else change._replace(position=origins.get(change.position))
            for change in self.repaired.changes
        ]
