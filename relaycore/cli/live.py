"""`doctor --live`: the acceptance test on the real service."""

import re
import secrets
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from relaycore.cli.attached import attached_relay
from relaycore.cli.common import settings_arguments
from relaycore.cli.output import write_json
from relaycore.codex import overrides, pelican
from relaycore.codex.catalog import with_routed_models
from relaycore.codex.installed import InstalledCodex
from relaycore.codex.pointing import OWN_PROVIDER, Pointing
from relaycore.journal import Journal
from relaycore.models import RoutedModels
from relaycore.routing.routes import Destination
from relaycore.settings import Settings
from relaycore.upstreams.probe import Probe
from relaycore.wire.errors import SettingError

_TASK_SECONDS = 900
_CONFIGURATION = f"""
analytics.enabled = false
features.plugins = false
features.apps = false
features.shell_snapshot = false
check_for_update_on_startup = false
feedback.enabled = false
approval_policy = "never"
sandbox_mode = "workspace-write"
model_providers.{OWN_PROVIDER}.env_key = "RELAYCORE_THROW_AWAY_KEY"
"""


class Check(NamedTuple):
    name: str
    ok: bool
    detail: str


def live_checks(settings: Settings, probe: Probe) -> Iterator[Check]:
    probe.check_key()
    yield from _task(settings, probe.model.slug, probe.destination)
    for result in probe.run():
        advice = "; `relaycore probe --save` puts that in its profile" if result.finding.change else ""
        yield Check(f"live {result.name}", not result.is_problem, f"{result.finding.verdict}: {result.text}{advice}")


def _task(settings: Settings, model: str, destination: Destination) -> Iterator[Check]:
    codex = InstalledCodex()
    with tempfile.TemporaryDirectory(prefix="relaycore-live-") as folder:
        home, work, catalog = Path(folder, "home"), Path(folder, "work"), Path(folder, "catalog.json")
        home.mkdir()
        work.mkdir()
        (home / "config.toml").write_text(_CONFIGURATION, encoding="utf-8")
        write_json(catalog, with_routed_models(codex.models({}), RoutedModels.of(settings), as_default=True))
        # The model runs commands here, so it is not handed the keys.
        hidden = {
            "CODEX_API_KEY",
            "OPENAI_API_KEY",
            *(name for channel in settings.router.channels.values() for name in channel.key_variables),
        }
        environment = {name: value for name, value in overrides.environment().items() if name not in hidden}
        environment |= {"CODEX_HOME": str(home), "RELAYCORE_THROW_AWAY_KEY": secrets.token_hex()}
        with attached_relay(settings.home, settings_arguments()) as relay:
            command = [codex.program, *overrides.flags(Pointing(settings, {}, "").values(relay.origin, catalog))]
            command += ["exec", "--skip-git-repo-check", "--json", "-m", model, pelican.TASK]
            try:
                run = subprocess.run(
                    command,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    cwd=work,
                    env=environment,
                    timeout=_TASK_SECONDS,
                )
            except subprocess.TimeoutExpired:
                raise SettingError(f"Codex did not finish in {_TASK_SECONDS} seconds; see {relay.log}") from None
        problem = pelican.problem_with(work)

    yield Check("live file", problem is None, problem or f"{pelican.FILE} holds an animated SVG")
    thread = re.search(rb'"thread_id":"([\w-]+)"', run.stdout)
    if not (entries := Journal(settings.home).entries(thread[1].decode()) if thread else []):
        raise SettingError(f"no request reached the relay: {run.stderr.decode(errors='replace')[-300:]}")
    served = {f"{entry.channel}:{entry.upstream_model}" for entry in entries}
    yield Check("live route", served == {str(destination)}, f"{len(entries)} turns on {', '.join(sorted(served))}")
    last = entries[-1]
    advice = f": {last.error}; relaycore explain {last.id}" if last.failed else ""
    yield Check("live stream", last.ending == "completed", f"the last turn's ending is {last.ending}{advice}")
