"""Random generators keyed by their purpose, so that no draw depends on what ran before it."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

CPU = torch.device("cpu")


def stream(seed: int, *keys: int | str) -> np.random.Generator:
    """Return a new generator for one purpose, such as `stream(seed, "sampling", round)`.

    Args:
        seed: The run's seed.
        keys: Words and numbers that name the purpose. The same keys give the same draws.
    """
    numbers = tuple(zlib.crc32(key.encode()) if isinstance(key, str) else key for key in keys)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=numbers))


@contextmanager
def seeded_torch(rng: np.random.Generator, device: torch.device = CPU) -> Iterator[None]:
    """Seed torch's global generators inside the block, and restore their states afterwards.

    Args:
        rng: The seed is drawn from it.
        device: Its generator is seeded as well as the CPU's.
    """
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
            # Not `torch.manual_seed`, which would also seed the other GPUs, and never restore them.
            if device.type == "cuda":
                state = torch.Generator(device).manual_seed(seed).get_state()
                torch.cuda.set_rng_state(state, device)
            elif device.type == "mps":
                torch.mps.manual_seed(seed)
            yield
