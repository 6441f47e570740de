"""Randomness keyed by what it is for, so that nothing depends on what ran before."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def stream(seed: int, *keys: int | str) -> np.random.Generator:
    """The generator for one purpose, such as `stream(seed, "sampling", round)`."""
    numbers = tuple(zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=numbers))


@contextmanager
def seeded_torch(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's global generators from `rng`, and put the caller's back afterwards."""
    seed = int(rng.integers(2**63))
    if device.type == "cpu":
        previous = torch.get_rng_state()
        torch.default_generator.manual_seed(seed)
        try:
            yield
        finally:
            torch.set_rng_state(previous)
    else:
        with torch.random.fork_rng([device], device_type=device.type):
            torch.default_generator.manual_seed(seed)
            # Not `torch.manual_seed`, which would also seed the other GPUs, for good.
            if device.type == "cuda":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.cuda.set_rng_state(state, device)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
            yield
