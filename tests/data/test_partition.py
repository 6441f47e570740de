import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednas.data.images import ImageSet, Shard
from fednas.data.partition import Iid, LabelSkew, Lda, Paper
from fednas.errors import FedNASError

CIFAR10 = np.random.default_rng(5).permutation(np.repeat(np.arange(10), 5000))
CLASS_SIZES = st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any)
SEEDS = st.integers(0, 99)


@pytest.fixture(autouse=True)
def fewer_draws(monkeypatch):
    """Refusals come sooner, and whatever must succeed has fewer tries than a user gets."""
    monkeypatch.setattr("fednas.data.partition.MAX_DRAWS", 100)


def shares(partition, labels, seed=0):
    images = ImageSet(None, (), Shard(np.arange(len(labels)), labels), Shard.empty())
    return list(partition.assign(images, np.random.default_rng(seed)).values())


def counts(labels, dealt):
    return np.array([np.bincount(labels[share], minlength=labels.max() + 1) for share in dealt])


def labels_of(class_sizes):
    return np.random.default_rng(0).permutation(np.repeat(range(len(class_sizes)), class_sizes))


def test_lda_reproduces_the_papers_table(real_data):
    table = np.loadtxt(real_data / "cifar10-paper-partition.csv", int, delimiter=",", skiprows=1)
    legacy = np.random.RandomState(0)
    legacy.randint(17)
    assert counts(CIFAR10, Lda(clients=16).deal(CIFAR10, legacy)).tolist() == table[:, 1:].tolist()
    assert counts(CIFAR10, shares(Paper(clients=16), CIFAR10)).tolist() == table[:, 1:].tolist()


@pytest.mark.parametrize("seed", [0, 1])
def test_paper_gives_the_published_rows_for_any_seed_and_order(seed):
    labels = np.roll(CIFAR10, seed)
    table = counts(labels, shares(Paper(clients=16), labels, seed))
    assert table[0].tolist() == [144, 94, 1561, 133, 1099, 1466, 0, 0, 0, 0]
    assert table[15].tolist() == [264, 2, 93, 266, 412, 142, 806, 2, 243, 1267]


@pytest.mark.parametrize(("clients", "labels"), [(15, CIFAR10), (16, CIFAR10[:4000])])
def test_paper_is_refused_at_any_other_size(clients, labels):
    with pytest.raises(FedNASError, match="Use partition=lda"):
        shares(Paper(clients=clients), labels)


@given(
    CLASS_SIZES,
    st.sampled_from([Iid, Lda, LabelSkew]),
    st.integers(1, 8),
    st.integers(1, 6),
    st.sampled_from([0.05, 0.5, 1e3, 1e300]),
    SEEDS,
)
def test_any_request_gives_disjoint_shares_or_our_error(sizes, kind, clients, least, alpha, seed):
    labels = labels_of(sizes)
    extra = {Lda: {"alpha": alpha}, LabelSkew: {"classes": 1 + seed % 4}}.get(kind, {})
    partition = kind(clients=clients, min_images=least, **extra)
    try:
        dealt = shares(partition, labels, seed)
    except FedNASError:
        assert kind is not Iid or clients * least > len(labels)
        return
    used = np.concatenate(dealt)
    assert len(dealt) == clients
    assert min(map(len, dealt)) >= least
    assert len(set(used)) == len(used)
    assert set(labels[used]) == set(labels)
    if kind is LabelSkew:
        for row in counts(labels, dealt):
            assert row[row > 0].tolist() == [row.max()] * partition.classes
    else:
        assert len(used) == len(labels)
    if kind is Iid:
        assert np.ptp([len(share) for share in dealt]) <= 1


@pytest.mark.parametrize("kind", [Iid, Lda, LabelSkew])
def test_the_seed_decides_the_partition(kind):
    first, again, other = (shares(kind(clients=4), CIFAR10[:500], s)[0].tolist() for s in (1, 1, 2))
    assert first == again != other


def test_a_smaller_alpha_is_more_uneven():
    def commonest_class(alpha):
        table = counts(CIFAR10, shares(Lda(clients=10, alpha=alpha), CIFAR10))
        return np.mean(table.max(1) / table.sum(1))

    assert commonest_class(0.1) > 0.45 > commonest_class(1) > 0.15 > commonest_class(1000)


@pytest.mark.parametrize(
    "partition",
    [
        Iid(clients=10**12),
        Lda(clients=90),
        Lda(clients=101),
        Lda(clients=10**12),
        LabelSkew(clients=101),
        Lda(clients=30, alpha=1e-9),
        LabelSkew(clients=2, classes=3),
    ],
)
def test_an_impossible_request_names_a_client_count_that_works(partition):
    labels = labels_of([100] * 10)
    with pytest.raises(FedNASError) as refusal:
        shares(partition, labels)
    clients = int(re.search(r"partition\.clients=(\d+)", str(refusal.value))[1])
    assert len(shares(partition.model_copy(update={"clients": clients}), labels)) == clients
