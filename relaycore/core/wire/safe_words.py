"""Reduce an upstream's error to the words and numbers that are known to reveal nothing about the user.

An error can quote the request, or name an account, a host or a key, in any form. So this is an allowlist: a word
stays only if it is listed here.
"""

import re
from collections.abc import Collection, Mapping
from functools import cached_property

from relaycore.core.wire.items import Json, json_text

MASK = "***"


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


SCHEMA_KEYWORDS = _words("""
    $anchor $comment $defs $dynamicAnchor $dynamicRef $id $recursiveAnchor $recursiveRef $ref $schema $vocabulary
    additionalItems additionalProperties allOf anyOf const contains contentEncoding contentMediaType contentSchema
    default definitions dependencies dependentRequired dependentSchemas deprecated description discriminator else
    encrypted enum example examples exclusiveMaximum exclusiveMinimum format if items maxContains maximum maxItems
    maxLength maxProperties minContains minimum minItems minLength minProperties multipleOf not nullable oneOf pattern
    patternProperties prefixItems properties propertyNames readOnly required then title type unevaluatedItems
    unevaluatedProperties uniqueItems writeOnly
""")
FIELD_NAMES = SCHEMA_KEYWORDS | _words("""
    acknowledged_safety_checks action actions allowed_callers allowed_domains allowed_tools annotations
    approval_request_id approve arguments attributes audio audio_url author authorization background cache_control
    call_id caller chat_template_kwargs city client_metadata code command commands compact_threshold connector_id
    container container_id content content_item_kinds content_item_metadata context context_management conversation
    country create_time data defer_loading definition detail diff display_height display_width effort enable_thinking
    encrypted_content end_index env environment error execution exit_code external_web_access file_data file_id
    file_ids file_url filename filters frequency_penalty function generate generate_summary headers hook id image_url
    include include_obfuscation include_usage index input input_audio input_schema instructions
    internal_chat_message_metadata_passthrough limit logit_bias logprobs max_completion_tokens max_num_results
    max_output_length max_output_tokens max_tokens max_tool_calls message messages metadata modalities mode model
    moderation n name namespace operation outcome output output_format output_schema outputs parallel_tool_calls
    parameters partial_images path pending_safety_checks personality phase presence_penalty previous_response_id
    prewarm prompt prompt_cache_breakpoint prompt_cache_key prompt_cache_options prompt_cache_retention provenance
    quality queries query ranking_options reason reasoning reasoning_content reasoning_effort
    reasoning_summary_delivery recipient refusal region require_approval response_format result results revised_prompt
    role safety_identifier schema search_content_types search_context_size seed server_description server_label
    server_url service_tier size sources start_index status stderr stdout stop store stream stream_options strict
    summary syntax temperature text thinking timeout_ms timezone tool_call_id tool_calls tool_choice tool_names tools
    top_k top_logprobs top_p truncation ttl turn_id url user user_location variables vector_store_ids verbosity
    tool_use version working_directory
""")
ENUM_VALUES = _words("""
    additional_tools agent_message apply_patch_call apply_patch_call_output code_interpreter_call compaction
    compaction_summary compaction_trigger computer_call computer_call_output configuration_update context_compaction
    custom_tool_call custom_tool_call_output file_search_call function_call function_call_output ghost_snapshot
    image_generation_call item_reference local_shell_call local_shell_call_output mcp_approval_request
    mcp_approval_response mcp_call mcp_list_tools message program program_output reasoning shell_call
    shell_call_output tool_search_call tool_search_output web_search_call response.create
    audio computer_screenshot container_file_citation encrypted_content file file_citation file_path image image_url
    input_audio input_file input_image input_text input_video output_audio output_text reasoning_text refusal
    summary_text text url url_citation
    allowed_tools apply_patch code_interpreter computer computer_use computer_use_preview custom file_search function
    image_generation local_shell mcp namespace programmatic_tool_calling shell tool_search web_search
    web_search_2025_08_26 web_search_preview web_search_preview_2025_03_11
    assistant developer system tool user client server harness skills commentary final_answer
    completed failed in_progress incomplete searching exec find find_in_page open_page search
    none minimal low medium high xhigh ultra max auto concise detailed original required always never any
    enabled disabled default flex priority scale fast standard all_turns current_turn sequential_cutoff in_memory 24h
    ephemeral approximate grammar lark regex json_object json_schema
    code_interpreter_call.outputs computer_call_output.output.image_url file_search_call.results
    message.input_image.image_url message.output_text.logprobs reasoning.encrypted_content
    web_search_call.action.sources web_search_call.results
    array boolean integer null number object string bool dict float int list str
    binary byte date date-time double duration email hostname int32 int64 ipv4 ipv6 time uint uint32 uint64 uri uuid
""")
API_WORDS = FIELD_NAMES | ENUM_VALUES
_ERROR_WORDS = _words("""
    a about above accept accepted accepts access account active adaptive after again against all allow allowed allows
    already also alternate an and another api appear are argument as at authentication available back bad balance
    base64 be because been before begin beginning begins below between billing blob block blocked blocks body both
    bound but by bytes caching call called calls can can't cannot char character characters chars chat check choice
    closed codex column completion completions connection contain contains continuation control corrupted could count
    credit credits current currently dashes declaration decode decrypt decrypted deepseek defined delimiter
    deserialize determine did different do does doesn't don't down duplicate during each either element elements empty
    encoded end ended endpoint endpoints engine entity entries enum eof equal errors exceed exceeded exceeding exceeds
    exhausted exist exists expect expected expecting expired extra failure false fewer field fields filter filtered
    final first flagged follow followed following for forbidden found from functions funds gateway gb gif given got
    greater hard harmful has have height here hosted however http id ids illegal images immediately implemented in
    inappropriate included incorrect inputs inside inspection instead insufficient interface internal interrupted into
    invalid is isn't it item its jpeg json kb key keys keyword kib large larger last later latest least length less
    letters level limited limits line literal long longer malformed management many match matches matching may mb mib
    mime min mismatch missing model's models modified more most multimodal multiple must names native needs new next
    no non non-empty numbers objects of on one only openai or order organization other out over overloaded parameter
    params parse parsed parsing part parts passed payload per permission permitted persisted pixels please png policy
    position preceding prefill present previous processing prohibited property provide provided provider px quota
    range rate reached read received redacted reduce refused rejected relay relaycore remove represent request
    requested requests require requires response responses resulted retry risk roles root safety same send sensitive
    sent sequence service set short should side signature single slow specified spend start stored strings struct
    supplied support supported supports tag target temporarily than that the there these this thought timed timeout to
    token tokens too top total true try types unable unauthorized unavailable under underscores unexpected union
    unique unknown unprocessable unrecognized unsafe unsupported untagged unterminated up uploaded upstream usage use
    used using valid validate validation value values variant verified violates violation was we webp were when where
    which while whitespace width will window with within without wrong yet you your \\u0000
""")

_NAME = r"[\w$]+"
# Pieces that touch are judged together, since a host, a path or a key may be made of harmless words.
_TOKEN = re.compile(
    rf"\d{{1,3}}(?:,\d{{3}})+\b|[A-Za-z]+'[st]\b|[*@/\\]*{_NAME}(?:\[\d*\]|[-.:*@/\\]+{_NAME})*|\*+|[^\s!-~]"
)
_PATH_STEP = re.compile(rf"\[(\d*)\]|\.?({_NAME})")
_PATH = re.compile(rf"{_NAME}(?:\[\d*\]|\.{_NAME})+")
_QUOTED = re.compile(r"""(?<!\w)(['"`])([^'"`]+)\1(?!\w)""")
_BEFORE_A_LIMIT = re.compile(
    r"(?:\b(?:max|maximum|min|minimum|limit|limited|most|least|than|up to|exceeds?|between(?: \d+ and)?|range)"
    r"(?:[ _](?:of|is|to|or|equal|allowed|the|a|context|length|size|value|number|model|tokens|max|items|images|tools))*"
    r"[ :=(\[]*(?:\d+, ?)?|[<>]=? ?)$",
    re.IGNORECASE,
)
_AFTER_A_LIMIT = re.compile(r" (?:\w+ )?(?:is |are )?(?:allowed|maximum|max|at most|or fewer|or less)\b")
_LIMIT = re.compile(r"(\d{1,9}|\d{1,3}(?:,\d{3}){1,2})(?:[KMG]i?B|px|k)?")
_MASKS = re.compile(r"\*\*\*(?:[ ,.;:-]*\*\*\*)+")
_STATUSES = _words("400 401 402 403 404 408 409 413 422 429 500 502 503 504")
_MAX_MESSAGE_LENGTH = 2000
# A run of this many words is unlikely to be in both the error and the request by chance.
_QUOTE_RUN_LENGTH = 4


def safe_error(
    message: str,
    body: Json,
    *,
    also: Collection[str] = (),
    stand_ins: Mapping[str, str] | None = None,
    phrases: Collection[str] = (),
) -> str:
    """Return the message with everything masked that is not known to be safe.

    `also` lists more safe words, and `phrases` are the upstream's own even if the request contains them.
    A name in `stand_ins` is replaced instead of masked.
    """
    message = " ".join(message[:_MAX_MESSAGE_LENGTH].split())
    redactor = _SafeWordFilter(message, body, also, stand_ins or {})
    tokens = list(_TOKEN.finditer(message))
    kept = list(map(redactor.safe_form, tokens))
    for index in redactor.quoted_indexes(tokens, kept, phrases):
        kept[index] = MASK
    replacements = iter(kept)
    return _MASKS.sub(MASK, _TOKEN.sub(lambda _: next(replacements), message))


class _SafeWordFilter:
    def __init__(self, message: str, body: Json, also: Collection[str], stand_ins: Mapping[str, str]) -> None:
        self._message, self._body, self._also, self._stand_ins = message, body, also, stand_ins

    @cached_property
    def _request(self) -> str:
        """The request as text, with white space collapsed as in the message."""
        return " ".join(re.sub(r"\\+[nrt]", " ", json_text(self._body)).split())

    def safe_form(self, found: re.Match[str]) -> str:
        token = found[0]
        # Replace a name only before a closing quote, since the error may also use it as an ordinary word.
        if token in self._stand_ins and self._message[found.end() : found.end() + 1] in ("'", '"', "`"):
            return self._stand_ins[token]
        if self._is_word(token) or self._is_limit(found) or (found.start() == 0 and token in _STATUSES):
            return token
        if token in self._stand_ins:
            return self._stand_ins[token]
        if _PATH.fullmatch(token) and self._is_path(token):
            return _PATH_STEP.sub(self._step, token)
        return MASK

    def quoted_indexes(self, tokens: list[re.Match[str]], kept: list[str], phrases: Collection[str]) -> set[int]:
        """Return the indexes of safe words that quote the request: in quotes, in a long run, or by a masked word."""
        message, quoted = self._message, set[int]()
        for first in range(len(tokens) - _QUOTE_RUN_LENGTH + 1):
            run = message[tokens[first].start() : tokens[first + _QUOTE_RUN_LENGTH - 1].end()]
            if not any(run in phrase for phrase in phrases) and run in self._request:
                quoted.update(range(first, first + _QUOTE_RUN_LENGTH))
        for found in _QUOTED.finditer(message):
            if " " in found[2] and found[2].rstrip(". …") in self._request:
                quoted |= {at for at, token in enumerate(tokens) if found.start() < token.start() < found.end()}
        pairs = [(at, at + 1) for at in range(len(tokens) - 1)]
        for masked, beside in (*pairs, *(pair[::-1] for pair in reversed(pairs))):
            if (kept[masked] == MASK or masked in quoted) and kept[beside] != MASK and beside not in quoted:
                phrase = message[tokens[min(masked, beside)].start() : tokens[max(masked, beside)].end()]
                if phrase in self._request:
                    quoted.add(beside)
        return quoted

    def _is_word(self, word: str) -> bool:
        if word in API_WORDS or word in self._also:
            return True
        # Codes such as `context_length_exceeded` are many, but are made of few words.
        pieces = re.split(r"[_-]|(?<=[a-z])(?=[A-Z][a-z])", word)
        are_known = all(piece.lower() in _ERROR_WORDS or piece.lower() in API_WORDS for piece in pieces)
        return are_known and (len(pieces) == 1 or word not in self._request)

    def _is_path(self, token: str) -> bool:
        """Whether the token is a path into the request, and not a host whose first label is a field's name."""
        first, *rest = re.findall(_NAME, token)
        is_indexed = "[" in token or any(map(str.isdecimal, rest))
        is_field = first in FIELD_NAMES or first == "body"
        return is_field and (is_indexed or first in self._body or all(name in API_WORDS for name in rest))

    def _step(self, step: re.Match[str]) -> str:
        name = step[1] or step[2] or ""
        is_index = name.isascii() and name.isdecimal() and len(name) < 7 and self._is_index(int(name))
        if not name or is_index or name in API_WORDS or name in self._also or name == "body":
            return step[0]
        return step[0].replace(name, self._stand_ins.get(name, MASK))

    def _is_index(self, number: int) -> bool:
        # Repair can add items, so an index may be past the end of the client's own list.
        longest = max((len(value) for value in self._body.values() if isinstance(value, list)), default=0)
        return number < 2 * longest + 20 or (number < 1000 and str(number) not in self._request)

    def _is_limit(self, found: re.Match[str]) -> bool:
        """Whether the token is a number that the error calls a limit, and that cannot come from the request."""
        if not (number := _LIMIT.fullmatch(found[0])) or not found[0].isascii():
            return False
        before = self._message[max(0, found.start() - 80) : found.start()]
        if not (_BEFORE_A_LIMIT.search(before) or _AFTER_A_LIMIT.match(self._message, found.end())):
            return False
        digits = number[1].replace(",", "")
        size = int(digits)
        is_likely = size < 1000 or (size % 1000 == 0 and size < 10**7) or (size + 1).bit_count() == 1
        return is_round(size) or (is_likely and not (digits in self._request or number[1] in self._request))


def is_round(number: int) -> bool:
    """Whether a number is too common to identify anyone."""
    return number <= 20 or number % 1024 == 0 or number.bit_count() == 1 or len(str(number).rstrip("0")) == 1
