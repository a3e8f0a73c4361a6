from typing import Any

import click

from relaycore.cli.common import CommandError, json_flag, settings_flags
from relaycore.cli.output import print_field, print_json
from relaycore.cli.table import print_table
from relaycore.core.repair import RULE_NAMES, RULES, Rule
from relaycore.core.repair.rules.answers import ANSWER_RULES, AnswerRule
from relaycore.core.wire.items import input_items, json_text
from relaycore.core.wire.text import printable, suggestion
from relaycore.debug.tools.rulebook import differences, profiles_with, run_example
from relaycore.debug.tools.transcript import LEGEND, row


@click.command()
@click.argument("name", required=False)
@json_flag
@settings_flags
def rules(name: str | None, as_json: bool) -> None:
    """List the repairs, or explain one with its example before and after. A profile can `ignore` any by name."""
    if name is None:
        rows = [*map(_described, RULES.values()), *map(_described_answer_rule, ANSWER_RULES.values())]
        if as_json:
            print_json(rows)
        else:
            print_table(("rule", "effect", "repair"), ((one["name"], one["effect"], one["fix"]) for one in rows))
        return
    key = name.lower().replace("_", "-")
    if key in ANSWER_RULES:
        _explain_answer_rule(_described_answer_rule(ANSWER_RULES[key]), as_json)
        return
    if not (rule := RULES.get(key)):
        raise CommandError(f"Unknown rule {name!r}; {suggestion(name, RULE_NAMES, '`relaycore rules` lists them')}")
    before, after = rule.example.body, run_example(rule.example).body
    if as_json:
        print_json(_described(rule) | {"example": {"profile": rule.example.profile, "before": before, "after": after}})
        return
    click.secho(rule.name, bold=True)
    print_field("fix", rule.fix)
    print_field("effect", rule.effect)
    for symptom in rule.symptoms.values():
        print_field("upstream", symptom)
    print_field("evidence", rule.evidence)
    print_field("on for", ", ".join(profiles_with(rule)) or "profiles that ask for it")
    click.echo()
    overlay = f", with {json_text(rule.example.overlay)}" if rule.example.overlay else ""
    print_field("example", rule.example.profile + overlay)
    print_field("before", row(input_items(before)))
    print_field("after", row(input_items(after)))
    for sign, line in differences(before, after):
        click.secho(f"    {sign} {printable(line, 240)}", fg="red" if sign == "-" else "green")
    click.secho(f"\n{LEGEND}", dim=True)


def _explain_answer_rule(rule: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print_json(rule)
        return
    click.secho(rule["name"], bold=True)
    print_field("fix", rule["fix"])
    print_field("effect", rule["effect"])
    print_field("on for", ", ".join(rule["profiles"]) or "profiles that ask for it")


def _described_answer_rule(rule: AnswerRule) -> dict[str, Any]:
    fields = {"name": rule.name, "effect": "mended", "fix": rule.fix, "evidence": "reports", "symptoms": {}}
    return fields | {"profiles": profiles_with(rule)}


def _described(rule: type[Rule]) -> dict[str, Any]:
    fields = {name: getattr(rule, name) for name in ("name", "effect", "fix", "evidence", "symptoms")}
    return fields | {"profiles": profiles_with(rule)}
