"""A turn's report for people: its time, cost, cache misses and attempts."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from relaycore.config.costs import Bill, Price
from relaycore.core.wire.incremental import first_difference, tools_of
from relaycore.core.wire.items import Json, effort_of, input_items, json_text
from relaycore.core.wire.text import printable
from relaycore.debug.tools.transcript import describe
from relaycore.records.journal import UNCACHED_TOKENS, JournalEntry


def duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f}ms"
    return f"{seconds:.1f}s" if seconds < 100 else f"{seconds // 60:.0f}m{seconds % 60 // 1:02.0f}s"


CACHE_MISS_CAUSES = {
    "model": "the model or channel changed",
    "effort": "the effort changed",
    "instructions": "the instructions changed",
    "tools": "the tools changed",
    "compaction": "the history was compacted or rewound",
    "rewrite": "an earlier item was rewritten",
    "healing": "a refusal was healed",
    "idle": "the thread was idle for over an hour",
    "upstream": "the upstream had not kept it",
    "": "not known",
}
_IDLE_SECONDS = 3600


def misses(entries: Iterable[JournalEntry]) -> Iterator[tuple[JournalEntry, int, str]]:
    """Yield each turn that found less cached than its thread's last turn had sent, with the tokens and the cause."""
    last: dict[str, JournalEntry] = {}
    for entry in entries:
        if not entry.input_tokens:
            continue
        earlier, last[entry.thread] = last.get(entry.thread), entry
        sent, cached = _prompt_tokens(entry)
        lost = min(_prompt_tokens(earlier)[0], sent) - cached if earlier else 0
        if earlier and lost > UNCACHED_TOKENS:
            cause = entry.cache_break
            if (earlier.channel, earlier.upstream_model) != (entry.channel, entry.upstream_model):
                cause = "model"
            elif cause in ("", "upstream") and entry.time - earlier.time > _IDLE_SECONDS:
                cause = "idle"
            yield entry, lost, CACHE_MISS_CAUSES.get(cause, cause)


def _prompt_tokens(entry: JournalEntry) -> tuple[int, int]:
    """Return the input and cached tokens of a turn's own prompt, without those of a confirmation request."""
    asked = [attempt["question_tokens"] for attempt in entry.attempts if "question_tokens" in attempt]
    return entry.input_tokens - sum(one[0] for one in asked), entry.cached_tokens - sum(one[1] for one in asked)


def cache_break(earlier: Json, later: Json) -> str | None:
    """Say where a request stops sharing its prompt with the one before it, or return None if it only grew."""
    if not (found := first_difference(earlier, later)):
        return None
    if found.cause in ("model", "effort"):
        before, after = (body["model"] if found.cause == "model" else effort_of(body) for body in (earlier, later))
        return printable(f"at the start: the {found.cause} changed from {before} to {after}")
    if found.cause == "instructions":
        return "at the instructions, which changed"
    if found.cause == "tools":
        old_tools, new_tools = tools_of(earlier), tools_of(later)
        changes = [f"{name} was added" for name in new_tools if name not in old_tools]
        changes += [f"{name} was removed" for name in old_tools if name not in new_tools]
        changes += [f"{name} changed" for name, tool in new_tools.items() if old_tools.get(name, tool) != tool]
        return printable(f"at the tools: {', '.join(changes) or 'their order changed'}", 200)
    old, new, index = input_items(earlier), input_items(later), found.position
    now = describe(new[index], 40) if index < len(new) else "nothing"
    cause, was = CACHE_MISS_CAUSES[found.cause], describe(old[index], 40)
    return f"at item {index} of {len(old)} as sent: {cause} (was {was}; is {now})"


_SOURCES = {"relay_price": "by relay_price", "upstream": "as the upstream reports", "list": "at list prices"}


class TurnReportLine(NamedTuple):
    """One labelled line of a turn's report."""

    label: str
    text: str
    is_trouble: bool = False


def turn_report(entry: JournalEntry, earlier: JournalEntry | None, prices: Sequence[Price]) -> Iterator[TurnReportLine]:
    """Yield the report of a journal entry. `earlier` is the thread's last accepted turn."""
    left = ": the client left first" if entry.ending == "abandoned" else ""
    yield TurnReportLine("ended", f"{entry.status or 'no answer,'} {entry.ending}{left}", entry.ending != "completed")
    yield TurnReportLine("time", _timings(entry), entry.has_stalled)
    if entry.input_tokens or entry.output_tokens:
        tokens = f"{entry.input_tokens:,} in, {entry.cached_tokens:,} of them cached; {entry.output_tokens:,} out"
        yield TurnReportLine("tokens", tokens)
    if charges := entry.priced(prices):
        sources = ", ".join(dict.fromkeys(_SOURCES[one.source] for one in charges if one.currency))
        yield TurnReportLine("cost", f"{Bill.of([charges])} {sources}".strip())
    if earlier:
        for _, lost, cause in misses([earlier, entry]):
            missed = f"{lost:,} tokens that turn {earlier.id} had sent were not cached: {cause}"
            yield TurnReportLine("missed", missed, True)
    for lesson in entry.lessons:
        yield TurnReportLine("lesson", f"{lesson['id']} was applied: {json_text(lesson['remedy'])}")
    for loss in entry.losses:
        yield TurnReportLine("lost", loss, True)
    if entry.other_warnings:
        yield TurnReportLine("warning", entry.other_warnings, True)


def attempts_report(attempts: list[Json]) -> Iterator[TurnReportLine]:
    """Yield a line for each attempt, without repeating the previous attempt's target or error."""
    for number, (last, attempt) in enumerate(pairwise([{}, *attempts]), 1):
        target, error = f"{attempt['channel']}:{attempt['model']}", attempt["error"]
        tried = [
            f"after waiting {duration(attempt['waited'])}" if attempt.get("waited") else "",
            "" if target == f"{last.get('channel')}:{last.get('model')}" else target,
            attempt["remedy"] or "as repaired",
        ]
        said = "(the same)" if error and error == last.get("error") else error[:120]
        outcome = f"{attempt['status'] or 'no answer'} {said}"
        yield TurnReportLine(f"attempt {number}", f"{', '.join(filter(None, tried))} -> {outcome}".strip())
        yield from map(_control_line, attempt.get("controls", ()))


def _control_line(control: Json) -> TurnReportLine:
    kind, result = control["kind"], control["result"]
    meanings = {
        "passed": "passed, so the key and the model work",
        "refused alike": f"refused alike, so the cause is {f'any {kind}' if kind else 'not in the request'}",
    }
    sent = f"a tiny request with a harmless {kind}" if kind else "a tiny request with none of your content"
    if "status" not in control:
        return TurnReportLine("control", f"{sent} was not sent again -> {meanings.get(result, 'nothing is known')}")
    meaning = meanings.get(result) or f"{control['error'][:120]}, which proves nothing"
    return TurnReportLine("control", f"{sent} -> {control['status'] or 'no answer'} {meaning}")


def _timings(entry: JournalEntry) -> str:
    marks = {
        "first byte after": entry.first_byte_ms,
        "longest silence": entry.longest_silence_ms,
        "last event after": entry.last_event_ms,
    }
    known = [f"{words} {duration(time / 1000)}" for words, time in marks.items() if time is not None]
    return f"{duration(entry.seconds)}: {', '.join(known)}" if known else duration(entry.seconds)
