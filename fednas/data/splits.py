"""Builds a run's clients, each with its own training, validation and test images.

A `Shard` is a subset of the dataset's images with their labels. An owner is the site or user that
the data names for an image. A group is a set of images, such as a patient's, that must stay in one
split. A client that lacks a validation or test split holds one out from its training images:
`held_out` maps "val" and "test" to the share of those to hold out.

The user's own data has `split_keys`, and is split by class and by a hash. Benchmarks and older
stored runs have none, and are split at random from the run's `seed`.
"""

import hashlib
import logging
from collections import Counter
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np

from fednas.data.declared import distribute_declared
from fednas.data.faults import format_lines, format_names
from fednas.data.images import UNGROUPED_PREFIX, ImageSet, Shard, natural_order, positions_by_name
from fednas.data.partition import Partition
from fednas.data.stratified import place_stratified
from fednas.errors import FedNASError
from fednas.seeding import stream

VAL_SHARE = 0.1
TEST_SHARE = 0.2
FEW_IMAGES = 10  # a client that cannot be split is left out only if it has fewer
Shares = dict[str, float]  # by split

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Client:
    """One participant of a federation, with its images in three splits."""

    index: int  # its position among the clients, which seeds its random draws
    id: str  # its name, as users see it
    train: Shard
    val: Shard
    test: Shard
    # False for a piece of the dataset's own test set, which is scored like a client.
    is_real: bool = field(default=True, kw_only=True)

    @property
    def shards(self) -> tuple[Shard, Shard, Shard]:
        """The client's training, validation and test images, in that order."""
        return self.train, self.val, self.test

    def class_counts(self, classes: int) -> np.ndarray:
        """Count the client's images of each class, over all splits. `classes` is how many exist."""
        labels = np.concatenate([shard.labels for shard in self.shards])
        return np.bincount(labels, minlength=classes)


@dataclass(frozen=True)
class Federation:
    """A dataset together with its division into clients and splits."""

    images: ImageSet
    clients: tuple[Client, ...]
    test: Shard  # the dataset's own test images, or none if the clients hold theirs

    def fingerprint(self) -> str:
        """Return a hash that is equal only for the same images in the same clients and splits."""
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
    """Divide a dataset among clients, and split each client's images.

    Args:
        images: The dataset.
        partition: Decides which client gets which training images.
        seed: The run's seed.
        personalized: Whether each client gets its own model, and so needs its own test images. If
            not, the dataset's own test set is kept central.
        val_share: The share of its images that a client holds out for validation, if it has no
            validation images yet.
        test_share: The same for testing. It is not used if there is a central test set.
        official_test: Whether personalized clients share out a benchmark's own test set, instead of
            holding out training images.
    """
    if official_test and not len(images.test):
        raise FedNASError("This data has no test images of its own. Remove official_test=true.")
    distributes_test = personalized and (images.declared or official_test)
    renamed = partition.rename_owners(images, stream(seed, "owners"))
    assignment = partition.assign(renamed, stream(seed, "partition"))
    train_shards = {name: images.train[positions] for name, positions in assignment.items()}
    by_owner = partition.follows_owners(images)
    # An older run, which has no split keys, left out the sites that have no training images.
    if by_owner and distributes_test and images.split_keys is not None:
        train_shards = _add_testing_sites(renamed, train_shards)

    distribute = partial(distribute_declared, renamed, train_shards, by_owner, personalized, seed)
    val_shards = distribute("val", images.val)
    test_shards = distribute("test", images.test if distributes_test else Shard.empty())
    clients = [
        _test_only_if_untrained(Client(index, name, shard, val_shards[name], test_shards[name]))
        for index, (name, shard) in enumerate(train_shards.items())
    ]

    central_test = Shard.empty() if personalized else images.test
    held_out = {"val": val_share}
    if not len(central_test):
        held_out["test"] = test_share
    if by_owner:
        images, clients = _drop_tiny_clients(images, clients, held_out, len(assignment))
    clients = _split_clients(images, clients, seed, held_out, by_owner)
    return Federation(images, tuple(clients), central_test)


def split_site(
    images: ImageSet,
    index: int,
    name: str,
    seed: int,
    val_share: float = VAL_SHARE,
    test_share: float = TEST_SHARE,
) -> Client:
    """Split one real site's images, as `make_federation` splits that client in a simulation.

    Args:
        images: The site's own dataset.
        index: The site's position among the clients.
        name: Its client id.
        seed: The run's seed.
        val_share: The share of its images to hold out for validation, if it has no such split.
        test_share: The same for testing.
    """
    client = _test_only_if_untrained(Client(index, name, images.train, images.val, images.test))
    held_out = {"val": val_share, "test": test_share}
    return _split_clients(images, [client], seed, held_out, by_owner=True)[0]


def _drop_tiny_clients(
    images: ImageSet, clients: list[Client], held_out: Shares, training_clients: int
) -> tuple[ImageSet, list[Client]]:
    """Leave out the clients that are too small to split, if the data loses little by that.

    Each must have under `FEW_IMAGES`, together they must have under half of the training images,
    and two clients must be left to train.

    Args:
        images: The dataset.
        clients: All clients, before their images are split.
        held_out: The share to hold out for each split.
        training_clients: How many of the clients have training images.

    Returns:
        The dataset with a warning about any that were left out, and the others, numbered anew.
    """
    tiny_sizes = {
        client.id: len(client.train)
        for client in clients
        if _why_unsplittable(images, client, held_out) and len(client.train) < FEW_IMAGES
    }
    lost_images = sum(tiny_sizes.values())
    if not 0 < 2 * lost_images < len(images.train) or training_clients - len(tiny_sizes) < 2:
        return images, clients
    note = f"Left out {len(tiny_sizes):,} clients too small to split, with {lost_images:,} images"
    log.warning("%s: %s.", note, format_names(tiny_sizes))
    kept = [client for client in clients if client.id not in tiny_sizes]
    renumbered = [replace(client, index=index) for index, client in enumerate(kept)]
    return replace(images, warnings=(*images.warnings, f"{note}.")), renumbered


def _add_testing_sites(images: ImageSet, train_shards: dict[str, Shard]) -> dict[str, Shard]:
    """Add an empty training shard for each site that has only held-out images.

    Args:
        images: The dataset.
        train_shards: Each client's training images, by its id.

    Returns:
        All sites' training images, in the order that the sites have in a real study.
    """
    assert images.owners is not None
    names = set(train_shards) | set(images.owners[(images.val + images.test).rows].tolist()) - {""}
    return {
        name: train_shards.get(name, Shard.empty()) for name in sorted(names, key=natural_order)
    }


def _test_only_if_untrained(client: Client) -> Client:
    """Move a client's validation images into its test split if it has no training images.

    Such a client has nothing to choose by validation.
    """
    if len(client.train):
        return client
    return replace(client, val=Shard.empty(), test=client.val + client.test)


def _split_clients(
    images: ImageSet, clients: list[Client], seed: int, held_out: Shares, by_owner: bool
) -> list[Client]:
    """Hold out the splits that each client lacks, or raise an error if any is too small.

    Args:
        images: The dataset.
        clients: The clients, with any held-out images that the user declared.
        seed: The run's seed.
        held_out: The share to hold out for each split.
        by_owner: Whether the clients are the data's owners. This only changes the error's advice.
    """
    reasons = [_why_unsplittable(images, client, held_out) for client in clients]
    if any(reasons):
        if by_owner:
            fix = "Add images or groups, raise any dataset.limit, or merge or remove such clients."
        else:
            fix = "Raise partition.min_images."
        raise FedNASError(f"{format_lines(list(filter(None, reasons)))}\n{fix}")
    by_hash = images.split_keys is not None  # which takes a lone image as a group
    training = [client for client in clients if len(client.train)]
    grouped = [client for client in training if by_hash or _has_groups(images, client)]
    done = _split_groups(images, grouped, seed, held_out)
    done |= {client.index: client for client in clients if not len(client.train)}
    return [done.get(client.index) or _split_images(client, seed, held_out) for client in clients]


def _has_groups(images: ImageSet, client: Client) -> bool:
    """Tell whether any of the client's training images is in a group.

    Only its own images count, as a real site knows no others.
    """
    names = () if images.groups is None else images.groups[client.train.rows]
    return not all(str(name).startswith(UNGROUPED_PREFIX) for name in names)


def _held_out_counts(client: Client, held_out: Shares) -> dict[str, int]:
    """Count the training images that the client must hold out, for each split that it lacks."""
    counts = {
        split: max(1, round(share * len(client.train)))
        for split, share in held_out.items()
        if not len(getattr(client, split))
    }
    while sum(counts.values()) >= len(client.train) > len(counts):  # one must be left to train on
        counts[max(counts, key=counts.__getitem__)] -= 1
    return counts


def _why_unsplittable(images: ImageSet, client: Client, held_out: Shares) -> str:
    """Return a sentence on why the client has too few images or groups to split, or else ""."""
    if not len(client.train) and len(client.test):
        return ""
    if _has_groups(images, client):
        unit = "group"
        count = len(images.group_positions(client.train))
    else:
        unit = "image"
        count = len(client.train)
    needed = len(_held_out_counts(client, held_out)) + 1
    if count >= needed:
        return ""
    plural = "" if count == 1 else "s"
    return f"Client {client.id!r} has {count} {unit}{plural}, too few to split: it needs {needed}."


def _split_images(client: Client, seed: int, held_out: Shares) -> Client:
    """Return the client with random single images held out for each split that it lacks."""
    rest = client.train[stream(seed, "split", client.index).permutation(len(client.train))]
    parts: dict[str, Any] = {}
    for split, count in _held_out_counts(client, held_out).items():
        parts[split] = rest[:count]
        rest = rest[count:]
    return replace(client, train=rest, **parts)


def _split_groups(
    images: ImageSet, clients: list[Client], seed: int, held_out: Shares
) -> dict[int, Client]:
    """Hold out whole groups for the splits that each client lacks, and return clients by index.

    A group that several clients share gets the same split at all of them. Clients with the fewest
    groups have the least choice, so they go first.
    """
    group_of_row: Any = images.groups
    if group_of_row is None and images.split_keys is not None:
        group_of_row = np.arange(len(images.split_keys))  # each image is a group by itself
    groups = {
        client.index: positions_by_name(group_of_row[client.train.rows]) for client in clients
    }
    split_of: dict[str, str] = {}
    for client in sorted(clients, key=lambda client: len(groups[client.index])):
        members = groups[client.index]
        wanted = _held_out_counts(client, held_out)
        if images.split_keys is None:
            names = list(members)
            order = stream(seed, "split", client.index).permutation(len(names))
            sizes = {names[position]: len(members[names[position]]) for position in order}
            split_of |= _place_groups(sizes, wanted, split_of)
        else:
            keys = images.split_keys
            split_of |= place_stratified(client.train, members, keys, seed, wanted, split_of)

    done = {}
    for client in clients:
        splits = np.array([split_of[name] for name in group_of_row[client.train.rows]])
        parts = {split: client.train[splits == split] for split in ("train", "val", "test")}
        if not all(len(parts[split]) for split in ("train", *_held_out_counts(client, held_out))):
            raise FedNASError(
                f"Client {client.id!r} cannot be split, as it shares groups or copies with other "
                "clients. If each numbers its own groups, put the client's name in their ids."
            )
        done[client.index] = replace(
            client,
            train=parts["train"],
            val=client.val + parts["val"],
            test=client.test + parts["test"],
        )
    return done


def _place_groups(
    sizes: dict[str, int], wanted: dict[str, int], placed: dict[str, str]
) -> dict[str, str]:
    """Choose a split for each of a client's unplaced groups, to come near the wanted sizes.

    Args:
        sizes: The number of images in each group, by name, in the order in which to try them.
        wanted: How many images each held-out split should get.
        placed: The splits that other clients have already given to groups.

    Returns:
        "train", "val" or "test" for each group that is not in `placed`.
    """
    unplaced = {name: size for name, size in sizes.items() if name not in placed}
    split_sizes: Counter[str] = Counter()
    for name in sizes.keys() & placed.keys():
        split_sizes[placed[name]] += sizes[name]
    chosen = {}

    def place(name: str, split: str) -> None:
        """Put the named group in the split."""
        chosen[name] = split
        split_sizes[split] += unplaced.pop(name)

    def fits(name: str, split: str) -> bool:
        """Tell whether the named group would bring the split closer to its wanted size."""
        return split_sizes[split] + unplaced[name] / 2 < wanted[split]

    # First give every empty split one group, and then fill them up.
    for split in wanted:
        if unplaced and not split_sizes[split]:
            fitting = (name for name in unplaced if fits(name, split))
            place(next(fitting, min(unplaced, key=unplaced.__getitem__)), split)
    for split in wanted:
        for name in list(unplaced):
            if fits(name, split) and (split_sizes["train"] or len(unplaced) > 1):
                place(name, split)
    return chosen | dict.fromkeys(unplaced, "train")
