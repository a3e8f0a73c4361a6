"""Add to a request what only the log knows. Every step leaves a valid request, so a failed one can be skipped."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from relaycore.core.repair import Change, Rule
from relaycore.core.repair.compaction import may_open_compaction
from relaycore.core.repair.rules.recalled import RecalledCompaction, RecalledHistory, RecalledItem, RecalledReasoning
from relaycore.core.wire.ciphertext import ciphertext_of, ciphertexts_and_ids_in, ciphertexts_in, is_envelope
from relaycore.core.wire.codex import is_from_codex
from relaycore.core.wire.incremental import HistoryIndex, extend_index, is_prefix
from relaycore.core.wire.item_types import COMPACTION_TYPES, INSTRUCTING_ROLES, OUTPUT_TYPES, is_from_model, type_of
from relaycore.core.wire.items import Json, content_or_summary, input_items, text_of, without
from relaycore.profiles import Profile
from relaycore.proxy.history import compaction
from relaycore.proxy.history.marks import ItemFingerprints, item_key, maker_key, refusal_key, replaced_by
from relaycore.proxy.history.tools import LateToolNames, PreviousRequest
from storage import Header, SessionLog


@dataclass(frozen=True)
class HistoryScan:
    """The places in a history that the log may know more about. Each turn extends the last turn's scan."""

    with_ids: bool = False
    """Whether `marks` includes the ids of readable reasoning, which only some upstreams receive."""
    history_index: HistoryIndex = field(default_factory=HistoryIndex)
    marks: frozenset[str] = frozenset()
    """The ciphertexts and ids to look up in the log, to find which account made each item."""
    gaps: tuple[tuple[int, int], ...] = ()
    """For each round without reasoning: where it starts, and where its first message or call is."""
    round_start: int | None = None
    round_is_settled: bool = False
    """Whether the last round, which begins at `round_start`, has reasoning or is already in `gaps`."""

    @property
    def encrypted_compactions(self) -> list[str]:
        items = self.history_index.items
        found = (ciphertext_of(items[position]) for position in self.history_index.positions_of(*COMPACTION_TYPES))
        return [ciphertext for ciphertext in found if not is_envelope(ciphertext)]


def scan_history(items: list[Json], with_ids: bool, earlier: HistoryScan | None = None) -> HistoryScan:
    if not (earlier and earlier.with_ids == with_ids and is_prefix(earlier.history_index.items, items)):
        earlier = HistoryScan()
    first_new, gaps = len(earlier.history_index.items), []
    start, is_settled = earlier.round_start, earlier.round_is_settled
    for index in range(first_new, len(items)):
        item = items[index]
        kind = item.get("type")
        if kind == "reasoning":
            start = index if start is None else start
            first = (item.get("content") or (None,))[0]
            is_settled = is_settled or bool(first and first.get("text") not in (None, "", " "))
        elif kind in OUTPUT_TYPES or not is_from_model(item):
            start, is_settled = None, False
        elif not is_settled:
            gaps.append((index if start is None else start, index))
            is_settled = True
    found = list((ciphertexts_and_ids_in if with_ids else ciphertexts_in)(items[first_new:]))
    marks = earlier.marks.union(found) if found else earlier.marks
    return HistoryScan(
        with_ids, extend_index(earlier.history_index, items), marks, (*earlier.gaps, *gaps), start, is_settled
    )


def without_repeats(stored: list[Json], new: list[Json]) -> list[Json]:
    """Remove from `new` what is already `stored`, for clients that name a previous response and also resend it.

    Only the model's items prove a repeat, since a user may say a thing twice. Return the same list if there is none.
    """
    if not any(map(is_from_model, new)):
        return new
    known = Counter(map(_identity, stored))
    repeated = [at for at, item in enumerate(new) if is_from_model(item) and _identity(item) in known]
    if not repeated:
        return new
    kept = []
    for item in new[: repeated[-1] + 1]:
        if known[identity := _identity(item)] > 0:
            known[identity] -= 1
        else:
            kept.append(item)
    return kept + new[repeated[-1] + 1 :]


def _identity(item: Json) -> tuple[object, ...]:
    """Return the parts of an item that stay the same when a client sends it back."""
    kind = type_of(item)
    if kind == "reasoning" and item.get("id"):
        return kind, item["id"]
    if item.get("call_id"):
        return kind, item["call_id"]
    return kind, item.get("role"), content_or_summary(item) or item.get("id")


class RecallContext(NamedTuple):
    """Whose request it is and where it is going: what recall needs to know."""

    owner: str
    thread: str
    names_thread: bool
    profile: Profile
    account: str

    def can_resolve(self, header: Header) -> bool:
        """Whether the upstream has this response, and so can look up its id and its items itself."""
        is_there = bool(header.details.get("resolvable")) and header.details["account"] == self.account
        return is_there and self.profile.stores_responses


@dataclass
class Recalled:
    """A request, with what the session log has added to it."""

    body: Json
    """The request to repair and send."""
    whole: Json
    """The request to log: the client's, with its `previous_response_id` and references resolved."""
    thread: str
    parent_id: str | None = None
    foreign: frozenset[str] = frozenset()
    """The ciphertexts that this account cannot decrypt."""
    late_tools: LateToolNames = field(default_factory=list)
    changes: list[Change] = field(default_factory=list)

    def update(self, body: Json, rule: type[Rule], detail: str = "") -> None:
        """Take this as the request to send. If it is a new one, note the rule that changed it."""
        if body is not self.body:
            self.body = body
            self.changes.append(Change(rule, None, detail))


@dataclass(frozen=True)
class DroppedReasoning:
    """Reasoning that the client dropped and the log has. It stays valid while the history only grows."""

    items: list[Json] = field(default_factory=list)
    gaps: int = 0
    """How many gaps have been looked up."""
    found: list[tuple[int, int, list[Json]]] = field(default_factory=list)
    """For each gap that can be filled: its start, its first item, and the reasoning."""

    def still_known(self, items: list[Json]) -> "DroppedReasoning":
        return self if is_prefix(self.items, items) else DroppedReasoning()

    def restore(self, result: Recalled) -> None:
        if not self.found or not is_prefix(self.items, items := input_items(result.body)):
            return
        restored: list[Json] = []
        copied = 0
        for start, first, reasoning in self.found:
            restored += items[copied:start] + reasoning
            copied = first
            result.changes.append(Change(RecalledReasoning, None, f"before item {first}"))
        result.body = {**result.body, "input": restored + items[copied:]}


@dataclass
class RecallCache:
    """One thread's earlier lookups, so that the log is asked only about what is new."""

    scan: HistoryScan | None = None
    rescan: HistoryScan | None = None
    """The scan of the history after recall has changed it."""
    dropped: DroppedReasoning = field(default_factory=DroppedReasoning)
    outputs: dict[str, list[Json]] = field(default_factory=dict)
    """Each response's output items, by its id."""
    is_own: dict[str, dict[str, bool | None]] = field(default_factory=dict)
    """By account and ciphertext, whether the account can decrypt it; None if the log does not know."""
    last: PreviousRequest | None = None

    def rescanned(self, body: Json, scan: HistoryScan) -> HistoryScan:
        """Return a scan of the body's history, which recall may have changed since `scan` was made."""
        if (items := input_items(body)) is scan.history_index.items:
            return scan
        self.rescan = scan_history(items, scan.with_ids, self.rescan)
        return self.rescan


def recall_previous_response(log: SessionLog, context: RecallContext, result: Recalled) -> None:
    """Put the history behind `previous_response_id` into `result`. This blocks."""
    header = log.header(context.owner, result.body["previous_response_id"])
    if header is None:
        return
    result.parent_id = header.response_id
    result.thread = result.thread if context.names_thread else header.thread
    # The log has only part of a thread that began elsewhere, and must not send that as the whole.
    if header.details.get("partial") or not (turn := log.load(context.owner, header.response_id, header.thread)):
        return
    given = input_items(result.body)
    new = without_repeats(turn.items, given)
    result.whole = {**without(result.body, "previous_response_id"), "input": turn.items + new}
    if not context.can_resolve(header):
        if result.whole.get("instructions") is None and turn.settings.get("instructions"):
            result.whole["instructions"] = turn.settings["instructions"]
        result.update(result.whole, RecalledHistory, f"{len(turn.items)} items")
    elif new is not given:
        result.update({**result.body, "input": new}, RecalledHistory, f"{len(given) - len(new)} repeated items")


@dataclass
class Recall:
    """The other blocking lookups in the session log for one request. Each updates `result` or `cache`."""

    log: SessionLog
    context: RecallContext
    result: Recalled
    cache: RecallCache

    def resolve_references(self) -> None:
        result, owner = self.result, self.context.owner
        wanted = {item_key(item["id"]) for item in input_items(result.whole) if _is_reference(item)}
        found: dict[str, Json] = {}
        unresolvable: dict[str, Json] = {}
        for response_id in set(self.log.marks(wanted, owner).values()):
            if header := self.log.header(owner, response_id):
                written = {item["id"]: item for item in self._outputs(header) if item.get("id")}
                found |= written
                unresolvable |= {} if self.context.can_resolve(header) else written
        result.whole = _with_items(result.whole, found)
        result.update(_with_items(result.body, unresolvable), RecalledItem)

    def open_compactions(self) -> None:
        body, items = self.result.body, input_items(self.result.body)
        read: list[Json] = []
        if (opened := self._opened(items, compaction.MAX_NESTED, read)) is not items:
            if is_from_codex(body):
                opened = compaction.with_one_base_prompt(opened, read)
            self.result.update({**body, "input": opened}, RecalledCompaction)

    def learn_origins(self, ciphertexts: frozenset[str]) -> dict[str, bool | None]:
        account = self.context.account
        is_own = self.cache.is_own.setdefault(account, {})
        keys = {one: (refusal_key(account, one), maker_key(one)) for one in ciphertexts.difference(is_own)}
        facts = self.log.marks(key for pair in keys.values() for key in pair) if keys else {}
        for one, (refusal, maker) in keys.items():
            if refusal in facts:
                is_own[one] = False
            else:
                is_own[one] = facts[maker] == account if maker in facts else None
        return is_own

    def find_reasoning(self, scan: HistoryScan) -> None:
        items, owner, thread, cache = scan.history_index.items, self.context.owner, self.result.thread, self.cache
        known = cache.dropped.still_known(items)
        fingerprints = ItemFingerprints(items)
        gaps = [(start, first, fingerprints.keys(first)) for start, first in scan.gaps[known.gaps :]]
        made_by = self.log.marks((key for _, _, keys in gaps for key in keys), owner, thread)
        found = known.found.copy()
        for start, first, keys in gaps if made_by else ():
            if (response_id := next((made_by[key] for key in keys if key in made_by), None)) is None:
                continue
            header = None if response_id in cache.outputs else self.log.header(owner, response_id, thread)
            output = self._outputs(header) if header else cache.outputs.get(response_id, [])
            reasoning = [one for one in output if one.get("type") == "reasoning" and text_of(one.get("content"))]
            if reasoning and not _continues_answer(items, start, first, output):
                found.append((start, first, reasoning))
        cache.dropped = DroppedReasoning(items, len(scan.gaps), found)

    def _outputs(self, header: Header) -> list[Json]:
        if header.response_id not in self.cache.outputs:
            self.cache.outputs[header.response_id] = self.log.last_items(header, header.details["outputs"])
        return self.cache.outputs[header.response_id]

    def _opened(self, items: list[Json], depth: int, read: list[Json]) -> list[Json]:
        """Replace unreadable compactions by their history. Every item read from the log is also added to `read`."""
        for index in reversed([at for at, item in enumerate(items) if item.get("type") in COMPACTION_TYPES]):
            is_wanted = depth and not self._can_read(items[index])
            if is_wanted and (replaced := replaced_by(self.log, self.context.owner, items[index])):
                read += replaced
                if is_from_codex(self.result.body):
                    replaced = compaction.without_old_context(replaced)
                opened = self._opened(replaced, depth - 1, read)
                merged, trimmed = compaction.merge(items[:index], opened, compaction.budget_for(self.context.profile))
                if trimmed and depth == compaction.MAX_NESTED:
                    change = Change(RecalledCompaction, None, f"the oldest {trimmed} items", loss="history")
                    self.result.changes.append(change)
                return merged + items[index + 1 :]
        return items

    def _can_read(self, item: Json) -> bool:
        ciphertext = ciphertext_of(item)
        if is_envelope(ciphertext):
            return True
        if ciphertext in self.result.foreign or not may_open_compaction(item, self.result.body, self.context.profile):
            return False
        return self.learn_origins(frozenset([ciphertext]))[ciphertext] is not False


def _is_reference(item: Json) -> bool:
    return type_of(item) == "item_reference" and bool(item.get("id"))


def _with_items(body: Json, known: dict[str, Json]) -> Json:
    """Replace references by the known items. A reference to an item that is already present is removed."""
    items = input_items(body)
    if not any(_is_reference(item) and item["id"] in known for item in items):
        return body
    inline = [item for item in items if "output" not in item and not _is_reference(item)]
    present = {item.get(name) for item in inline for name in ("id", "call_id")}
    resolved = []
    for item in items:
        if not (_is_reference(item) and item["id"] in known):
            resolved.append(item)
        elif item["id"] not in present and (known[item["id"]].get("call_id") or item["id"]) not in present:
            present.add(item["id"])
            resolved.append(known[item["id"]])
    return {**body, "input": resolved}


def _continues_answer(items: list[Json], start: int, first: int, output: list[Json]) -> bool:
    """Whether a round continues an answer that the client split. Only the first part gets the reasoning."""
    call_ids = [one.get("call_id") for one in output]
    own_id = items[first].get("call_id")
    earlier_ids = set(filter(None, call_ids[: call_ids.index(own_id)] if own_id and own_id in call_ids else call_ids))
    said = {text_of(one.get("content")) for one in output if one.get("role")} if own_id else set()
    before = items[start - 1] if start else {}
    if before.get("role") in INSTRUCTING_ROLES and start > 1:
        before = items[start - 2]
    return before.get("call_id") in earlier_ids or (
        before.get("role") == "assistant" and text_of(before.get("content")) in said
    )
