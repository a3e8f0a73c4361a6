"""Imports are most of the time that `relaycore codex` takes to start."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

_AUTHORITIES = "SSL_CERT_FILE"


@contextmanager
def without_collection() -> Iterator[None]:
    """Imports make little garbage, and looking for it is a fifth of their time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


@contextmanager
def without_unused_extras() -> Iterator[None]:
    """sqlite-utils imports numpy and pandas if it can. aiohttp loads the system's authorities twice, for default
    contexts that the relay does not use."""
    hidden, before = {"numpy", "pandas"} - sys.modules.keys(), os.environ.get(_AUTHORITIES)
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    os.environ[_AUTHORITIES] = os.devnull
    try:
        yield
    finally:
        for name in hidden:
            del sys.modules[name]
        if before is None:
            del os.environ[_AUTHORITIES]
        else:
            os.environ[_AUTHORITIES] = before
