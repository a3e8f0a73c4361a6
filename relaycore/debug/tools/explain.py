"""What happened to a turn, or what an upstream would make of a request, and which finding accounts for an error."""

import re
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace

from relaycore.core.answer.receipt import OTHER_MODEL, PROMPT_CUT
from relaycore.core.repair import Change, repair
from relaycore.core.repair.compaction import summary_wanted
from relaycore.core.repair.rules import fits
from relaycore.core.repair.rules.order import MissingOutput
from relaycore.core.wire.errors import ApiError, RelayError
from relaycore.core.wire.item_types import is_from_model
from relaycore.core.wire.items import Json, input_items, json_text
from relaycore.core.wire.text import printable
from relaycore.debug.sources.exchange import Exchange
from relaycore.debug.tools.advice import CommandLines, advice_on, advice_on_overflow
from relaycore.debug.tools.differences import origins_of
from relaycore.debug.tools.report import cache_break
from relaycore.debug.tools.sent import Provenance, SentRequest, recorded_changes
from relaycore.debug.tools.transcript import describe, row
from relaycore.profiles.library import built_in
from relaycore.proxy.healing.classify import Cause, cause_of, classify
from relaycore.proxy.healing.error_text import parse_error
from relaycore.proxy.healing.features import Feature, RequestInventory
from relaycore.records.journal import JournalEntry

_ANY_COMMANDS = CommandLines()
_QUOTED_UPSTREAMS = ("deepseek", "openai", "chatgpt")
"""The rules quote these upstreams' errors, which would mislead about any other."""
_PLACEHOLDER = re.compile(r"<\w+>")


@dataclass
class Finding:
    """A fault in a request: where it is, what the upstream does about it, and how a rule repairs it."""

    where: str
    rule: str
    effect: str
    item: str
    upstream: str
    fix: str
    was_repaired: bool = False
    """The relay made this change, so the upstream never saw the fault."""


@dataclass
class RefusalFacts:
    """What is known of a refused request, for an error that may have no rule."""

    url: str
    body_bytes: int
    images: int
    image_bytes: int
    place: str | None = None
    """What the error names, in the request as it was sent."""
    client_position: int | None = None
    """The position of that item in the client's request."""
    new_items: list[str] = field(default_factory=list)
    """The client's items that the upstream had not accepted before."""
    attempts: list[Json] = field(default_factory=list)


@dataclass
class Explanation:
    """All that `relaycore explain` reports. Its fields are those of `--json`."""

    label: str
    model: str
    target: str
    before: str = ""
    after: str = ""
    findings: list[Finding] = field(default_factory=list)
    adapted: dict[str, int] = field(default_factory=dict)
    status: int = 0
    error: str | None = None
    cause: Finding | None = None
    verdict: str | None = None
    """What is known of an error that no finding caused."""
    refusal: RefusalFacts | None = None
    cache_break: str | None = None
    turn: JournalEntry | None = None
    earlier_turn: JournalEntry | None = None
    """The thread's last accepted turn before this one."""
    proof: Provenance | None = None
    """Whether the sent request was saved, rebuilt or planned. None if the request is no longer kept."""
    next_step: str = ""

    @property
    def has_problem(self) -> bool:
        is_cut = self.turn and PROMPT_CUT in self.turn.warnings
        return bool(self.findings or self.error or is_cut or (self.turn and self.turn.losses))


def explain(
    exchange: Exchange,
    sent: SentRequest,
    earlier: SentRequest | None = None,
    earlier_turn: JournalEntry | None = None,
    commands: CommandLines = _ANY_COMMANDS,
) -> Explanation:
    """Explain a request and its error, if it has one. `earlier` is the thread's previous request."""
    items, has_happened = input_items(sent.client), sent.proof != "foreseen"
    error = exchange.recorded_error()
    if sent.changes:
        problems = problems_in(sent.changes)
    else:  # Repair may have been off, so look for faults. Without an error, ignore those that predict a rejection.
        problems = [change for change in _possible_causes(sent) if error or change.effect != "rejected"]
    marked = {change.position for change in problems if change.position is not None}
    explanation = Explanation(exchange.label, sent.client["model"], str(sent.target), status=exchange.status)
    explanation.before, explanation.after = row(items, marked), row(input_items(sent.body), around=marked)
    explanation.findings = [_finding(change, items, has_happened and bool(sent.changes)) for change in problems]
    if sent.target.profile.simulator not in _QUOTED_UPSTREAMS:
        explanation.findings = list(map(_without_quotation, explanation.findings))
    explanation.adapted, explanation.proof = _adapted(sent.changes), sent.proof
    if has_happened:
        explanation.turn, explanation.earlier_turn = exchange.entry, earlier_turn
    # A rebuild that failed its checksum could show a cache break that never happened.
    if earlier and "mismatch" not in (sent.proof, earlier.proof):
        explanation.cache_break = cache_break(earlier.body, sent.body)
    if error:
        _explain_error(explanation, error, exchange, sent, commands)
    else:
        explanation.next_step = _advice_without_error(explanation, exchange, commands)
    return explanation


def explain_record(
    exchange: Exchange, entry: JournalEntry, earlier_turn: JournalEntry | None, commands: CommandLines
) -> Explanation:
    """Explain a turn of which only the journal's row is left."""
    changes = recorded_changes(entry, [])
    explanation = Explanation(entry.id, entry.client_model, entry.served_by)
    explanation.status, explanation.turn, explanation.earlier_turn = entry.status, entry, earlier_turn
    explanation.findings = [_without_quotation(_finding(one, [], True)) for one in dict.fromkeys(problems_in(changes))]
    explanation.adapted = _adapted(changes)
    if error := exchange.failure:
        cause = cause_of(built_in("generic"), entry.status, error)
        explanation.error = error.message
        explanation.verdict, _ = advice_on(entry.status, error, cause, commands)
    if entry.is_search:
        explanation.next_step = f"{commands.plain('doctor')} checks the channels and their keys."
    elif commands.thread:
        explanation.next_step = f"The request is not kept; {commands.for_thread('explain')} judges its thread."
    else:
        explanation.next_step = f"The request is not kept; {commands.plain('log', entry.thread)} lists its thread."
    return explanation


def explain_unreadable(exchange: Exchange, refusal: RelayError, commands: CommandLines) -> Explanation:
    """Explain a request that the relay itself refuses."""
    explanation = Explanation(exchange.label, "?", "the relay", status=400, error=str(refusal), turn=exchange.entry)
    explanation.verdict = "The relay refuses this request itself, and sends nothing on."
    edit = commands.for_sending("replay", "--edit")
    explanation.next_step = f"Correct what the error names. {edit} opens the request."
    return explanation


def _error_is_about_sent(sent: SentRequest) -> bool:
    """Whether a recorded error is about the repaired request, and not the client's. No client sends a translation."""
    return sent.proof != "foreseen" or sent.translation is not None


def _possible_causes(sent: SentRequest) -> list[Change]:
    """Return the faults in the request that the upstream really got, since only those can have caused its error."""
    if not _error_is_about_sent(sent):
        return problems_in(sent.changes)
    with suppress(RelayError):
        return problems_in(repair(sent.body, sent.target).changes)
    return []


def _adapted(changes: list[Change]) -> dict[str, int]:
    return dict(Counter(change.rule.name for change in changes if change.effect == "adapted"))


def _explain_error(
    explanation: Explanation, error: ApiError, exchange: Exchange, sent: SentRequest, commands: CommandLines
) -> None:
    refused = sent.body if _error_is_about_sent(sent) else sent.client
    explanation.error, error = error.message, sent.translate_error(error)
    verdict = classify(sent.target.profile, exchange.status, error, refused)
    kind = verdict.likeliest_cause
    if error.code != "relay_refused":
        explanation.refusal = _refusal_facts(exchange, error, refused, sent.client)
    if kind is not Cause.MODERATION and (cause := change_matching(explanation.error, _possible_causes(sent))):
        explanation.cause = _finding(cause, input_items(refused))
        explanation.next_step = _advice_for_known_fault(exchange, commands)
    elif kind is Cause.OVERFLOW:
        is_compaction = bool(summary_wanted(sent.client, input_items(sent.client)))
        counts = (verdict.suspicion or verdict).token_counts
        advice = advice_on_overflow(refused, counts, is_compaction, sent.target.profile, commands)
        explanation.verdict, explanation.next_step = advice
    else:
        explanation.verdict, explanation.next_step = advice_on(exchange.status, error, kind, commands)


def _advice_for_known_fault(exchange: Exchange, commands: CommandLines) -> str:
    if exchange.is_from_rollout:
        return commands.through_the_relay()
    compare = commands.for_request("replay", "--compare", *(["--offline"] if commands.needed_to_send else []))
    return f"The relay repairs this. {compare} sends it with the repair and without."


def _advice_without_error(explanation: Explanation, exchange: Exchange, commands: CommandLines) -> str:
    turn, earlier = explanation.turn, explanation.earlier_turn
    if turn and PROMPT_CUT in turn.warnings:
        return "Do as the warning says, and go on: the next turn sends the whole history again."
    if turn and turn.has_stalled:
        return f"The upstream fell silent. {commands.for_sending('replay')} shows whether it does so again."
    if turn and turn.losses and turn.lessons:
        forget = commands.plain("lessons", "forget", *(lesson["id"] for lesson in turn.lessons))
        return f"{commands.for_request('diff')} shows what the model did not get, and {forget} undoes what was learned."
    if turn and OTHER_MODEL in turn.warnings:
        return f"Check which models channel {turn.channel} serves. {commands.for_sending('replay')} asks it again."
    if turn and earlier and (explanation.cache_break or turn.cache_break):
        return f"{commands.plain('diff', earlier.id, turn.id)} shows what changed since the turn before."
    if any(finding.effect == "rejected" and not finding.was_repaired for finding in explanation.findings):
        return _advice_for_known_fault(exchange, commands)
    if (turn and turn.losses) or any(one.effect == "lost" or not one.was_repaired for one in explanation.findings):
        return f"{commands.for_request('diff')} shows what the relay changes."
    return (
        f"If the answer is wrong, {commands.for_request('show', '--sent')} prints what the model gets, "
        f"and {commands.for_sending('replay', '--edit')} tries a change."
    )


def problems_in(changes: list[Change]) -> list[Change]:
    """Return the changes that repair a rejection or a loss, in the order of the history."""
    problems = (change for change in changes if change.effect != "adapted")
    return sorted(problems, key=lambda change: -1 if change.position is None else change.position)


def change_matching(message: str, suspects: list[Change]) -> Change | None:
    """Return the change whose rule's symptoms fit an error message best, if any fit."""

    def likelihood(change: Change) -> tuple[bool, bool, bool, bool]:
        is_named = f"input[{change.position}]" in message or change.detail in re.findall(r"[\w-]+", message)
        is_exact = fits(change.wording, message)
        return is_named, is_exact, change.effect == "rejected", change.rule is MissingOutput

    fitting = (change for change in suspects if any(fits(one, message) for one in change.rule.symptoms.values()))
    return max(fitting, key=likelihood, default=None)


def _without_quotation(finding: Finding) -> Finding:
    effects = {"rejected": "refuses the request", "dropped": "answers 200, but the model never sees it"}
    return replace(finding, upstream=effects.get(finding.effect, "cannot take it"))


def _finding(change: Change, items: list[Json], was_repaired: bool = False) -> Finding:
    rule, position = change.rule, change.position
    symptom = re.sub("<id>|<name>", lambda _: change.detail or "...", change.wording, count=1)
    symptom = symptom.replace("<path>", "" if position is None else f"input[{position}].", symptom.count("'<path>"))
    if position is None or position >= len(items):
        where, item = "request", change.detail
    else:
        where, item = f"input[{position}]", describe(items[position])
    return Finding(where, rule.name, change.effect, item, _PLACEHOLDER.sub("...", symptom), rule.fix, was_repaired)


def _refusal_facts(exchange: Exchange, error: ApiError, sent: Json, client: Json) -> RefusalFacts:
    urls = RequestInventory(sent).image_urls
    size = len(exchange.sent or json_text(sent).encode())
    facts = RefusalFacts(exchange.url.partition("?")[0], size, len(urls), sum(map(len, urls)))
    facts.place, facts.attempts = place_named_by(error, sent), exchange.attempts
    items = input_items(client)
    if facts.place and sent is not client and (found := re.match(r"input\[(\d+)]", facts.place)):
        facts.client_position = origins_of(items, input_items(sent)).get(int(found[1]))
    start = _start_of_last_answer(items) if exchange.accepted_items is None else exchange.accepted_items
    facts.new_items = [f"input[{at}] {describe(items[at])}" for at in range(start, len(items))]
    return facts


def _start_of_last_answer(items: list[Json]) -> int:
    """Return where the model's last answer starts. The items before it were accepted."""
    end = next((at for at in reversed(range(len(items))) if is_from_model(items[at])), 0)
    while end and is_from_model(items[end - 1]):
        end -= 1
    return end


def place_named_by(error: ApiError, sent: Json) -> str | None:
    """Describe the part of a request that an error names."""
    parsed, items = parse_error(error, sent), input_items(sent)
    for path, value, holders in parsed.places:
        item = (*holders, value)[1] if path.startswith("input[]") else None
        index = next((at for at, one in enumerate(items) if one is item), None)
        if item and index is not None:
            return f"{path.replace('[]', f'[{index}]', 1)}, in {describe(item)}"
        named = next((one["name"] for one in (value, *holders[::-1]) if isinstance(one, dict) and one.get("name")), "")
        return printable(f"{path}, in the tool {named}" if path.startswith("tools[]") and named else path)
    inventory = RequestInventory(sent)
    found = [feature for word in parsed.quoted for feature in inventory.features_named(word)]
    return ", ".join(map(in_words, found)) or None


def in_words(feature: Feature) -> str:
    nouns = {"field": "field", "items": "item type", "tools": "tool type", "roles": "role"}
    nouns |= {"schema_keywords": "schema keyword"}
    return printable(f"the {nouns.get(feature.category, 'part type')} {feature.name}")
