"""What the user is told: notices and the status line in Codex, the error that ends a turn, and headers."""

import re
from collections.abc import Collection
from pathlib import Path

from relaycore import shell
from relaycore.config.settings import home_flags
from relaycore.core.repair import Change, LossKind
from relaycore.core.repair.placeholders import is_own_notice
from relaycore.core.repair.rules.images import RefusedImage
from relaycore.core.wire.items import Json, input_items, json_text, text_of
from relaycore.core.wire.text import printable
from relaycore.core.wire.websocket import REASONING_INCLUDED
from relaycore.proxy.healing.classify import Cause
from relaycore.proxy.healing.remedy import edited_paths
from relaycore.proxy.healing.remedy_search import TryRemedies
from relaycore.proxy.turn.attempt import Attempt
from relaycore.proxy.turn.planner import Plan
from relaycore.proxy.turn.policy import ControlResult, GiveUp, Move, SendControl, Step
from relaycore.proxy.turn.threads import ThreadState, ThreadStore
from relaycore.proxy.turn.turn import Turn

_LONGEST_HEADER, _LONGEST_STATUS, _LONGEST_CAUSE = 1000, 160, 600
_PAGE = re.compile(r"<(!doctype|html)", re.IGNORECASE)
_PAGE_TITLE = re.compile(r"<title>([^<]*)", re.IGNORECASE)
_CODEX_VERSION = re.compile(r"[^/]*/(\d{1,6})\.(\d{1,6})\.")
_KNOWS_PARTIAL_ANSWERS = (0, 169)
"""The first Codex version that knows the `partial_answer` phase. Older ones get commentary, which they never hide."""


class Notices:
    """Shows notices to Codex's user, each once in a thread, as messages that stay on screen."""

    def __init__(self, home: Path, threads: ThreadStore) -> None:
        self._home, self._threads = home, threads

    def tell(self, turn: Turn, topic: str, text: str) -> None:
        """Tell the user something, unless this thread has been told of the topic.

        It shows above the answer, even one that has begun. If this answer cannot hold it, the next one does.
        """
        state = self._thread_state(turn)
        if turn.client.is_codex and not turn.replay and topic not in state.told:
            state.untold[topic] = printable(turn.redactor.text(text))

    def attach_to_stream(self, turn: Turn, attempt: Attempt) -> None:
        """Connect the turn's stream to the pending notices, so that they show if this attempt answers."""
        stream, headers, has_begun = turn.stream, turn.incoming.headers, False

        def take() -> list[str]:
            nonlocal has_begun
            lines = [] if has_begun else _failover(turn, attempt.plan)
            has_begun = True
            self.note_answer(turn, attempt)
            state = self._thread_state(turn)
            if untold := state.untold:
                state.told, state.untold = state.told.union(untold), {}
            return [*lines, *untold.values()]

        stream.holds_messages = can_show = _can_show(turn, attempt.plan)
        stream.take_notices = take if can_show else list
        stream.shows_status = can_show and headers.get("originator") != "codex_exec"
        version = _CODEX_VERSION.match(headers.get("user-agent", ""))
        if version and (int(version[1]), int(version[2])) < _KNOWS_PARTIAL_ANSWERS:
            stream.notice_phase = "commentary"

    def note_answer(self, turn: Turn, attempt: Attempt) -> None:
        """Tell of what the model has missed of the request, and of what the client misses of the answer."""
        plan, state = attempt.plan, self._thread_state(turn)
        items = input_items(plan.request.body)
        if new := {_topic(change): change for change in plan.users_losses if _topic(change) not in state.told}:
            # Codex keeps notices in its history, so they outlast a restart.
            said = "".join(text_of(item.get("content")) for item in items if is_own_notice(item))
            state.told |= {topic for topic, change in new.items() if change.loss_phrase in said}
            for topic, change in new.items():
                self.tell(turn, topic, self._line(change, plan))
        for line in attempt.reader.notices if _can_show(turn, plan) else ():
            # The topic counts the user's messages, so that these notices are repeated after each new one.
            self.tell(turn, f"{sum(item.get('role') == 'user' for item in items)} {line}", line)

    def _thread_state(self, turn: Turn) -> ThreadState:
        return self._threads.state_of(turn.owner, turn.thread)

    def _line(self, change: Change, plan: Plan) -> str:
        lost = f"For {printable(plan.destination, 120)}, {change.loss_phrase}."
        forget = self._command("lessons", "forget", plan.recalled.thread)
        if change.rule is RefusedImage:
            return f"{lost} Other images still arrive; after {forget} this one is sent again."
        remedy = next((one for one in plan.remedies if _is_due_to(change, one.overlay, dict(one.loses))), None)
        if remedy and remedy.scope == "turn":
            return f"{lost} It did not fit the model's context."
        if remedy:
            return f"{lost} The upstream refused it. If it does so again, that is kept; {forget} undoes this."
        if lesson := next((one for one in plan.lessons.applied if _is_due_to(change, one.remedy, one.loses)), None):
            forget = self._command("lessons", "forget", lesson.id)
            return f"{lost} The upstream has refused it before; {forget} undoes this."
        if change.loss == "image" and not plan.target.profile.reads_images:
            return f"{lost} This model reads no images; {self._command('models')} shows which do."
        return lost

    def _command(self, *words: str) -> str:
        return f"`{shell.join(['relaycore', *words, *home_flags(self._home)])}`"


def activity_of(turn: Turn, step: Step) -> str:
    """Say what the relay does about the last attempt's failure, and why, for a status line."""
    attempt = turn.attempts[-1]
    match step:
        case Move():
            doing = f"Moving to {printable(step.destination, 120)}"
        case SendControl():
            doing = "Looking for the cause"
        case TryRemedies():
            doing = f"Healing the request (attempt {len(turn.attempts) + 1})"
        case _:
            doing = f"Trying again (attempt {len(turn.attempts) + 1})"
    return f"{doing}: {_cause_of(turn, attempt, _LONGEST_STATUS).removeprefix('relaycore: ')}"


def error_message(turn: Turn, step: GiveUp, explain_command: str, home: Path) -> str:
    """Word the final error: the cause, then one step. Other clients than Codex get only what they can act on."""
    shown, is_codex = turn.attempts[step.shown], turn.client.is_codex
    assert shown.error
    plan, lines = shown.plan, [_cause_of(turn, shown, _LONGEST_CAUSE) if is_codex else shown.error.message]
    if shown.status == 404:
        lines.append(f"relaycore sent this to {plan.url}")
    # Codex may append to the last line, so backticks show where the text to copy ends.
    if step.forbidden:
        path = home / "profiles" / f"{plan.destination.channel.profile.name}.yaml"
        lines += [
            "relaycore changes no value that restricts cost, privacy, routing, or what the model may do or return.",
            f"To allow it, add this to {path}:",
            *(f"`{key}: {json_text(value)}`" for key, value in step.forbidden.overlay.items()),
        ]
    elif is_codex:
        lines += [_finding(turn, shown), f"For the details, run `{explain_command}`"]
    return turn.redactor.text("\n".join(filter(None, lines))) if len(lines) > 1 else shown.error.message


def _cause_of(turn: Turn, attempt: Attempt, limit: int) -> str:
    """Return one line that says how an attempt failed."""
    assert attempt.error
    words = turn.redactor.text(attempt.error.message)
    if _PAGE.match(words):
        words = title[1] if (title := _PAGE_TITLE.search(words)) else "a web page"
    words = printable(" ".join(words.split()), limit)
    if attempt.status < 300:  # The words may be the relay's own, and end in a line to copy.
        return words
    return f"{words or 'No reason was given'} ({attempt.status} from {printable(attempt.plan.destination, 120)})"


def _finding(turn: Turn, shown: Attempt) -> str:
    if shown.cause is Cause.MODERATION:
        return "A filter, policy or firewall refused this. relaycore does not evade that."
    refuses_all = turn.control_result(shown) is ControlResult.REFUSED_ALIKE and shown.status < 500
    if refuses_all and shown.cause not in (None, Cause.BUSY, Cause.SERVER_ERROR):
        return (
            "A tiny request without your content was refused alike, so the cause is the key, the account or the model."
        )
    return ""


def own_headers(turn: Turn) -> dict[str, str]:
    headers, attempt = {"x-relay-turn": turn.id}, turn.attempt
    if not attempt:
        return headers
    plan = attempt.plan
    if plan.target.profile.api != "responses":
        headers[REASONING_INCLUDED] = "true"  # Otherwise Codex counts signatures toward its compaction limit.
    if attempt.error:
        return headers
    if plan.remedies:
        headers["x-relay-healed"] = f"attempts={len(turn.attempts)}"
    if plan.destination in turn.destinations[1:]:
        headers["x-relay-failover"] = str(plan.destination)
    if lost := [*plan.loss_phrases, *attempt.reader.notices]:
        headers["x-relay-lost"] = turn.redactor.text("; ".join(lost))
    return {name: value.encode("unicode_escape").decode()[:_LONGEST_HEADER] for name, value in headers.items()}


def _is_due_to(change: Change, overlay: Json, kinds: Collection[LossKind]) -> bool:
    if change.loss == "setting":
        return change.detail in edited_paths(overlay)
    return change.loss in kinds


def _topic(change: Change) -> str:
    """Return what makes a loss new to the user. Each tool, setting and refused image is its own topic."""
    is_particular = change.loss in ("tool", "setting") or change.rule is RefusedImage
    return f"{change.loss} {change.detail}" if is_particular else str(change.loss)


def _can_show(turn: Turn, plan: Plan) -> bool:
    """Whether a person will see this answer in Codex. Summaries and side jobs' answers are read only by a program."""
    is_codex_stream = turn.client.is_codex and bool(plan.request.body.get("stream")) and not turn.replay
    return is_codex_stream and plan.is_repaired and not (plan.is_summary or turn.is_side_job)


def _failover(turn: Turn, plan: Plan) -> list[str]:
    """Return a notice that a later target is answering, since Codex's status line still shows the first."""
    if plan.destination not in turn.destinations[1:] or not (turn.warnings or plan.request.is_users_turn):
        return []
    detour = turn.detour or {}
    back = " The thread goes back once its limit is reset." if detour.get("until") else ""
    return [
        printable(
            f"{plan.destination} is answering, because {turn.destinations[0]} {detour.get('why', 'failed')}.{back}"
        )
    ]
