"""What the search among backbones costs: `python -m benchmarks.backbones PACS --against CHECKOUT`.

It runs each case with this code and with another checkout, one straight after the other. PACS is a
folder with a subfolder for each domain. The weights are downloaded if they are not cached.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import numpy as np

from fednas.config import HOME

COMMON = ("experiment=sites", "executor=inline", "device=cpu", "logger=none", "report=false")
BUDGETS = ("partition=split", "val_share=0.08", "test_share=0.6", "search.budgets=[1,0.35,0.15]")


class Usage(NamedTuple):
    cpu_seconds: float
    wall_seconds: float
    peak_megabytes: float
    accuracy: float  # on test images, in percent
    summary: str  # the run's own lines on its forecast and its cost


def measure(checkout: Path, settings: list[str], folder: Path) -> Usage:
    """Run one experiment in a process of its own, after a dry run has warmed up the disk cache."""
    command = [sys.executable, str(checkout / "run.py"), *COMMON, *settings, f"out={folder}"]
    subprocess.run([*command, "dry_run=true"], check=True, capture_output=True)
    log = folder.with_suffix(".log")
    started = time.monotonic()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(process.pid, 0)
    if status != 0:
        raise RuntimeError(log.read_text())
    wall_seconds = time.monotonic() - started

    results = json.loads((folder / "results.json").read_text())
    shutil.rmtree(folder)
    lines = [line for line in log.read_text().splitlines() if line.startswith(("Time", "Cost"))]
    return Usage(
        cpu_seconds=usage.ru_utime + usage.ru_stime,
        wall_seconds=wall_seconds,
        peak_megabytes=usage.ru_maxrss * 1024 / 1e6,
        accuracy=100 * results["test_accuracy"],
        summary="; ".join(" ".join(line.split()) for line in lines),
    )


def budgets(pacs: Path, folder: Path) -> Iterator[tuple[str, list[str]]]:
    for seed in (1, 2, 3):
        settings = [f"dataset.root={pacs}", *BUDGETS, f"seed={seed}"]
        yield f"PACS within budgets, seed {seed}", settings


def resnet50(pacs: Path, folder: Path) -> Iterator[tuple[str, list[str]]]:
    images = sorted(path for path in pacs.glob("*/*/*") if path.is_file())
    for number, index in enumerate(np.random.default_rng(0).permutation(len(images))[:500]):
        image = images[index]
        class_folder = folder / "sites" / f"site{number % 5}" / image.parent.name
        class_folder.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(image, class_folder / f"{number}{image.suffix}")
    network = ["space.architectures=[resnet50.a1_in1k]", "rounds=0"]
    yield "ResNet-50 on 500 images at 5 sites", [f"dataset.root={folder / 'sites'}", *network]


def classes(pacs: Path, folder: Path) -> Iterator[tuple[str, list[str]]]:
    """Memory and traffic do not depend on what the images show, so these are noise."""
    images, path = 7000, folder / "noise.npz"
    rng = np.random.default_rng(0)
    pixels = rng.integers(256, size=(images, 32, 32, 3), dtype=np.uint8)
    sites = rng.permutation(images) % 50
    np.savez(path, images=pixels, labels=np.arange(images) % 700, site=sites)
    # On noise a search would pick by chance, so both checkouts are given one network.
    architecture = "space.architectures=[mobilenetv3_large_100.ra_in1k]"
    network = [architecture, "space.sizes=[64]", "search.pick=largest"]
    settings = [
        "dataset=npz",
        f"dataset.root={path}",
        "dataset.columns.client=site",
        *network,
        "rounds=0",
    ]
    yield "50 sites and 700 classes, on 7,000 images of noise", settings


def main() -> None:
    parts = {part.__name__: part for part in (budgets, resnet50, classes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pacs", type=Path)
    parser.add_argument("--against", type=Path, required=True, help="another checkout of FedNAS")
    parser.add_argument("--only", choices=parts)
    arguments = parser.parse_args()

    for part in [arguments.only] if arguments.only else parts:
        with TemporaryDirectory() as temporary:
            folder = Path(temporary)
            for name, settings in parts[part](arguments.pacs.resolve(), folder):
                theirs = measure(arguments.against, settings, folder / "theirs")
                ours = measure(HOME, settings, folder / "ours")
                print(f"{name}\n  theirs: {theirs}\n  ours:   {ours}")
                time_ratio = ours.cpu_seconds / theirs.cpu_seconds
                memory_ratio = ours.peak_megabytes / theirs.peak_megabytes
                print(
                    f"  {time_ratio:.2f}× the CPU time, {memory_ratio:.2f}× the memory", flush=True
                )


if __name__ == "__main__":
    main()
