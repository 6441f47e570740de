"""The figures of docs/own-images.md: near-copies, and ways to give an image the network's shape.

python -m benchmarks.own_images copies FOLDER_OR_NPZ
python -m benchmarks.own_images shape FOLDER
"""

import io
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from sklearn.linear_model import RidgeClassifierCV
from sklearn.model_selection import StratifiedKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from fednas.data.files.decode import resized
from fednas.data.files.image_files import BEFORE_THUMBNAIL
from fednas.data.labels.near_copies import find_near_copies, thumbnail

BILINEAR = Image.Resampling.BILINEAR
SCALES_AND_QUALITIES = ((1, 50), (2, 75), (0.75, 75), (0.5, 75))
COPIES_OF_EACH_KIND = 500
FITS: dict[str, Callable[[Image.Image, tuple[int, int]], Image.Image]] = {
    "crop": lambda image, size: ImageOps.fit(image, size, BILINEAR),
    "stretch": lambda image, size: image.resize(size, BILINEAR),
    "pad black": lambda image, size: ImageOps.pad(image, size, BILINEAR),
    "pad grey": lambda image, size: ImageOps.pad(image, size, BILINEAR, (128, 128, 128)),
}


def opened(file: Path | io.BytesIO) -> Image.Image:
    with Image.open(file) as image:
        return image.convert("RGB")


def copies(source: Path) -> None:
    """Print how many images are joined, and how many planted copies are found."""
    if source.is_dir():
        images = [opened(file) for file in sorted(source.rglob("*.jpg"))]
    else:
        images = [Image.fromarray(image).convert("RGB") for image in np.load(source)["images"]]

    def shrunk(image: Image.Image) -> np.ndarray:
        pixels = np.asarray(image).transpose(2, 0, 1)
        # As the readers do: files are first decoded to a small size, and arrays are not.
        return thumbnail(
            resized(pixels, BEFORE_THUMBNAIL, "stretch") if source.is_dir() else pixels
        )

    thumbnails, rng = np.stack(list(map(shrunk, images))), np.random.default_rng(0)
    find_near_copies(thumbnails[:100])  # so that no import is timed
    for count in (len(images) // 4, len(images) // 2, len(images)):
        sample, start = rng.permutation(thumbnails)[:count], time.process_time()
        joined = {row for pair in find_near_copies(sample) for row in (pair.first, pair.second)}
        print(f"{len(joined)} of {count:,} joined, in {time.process_time() - start:.2f} s")

    for scale, quality in SCALES_AND_QUALITIES:
        originals, planted = rng.permutation(len(images))[:COPIES_OF_EACH_KIND].tolist(), []
        for row in originals:
            size = round(scale * images[row].width), round(scale * images[row].height)
            images[row].resize(size, BILINEAR).save(file := io.BytesIO(), "JPEG", quality=quality)
            planted.append(shrunk(opened(file)))
        pairs = {
            (p.first, p.second) for p in find_near_copies(np.concatenate([thumbnails, planted]))
        }
        share = np.mean([(row, len(images) + n) in pairs for n, row in enumerate(originals)])
        print(f"Scaled by {scale}, at JPEG quality {quality}: {share:.1%} found")


def shape(folder: Path) -> None:
    """Print each fit's accuracy, on square CLASS/*.jpg images that are made oblong in four ways."""
    files, rng = sorted(folder.rglob("*.jpg"))[::2], np.random.default_rng(0)
    images, labels = list(map(opened, files)), [file.parent.name for file in files]

    def cut(image: Image.Image, aspect: float) -> Image.Image:
        side = image.width
        width, height = min(side, round(side * aspect)), min(side, round(side / aspect))
        left, top = (side - width) // 2, (side - height) // 2
        return image.crop((left, top, left + width, top + height))

    def on_canvas(image: Image.Image, aspect: float) -> Image.Image:
        side, length = image.width, round(image.width * max(aspect, 1 / aspect))
        size = (side, length) if aspect >= 1 else (length, side)
        canvas = Image.fromarray(rng.integers(110, 140, (*size, 3), dtype=np.uint8))
        offset = int(rng.integers(length - side + 1))
        canvas.paste(image, (offset, 0) if aspect >= 1 else (0, offset))
        return canvas

    variants = {
        "cut to 4:3 or 3:4": [cut(image, rng.choice([4 / 3, 3 / 4])) for image in images],
        "cut to 16:9": [cut(image, 16 / 9) for image in images],
        "on a 3:1 canvas": [on_canvas(image, 3) for image in images],
        "on 1:3 to 3:1": [on_canvas(image, 3 ** rng.uniform(-1, 1)) for image in images],
    }
    network = timm.create_model("mobilenetv3_small_100.lamb_in1k", pretrained=True, num_classes=0)
    mean, std = torch.tensor(IMAGENET_DEFAULT_MEAN), torch.tensor(IMAGENET_DEFAULT_STD)
    head = make_pipeline(StandardScaler(), RidgeClassifierCV([300, 1000, 3000, 10_000]))
    folds = StratifiedKFold(5, shuffle=True, random_state=0)
    for side in (64, 160):
        for variant, oblong in variants.items():
            for name, fit in FITS.items():
                pixels = torch.from_numpy(np.array([fit(image, (side, side)) for image in oblong]))
                with torch.no_grad():
                    batches = ((batch / 255 - mean) / std for batch in pixels.split(16))
                    features = [network.eval()(batch.permute(0, 3, 1, 2)) for batch in batches]
                accuracy = cross_val_score(head, torch.cat(features).numpy(), labels, cv=folds)
                print(f"{side} px, {variant}, {name}: {accuracy.mean():.1%}", flush=True)


if __name__ == "__main__":
    {"copies": copies, "shape": shape}[sys.argv[1]](Path(sys.argv[2]))
