"""DeepSeek's own converter, prompt renderer and stream writer, from the optional `deepseek-recipe`."""

import functools
import json
import uuid
from typing import Any

import deepseek_recipe as recipe

from relaycore.sim.hosted import SHAPE_ERROR, check_reasoning, check_shapes
from relaycore.sim.images import check_for_deepseek
from relaycore.sim.script import (
    CHARACTERS_PER_TOKEN,
    Json,
    Rejection,
    Reply,
    Request,
    Say,
    ScriptedCall,
    chunk_stream,
    dsml,
    event_stream,
    json_reply,
    pieces,
    reply_with,
)

_FLASH, _PRO = recipe.ModelVersion.DeepseekV41Flash, recipe.ModelVersion.DeepseekV4Pro
_OPTIONS = recipe.ConversionOptions(
    reasoning_content_behavior=recipe.ReasoningContentBehavior.Reject
).with_model_versions_by_name({"deepseek-flash": _FLASH, "deepseek-v4-flash": _FLASH, "deepseek-v4-pro": _PRO})
_READERS: dict[str, Any] = {
    "responses": recipe.ResponsesRequest,
    "chat": recipe.ChatCompletionRequest,
    "messages": recipe.MessagesRequest,
}


class Converter:
    name = "DeepSeek's own request converter"

    def __init__(self, api: str) -> None:
        self.api, self._reader = api, _READERS[api]

    def read(self, body: Json, context_tokens: int) -> tuple[recipe.ConversationRequest, str]:
        try:
            request = self._reader(json.dumps(body))
            check_shapes(body)
            parsed = request.convert(_OPTIONS)
            encoding = recipe.DeepseekV4Encoding() if parsed.model_version == _PRO else recipe.DeepseekV41Encoding()
            rendered = encoding.render_conversation(parsed.conversation)
            prompt = rendered.prompt
            parsed.resolve_max_tokens(len(prompt) // CHARACTERS_PER_TOKEN, context_tokens)
        except recipe.ConversionError as error:
            raise Rejection(json.loads(error.body)["error"]["message"], status=error.status_code) from None
        except ValueError as error:
            raise Rejection(SHAPE_ERROR + str(error).removeprefix("invalid request body: ")) from None
        _check_images(body, rendered)
        if parsed.conversation.thinking_mode:
            check_reasoning(body)
        return parsed, prompt

    def reply(self, request: Request, parsed: recipe.ConversationRequest, say: Say, cached: int) -> Reply:
        usage = recipe.PromptUsage(
            prompt_tokens=len(request.prompt) // CHARACTERS_PER_TOKEN,
            prompt_cache_hit_tokens=cached // CHARACTERS_PER_TOKEN,
        )
        if self.api == "responses":
            return reply_with(_events(request.body, parsed, say, usage), parsed.stream)
        name, model = str(uuid.uuid4()), request.body["model"]
        written = _written(self._reader.chunk_generator(parsed, name, model), parsed, say, usage)
        if not parsed.stream:
            kind = recipe.ChatCompletionResponse if self.api == "chat" else recipe.MessagesResponse
            whole = kind(name, model, 0, usage.prompt_tokens, usage.prompt_cache_hit_tokens)
            for event in written:
                whole.accumulate(event)
            return json_reply(json.loads(whole.to_json()))
        events = (json.loads(event.to_json()) for event in written)
        return chunk_stream(events) if self.api == "chat" else event_stream(events)


@functools.cache
def _resolver() -> recipe.ImageResolver:
    """Return an image resolver. It gets only inline images, so it fetches nothing."""
    return recipe.ImageResolver(recipe.ReqwestImageFetcher(), recipe.OpenCvImagePreprocessor())


def _check_images(body: Json, rendered: recipe.RenderedPrompt) -> None:
    check_for_deepseek(body, rendered.prompt, len(rendered.image_sources))
    inline = {
        source.data_url: source for source in rendered.image_sources if isinstance(source, recipe.DataUrlImageSource)
    }
    for source in inline.values():
        try:
            _resolver().resolve([source], recipe.ImageQuota())
        except recipe.ImageError:
            raise Rejection("You have uploaded an unsupported image.") from None


def _written(generator: Any, parsed: recipe.ConversationRequest, say: Say, usage: recipe.PromptUsage) -> list[Any]:
    """Write the model's answer as events, with the vendor's own stream writer."""
    conversation = parsed.conversation
    calls = say.calls
    if not conversation.tools and any(message.tool_calls for message in conversation.messages):
        # With calls in its history and no tools, the model writes one more, and nothing parses it.
        calls = calls or [ScriptedCall("exec_command", {"cmd": "ls"})]
    text = f"{say.reasoning}</think>" * conversation.thinking_mode + say.text
    if calls:
        text += "\n\n" + dsml(calls, parsed.model_version == _PRO)
    stream = recipe.StreamProcessor(generator, parsed.parsing_options)
    chunks = [
        recipe.InferenceChunk.ready(prompt_usage=usage),
        *(recipe.InferenceChunk.text(piece, 6) for piece in pieces(text)),
        recipe.InferenceChunk.finish(recipe.InferenceFinishReason.Stop),
    ]
    return [event for chunk in chunks for event in stream.push(chunk)]


def _events(body: Json, parsed: recipe.ConversationRequest, say: Say, usage: recipe.PromptUsage) -> list[Json]:
    generator = recipe.ResponsesRequest.chunk_generator(parsed, str(uuid.uuid4()), body["model"])
    echo = recipe.ResponsesRequest(json.dumps({**body, "input": "-"})).echo()
    written = "[" + ",".join(event.to_json() for event in _written(generator.with_echo(echo), parsed, say, usage)) + "]"
    for item in json.loads(written)[-1]["response"]["output"]:
        written = written.replace(f'"{item["id"]}"', f'"{uuid.uuid4()}"')  # The hosted service's ids are bare.
    events: list[Json] = json.loads(written)
    return _with_text_last(events) if say.text_last else events


def _with_text_last(events: list[Json]) -> list[Json]:
    output = events[-1]["response"]["output"]
    order = sorted(range(len(output)), key=lambda index: output[index]["type"] == "message")
    output[:] = [output[index] for index in order]
    middle = [{**event, "output_index": order.index(event["output_index"])} for event in events[2:-1]]
    return [*events[:2], *sorted(middle, key=lambda event: event["output_index"]), events[-1]]
