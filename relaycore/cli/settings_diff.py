"""Show changes to the settings, for the commands that make them."""

import re

from relaycore.cli.common import without_passwords
from relaycore.cli.output import local_time, print_line
from relaycore.setup.upstreams.editing import SettingsEdit
from relaycore.setup.upstreams.removal import AffectedThread

_MOST_THREADS = 20
_KEY_COMMAND = re.compile(r"""(?<=key_command=)(\\?"[^"]*"?|'+[^']*'*|\S+)""")


def show_changes(changes: SettingsEdit, err: bool = False) -> None:
    """Print only the lines that change, since the others may hold the user's secrets."""
    for file in changes.files:
        for heading, lines in (("Out of", file.old_lines()), ("In", file.new_lines())):
            if lines:
                print_line(f"{heading} {file.path}:", err=err)
            for line in lines:
                print_line(f"  {_without_secrets(line, file.original_text)}", err=err)
    if changes.deletes_profile:
        print_line(f"{changes.profile.path} is deleted.", err=err)


def show_threads(threads: list[AffectedThread]) -> None:
    """Say which threads lose their model, and which go on at another upstream."""
    refused = [one for one in threads if not one.goes_to]
    for heading, group in (
        ("These threads lose their model. Nothing of them is sent until you choose another with /model:", refused),
        ("These threads go on where their model is also routed:", [one for one in threads if one.goes_to]),
    ):
        if group:
            print_line(heading)
        for turn, goes_to in group[:_MOST_THREADS]:
            onward = f" -> {goes_to}" if goes_to else ""
            print_line(f"  {turn.thread}  {local_time(turn.time)}  {turn.client_model}{onward}")
        if older := group[_MOST_THREADS:]:
            print_line(f"  and {len(older)} older")


def _without_secrets(line: str, earlier: str) -> str:
    """Hide passwords, and any key command that is already in the `earlier` text, since it may contain the key."""
    return without_passwords(_KEY_COMMAND.sub(lambda found: "***" if found[0] in earlier else found[0], line))
