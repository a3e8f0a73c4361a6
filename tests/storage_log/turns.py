import sqlite3
from contextlib import closing

from storage import Config, Header, LoggedTurn, SessionLog


class Clock:
    now = 1_800_000_000.0

    def __call__(self):
        return self.now


def open_log(folder, clock=None, **config):
    return SessionLog(Config(folder, **config), clock or Clock())


def turn(number, items, parent="previous", thread="t", pending=(), owner="me"):
    parent = (f"r{number - 1}" if number > 1 else None) if parent == "previous" else parent
    return LoggedTurn(Header(owner, thread, f"r{number}", parent, "deepseek"), items, {"model": "m"}, list(pending))


def grow(log, count, thread="t", first=1):
    for number in range(first, first + count):
        log.save(turn(number, items_at(number), thread=thread, pending=[{"call_id": f"c{number}"}]))


def items_at(number):
    return [{"n": index} for index in range(number)]


def sql(folder, statement, *parameters):
    with closing(sqlite3.connect(folder / "sessions.db")) as connection, connection:
        return connection.execute(statement, parameters).fetchall()


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
