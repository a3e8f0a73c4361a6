import json

import pytest

from relaycore.core.repair.placeholders import NOTICE_HEADING
from relaycore.proxy.turn.overflow import ForcedCompactions, compaction_threshold
from tests.build import capture, history, message, request, user

IMAGE = {"type": "message", "role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}


def from_codex(items, window=0, turn="turn-1", **labels):
    described = {"request_kind": "turn", "turn_id": turn, "window_id": f"thread:{window}", **labels}
    return request(items, client_metadata={"x-codex-turn-metadata": json.dumps(described)})


@pytest.mark.parametrize("name", ["unknown_tool_loop_mcp", "v0162_lite_loop", "compact_remote_then_unknown"])
def test_real_turns_are_asked_to_compact(name):
    assert "compact" in ForcedCompactions().ask_to_compact(capture(name)["body"])


@pytest.mark.parametrize(
    "body",
    [
        request("U A U"),
        request("U A U", client_metadata={"x-codex-turn-metadata": "[]"}),
        from_codex("U A U", turn=["odd"]),
        from_codex("U A U", request_kind="compaction"),
        from_codex("U A U", thread_source="guardian_review"),
        from_codex("D U U"),
        from_codex([user("x" * 500_000)]),
        from_codex([user(), message("assistant", f"{NOTICE_HEADING}Hello."), user()]),
    ],
    ids=["other client", "odd metadata", "odd id", "summary", "review", "first turn", "one paste", "only a notice"],
)
def test_where_compacting_cannot_help_the_overflow_stays_an_error(body):
    assert ForcedCompactions().ask_to_compact(body) is None
    assert compaction_threshold(body, 1000) is None


def test_a_thread_gets_past_an_earlier_paste_that_never_fitted():
    overflows, items = ForcedCompactions(), [user("x" * 500_000), user("Never mind.")]
    assert overflows.ask_to_compact(from_codex(items))
    assert overflows.ask_to_compact(from_codex(items, window=1)) is None


def test_a_client_that_did_not_compact_is_not_asked_again_until_its_next_turn():
    overflows = ForcedCompactions()
    assert overflows.ask_to_compact(from_codex("U A U"))
    assert overflows.ask_to_compact(from_codex("U A U")) is None
    assert overflows.ask_to_compact(from_codex("U A U", turn="turn-2"))


def test_a_turn_that_overflows_after_every_compaction_comes_to_an_end():
    overflows = ForcedCompactions()
    asked = [bool(overflows.ask_to_compact(from_codex("U C1 O1", window))) for window in range(10)]
    assert asked == [True] * 8 + [False] * 2


@pytest.mark.parametrize(
    ("items", "ending"),
    [
        ([*history("U A"), IMAGE], "drop the images of your last message."),
        ([*history("U A"), user("长" * 30_000)], "drop the middle of your last message."),
        ([IMAGE, *history("A U")], "and go on."),
    ],
)
def test_the_user_hears_what_may_never_reach_the_model(items, ending):
    assert ForcedCompactions().ask_to_compact(from_codex(items)).endswith(ending)


def test_an_answer_counts_as_full_from_where_codex_would_have_compacted():
    assert compaction_threshold(from_codex("U A U"), 32_000) == 28_800
    assert compaction_threshold(from_codex("U A U"), None) is None
