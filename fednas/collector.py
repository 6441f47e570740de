"""Ways to keep Python's garbage collector from spending time where it would find nothing."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def collector_paused() -> Iterator[None]:
    """Turn the garbage collector off inside the block.

    A training step's many short-lived objects would keep setting off full collections.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def lasting_imports() -> Iterator[None]:
    """Pause the garbage collector for a block of imports, and exempt their objects from then on.

    torch and Lightning make a million objects that never become garbage. If torch is already
    imported, this does nothing.
    """
    if "torch" in sys.modules:
        yield
        return
    with collector_paused():
        yield
        gc.freeze()
