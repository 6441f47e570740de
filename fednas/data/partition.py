"""Ways to deal a dataset's training images to clients. Their fields are the `partition.*` keys."""

from abc import abstractmethod
from dataclasses import replace

import numpy as np

from fednas.data.images import ImageSet
from fednas.errors import FedNASError
from fednas.options import Component, Count, Positive

Rng = np.random.Generator | np.random.RandomState
MAX_DRAWS = 1000
MIN_GROUPS = 3  # one each for training, validation and test


class Partition(Component):
    @abstractmethod
    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """For each client's id, the positions of its images in `images.train`."""

    def with_owners(self, images: ImageSet, rng: Rng) -> ImageSet:
        """The images as `assign` gets them. A partition may rename their owners first."""
        return images

    def follows_owners(self, images: ImageSet) -> bool:
        """Whether the clients are the data's own."""
        return False


class Simulated(Partition):
    """A partition into numbered clients, by labels alone."""

    clients: Count
    min_images: Count = 10

    @abstractmethod
    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]: ...

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        deal = self._deal_images if images.groups is None else self._deal_groups
        return {str(i): share for i, share in enumerate(deal(images, rng))}

    def _fitting(self, labels: np.ndarray, rng: Rng) -> int:
        """A client count that these images can serve."""
        return len(labels) // self.min_images

    def _deal_images(self, images: ImageSet, rng: Rng) -> list[np.ndarray]:
        total = len(images.train)
        if self.clients * self.min_images > total:
            most = self._fitting(images.train.labels, rng)
            fewer = f"partition.clients={most} or fewer, or "
            raise FedNASError(
                f"{total:,} images cannot give {self.clients:,} clients {self.min_images} each. "
                f"Use {fewer if total >= self.min_images else ''}a lower partition.min_images, "
                f"or at least {self.clients * self.min_images:,} images."
            )
        return self.deal(images.train.labels, rng)

    def _deal_groups(self, images: ImageSet, rng: Rng) -> list[np.ndarray]:
        """Each group is dealt as if it were one image, of its commonest class."""
        groups = images.units(images.train)
        smallest = np.cumsum(sorted(map(len, groups)))
        least = max(MIN_GROUPS, int(np.searchsorted(smallest, self.min_images)) + 1)
        whole = f"Groups stay whole, and each client needs {least} of the {len(groups):,}."
        by_group = self.model_copy(update={"min_images": least})
        labels = images.train.commonest_labels(groups)
        if self.clients * least > len(groups):
            fewer = f"partition.clients={by_group._fitting(labels, rng)} or fewer, or "
            raise FedNASError(
                f"{whole} Use {fewer if len(groups) >= least else ''}more groups"
                f"{', or a lower partition.min_images' if least > MIN_GROUPS else ''}."
            )
        try:
            shares = by_group.deal(labels, rng)
        except FedNASError as error:
            raise FedNASError(f"{whole} Counting each as one image: {error}") from None
        return [np.concatenate([groups[index] for index in share]) for share in shares]


class Iid(Simulated):
    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        return np.array_split(rng.permutation(len(labels)), self.clients)


def _by_class(labels: np.ndarray) -> list[np.ndarray]:
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


class Lda(Simulated):
    """Each class is shared out by a Dirichlet draw: the smaller `alpha`, the more uneven."""

    alpha: Positive = 0.5

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        members = _by_class(labels)
        # Fewer tries on large problems keep a refusal quick.
        draws = int(np.clip(5e7 // (len(labels) + len(members) * self.clients), 10, MAX_DRAWS))
        for _ in range(draws):
            owners = self._draw(members, rng)
            if owners is None:
                continue
            sizes = np.bincount(owners, minlength=self.clients)
            if sizes.min() >= self.min_images:
                return np.split(np.argsort(owners, kind="stable"), sizes.cumsum()[:-1])
        raise FedNASError(
            f"In {draws} draws with partition.alpha={self.alpha}, some client always got fewer "
            f"than {self.min_images} of the {len(labels):,} images. Raise partition.alpha, lower "
            f"partition.min_images, or use partition.clients={self._fitting(labels, rng)}."
        )

    def _draw(self, members: list[np.ndarray], rng: Rng) -> np.ndarray | None:
        """Each image's client, or None if a class's whole share fell on full clients."""
        owners = np.empty(sum(map(len, members)), dtype=np.int64)
        held = np.zeros(self.clients, dtype=np.int64)
        for positions in members:
            shuffled = rng.permutation(positions)
            shares = rng.dirichlet(np.full(self.clients, self.alpha))
            shares[held >= len(owners) / self.clients] = 0
            if not shares.sum() > 0:
                return None
            cuts = (np.cumsum(shares / shares.sum()) * len(shuffled)).astype(int)[:-1]
            counts = np.diff(cuts, prepend=0, append=len(shuffled))
            owners[shuffled] = np.repeat(np.arange(self.clients), counts)
            held += counts
        return owners

    def _fitting(self, labels: np.ndarray, rng: Rng) -> int:
        """A client count at which single draws succeed."""
        members = _by_class(labels)
        clients = min(self.clients, super()._fitting(labels, rng))
        while (clients := max(1, clients * 3 // 4)) > 1:
            owners = self.model_copy(update={"clients": clients})._draw(members, rng)
            if owners is None:
                continue
            if np.bincount(owners, minlength=clients).min() >= self.min_images:
                break
        return clients


class Paper(Lda):
    """The draw of the FedNAS paper's global experiment, whatever the run's seed."""

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        return super().assign(replace(images, groups=None), rng)  # any copies still share a split

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        is_cifar10 = np.bincount(labels).tolist() == [5000] * 10
        if not is_cifar10 or (self.clients, self.alpha, self.min_images) != (16, 0.5, 10):
            raise FedNASError(
                "partition=paper is one fixed draw: all 50,000 CIFAR-10 training images, "
                f"16 clients, alpha 0.5. This run has {len(labels):,} images and {self.clients} "
                "clients. Use partition=lda for any other size."
            )
        legacy = np.random.RandomState(0)
        legacy.randint(17)  # the authors' run had drawn one number by this point
        return super().deal(labels, legacy)


class LabelSkew(Simulated):
    """Each client gets `classes` classes in equal amounts. Images left over are not used."""

    classes: Count = 5

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        present, available = np.unique(labels, return_counts=True)
        self._check(len(present))
        holders = np.zeros(len(present), dtype=np.int64)
        chosen = []
        for _ in range(self.clients):
            # The least used classes first, so that all are in use; ties fall at random.
            picks = np.argsort(holders + rng.random(len(present)))[: self.classes]
            holders[picks] += 1
            chosen.append(picks)
        piles = [iter(rng.permutation(np.flatnonzero(labels == label))) for label in present]
        shares = []
        for picks in chosen:
            amount = (available // holders)[picks].min()
            if amount * self.classes < self.min_images:
                raise FedNASError(
                    f"partition=label_skew would give a client {amount * self.classes} images, "
                    f"fewer than partition.min_images={self.min_images}, because the rarest class "
                    f"has {available.min()}. Lower partition.clients or partition.min_images."
                )
            shares.append(np.concatenate([np.fromiter(piles[p], np.int64, amount) for p in picks]))
        return shares

    def _check(self, present: int) -> None:
        if self.classes > present:
            raise FedNASError(
                f"partition.classes={self.classes}, but the data has {present} classes. "
                f"Use partition.classes={present} or fewer."
            )
        if self.classes * self.clients < present:
            raise FedNASError(
                f"{self.clients} clients with {self.classes} classes each cannot cover {present} "
                f"classes. Use partition.clients={-(-present // self.classes)} or more, or "
                f"partition.classes={-(-present // self.clients)} or more."
            )
