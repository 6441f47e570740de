import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednas.errors import FedNASError
from fednas.models.space import OPERATIONS
from fednas.spaces.genotype import PUBLISHED, Genotype, derive

DARTS = PUBLISHED["DARTS_V2"]


def as_darts_derives(weights, candidates):
    """The rule in plain loops: rows are the edges into node 2, then node 3, and so on."""
    edges, rows = set(), iter(weights)
    for node in (2, 3, 4, 5):
        best = []
        for source in range(node):
            pairs = zip(next(rows), candidates, strict=True)
            best.append((*max(pair for pair in pairs if pair[1] != "none"), source))
        edges |= {(operation, source, node) for _, operation, source in sorted(best)[-2:]}
    return edges


@given(st.integers(0, 10**6), st.lists(st.sampled_from(OPERATIONS), min_size=2, unique=True))
def test_each_node_keeps_its_two_strongest_edges_and_never_the_zero(seed, candidates):
    weights = np.random.default_rng(seed).random((2, 14, len(candidates)))
    weights[..., np.array(candidates) == "none"] += 1
    genotype = derive(weights, candidates)
    assert set(genotype.edges("normal")) == as_darts_derives(weights[0], candidates)
    assert set(genotype.edges("reduce")) == as_darts_derives(weights[1], candidates)


def test_equal_weights_give_a_valid_genotype():
    assert derive(np.ones((2, 14, 8))).normal == (("max_pool_3x3", 0), ("max_pool_3x3", 1)) * 4


def test_the_order_of_a_nodes_edges_does_not_matter():
    swapped = [DARTS.normal[index ^ 1] for index in range(8)]
    assert {Genotype(swapped, DARTS.reduce)} == {DARTS}


def test_identities_are_counted_by_cell():
    assert (DARTS.identities(), DARTS.identities("reduce")) == (2, 3)


@pytest.mark.parametrize(
    ("edge", "message"),
    [
        (("none", 0), "'none' is not an operation"),
        (("sep_conv_7x7", 0), "Choose from max_pool_3x3"),
        (("skip_connect", 2), "must be 0 to 1, not 2"),
        (("skip_connect", -1), "must be 0 to 1"),
        (("skip_connect", False), "must be 0 to 1"),
        (("skip_connect", 1), "both edges come from input 1"),
        ("skip_connect", "as a pair"),
    ],
)
def test_a_bad_edge_is_named(edge, message):
    with pytest.raises(FedNASError, match=f"reduce cell, node 2: .*{message}"):
        Genotype(DARTS.normal, [edge, *DARTS.reduce[1:]])
