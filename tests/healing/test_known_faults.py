"""Histories that upstreams are reported to refuse. Each is refused as it is, and accepted at the first attempt."""

import io
import json
import uuid
from itertools import pairwise

import pytest
from PIL import Image

from relaycore.core.repair import RepairCache, images, repair
from relaycore.core.repair.examples import PIXEL, image, user_with
from relaycore.sim import DeepSeek, OpenAI, Reply, Request, Say, for_saved_requests
from relaycore.sim.script import reply_with
from tests.build import FLASH, call, for_deepseek, message, output, prompt_of, reasoning, request, target_for, user
from tests.harness import events_of, output_of
from tests.healing.pictures import data_url, picture
from tests.healing.upstreams import error, inside_200, refusing, statuses

MODELS = {"deepseek": FLASH, "openai": "gpt-6", "generic": "generic/m"}


def shown(url):
    return [user_with({"type": "input_text", "text": "Look."}, image(url))]


def screenshots(count, url):
    rounds = [(reasoning(), call(f"c{n}"), output(f"c{n}", [image(url)])) for n in range(count)]
    return [user(), *(item for round_ in rounds for item in round_)]


def called(**fields):
    return [user(), call(**fields), output()]


BAD_IMAGES = {
    "empty": ("data:image/png;base64,", "relaycore"),
    "SVG": (data_url(b'<svg xmlns="http://www.w3.org/2000/svg"><circle r="5"/></svg>'), "circle r="),
    "Markdown": (data_url(b"# Release notes\n"), "# Release notes"),
    "half a PNG": (data_url(picture((64, 64), is_noise=True)[:5000]), "relaycore"),
    "text in the Base64": (f"data:image/png;base64,{PIXEL[:40]}\nexit code 0\n{PIXEL[40:]}", "relaycore"),
}
CASES = {
    **{
        f"{name} as an image, {upstream}": (upstream, shown(url), words)
        for name, (url, words) in BAD_IMAGES.items()
        for upstream in ("deepseek", "openai")
    },
    "a wrong label": (
        "openai",
        shown(data_url(picture((8, 8), "JPEG"), "application/octet-stream")),
        "data:image/jpeg",
    ),
    "a BMP": ("deepseek", shown(data_url(picture((8, 8), "BMP"), "image/bmp")), "<｜image｜>"),
    "a tall image": ("deepseek", shown(data_url(picture((300, 9000)))), "<｜image｜>"),
    "601 images": ("deepseek", screenshots(601, image()["image_url"]), "<｜image｜>"),
    "a name with a dot": ("openai", called(name="files.read"), "files_read"),
    "an empty name": ("openai", called(name=""), "result"),
    "a name with a NUL": ("openai", called(name="re\0ad"), "re_ad"),
    "long arguments": ("openai", called(arguments='{"x":"' + " " * 1_100_000 + '"}'), "relaycore"),
    "cut arguments": ("generic", called(arguments='{"cmd": "ls /tm'), "ls /tm"),
    "one id twice": ("openai", [{**user(text), "id": "msg_1"} for text in ("one", "two")], "two"),
    "the image token": ("deepseek", [user(), reasoning(), call(), output(text="a <｜image｜> b")], "a <|image|> b"),
}


@pytest.mark.parametrize("case", CASES)
def test_refused_as_it_is_and_accepted_through_the_relay(world, case):
    upstream, items, words = CASES[case]
    body = request(items, MODELS[upstream], store=False)
    assert for_saved_requests(upstream)(Request(body)).status == 400
    assert world.relay.post(body).status_code == 200
    [seen] = getattr(world, upstream).requests
    assert words in seen.prompt
    for item in seen.body["input"]:
        assert isinstance(json.loads(item.get("arguments", "{}")), dict)


def test_large_screenshots_fit_and_seldom_break_the_cache(monkeypatch):
    opened, real_open = [], Image.open
    monkeypatch.setattr(images.Image, "open", lambda *given, **more: opened.append(1) or real_open(*given, **more))
    url = data_url(picture((100, 100), is_noise=True))
    target = target_for("deepseek", limits={"body_bytes": 20 * len(url)})
    cache, sent = RepairCache(), []
    for count in range(1, 61):
        repaired = repair(request(screenshots(count, url)), target, cache)
        cache = repaired.cache
        assert len(repaired.content) <= 20 * len(url)
        assert repaired.body["input"][-1]["output"][0]["type"] == "input_image"
        sent.append(repaired.body["input"])
    breaks = sum(later[: len(earlier)] != earlier for earlier, later in pairwise(sent))
    assert 0 < breaks <= 8
    assert len(opened) <= 2


def test_an_image_of_too_many_pixels_is_not_decoded():
    file = io.BytesIO()
    Image.new("1", (20_000, 20_000)).save(file, "PNG")
    assert "pixels" in prompt_of(for_deepseek(request(shown(data_url(file.getvalue())))).body)


def test_half_a_character_in_a_request(world):
    raw = json.dumps(request([user(), reasoning(), call(), output(text="cut \ud83d")])).encode()
    assert world.relay.post(raw).status_code == 200
    assert "cut \ufffd" in world.deepseek.requests[0].prompt


def test_a_character_split_between_two_deltas(world):
    said = {**message("assistant", "\U0001f600"), "id": "m"}
    events = [
        {"type": "response.output_item.added", "output_index": 0, "item": {**said, "content": []}},
        *({"type": "response.output_text.delta", "output_index": 0, "delta": half} for half in "\ud83d\ude00"),
        {"type": "response.output_item.done", "output_index": 0, "item": said},
        {"type": "response.completed", "response": {"id": "r", "status": "completed", "output": [said]}},
    ]
    world.deepseek.upstream = lambda _: Reply(200, [f"data: {json.dumps(one)}\n\n".encode() for one in events])
    received = events_of(world.relay.post(request("U", stream=True)))
    assert "".join(one.get("delta", "") for one in received) == "\U0001f600"
    assert received[-1]["type"] == "response.completed"


@pytest.mark.parametrize("upstream", ["deepseek", "openai"])
def test_a_compaction_past_the_window_still_gives_a_summary(world, upstream):
    def small_window(seen):
        too_long = error("Your input exceeds the context window of this model.", code="context_length_exceeded")
        return too_long if len(seen.raw) > 80_000 else OpenAI()(seen)

    world.deepseek.upstream, world.openai.upstream = DeepSeek(context_tokens=20_000), small_window
    rounds = [(reasoning(), call(f"c{n}"), output(f"c{n}", f"start {n} " + "x" * 20_000)) for n in range(10)]
    items = [user("the task"), *(item for round_ in rounds for item in round_), {"type": "compaction_trigger"}]
    answer = world.relay.post(request(items, MODELS[upstream], stream=True))
    assert [item["type"] for item in output_of(answer)] == ["compaction"]
    prompt = getattr(world, upstream).requests[-1].prompt
    assert all(words in prompt for words in ("the task", "start 0", "start 9 " + "x" * 20_000))


@pytest.mark.parametrize("reply", [error, inside_200, lambda words: inside_200(words, None)])
def test_a_task_that_another_account_encrypted(world, reply):
    ciphertext = f"gAAAAA{uuid.uuid4().hex}"
    task = {"type": "agent_message", "content": [{"type": "encrypted_content", "encrypted_content": ciphertext}]}
    words = "Encrypted function output content could not be decrypted or decoded."
    world.openai.upstream = refusing(ciphertext, reply(words), OpenAI())
    thread = str(uuid.uuid4())
    for _ in range(2):
        assert output_of(world.relay.post(request([user(), task], "gpt-6", stream=True), thread))
    assert len(world.openai.requests) == 3
    assert "relaycore" in world.openai.requests[-1].prompt


@pytest.mark.parametrize("upstream", MODELS)
def test_missing_counts_are_zero(world, upstream):
    usage = {"input_tokens": 5, "output_tokens_details": {}, "input_tokens_details": {"cached_tokens": None}}
    said = {**message("assistant", "Hi."), "id": "msg_1"}
    events = [
        {"type": "response.output_item.done", "output_index": 0, "item": said},
        {
            "type": "response.completed",
            "response": {"id": "r", "status": "completed", "output": [said], "usage": usage},
        },
    ]
    getattr(world, upstream).upstream = lambda _: reply_with(events, True)
    counts = events_of(world.relay.post(request("U", MODELS[upstream], stream=True)))[-1]["response"]["usage"]
    assert counts["output_tokens_details"]["reasoning_tokens"] == 0
    assert counts["input_tokens_details"]["cached_tokens"] == 0
    assert counts["output_tokens"] == 0
    assert counts["total_tokens"] == 5


def test_reasoning_and_nothing_else_is_a_failure(world):
    world.deepseek.upstream = DeepSeek(lambda _: Say())
    thread = str(uuid.uuid4())
    assert events_of(world.relay.post(request("U", stream=True), thread))[-1]["type"] == "response.failed"
    assert "gave no answer" in world.relay.entries(thread)[0].warnings
    assert statuses(world.deepseek) == [200]
