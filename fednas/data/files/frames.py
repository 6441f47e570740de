"""Volumes and clips: files with several frames, of which one is read."""

from typing import Literal

from PIL import Image

from fednas.options import CountOrZero

Frame = Literal["first", "middle"] | CountOrZero


def frame_index(frame: Frame | None, count: int) -> int:
    """Tell which of `count` frames to read. An image with only one gives that for any choice."""
    if count == 1 or frame is None or frame == "first":
        return 0
    if frame == "middle":
        return count // 2
    if frame >= count:
        raise ValueError(f"dataset.frame={frame} counts from 0, and it has {count:,} frames")
    return frame


def pages(image: Image.Image) -> list[int]:
    """List the pages of a file that are frames, and not previews. This may move its position."""
    count = getattr(image, "n_frames", 1)
    if count == 1 or image.format == "MPO":  # a JPEG with a preview, a depth map or a second view
        return [0]
    if image.format != "TIFF":
        return list(range(count))
    areas = []
    for page in range(count):
        image.seek(page)
        areas.append(image.width * image.height)
    largest = max(areas)
    return [page for page, area in enumerate(areas) if 2 * area > largest]
