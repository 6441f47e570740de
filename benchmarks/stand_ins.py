"""Random images and weights, for trying a machine that has neither the data nor a network.

They test that a run works and how long it takes. Its accuracy on them means nothing.
"""

import csv
import shutil
from pathlib import Path

import numpy as np
from PIL import Image

GLD23K_SPLITS = "mini_gld_train_split.csv", "mini_gld_test.csv"


def write_noise(path: Path, images: int, side: int) -> None:
    """Write a file for `dataset=npz`: random colour images of side × side, in ten classes."""
    pixels = np.random.default_rng(0).integers(256, size=(images, side, side, 3), dtype=np.uint8)
    np.savez(path, images=pixels, labels=np.arange(images) % 10)


def write_gld23k(root: Path, splits: Path, side: int) -> None:
    """Lay out gld23k with its real split files, and a different random JPEG for each image.

    Args:
        root: The folder to fill, for `dataset.root`.
        splits: The folder that holds the official split files.
        side: The images' height and width in pixels.
    """
    rng = np.random.default_rng(0)
    for folder in ("datasets", "images"):
        (root / folder).mkdir(parents=True, exist_ok=True)
    for name in GLD23K_SPLITS:
        shutil.copyfile(splits / name, root / "datasets" / name)
        with open(splits / name, encoding="utf-8") as file:
            ids = [row["image_id"] for row in csv.DictReader(file)]
        for image_id in ids:
            pixels = rng.integers(256, size=(side, side, 3), dtype=np.uint8)
            Image.fromarray(pixels).save(root / "images" / f"{image_id}.jpg")


def write_weights(folder: Path, architecture: str) -> None:
    """Write random weights of one of timm's networks, for `pretrained=FOLDER`."""
    import timm  # slow to import
    from safetensors.torch import save_file

    folder.mkdir(exist_ok=True)
    save_file(timm.create_model(architecture).state_dict(), folder / f"{architecture}.safetensors")
