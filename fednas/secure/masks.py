"""Masks that cancel in a sum (Bonawitz et al., 2017), on integers modulo 2³²."""

import math

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import ChaCha20

WORD = np.dtype("<u4")
# The total stays within ±2³⁰ steps, which leaves a bit for each site's rounding.
TOTAL_BITS = 30
BLOCK_WORDS = 2**15  # masked at a time, so that the stream stays in the CPU's cache
ZEROS = memoryview(bytes(BLOCK_WORDS * WORD.itemsize))


def add_mask(words: np.ndarray, seed: bytes, sign: int) -> None:
    """Add (sign 1) or subtract (sign −1) the seed's ChaCha20 stream, in place."""
    encryptor = Cipher(ChaCha20(seed, bytes(16)), mode=None).encryptor()
    operation = np.add if sign > 0 else np.subtract
    for start in range(0, len(words), BLOCK_WORDS):
        block = words[start : start + BLOCK_WORDS]
        operation(block, np.frombuffer(encryptor.update(ZEROS[: block.nbytes]), WORD), out=block)


def pair_sign(site: int, other_site: int) -> int:
    """Of two sites, the one with the lower number adds their mask, and the other subtracts it."""
    return 1 if site < other_site else -1


def steps(exponents: np.ndarray, sites: int) -> np.ndarray:
    """Give the value of one integer step, if no site's values exceed ±2 ** exponents."""
    return np.ldexp(1.0, exponents.astype(int) + math.ceil(math.log2(sites)) - TOTAL_BITS)


def to_words(in_steps: np.ndarray, sites: int) -> np.ndarray:
    """Round values to integers. Raises ValueError where that many sites' total could overflow."""
    if not np.abs(in_steps).max(initial=0) <= 2**TOTAL_BITS / sites:
        raise ValueError("the values do not fit the scale of their sum")
    return np.rint(in_steps).astype("<i4").view(WORD)


def from_words(words: np.ndarray) -> np.ndarray:
    """Read an unmasked total, in steps."""
    return words.view("<i4").astype(np.float64)
