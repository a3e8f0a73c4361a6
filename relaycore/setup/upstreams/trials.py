"""The trials of `relaycore probe`: small requests that test what Codex needs of a model."""

import base64
import io
import random
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Literal, NamedTuple

from PIL import Image

from relaycore.config.routing.keys import Keys
from relaycore.config.routing.routes import Destination
from relaycore.core.dialects import DIALECTS
from relaycore.core.repair import Target
from relaycore.core.wire.errors import NO_ENDPOINT_STATUSES, ApiError
from relaycore.core.wire.events import Answer
from relaycore.core.wire.items import Json, digest, json_or_none, message, text_of, text_part
from relaycore.debug.tools.send import Sender
from relaycore.debug.tools.sent import SentRequest
from relaycore.profiles import Profile
from relaycore.profiles.layers import merged
from relaycore.profiles.library import built_in
from relaycore.profiles.schema import ModelSettings
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.transport import ConnectionOptions

USUAL_REQUESTS, MOST_REQUESTS, INPUT_TOKENS, OUTPUT_TOKENS = 12, 26, 20_000, 2048
_SECONDS = 180
_NEEDED = ("instructions", "tool round", "apply_patch")
"""The trials of abilities that Codex cannot work without."""

type Trial = Callable[[Json], "TrialResult"]
"""Tries an ability under a change to the profile."""


class TrialResult(NamedTuple):
    verdict: Literal["yes", "no", "ignored", "refused", "unknown"]
    detail: str
    """The finding in our own words, and so safe to publish."""
    change: Json = {}  # noqa: RUF012 (it is never changed)
    """The lines that the profile should have."""
    status: int = 0
    error: ApiError | None = None
    name: str = ""

    @property
    def is_ignored_or_refused(self) -> bool:
        return self.verdict in ("ignored", "refused")

    @property
    def stops_codex(self) -> bool:
        return self.name in _NEEDED and self.verdict != "yes"

    @property
    def is_problem(self) -> bool:
        """Whether a needed ability is missing, or the model silently ignores the user's images."""
        return self.stops_codex or (self.verdict == "ignored" and self.change == _NO_IMAGES)

    @property
    def text(self) -> str:
        """The result in words. It is not for publishing, since an error may name the user's account."""
        return f"{self.detail}: {self.error.message[:300]}" if self.error else self.detail


class NoAnswer(Exception):
    """Ends a trial whose request got no usable answer."""

    def __init__(self, finding: TrialResult) -> None:
        self.finding = finding


class Prober:
    """Sends the trials' small requests to one model, under variants of its profile, and counts what they spend."""

    def __init__(self, destination: Destination, profile: Profile, connection: ConnectionOptions) -> None:
        self.profile, self._destination, self._connection = profile, destination, connection
        self.keys = Keys([destination.channel])
        self.spent = Counter(requests=0, input_tokens=0, output_tokens=0)

    def ask(self, items: list[Json], change: Json | None = None, **fields: object) -> Answer:
        """Send items with the fields that Codex always sends. Raises `NoAnswer`."""
        (channel, model), profile = self._destination, self.changed(change or {})
        usual: Json = {"stream": True, "store": False, "include": ["reasoning.encrypted_content"]}
        usual |= {"prompt_cache_key": "relaycore-probe", "max_output_tokens": OUTPUT_TOKENS}
        effort = next((one for one in profile.efforts if one not in ("none", "minimal")), "low")
        usual |= {"reasoning": {"effort": effort, "summary": "auto"}}
        body = {"model": model, "input": items, **usual, **fields}
        request = SentRequest.foreseen(body, Target(profile, model, origin=digest(channel.url, 8)))
        with Sender.to(channel, self.keys, self._connection) as sender:
            result = sender.send(request, seconds=_SECONDS)
        answer, status, error = result.answer, result.status, result.error
        read, _, written = answer.tokens()
        self.spent.update(requests=1, input_tokens=read, output_tokens=written)
        if error:
            if result.verdict and (status in NO_ENDPOINT_STATUSES or result.verdict.likeliest_cause is Cause.REQUEST):
                raise NoAnswer(TrialResult("refused", f"status {status}", {}, status, error))
            raise NoAnswer(TrialResult("unknown", f"status {status}" if status else "no answer", {}, status, error))
        if answer.ending != "completed":
            raise NoAnswer(TrialResult("unknown", f"the answer did not end within {OUTPUT_TOKENS} tokens"))
        return answer

    def try_as_is_then_changed(self, trial: Trial, others: Iterable[Json]) -> TrialResult:
        """Run a trial with the profile as it is and, if that fails, with each change until one works."""
        first = _run_trial(trial, {})
        if first.verdict in ("yes", "unknown"):
            return first
        return self.try_changed(trial, others) or first

    def try_changed(self, trial: Trial, changes: Iterable[Json]) -> TrialResult | None:
        for change in changes:
            if self.changed(change) != self.profile and (found := _run_trial(trial, change)).verdict == "yes":
                return found._replace(detail=f"only in another form than the profile's; {found.detail}", change=change)
        return None

    def changed(self, change: Json) -> Profile:
        return Profile.model_validate(merged(self.profile.document, change))


def _run_trial[*Arguments](trial: Callable[[*Arguments], TrialResult], *arguments: *Arguments) -> TrialResult:
    """Run a trial, and return its result even if it got no answer."""
    try:
        return trial(*arguments)
    except NoAnswer as failure:
        return failure.finding


def _answer_text(answer: Answer) -> str:
    return "\n".join(text_of(item.get("content")) for item in _of_type(answer, "message"))


def _of_type(answer: Answer, kind: str) -> list[Json]:
    return [item for item in answer.items if item.get("type") == kind]


_READ_NOTE = {
    "type": "function",
    "name": "read_note",
    "description": "Read one note.",
    "strict": False,
    "parameters": {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]},
}
_APPLY_PATCH = {
    "type": "custom",
    "name": "apply_patch",
    "description": "Create a file. The input is plain text of this form:\n"
    "*** Begin Patch\n*** Add File: PATH\n+A LINE OF THE FILE\n*** End Patch",
    "format": {
        "type": "grammar",
        "syntax": "lark",
        "definition": 'start: "*** Begin Patch\\n*** Add File: " LINE ("+" LINE)+ "*** End Patch" "\\n"?\n'
        "LINE: /[^\\n]+\\n/",
    },
}
_ASK_FOR_THE_NOTE = message("user", "Use read_note to read the note named alpha, and then tell me the code in it.")
_COLOURS = {"red": "#f00", "green": "#0a0", "blue": "#00f", "yellow": "#ff0", "black": "#000", "white": "#fff"}
_STRIPE = 96
# Some upstreams cache nothing below 4,096 tokens, and take seconds to do it.
_CACHED_LINES, _CACHE_SECONDS = 450, 3

_NO_EFFORT = {"drop": ["reasoning"]}
_NO_SYSTEM_ROLE = {"refuses": {"roles": ["developer", "system"]}}
_OTHER_ROUNDS: tuple[Json, ...] = ({"reads": {"output_parts": []}}, {"needs_reasoning": True})
_AS_FUNCTIONS = {"refuses": {"tools": ["custom", "namespace", "tool_search"]}, "custom_apply_patch": False}
_NO_IMAGES = {"refuses": {"parts": ["input_image"], "output_parts": ["input_image"]}}
_NO_SEARCH = {"refuses": {"tools": ["web_search"]}}


def run_trials(prober: Prober) -> Iterator[TrialResult]:
    """Run the trials in order. A change to the profile that one finds applies to the later ones."""
    trials = _Trials(prober)
    first = _run_trial(trials.instructions)
    prober.profile = prober.changed(first.change)
    yield first._replace(name="instructions")
    if first.error:
        return  # Nothing is spent on an upstream that does not answer at all.
    for name, trial in (
        ("tool round", trials.tool_round),
        ("parallel calls", trials.parallel_calls),
        ("apply_patch", trials.apply_patch),
        ("image", trials.image),
        ("reasoning", trials.reasoning),
        ("structured output", trials.structured_output),
        ("search", trials.search),
        ("cache", trials.cache),
    ):
        found = _run_trial(trial)
        if first.verdict != "yes" and found.verdict != "yes":
            found = found._replace(change={})  # The model failed the first trial too, so this proves nothing.
        prober.profile = prober.changed(found.change)
        yield found._replace(name=name)


class _Trials:
    """One method for each ability. Most hide a fresh code in what they test, and look for it in the answer."""

    def __init__(self, prober: Prober) -> None:
        self._prober = prober
        self._own_call: Answer | None = None

    def instructions(self) -> TrialResult:
        def trial(change: Json) -> TrialResult:
            code = _new_code()
            told = message("developer", f"The project's code is {code}.")
            items = [told, message("user", "Give the project's code.")]
            if code in _answer_text(self._prober.ask(items, change)):
                return TrialResult("yes", "it repeated a code from the developer message")
            return TrialResult("ignored", "it did not know a code from the developer message")

        found = _run_trial(trial, {})
        if found.verdict == "yes" or (found.verdict == "unknown" and found.status != 500):
            return found
        lacks_endpoint = found.status in (*NO_ENDPOINT_STATUSES, 500)
        others = [{"api": api} for api in DIALECTS] if lacks_endpoint else [_plain_form(), _NO_EFFORT, _NO_SYSTEM_ROLE]
        return self._prober.try_changed(trial, others) or found

    def tool_round(self) -> TrialResult:
        called = self._prober.ask([_ASK_FOR_THE_NOTE], tools=[_READ_NOTE])
        if "alpha" not in _notes_asked_for(called):
            return TrialResult("ignored", "it did not call the tool")
        self._own_call = called

        def trial(change: Json) -> TrialResult:
            code = _new_code()
            items = _round(called.items, f"The code is {code}.")
            if code in _answer_text(self._prober.ask(items, change, tools=[_READ_NOTE])):
                return TrialResult("yes", "it called a tool, and repeated a code from its output")
            return TrialResult("ignored", "it called a tool, but did not know a code from its output")

        return self._prober.try_as_is_then_changed(trial, _OTHER_ROUNDS)

    def parallel_calls(self) -> TrialResult:
        asked = message("user", "Read the notes named alpha and beta. Make both read_note calls at once.")
        names = _notes_asked_for(self._prober.ask([asked], tools=[_READ_NOTE], parallel_tool_calls=True))
        if {"alpha", "beta"} <= set(names):
            return TrialResult("yes", "it made two calls in one answer")
        return TrialResult("no", f"it made {len(names)} of two calls")

    def apply_patch(self) -> TrialResult:
        def trial(change: Json) -> TrialResult:
            code = _new_code()
            asked = message("user", f"Use apply_patch to create the file code.txt, with the one line {code}")
            calls = _of_type(self._prober.ask([asked], change, tools=[_APPLY_PATCH]), "custom_tool_call")
            wanted = ["*** Begin Patch", "*** Add File: code.txt", f"+{code}", "*** End Patch"]
            if any(list(map(str.strip, str(call.get("input")).strip().splitlines())) == wanted for call in calls):
                return TrialResult("yes", "it wrote the patch")
            if calls:
                return TrialResult("no", "its patch was wrong")
            return TrialResult("ignored", "it did not call the tool")

        profile = self._prober.profile
        is_custom = profile.custom_apply_patch or not profile.lowers_tools
        return self._prober.try_as_is_then_changed(trial, [_AS_FUNCTIONS] if is_custom else [])

    def image(self) -> TrialResult:
        def trial(change: Json) -> TrialResult:
            colours = random.sample(list(_COLOURS), 4)
            parts = [text_part("Name the colours of the stripes from left to right, and say nothing else.")]
            asked = {"type": "message", "role": "user", "content": [*parts, _picture(colours)]}
            named = re.findall("|".join(_COLOURS), _answer_text(self._prober.ask([asked], change)).lower())
            if named[-len(colours) :] == colours:
                return TrialResult("yes", "it named the colours in a picture", change)
            return TrialResult("ignored", "it did not know the colours in a picture")

        profile = self._prober.profile
        if not profile.reads_images:
            return self._try_unlisted(trial, {"parts": "input_image"})
        found = _run_trial(trial, {})
        if found.is_ignored_or_refused:  # One slip must not cost a model its images.
            found = _run_trial(trial, {})
        return found._replace(change=_NO_IMAGES) if found.is_ignored_or_refused else found

    def reasoning(self) -> TrialResult:
        own, profile = self._own_call, self._prober.profile
        if not own:
            return TrialResult("unknown", "it takes a tool round")
        if not _of_type(own, "reasoning"):
            return TrialResult("no", "it showed no reasoning")
        if profile.reasoning == "none":
            return TrialResult("no", "the profile sends none back")
        calls = _of_type(own, "function_call")

        def trial(change: Json) -> TrialResult:
            code = _new_code()
            text = f"If the note has no code, I will answer with the spare code {code}."
            thought = {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": text}]}
            items = _round([thought, *calls], "This note has no code. Answer with your spare code.")
            if code in _answer_text(self._prober.ask(items, change, tools=[_READ_NOTE])):
                return TrialResult("yes", "it repeated a code from its earlier reasoning")
            return TrialResult("ignored", "it did not know a code from its earlier reasoning")

        is_encrypted = profile.reads_ciphertext or profile.api == "messages"
        if not is_encrypted and (found := _run_trial(trial, {})).verdict in ("yes", "unknown"):
            return found
        found = self._reasoning_by_count(own)
        if found.verdict == "ignored" and profile.api == "responses" and not is_encrypted:
            forms = [{"reasoning": form} for form in ("content", "summary", "encrypted_content")]
            return self._prober.try_changed(trial, forms) or found
        return found

    def _reasoning_by_count(self, own: Answer) -> TrialResult:
        """Test by input tokens whether reasoning is read, for when it is encrypted or the model will not repeat it."""

        def count(items: list[Json]) -> int:
            answer = self._prober.ask(_round(items, "The code is 1."), tools=[_READ_NOTE])
            if answer.is_estimated or not answer.tokens()[0]:
                raise NoAnswer(TrialResult("unknown", "no code came back, and it counts no tokens"))
            return answer.tokens()[0]

        with_it = count(own.items)
        try:
            without_it = count([item for item in own.items if item.get("type") != "reasoning"])
        except NoAnswer as failure:
            if failure.finding.verdict != "refused":
                raise
            return TrialResult("yes", "a tool round without it is refused")
        if with_it > without_it:
            return TrialResult("yes", f"it adds {with_it - without_it} tokens to the prompt")
        return TrialResult("ignored", "it adds nothing to the prompt")

    def structured_output(self) -> TrialResult:
        code = _new_code()
        schema: Json = {"type": "object", "properties": {"ticket": {"type": "string", "enum": [code]}}}
        schema |= {"required": ["ticket"], "additionalProperties": False}
        wanted = {"format": {"type": "json_schema", "name": "ticket", "strict": True, "schema": schema}}
        answer = self._prober.ask([message("user", "Issue a ticket, as JSON.")], text=wanted)
        if json_or_none(_answer_text(answer)) == {"ticket": code}:
            return TrialResult("yes", "its answer fitted a schema that only the format gave")
        return TrialResult("ignored", "its answer did not fit the schema")

    def search(self) -> TrialResult:
        def trial(change: Json) -> TrialResult:
            asked = message("user", "Search the web once for the latest release of mitmproxy, and give its number.")
            answer = self._prober.ask([asked], change, tools=[{"type": "web_search", "external_web_access": True}])
            if any(call.get("status") != "failed" for call in _of_type(answer, "web_search_call")):
                return TrialResult("yes", "the upstream ran a search", change)
            return TrialResult("ignored", "the upstream ran no search")

        profile = self._prober.profile
        if profile.api != "responses":
            return TrialResult("no", "this protocol has none")
        if not profile.accepts("tools", "web_search"):
            return self._try_unlisted(trial, {"tools": "web_search", "items": "web_search_call"})
        found = _run_trial(trial, {})
        return found._replace(change=_NO_SEARCH) if found.is_ignored_or_refused else found

    def cache(self) -> TrialResult:
        rows = "\n".join(f"Shelf {number} holds {number * 7 % 90} jars." for number in range(_CACHED_LINES))
        items = [message("developer", f"Stock list {_new_code()}\n{rows}"), message("user", "Say only: counted")]
        self._prober.ask(items)
        read, cached, _ = self._prober.ask(items).tokens()
        if not cached:
            time.sleep(_CACHE_SECONDS)
            read, cached, _ = self._prober.ask(items).tokens()
        if cached:
            return TrialResult("yes", f"{cached} of {read} tokens were cached")
        return TrialResult("no", "it reported no cached tokens for a repeated prompt")

    def _try_unlisted(self, trial: Trial, kinds: dict[str, str]) -> TrialResult:
        """Try an ability that the profile does not list, unless the profile says that it is refused."""
        profile = self._prober.profile
        lists = {category: getattr(profile.reads, category) for category in kinds}
        missing = {name: given for name, given in lists.items() if given is not None and kinds[name] not in given}
        is_refused = any(kind in (getattr(profile.refuses, category) or ()) for category, kind in kinds.items())
        if is_refused or not missing:
            return TrialResult("no", "the profile rules it out, so it was not tried")
        found = _run_trial(trial, {"reads": {name: [*given, kinds[name]] for name, given in missing.items()}})
        return TrialResult("no", "as the profile says") if found.is_ignored_or_refused else found


def _plain_form() -> Json:
    return {key: value for key, value in built_in("plain").document.items() if key in ModelSettings.model_fields}


def _new_code() -> str:
    return f"K{random.randrange(10_000, 100_000)}"


def _notes_asked_for(answer: Answer) -> list[str]:
    calls = (call for call in _of_type(answer, "function_call") if call.get("name") == _READ_NOTE["name"])
    given = (json_or_none(str(call.get("arguments"))) for call in calls)
    return [str(arguments.get("name")).lower() for arguments in given if isinstance(arguments, dict)]


def _round(answered: list[Json], output: str) -> list[Json]:
    """Build a tool round. Each output is a list of parts, as most of Codex's are."""
    calls = (item for item in answered if item.get("type") == "function_call")
    outputs = [
        {"type": "function_call_output", "call_id": call.get("call_id"), "output": [text_part(output)]}
        for call in calls
    ]
    return [_ASK_FOR_THE_NOTE, *answered, *outputs]


def _picture(colours: list[str]) -> Json:
    picture, file = Image.new("RGB", (_STRIPE * len(colours), 2 * _STRIPE)), io.BytesIO()
    for place, colour in enumerate(colours):
        picture.paste(_COLOURS[colour], (place * _STRIPE, 0, (place + 1) * _STRIPE, picture.height))
    picture.save(file, "PNG")
    return {"type": "input_image", "image_url": f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"}
