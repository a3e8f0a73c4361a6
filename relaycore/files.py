"""Replacing a file whole or not at all."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

_DRAFT_PREFIX, _DRAFT_SUFFIX = ".relaycore-", ".part"


def replace_file(path: Path, content: str | bytes) -> None:
    """A file that has this content already is not touched."""
    data = content.encode() if isinstance(content, str) else content
    if not (path.is_file() and path.read_bytes() == data):
        with replacing(path) as file:
            file.write(data)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """What is written reaches `path` once the block has ended well.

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
        if not target.exists() or _make_like(draft, target):
            draft.replace(target)
        else:
            _overwrite(target, draft)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those that a killed process left beside this file."""
    for draft in path.resolve().parent.glob(f"{_DRAFT_PREFIX}*{_DRAFT_SUFFIX}"):
        draft.unlink(missing_ok=True)


def make_private_folder(folder: Path) -> None:
    for one in reversed((folder, *folder.parents)):
        if not one.is_dir():
            one.mkdir(mode=0o700, exist_ok=True)


def _make_like(draft: Path, target: Path) -> bool:
    """False if the draft cannot stand in: the target has another name too, or an owner that we may not give."""
    wanted, given = target.stat(), draft.stat()
    if wanted.st_nlink > 1:
        return False
    if (wanted.st_uid, wanted.st_gid) != (given.st_uid, given.st_gid):
        try:
            os.chown(draft, wanted.st_uid, wanted.st_gid)
        except PermissionError:
            return False
    shutil.copystat(target, draft)
    os.utime(draft)
    return True


def _overwrite(target: Path, draft: Path) -> None:
    """In one write, into the room that the draft has shown to be there. The file is never empty meanwhile."""
    content = draft.read_bytes()
    draft.unlink()
    with target.open("r+b") as file:
        file.write(content)
        file.truncate()
