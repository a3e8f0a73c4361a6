import click

from relaycore.cli.common import CommandError, json_flag, settings_flags
from relaycore.cli.output import print_field, print_json
from relaycore.cli.table import print_table
from relaycore.core.repair import RULE_NAMES, RULES, Rule
from relaycore.core.repair.examples import Example
from relaycore.core.repair.rules.answers import ANSWER_RULES, AnswerRule
from relaycore.core.wire.items import Json, input_items, json_text
from relaycore.core.wire.text import printable, suggestion
from relaycore.debug.tools.rulebook import changed_lines, profiles_with, run_example
from relaycore.debug.tools.transcript import LEGEND, row


@click.command()
@click.argument("name", required=False)
@json_flag
@settings_flags
def rules(name: str | None, as_json: bool) -> None:
    """List the repairs, or explain one with its example before and after. A profile can `ignore` any by name."""
    known: dict[str, type[Rule] | AnswerRule] = {**RULES, **ANSWER_RULES}
    if name is None:
        reports = list(map(_report, known.values()))
        if as_json:
            print_json(reports)
        else:
            print_table(("rule", "effect", "repair"), ((one["name"], one["effect"], one["fix"]) for one in reports))
        return
    if not (rule := known.get(name.lower().replace("_", "-"))):
        raise CommandError(f"Unknown rule {name!r}; {suggestion(name, RULE_NAMES, '`relaycore rules` lists them')}")
    report, example = _report(rule), None if isinstance(rule, AnswerRule) else rule.example
    if as_json:
        if example:
            report["example"] = {"profile": example.profile, "before": example.body, "after": run_example(example).body}
        print_json(report)
        return
    click.secho(rule.name, bold=True)
    print_field("fix", rule.fix)
    print_field("effect", report["effect"])
    for symptom in report["symptoms"].values():
        print_field("upstream", symptom)
    if example:
        print_field("evidence", report["evidence"])
    print_field("on for", ", ".join(report["profiles"]) or "profiles that ask for it")
    if example:
        _print_example(example)


def _report(rule: type[Rule] | AnswerRule) -> Json:
    report: Json = {"name": rule.name, "effect": "mended", "fix": rule.fix, "evidence": "reports", "symptoms": {}}
    if not isinstance(rule, AnswerRule):
        report |= {"effect": rule.effect, "evidence": rule.evidence, "symptoms": rule.symptoms}
    return report | {"profiles": profiles_with(rule)}


def _print_example(example: Example) -> None:
    before, after = example.body, run_example(example).body
    click.echo()
    print_field("example", example.profile + (f", with {json_text(example.overlay)}" if example.overlay else ""))
    print_field("before", row(input_items(before)))
    print_field("after", row(input_items(after)))
    for sign, line in changed_lines(before, after):
        click.secho(f"    {sign} {printable(line, 240)}", fg="red" if sign == "-" else "green")
    click.secho(f"\n{LEGEND}", dim=True)
