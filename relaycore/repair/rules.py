"""The table of rules. It drives repair, `explain`, the log line and docs/rules.md."""

# fmt: off

from enum import Enum
from typing import Literal, NamedTuple

type Effect = Literal["rejected", "dropped", "lost", "adapted"]
"""What happens without the rule: an error, a silent drop, a loss that no repair prevents, or nothing bad."""

_NO_REASONING = "The `reasoning_text` in the thinking mode must be passed back to the API."
_UNANSWERED = "No tool output found for tool call <id>."
_SHAPE = "Failed to deserialize the JSON body into the target type: <detail>"
_BEHIND_200 = "200, but the model never sees it"


class Rule(Enum):
    """In a symptom, `<x>` stands for any text and ` | ` parts alternatives."""

    # DeepSeek: order and reasoning
    LATE_PREAMBLE = (
        "deepseek", "rejected", _UNANSWERED,
        "An assistant message between a call and its result moves before the call.", "converter, live",
    )
    SPLIT_BATCH = (
        "deepseek", "rejected", _UNANSWERED,
        "Whatever else stands between calls and their results moves behind them, or goes if it is empty.",
        "converter, live",
    )
    SPLIT_TURN = (
        "deepseek", "rejected", _NO_REASONING,
        "A developer notice between reasoning and what it led to moves behind the round.", "converter, live",
    )
    LATE_SYSTEM = (
        "deepseek", "adapted", "",
        "On Pro, which lifts them to the top and so breaks the cache, later `system` messages go as `developer`.",
        "converter",
    )
    MISSING_REASONING = (
        "deepseek", "rejected", _NO_REASONING,
        "A turn that needs reasoning and has none opens with a single space.", "docs, converter, live",
    )
    KEPT_PLACEHOLDER = (
        "deepseek", "adapted", "",
        "A message that needed a placeholder while it ended the history keeps it, and so keeps the cache.", "converter",
    )
    SUMMARY_AS_REASONING = (
        "deepseek", "dropped", f"{_BEHIND_200} | {_NO_REASONING}",
        "Reasoning that has only a summary gets that summary as its text.", "converter, live",
    )
    EMPTY_REASONING = (
        "deepseek", "adapted", "", "Reasoning with no readable text, or an exact repeat, is left out.", "converter",
    )
    # Pairing
    MISSING_OUTPUT = (
        "both", "rejected", f"{_UNANSWERED} | No tool output found for <kind> call <id>.",
        "A call with no output gets one that says the result is unknown.", "converter, live",
    )
    ORPHAN_OUTPUT = (
        "both", "rejected",
        "No tool call found for tool output with call_id <id>. | <shape>missing field `call_id` | "
        "Duplicate tool output for call_id: <id>. | Invalid '<path>call_id': empty string | "
        "No tool call found for <kind> call output with call_id <id>. | Missing required parameter: '<path>call_id'",
        "An output with no call waiting for it becomes a user message.", "converter, live",
    )
    REPEATED_OUTPUT = (
        "deepseek", "rejected", "Duplicate tool output for call_id: <id>.",
        "Several outputs for one call merge.", "converter, live",
    )
    REUSED_CALL_ID = (
        "both", "rejected",
        "Duplicate 'call_id': <id>. | Invalid '<path>call_id': empty string | <shape>missing field `call_id` | "
        "Missing required parameter: '<path>call_id'",
        "An empty `call_id`, and for DeepSeek a reused one, is replaced by one of its own.", "converter, live",
    )
    # DeepSeek: tools
    HIDDEN_TOOLS = (
        "deepseek", "dropped", _BEHIND_200,
        "Tools in `additional_tools` move to `tools`; the last definition wins.", "converter, live",
    )
    TOOL_SEARCH = (
        "deepseek", "adapted", "",
        "`tool_search`, which Pro drops, becomes a function, and the tools that it found move to `tools`.",
        "docs, converter",
    )
    CUSTOM_TOOL = (
        "deepseek", "rejected",
        "Unsupported custom tool: '<name>'. Only 'apply_patch' is supported. | "
        "Currently custom tools are not allowed inside a namespace.",
        "A custom tool becomes a function with one string, `input`.", "docs, converter, live",
    )
    TOOL_NAME = (
        "deepseek", "rejected",
        "Invalid 'tools<path>name': <detail> | Tool names must be unique. | Duplicate namespace name <name> | "
        "<shape>unknown variant `namespace`",
        "A tool gets a valid name of its own; of two definitions the last wins.", "docs, converter, live",
    )
    FLAT_NAME = (
        "deepseek", "adapted", "",
        "Namespaced tools, and their calls in the history, get flat names such as `functions_exec`.", "docs, converter",
    )
    TOOL_SCHEMA = (
        "deepseek", "rejected", "Invalid schema for function '<name>': <detail>",
        "Invalid schema keywords are mended, or move into the description.", "converter, live",
    )
    STRICT_SCHEMA = (
        "deepseek", "adapted", "",
        "`strict` is switched off where DeepSeek's strict mode might refuse the schema.", "converter",
    )
    # DeepSeek: items and settings
    UNREAD_ITEM = (
        "deepseek", "dropped", f"{_BEHIND_200} | <shape>invalid input item | {_NO_REASONING}",
        "An item type that DeepSeek skips becomes a message, a call or a setting.", "converter, live",
    )
    UNREAD_PART = (
        "deepseek", "dropped", _BEHIND_200,
        "A file, or an image for Pro, becomes its text or a short notice.", "converter",
    )
    BAD_PART = (
        "deepseek", "rejected",
        f"{_SHAPE} | <path>Unsupported image_url format | <path>You have uploaded an unsupported image | "
        "<path>file_id is not supported | Image in assistant message is unsupported",
        "Content or a role that DeepSeek cannot parse becomes text or a short notice.", "docs, converter, live",
    )
    SEARCH_QUERIES = (
        "deepseek", "rejected", "<shape>missing field `queries`", "A web search's `query` is repeated as `queries`.",
        "live",
    )
    BAD_SETTING = (
        "deepseek", "rejected", f"{_SHAPE} | Invalid max_tokens value",
        "An effort, summary, format or token limit out of range gets the nearest valid value.", "docs, converter",
    )
    FORCED_TOOL = (
        "deepseek", "rejected", f"Thinking mode does not support this tool_choice | {_SHAPE}",
        "`tool_choice` becomes `auto`, and a closing message asks for the tools.", "converter",
    )
    SUMMARY_REQUEST = (
        "deepseek", "dropped", "200, but with no summary, or with tool-call markup for one",
        "A request for a summary goes as a plain transcript, with no tools.", "converter, live",
    )
    # Moving between upstreams
    ENVELOPE = (
        "both", "dropped", f"{_BEHIND_200} | The encrypted content<rest> | {_NO_REASONING}",
        "A summary in the relay's envelope becomes a user message.", "converter, reports",
    )
    SEALED = (
        "both", "lost", f"only the account that sealed it can read it | {_NO_REASONING}",
        "A sealed compaction or sub-agent task that cannot be recovered leaves a notice.", "reports",
    )
    PLAIN_TASK = (
        "openai", "rejected", "The encrypted content<rest>",
        "A sub-agent's plain-text task moves out of its `encrypted_content` part.", "Codex, reports",
    )
    FOREIGN_REASONING = (
        "openai", "rejected",
        "Invalid '<path>content': array too long. | The encrypted content<rest> | Item with id '<id>' not found. | "
        "The upstream could not validate encrypted continuation context. | Invalid '<path>id': <detail>",
        "Reasoning from another upstream or account is left out whole.", "reports",
    )
    BROKEN_PAIR = (
        "openai", "rejected", "Item '<id>' of type '<type>' was provided without its required <other> item",
        "When reasoning and the item after it are parted, the one that stays loses its id.", "reports",
    )
    ITEM_ID = (
        "openai", "rejected", "Invalid '<path>id': <detail>",
        "An id with the wrong prefix is left out; a `call_id` over 64 characters is shortened.", "reports",
    )
    MISSING_NAMESPACE = (
        "openai", "rejected", "Missing namespace for <call>", "A call to a namespaced tool gets its namespace.",
        "reports",
    )
    TRIGGER_LAST = (
        "openai", "rejected", "<start>compaction_trigger must be the last input item",
        "`compaction_trigger` moves to the end.", "reports",
    )
    CHATGPT_BACKEND = (
        "openai", "rejected",
        "Store must be set to false | Stream must be set to true | Input must be a list | "
        "System messages are not allowed",
        "For the ChatGPT backend: `store` off, `stream` on, `system` as `developer`.", "reports",
    )
    # From the session log
    RECALLED_HISTORY = (
        "both", "adapted", "",
        "A `previous_response_id` that the target cannot resolve is replaced by its history.", "docs, converter",
    )
    RECALLED_COMPACTION = (
        "both", "adapted", "", "A compaction that the target cannot open is replaced by the history behind it.",
        "converter, reports",
    )
    RECALLED_REASONING = (
        "deepseek", "adapted", "", "DeepSeek's own reasoning is put back where the client dropped it.", "docs",
    )

    def __init__(self, upstream: str, effect: Effect, symptom: str, fix: str, evidence: str) -> None:
        self.label = self.name.lower().replace("_", "-")
        self.upstream, self.effect, self.fix, self.evidence = upstream, effect, fix, evidence
        self.symptoms = symptom.split(" | ") if symptom else []


class Change(NamedTuple):
    rule: Rule
    position: int | None
    """The index of the item in the client's `input`; None for any other part of the request."""
    detail: str = ""
    symptom: int = 0
    """Which of the rule's symptoms this case has."""
    is_precaution: bool = False
    """The upstream would have accepted this case."""

    @property
    def effect(self) -> Effect:
        return "adapted" if self.is_precaution else self.rule.effect
