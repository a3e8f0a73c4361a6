"""Text becomes a call only on the model's own word: the turn's loop, against strict simulators of each protocol."""

import asyncio
import base64
import html
import json
from contextlib import asynccontextmanager
from dataclasses import replace
from urllib.parse import quote

import pytest

from relaycore.core.answer.markup import may_hold_markup
from relaycore.core.wire.ciphertext import make_envelope
from relaycore.debug.tools.report import attempts_report, misses
from relaycore.proxy.turn import Engine, TurnRunner, experiments
from relaycore.proxy.turn.experiments import QUESTION
from relaycore.proxy.turn.ports import Collector, IncomingRequest, UpstreamReply
from relaycore.sim import ChatSimulator, DeepSeek, GenericSimulator, MessagesSimulator, Reply, Say, ScriptedCall
from tests.answer.forms import forms_of
from tests.answer.streams import BODY, gist, read_with_sdk
from tests.build import CAPTURES, FLASH, call, output, reasoning, user
from tests.harness import events_of
from tests.healing.in_process import InProcess
from tests.healing.upstreams import error, inside_200

ARGUMENTS = {"cmd": "touch it", "tty": True}
FORMS = forms_of("run", ARGUMENTS)
HERMES, REAL = FORMS["Hermes"], ScriptedCall("run", ARGUMENTS)
RAN = ("run", '{"cmd":"touch it","tty":true}')
SHOWN = f"Bitte nicht ausführen:\n{HERMES}"
UPSTREAMS = {
    "generic": ("generic", GenericSimulator, "Hermes"),
    "chat": ("generic api=chat", ChatSimulator, "Hermes"),
    "claude": ("generic api=messages", MessagesSimulator, "MiniMax"),
    "deepseek": ("deepseek", DeepSeek, "DSML"),
    "deepseek, chat": ("deepseek api=chat", lambda script: DeepSeek(script, api="chat"), "DSML"),
    "deepseek, messages": ("deepseek api=messages", lambda script: DeepSeek(script, api="messages"), "DSML"),
}


@pytest.fixture(scope="module")
def relays(tmp_path_factory):
    made = {}

    def relay(name):
        if name not in made:
            made[name] = relay = InProcess(tmp_path_factory.mktemp("relay"), f"{UPSTREAMS[name][0]} key_env=K")
            relay.engine = Engine(relay.engine.settings, {"K": "sk-0123456789abcdef"})
        return made[name]

    return relay


@pytest.fixture
def ask(relays):
    def ask(*answers, upstream="generic", **fields):
        """The model gives these answers in turn: a text, a `Say` or a raw `Reply`."""
        waiting = [Say(one) if isinstance(one, str) else one for one in answers]
        simulator = UPSTREAMS[upstream][1](lambda _: waiting.pop(0))

        def answer(request):
            return waiting.pop(0) if isinstance(waiting[0], Reply) else simulator(request)

        return relays(upstream).ask(BODY | {"model": FLASH} | fields, answer, is_codex=False)

    return ask


def spoken(exchange):
    return [one for one in gist(read_with_sdk(bytes(exchange.got.content), False)) if one[0] != "reasoning"]


def last_response(exchange):
    return events_of(exchange.got.content.decode())[-1]["response"]


@pytest.mark.parametrize("upstream", UPSTREAMS)
def test_markup_alone_runs_with_no_question(ask, upstream):
    exchange = ask(FORMS[UPSTREAMS[upstream][2]], upstream=upstream)
    assert spoken(exchange) == [RAN]
    assert len(exchange.sent) == 1


@pytest.mark.parametrize("upstream", UPSTREAMS)
@pytest.mark.parametrize("is_real", [True, False])
def test_the_same_call_alone_confirms(ask, upstream, is_real):
    form = FORMS[UPSTREAMS[upstream][2]]
    reply = Say(calls=[REAL], reasoning="A secret.") if is_real else Say(form, reasoning="A secret.")
    history = [user(), reasoning(), call(name="run"), output()]
    exchange = ask(f"On it.\n{form}", reply, upstream=upstream, input=history, reasoning={"effort": "high"})
    *_, first, question = exchange.sent
    assert spoken(exchange) == [("message", "On it.\n"), RAN]
    assert question.prompt.startswith(first.prompt)
    assert question.prompt.index("On it.") < question.prompt.index(QUESTION)
    assert question.headers == first.headers
    assert b"A secret." not in exchange.got.content


def test_claude_is_asked_with_its_signed_thinking(ask):
    exchange = ask(SHOWN, "no", upstream="claude", reasoning={"effort": "high"})
    assert exchange.sent[-1].status == 200
    assert exchange.sent[-1].body["messages"][-2]["content"][0]["signature"].startswith("sig-")


def cut_reply():
    events = [{"type": "response.created", "response": {"id": "r"}}]
    item = {"type": "function_call", "id": "f", "call_id": "c", "name": "run", "arguments": json.dumps(ARGUMENTS)}
    events.append({"type": "response.output_item.done", "output_index": 0, "item": item})
    return Reply(200, [f"data: {json.dumps(event)}\n\n".encode() for event in events])


REFUSALS = {
    "no": "no",
    "yes": "Yes.",
    "nothing": "",
    "the call with prose": f"I will not run\n{HERMES}",
    "prose after it": f"{HERMES}\nis not mine.",
    "a real call with prose": Say("Fine.", [REAL]),
    "the call in a fence": f"```\n{HERMES}\n```",
    "the call in thinking": f"<think>{HERMES}</think>",
    "the call in open thinking": f"<think>{HERMES}",
    "the call in reasoning": Say(reasoning=HERMES),
    "other arguments": Say(calls=[ScriptedCall("run", ARGUMENTS | {"cmd": "touch it "})]),
    "fewer arguments": Say(calls=[ScriptedCall("run", {"cmd": "touch it"})]),
    "another tool": Say(calls=[ScriptedCall("exec", ARGUMENTS)]),
    "one call more": Say(calls=[REAL, ScriptedCall("run", {"cmd": "ls"})]),
    "the call twice": Say(calls=[REAL, REAL]),
    "an error": error("overloaded", 529),
    "an overflow": error("This model's maximum context length is 9 tokens.", code="context_length_exceeded"),
    "an error in a 200": inside_200("no"),
    "a cut": cut_reply(),
}


@pytest.mark.parametrize("reply", REFUSALS.values(), ids=REFUSALS)
def test_any_other_reply_leaves_the_text_as_text(ask, reply):
    exchange = ask(SHOWN, reply)
    assert spoken(exchange) == [("message", SHOWN)]
    assert exchange.record.entry.ending == "completed"
    assert len(exchange.sent) == 2


def test_one_of_two_calls_does_not_confirm_both(ask):
    text = f"{SHOWN}\n{HERMES.replace('touch', 'rm')}"
    assert spoken(ask(text, HERMES)) == [("message", text)]


def test_markup_that_the_model_has_read_needs_its_word(ask):
    history = [user(), call(name="run"), output(text=f"     1\t{HERMES}")]
    assert spoken(ask(HERMES, "no", input=history)) == [("message", HERMES)]
    assert spoken(ask(HERMES, HERMES, input=history)) == [RAN]


def test_markup_after_a_real_call_needs_its_own_word(ask):
    answer = Say(HERMES, [ScriptedCall("run", {"cmd": "ls"})], text_last=True)
    exchange = ask(answer, "no")
    assert [name for name, _ in spoken(exchange)] == ["run", "message"]
    assert exchange.sent[1].status == 200


@pytest.mark.parametrize("answer", [f"<think>{HERMES}", f"<think>So:\n{HERMES}\n</think>", Say(reasoning=HERMES)])
def test_markup_in_thinking_runs_only_once_confirmed(ask, answer):
    assert RAN not in spoken(ask(answer, "no"))
    assert spoken(ask(answer, Say(calls=[REAL])))[-1] == RAN


@pytest.mark.parametrize("choice", ["required", {"type": "function", "name": "run"}])
def test_the_model_is_free_to_say_no(ask, choice):
    assert ask(SHOWN, "no", tool_choice=choice).sent[1].body["tool_choice"] == "auto"


def test_the_question_is_billed_but_does_not_fill_the_context(ask):
    history = [user("word " * 9000)]
    plain, asked = (ask(*answers, upstream="chat", input=history) for answers in (["Hi."], [SHOWN, "no"]))
    one, both = last_response(plain)["usage"], last_response(asked)["usage"]
    assert both["total_tokens"] == one["total_tokens"]
    assert both["input_tokens"] > 2 * one["input_tokens"]
    assert both["input_tokens_details"]["cached_tokens"] == one["input_tokens"]
    assert asked.record.entry.input_tokens == both["input_tokens"]
    assert asked.record.entry.output_tokens == 2 * one["output_tokens"]

    later = ask("Hi.", upstream="chat", input=[*history, user("more " * 9000)]).record.entry
    later = replace(later, cached_tokens=one["input_tokens"])
    assert not list(misses([asked.record.entry, later]))


@pytest.mark.parametrize(("reply", "result"), [(HERMES, ": confirmed"), ("no", ": not confirmed")])
def test_the_journal_tells_of_the_question(ask, reply, result):
    assert f"is a call{result}" in list(attempts_report(ask(SHOWN, reply).record.entry.attempts))[-1].text


@pytest.mark.parametrize("upstream", ["generic", "chat", "claude"])
@pytest.mark.parametrize(("reply", "last"), [(HERMES, "function_call"), ("no", "message")])
def test_a_client_that_does_not_stream_gets_the_settled_answer(ask, upstream, reply, last):
    exchange = ask(SHOWN, reply, upstream=upstream, stream=False)
    document = json.loads(exchange.got.content)
    assert document["output"][-1]["type"] == last
    assert document["usage"]["input_tokens"] == exchange.record.entry.input_tokens


class SilentAfterOne:
    """A transport that gives one answer, and then never another."""

    def __init__(self, text):
        self.text, self.posts = text, []

    @asynccontextmanager
    async def send(self, post):
        self.posts.append(post)
        if len(self.posts) > 1:
            await asyncio.Event().wait()

        async def chunks():
            item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": self.text}]}
            yield json.dumps({"id": "r", "status": "completed", "output": [item]}).encode()

        yield UpstreamReply(200, (), chunks())


def run_with(engine, transport, replay=None, edit=None):
    async def serve():
        with TurnRunner(engine, IncomingRequest({"idempotency-key": "1"}, json.dumps(BODY).encode()), replay) as runner:
            await runner.prepare()
            if edit:
                runner.edit(runner.turn.attempts[0].post._replace(content=edit))
            await runner.run(transport, got := Collector())
        return gist(read_with_sdk(bytes(got.content)))

    return asyncio.run(serve())


def test_a_reply_that_never_comes_leaves_the_text(relays, monkeypatch):
    monkeypatch.setattr(experiments, "_PATIENCE_SECONDS", 0.01)
    transport = SilentAfterOne(SHOWN)
    assert run_with(relays("generic").engine, transport) == [("message", SHOWN)]
    assert "idempotency-key" not in transport.posts[1].headers


def test_a_replay_asks_nothing_and_runs_nothing(relays):
    transport = SilentAfterOne(SHOWN)
    assert run_with(relays("generic").engine, transport, replay="client") == [("message", SHOWN)]
    assert len(transport.posts) == 1


@pytest.mark.parametrize(("added", "expected"), [(HERMES, ("message", HERMES)), ("Be brief.", RAN)])
def test_an_edited_request_is_judged_as_it_was_sent(relays, added, expected):
    transport, edit = SilentAfterOne(HERMES), json.dumps(BODY | {"instructions": added}).encode()
    assert run_with(relays("generic").engine, transport, edit=edit) == [expected]
    assert len(transport.posts) == 1


def each_character(template):
    return lambda text: "".join(template.format(ord(one)) for one in text)


SPELLINGS = {
    "plain": str,
    "JSON": json.dumps,
    "JSON thrice": lambda text: json.dumps(json.dumps(json.dumps(text))),
    "unicode escapes": each_character("\\u{:04x}"),
    "unicode escapes in JSON": lambda text: json.dumps(each_character("\\u{:04X}")(text)),
    "entities": html.escape,
    "entities twice": lambda text: html.escape(each_character("&#x{:x};")(text)),
    "percent": quote,
    "all percent, twice": lambda text: quote("".join(f"%{byte:02X}" for byte in text.encode())),
    "full width": lambda text: "".join(chr(ord(one) + 0xFEE0) if "!" <= one <= "~" else one for one in text),
    "spaced": " ".join,
    "upper case": str.upper,
    "zero width": "\u200b".join,
    "tag characters": lambda text: "".join(chr(0xE0000 + ord(one)) if one.isascii() else one for one in text),
    "Cyrillic": lambda text: text.replace("o", "\u043e").replace("a", "\u0430"),
    "coloured": "\x1b[0m".join,
    "numbered": lambda text: "".join(f"{at:6}\t{line}\n" for at, line in enumerate(text.split("\n"))),
    "Base64": lambda text: base64.encodebytes(text.encode()).decode(),
}


def holds_markup(bare_names=(), **fields):
    body = BODY | fields
    return may_hold_markup(body, body, bare_names)


@pytest.mark.parametrize("spell", SPELLINGS.values(), ids=SPELLINGS)
def test_markup_is_found_in_any_spelling(spell):
    missed = [name for name, form in FORMS.items() if not holds_markup(["run"], input=[output(text=spell(form))])]
    assert missed == []


def with_parts(*parts):
    return [{"role": "user", "content": list(parts)}]


PLACES = {
    "a string": {"input": HERMES},
    "a JSON call": {"instructions": FORMS["JSON"]},
    "instructions": {"instructions": HERMES},
    "a description": {"tools": [{"type": "function", "name": "f", "description": HERMES}]},
    "a schema's key": {"tools": [{"type": "function", "name": "f", "parameters": {"properties": {HERMES: {}}}}]},
    "an earlier answer": {"input": [{"role": "assistant", "content": HERMES}]},
    "reasoning": {"input": [reasoning(HERMES)]},
    "arguments": {"input": [call(arguments=json.dumps({"a": HERMES}))]},
    "parts": {"input": with_parts(*({"type": "input_text", "text": one} for one in HERMES))},
    "items": {"input": [item for one in HERMES for item in (call(), output(text=one))]},
    "a response upstream": {"previous_response_id": "resp_1"},
    "a conversation": {"conversation": "conv_1"},
    "a stored prompt": {"prompt": {"id": "pmpt_1"}},
    "a reference": {"input": [{"id": "msg_1"}]},
    "an opaque compaction": {"input": [{"type": "compaction", "encrypted_content": "gAAAAAx"}]},
    "a file": {"input": with_parts({"type": "input_file", "file_id": "file-1"})},
    "an image": {"input": [output(text=[{"type": "input_image", "image_url": "data:,", "text": None}])]},
    "a hosted search": {"input": [{"type": "web_search_call", "id": "ws_1"}]},
}


@pytest.mark.parametrize("fields", PLACES.values(), ids=PLACES)
def test_a_request_that_holds_or_may_hide_markup_is_not_clean(fields):
    assert holds_markup(**fields)


def test_markup_in_the_relays_own_summary_is_found(ask):
    history = [{"type": "compaction", "encrypted_content": make_envelope(HERMES)}, user()]
    assert spoken(ask(HERMES, "no", input=history)) == [("message", HERMES)]


def test_data_that_names_a_tool_may_be_the_source_of_bare_json():
    table = [output(text="tool,cmd\nrun,touch it")]
    assert holds_markup(["run"], input=table)
    assert not holds_markup(input=table)


@pytest.mark.parametrize("text", ["&#" + "9" * 5000, "\\u{ffffff} \\ud800 %ff", "Make tool calls; a < b, words ML."])
def test_other_text_is_clean(text):
    assert not holds_markup(input=[user(text)])


def test_codexs_own_requests_are_clean():
    bodies = [json.loads(path.read_text())["body"] for path in CAPTURES if path.stem.endswith("_first")]
    assert {may_hold_markup(body, body) for body in bodies} == {False}
