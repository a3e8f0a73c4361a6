"""OpenAI's `/responses` and its ChatGPT variant, with ciphertext that only its own account can send back."""

import hashlib
import json
import secrets

from relaycore.sim import openai_checks as checks
from relaycore.sim.images import check_for_openai
from relaycore.sim.script import (
    Json,
    Rejection,
    Reply,
    Request,
    Say,
    Script,
    ScriptedCall,
    ask,
    item_events,
    items_of,
    json_reply,
    reply_with,
    say_done,
)


class OpenAI:
    def __init__(
        self, script: Script = say_done, chatgpt: bool = False, rejects_inside_200: bool = False, trusting: bool = False
    ) -> None:
        """A `trusting` simulator accepts any plausible ciphertext or response id, as captured requests need."""
        self.script, self.chatgpt = script, chatgpt
        self.rejects_inside_200, self.trusting = rejects_inside_200, trusting
        self._stored: dict[tuple[str, str], list[Json]] = {}
        self._stored_items: set[tuple[str, str]] = set()
        self._reasoning_before: dict[str, str] = {}

    def __call__(self, request: Request) -> Reply:
        identity = request.headers.get("chatgpt-account-id") or request.headers.get("authorization", "")
        account = hashlib.sha256(identity.encode()).hexdigest()[:12]
        body = request.body
        response = {"id": _new_id("resp"), "object": "response", "created_at": 0, "model": body["model"]}
        created = {"type": "response.created", "response": {**response, "status": "in_progress", "output": []}}
        try:
            history = self._accept(body, account)
        except Rejection as rejection:
            if rejection.code == "detail":
                return json_reply({"detail": str(rejection)}, 400)
            if not self.rejects_inside_200:
                return rejection.reply()
            failed = {**response, "status": "failed", "error": {"code": rejection.code, "message": str(rejection)}}
            return reply_with([created, {"type": "response.failed", "response": failed}], stream=True)

        request.prompt = json.dumps([body.get("instructions"), history], ensure_ascii=False)
        if history and history[-1].get("type") == "compaction_trigger":
            output = [{"type": "compaction", "id": _new_id("cmp"), "encrypted_content": _seal(account)}]
        else:
            output = self._output(ask(self.script, request), account)
        if body.get("store") is not False:
            self._stored[account, response["id"]] = history + output
            self._stored_items.update((account, item["id"]) for item in output)
        tokens = len(request.prompt) // 4
        usage = {"input_tokens": tokens, "output_tokens": 9, "total_tokens": tokens + 9}
        response |= {"status": "completed", "output": [] if self.chatgpt else output, "usage": usage}
        events = [created, *item_events(output), {"type": "response.completed", "response": response}]
        return reply_with(events, bool(body.get("stream")))

    def _accept(self, body: Json, account: str) -> list[Json]:
        items = items_of(body)
        if self.chatgpt:
            checks.check_chatgpt(body, items)
        check_for_openai(body)
        checks.check_strings(items)
        checks.check_items(
            items,
            can_open=lambda sealed: sealed.startswith("gAAAA" if self.trusting else f"gAAAAA{account}"),
            is_stored=lambda item_id: (
                (account, item_id) in self._stored_items
                or (self.trusting and body.get("store") is not False and item_id.startswith("rs"))
            ),
        )
        if previous := body.get("previous_response_id"):
            if (account, previous) in self._stored:
                items = self._stored[account, previous] + items
            elif self.trusting:
                return items
            else:
                raise Rejection(f"Previous response with id '{previous}' not found.", "previous_response_not_found")
        checks.check_pairing(items)
        checks.check_partners(items, self._reasoning_before)
        checks.check_namespaces(body, items)
        return items

    def _output(self, say: Say, account: str) -> list[Json]:
        text = {"type": "output_text", "text": say.text, "annotations": []}
        message = {"type": "message", "id": _new_id("msg"), "role": "assistant", "content": [text]}
        output = say.in_order(message, [_call(call) for call in say.calls])
        if not (say.reasoning and output):
            return output
        summary = [{"type": "summary_text", "text": say.reasoning}]
        reasoning_id = _new_id("rs")
        self._reasoning_before[output[0]["id"]] = reasoning_id
        reasoning = {"type": "reasoning", "id": reasoning_id, "summary": summary, "encrypted_content": _seal(account)}
        return [reasoning, *output]


def _new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(12)}"


def _seal(account: str) -> str:
    return f"gAAAAA{account}{secrets.token_urlsafe(48)}"


def _call(call: ScriptedCall) -> Json:
    item = {"call_id": _new_id("call"), "name": call.name, "status": "completed"}
    if call.namespace:
        item["namespace"] = call.namespace
    if isinstance(call.arguments, str):
        return {"type": "custom_tool_call", "id": _new_id("ctc"), **item, "input": call.arguments}
    return {"type": "function_call", "id": _new_id("fc"), **item, "arguments": json.dumps(call.arguments)}
