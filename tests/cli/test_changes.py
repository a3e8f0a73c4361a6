"""Whatever way a configuration is written, changing it gives the right values and undoing that the same bytes."""

import tomllib
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from relaycore.codex import toml_files
from relaycore.codex.configuration import layered
from relaycore.codex.toml_files import BOM, ConfigChange, Layout, parse

PATH, SECRET = Path("config.toml"), "sk-0123456789abcdef"
VALUES = {
    ("openai_base_url",): "http://relay/v1",
    ("model_catalog_json",): 'C:\\鹈鹕 "x"\\catalog.json',
    ("model_providers", "a.b", "base_url"): "http://relay/via/a",
    ("model_providers", "relaycore", "name"): "relaycore",
    ("model_providers", "relaycore", "requires_openai_auth"): True,
}
TOP = ["# Mine.", "", "model = 'x'  # why", 'openai_base_url="""http://old"""', "tui.a = 1", "  notify = [\n 'a',\n]"]
PROVIDERS = [
    ("", ""),
    (f'model_providers."a.b".base_url = "http://a"\nmodel_providers."a.b".token = "{SECRET}"', ""),
    (f'model_providers = {{ "a.b" = {{ base_url = "http://a", token = "{SECRET}" }} }}', ""),
    ("", f'[model_providers]\n"a.b" = {{token="{SECRET}"}}'),
    ("", f'[model_providers."a.b"] # Theirs.\n\tbase_url = \'http://a\' # Old.\n\ttoken = "{SECRET}"'),
    ("", '[model_providers."a.b".http_headers]\nx = "y"'),
    ("", f'[model_providers."a.b"]\ntoken = "{SECRET}"\n[other]\n[model_providers."a.b".http_headers]\nx = "y"'),
    ("", "[model_providers]"),
    ('model_providers.y = { name = "y" }', ""),
    ('model_providers."a.b" = { name = "y" }', ""),
    ('model_providers."a.b".name = "y"', ""),
    ("", '[model_providers]\n"a.b".name = "a"\ny.name = "y"\n"a.b".base_url = "http://a"'),
]
TABLES = ['[projects."/a"]\ntrust_level = "trusted"', "[[skills]]\nname = 'a'", "\n# End.", "[model_providers.z]"]


@st.composite
def configurations(draw):
    on_top, table = draw(st.sampled_from(PROVIDERS))
    top = draw(st.permutations([on_top, *draw(st.lists(st.sampled_from(TOP), unique=True))]))
    tables = draw(st.lists(st.sampled_from(TABLES[:3] if on_top else TABLES), unique=True))
    text = "\n".join([*top, *draw(st.permutations([table, *tables]))]).strip("\n") + draw(st.sampled_from(["", "\n"]))
    return draw(st.sampled_from(["", BOM])) + text.replace("\n", "\r\n", draw(st.sampled_from([0, -1, 1])))


def nested(key, value):
    return {key[0]: nested(key[1:], value)} if key else value


@given(configurations())
def test_a_change_is_exact_and_so_is_undoing_it(original):
    listed = [
        ConfigChange(key, value, toml_files.written_at(parse(original, PATH), key)) for key, value in VALUES.items()
    ]
    text = toml_files.applied(original, PATH, listed)
    expected = layered(tomllib.loads(original.removeprefix(BOM)), *(nested(*one) for one in VALUES.items()))
    assert tomllib.loads(text.removeprefix(BOM)) == expected
    undone = toml_files.undone(text, PATH, listed)
    layout = Layout.between(undone, original)
    assert layout.restored(undone) == original
    assert SECRET not in repr([listed, layout])
