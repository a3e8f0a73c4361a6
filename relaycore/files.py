"""Replace files atomically, remove them, and make private folders."""

import os
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import BinaryIO

_DRAFT_PREFIX, _DRAFT_SUFFIX = ".relaycore-", ".part"
_OPEN_FILES_ARE_LOCKED = os.name == "nt"
_WAIT_SECONDS = 2


def replace_file(path: Path, content: str | bytes) -> None:
    """Replace a file's content, unless it has this content already."""
    data = content.encode() if isinstance(content, str) else content
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as file:
            file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Open a draft that replaces `path` if the block ends without an exception.

    A new file and its new folders are for this user alone. An existing file keeps its links, owner and permissions.
    """
    target = path.resolve()
    make_private_folder(target.parent)
    descriptor, name = tempfile.mkstemp(_DRAFT_SUFFIX, _DRAFT_PREFIX, target.parent)
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            yield file
            file.flush()
            os.fsync(descriptor)
        if (target.exists() and not _copy_attributes(draft, target)) or not _try_to_rename(draft, target):
            _overwrite(target, draft)
    finally:
        remove_file(draft)


def remove_file(path: Path) -> None:
    """Remove a file if it exists."""
    _when_closed(lambda: path.unlink(missing_ok=True))


def prune_file(path: Path) -> None:
    """Remove an old file, or leave it to the next pruning if Windows refuses because it is open."""
    with suppress(PermissionError) if _OPEN_FILES_ARE_LOCKED else nullcontext():
        path.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Remove the drafts that a killed process left beside this file."""
    for draft in path.resolve().parent.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"):
        prune_file(draft)


def make_private_folder(folder: Path) -> None:
    for one in reversed((folder, *folder.parents)):
        if not one.is_dir():
            one.mkdir(mode=0o700, exist_ok=True)


def _when_closed(act: Callable[[], object]) -> None:
    """Rename or remove a file. On Windows that must wait for those who have it open, such as a virus scanner."""
    deadline = time.monotonic() + _WAIT_SECONDS
    while _OPEN_FILES_ARE_LOCKED and time.monotonic() < deadline:
        with suppress(PermissionError):
            act()
            return
        time.sleep(0.02)
    act()


def _try_to_rename(draft: Path, target: Path) -> bool:
    """Rename the draft. Return False if the target stays open on Windows, where it may still be written in place."""
    try:
        _when_closed(lambda: draft.replace(target))
    except PermissionError:
        if _OPEN_FILES_ARE_LOCKED and target.exists():
            return False
        raise
    return True


def _copy_attributes(draft: Path, target: Path) -> bool:
    """Give the draft the target's owner and mode. Return False if it has hard links or an owner we cannot set."""
    wanted, given = target.stat(), draft.stat()
    if wanted.st_nlink > 1:
        return False
    if sys.platform != "win32" and (wanted.st_uid, wanted.st_gid) != (given.st_uid, given.st_gid):
        try:
            os.chown(draft, wanted.st_uid, wanted.st_gid)
        except PermissionError:
            return False
    shutil.copystat(target, draft)
    os.utime(draft)
    return True


def _overwrite(target: Path, draft: Path) -> None:
    """Write the draft into the target in place, without emptying it first. Deleting the draft frees the space."""
    content = draft.read_bytes()
    draft.unlink()
    with target.open("r+b") as file:
        file.write(content)
        file.truncate()
