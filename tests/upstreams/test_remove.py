import asyncio
import time
from contextlib import closing

import pytest

from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.mitm.reload import Reloader
from relaycore.proxy.healing.lessons import Lesson, LessonStore
from relaycore.records.journal import Journal, JournalEntry
from relaycore.records.routes import LostRouteGuard, RouteSnapshot
from relaycore.setup.upstreams.yaml_file import YamlFile
from tests.upstreams.servers import json_reply, run

GW, OTHER = "name=gw kind=generic url=http://127.0.0.1:1", "name=gw2 kind=generic url=http://127.0.0.1:2"


def add(home, gateway):
    gateway.other_paths["GET", "/models"] = json_reply({"data": [{"id": "a", "context_length": 50000}, {"id": "b"}]})
    assert run(home, "add", "gw", "--url", gateway.url, "--key-env", "GW_KEY", "-y").exit_code == 0


@pytest.mark.parametrize(
    "original",
    [
        b"# only a comment\n",
        b"# mine\nrelay_heal: true  # too\n",
        "\ufeffrelay_route:\r\n- old=deepseek # é\r\n\r\n# end\r\n".encode(),
        "relay_route:\n    # first\n    - 'old=deepseek'\n".encode("utf-16"),
        b"relay_route: [old=deepseek]  # flow\n",
        b'{"relay_route": ["old=deepseek"]}',
    ],
)
def test_remove_undoes_add_to_the_byte(home, gateway, original):
    (home / "mitm.conf").write_bytes(original)
    add(home, gateway)
    assert run(home, "remove", "gw", "-y").exit_code == 0
    assert {path.name: path.read_bytes() for path in home.rglob("*.*")} == {"mitm.conf": original}


def test_all_that_names_the_channel_goes_and_comments_stay(home):
    (home / "mitm.conf").write_text(
        f"relay_channel:\n  - >-\n    name=gw kind=deepseek\n    url=http://127.0.0.1:1\n  - {OTHER}\n"
        "relay_route:\n  - a=gw  # cheap\n  - 'b = gw:x, gw2'  # both\n  - gw=gw2:gw,gw\nrelay_search: gw # web\n"
    )
    result = run(home, "remove", "gw", "-y")
    assert (home / "mitm.conf").read_text() == (
        f"relay_channel:\n  - {OTHER}\nrelay_route:\n  # cheap\n  - 'b = gw2'  # both\n  - gw=gw2:gw\n# web\n"
    )
    assert "relay_search: gw" in result.stdout


def test_a_running_relay_follows_the_removal_of_the_only_settings(home, gateway):
    (home / "mitm.conf").write_text(f"relay_channel: name=gw kind=generic url={gateway.url}/v1\nrelay_route: m=gw\n")
    reloaded = []
    reloader = Reloader(lambda: reloaded.append(load_settings(flags=[f"relay_home={home}"])) or reloaded[-1])
    reloader.watch(load_settings(flags=[f"relay_home={home}"]))
    run(home, "remove", "gw", "-y")
    asyncio.run(reloader.refresh())
    assert "gw" not in reloaded[0].router.channels


@pytest.mark.parametrize(
    ("name", "kept"), [("gw", ["*", "gw*", "deepseek"]), ("deepseek", ["*", "gw", "g?", "gw*", "deepseek"])]
)
def test_only_budgets_that_are_left_with_no_channel_go(home, name, kept):
    def budgets(channels):
        return [f"limit=5 currency=USD per=day channel={channel}" for channel in channels]

    channels = [GW, OTHER, GW.replace("gw", "deepseek")]
    (home / "mitm.conf").write_text(
        f"relay_channel: {channels}\nrelay_budget: {budgets(['*', 'gw', 'g?', 'gw*', 'deepseek'])}\n"
        "relay_price: model=* input=1 output=1 currency=USD\n"
    )
    assert run(home, "remove", name, "-y").exit_code == 0
    assert YamlFile(home / "mitm.conf").entries("relay_budget") == budgets(kept)


def test_an_entry_that_others_refer_to_is_left_for_the_user(tmp_path):
    (tmp_path / "conf").write_text("one:\n  - &shared a\ntwo: *shared\n")
    with pytest.raises(SettingError, match="edited by hand"):
        YamlFile(tmp_path / "conf").remove_entry("one", "a")


def test_nothing_is_removed_without_a_yes(home, gateway):
    add(home, gateway)
    before = {path: path.read_bytes() for path in home.rglob("*.*")}
    assert "gw.yaml is deleted" in run(home, "remove", "gw", "--dry-run").stdout
    assert run(home, "remove", "gw", input="n\n").exit_code == 1
    assert {path: path.read_bytes() for path in home.rglob("*.*")} == before


@pytest.mark.parametrize(
    ("name", "more", "reason"),
    [
        ("profiles/gw.yaml", "efforts: [low]\n", "you wrote or edited it"),
        ("profiles/child.yaml", "extends: gw\n", "the profile child uses it"),
        ("mitm.conf", "  - name=twin kind=gw url=http://127.0.0.1:1\n", "channel twin uses it"),
    ],
)
def test_a_profile_that_is_not_the_channels_alone_stays(home, gateway, name, more, reason):
    (home / "mitm.conf").write_text("relay_route: [old=deepseek]\n")
    add(home, gateway)
    with (home / name).open("a") as file:
        file.write(more)
    run(home, "add", "gw", "--context", "60000", "-y")
    assert reason in run(home, "remove", "gw", "-y").stderr
    assert (home / "profiles/gw.yaml").exists()


def test_a_profile_that_only_the_commands_changed_goes(home, gateway):
    add(home, gateway)
    run(home, "add", "gw", "--context", "60000", "-y")
    run(home, "remove", "gw", "-y")
    assert not (home / "profiles/gw.yaml").exists()


def test_only_its_own_lessons_are_forgotten(home):
    (home / "mitm.conf").write_text(f"relay_channel: {[GW, OTHER]}\n")
    store = LessonStore(home, 1000)
    for name in ("gw", "gw2"):
        known = {"address": "", "model": "m", "key": "", "thread": "", "remedy": {"context": 9}, "error": ""}
        store.keep(Lesson(id=name, learned_at=time.time(), channel=name, **known))
    run(home, "remove", "gw", "-y")
    assert [one.channel for one in LessonStore(home, 1000).all()] == ["gw2"]


@pytest.mark.parametrize(("name", "told"), [("gww", "did you mean gw?"), ("deepseek", "is built in")])
def test_a_channel_that_cannot_be_removed_gets_its_reason(home, name, told):
    (home / "mitm.conf").write_text(f"relay_channel: {GW}\n")
    assert told in run(home, "remove", name, "-y").stderr


@pytest.mark.parametrize(
    ("routes", "is_refused"),
    [(["m=gw"], True), (["m=gw", "*=gw2"], True), (["m=gw", "*=gw,gw2"], True), (["m=gw,gw2"], False)],
)
def test_a_thread_goes_to_no_upstream_that_its_route_did_not_name(home, routes, is_refused):
    (home / "mitm.conf").write_text(f"relay_channel: {[GW, OTHER]}\nrelay_route: {routes}\n")
    router = load_settings(flags=[f"relay_home={home}"]).router
    options = router.destinations("m")
    guard = LostRouteGuard(home)  # It stands for a relay that keeps running.
    guard.keep("thread-1", RouteSnapshot.of(router, "m", options, options[0]))
    assert asyncio.run(guard.last_route("thread-1"))
    with closing(Journal(home)) as journal:
        for thread, channel in (("thread-1", "gw"), ("moved-on", "gw"), ("moved-on", "gw2")):
            journal.add(JournalEntry("id", time.time(), thread, channel, "m", "m"))
    told = run(home, "remove", "gw", "-y").stdout
    assert "thread-1" in told
    assert "moved-on" not in told
    assert ("lose their model" in told) == is_refused
    settings = load_settings(flags=[f"relay_home={home}"])
    with closing(guard):
        check = guard.check(settings, ["thread-1"], "m", settings.router.destinations("m"))
        if is_refused:
            with pytest.raises(RelayError, match="Nothing was sent"):
                asyncio.run(check)
        else:
            assert asyncio.run(check)
