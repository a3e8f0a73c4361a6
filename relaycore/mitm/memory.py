"""Suit the process's memory to requests of many megabytes."""

import ctypes
import gc
import platform

_OBJECTS_BETWEEN_COLLECTIONS = 10_000
_M_ARENA_MAX = -8


def tune() -> None:
    # Parsing a long history triggers collections, which need not be many, nor visit all that start-up made.
    gc.freeze()
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    if platform.libc_ver()[0] == "glibc":
        # With a heap for each thread, what one has freed is of no use to the next, which must fault in new pages.
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
