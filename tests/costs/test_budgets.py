"""Budgets, in process. Every answer costs one dollar."""

import asyncio
import json
import re
import shlex
import time
from contextlib import closing

import pytest

from relaycore.config.settings import load_settings
from relaycore.core.wire.errors import RelayError, SettingError
from relaycore.proxy.turn import Engine
from relaycore.proxy.turn.spending import spending_of
from relaycore.records.journal import Journal
from relaycore.setup.doctor import check_budgets
from relaycore.sim import Reply, Server
from tests.answer.forms import forms_of
from tests.build import FLASH, request, user
from tests.costs.upstreams import responses
from tests.harness import DEAD_END, Relay, channels, events_of
from tests.healing.in_process import notices_in, run_turn
from tests.healing.upstreams import error

PRICE = "relay_price=model=paid* input=1 output=0 currency=USD"
ROUTES = [
    f"relay_channel=name=c kind=generic url={DEAD_END}/c",
    f"relay_channel=name=d kind=generic url={DEAD_END}/d",
    f"relay_channel=name=home kind=ollama url={DEAD_END}/home",
    "relay_route=either=c:paid,d:paid",
    "relay_route=or-local=c:paid,home:small",
    "relay_route=x=d:paid2",
    "relay_route=*=c",
]


@pytest.fixture(autouse=True)
def today(monkeypatch):
    days = ["2030-01-30"]
    for module in ("records.journal", "proxy.turn.spending"):
        monkeypatch.setattr(f"relaycore.{module}.local_day", lambda _: days[-1])
    return days


@pytest.fixture
def start(tmp_path):
    def start(budget="", *more, price=PRICE):
        given = [price, budget and f"relay_budget=currency=USD {budget}", *more]
        flags = [f"relay_home={tmp_path}", "relay_session_log=false", *channels(), *ROUTES, *filter(None, given)]
        return Engine(load_settings(None, flags), {})

    return start


def ask(engine, model="paid", thread="t", upstream=lambda _: responses(), text="go", **labels):
    """Run a turn, and store it as the recorder does."""
    metadata = {"x-codex-turn-metadata": json.dumps(labels)}
    body = request([user(text)], model, stream=True, client_metadata=metadata)
    exchange = asyncio.run(run_turn(engine, upstream, body, thread))
    spending = spending_of(
        engine.settings.prices, exchange.turn, exchange.record.entry.parent_thread, exchange.record.requests
    )
    with closing(Journal(engine.settings.home)) as journal:
        journal.add(exchange.record.entry, spending=spending)
    return exchange


def refusal(engine, model="paid", **arguments):
    with pytest.raises(RelayError) as caught:
        ask(engine, model, upstream=lambda _: pytest.fail("a request was sent"), **arguments)
    return str(caught.value)


def test_a_spent_budget_stops_the_next_request_and_its_advice_works(start):
    engine = start("limit=2 per=day")
    ask(engine), ask(engine, thread="other")
    words = refusal(engine)
    assert "The budget for today is spent: 2.0000 USD of 2 USD" in words
    assert ask(start("", shlex.split(words.splitlines()[-1])[1])).is_answered


def test_it_counts_what_was_spent_before_it_was_set_and_by_other_relays(start):
    first, second = start("limit=2 per=month"), start()
    ask(first), ask(second)
    assert "this month is spent" in refusal(first)


def test_a_turn_is_counted_before_its_row_is_written(start):
    engine = start("limit=1 per=day")
    asyncio.run(run_turn(engine, lambda _: responses(), request("U", "paid")))
    assert "is spent" in refusal(engine)


def test_it_outlives_the_rows_of_its_turns(start, tmp_path, monkeypatch):
    ask(start())
    monkeypatch.setattr("relaycore.records.journal.RETENTION_SECONDS", -60)
    with closing(Journal(tmp_path)) as journal:
        journal.clean_up()
        assert journal.entries() == []
    assert "this thread is spent" in refusal(start("limit=1 per=thread"))


@pytest.mark.parametrize(("per", "still", "anew"), [("day", "01-30", "01-31"), ("month", "01-31", "02-01")])
def test_a_new_period_starts_anew(start, today, per, still, anew):
    ask(engine := start(f"limit=1 per={per}"))
    today.append(f"2030-{still}")
    refusal(engine)
    today.append(f"2030-{anew}")
    assert ask(engine).is_answered


@pytest.mark.parametrize("scope", ["per=thread", "per=day model=paid", "per=day channel=c"])
def test_what_it_does_not_cover_goes_on(start, scope):
    engine = start(f"limit=1 {scope}")
    ask(engine)
    refusal(engine)
    assert ask(engine, "x", thread="other").is_answered


def test_sub_agents_and_side_jobs_count_toward_their_thread(start):
    engine = start("limit=5 per=thread")
    ask(engine, text="Please paint the whole fence green")
    ask(engine, thread="child", parent_thread_id="t")
    ask(engine, thread="grandchild", parent_thread_id="child")
    ask(
        engine,
        thread="title",
        text="Name it.\n\nTask:\nPlease paint the whole fence green",
        thread_source="thread_title",
    )
    ask(engine, request_kind="memory")
    assert "5.0000 USD" in refusal(engine)
    assert "5.0000 USD" in refusal(engine, thread="new child", parent_thread_id="grandchild")


@pytest.mark.parametrize(("scope", "model", "channel"), [("channel=c", "either", "d"), ("", "or-local", "home")])
def test_the_next_target_answers_and_the_thread_returns_when_the_limit_is_raised(start, scope, model, channel):
    ask(engine := start(f"limit=1 per=day {scope}"), model)
    moved = ask(engine, model)
    assert moved.record.entry.channel == channel
    assert "has spent its budget" in notices_in(moved)[0]
    raised = Engine(start(f"limit=9 per=day {scope}").settings, {}, engine)
    assert ask(raised, model).record.entry.channel == "c"


def test_no_failover_goes_to_a_target_whose_budget_is_spent(start):
    exchange = ask(start("limit=0 per=day channel=d"), "either", upstream=lambda _: error("Insufficient Balance", 402))
    assert not any("/d/" in one.path for one in exchange.sent)


def test_a_retry_within_a_turn_is_not_sent(start):
    exchange = ask(start("limit=1 per=day"), upstream=lambda _: responses(text=""))
    assert len(exchange.sent) == 1
    assert exchange.record.ending == "refused"
    assert b"is spent: 1.0000 USD" in exchange.got.content
    assert b"invalid_prompt" in exchange.got.content


@pytest.mark.slow
def test_a_stream_that_is_open_ends_in_the_same_words(tmp_path):
    def slow_and_empty(_):
        def chunks():
            opening, ending = responses(text="").chunks
            yield opening
            time.sleep(6)  # The relay holds its status back for five seconds.
            yield ending

        return Reply(200, chunks())

    with Server(slow_and_empty) as server:
        settings = [*channels(openai=server.url), PRICE, "relay_budget=limit=1 currency=USD per=thread"]
        with Relay(tmp_path, [*settings, "relay_retry_seconds=5"]) as relay:
            answer = relay.post(request("U", "paid", stream=True), headers={"originator": "codex_exec"})
            (entry,) = relay.entries()
    assert "is spent: 1.0000 USD" in events_of(answer)[-1]["response"]["error"]["message"]
    assert events_of(answer)[-1]["response"]["error"]["code"] == "invalid_prompt"
    assert len(entry.charges) == len(server.requests) == 1


def test_a_retry_within_a_turn_goes_to_the_next_target(start):
    def upstream(seen):
        return responses(text="" if "/c/" in seen.path else "Done.")

    exchange = ask(start("limit=1 per=day channel=c"), "either", upstream=upstream)
    assert [one.destination.channel.name for one in exchange.record.requests] == ["c", "d"]


@pytest.mark.parametrize(("limit", "requests"), [(1, 1), (9, 2)])
def test_a_confirmation_is_sent_only_within_the_budget(start, limit, requests):
    written = "Let me see.\n" + forms_of("shell", {"cmd": "ls"})["Hermes"]
    assert len(ask(start(f"limit={limit} per=day"), upstream=lambda _: responses(text=written)).sent) == requests


def test_the_user_is_warned_once_at_80_percent(start):
    told = [notices_in(ask(start("limit=10 per=day"), thread=f"t{number}")) for number in range(9)]
    assert [len(one) for one in told] == [0] * 7 + [1, 0]
    assert "80% spent: 8.0000 USD of 10 USD" in told[7][0]


def test_a_model_with_no_price_is_refused_with_the_line_to_add(start, tmp_path):
    words = refusal(start("limit=1 per=day", price=""), "unlisted")
    assert str(tmp_path / "mitm.conf") in words
    (tmp_path / "mitm.conf").write_text(re.sub("=N", "=1", words.splitlines()[-1]))
    assert ask(start("limit=1 per=day", price=""), "unlisted").is_answered


def test_a_price_in_another_currency_is_refused(start):
    words = refusal(start("", "relay_budget=limit=9 currency=cny per=day"), FLASH)
    assert f"A budget in CNY covers c:{FLASH}, and its price is in USD" in words
    assert "currency=CNY" in words.splitlines()[-1]


def test_doctor_names_the_models_that_a_budget_would_refuse(start):
    assert list(check_budgets(start("limit=1 per=day").settings)) == []
    (check,) = check_budgets(start("limit=1 per=day model=x", price="").settings)
    assert "model=paid2 channel=d input=N" in check.detail


def test_nothing_is_sent_while_the_count_cannot_be_read(start, tmp_path):
    (tmp_path / "turns.db").write_bytes(b"not a database" * 99)
    assert "cannot keep count" in refusal(start("limit=1 per=day"))


def test_without_a_budget_a_turn_reads_no_price_and_no_journal(start, tmp_path, monkeypatch):
    monkeypatch.setattr("relaycore.config.costs.listing_of", lambda _: pytest.fail("the list was read"))
    assert asyncio.run(run_turn(start(), lambda _: responses(), request("U", FLASH))).is_answered
    assert not (tmp_path / "turns.db").exists()


@pytest.mark.parametrize(
    ("entry", "words"),
    [
        ("limit=5 currency=USD", "per= is missing"),
        ("limit=$5 currency=USD per=day", "as digits"),
        ("limit=-5 currency=USD per=day", "as digits"),
        ("limit=5,50 currency=EUR per=day", "decimal point"),
        ("limit=5 currency=$ per=day", "as a code"),
        ("limit=5 currency=USD per=week", "per=month"),
        ("limt=5 currency=USD per=day", "unknown field limt"),
        ("limit=5 currency=USD per=day channel=deepsek", "deepseek"),
        ("limit=5 currency=USD per=day model=a,b", "an entry for each"),
        ("5 USD", "write it as limit="),
    ],
)
def test_a_mistyped_entry_is_named(tmp_path, entry, words):
    with pytest.raises(SettingError, match=f"relay_budget.*{words}"):
        load_settings(None, [f"relay_home={tmp_path}", f"relay_budget={entry}"])
