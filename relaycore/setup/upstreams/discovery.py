"""Find a server's models and protocol, and choose which models `relaycore add` takes. No tokens are spent."""

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import product
from typing import Any, NamedTuple
from urllib.parse import urlencode, urlsplit

from relaycore.config.routing.channels import Channel
from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import is_literal_name
from relaycore.core.dialects import DIALECTS
from relaycore.core.wire.errors import NO_ENDPOINT_STATUSES, SettingError, read_error
from relaycore.core.wire.items import json_or_none, value_at
from relaycore.core.wire.text import suggestion
from relaycore.proxy.transport import ConnectionOptions
from relaycore.proxy.turn.ports import TransportError
from relaycore.setup.upstreams.metadata import MetadataClient

_MOST_PAGES = 50
_MOST_UNASKED = 20
_MOST_MODELS = 200
_KEY_REFUSED = (401, 403)
_NOT_SERVED = re.compile(
    r"convert_request_failed|not implemented|(unknown|invalid|unsupported) (url|path|endpoint)", re.I
)
_NO_SUCH_MODEL = re.compile(r"model.{0,80}(not.found|not exist)|(unknown|no such|invalid) model", re.I)
_BAD_KEY = re.compile(r"api.?key|authenticat|authorization|(invalid|expired) token|密钥|令牌", re.I)

# Where servers say in their lists what a model can do.
_CONTEXT = (
    "max_model_len",  # vLLM, SGLang
    "meta.n_ctx",  # llama.cpp, whose n_ctx_train is not what it serves
    "loaded_context_length",  # LM Studio
    "max_input_tokens",  # Anthropic, LiteLLM
    "capabilities.limits.max_prompt_tokens",  # Copilot
    "top_provider.context_length",  # OpenRouter
    "context_length",
    "context_window",
    "context_size",
    "max_context_length",
    "inputTokenLimit",
)
_READS_IMAGES = (
    "capabilities.vision",
    "capabilities.supports.vision",
    "capabilities.image_input.supported",
    "supports_image_in",
    "supports_vision",
)
_INPUTS = ("architecture.input_modalities", "input_modalities", "modalities.input")
_OUTPUTS = ("architecture.output_modalities", "output_modalities", "modalities.output")
_ENDPOINTS = ("supported_endpoints", "supported_endpoint_types")
_APIS = {
    "responses": ("/responses", "/v1/responses", "openai-response"),
    "chat": ("/chat/completions", "/v1/chat/completions", "openai"),
    "messages": ("/messages", "/v1/messages", "anthropic"),
}
_KINDS_BY_OWNER = {"llamacpp": "llamacpp", "library": "ollama", "vllm": "vllm", "organization_owner": "lmstudio"}
_NOT_FOR_CHAT = re.compile(
    r"embed|rerank|whisper|dall-e|moderation|transcri|realtime|guard(?![a-z])|guardian|shieldgemma|speech|orpheus"
    r"|stable-diffusion|cosyvoice|sensevoice|(?<![a-z])(tts|stt|asr|bge|ocr|image|imagen|sora|veo|lyria|flux|aqa)\b",
    re.I,
)
_OTHER_TYPES = re.compile(r"embed|rerank|moderation|image|video|audio|speech|transcri|tts", re.I)
_ROUTABLE_NAME = re.compile(r"[\w@/][\w.:/@+\[\]()\\ -]{0,199}(?<! )")
_SMALLEST_CONTEXT, _LARGEST_CONTEXT = 256, 100_000_000


class ListedModel(NamedTuple):
    """A model in a server's list. No standard names its size or abilities, so each server has its own fields."""

    name: str
    context: int | None = None
    reads_images: bool | None = None
    api: str | None = None
    """The best of the protocols that are listed for it."""
    is_for_chat: bool = True
    kind: str | None = None
    """The profile of the program that serves it."""

    @property
    def is_routable(self) -> bool:
        """Whether a route can hold its name."""
        return bool(_ROUTABLE_NAME.fullmatch(self.name))


def _entries_in(body: bytes) -> list[Any] | None:
    """Return the entries of a list of models, or None if the body is something else."""
    document = json_or_none(body)
    if not isinstance(document, dict):
        return document if isinstance(document, list) else None
    if document.get("object") == "list" and not document.get("data"):
        return []
    return _first(document, ("data", "models"), list)


def read_listing(body: bytes) -> list[ListedModel] | None:
    if (entries := _entries_in(body)) is None:
        return None
    models = [_model({"id": entry} if isinstance(entry, str) else entry) for entry in entries]
    return list({model.name: model for model in models if model.name}.values())


def _is_for_chat(entry: Any, name: str) -> bool:
    """Whether a model can hold a conversation: by what its entry says, and else by its name."""
    outputs = _first(entry, _OUTPUTS, list) or ["text"]
    methods = _first(entry, ("supportedGenerationMethods",), list) or ["generateContent"]
    stated_type = _first(entry, ("mode", "capabilities.type", "type"), str) or ""
    is_denied = _first(entry, ("capabilities.completion_chat", "active"), bool) is False
    if is_denied or _OTHER_TYPES.match(stated_type) or "text" not in outputs or "generateContent" not in methods:
        return False
    return not _NOT_FOR_CHAT.search(name)


def _model(entry: Any) -> ListedModel:
    name = _first(entry, ("id", "slug", "name"), str) or ""
    owner = _first(entry, ("owned_by",), str) or ""
    if owner == "google" or value_at(entry, "supportedGenerationMethods"):
        name = name.removeprefix("models/")  # Google's requests, and so its profile, name a model without this.
    inputs = _first(entry, _INPUTS, list)
    endpoints = _first(entry, _ENDPOINTS, list) or []
    sizes = (str(value_at(entry, *path.split("."))) for path in _CONTEXT)
    numbers = (int(size) for size in sizes if re.fullmatch(r"[0-9]{1,9}", size))
    return ListedModel(
        name,
        context=next((size for size in numbers if _SMALLEST_CONTEXT <= size <= _LARGEST_CONTEXT), None),
        reads_images="image" in inputs if inputs else _first(entry, _READS_IMAGES, bool),
        api=next((api for api, names in _APIS.items() if any(name in endpoints for name in names)), None),
        is_for_chat=_is_for_chat(entry, name),
        kind=_KINDS_BY_OWNER.get(owner),
    )


def _first[T](entry: Any, paths: tuple[str, ...], kind: type[T]) -> T | None:
    return next((value for path in paths if isinstance(value := value_at(entry, *path.split(".")), kind)), None)


class ModelList(NamedTuple):
    """Some or all of a server's models, with what was found out about it."""

    channel: Channel
    """The channel, with the address that answered."""
    models: list[ListedModel]
    kind: str | None = None
    """The profile of the program that serves them."""
    problem: str = ""
    """Why the list is missing or incomplete."""
    api: str = ""
    """The protocol that answered. Empty if that was not tried."""


def _find_models(candidates: list[Channel], client: MetadataClient) -> ModelList:
    """Return the list at the first of a channel's possible addresses that has one."""
    refusal, problem, channel = None, "", candidates[-1]
    for one in candidates:
        reply, api = client.ask(one, f"{one.path}/models"), ""
        if reply.status in (400, *_KEY_REFUSED) and one.profile.api != "messages":
            # A Messages server looks for the key in another header.
            again = client.ask(one, f"{one.path}/models", api="messages")
            reply, api = (again, "messages") if again.status == 200 else (reply, api)
        if reply.status == 200 and read_listing(reply.content) is not None:
            return _with_details(_all_pages(one, client, reply.content, api), client)
        message = read_error(reply.content).message[:200]
        if reply.status == 401 or (reply.status in (400, 403) and _BAD_KEY.search(message)):
            refusal = message
        elif reply.status not in (200, *NO_ENDPOINT_STATUSES):
            problem = problem or f"{one.url}/models answers {reply.status}: {message}"
    if refusal is not None and client.keys.has_key(channel):
        raise SettingError(f"{channel.url} refuses the key from {channel.key_source}: {refusal}")
    if refusal is not None and not channel.key_source:
        raise SettingError(f"{channel.url} wants a key; give --key-env, --key-file or --key-command")
    if refusal is not None and not _named_in(channel):
        raise SettingError(f"{channel.url} lists its models only for a key, and {channel.key_source} is not set")
    return ModelList(channel, [], problem=problem)


def _all_pages(channel: Channel, client: MetadataClient, page: bytes, api: str) -> ModelList:
    models: dict[str, ListedModel] = {}
    for _ in range(_MOST_PAGES):
        new = {model.name: model for model in read_listing(page) or () if model.name not in models}
        if models and not new:
            break
        models |= new
        document = json_or_none(page)
        if token := _first(document, ("nextPageToken", "next_page_token"), str):
            cursor = {"pageToken": token}
        elif new and value_at(document, "has_more") is True:
            name = "after" if value_at(document, "object") == "list" and not api else "after_id"
            cursor = {name: _first(document, ("last_id",), str) or list(new)[-1]}
        else:
            return ModelList(channel, list(models.values()))
        page = _optional(client, channel, f"{channel.path}/models?{urlencode(cursor)}", api)
    problem = f"{channel.url} has more models than the {len(models)} that could be listed"
    return ModelList(channel, list(models.values()), problem=problem)


def _with_details(found: ModelList, client: MetadataClient) -> ModelList:
    """Find the program behind a list, and add what only its own API tells."""
    channel, models = found.channel, found.models
    kinds, root = {model.kind for model in models}, channel.path.removesuffix("/v1")
    kind = next(iter(kinds)) if len(kinds) == 1 else None
    # Ollama names a model's publisher as its owner, so only its own library's models give it away.
    if not kind and models and all(":" in model.name for model in models):
        tagged = read_listing(_optional(client, channel, f"{root}/api/tags")) or ()
        if "ollama" in kinds or {model.name for model in tagged} == {model.name for model in models}:
            kind = "ollama"
    if kind in ("lmstudio", None) and (kind or channel.profile.prices == "local"):
        entries = _entries_in(_optional(client, channel, f"{root}/api/v1/models")) or []
        models = [_as_lm_studio_has_it(model, entries) for model in models]
    return found._replace(models=models, kind=kind)


def _as_lm_studio_has_it(model: ListedModel, entries: list[Any]) -> ListedModel:
    """Take the size with which a model is loaded. Its `max_context_length` is only what it could be loaded with."""
    for entry in entries:
        loaded = _first(entry, ("loaded_instances",), list) or []
        own = [one for one in loaded if value_at(one, "id") == model.name]
        if own or value_at(entry, "key") == model.name:
            size = next((value_at(one, "config", "context_length") for one in own or loaded), None)
            said = _model({**entry, "id": model.name, "max_context_length": size})
            return said._replace(context=said.context or model.context, kind=model.kind)
    return model


def _optional(client: MetadataClient, channel: Channel, path: str, api: str = "") -> bytes:
    """Return the body at a path that a server need not have, or nothing."""
    try:
        reply = client.ask(channel, path, api=api)
    except TransportError:
        return b""
    return reply.content if reply.status == 200 else b""


def _candidate_addresses(channel: Channel, given_url: str) -> list[Channel]:
    """Return the channel at each address that it may have, since users leave out `/v1`.

    The address with `/v1` comes first: some servers list models without it, but answer only with it.
    """
    is_whole = urlsplit(given_url).path.rstrip("/") != channel.path
    if not given_url or is_whole or re.search(r"/v\d", channel.path) or channel.url == channel.profile.url:
        return [channel]
    return [replace(channel, url=f"{channel.url}/v1"), channel]


def select_models(
    notes: list[str],
    channel: Channel,
    connection: ConnectionOptions,
    fields: dict[str, str],
    wanted: Sequence[str],
    served: Sequence[str] = (),
    keeps_models: bool = False,
) -> ModelList:
    """Ask the server for the `wanted` models, and add to `notes` what the user should know.

    `served` are the models that the channel has already. With `keeps_models`, they are only checked.
    """
    candidates = _candidate_addresses(channel, fields.get("url", ""))
    client = MetadataClient(keys := Keys(candidates), connection)
    if keys.lacks_key(channel):
        if "key_env" in fields and not channel.key_source.isupper():
            raise SettingError("--key-env names no variable that is set; it takes the variable's name, not the key")
        notes.append(f"{channel.key_source} is not set. The relay will need it.")
    try:
        listing = _find_models(candidates, client)
        models = list(map(ListedModel, served)) if keeps_models else _chosen(listing, wanted, served)
        found = _with_api(listing._replace(models=models), [listing.channel] if listing.models else candidates, client)
    except TransportError as error:
        problem = f"{channel.url} cannot be reached: {keys.redactor().text(str(error))}"
        is_certain = "url" not in fields or "api" in fields
        if not (is_certain and (keeps_models or wanted or _named_in(channel))):
            raise SettingError(problem) from None
        notes.append(f"{problem}. Its models were not checked.")
        models = list(map(ListedModel, served)) if keeps_models else _chosen(ModelList(channel, []), wanted)
        return ModelList(channel, models)
    if listing.problem:
        notes.append(f"{listing.problem.rstrip('.')}. Not all models were checked.")
    names = {model.name for model in listing.models}
    if names and not listing.problem and (gone := [ListedModel(name) for name in served if name not in names]):
        notes.append(f"Routed here, but not in the server's list: {_some_of(gone)}. --drop takes one out.")
    if not (keeps_models or wanted):
        notes += _left_out([one for one in listing.models if one not in models and one.name not in served])
    if unusable := [one for one in listing.models if not one.is_routable]:
        notes.append(f"Left out, as a route cannot hold their names: {_some_of(unusable)}.")
    return found


def _left_out(models: list[ListedModel]) -> list[str]:
    named = [model for model in models if model.is_routable]
    groups = {
        "as they seem not to be for chat": [model for model in named if not model.is_for_chat],
        "as the list is long": [model for model in named if model.is_for_chat],
    }
    return [f"Left out, {why}: {_some_of(group)}. --model adds one." for why, group in groups.items() if group]


def _with_api(found: ModelList, candidates: list[Channel], client: MetadataClient) -> ModelList:
    """Add the first address and protocol with an endpoint, unless the vendor, the list or the user has named one."""
    channel, models = found.channel, found.models
    is_vendors = channel.url == channel.profile.url and channel.url.startswith("https:")
    if is_vendors or not models or models[0].api or channel.states_api(models[0].name):
        return found
    for one, api in product(candidates, DIALECTS):
        if _has_endpoint(one, client, api, models[0].name):
            return found._replace(channel=one, api=api)
    endpoints = "none of /responses, /chat/completions and /messages"
    raise SettingError(f"{channel.url} answers at {endpoints}; check the address and the key, or give --api")


def _has_endpoint(channel: Channel, client: MetadataClient, api: str, model: str) -> bool:
    """Whether a protocol's endpoint exists. The request is invalid, so that no model runs."""
    invalid = {"model": model, "input" if api == "responses" else "messages": False}
    try:
        reply = client.ask(channel, channel.path + DIALECTS[api].path, invalid, api)
    except TransportError as failure:
        if not failure.was_reached:
            raise
        return True  # The server got the request and then failed, so the endpoint exists.
    error = read_error(reply.content)
    words = f"{error.code} {error.message}"
    if reply.status in NO_ENDPOINT_STATUSES:
        return reply.status == 404 and bool(_NO_SUCH_MODEL.search(words))
    is_page = reply.content.lstrip().startswith(b"<")  # Gateways answer an unknown path with their web page.
    return not (is_page or 300 <= reply.status < 400 or reply.status in _KEY_REFUSED or _NOT_SERVED.search(words))


def _named_in(channel: Channel) -> list[str]:
    return list(filter(is_literal_name, channel.profile.models))


def _chosen(listing: ModelList, wanted: Sequence[str], served: Sequence[str] = ()) -> list[ListedModel]:
    """Return the `wanted` models. By default that is all of a short list, or those that the profile names."""
    channel, listed = listing.channel, [model for model in listing.models if model.is_routable]
    named = [*_named_in(channel), *served]
    known = {model.name: model for model in listed or map(ListedModel, named)}
    usable = [model for model in known.values() if model.is_for_chat]
    chosen: list[ListedModel] = []
    for pattern in wanted:
        if pattern in known:
            chosen.append(known[pattern])
        elif fitting := _fitting(usable, pattern):
            chosen += fitting
        elif (listing.problem or not listed) and ListedModel(pattern).is_routable:
            chosen.append(ListedModel(pattern))
        else:
            hint = suggestion(pattern, known, _some_of(usable)) if known else "name one in full"
            raise SettingError(f"{listing.problem or f'{channel.url} lists no model {pattern}'}; {hint}")
    if not wanted:
        chosen = usable if len(usable) <= _MOST_UNASKED else [model for model in usable if model.name in named]
    if not (chosen or usable):
        others = f", only {_some_of(listing.models)}" if listing.models else ""
        problem = listing.problem or f"{channel.url} lists no models for chat{others}"
        raise SettingError(f"{problem}; check the address, or name one with --model")
    if not 0 < len(chosen) <= _MOST_MODELS:
        raise SettingError(
            f"{channel.url} has {len(usable)} models; choose with --model NAME or GLOB: {_some_of(usable)}"
        )
    return list(dict.fromkeys(chosen))


def _fitting(models: list[ListedModel], pattern: str) -> list[ListedModel]:
    """Return the models that fit a glob, or else those that do without a prefix such as `models/` or `google/`."""
    whole = [model for model in models if fnmatchcase(model.name.lower(), pattern.lower())]
    return whole or [model for model in models if fnmatchcase(model.name.rpartition("/")[2].lower(), pattern.lower())]


def _some_of(models: list[ListedModel]) -> str:
    names = [model.name[:80] for model in models[:_MOST_UNASKED]]
    return ", ".join([*names, "..."] if models[_MOST_UNASKED:] else names)
