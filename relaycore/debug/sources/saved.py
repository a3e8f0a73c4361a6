"""Load saved requests by a file's name or by an id. An id that one command prints works in every other."""

import re
from collections.abc import Callable, Collection, Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple

import orjson

from relaycore.codex.configuration import configuration, provider_urls
from relaycore.config.routing.environment import codex_home
from relaycore.config.settings import Settings
from relaycore.core.repair import Target
from relaycore.core.wire.codex import COMPACTION_METADATA
from relaycore.core.wire.errors import SettingError
from relaycore.core.wire.items import LITE_HEADER, Json
from relaycore.core.wire.limits import MIB
from relaycore.debug.sources.codex_request import ThreadRequest
from relaycore.debug.sources.exchange import Exchange, UnreadableSource, read_documents
from relaycore.debug.sources.rollout import Rollout
from relaycore.debug.sources.rollout_files import is_rollout
from relaycore.debug.sources.threads import list_threads, short_thread, thread_ids
from relaycore.profiles.library import from_stored
from relaycore.proxy.history.marks import request_of
from relaycore.records.failures import FailureDumps
from relaycore.records.in_flight import TurnInFlight, turns_in_flight
from relaycore.records.journal import Journal, JournalEntry
from storage import LoggedTurn, SessionLog, upkeep

_MAX_JSON_FILE_BYTES = 1024 * MIB
_SHORTEST_TURN_ID = 4
_IDS_LISTED = 5
_LISTS = "`relaycore log` lists the turns, and `relaycore threads` the threads"


class IdMatch(NamedTuple):
    """The thread and turn that an id stands for."""

    thread: str
    entry: JournalEntry | None
    """The turn, or the thread's latest."""
    response_id: str
    is_turn: bool
    running: TurnInFlight | None = None


def look_up(settings: Settings, given: str) -> IdMatch | None:
    """Find a turn by any of its ids or the start of the relay's, or a thread by its id or either end of that."""
    with closing(Journal(settings.home)) as journal, closing(SessionLog(settings.storage)) as log:
        has_log = settings.storage.database.exists()
        if entry := journal.turn(given):
            return IdMatch(entry.thread, entry, entry.response_id, True)
        if has_log and (header := log.header(None, given)):
            return IdMatch(header.thread, None, given, True)
        if running := next((turn for turn in turns_in_flight(settings.home) if turn.id == given), None):
            return IdMatch(running.thread, None, "", True, running)
        heads = {row["thread"]: row["response_id"] for row in upkeep.threads(log)} if has_log else {}
        if thread := _one_of({*thread_ids(), *heads, *journal.ids_with(given, "thread")}, given, "threads"):
            entry = journal.latest_of(thread)
            return IdMatch(thread, entry, entry.response_id if entry else heads.get(thread, ""), False)
        if len(given) >= _SHORTEST_TURN_ID and (turn_id := _one_of(journal.ids_with(given, "id"), given, "turns")):
            return look_up(settings, turn_id)
    return None


def _one_of(ids: Collection[str], given: str, plural: str) -> str | None:
    """Return the one id that starts or ends with `given`. Raises `SettingError` if several do."""
    if not given or given in ids:
        return given or None
    part = given.lower()
    found = sorted(one for one in ids if one.lower().startswith(part))
    found = found or sorted(one for one in ids if one.lower().endswith(part) or short_thread(one) == part)
    # The ids of a thread's background jobs start with the thread's own.
    if len(found) > 1 and not all(one.startswith(f"{found[0]}-") for one in found[1:]):
        listed = ", ".join([*found[:_IDS_LISTED], "..."] if len(found) > _IDS_LISTED else found)
        raise SettingError(f"{given} is ambiguous: it fits the ids of {len(found)} {plural} ({listed}).")
    return found[0] if found else None


class SavedRequests:
    """Loads what a command's SOURCE names. A source that cannot be read at all raises `SettingError`."""

    def __init__(
        self, settings: Settings, read_dump: Callable[[BinaryIO], Iterator[Exchange]], warn: Callable[[str], None]
    ) -> None:
        self._settings, self._read_dump, self._warn = settings, read_dump, warn
        self._failures = FailureDumps(settings.home, settings.options.keep_failures)

    def load(self, source: str | None, prefers_turns: bool = False) -> list[Exchange]:
        """Load the requests of a file or an id.

        No source means the latest failure, and a thread means the request that Codex would send next. With
        `prefers_turns`, both mean the latest turn.
        """
        if source is None:
            return [self._latest_turn() if prefers_turns else self._latest_failure()]
        if (path := Path(source)).exists():
            return [self._from_rollout(path)] if _holds_a_rollout(path) else self._read(path)
        if dump := self._failures.find(source):
            return [self._from_failure(dump)]
        named = look_up(self._settings, source) if prefers_turns else None
        has_turn = named and (named.entry or named.running)
        if not has_turn and (rollout := _rollout_of(_one_of(thread_ids(), source, "threads"))):
            return [self._from_rollout(rollout)]
        if named := named or look_up(self._settings, source):
            return [self._turn(named)]
        raise _not_found(source, f"the id of a turn or a thread; {_LISTS}")

    def earlier(self, exchange: Exchange) -> Exchange | None:
        """Return the thread's last accepted turn before this one."""
        if exchange.earlier:
            return exchange.earlier
        if exchange.entry:
            entry = self.earlier_entry(exchange)
            return _logged_exchange(self._settings, entry, entry.response_id) if entry else None
        parent = exchange.logged and exchange.logged.header.parent_id
        return _logged_exchange(self._settings, None, parent) if parent else None

    def earlier_entry(self, exchange: Exchange) -> JournalEntry | None:
        if exchange.earlier:
            return exchange.earlier.entry
        with closing(Journal(self._settings.home)) as journal:
            return journal.accepted_before(exchange.entry) if exchange.entry else None

    def thread(self, given: str) -> ThreadRequest:
        """Load a thread of Codex's by its rollout's path, or by any id of it or of one of its turns."""
        if Path(given).exists():
            return self._read_rollout(Path(given))
        # Codex's files are searched first, so this works even if the relay's are damaged.
        thread = _one_of(thread_ids(), given, "threads")
        if not thread and (named := look_up(self._settings, given)):
            thread = named.thread
        if path := _rollout_of(thread):
            return self._read_rollout(path)
        raise _not_found(given, f"a thread in {codex_home()}; `relaycore threads` lists them")

    def _latest_failure(self) -> Exchange:
        if dump := self._failures.latest():
            return self._from_failure(dump)
        raise SettingError(
            f"No failed turn is kept in {self._settings.home}. If Codex failed without the relay, "
            "`relaycore threads` finds the thread; or name a file, or a turn from `relaycore log`."
        )

    def _latest_turn(self) -> Exchange:
        with closing(Journal(self._settings.home)) as journal:
            for entry in journal.entries(latest=1):
                return self._turn(IdMatch(entry.thread, entry, entry.response_id, True))
        raise SettingError(f"No turn is recorded in {self._settings.home}; name a file or a thread. {_LISTS}.")

    def _turn(self, named: IdMatch) -> Exchange:
        if running := named.running:
            raise SettingError(
                f"Turn {running.id} is still running, with nothing from {running.channel} for "
                f"{running.silence():.0f} seconds. It is recorded when it ends; `relaycore log -f` follows it."
            )
        entry = named.entry
        if entry and (dump := self._failures.find(entry.id)):
            return self._from_failure(dump)
        if exchange := _logged_exchange(self._settings, entry, named.response_id):
            return exchange
        if entry is None:
            raise SettingError(f"Thread {named.thread} is no longer kept.")
        return Exchange.of_record(entry)

    def _from_failure(self, dump: Path) -> Exchange:
        exchange = self._read(dump)[0]
        with closing(Journal(self._settings.home)) as journal:
            exchange.entry = exchange.entry or journal.turn(exchange.label)
        return exchange

    def _read(self, path: Path) -> list[Exchange]:
        exchanges: list[Exchange] = []
        try:
            with path.open("rb") as file:
                if not file.peek(1):
                    raise UnreadableSource("it is empty")
                if re.match(rb"\d+:", file.peek(16)):
                    found = self._read_dump(file)
                elif path.stat().st_size > _MAX_JSON_FILE_BYTES:
                    raise UnreadableSource(f"it is larger than the limit of {_MAX_JSON_FILE_BYTES // MIB} MiB")
                else:
                    found = read_documents(file.read())
                for exchange in found:
                    exchanges.append(exchange)
        except OSError as error:
            raise SettingError(f"{path}: {error.strerror}.") from None
        except UnreadableSource as error:
            if not exchanges:
                raise SettingError(f"{path}: {error}.") from None
            self._warn(f"{path}: {error}. The {len(exchanges)} requests before that point were read.")
        if not exchanges:
            raise SettingError(f"{path}: it holds no request to /responses.")
        last_of_thread: dict[str, Exchange] = {}
        for number, exchange in enumerate(exchanges if len(exchanges) > 1 else (), 1):
            exchange.number = number
            if thread := exchange.thread or exchange.text_field("prompt_cache_key"):
                exchange.earlier = last_of_thread.get(thread)
                if exchange.status < 300 and not exchange.failure:  # Only an accepted request can have been cached.
                    last_of_thread[thread] = exchange
        return exchanges

    def _read_rollout(self, path: Path) -> ThreadRequest:
        try:
            if not path.is_file():
                raise UnreadableSource("it is not a regular file")
            rollout = Rollout(path)
        except UnreadableSource as error:
            raise SettingError(f"{path}: {error}.") from None
        except OSError as error:
            raise SettingError(f"{error.filename or path}: {error.strerror}.") from None
        for warning in rollout.warnings:
            self._warn(f"Warning: {warning}")
        return ThreadRequest(rollout, SessionLog(self._settings.storage))

    def _from_rollout(self, path: Path) -> Exchange:
        request = self._read_rollout(path)
        rollout, state = request.rollout, request.rollout.state
        if not request.stored:
            raise SettingError(f"{path}: this thread has no history yet.")
        if not request.logged:
            self._warn("The session log does not have this thread, so its tools were inferred from the rollout.")
        body = request.body(state.model or self._configured_model())
        label = f"thread {rollout.id}" if request.logged else f"thread {rollout.id} (tools inferred)"
        exchange = Exchange(label, orjson.dumps(body), status=state.status, failure=state.error, is_from_rollout=True)
        exchange.headers = {"thread-id": rollout.id} | ({LITE_HEADER: "true"} if request.is_lite else {})
        if not self._settings.router.route_for(body["model"]):
            with suppress(SettingError):
                exchange.url = provider_urls(configuration(codex_home())).get(rollout.provider, "")
        return exchange

    def _configured_model(self) -> str:
        model = str(configuration(codex_home()).get("model") or "unknown")
        self._warn(
            f"This rollout names no model, so it counts as {model}; --model says which upstream to judge it for."
        )
        return model


def _not_found(given: str, other_meaning: str) -> SettingError:
    if re.fullmatch(r"[\w-]*", given):
        return SettingError(f"{given} is neither a file nor {other_meaning}.")
    return SettingError(f"{given}: No such file or directory.")


def _rollout_of(thread: str | None) -> Path | None:
    return next((Path(one.file) for one in list_threads(None, [thread]) if one.id == thread), None) if thread else None


def _holds_a_rollout(path: Path) -> bool:
    if not path.is_file():  # What is read from a pipe cannot be read again.
        return False
    with path.open("rb") as file:
        start = file.read(4096)
    return is_rollout(start) or (path.name.startswith("rollout-") and ".jsonl" in path.name)


def _logged_exchange(settings: Settings, entry: JournalEntry | None, response_id: str) -> Exchange | None:
    """Rebuild a successful turn from the session log and the journal, or return None if it is not logged."""
    if not (response_id and settings.storage.database.exists()):
        return None
    with closing(SessionLog(settings.storage)) as log, closing(Journal(settings.home)) as journal:
        # Some servers give every answer the same id.
        turn = log.load(None, response_id, entry.thread if entry else None)
        recipe = journal.recipe(entry.id) if entry else None
    if turn is None:
        return None
    header, details, body = turn.header, turn.header.details, request_of(turn)
    answer = _answer(turn, len(body["input"]), entry)
    if recipe and recipe.own_items is not None and not body.get("previous_response_id"):
        own = body["input"][max(0, len(body["input"]) - recipe.own_items) :]
        body |= {"previous_response_id": header.parent_id, "input": own}
    if entry and entry.label == "compaction":
        # The log leaves `client_metadata` out, and this is all that the relay reads of it.
        body["client_metadata"] = COMPACTION_METADATA

    exchange = Exchange.of_record(entry) if entry else Exchange(response_id, b"", status=200)
    exchange.request, exchange.reply = orjson.dumps(body), orjson.dumps(answer)
    exchange.channel, exchange.owner, exchange.logged, exchange.recipe = header.channel, header.owner, turn, recipe
    exchange.headers = {"thread-id": header.thread}
    if recipe:
        exchange.target = Target(from_stored({"profile": recipe.profile}), details["model"], origin=recipe.origin)
    else:
        profile = from_stored(details, settings.profiles)
        exchange.target = Target.of(profile, details["model"], details.get("client_model", ""))
    return exchange


def _answer(turn: LoggedTurn, start: int, entry: JournalEntry | None) -> Json:
    answer = {"id": turn.header.response_id, "object": "response", "status": "completed", "output": turn.items[start:]}
    if entry is None:
        return answer
    usage = {
        "input_tokens": entry.input_tokens,
        "input_tokens_details": {"cached_tokens": entry.cached_tokens},
        "output_tokens": entry.output_tokens,
    }
    status = "completed" if entry.ending == "completed" else "incomplete"
    return answer | {"status": status, "model": entry.answered_by or entry.upstream_model, "usage": usage}
