"""Clients, each with its own training, validation and test images."""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fednas.data.declared import hand_out_declared
from fednas.data.faults import listed, some
from fednas.data.images import ALONE, ImageSet, Shard, natural_order, positions_by_name
from fednas.data.partition import Partition
from fednas.data.stratified import place_stratified
from fednas.errors import FedNASError
from fednas.seeding import stream

VAL_SHARE, TEST_SHARE = 0.1, 0.2
FEW_IMAGES = 10  # a client that cannot be split is left out only if it has fewer
Shares = dict[str, float]  # by split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Client:
    index: int
    id: str
    train: Shard
    val: Shard
    test: Shard
    # False for a piece of the dataset's own test set, which is scored like a client.
    is_real: bool = field(default=True, kw_only=True)

    @property
    def shards(self) -> tuple[Shard, Shard, Shard]:
        return self.train, self.val, self.test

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
    own = partition.follows_owners(images)
    if own and deals_test and images.split_keys is not None:  # an older run left such sites out
        held = _with_testing_sites(owned, held)
    hand_out = partial(hand_out_declared, owned, held, own, personalized, seed)
    central_test = Shard.empty() if personalized else images.test
    vals = hand_out("val", images.val)
    tests = hand_out("test", images.test if deals_test else Shard.empty())
    clients = [
        Client(index, name, shard, vals[name], tests[name])
        for index, (name, shard) in enumerate(held.items())
    ]
    clients = list(map(_only_testing_if_untrained, clients))
    held_out = {"val": val_share} | ({} if len(central_test) else {"test": test_share})
    small = [each for each in clients if _lacks(images, each, held_out)]
    few = {each.id: len(each.train) for each in small if len(each.train) < FEW_IMAGES}
    if own and 0 < 2 * sum(few.values()) < len(images.train) and len(shares) > len(few) + 1:
        kept = [each for each in clients if each.id not in few]
        clients = [replace(each, index=index) for index, each in enumerate(kept)]
        note = (
            f"Left out {len(few):,} clients too small to split, with {sum(few.values()):,} images"
        )
        log.warning("%s: %s.", note, some(few))
        images = replace(images, warnings=(*images.warnings, f"{note}."))
    return Federation(images, tuple(_split(images, clients, seed, held_out, own)), central_test)


def split_site(
    images: ImageSet,
    index: int,
    name: str,
    seed: int,
    val_share: float = VAL_SHARE,
    test_share: float = TEST_SHARE,
) -> Client:
    """One site's own images, split as `make_federation` splits its client of that index."""
    client = _only_testing_if_untrained(Client(index, name, images.train, images.val, images.test))
    return _split(images, [client], seed, {"val": val_share, "test": test_share}, own=True)[0]


def _with_testing_sites(images: ImageSet, held: dict[str, Shard]) -> dict[str, Shard]:
    """Add the sites that have only held-out images, in the order that a real study has."""
    assert images.owners is not None
    names = set(held) | set(images.owners[(images.val + images.test).rows].tolist()) - {""}
    return {name: held.get(name, Shard.empty()) for name in sorted(names, key=natural_order)}


def _only_testing_if_untrained(client: Client) -> Client:
    """Without training images, a client has nothing to choose by validation, so all is tested."""
    if len(client.train):
        return client
    return replace(client, val=Shard.empty(), test=client.val + client.test)


def _split(
    images: ImageSet, clients: list[Client], seed: int, held_out: Shares, own: bool
) -> list[Client]:
    if faults := [fault for each in clients if (fault := _lacks(images, each, held_out))]:
        fix = "Add images or groups, raise any dataset.limit, or merge or remove such clients."
        raise FedNASError(f"{listed(faults)}\n{fix if own else 'Raise partition.min_images.'}")
    by_hash = images.split_keys is not None  # which takes a lone image as a group
    training = [each for each in clients if len(each.train)]
    grouped = [each for each in training if by_hash or _has_groups(images, each)]
    done = _split_groups(images, grouped, seed, held_out)
    done |= {each.index: each for each in clients if not len(each.train)}
    return [done.get(each.index) or _split_images(each, seed, held_out) for each in clients]


def _has_groups(images: ImageSet, client: Client) -> bool:
    """By its own images alone, as a real site knows no others."""
    names = () if images.groups is None else images.groups[client.train.rows]
    return not all(str(name).startswith(ALONE) for name in names)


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


def _lacks(images: ImageSet, client: Client, held_out: Shares) -> str:
    """Why it cannot be split, if so."""
    if not len(client.train) and len(client.test):
        return ""
    unit = "group" if _has_groups(images, client) else "image"
    has = len(images.units(client.train) if unit == "group" else client.train)
    needs = len(_missing(client, held_out)) + 1
    fault = f"Client {client.id!r} has {has} {unit}{'s' * (has != 1)}, too few to split"
    return f"{fault}: it needs {needs}." if has < needs else ""


def _split_images(client: Client, seed: int, held_out: Shares) -> Client:
    rest = client.train[stream(seed, "split", client.index).permutation(len(client.train))]
    parts: dict[str, Any] = {}
    for split, count in _missing(client, held_out).items():
        parts[split], rest = rest[:count], rest[count:]
    return replace(client, train=rest, **parts)


def _split_groups(
    images: ImageSet, clients: list[Client], seed: int, held_out: Shares
) -> dict[int, Client]:
    """A group that several clients share has one split. Those with the least choice go first."""
    names: Any = images.groups
    if names is None and images.split_keys is not None:
        names = np.arange(len(images.split_keys))
    groups = {client.index: positions_by_name(names[client.train.rows]) for client in clients}
    split_of: dict[str, str] = {}
    for client in sorted(clients, key=lambda client: len(groups[client.index])):
        members, wanted = groups[client.index], _missing(client, held_out)
        if images.split_keys is None:
            in_order = list(members)
            order = stream(seed, "split", client.index).permutation(len(members))
            sizes = {in_order[at]: len(members[in_order[at]]) for at in order}
            split_of |= _place_groups(sizes, wanted, split_of)
        else:
            keys = images.split_keys
            split_of |= place_stratified(client.train, members, keys, seed, wanted, split_of)

    done = {}
    for client in clients:
        splits = np.array([split_of[name] for name in names[client.train.rows]])
        parts = {split: client.train[splits == split] for split in ("train", "val", "test")}
        if not all(len(parts[split]) for split in ("train", *_missing(client, held_out))):
            raise FedNASError(
                f"Client {client.id!r} cannot be split, as it shares groups or copies with other "
                "clients. If each numbers its own groups, put the client's name in their ids."
            )
        val, test = client.val + parts["val"], client.test + parts["test"]
        done[client.index] = replace(client, train=parts["train"], val=val, test=test)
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
