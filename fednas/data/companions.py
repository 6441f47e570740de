"""Masks and other files that go with an image, and would be taken for images themselves."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from PIL import Image

CONTAINERS = frozenset({"images", "image", "imgs", "img", "jpegimages"})
WORDS = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|annotation|label|gt|ground[ _-]?truth|thumb|thumbnail"
    r"|preview|overlay|superpixel|trimap)s?(?![a-z])",
    re.IGNORECASE,
)
COMMON_SHARE = 0.1  # fewer pairs than this, without a telling name, may be chance
SAMPLED, MOST_COLOURS, FLAT_SHARE = 5, 8, 0.9


class Companions(NamedTuple):
    pattern: str  # for dataset.ignore
    files: list[Path]
    certain: bool


def find_companions(root: Path, files: Sequence[Path]) -> list[Companions]:
    """It takes two of three signs: a telling name, an image to go with, and the look of a mask.

    One alone proves nothing, as a class may well be called "mask".
    """
    suspects = _suspects([file.relative_to(root) for file in files])
    suspected = {root / path for members in suspects.values() for path in members}
    unsuspected = [file for file in files if file not in suspected]
    found = []
    for pattern, members in suspects.items():
        named, paired = bool(WORDS.search(pattern)), 2 * sum(members.values()) >= len(members)
        if not named and not (paired and len(members) >= COMMON_SHARE * len(files)):
            continue
        these = [root / path for path in members]
        if not (rest := unsuspected or sorted(set(files) - set(these))):
            continue
        certain = (named and paired) or (_look_like_masks(these) and not _look_like_masks(rest))
        if certain or paired:
            found.append(Companions(pattern, these, certain))
    # Of a.jpg and a.png both are suspects, and the one that is a mask explains the other.
    return [each for each in found if each.certain] or found


def _suspects(paths: Sequence[Path]) -> dict[str, dict[Path, bool]]:
    """By the pattern that they share, each with whether it has an image to go with."""
    stems: dict[Path, Counter[str]] = defaultdict(Counter)
    for path in paths:
        stems[path.parent][path.stem] += 1
    levels = {folder: (folder, *folder.parents)[:-1] for folder in stems}
    holding_images = {
        each.parent for above in levels.values() for each in above if is_container(each.name)
    }
    telling = {
        folder: next((each for each in above if WORDS.search(each.name)), None)
        for folder, above in levels.items()
    }
    suspects: dict[str, dict[Path, bool]] = defaultdict(dict)
    for path in paths:
        pattern, paired = _by_name(path, stems[path.parent])
        if (folder := telling[path.parent]) and not is_container(path.parent.name):
            beside = folder.parent in holding_images or path.stem in stems.get(folder.parent, ())
            if beside or not paired:
                pattern, paired = glob.escape(folder.name), beside
        if pattern:
            suspects[pattern][path] = paired
    return suspects


def is_container(name: str) -> bool:
    """Whether a folder's name says only that it holds images."""
    return name.lower() in CONTAINERS


def _by_name(path: Path, neighbours: Counter[str]) -> tuple[str, bool]:
    """A pattern for files like this one, or none, and whether it has an image to go with."""
    stem = path.stem
    for mark in re.finditer(r"[ _.-]", stem):
        before, after = stem[: mark.start()], stem[mark.end() :]
        if before in neighbours and (word := re.match(r"[^\W\d_]+.", f"{after}.")):
            return f"*{mark[0]}{glob.escape(word[0])}*", True
        if after in neighbours and before.isalpha():
            return f"{before}{mark[0]}*", True
    if word := WORDS.search(stem):
        before, after = stem[: word.start()], stem[word.end() :]
        lead = f"*{before[-1]}" if before[-1:] in set(" _.-") else "*" * bool(before)
        return f"{lead}{word[0]}*.*", any(
            before + each + after in neighbours for each in CONTAINERS
        )
    return (f"*{path.suffix}", True) if neighbours[stem] > 1 else ("", False)


def _look_like_masks(files: Sequence[Path]) -> bool:
    return all(map(_is_flat, files[:: max(1, len(files) // SAMPLED)]))


def _is_flat(file: Path) -> bool:
    """Nearly all of it has one of a few colours. JPEG blurs a mask's edges."""
    with suppress(Exception), Image.open(file) as image:  # decoding will report a bad file
        small = image.resize((64, 64), Image.Resampling.NEAREST)
        counts = sorted((count for count, _ in small.getcolors(64 * 64) or ()), reverse=True)
        return sum(counts[:MOST_COLOURS]) >= FLAT_SHARE * 64 * 64
    return False
