"""Keeping Python's garbage collector from work that finds nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """A step's many short-lived objects would keep setting off full garbage collections."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """torch and Lightning make a million objects that are never garbage."""
    if "torch" in sys.modules:
        yield
        return
    with collector_paused():
        yield
        gc.freeze()
