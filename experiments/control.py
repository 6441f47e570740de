"""Runs the positive control of the DARTS search: a made-up task whose best operations are known.

An image's class depends on pixels that lie either far apart or near each other. The first
experiment uses far ones, which need wide or dilated convolutions, and compares the searched cell
with random cells of its size. The second has a "far" and a "near" group of clients, and compares
personalized searches with ones whose architecture parameters α are frozen. A genotype lists a
cell's operations. OUT gets cells.csv and groups.csv. Run the command again to resume it.
"""

import argparse
import csv
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import fednas
from fednas.models.space import CELL_KINDS, EDGES, OPERATIONS
from fednas.models.spec import NetworkSpec
from fednas.seeding import stream
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype, derive
from fednas.spaces.prices import Prices
from fednas.store.files import write_json
from fednas.store.stored import StoredRun

SEEDS = range(5)
RANDOM_CELLS = 4  # for each searched one
SIZE_TOLERANCE = 0.02  # of the searched network's parameters
LEARNED_LOSS = 0.35  # half of the loss of guessing, ln 2
COMMON = "experiment=search_control", "device=cpu", "executor=inline", "logger=none", "report=false"
TWO_GROUPS = "mode=personalized", "dataset.sites=[far,far,near,near]"
# The ways of treating α in the second experiment, and their overrides.
METHODS = {
    "averaged": [],
    "local": ["keep_local=[alpha]"],
    "frozen": ["alpha_lr=0"],
    "frozen-local-head": ["alpha_lr=0", "keep_local=[head]"],
}

Row = dict[str, Any]


def random_cells(searched: StoredRun, seed: int) -> Iterator[Genotype]:
    """Yield random genotypes without end, each about as large as the searched run's network."""
    results, model = searched.results, searched.config["model"]
    spec = NetworkSpec(1, tuple(results["image_size"]), len(results["classes"]))
    parameters = Prices.of("parameters", spec, model["channels"], model["cells"])
    rng = stream(seed, "random cells")
    while True:
        genotype = derive(rng.random((len(CELL_KINDS), len(EDGES), len(OPERATIONS))))
        if abs(parameters(genotype) / results["parameters"] - 1) <= SIZE_TOLERANCE:
            yield genotype


def count_edges(genotype: Mapping[str, Any], word: str) -> int:
    """Count the edges of a genotype, given as JSON, whose operation's name contains `word`.

    Only the reduction cell counts, since that is this network's only cell.
    """
    return sum(word in edge.operation for edge in genotype_text.from_json(genotype).reduce)


def cell_row(run: StoredRun, seed: int, cell: str) -> Row:
    """Summarise a finished run as a row of cells.csv. `cell` is "searched" or "random"."""
    results = run.results
    training = [row for row in run.metrics if row["phase"] != "search"]
    learned = (row["round"] for row in training if row["train_loss"] < LEARNED_LOSS)
    return {
        "seed": seed,
        "cell": cell,
        "test_accuracy": results["test_accuracy"],
        "rounds_to_learn": next(learned, None),
        "parameters": results["parameters"],
        "edges_5x5": count_edges(results["genotype"], "5x5"),
        "edges_dil_conv_5x5": count_edges(results["genotype"], "dil_conv_5x5"),
        "alpha_entropy": results.get("alpha", {}).get("entropy"),
        "edges": " ".join(f"{name}:{source}" for name, source in results["genotype"]["reduce"]),
    }


def compare_cells(out: Path, seed: int) -> Iterator[Row]:
    """Run one seed's search and its random cells in folders under `out`, and yield their rows."""
    searched = fednas.run(*COMMON, f"seed={seed}", out=out / f"searched-{seed}")
    yield cell_row(searched, seed, "searched")
    for number, genotype in zip(range(RANDOM_CELLS), random_cells(searched, seed), strict=False):
        name = f"random-{seed}-{number}"
        write_json(out / f"{name}.json", genotype_text.to_json(genotype))
        settings = *COMMON, f"seed={seed}", "mode=retrain"
        run = fednas.run(*settings, genotype=out / f"{name}.json", out=out / name)
        yield cell_row(run, seed, "random")


def compare_groups(out: Path, seed: int) -> Iterator[Row]:
    """Run each of `METHODS` on one seed under `out`, and yield a row for each group of clients."""
    for method, settings in METHODS.items():
        run = fednas.run(
            *COMMON, *TWO_GROUPS, *settings, f"seed={seed}", out=out / f"{method}-{seed}"
        )
        for group in ("far", "near"):
            clients = [client for client in run.results["clients"] if group in client["id"]]
            yield {
                "seed": seed,
                "alpha": method,
                "group": group,
                "test_accuracy": fmean(client["test_accuracy"] for client in clients),
                "edges_5x5": fmean(count_edges(client["genotype"], "5x5") for client in clients),
                "edges_pool": fmean(count_edges(client["genotype"], "pool") for client in clients),
                "alpha_entropy": fmean(client["alpha_entropy"] for client in clients),
            }


def write_table(path: Path, rows: Sequence[Row]) -> None:
    """Write the rows as a CSV file, with floats rounded to four decimals."""
    with path.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        for row in rows:
            rounded = {key: round(row[key], 4) for key in row if isinstance(row[key], float)}
            writer.writerow(row | rounded)


def main() -> None:
    """Run both experiments on every seed, and write their tables into the folder given."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, help="the folder for the runs and the two tables")
    out = parser.parse_args().out
    for name, compare in (("cells", compare_cells), ("groups", compare_groups)):
        write_table(out / f"{name}.csv", [row for seed in SEEDS for row in compare(out, seed)])


if __name__ == "__main__":
    main()
