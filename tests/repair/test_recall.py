"""What the session log gives back to a history."""

from unittest.mock import Mock

import pytest

from relaycore.proxy.history import marks
from tests.build import PRO, call, history, message, output, reasoning, request, row_of, user
from tests.repair.recalling import Thread

WRITTEN = '{"b": "caf\\u00e9", "a": 1.0}'


@pytest.fixture
def thread(tmp_path):
    with Thread(tmp_path) as opened:
        yield opened


@pytest.mark.parametrize(
    ("written", "returned", "row"),
    [
        (WRITTEN, '{"a":1,"b":"café"}', "U R C1 O1"),
        ("", "{}", "U R C1 O1"),
        ('{"cut": "of', '{"cut": "of', "U R C1 O1"),
        (WRITTEN, '{"a":2,"b":"café"}', "U ph C1 O1"),
    ],
)
def test_reasoning_is_put_back_however_the_client_spells_the_same_arguments(thread, written, returned, row):
    thread.answered(request("U"), [reasoning(), call(arguments=written)])
    assert row_of(thread.sent(request([user(), call(arguments=returned), output()]))) == row


def test_also_from_a_log_that_has_the_call_under_the_models_own_spelling(thread, monkeypatch):
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr(marks, "_normalized_arguments", lambda arguments: arguments)
        thread.answered(request("U"), [reasoning(), call(arguments=WRITTEN)])
    assert row_of(thread.sent(request([user(), call(arguments=WRITTEN), output()]))) == "U R C1 O1"


def test_the_log_is_asked_once_about_each_gap(thread):
    thread.answered(request("U"), [reasoning(), call()])
    thread.sent(request("U C1 O1"))
    thread.answered(request("U C1 O1"), [reasoning(), call("c2")])
    assert row_of(thread.sent(request("U C1 O1 C2 O2"))) == "U R C1 O1 R C2 O2"
    thread.store.log.marks = Mock(return_value={})
    assert row_of(thread.sent(request("U C1 O1 C2 O2 R C3 O3"))) == "U R C1 O1 R C2 O2 R C3 O3"
    thread.store.log.marks.assert_not_called()


def test_a_retry_gets_the_reasoning_of_its_own_answer(thread):
    for thought in ("first", "second"):
        thread.sent(request("U"))
        thread.answered(request("U"), [reasoning(thought), call()])
        assert thread.sent(request("U C1 O1"))[1] == reasoning(thought)


@pytest.mark.parametrize("is_codex", [True, False])
def test_codexs_old_context_stays_behind_a_compaction(thread, is_codex):
    sealed = {"type": "compaction", "encrypted_content": "gAAAAAx"}
    old = [message("developer", text) for text in ("Old base.", "<model_switch>Older base.</model_switch>")]
    aborted = message("developer", "<turn_aborted>Stopped.</turn_aborted>")
    work = [old[0], user("<environment_context>a</environment_context>"), *history("U R C1 O1"), old[1], aborted]
    thread.answered(request([*work, {"type": "compaction_trigger"}]), [sealed])
    later = request([message("developer", "New base."), *history("U"), sealed, user()], PRO)
    sent = thread.sent(later | ({"client_metadata": {}} if is_codex else {}))
    assert row_of(sent) == ("D U R C1 O1 D U" if is_codex else "D D U U R C1 O1 D D U")
    assert aborted in sent


def switch_to(prompt):
    return message("developer", f"<model_switch>\nAnother model goes on.\n\n{prompt}\n</model_switch>")


@pytest.mark.parametrize(
    ("opening", "left"),
    [
        (["Be Pro.", "Be GPT."], [message("developer", "Be Pro.")]),
        (["Be GPT."], [switch_to("Be Pro.")]),
        (
            ["Be GPT. And rhyme.", "Be"],
            [message("developer", "Be GPT. And rhyme."), message("developer", "Be"), switch_to("Be Pro.")],
        ),
    ],
)
def test_of_codexs_base_prompts_the_current_one_stays_and_so_do_the_users(thread, opening, left):
    sealed = {"type": "compaction", "encrypted_content": "gAAAAAx"}
    thread.answered(request([user(), switch_to("Be GPT."), user(), {"type": "compaction_trigger"}]), [sealed])
    later = [*(message("developer", text) for text in opening), user(), sealed, switch_to("Be Pro."), user()]
    sent = thread.sent(request(later, PRO, client_metadata={}))
    assert [item for item in sent if item["role"] == "developer"] == left
