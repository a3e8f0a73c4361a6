"""Any mix of damage, in any pieces: the same items or a clear failure, and never a wrong call."""

import json
import random

import pytest

from tests.answer import damage
from tests.answer.streams import called, frames, gist, read_with_sdk, said, scripted, sound, thought, through

WORDS = ["Hello", " the", " 鹈鹕", " 🦩", "\n\n", "\t", " a<b", ' "q"', " {x}", "\\", " data:", " [DONE]", "!"]
TANGLED = [2686, 3958, 6639, 8395, 20629, 21484, 23606, 23658]
"""Seeds whose mix makes two items hard to tell apart."""
GROUPS = (damage.TELLINGS, damage.NAMES, damage.IDS, damage.INDEXES, damage.FINALS, damage.NUMBERS)


def some_items(chance):
    def text():
        return f"{chance.getrandbits(20):x}" + "".join(chance.choices(WORDS, k=chance.randrange(1, 7))) + " end."

    def call():
        return called(json.dumps({"cmd": text()}, separators=(",", ":"), ensure_ascii=False))

    first = chance.choice([[], [thought(text())], [thought("", text(), text(), encrypted_content="gAAAA")]])
    makers = chance.choices([lambda: said(text()), call, call, lambda: scripted(text())], k=chance.randrange(1, 4))
    return [*first, *(make() for make in makers)]


def in_pieces(data, chance):
    cuts = sorted(chance.sample(range(len(data)), min(len(data), chance.choice([0, 3, 60]))))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]


def keeps_every_item(kinds):
    """Some mixes leave no way to know what was sent."""
    has_no_clue = kinds & damage.IDS.keys() and kinds & {"no indexes", "all indexes 0"}
    if has_no_clue and kinds & {"openings at once", "no openings"}:
        return False
    lacks_names = kinds & {"no openings", "nameless openings"} and kinds & {"no closings", "no item closings"}
    return not ((lacks_names or "only the final output" in kinds) and kinds & damage.FINALS.keys())


def damaged(seed):
    chance = random.Random(seed)
    items = some_items(chance)
    while True:
        chosen = [chance.choice(list(group.items())) for group in GROUPS if chance.random() < 0.4]
        chosen += [pair for pair in damage.ANY.items() if chance.random() < 0.15]
        kinds = {name for name, _ in chosen}
        if keeps_every_item(kinds):
            break
    events = sound(*items, size=chance.choice([1, 4, 9, 500]))
    for _, harm in chosen:
        events = harm(events, chance)
    framing = chance.choice(list(damage.FRAMINGS))
    return chance, items, damage.FRAMINGS[framing](events).encode(), kinds | {framing}


def check_damaged(seed):
    chance, items, data, kinds = damaged(seed)
    reader = through(in_pieces(data, chance), chance.choice(["openai", "generic", "deepseek"]))
    assert reader.failure is None, kinds
    assert gist(read_with_sdk(reader.sent, deltas_agree=False)) == gist(items), kinds


def check_cut(seed):
    chance, items, data, kinds = damaged(seed)
    cut = data[: chance.randrange(data.rindex(b"output_tokens" if b"output_tokens" in data else b"}"))]
    if "doubled events" in kinds:
        cut = cut[: len(cut) // 3]
    reader = through(in_pieces(cut, chance), chance.choice(["openai", "generic"]))
    calls = [one for one in gist(read_with_sdk(reader.sent, deltas_agree=False)) if one[0] in ("run", "exec")]
    assert reader.failure.error.message.startswith("relaycore: the upstream"), kinds
    assert calls == [one for one in gist(items) if one[0] in ("run", "exec")][: len(calls)], kinds


@pytest.mark.parametrize("batch", range(4))
def test_a_damaged_stream_gives_the_same_items(batch):
    for seed in [*range(batch, 320, 4), *TANGLED[batch::4]]:
        check_damaged(seed)


def test_a_damaged_stream_that_is_cut_fails_and_releases_only_whole_calls():
    for seed in range(120):
        check_cut(seed)


@pytest.mark.parametrize("seed", range(20))
def test_a_sound_stream_passes_byte_for_byte(seed):
    chance = random.Random(seed)
    data = b"".join(frames(sound(*some_items(chance), size=chance.choice([1, 4, 500]))))
    data = data.replace(b"\n", chance.choice([b"\n", b"\r\n"]))
    reader = through(in_pieces(data, chance))
    assert reader.sent == data
    assert reader.repairs == {}
    assert reader.has_upstream_id is True
