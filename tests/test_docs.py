"""The manual says what the product does. `python -m tests.test_docs` writes the demo's output into the READMEs."""

import re
import shlex
import sys

import pytest
from click.testing import CliRunner

from relaycore.cli import COMMANDS, main
from relaycore.cli.commands.sessions import sessions
from relaycore.config.settings import OPTIONS, load_settings
from relaycore.core.repair import RULES
from relaycore.profiles.library import BUILT_IN_NAMES, ProfileLibrary
from relaycore.profiles.schema import Errors, Kinds, Limits, Model, Profile
from relaycore.sim import DeepSeek, Say
from tests.build import ROOT, for_deepseek, request, row_of
from tests.harness import CODEX_ON_PATH, KEYS, Codex, as_flags, relaycore
from tests.models import pelican

READMES = sorted(ROOT.glob("README*.md"))
PAGES = [*READMES, *ROOT.glob("docs/*.md")]
SHOWN_DEMO = re.compile(r"(?<=```console\n\$ relaycore demo\n).*?(?=```)", re.DOTALL)


def page(name):
    return (ROOT / name).read_text()


def demo_for_readme():
    """Its first three steps, which fit on a first screen."""
    result = relaycore("demo")
    assert result.returncode == 0
    return result.stdout.partition("\n4. ")[0]


def test_the_readmes_show_what_the_demo_prints():
    printed = demo_for_readme()
    for path in READMES:
        assert SHOWN_DEMO.search(path.read_text("utf-8"))[0] == printed, "run `python -m tests.test_docs`"


def commands_in(path):
    text = path.read_text("utf-8")
    lines = "".join(re.findall(r"```sh\n(.*?)```", text, re.DOTALL)).splitlines()
    return [line.partition("#")[0].strip() for line in lines] + re.findall(r"`(relaycore [^`]+)`", prose(path))


def test_the_readmes_give_the_same_commands():
    english, chinese = map(commands_in, READMES)
    assert "relaycore demo" in english
    assert chinese == english


def test_the_examples_of_order_are_what_repair_does():
    examples = re.findall(r"^\| `(U[^`]*)` \| `([^`]*)` \|", page("docs/rules.md"), re.MULTILINE)
    assert examples
    assert [(given, row_of(for_deepseek(request(given)).body["input"])) for given, _ in examples] == examples


def test_the_example_conf_has_every_option_at_its_default():
    settings = load_settings(ROOT / "mitm.conf.example")
    for name, option in OPTIONS.items():
        assert settings.options.by_name()[name] == option.default
        variable = f" (${option.variable})" if option.variable else ""
        assert f"# {option.help}{variable}\n{name}:" in page("mitm.conf.example")


def test_the_settings_examples_load(tmp_path):
    (tmp_path / "conf").write_text("".join(re.findall(r"```yaml\n(.*?)```", page("docs/settings.md"), re.DOTALL)))
    assert [str(one) for one in load_settings(tmp_path / "conf").router.destinations("gpt-6")] == [
        "work:gpt-6",
        "openai:gpt-6",
    ]


def test_every_key_of_a_profile_is_in_the_manual_and_its_example_loads(tmp_path):
    text = page("docs/profiles.md")
    keys = {key for section in (Profile, Model, Kinds, Limits, Errors) for key in section.model_fields} - {"name"}
    assert [key for key in (*keys, *BUILT_IN_NAMES) if f"`{key}`" not in text] == []
    (tmp_path / "mine.yaml").write_text(re.search(r"```yaml\n(.*?)```", text, re.DOTALL)[1])
    assert ProfileLibrary(tmp_path, RULES).get("mine").limits.images == 4


def test_every_command_is_in_the_manual():
    manual = "".join(path.read_text() for path in PAGES)
    commands = [*COMMANDS, *(f"sessions {name}" for name in sessions.commands)]
    assert [
        name for name in commands if f"relaycore {name}" not in manual and f"scripts/run {name}" not in manual
    ] == []


def prose(path):
    return re.sub(r"```.*?```", "", path.read_text(), flags=re.DOTALL)


def anchors(path):
    headings = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    name, _, anchor = link.partition("#")
    target = source.parent / name if name else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("path", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda path: path.name)
def test_links_and_their_anchors_lead_somewhere(path):
    links = re.findall(r"\]\((?!https://)([^)]+)\)", prose(path))
    assert [link for link in links if not leads_somewhere(link, path)] == []


def test_the_manual_shows_real_output(tmp_path):
    command, shown = re.search(
        r"```console\n\$ relaycore (.*?)\n(.*?)```", page("docs/debugging.md"), re.DOTALL
    ).groups()
    assert relaycore("--home", tmp_path, *command.split(), cwd=ROOT).stdout.replace(f" --home {tmp_path}", "") == shown


def walk(heading):
    section = page("docs/debugging.md").partition(f"## {heading}\n")[2]
    return re.search(r"```sh\nrelaycore (.*?)\n```", section, re.DOTALL)[1].split("\nrelaycore ")


def printed_by(command, home, settings=(), **env):
    """In this process, which spares each command its start."""
    command, _, word = command.partition(" | grep ")
    arguments = ["--home", str(home), *as_flags(settings), *shlex.split(command)]
    result = CliRunner().invoke(main, arguments, env=KEYS | env, catch_exceptions=False)
    return result.exit_code, "".join(line for line in result.stdout.splitlines(keepends=True) if word in line)


def test_the_walk_from_a_400_to_a_fixture(world, tmp_path, monkeypatch):
    world.deepseek.upstream = DeepSeek(pelican)
    codex = Codex(tmp_path, PATH=CODEX_ON_PATH, RELAYCORE_HOME=str(tmp_path), **KEYS)
    channels = [setting.removeprefix("relay_channel=") for setting in world.settings[:3]]
    (tmp_path / "mitm.conf").write_text(f"relay_channel: {channels}")
    first, *commands = walk("A 400")
    assert relaycore(*shlex.split(first), env=codex.env, cwd=codex.work, input="").returncode == 1
    monkeypatch.chdir(codex.work)
    commands += ["explain late-preamble.json"]
    statuses, printed = zip(*(printed_by(one, tmp_path, CODEX_HOME=str(codex.home)) for one in commands), strict=True)
    log, explain, replay, minimize, _, shared = printed
    assert statuses == (0, 1, 0, 0, 0, 1)
    assert "No tool output found" in log
    assert re.search(r"cause +input\[\d+\], late-preamble", explain)
    assert re.search(r"status +400 +200", replay)
    assert "smallest  R C1 A O1 (4 of" in minimize
    assert re.search(r"next .*relaycore rescue [0-9a-f-]{36}", minimize)
    assert "late-preamble\n" in shared


def test_the_walk_from_a_wrong_answer_to_its_cause(world, tmp_path):
    world.deepseek.upstream = DeepSeek(lambda seen: Say("Bonjour." if "French" in seen.prompt else "Hello."))
    codex = Codex(tmp_path, world.relay.url)
    (codex.work / "AGENTS.md").write_text("Always answer in French.\n")
    assert codex.run("deepseek-flash", "Greet me") == 0
    assert "Bonjour." in codex.output
    (turn,) = world.relay.entries(world.deepseek.requests[0].headers["thread-id"])
    code = (
        "import sys, pathlib; f = pathlib.Path(sys.argv[1]); f.write_bytes(f.read_bytes().replace(b'French', b'kind'))"
    )
    editor = dict.fromkeys(("EDITOR", "VISUAL"), shlex.join([sys.executable, "-c", code]))
    explain, show, models, edited = (
        printed_by(command.replace("TURN", turn.id), world.relay.home, world.settings, **editor)[1]
        for command in walk("A wrong answer behind a 200")
    )
    assert re.search(r"answered|lesson", explain) is None
    assert "200 completed" in explain
    assert show == "    Always answer in French.\n"
    assert re.search(r"Bonjour\. +Bonjour\.", models)
    assert "Hello." in edited
    assert "Bonjour." not in edited


def test_the_walk_from_a_costly_turn_to_its_cause(world, tmp_path):
    codex = Codex(tmp_path, world.relay.url, config='model_reasoning_effort = "low"')
    assert codex.run("deepseek-flash", "Look around") == 0
    config = codex.home / "config.toml"
    config.write_text(config.read_text().replace('"low"', '"max"'))
    assert codex.run("deepseek-flash", "Look again", resume=True) == 0
    earlier, turn = (one.id for one in world.relay.entries(world.deepseek.requests[0].headers["thread-id"], 2))
    stats, explain, diff = (
        printed_by(command.replace("TURN", turn).replace("EARLIER", earlier), world.relay.home, world.settings)[1]
        for command in walk("A costly turn")
    )
    assert "costliest turns" in stats
    assert "the effort changed" in stats
    assert f"that turn {earlier} had sent were not cached: the effort changed" in explain
    assert re.search(r'~ reasoning\n +effort:\n +- "low"\n +\+ "max".*broke at the start', diff, re.DOTALL)


if __name__ == "__main__":
    demo = demo_for_readme()
    for readme in READMES:
        readme.write_text(SHOWN_DEMO.sub(lambda _: demo, readme.read_text("utf-8")), "utf-8")
