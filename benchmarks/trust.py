"""How often the 95% intervals hold the truth, and how many images a model calls unfamiliar.

python -m benchmarks.trust coverage [--draws 2000]
python -m benchmarks.trust unfamiliar SITE_FOLDER IMAGES [OTHER_IMAGES ...]
"""

import argparse
import itertools
from pathlib import Path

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
IMAGES = 100  # of each kind


def print_coverage(draws: int) -> None:
    for cohort in COHORTS:
        designs = (Design(*cohort, *a, *b) for a, b in itertools.product(PATIENTS, MODELS))
        outcomes = [coverage(design, draws) for design in designs]
        print(f"{cohort[0]} positive and {cohort[1]} negative patients: lowest, median")
        for name in outcomes[0]:
            held = [outcome[name][0] for outcome in outcomes]
            print(f"  {name:18} {min(held):.1%} {np.median(held):.1%}", flush=True)


def print_unfamiliar(site: Path, root: Path, others: list[Path]) -> None:
    """Score a site's model, whose dataset.root was `root`."""
    torch.set_num_threads(1)
    model, rng = fednas.load_model(site), np.random.default_rng(0)
    _, *rows = read_csv(site / PREDICTIONS)
    own = [Image.open(root / row[0]).convert("RGB") for row in rows[:: len(rows) // IMAGES + 1]]
    blurred = [np.asarray(image.filter(ImageFilter.GaussianBlur(1))) for image in own]
    shape = IMAGES, 3, *own[0].size
    kinds: dict[str, object] = {
        "blurred": np.stack(blurred).transpose(0, 3, 1, 2),
        "noise": rng.integers(256, size=shape, dtype=np.uint8),
        "blank": np.broadcast_to(np.linspace(0, 1, IMAGES)[:, None, None, None], shape),
    }
    for folder in others:
        files = sorted(path for path in folder.rglob("*") if path.is_file())
        kinds[folder.name] = [files[at] for at in rng.permutation(len(files))[:IMAGES]]
    flagged = sum(row[4] == "1" for row in rows)
    print(f"{site}: {model.card.network_text}\n  own {flagged} of {len(rows)}", end="")
    for name, images in kinds.items():
        print(f", {name} {np.mean(np.asarray(model.unfamiliarity(images)) > 1):.0%}", end="")
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("coverage", "unfamiliar"))
    parser.add_argument("folders", nargs="*", type=Path)
    parser.add_argument("--draws", type=int, default=2000)
    options = parser.parse_args()
    if options.what == "coverage":
        print_coverage(options.draws)
    else:
        site, root, *others = options.folders
        print_unfamiliar(site, root, others)


if __name__ == "__main__":
    main()
