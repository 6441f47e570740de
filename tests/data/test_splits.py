from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fednas.data.folder import Folder
from fednas.data.images import ImageSet, Pixels, Shard
from fednas.data.labels.annotations import Annotations, Entry
from fednas.data.natural import Auto, Natural
from fednas.data.partition import Iid, LabelSkew, Lda
from fednas.data.splits import make_federation
from fednas.errors import FedNASError
from fednas.seeding import stream

PIXELS = Pixels(Path("unread.npy"), "0" * 64)
BOTH_MODES = pytest.mark.parametrize("personalized", [False, True])


def own(count, owners=None, groups=None, splits=None):
    """Images of four classes in turn. Each column is a function of the row."""
    columns = (lambda row: row % 4), owners, groups, splits
    entries = [Entry(row, *(str(c(row)) if c else "" for c in columns)) for row in range(count)]
    return Annotations.from_entries(Folder(image_size=8), entries).build_image_set(PIXELS)


def benchmark(train, test):
    everything = Shard(np.arange(train + test), np.arange(train + test) % 4)
    return ImageSet(PIXELS, tuple("abcd"), everything[:train], everything[train:])


def rows(federation, split):
    shards = [getattr(client, split) for client in federation.clients]
    shards += [federation.test] if split == "test" else []
    return sorted(row for shard in shards for row in shard.rows.tolist())


def sizes(federation):
    return {client.id: tuple(map(len, client.shards)) for client in federation.clients}


@pytest.mark.parametrize(
    ("test", "personalized", "each", "central"),
    [(40, False, (90, 10, 0), 40), (0, False, (70, 10, 20), 0), (40, True, (70, 10, 20), 0)],
)
def test_the_shares_of_a_benchmark(test, personalized, each, central):
    federation = make_federation(benchmark(200, test), Iid(clients=2), 0, personalized)
    assert sizes(federation) == {"0": each, "1": each}
    assert len(federation.test) == central
    used = rows(federation, "train") + rows(federation, "val") + rows(federation, "test")
    assert sorted(used) == list(range(200 + central))


def test_a_plain_split_is_one_seeded_shuffle_cut_in_three():
    (client,) = make_federation(own(50, owners=lambda _: "a"), Natural(), 7, True).clients
    order = stream(7, "split", 0).permutation(50).tolist()
    assert [shard.rows.tolist() for shard in client.shards] == [order[15:], order[:5], order[5:15]]


def test_the_fingerprint_follows_the_splits():
    images = benchmark(60, 0)
    prints = [make_federation(images, Iid(clients=2), s, True).fingerprint() for s in (0, 0, 1)]
    assert prints[0] == prints[1] != prints[2]


def test_the_data_fingerprint_follows_owners_groups_and_splits():
    sets = [
        own(12),
        own(12, owners=lambda row: row % 2),
        own(12, owners=lambda row: row % 3),
        own(12, groups=lambda row: row % 2),
        own(12, splits=lambda row: "val" if row > 9 else "train"),
        own(12, splits=lambda row: "test" if row > 9 else "train"),
    ]
    assert len({images.fingerprint() for images in sets}) == len(sets)


@pytest.mark.parametrize("partition", [Natural(), Auto(), Auto(clients=3)])
def test_natural_clients_are_the_owners(partition):
    images = own(60, owners=lambda row: ("site10", "site2", "007")[row % 3])
    federation = make_federation(images, partition, 0, True)
    assert [client.id for client in federation.clients] == ["007", "site2", "site10"]
    for client in federation.clients:
        assert {name for shard in client.shards for name in images.owners[shard.rows]} == {
            client.id
        }


def test_without_owners_auto_is_lda_and_natural_is_refused():
    auto, lda = (make_federation(own(200), p, 3, True) for p in (Auto(), Lda(clients=4)))
    assert auto.fingerprint() == lda.fingerprint()
    with pytest.raises(FedNASError, match="has none: use partition=lda"):
        make_federation(own(200), Natural(), 0, True)


def test_a_client_count_that_the_data_contradicts_is_refused():
    with pytest.raises(FedNASError, match="has 2 clients of its own"):
        make_federation(own(40, owners=lambda row: row % 2), Auto(clients=4), 0, True)


def test_every_client_too_small_to_split_is_named():
    images = own(30, owners=lambda row: {0: "lone", 1: "pair", 2: "pair"}.get(row, "large"))
    with pytest.raises(FedNASError, match=r"(?s)'lone' has 1 image,.*'pair' has 2 images,"):
        make_federation(images, Natural(), 0, True)
    images = own(30, owners=lambda _: "clinic", groups=lambda row: row % 2)
    with pytest.raises(FedNASError, match="'clinic' has 2 groups, too few to split: it needs 3"):
        make_federation(images, Natural(), 0, True)


@settings(max_examples=60)
@given(
    group_sizes=st.lists(st.integers(1, 12), min_size=3, max_size=50),
    partition=st.sampled_from(
        [Natural(), Iid(clients=2), Lda(clients=2), LabelSkew(clients=2, classes=2)]
    ),
    shared=st.booleans(),
    seed=st.integers(0, 99),
)
def test_a_group_is_never_torn(group_sizes, partition, shared, seed):
    groups = np.repeat(np.arange(len(group_sizes)), group_sizes)
    owner = (lambda row: row % 2) if shared else (lambda row: groups[row] % 2)
    images = own(len(groups), groups=groups.__getitem__, owners=owner)
    try:
        federation = make_federation(images, partition, seed, True)
    except FedNASError:
        assert len(group_sizes) < 20 or isinstance(partition, LabelSkew)
        return
    train, val, test = (set(groups[rows(federation, s)]) for s in ("train", "val", "test"))
    assert len(train | val | test) == len(train) + len(val) + len(test)
    assert all(len(shard) for client in federation.clients for shard in client.shards)
    if not isinstance(partition, Natural):
        held = [np.concatenate([s.rows for s in client.shards]) for client in federation.clients]
        assert not set(groups[held[0]]) & set(groups[held[1]])
        assert min(map(len, held)) >= partition.min_images


def test_groups_split_near_the_usual_shares_and_a_huge_one_is_trained_on():
    images = own(400, owners=lambda _: "a", groups=lambda row: max(0, row - 196) // 4)
    splits = [make_federation(images, Natural(), seed, True) for seed in range(5)]
    assert all(sizes(federation) == {"a": (280, 40, 80)} for federation in splits)
    assert len({federation.fingerprint() for federation in splits}) == 5


def test_too_few_groups_for_simulated_clients():
    with pytest.raises(FedNASError, match=r"needs 3 of the 7\. Use partition\.clients=2 or fewer"):
        make_federation(own(140, groups=lambda row: row % 7), Iid(clients=4), 0, True)


@BOTH_MODES
@pytest.mark.parametrize("partition", [Natural(), Lda(clients=3)])
@pytest.mark.parametrize("groups", [{}, {"groups": lambda row: row // 2}])
def test_declared_splits_are_kept_exactly(partition, personalized, groups):
    split = lambda row: "train" if row < 200 else "val" if row < 260 else "test"  # noqa: E731
    images = own(340, splits=split, owners=lambda row: row // 2 % 3, **groups)
    federation = make_federation(images, partition, 0, personalized)
    assert rows(federation, "train") == list(range(200))
    assert rows(federation, "val") == list(range(200, 260))
    assert rows(federation, "test") == list(range(260, 340))
    assert len(federation.test) == (0 if personalized else 80)
    if isinstance(partition, Natural):
        for client in federation.clients:
            assert set(images.owners[(client.val + client.test).rows]) == {client.id}


def test_simulated_clients_are_tested_on_their_own_classes():
    images = own(240, splits=lambda row: "train" if row < 160 else "test")
    federation = make_federation(images, LabelSkew(clients=4, classes=2), 0, True)
    assert set(sizes(federation).values()) == {(36, 4, 20)}
    for client in federation.clients:
        assert set(client.test.labels) == set(client.train.labels)


@BOTH_MODES
def test_a_site_that_is_only_tested(personalized):
    images = own(
        60,
        splits=lambda row: "train" if row < 40 else "test",
        owners=lambda row: "ab"[row % 2] if row < 40 else "outside",
    )
    federation = make_federation(images, Natural(), 0, personalized)
    each = (14, 2, 4) if personalized else (18, 2, 0)
    assert sizes(federation) == {"a": each, "b": each}
    assert federation.test.rows.tolist() == ([] if personalized else list(range(40, 60)))


def test_tiny_clients_beside_others_are_left_out_and_counted():
    images = own(43, owners=lambda row: {0: "a", 1: "c", 2: "c"}.get(row, "bd"[row % 2]))
    federation = make_federation(images, Natural(), 0, True)
    assert [(each.index, each.id) for each in federation.clients] == [(0, "b"), (1, "d")]
    assert federation.images.warnings == ("Left out 2 clients too small to split, with 3 images.",)
    mostly_tiny = own(40, owners=lambda row: row if row < 30 else "bd"[row % 2])
    with pytest.raises(FedNASError, match=r"raise any dataset\.limit"):
        make_federation(mostly_tiny, Natural(), 0, True)


def test_the_official_test_images_follow_each_clients_class_mix():
    images, skew = benchmark(400, 200), LabelSkew(clients=4, classes=2)
    federation = make_federation(images, skew, 0, True, official_test=True)
    assert rows(federation, "test") == list(range(400, 600))
    assert sorted(rows(federation, "train") + rows(federation, "val")) == list(range(400))
    for client in federation.clients:
        own = np.bincount((client.train + client.val).labels, minlength=4)
        assert np.bincount(client.test.labels, minlength=4) == pytest.approx(own / 2, abs=1)
    with pytest.raises(FedNASError, match="no test images of its own"):
        make_federation(benchmark(400, 0), skew, 0, True, official_test=True)
