"""The keys of a profile. docs/profiles.md, protocols.md and search.md describe them."""

import re
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, JsonValue, model_validator

from relaycore.core.wire.ciphertext import Vendor
from relaycore.core.wire.items import Json
from relaycore.profiles.paths import parse_path

Count = Annotated[int, Field(ge=0, strict=True)]
Size = Annotated[int, Field(ge=1, strict=True)]


class Section(BaseModel):
    """The base class of every part of a profile: immutable, with no unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)


class ChatOptions(Section):
    url: str | None = None
    reasoning_field: Literal["reasoning_content", "reasoning", "thinking_part", "think_tags"] = "reasoning_content"
    stop_reasons: tuple[str, ...] = ()
    late_system: bool = False
    tool_images: bool = False
    id_length: Annotated[int, Field(ge=8, strict=True)] | None = None


class MessagesOptions(Section):
    url: str | None = None
    max_tokens: Size = 32_000
    cache: Literal["5m", "1h", "none"] | None = None


class SearchEndpoints(Section):
    path: str
    query: str = "query"
    set: dict[str, JsonValue] = {}
    longest_query: Size | None = None
    operators: bool = False

    results: str = "results"
    title: str = "title"
    url: str = "url"
    date: str = "date"
    summary: tuple[str, ...] = ("summary", "snippet")
    content: str = "content"


class Fetch(Section):
    path: str
    url: str = "url"

    title: str = "title"
    content: str = "content"


class Web(Section):
    search: SearchEndpoints
    fetch: Fetch | None = None


type Category = Literal["fields", "tools", "items", "item_fields", "roles", "parts", "output_parts", "schema_keywords"]

_TOOLS_OF_CODEX = ("custom", "namespace", "tool_search")
_ITEMS_FOR_THOSE_TOOLS = (
    "additional_tools",
    "custom_tool_call",
    "custom_tool_call_output",
    "tool_search_call",
    "tool_search_output",
)


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _checked_path(path: str) -> str:
    parse_path(path)
    if path in ("model", "input", "input[]"):
        raise ValueError(f"{path} cannot be edited" + ("; a route names the model" if path == "model" else ""))
    return path


def _checked_pattern(pattern: str) -> str:
    try:
        matches_all = re.search(pattern, "")
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    if matches_all:
        raise ValueError("this pattern matches every error")
    return pattern


def _checked_variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_]\w*", name, re.ASCII):
        raise ValueError("write the name of a variable, not the key, and no $")
    return name


def _as_bounds(value: object) -> object:
    if isinstance(value, list):
        return {"one_of": value}
    return {"max": value} if isinstance(value, int | float) and not isinstance(value, bool) else value


Names = Annotated[tuple[str, ...], BeforeValidator(_as_list)]
Path = Annotated[str, AfterValidator(_checked_path)]
Patterns = Annotated[tuple[Annotated[str, AfterValidator(_checked_pattern)], ...], BeforeValidator(_as_list)]


class CacheOptions(Section):
    models: Names = ()
    automatic: Names = ()
    ttl: Literal["auto", "5m", "1h", "none"] = "auto"

    def needs_marks(self, model: str) -> bool:
        """Whether the model is listed as one that caches only when it is asked to."""
        return any(fnmatchcase(model.lower(), glob.lower()) for glob in self.models)


class Kinds(Section):
    """Lists by category. An omitted category means everything under `reads`, and nothing under `refuses`."""

    fields: Names | None = None
    tools: Names | None = None
    items: Names | None = None
    item_fields: Names | None = None
    roles: Names | None = None
    parts: Names | None = None
    output_parts: Names | None = None
    schema_keywords: Names | None = None


class Limits(Section):
    body_bytes: Size | None = None
    history_bytes: Size | None = None
    items: Size | None = None
    tools: Size | None = None
    images: Count | None = None
    image_bytes: Size | None = None
    image_side: Size | None = None
    many_images: Size | None = None
    many_images_side: Size | None = None
    name: Annotated[int, Field(ge=16, strict=True)] | None = None
    id: Annotated[int, Field(ge=8, strict=True)] | None = None
    text: Size | None = None
    arguments: Size | None = None
    output: Size | None = None
    description: Size | None = None


class Errors(Section):
    overflow: Patterns = ()
    account: Patterns = ()
    moderation: Patterns = ()
    ciphertext: Patterns = ()
    passing: Patterns = ()


class Bounds(Section):
    min: int | float | None = None
    max: int | float | None = None
    one_of: tuple[JsonValue, ...] | None = None


class Balance(Section):
    """The endpoint that reports an account's balance, and the fields of its answer."""

    path: str
    accounts: str
    amount: str
    currency: str
    available: str = ""


class ModelSettings(Section):
    """The keys that can be set for a whole profile or for one of its models."""

    api: Literal["responses", "chat", "messages"] = "responses"
    chat: ChatOptions = Field(default_factory=ChatOptions)
    messages: MessagesOptions = Field(default_factory=MessagesOptions)
    cache: CacheOptions = Field(default_factory=CacheOptions)

    reads: Kinds = Field(default_factory=Kinds)
    refuses: Kinds = Field(default_factory=Kinds)
    refused_images: Names = ()
    limits: Limits = Field(default_factory=Limits)
    errors: Errors = Field(default_factory=Errors)

    order: Literal["free", "rounds"] = "free"
    system_messages: Literal["anywhere", "leading", "one"] = "anywhere"
    developer_is_user: bool = False
    reasoning: Literal["ciphertext", "content", "summary", "encrypted_content", "none"] = "content"
    needs_reasoning: bool = False
    foreign_ciphertext: tuple[Vendor, ...] = ()
    id_prefixes: dict[str, str] = {}
    file_id_prefix: str | None = None
    special_tokens: Names = ()
    tool_choice: Literal["any", "named", "named_unless_thinking", "auto"] = "any"
    strict_tools: Literal["any", "all_or_none"] = "any"
    custom_apply_patch: bool = False
    late_tools: bool = False
    json_arguments: bool = False
    outputs_without_call: bool = False
    stores_responses: bool = False
    compression: Names = ()
    endpoints: Names = ()
    leaks_dsml: bool = False
    writes_in_text: tuple[Literal["thinking", "calls"], ...] = ()
    complete_answers: bool = False

    select: Names = ()
    ignore: Names = ()
    drop: Annotated[tuple[Path, ...], BeforeValidator(_as_list)] = ()
    set: dict[Path, JsonValue] = {}
    fill: dict[Path, JsonValue] = {}
    rename: dict[Path, Path] = {}
    clamp: dict[Path, Annotated[Bounds, BeforeValidator(_as_bounds)]] = {}

    title: str = ""
    context: Size | None = None
    context_advice: str = ""
    model_aliases: bool = False
    efforts: Names = ()
    prices: str = ""
    subscriptions: Names = ()

    @model_validator(mode="after")
    def _check_renames(self) -> "ModelSettings":
        for old, new in self.rename.items():
            lists = [[step for step in parse_path(path) if step.each is not None] for path in (old, new)]
            if parse_path(old)[-1].each is not None or ("." in new and lists[0] != lists[1]):
                raise ValueError(f"rename: {old} can get a new name, or a new path within the same list element")
        return self


class Model(ModelSettings):
    like: str | None = None


class Profile(ModelSettings):
    """What an upstream accepts, and how to reach it."""

    name: str = ""
    extends: str | None = None
    about: str = ""
    proof: Literal["run", "recorded", "read", "reported"] | None = None
    url: str | None = None
    key_env: Annotated[tuple[Annotated[str, AfterValidator(_checked_variable)], ...], BeforeValidator(_as_list)] = ()
    key_header: Annotated[str, Field(pattern=r"^[A-Za-z0-9-]+$")] = "authorization"
    takes_client_key: bool = True
    serves_codex_models: bool = False
    default_model: str | None = None
    balance: Balance | None = None
    web: Web | None = None
    simulator: Literal["deepseek", "openai", "chatgpt", "generic", "plain"] = "generic"
    models: dict[str, Annotated[Model, BeforeValidator(lambda value: value or {})]] = {}

    @cached_property
    def document(self) -> Json:
        """The keys that were set explicitly, as they would appear in a file."""
        return self.model_dump(mode="json", exclude_unset=True)

    @cached_property
    def _identity(self) -> str:
        return self.model_dump_json(exclude_defaults=True)

    def __hash__(self) -> int:
        return hash(self._identity)

    def __eq__(self, other: Any) -> bool:
        return self is other or (isinstance(other, Profile) and self._identity == other._identity)

    def accepts(self, category: Category, kind: object) -> bool:
        read, refused = getattr(self.reads, category), getattr(self.refuses, category)
        return (read is None or kind in read) and not (refused and kind in refused)

    def restricts(self, *categories: Category) -> bool:
        return any(getattr(self.reads, name) is not None or getattr(self.refuses, name) for name in categories)

    @cached_property
    def lowers_tools(self) -> bool:
        """Whether all tools must become plain functions, as one of Codex's interdependent tool types is missing."""
        return not (
            all(self.accepts("tools", kind) for kind in _TOOLS_OF_CODEX)
            and all(self.accepts("items", kind) for kind in _ITEMS_FOR_THOSE_TOOLS)
        )

    @cached_property
    def reads_calls(self) -> bool:
        return self.accepts("items", "function_call") and self.accepts("items", "function_call_output")

    @cached_property
    def reads_images(self) -> bool:
        return self.accepts("parts", "input_image") and self.limits.images != 0

    @property
    def takes_effort(self) -> bool:
        return self.accepts("fields", "reasoning") and {"reasoning", "reasoning.effort"}.isdisjoint(self.drop)

    @property
    def reads_ciphertext(self) -> bool:
        return self.reasoning == "ciphertext"

    @cached_property
    def takes_own_reasoning(self) -> bool:
        """Whether the upstream takes its own reasoning with its id and ciphertext, and others' reasoning as text."""
        has_text_field = self.api == "responses" and self.reasoning in ("content", "summary")
        is_unlisted = self.reads.item_fields is not None and "encrypted_content" not in self.reads.item_fields
        return has_text_field and self.accepts("items", "reasoning") and not (self.needs_reasoning or is_unlisted)

    @property
    def takes_ciphertext(self) -> bool:
        return self.reads_ciphertext or self.takes_own_reasoning

    def entry_for(self, model: str) -> str | None:
        """Return the key under `models` for this model: its exact name, else the last glob that matches."""
        if model in self.models:
            return model
        return next((glob for glob in reversed(self.models) if fnmatchcase(model, glob)), None)
