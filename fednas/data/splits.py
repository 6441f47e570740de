"""Clients, each with its own training, validation and test images."""

import hashlib
from collections import Counter
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from fednas.data.declared import hand_out_declared
from fednas.data.faults import listed
from fednas.data.images import ImageSet, Shard, positions_by_name
from fednas.data.partition import Partition
from fednas.errors import FedNASError
from fednas.seeding import stream

VAL_SHARE, TEST_SHARE = 0.1, 0.2
Shares = dict[str, float]  # by split


@dataclass(frozen=True)
class Client:
    index: int
    id: str
    train: Shard
    val: Shard
    test: Shard

    @property
    def shards(self) -> tuple[Shard, Shard, Shard]:
        return self.train, self.val, self.test

    @property
    def is_real(self) -> bool:
        """False for a piece of the dataset's own test set, which is scored like a client."""
        return len(self.train) > 0

    def class_counts(self, classes: int) -> np.ndarray:
        labels = np.concatenate([shard.labels for shard in self.shards])
        return np.bincount(labels, minlength=classes)


@dataclass(frozen=True)
class Federation:
    images: ImageSet
    clients: tuple[Client, ...]
    test: Shard  # the dataset's own test images, or none if the clients hold theirs

    def fingerprint(self) -> str:
        """Equal for two runs only if they have the same images in the same splits."""
        digest = hashlib.sha256(self.images.fingerprint().encode())
        for shard in (*(shard for client in self.clients for shard in client.shards), self.test):
            digest.update(np.append(shard.rows, -1).astype("<i8").tobytes())
        return digest.hexdigest()


def make_federation(
    images: ImageSet,
    partition: Partition,
    seed: int,
    personalized: bool,
    val_share: float = VAL_SHARE,
    test_share: float = TEST_SHARE,
    official_test: bool = False,
) -> Federation:
    if official_test and not len(images.test):
        raise FedNASError("This data has no test images of its own. Remove official_test=true.")
    deals_test = personalized and (images.declared or official_test)
    owned = partition.with_owners(images, stream(seed, "owners"))
    shares = partition.assign(owned, stream(seed, "partition"))
    held = {name: images.train[positions] for name, positions in shares.items()}
    hand_out = partial(
        hand_out_declared, owned, held, partition.follows_owners(images), personalized, seed
    )
    central_test = Shard.empty() if personalized else images.test
    vals = hand_out("val", images.val)
    tests = hand_out("test", images.test if deals_test else Shard.empty())
    clients = [
        Client(index, name, shard, vals[name], tests[name])
        for index, (name, shard) in enumerate(held.items())
    ]
    held_out = {"val": val_share} | ({} if len(central_test) else {"test": test_share})
    _refuse_small(images, clients, held_out, partition.follows_owners(images))
    if images.groups is None:
        clients = [_split_images(client, seed, held_out) for client in clients]
    else:
        clients = _split_groups(images, clients, seed, held_out)
    return Federation(images, tuple(clients), central_test)


def _missing(client: Client, held_out: Shares) -> dict[str, int]:
    """How many of its training images the client must hold out, for each split that it lacks."""
    counts = {
        split: max(1, round(share * len(client.train)))
        for split, share in held_out.items()
        if not len(getattr(client, split))
    }
    while sum(counts.values()) >= len(client.train) > len(counts):  # one must be left to train on
        counts[max(counts, key=counts.__getitem__)] -= 1
    return counts


def _refuse_small(images: ImageSet, clients: list[Client], held_out: Shares, own: bool) -> None:
    unit, faults = "images" if images.groups is None else "groups", []
    for client in clients:
        has = len(client.train if images.groups is None else images.units(client.train))
        if has < (needs := len(_missing(client, held_out)) + 1):
            faults.append(
                f"Client {client.id!r} has {has} {unit if has != 1 else unit[:-1]}, "
                f"too few to split: it needs {needs}."
            )
    if faults:
        fix = f"Add {unit}, raise any dataset.limit, or merge or remove such clients."
        raise FedNASError(f"{listed(faults)}\n{fix if own else 'Raise partition.min_images.'}")


def _split_images(client: Client, seed: int, held_out: Shares) -> Client:
    rest = client.train[stream(seed, "split", client.index).permutation(len(client.train))]
    parts: dict[str, Any] = {}
    for split, count in _missing(client, held_out).items():
        parts[split], rest = rest[:count], rest[count:]
    return replace(client, train=rest, **parts)


def _split_groups(
    images: ImageSet, clients: list[Client], seed: int, held_out: Shares
) -> list[Client]:
    """A group that several clients share has one split. Those with the least choice go first."""
    assert images.groups is not None
    groups = [positions_by_name(images.groups[client.train.rows]) for client in clients]
    split_of: dict[str, str] = {}
    for client in sorted(clients, key=lambda client: len(groups[client.index])):
        names, rng = list(groups[client.index]), stream(seed, "split", client.index)
        sizes = {names[i]: len(groups[client.index][names[i]]) for i in rng.permutation(len(names))}
        split_of |= _place_groups(sizes, _missing(client, held_out), split_of)

    done = []
    for client in clients:
        splits = np.array([split_of[name] for name in images.groups[client.train.rows]])
        parts = {split: client.train[splits == split] for split in ("train", "val", "test")}
        if not all(len(parts[split]) for split in ("train", *_missing(client, held_out))):
            raise FedNASError(
                f"Client {client.id!r} cannot be split, as it shares its groups with other "
                "clients. If each numbers its own groups, put the client's name in their ids."
            )
        val, test = client.val + parts["val"], client.test + parts["test"]
        done.append(replace(client, train=parts["train"], val=val, test=test))
    return done


def _place_groups(
    sizes: dict[str, int], wanted: dict[str, int], placed: dict[str, str]
) -> dict[str, str]:
    """A split for each group not yet placed, so that the held-out ones come near their sizes."""
    free = {name: size for name, size in sizes.items() if name not in placed}
    held: Counter[str] = Counter()
    for name in sizes.keys() & placed.keys():
        held[placed[name]] += sizes[name]
    chosen = {}

    def place(name: str, split: str) -> None:
        chosen[name] = split
        held[split] += free.pop(name)

    def fits(name: str, split: str) -> bool:
        return held[split] + free[name] / 2 < wanted[split]

    for split in wanted:
        if free and not held[split]:
            fitting = (name for name in free if fits(name, split))
            place(next(fitting, min(free, key=free.__getitem__)), split)
    for split in wanted:
        for name in list(free):
            if fits(name, split) and (held["train"] or len(free) > 1):
                place(name, split)
    return chosen | dict.fromkeys(free, "train")
