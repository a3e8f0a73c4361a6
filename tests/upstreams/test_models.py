"""What Codex's catalog says of routed models, from a small stand-in for its own."""

import pytest

from relaycore.codex.catalog import with_routed_models
from relaycore.config import price_list
from relaycore.config.models import RoutedModels
from relaycore.config.price_list import ContextWindowCache
from relaycore.config.settings import load_settings
from relaycore.debug.rescue.upstream import ProviderResolver
from tests.harness import DEAD_END

GPT = {"slug": "gpt-5.5", "visibility": "list", "context_window": 272_000, "comp_hash": "1"}
GPT["input_modalities"] = ["text", "image"]


def catalog(home, *routes):
    flags = [f"relay_home={home}", f"relay_channel=name=gw kind=generic url={DEAD_END}"]
    routed = RoutedModels.of(load_settings(flags=[*flags, *(f"relay_route={route}" for route in routes)]))
    return {one["slug"]: one for one in with_routed_models([GPT], routed, as_default=False)["models"]}


def test_a_model_that_nothing_describes_gets_a_cautious_entry(tmp_path):
    entries = catalog(tmp_path, "mine=gw", "gpt-5.5=gw:other", "gpt-7=gw")
    assert {name: entries[name]["context_window"] for name in ("mine", "gpt-5.5", "gpt-7")} == {
        "mine": 128_000,
        "gpt-5.5": 128_000,
        "gpt-7": 128_000,
    }
    assert not any("comp_hash" in entry for entry in entries.values())


def test_one_of_codexs_own_keeps_its_entry_under_any_name(tmp_path):
    entries = catalog(tmp_path, "work=gw:openai/gpt-5.5-high", "*=gw")
    assert [(entries[name]["context_window"], entries[name]["comp_hash"]) for name in ("work", "gpt-5.5")] == [
        (272_000, "1")
    ] * 2


def routed_model(home, kind, model):
    flags = [f"relay_home={home}", f"relay_channel=name=up kind={kind} url={DEAD_END}", f"relay_route=m=up:{model}"]
    return RoutedModels.of(load_settings(flags=flags)).get("m")


@pytest.mark.parametrize(
    ("kind", "model", "context"),
    [
        ("anthropic", "claude-sonnet-5-5", 1_000_000),
        ("anthropic", "claude-haiku-4-5", 200_000),
        ("opencode-go", "kimi-k3", 1_048_576),
        ("generic", "anthropic/claude-opus-5-5", 1_000_000),
        ("generic", "kimi-k3", 128_000),
        ("ollama", "claude-sonnet-5-5", 32_768),
        ("openai", "gpt-5.5", None),
    ],
)
def test_a_hosted_model_has_its_listed_size_and_a_local_one_has_not(tmp_path, kind, model, context):
    assert routed_model(tmp_path, kind, model).context == context


@pytest.mark.parametrize("kind", ["anthropic", "glm", "kimi", "minimax", "xai"])
def test_every_model_that_a_vendors_profile_names_has_a_size(tmp_path, kind):
    settings = load_settings(flags=[f"relay_home={tmp_path}", f"relay_channel=name=up kind={kind} url={DEAD_END}"])
    assert [one.slug for one in RoutedModels.of(settings).listed() if one.context_is_assumed] == []


def test_a_rescued_thread_is_fitted_to_the_listed_size(tmp_path):
    settings = load_settings(flags=[f"relay_home={tmp_path}", f"relay_channel=name=up kind=xai url={DEAD_END}"])
    assert ProviderResolver(settings, tmp_path).target("grok-4.7", "").profile.context == 500_000


def test_a_profiles_size_wins(tmp_path):
    (tmp_path / "profiles").mkdir()
    (tmp_path / "profiles/anthropic.yaml").write_text("context: 50000\n")
    assert routed_model(tmp_path, "anthropic", "claude-sonnet-5-5").context == 50_000


@pytest.mark.parametrize("stored", ["", "[]", '{"edition": [1], "sizes": {}}'])
def test_a_size_is_looked_up_once_whatever_the_cache_held(tmp_path, monkeypatch, stored):
    (tmp_path / "sizes.json").write_text(stored)
    first = routed_model(tmp_path, "xai", "grok-4.7")
    monkeypatch.delattr(price_list, "context_size")
    assert routed_model(tmp_path, "xai", "grok-4.7").context == 500_000
    assert ContextWindowCache(tmp_path).known(first.destinations[0]) == 500_000
