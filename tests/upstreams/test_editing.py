import pytest

from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import SettingError
from relaycore.setup.upstreams.editing import SettingsEdit
from relaycore.setup.upstreams.yaml_file import YamlFile

NEW = ["a=gw", "b:8b=gw:b: #8"]
SAVED = {
    "missing": "",
    "only comments": "# mine\n\n",
    "no last line break": "relay_heal: false  # mine",
    "empty list": "# mine\nrelay_route: []  # none yet\n\n# next\nrelay_heal: false\n",
    "no value": "relay_route:  # mine\nrelay_heal: false\n",
    "null": "relay_route: ~\n",
    "block": "relay_route:\n    # the old one\n    - '*=old'   # mine\n\n# next\nrelay_heal: false\n",
    "dashes at the margin": "relay_route:\n- x=old\n",
    "flow": 'relay_route: [\n  "*=old",  # mine\n]\n',
    "one bare entry": "relay_route: x=old  # mine\n",
    "after a list": "relay_channel:\n  - name=a kind=generic  # mine\n# the end\n",
    "after an empty key": "relay_price:\n# the end\n",
    "after folded text": "relay_channel:\n  - >-\n    name=a\n    kind=generic\n",
    "markers": "---\nrelay_heal: false\n...\n",
    "only a marker": "---\n",
    "indented": "  relay_heal: false\n",
    "json": '{"relay_heal": false}',
    "json with a list": '{"relay_route": []}',
    "chinese": "# 我的设置 🙂\nrelay_route:\n  - x=old\n",
}


@pytest.mark.parametrize("text", SAVED.values(), ids=SAVED)
@pytest.mark.parametrize(("encoding", "line_end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_entries_go_first_or_last_and_the_rest_stays(tmp_path, text, encoding, line_end):
    path = tmp_path / "mitm.conf"
    path.write_bytes(text.replace("\n", line_end).encode(encoding))
    file = YamlFile(path)
    before = file.document
    file.extend("relay_route", ["z=gw"])
    file.extend("relay_route", NEW, first=True)
    file.write()
    old = before.get("relay_route") or []
    routes = [*NEW, *([old] if isinstance(old, str) else old), "z=gw"]
    assert YamlFile(path).document == before | {"relay_route": routes}
    written = path.read_bytes().decode(encoding)
    assert all(line[line.index("#") :] in written for line in text.splitlines() if "#" in line)
    if "\n" in text:
        assert written.count("\n") == written.count(line_end)


def test_mappings_merge_in_block_and_flow_form(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("models:\n  a: {context: 1}  # mine\n  b:\n    drop:\n      - x\n  c:\n\n# last\ntitle: T\n")
    file = YamlFile(path)
    models = {"a": {"api": "chat"}, "b": {"drop": ["y"], "context": 2}, "c": {"context": 3}, "1.5": {"title": "no"}}
    file.update({"models": models})
    assert file.text.splitlines() == [
        "models:",
        "  a: {api: chat, context: 1}  # mine",
        "  b:",
        "    drop: [y]",
        "    context: 2",
        "  c: {context: 3}",
        '  "1.5": {title: no}',
        "",
        "# last",
        "title: T",
    ]


def test_an_edit_that_an_anchor_would_spread_is_refused(tmp_path):
    path = tmp_path / "mine.yaml"
    path.write_text("models:\n  a: &same {context: 1}\n  b: *same\n")
    with pytest.raises(SettingError, match="edited by hand"):
        YamlFile(path).update({"models": {"a": {"context": 2}}})


def test_an_edit_that_makes_a_profile_invalid_names_the_users_file(home):
    edit = SettingsEdit(load_settings(None, [f"relay_home={home}"]), "gw")
    edit.profile.update({"extends": "no-such-profile"})
    with pytest.raises(SettingError) as raised:
        edit.router()
    assert str(raised.value).startswith(f"{home / 'profiles' / 'gw.yaml'}, line 1: extends: unknown profile")


def test_an_edit_that_makes_the_settings_invalid_names_the_users_file(home):
    edit = SettingsEdit(load_settings(None, [f"relay_home={home}"]), "gw")
    edit.conf.update({"relay_heal": "perhaps"})
    with pytest.raises(SettingError) as raised:
        edit.router()
    assert str(raised.value) == f"relay_heal in {home / 'mitm.conf'} must be true or false"
