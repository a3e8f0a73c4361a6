"""The `relaycore` command. Each subcommand is imported only when it runs, which keeps `--help` quick."""

import importlib
import io
import sys
from typing import Any

import click
from click.shell_completion import CompletionItem

from relaycore.cli.common import CommandError, settings_flags

_SECTIONS = {
    "Run Codex": {
        "demo": "Show a refused thread explained and repaired; needs no key.",
        "codex": "Run Codex through a relay of its own.",
        "serve": "Start a relay that stays running (the default).",
        "install": "Put Codex behind a relay that starts at log-in.",
        "uninstall": "Undo what install did.",
        "status": "Say whether the relay is up, and whether Codex uses it.",
    },
    "Choose models": {
        "add": "Add an upstream and its models, or change one.",
        "remove": "Remove an upstream, with its routes and lessons.",
        "models": "List the routed models, with their context and abilities.",
        "probe": "Test whether Codex will work on a model; spends tokens.",
        "profiles": "List the upstreams' profiles, or print one.",
        "config": "Print what to paste into Codex, and the settings in force.",
        "doctor": "Check the set-up; --live tests the real service.",
    },
    "See what happened": {
        "log": "List, search and follow turns.",
        "show": "Print a turn as a conversation, and exactly what was sent.",
        "diff": "Show what changed between two turns, or what the relay changed.",
        "stats": "Sum up turns, repairs, cache hits and cost.",
    },
    "Debug a failure": {
        "explain": "Say what happened to a turn, or why a request would fail.",
        "replay": "Send saved requests again, edited or to other models.",
        "minimize": "Shrink a failing request to its cause.",
        "web": "Start mitmweb with the addon, to edit and replay flows.",
        "share": "Make a copy of a request that is safe to publish.",
        "rules": "List the repairs, or explain one.",
        "lessons": "List or forget what healing has learned.",
    },
    "Recover and tidy threads": {
        "threads": "List Codex's threads, and mark those that would be refused.",
        "rescue": "Copy a thread into one that plain Codex can continue.",
        "sessions": "Inspect, verify and prune the session log.",
    },
}
COMMANDS = {name: summary for section in _SECTIONS.values() for name, summary in section.items()}


class _LazyGroup(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(encoding="utf-8", errors=stream.errors)
        # On Windows click would expand `*` and `$NAME` in every argument, a prompt for Codex included.
        options["windows_expand_args"] = False
        return super().main(*arguments, **options)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, name: str) -> click.Command | None:
        return getattr(importlib.import_module(f"relaycore.cli.commands.{name}"), name) if name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        width = max(map(len, COMMANDS))
        for title, commands in _SECTIONS.items():
            with formatter.section(title):
                formatter.write_dl([(name.ljust(width), summary) for name, summary in commands.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        # A group's own completion would import every command for its summary, which takes seconds.
        names = [CompletionItem(name, help=text) for name, text in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        from relaycore.core.wire.errors import RelayError, SettingError
        from storage import StorageError

        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise
        except (SettingError, StorageError, RelayError, OSError) as error:
            raise CommandError(str(error)) from error


@click.group(cls=_LazyGroup, invoke_without_command=True, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="relaycore")
@settings_flags
@click.pass_context
def main(context: click.Context) -> None:
    """Run Codex on DeepSeek, Claude, gateways and local models without losing a thread.

    The relay repairs what an upstream would refuse, tells you what the model did not get, and explains what is left.
    """
    if context.invoked_subcommand is None:
        from relaycore.cli.commands.serve import serve

        context.invoke(serve)
