"""Masks that cancel in a sum over sites (Bonawitz et al., 2017).

A site divides its values by a step size, and rounds them to words, which are integers modulo 2³².
A mask is a pseudorandom stream of words, which one site of a pair adds and the other subtracts.
"""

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
    """Add (sign 1) or subtract (sign −1) the ChaCha20 stream of a 32-byte seed, in place."""
    encryptor = Cipher(ChaCha20(seed, bytes(16)), mode=None).encryptor()
    operation = np.add if sign > 0 else np.subtract
    for start in range(0, len(words), BLOCK_WORDS):
        block = words[start : start + BLOCK_WORDS]
        operation(block, np.frombuffer(encryptor.update(ZEROS[: block.nbytes]), WORD), out=block)


def pair_sign(site: int, other_site: int) -> int:
    """Return 1 if `site` adds the pair's mask, as the lower number does, and −1 if it subtracts."""
    return 1 if site < other_site else -1


def step_sizes(exponents: np.ndarray, site_count: int) -> np.ndarray:
    """Return each tensor's step size: the finest for which the sites' total cannot overflow.

    Args:
        exponents: For each tensor, an e such that no site's values exceed ±2 ** e.
        site_count: The number of sites in the sum.
    """
    return np.ldexp(1.0, exponents.astype(int) + math.ceil(math.log2(site_count)) - TOTAL_BITS)


def to_words(in_steps: np.ndarray, site_count: int) -> np.ndarray:
    """Round values to 32-bit words. Raises ValueError where the sites' total could overflow.

    Args:
        in_steps: The values, divided by their step size.
        site_count: The number of sites in the sum.
    """
    if not np.abs(in_steps).max(initial=0) <= 2**TOTAL_BITS / site_count:
        raise ValueError("the values do not fit the scale of their sum")
    return np.rint(in_steps).astype("<i4").view(WORD)


def from_words(words: np.ndarray) -> np.ndarray:
    """Read the words of an unmasked total as signed numbers of steps, in float64."""
    return words.view("<i4").astype(np.float64)
