"""Chooses the one frame that is read from a file with several, such as a volume or a clip."""

from typing import Literal

from PIL import Image

from fednas.options import CountOrZero

Frame = Literal["first", "middle"] | CountOrZero  # the setting `dataset.frame`


def frame_index(frame: Frame | None, count: int) -> int:
    """Tell which of `count` frames to read. An image with only one gives that for any choice."""
    if count == 1 or frame is None or frame == "first":
        return 0
    if frame == "middle":
        return count // 2
    if frame >= count:
        raise ValueError(f"dataset.frame={frame} counts from 0, and it has {count:,} frames")
    return frame


def frame_pages(image: Image.Image) -> list[int]:
    """List the page numbers of an open image that are real frames, leaving out previews.

    This may leave the image at another page.
    """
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
