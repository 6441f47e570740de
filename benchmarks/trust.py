"""Measures how often the 95% intervals hold the truth, and which images a model calls unfamiliar.

python -m benchmarks.trust coverage [--draws 2000]
python -m benchmarks.trust unfamiliar SITE_FOLDER OWN_IMAGES [OTHER_IMAGES ...]

SITE_FOLDER holds a site's model and its predictions.csv. OWN_IMAGES is a folder with further
images of that site's kind, which the run has not used. docs/evaluation.md has the figures.
"""

import argparse
import itertools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageFilter

import fednas
from fednas.site.storage import PREDICTIONS
from fednas.store.files import read_csv
from tests.evaluation.simulated import Design, coverage

COHORTS = [(4, 40), (15, 15), (100, 300)]  # patients with and without the class
PATIENTS = [(1, 0), (4, 0), (4, 0.6), (4, 0.95)]  # their mean images, and those images' likeness
MODELS = [(0.8, 0.9, 1), (0.55, 0.98, 2), (0.97, 0.97, 1)]  # sensitivity, specificity and spread
BLUR_RADIUS = 1  # in pixels


def print_coverage(draws: int) -> None:
    """Print how often each interval holds the truth, in `draws` cohorts of each design."""
    for positives, negatives in COHORTS:
        outcomes = [
            coverage(Design(positives, negatives, *patients, *model), draws)
            for patients, model in itertools.product(PATIENTS, MODELS)
        ]
        print(f"{positives} positive and {negatives} negative patients: lowest, median")
        for measure in outcomes[0]:
            shares = [outcome[measure][0] for outcome in outcomes]
            print(f"  {measure:18} {min(shares):.1%} {np.median(shares):.1%}", flush=True)


def print_unfamiliar(site: Path, own_images: Path, other_folders: list[Path], count: int) -> None:
    """Print how many images of each kind a site's model calls unfamiliar.

    Args:
        site: The site's folder, with its model and its predictions.csv.
        own_images: A folder with images of the site's kind, which the run has not used.
        other_folders: Folders with other datasets' images.
        count: The number of images of each kind. Of the site's own, it takes four times as many.
    """
    torch.set_num_threads(1)
    model = fednas.load_model(site)
    rng = np.random.default_rng(0)
    own_files = _sample_files(own_images, 4 * count, rng)
    blur = ImageFilter.GaussianBlur(BLUR_RADIUS)
    blurred = [
        np.asarray(Image.open(path).convert("RGB").filter(blur)) for path in own_files[:count]
    ]
    blurred_images = np.stack(blurred).transpose(0, 3, 1, 2)
    grey_levels = np.linspace(0, 1, count)[:, None, None, None]
    kinds: dict[str, Any] = {
        "own, unused": own_files,
        "own, blurred": blurred_images,
        "noise": rng.integers(256, size=blurred_images.shape, dtype=np.uint8),
        "blank": np.broadcast_to(grey_levels, blurred_images.shape),
    }
    for folder in other_folders:
        kinds[folder.name] = _sample_files(folder, count, rng)

    header, *rows = read_csv(site / PREDICTIONS)
    flagged = sum(row[header.index("unfamiliar")] == "1" for row in rows)
    print(f"{site}: {model.card.network_text}\n  {'own test':14}{flagged} of {len(rows)}")
    for name, images in kinds.items():
        flagged = model.predict(images).count("unfamiliar")
        print(f"  {name:14}{flagged} of {len(images)}", flush=True)


def _sample_files(folder: Path, count: int, rng: np.random.Generator) -> list[Path]:
    """Draw up to `count` of the files below a folder."""
    files = sorted(path for path in folder.rglob("*") if path.is_file())
    return [files[index] for index in rng.permutation(len(files))[:count]]


def main() -> None:
    """Run the measurement that the command line names."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("coverage", "unfamiliar"))
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--draws", type=int, default=2000, help="cohorts of each design")
    parser.add_argument("--images", type=int, default=100, help="of each kind")
    options = parser.parse_args()
    if options.what == "coverage":
        print_coverage(options.draws)
    else:
        site, own_images, *other_folders = options.folders
        print_unfamiliar(site, own_images, other_folders, options.images)


if __name__ == "__main__":
    main()
