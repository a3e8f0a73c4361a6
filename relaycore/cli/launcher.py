"""Run Codex once, pointed at a relay in a child process."""

import re
import secrets
import tempfile
import time
from contextlib import closing, suppress
from pathlib import Path

import orjson

from relaycore import shell
from relaycore.cli import imports
from relaycore.cli.common import CommandError, chosen_settings, shown_settings_arguments
from relaycore.cli.output import warn
from relaycore.cli.processes import ChildRelay, run_in_foreground
from relaycore.codex.catalog import read_models, with_routed_models
from relaycore.codex.configuration import BUILT_IN_PROVIDER, configuration
from relaycore.codex.no_proxy import direct_environment, proxy_problem
from relaycore.codex.program import CodexArguments, CodexProgram
from relaycore.config.costs import Bill
from relaycore.config.models import RoutedModels
from relaycore.config.routing import providers
from relaycore.config.routing.environment import codex_home, relay_environment
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import DEFAULT_DEEPSEEK_MODEL
from relaycore.config.settings import RUN_VARIABLE, Settings
from relaycore.core.wire.items import Json
from relaycore.setup.codex.relay_config import OWN_PROFILE, OWN_PROVIDER, CodexOverrides, as_flags
from storage import StorageError

_SHOWN_WARNINGS = 3


def run_relayed(program: CodexProgram, given: CodexArguments, relay: ChildRelay, has_daemon: bool) -> int:
    if problem := proxy_problem("127.0.0.1", direct_environment()):
        raise CommandError(problem)
    settings = chosen_settings()
    own_profile = OWN_PROFILE if given.takes_profile and not given.has("--profile") else None
    chosen = configuration(codex_home(), given.options.get("--profile", own_profile), given.overrides)
    relay_config = CodexOverrides(settings, chosen, program.login(reads_variable=given.command in ("exec", "review")))
    warnings = relay_config.warnings()
    if given.has("--oss"):
        warnings.append(
            "relaycore: --oss is NOT relayed; route the model to a channel with kind=ollama or kind=lmstudio."
        )
    warnings += relay_config.look_up_workspace(program, given.settings)
    environment = relay_config.keys_for_channels() | {
        providers.VARIABLE: providers.as_text(relay_config.providers.values())
    }
    routed = RoutedModels.of(settings)
    warnings += _missing_key(relay_config, routed, environment)
    warn(*warnings)

    run, began_at = secrets.token_hex(4), time.time()
    relay.begin(settings.home, environment | {RUN_VARIABLE: run})
    with tempfile.TemporaryDirectory(prefix="relaycore-") as folder:
        catalog = Path(folder, "catalog.json")
        models = read_models(program, chosen)
        catalog.write_bytes(orjson.dumps(with_routed_models(models, routed, as_default=not relay_config.has_gpt)))
        values = relay_config.values(relay.origin, catalog)
        if provider := _provider_to_resume(given, relay_config):
            values["model_provider",] = provider
        flags = as_flags(values, given.settings)
        flags += ["--profile", own_profile] if own_profile else []
        if given.is_interactive and has_daemon and not given.has("--no-daemon"):
            flags.append("--no-daemon")
        status = run_in_foreground(program.command([*flags, *given.words]), direct_environment())
    relay.stop()
    relay.check_started()

    covered_by_codex = warnings if given.is_interactive else []
    warn(*covered_by_codex, *_last_warnings(relay))
    if given.is_interactive and (hint := _resume_command(given, relay.thread)):
        warn("To continue through the relay, run:", f"  {hint}")
    with suppress(StorageError):  # The relay has warned of that.
        _print_cost(settings, run, began_at)
    return status


def _print_cost(settings: Settings, run: str, began_at: float) -> None:
    with imports.without_unused_extras():  # At the top, this import would delay Codex's start.
        from relaycore.records.journal import Journal
    with closing(Journal(settings.home)) as journal:
        turns = [one.priced(settings.prices) for one in journal.entries(since=began_at) if one.run == run]
    prompt, cached = (sum(charge.tokens[index] for charges in turns for charge in charges) for index in (0, 1))
    if prompt:
        cache = f"{cached / prompt:.0%} of its {prompt:,} input tokens came from the cache"
        warn(f"relaycore: {Bill.of(turns).as_sentence('this run')}; {cache}.")


def _missing_key(relay_config: CodexOverrides, routed: RoutedModels, environment: Json) -> list[str]:
    if relay_config.chosen != OWN_PROVIDER or relay_config.login:
        return []
    channel = next(iter(routed.listed()), routed.get(DEFAULT_DEEPSEEK_MODEL)).destinations[0].channel
    if Keys([channel], relay_environment() | environment).lacks_key(channel):
        return [f"relaycore: {channel.key_source} is not set, and Codex has no login; no model will answer."]
    return []


def _provider_to_resume(given: CodexArguments, relay_config: CodexOverrides) -> str | None:
    """Return the provider of the thread that `exec resume` names.

    Codex refuses or skips a thread of any provider but the configured one, which a login changes.
    """
    if given.positional[:2] != ["exec", "resume"] or any("model_provider" in one for one in given.overrides):
        return None
    from relaycore.debug.sources.rollout_files import THREAD_ID  # Slow to import, and seldom needed.
    from relaycore.debug.sources.threads import list_threads

    ours = (BUILT_IN_PROVIDER, OWN_PROVIDER)
    if not given.has("--last"):
        threads = list_threads(codex_home(), filter(THREAD_ID.fullmatch, given.positional[2:3]))
    elif relay_config.chosen == BUILT_IN_PROVIDER:
        folder = Path(given.options.get("--cd", ".")).resolve()
        listed = (one for one in list_threads(codex_home()) if "archived_sessions" not in one.file)
        threads = [one for one in listed if one.provider in ours and (given.has("--all") or Path(one.folder) == folder)]
    else:
        return None
    return threads[0].provider if threads and threads[0].provider in (*ours, *relay_config.tables) else None


def _last_warnings(relay: ChildRelay) -> list[str]:
    # Each turn of a thread may give the same warning, with other counts. Only the last is kept.
    latest = {re.sub(r"\d", "", line.partition("warning:")[2]) or line: line for line in relay.warnings}
    lines = [f"relaycore: {line}" for line in latest.values()]
    if len(lines) > _SHOWN_WARNINGS:
        return [*lines[-_SHOWN_WARNINGS:], f"relaycore: more in {relay.log}"]
    return lines


def _resume_command(given: CodexArguments, thread: str) -> str:
    """Return the command that resumes the thread through the relay. The one that Codex prints bypasses it."""
    if not (thread or given.command):
        return ""
    profile = ["--profile", given.options["--profile"]] if given.has("--profile") else []
    if thread:
        target = [thread]
    elif given.has("--last"):
        target = ["--last"]
    else:
        target = given.positional[1:2] if given.command == "resume" else []
    return shell.join(["relaycore", *shown_settings_arguments(), "codex", *profile, "resume", *target])
