"""Reading Codex's TOML files, and replacing a file whole or not at all."""

import os
import stat
from pathlib import Path

import tomlkit
from tomlkit.exceptions import ParseError, TOMLKitError

from relaycore.wire.errors import SettingError

BOM = "\ufeff"


def read_text(path: Path) -> str:
    """With its BOM and its line ends. A missing file is empty."""
    try:
        return path.read_bytes().decode()
    except FileNotFoundError:
        return ""
    except UnicodeError:
        raise SettingError(f"{path} is not UTF-8 text") from None


def parse(text: str, path: Path) -> tomlkit.TOMLDocument:
    try:
        return tomlkit.parse(text.removeprefix(BOM))
    except ParseError as error:
        raise SettingError(f"{path} is not valid TOML (at line {error.line}, column {error.col + 1})") from None
    except TOMLKitError as error:
        raise SettingError(f"{path} is not valid TOML: {error}") from None


def replace_file(path: Path, text: str) -> None:
    """A link stays a link, and the file keeps its mode."""
    target = path.resolve()
    if target.exists() and target.read_bytes() == text.encode():
        return
    target.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    draft = target.with_name(f".{target.name}.relaycore-{os.getpid()}")
    try:
        with open(draft, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            file.write(text.encode())
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            draft.chmod(stat.S_IMODE(target.stat().st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def remove_drafts(path: Path) -> None:
    """Those of a run that was killed."""
    target = path.resolve()
    for draft in target.parent.glob(".*.relaycore-[0-9]*"):
        draft.unlink(missing_ok=True)
