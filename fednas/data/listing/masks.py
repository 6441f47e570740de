"""Detects files that accompany an image, such as its segmentation mask or its mirrored copy.

A "variant" is a file that is named after another one, as 7_mask.png is after 7.png. A "pattern" is
a glob that the user can put in `dataset.ignore`. `paths` are relative to the dataset's folder,
`root`.
"""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from fednas.data.listing.layout import CONTAINERS

MASK_WORDS = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|annotation|label|gt|ground[ _-]?truth|thumb|thumbnail"
    r"|preview|overlay|superpixel|trimap)s?(?![a-z])",
    re.IGNORECASE,
)
SAMPLED_FILES = 5
# An image is flat if this many colours cover this share of it.
MAX_COLOURS = 8
FLAT_SHARE = 0.9


class Variant(NamedTuple):
    """What the name of a variant tells."""

    original_stem: str  # the name of the file that it is named after, without the extension
    pattern: str  # matches all variants of its kind


Variants = dict[Path, Variant]


def find_variants(paths: Sequence[Path]) -> Variants:
    """Find the files named like another in their folder, with a word more or another extension."""
    files_by_folder = defaultdict(list)
    for path in paths:
        files_by_folder[path.parent].append(path)
    variants = Variants()
    for files in files_by_folder.values():
        stems = Counter(path.stem for path in files)
        candidates = {}
        for path in files:
            if variant := _as_variant(path, stems):
                candidates[path] = variant
        originals = {variant.original_stem for variant in candidates.values()}
        # Few such names, or all after one file, may be chance.
        if 10 * len(candidates) >= len(files) and len(originals) > 1:
            variants |= candidates
    return variants


def _as_variant(path: Path, stems: Counter[str]) -> Variant | None:
    """Describe a file as a variant of another, or give None if its name has no original.

    Args:
        path: The file.
        stems: How many files in its folder have each name, without the extension.
    """
    for separator in re.finditer(r"[ _.-]+", path.stem):
        before, after = path.stem[: separator.start()], path.stem[separator.end() :]
        word = re.match(r"[^\W\d_]+.", f"{after}.")
        if before in stems and word:
            return Variant(before, f"*{separator[0]}{glob.escape(word[0])}*")
        if after in stems and before.isalpha():
            return Variant(after, f"{before}{separator[0]}*")
    return Variant(path.stem, f"*{path.suffix}") if stems[path.stem] > 1 else None


def find_masks(root: Path, paths: Sequence[Path], variants: Variants) -> dict[str, list[Path]]:
    """Find the files that seem to be masks or thumbnails, and return them by their pattern.

    A class may be called "mask", so two of three signs are needed: a word such as "mask" in the
    path, an image that the file goes with, and having few colours.

    Args:
        root: The dataset's folder.
        paths: All of its image files.
        variants: Those that are named after another file.
    """
    suspects = defaultdict(list)
    for path in paths:
        pattern = variants[path].pattern if path in variants else _mask_word_pattern(path)
        suspects[pattern].append(path)
    ordinary = suspects.pop("", [])
    if not suspects:
        return {}
    ordinary_keys = set(map(_pairing_key, ordinary))
    masks = {}
    for pattern, members in suspects.items():
        paired = sum(path in variants or _pairing_key(path) in ordinary_keys for path in members)
        named_and_paired = MASK_WORDS.search(pattern) and 2 * paired >= len(members)
        others = ordinary or sorted(set(paths) - set(members))
        if named_and_paired or (_are_flat(root, members) and not _are_flat(root, others)):
            masks[pattern] = members
    return masks


def _mask_word_pattern(path: Path) -> str:
    """Return a pattern for the word such as "mask" in a file's name or folders, or "" if none."""
    word = MASK_WORDS.search(path.stem)
    if not word:
        return next((glob.escape(name) for name in path.parts[:-1] if MASK_WORDS.search(name)), "")
    before = path.stem[: word.start()]
    if not before:
        return f"{word[0]}*.*"
    separator = before[-1].strip("0123456789")
    return f"*{glob.escape(separator)}{word[0]}*.*"


def _pairing_key(path: Path) -> tuple[str, ...]:
    """Return the folders and words of a path without those like "images" and "mask".

    An image and its mask, such as images/7.png and masks/7_mask.png, get the same key.
    """
    parts = (*path.parts[:-1], *re.split(r"[ _.-]+", path.stem))
    return tuple(
        part for part in parts if part.lower() not in CONTAINERS and not MASK_WORDS.search(part)
    )


def _are_flat(root: Path, paths: Sequence[Path]) -> bool:
    """Tell whether each of a sample of these images consists almost wholly of a few colours.

    "Almost" is needed because JPEG blurs a mask's edges. An unreadable file gives False.
    """
    with suppress(Exception):  # decoding will report a bad file
        for path in paths[:: max(1, len(paths) // SAMPLED_FILES)]:
            with Image.open(root / path) as image:
                colours = image.resize((64, 64), Image.Resampling.NEAREST).getcolors(64 * 64) or ()
            if sum(sorted(count for count, _ in colours)[-MAX_COLOURS:]) < FLAT_SHARE * 64 * 64:
                return False
        return True
    return False
