"""On data that favours one kind of operation, the search finds that kind."""

from collections import Counter

import numpy as np

import fednas
from tests import support

CANDIDATES = ("max_pool_3x3", "avg_pool_3x3", "dil_conv_5x5")


def spikes(rng, labels):
    """One class has a single bright pixel in dim noise, which a maximum keeps and a mean hides."""
    images = rng.integers(100, size=(len(labels), 16, 16), dtype=np.uint8)
    rows, columns = rng.integers(1, 15, size=(2, labels.sum()))
    images[labels == 1, rows, columns] = 255
    return images


def echoes(rng, labels):
    """Noise that repeats every four pixels, across or down: too far for the stem's 3×3 to see."""
    images = np.tile(rng.integers(256, size=(len(labels), 16, 4), dtype=np.uint8), 4)
    return np.where(labels[:, None, None] == 1, images.transpose(0, 2, 1), images)


def searched(draw, out):
    """Each candidate's mean weight, and its edges in the genotype."""
    rng = np.random.default_rng(0)
    found = fednas.run(
        *(each for each in support.tiny("rounds=7") if not each.startswith(("data", "partition"))),
        f"search.candidates=[{','.join(CANDIDATES)}]",
        "dataset.augment.shift=0",
        "dataset.decoding=3",  # seven rounds beat the commonest class on some splits only
        "eval_every=7",
        clients=[(draw(rng, labels), labels) for labels in rng.integers(2, size=(2, 300))],
        out=out / draw.__name__,
    )
    assert found.results["warnings"] == []
    weights = {name: found.metrics[6][f"reduce/{name}"] for name in CANDIDATES}
    return weights, Counter(name for name, _ in found.results["genotype"]["reduce"])


def test_the_search_finds_the_operation_that_the_data_favours(tmp_path):
    on_spikes, spike_edges = searched(spikes, tmp_path)
    on_echoes, echo_edges = searched(echoes, tmp_path)
    assert max(on_spikes, key=on_spikes.get) == "max_pool_3x3"
    assert max(on_echoes, key=on_echoes.get) == "dil_conv_5x5"
    assert spike_edges["max_pool_3x3"] >= 7
    assert echo_edges["dil_conv_5x5"] >= spike_edges["dil_conv_5x5"] + 3
