"""Users' own profiles: what they can say, and what a wrong one is told."""

import json
import re
import subprocess
import sys
import time
import zipfile
from pathlib import Path

import pytest

from relaycore.config.settings import load_settings, read_conf
from relaycore.core.repair import RULES, Target, repair
from relaycore.core.wire.errors import SettingError
from relaycore.profiles.library import BUILT_IN_NAMES, ProfileLibrary
from tests.build import FLASH, PRO, ROOT, message, prompt_of, reasoning, request, user
from tests.harness import Relay, channels, relaycore
from tests.strategies import PNG

RESELLER = """\
extends: deepseek
ignore: [strict-schema]
drop: [include, "input[].phase"]
set: {reasoning.effort: high}
rename: {max_output_tokens: max_tokens}
clamp: {temperature: {min: 0, max: 1}}
limits: {images: 4}
models:
  ep-2026-abc: {like: deepseek-v4-pro, context: 262144}
"""


def library(folder, **files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (folder / f"{name}.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return ProfileLibrary(folder, RULES)


def test_each_kind_of_edit(tmp_path):
    items = [user(), reasoning(), {**message("assistant", "Hi."), "phase": "final_answer"}, user()]
    body = request(items, include=["x"], max_output_tokens=9, temperature=1.7, reasoning={"summary": "auto"})
    sent = repair(body, Target.of(library(tmp_path, mine=RESELLER).get("mine"), FLASH)).body
    assert sent == request(
        [*items[:2], message("assistant", "Hi."), user()],
        max_tokens=9,
        temperature=1,
        reasoning={"summary": "auto", "effort": "high"},
    )


@pytest.mark.parametrize(
    "saved",
    [
        RESELLER.replace("\n", "\r\n").encode("utf-8-sig"),
        RESELLER.encode("utf-16"),
        f"---\n# Mine\n{RESELLER.replace('[strict-schema]', 'strict-schema')}select:\n".encode(),
    ],
)
def test_a_file_as_people_save_it(tmp_path, saved):
    assert library(tmp_path / "a", mine=saved).get("mine") == library(tmp_path / "b", mine=RESELLER).get("mine")


@pytest.mark.parametrize(
    "text, said",
    [
        ("about: x\nlimts: {}", "line 2: limts: unknown key; did you mean limits"),
        ("limits:\n  tools: 3\n  imags: 4", "line 3: limits.imags: unknown key; did you mean images"),
        ("limits:\n  images: many", "line 2: limits.images: should be a valid integer"),
        ("models:\n  a:\n    contxt: 4", "line 3: models.a.contxt: unknown key; did you mean context"),
        ("\nextends: deepsek", "line 2: extends: unknown profile 'deepsek'; did you mean deepseek"),
        ("ignore:\n- flat-name\n- strict-shema", "line 3: ignore: unknown rule 'strict-shema'; did you mean strict-sc"),
        ("extends: deepseek\nmodels:\n  a: {like: deepseek-v4-por}", "line 3: models.a.like: unknown model"),
        ("models:\n  a: {like: b}\n  b: {like: a}", "line 2: models.a.like: .* a -> b -> a"),
        ("order: round", "line 1: order: should be 'free' or 'rounds'"),
        ("drop: [model]", "line 1: drop: model cannot be edited"),
        ("drop: [input[].phase]", "line 1: not valid YAML: .* put a path with \\[\\] in quotes"),
        ("errors: {overflow: '('}", "line 1: errors.overflow: not a regular expression"),
        ("about: !!python/object/apply:os.getcwd []", "line 1: not valid YAML"),
        ("drop: [a]\ndrop: [b]", "line 2: not valid YAML: found duplicate key"),
        ("set: {seed: 99999999999999999999}", "line 1: the number 9+ has more than"),
        ("set: &a {x: *a}", "line 1: it stands for more than"),
    ],
)
def test_a_wrong_file_is_told_its_line_and_key(tmp_path, text, said):
    with pytest.raises(SettingError, match=f"{re.escape(str(tmp_path))}/mine.yaml, {said}"):
        library(tmp_path, mine=text)


MERGES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}, *a{n}]}}\n" for n in range(14))
LONG_TEXTS = f"a: &a {'x' * 20_000}\nb: &b [{'*a, ' * 100}]\nc: [{'*b, ' * 100}]"


@pytest.mark.parametrize("text", [MERGES, LONG_TEXTS, "#" * 300_000], ids=range(3))
def test_any_yaml_that_stands_for_too_much_is_refused_quickly(tmp_path, text):
    (tmp_path / "mitm.conf").write_text(text)
    start = time.process_time()
    with pytest.raises(SettingError, match=r"stands for more than|at most 256 KiB"):
        read_conf(tmp_path / "mitm.conf")
    assert time.process_time() - start < 3


def test_a_merge_of_the_usual_kind_is_read(tmp_path):
    models = library(tmp_path, mine="models:\n  a: &a {context: 9}\n  b: {<<: *a, title: B}").get("mine").models
    assert models["b"].context == 9
    assert models["b"].title == "B"


def test_a_cycle_is_named(tmp_path):
    with pytest.raises(SettingError, match=r"a cycle: a -> b -> c -> a"):
        library(tmp_path, a="extends: b", b="extends: c", c="extends: a")


def test_a_wrong_file_stops_the_relay_though_no_channel_uses_it(tmp_path):
    (tmp_path / "home/profiles").mkdir(parents=True)
    (tmp_path / "home/profiles/mine.yaml").write_text("dorp: [include]")
    relay = Relay(tmp_path, channels()).spawn()
    assert relay.process.wait(60) != 0
    assert "mine.yaml, line 1: dorp: unknown key; did you mean drop" in relay.log


def test_a_file_with_a_built_in_name_adds_to_that_profile(tmp_path):
    mine = library(tmp_path, deepseek="drop: include").get("deepseek")
    assert mine.drop == ("include",)
    assert mine.needs_reasoning is True


@pytest.mark.parametrize(
    "route, reads_images",
    [
        ("m=mine:deepseek-flash-prod", True),
        ("m=mine:ep-2026-abc", False),
        (f"m=mine:{PRO}", False),
        (f"{PRO}=mine:ep-other", False),
    ],
)
def test_the_profile_and_the_route_say_which_model_it_is(tmp_path, route, reads_images):
    library(tmp_path / "profiles", mine=RESELLER)
    flags = [f"relay_home={tmp_path}", "relay_channel=name=mine kind=mine", f"relay_route={route}"]
    asked = route.partition("=")[0]
    destination = load_settings(None, flags).router.destinations(asked)[0]
    sent = repair(request([{"role": "user", "content": [PNG]}], asked), destination.target(asked)).body
    assert ("<｜image｜>" in prompt_of({**sent, "model": FLASH})) == reads_images


def test_plain_reasoning_is_kept_under_a_profile_that_says_so(tmp_path):
    profiles = library(tmp_path, mine="extends: openai\nreasoning: content")
    body = request("U R A U", "m")
    kept = {name: repair(body, Target.of(profiles.get(name), "m")).body == body for name in ("mine", "openai")}
    assert kept == {"mine": True, "openai": False}


def test_the_commands_list_and_resolve(tmp_path):
    library(tmp_path / "profiles", mine=RESELLER)
    listed = json.loads(relaycore("--home", tmp_path, "profiles", "--json").stdout)
    proofs = {row["name"]: row["proof"] for row in listed}
    assert proofs.pop("mine") == "yours"
    assert list(proofs) == BUILT_IN_NAMES
    assert set(proofs.values()) == {"run", "recorded", "read", "reported"}

    printed = relaycore("--home", tmp_path, "profiles", "mine").stdout
    copy = library(tmp_path / "copy", mine=printed).get("mine")
    assert Target.of(copy, "ep-2026-abc") == Target.of(library(tmp_path / "profiles").get("mine"), "ep-2026-abc")

    shown = relaycore("--home", tmp_path, "rules", "late-preamble").stdout
    assert "U R C1 A O1" in shown
    assert "U R A C1 O1" in shown
    wrong = relaycore("--home", tmp_path, "rules", "late-preambel")
    assert wrong.returncode == 2
    assert "did you mean late-preamble" in wrong.stderr


@pytest.mark.slow
def test_the_wheel_holds_what_the_paths_name(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    subprocess.run(["git", "checkout-index", "-a", f"--prefix={source}/"], cwd=ROOT, check=True)
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source], check=True)
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(site)
    printed = relaycore("--home", tmp_path, "config", "--paths", "--json", cwd=site, fresh=True).stdout
    inside = [path for path in map(Path, json.loads(printed).values()) if path.is_relative_to(site)]
    assert sorted(path.name for path in inside if path.exists()) == ["builtin", "mitm.conf.example", "script.py"]
    assert sorted(path.stem for path in site.glob("relaycore/profiles/builtin/*")) == BUILT_IN_NAMES
