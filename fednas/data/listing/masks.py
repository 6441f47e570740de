"""Files that go with an image, such as its mask or its mirror image, by their names and looks."""

import glob
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from PIL import Image

from fednas.data.listing.layout import CONTAINERS

WORDS = re.compile(
    r"(?<![a-z])(mask|seg|segmentation|annotation|label|gt|ground[ _-]?truth|thumb|thumbnail"
    r"|preview|overlay|superpixel|trimap)s?(?![a-z])",
    re.IGNORECASE,
)
SAMPLED, MOST_COLOURS, FLAT_SHARE = 5, 8, 0.9

Versions = dict[Path, tuple[str, str]]  # each with its original's stem, and a pattern for its like


def versions(paths: Sequence[Path]) -> Versions:
    """Files named as another one in their folder, with one word more or another extension."""
    folders, found = defaultdict(list), Versions()
    for path in paths:
        folders[path.parent].append(path)
    for files in folders.values():
        stems = Counter(path.stem for path in files)
        named = {path: each for path in files if (each := _original(path, stems))}
        # Few such names, or all after one file, may be chance.
        if 10 * len(named) >= len(files) and len({stem for stem, _ in named.values()}) > 1:
            found |= named
    return found


def _original(path: Path, stems: Counter[str]) -> tuple[str, str] | None:
    for mark in re.finditer(r"[ _.-]+", path.stem):
        before, after = path.stem[: mark.start()], path.stem[mark.end() :]
        if before in stems and (word := re.match(r"[^\W\d_]+.", f"{after}.")):
            return before, f"*{mark[0]}{glob.escape(word[0])}*"
        if after in stems and before.isalpha():
            return after, f"{before}{mark[0]}*"
    return (path.stem, f"*{path.suffix}") if stems[path.stem] > 1 else None


def masks(root: Path, paths: Sequence[Path], derived: Versions) -> dict[str, list[Path]]:
    """By a pattern for `dataset.ignore`. It takes two signs, as a class may be called "mask":
    a telling word, an image to go with, or few colours."""
    suspects = defaultdict(list)
    for path in paths:
        suspects[derived[path][1] if path in derived else _telling(path)].append(path)
    others = suspects.pop("", [])
    images, found = set(map(_bare, others)) if suspects else set(), {}
    for pattern, members in suspects.items():
        paired = 2 * sum(each in derived or _bare(each) in images for each in members)
        rest = others or sorted(set(paths) - set(members))
        if (WORDS.search(pattern) and paired >= len(members)) or (
            _are_flat(root, members) and not _are_flat(root, rest)
        ):
            found[pattern] = members
    return found


def _telling(path: Path) -> str:
    if word := WORDS.search(path.stem):
        before = path.stem[: word.start()]
        return f"{'*' * bool(before)}{glob.escape(before[-1:].strip('0123456789'))}{word[0]}*.*"
    return next((glob.escape(name) for name in path.parts[:-1] if WORDS.search(name)), "")


def _bare(path: Path) -> tuple[str, ...]:
    """Its folders and the words of its name, less those that say which kind of file it is."""
    parts = (*path.parts[:-1], *re.split(r"[ _.-]+", path.stem))
    return tuple(
        each for each in parts if each.lower() not in CONTAINERS and not WORDS.search(each)
    )


def _are_flat(root: Path, paths: Sequence[Path]) -> bool:
    """Nearly all of each has one of a few colours. JPEG blurs a mask's edges."""
    with suppress(Exception):  # decoding will report a bad file
        for path in paths[:: max(1, len(paths) // SAMPLED)]:
            with Image.open(root / path) as image:
                colours = image.resize((64, 64), Image.Resampling.NEAREST).getcolors(64 * 64) or ()
            if sum(sorted(count for count, _ in colours)[-MOST_COLOURS:]) < FLAT_SHARE * 64 * 64:
                return False
        return True
    return False
