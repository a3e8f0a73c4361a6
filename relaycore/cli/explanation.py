"""Print a turn's bodies, facts and explanation."""

import sys
from collections.abc import Iterable, Sequence

import click

from relaycore.cli.output import local_time, print_field
from relaycore.config.costs import Price
from relaycore.core.wire.text import printable
from relaycore.debug.sources.threads import short_thread
from relaycore.debug.tools.explain import Explanation, Finding, RefusalFacts
from relaycore.debug.tools.report import TurnReportLine, attempts_report, turn_report
from relaycore.debug.tools.sent import DOUBTFUL, PROVENANCES
from relaycore.debug.tools.transcript import SHORT_TEXT_LINES, legend_for
from relaycore.records.journal import JournalEntry

full_flag = click.option("--full", is_flag=True, help="At a terminal too, print long texts whole.")

_COLOURS = {"rejected": "red", "dropped": "yellow", "lost": "yellow"}
_SHOWN_PER_RULE = 10


def most_lines(full: bool) -> int | None:
    """Return how many lines of one text to print, or None for all, as in a pipe."""
    return SHORT_TEXT_LINES if sys.stdout.isatty() and not full else None


def print_title(label: str, route: str, turn: JournalEntry | None) -> None:
    title = click.style(printable(f"{label}: {route}"), bold=True)
    if turn:
        about = f"{local_time(turn.time)}, {turn.label or 'turn'} of thread {short_thread(turn.thread)}"
        title += click.style(printable(f"  {about}"), dim=True)
    click.echo(title)


def print_facts(facts: Iterable[TurnReportLine]) -> None:
    for label, text, is_trouble in facts:
        print_field(label, text, "yellow" if is_trouble else None)


def print_explanation(explanation: Explanation, prices: Sequence[Price] = ()) -> None:
    """Print the cause and the next step, and then the detail."""
    turn = explanation.turn
    facts = list(turn_report(turn, explanation.earlier_turn, prices)) if turn else []
    if explanation.cache_break:
        facts.append(TurnReportLine("cache", f"broke {explanation.cache_break}", True))
    print_title(explanation.label, f"{explanation.model} -> {explanation.target}", turn)
    if explanation.error:
        cause = explanation.cause
        print_field("cause", f"{cause.where}, {cause.rule}: {cause.item}" if cause else explanation.verdict, "red")
        print_field("recorded", f"{explanation.status or 'no answer:'} {explanation.error}", "red")
    else:
        troubles = [fact for fact in facts if fact.is_trouble]
        facts = [fact for fact in facts if not fact.is_trouble]
        _print_summary(explanation.findings, troubles)
    if explanation.next_step:
        print_field("next", explanation.next_step, "cyan")
    click.echo()
    if explanation.before:
        print_field("before", explanation.before)
        print_field("after", explanation.after)
        click.secho(f"{'':12}{legend_for(explanation.before, explanation.after)}", dim=True)
    if explanation.proof in DOUBTFUL:
        print_field("request", PROVENANCES[explanation.proof], "yellow")
    by_rule: dict[str, list[Finding]] = {}
    for finding in explanation.findings:
        by_rule.setdefault(finding.rule, []).append(finding)
    for findings in by_rule.values():
        click.echo()
        _print_findings(findings, has_failed=bool(explanation.error))
    if by_rule and (explanation.adapted or facts or explanation.refusal):
        click.echo()
    if explanation.adapted:
        print_field("adapted", ", ".join(f"{rule} ({count})" for rule, count in explanation.adapted.items()))
    print_facts(facts)
    if explanation.refusal:
        _print_refusal(explanation.refusal)
    elif turn:
        print_facts(attempts_report(turn.attempts))


def _print_summary(findings: list[Finding], troubles: list[TurnReportLine]) -> None:
    """Print what is wrong with a request that has no error, the worst first."""
    faults = [finding for finding in findings if not finding.was_repaired]
    if worst := min(faults, key=lambda finding: finding.effect != "rejected", default=None):
        effect = "be rejected" if worst.effect == "rejected" else "not reach the model whole"
        print_field("cause", f"{worst.where}, {worst.rule}: unrepaired, the request would {effect}", "red")
    print_facts(troubles)
    if not (worst or troubles):
        print_field("ok", "The relay repaired all that it found." if findings else "No findings.", "green")


def _print_findings(findings: list[Finding], has_failed: bool) -> None:
    first, shown = findings[0], findings[:_SHOWN_PER_RULE]
    is_averted = first.was_repaired and first.effect != "lost"
    if is_averted:
        print_field("repaired", first.rule, "green")
    else:
        print_field(first.effect, first.rule, _COLOURS[first.effect])
    for finding in shown:
        if finding.item or finding.where != "request":
            print_field(finding.where, finding.item, "cyan", indent=4)
    if len(findings) > len(shown):
        print_field("", f"and {len(findings) - len(shown)} more; --json lists them", indent=4)
    if not (has_failed and first.was_repaired):  # Beside a real error, an averted one would mislead.
        for symptom in dict.fromkeys(finding.upstream for finding in shown):
            print_field("averted" if is_averted else "upstream", symptom, indent=4)
    print_field("fix", first.fix, indent=4)


def _print_refusal(facts: RefusalFacts) -> None:
    if facts.place:
        origin = "" if facts.client_position is None else f"; the client's input[{facts.client_position}]"
        print_field("place", facts.place + origin, "red")
    images = f"{facts.image_bytes / facts.body_bytes:.0%} of it in {facts.images} images" if facts.images else ""
    address = f", to {facts.url}" if facts.url else ""
    print_field("sent", f"{facts.body_bytes:,} bytes, {images or 'no images'}{address}")
    if len(facts.new_items) > _SHOWN_PER_RULE:
        print_field("new", f"{len(facts.new_items) - _SHOWN_PER_RULE} items, and these; --json lists them all")
    for item in facts.new_items[-_SHOWN_PER_RULE:]:
        print_field("new", item)
    print_facts(attempts_report(facts.attempts))
