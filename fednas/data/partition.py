"""Partitions, which divide a dataset's training images among clients.

Their fields are the `partition.*` settings. `labels` always holds one class number for each
training image. An image's owner is the site or user that the data names for it. A group is a set of
images, such as a patient's, that must stay together.
"""

import math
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
    """A way to divide a dataset's training images among clients."""

    @abstractmethod
    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """Divide the training images among the clients, drawing any randomness from `rng`.

        Returns:
            For each client's id, the positions of its images in `images.train`.
        """

    def rename_owners(self, images: ImageSet, rng: Rng) -> ImageSet:
        """Return the dataset that `assign` should get. A subclass may change its owners here."""
        return images

    def follows_owners(self, images: ImageSet) -> bool:
        """Tell whether this partition makes clients of the dataset's owners, and simulates none."""
        return False


class Simulated(Partition):
    """A partition into numbered clients that looks only at the images' labels."""

    clients: Count
    min_images: Count = 10  # that every client must get

    @abstractmethod
    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        """Divide the images at random, and return each client's positions in `labels`."""

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """Map the client ids "0", "1", … to positions in `images.train`. Groups stay whole."""
        deal = self._deal_images if images.groups is None else self._deal_groups
        return {str(number): share for number, share in enumerate(deal(images, rng))}

    def _feasible_clients(self, labels: np.ndarray, rng: Rng) -> int:
        """Suggest a number of clients that can each get `min_images`, for an error message."""
        return len(labels) // self.min_images

    def _deal_images(self, images: ImageSet, rng: Rng) -> list[np.ndarray]:
        """Divide single training images, if there are enough. Return each client's positions."""
        total = len(images.train)
        if self.clients * self.min_images > total:
            feasible = self._feasible_clients(images.train.labels, rng)
            fewer = f"partition.clients={feasible} or fewer, or "
            raise FedNASError(
                f"{total:,} images cannot give {self.clients:,} clients {self.min_images} each. "
                f"Use {fewer if total >= self.min_images else ''}a lower partition.min_images, "
                f"or at least {self.clients * self.min_images:,} images."
            )
        return self.deal(images.train.labels, rng)

    def _deal_groups(self, images: ImageSet, rng: Rng) -> list[np.ndarray]:
        """Divide whole groups, and return each client's positions in `images.train`.

        Each group is dealt as if it were one image, of its most frequent class.
        """
        groups = images.group_positions(images.train)
        # Even a client that gets the smallest groups must reach `min_images`.
        cumulative_sizes = np.cumsum(sorted(map(len, groups)))
        min_groups = max(MIN_GROUPS, int(np.searchsorted(cumulative_sizes, self.min_images)) + 1)
        rule = f"Groups stay whole, and each client needs {min_groups} of the {len(groups):,}."
        by_group = self.model_copy(update={"min_images": min_groups})
        labels = images.train.majority_labels(groups)
        if self.clients * min_groups > len(groups):
            fewer = f"partition.clients={by_group._feasible_clients(labels, rng)} or fewer, or "
            raise FedNASError(
                f"{rule} Use {fewer if len(groups) >= min_groups else ''}more groups"
                f"{', or a lower partition.min_images' if min_groups > MIN_GROUPS else ''}."
            )
        try:
            shares = by_group.deal(labels, rng)
        except FedNASError as error:
            raise FedNASError(f"{rule} Counting each as one image: {error}") from None
        return [np.concatenate([groups[index] for index in share]) for share in shares]


class Iid(Simulated):
    """A partition into random shares of equal size."""

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        """Shuffle the images' positions, and cut them into one equal share for each client."""
        return np.array_split(rng.permutation(len(labels)), self.clients)


def _positions_by_class(labels: np.ndarray) -> list[np.ndarray]:
    """List the positions of each class's images, for the classes that occur, in rising order."""
    return [np.flatnonzero(labels == label) for label in np.unique(labels)]


class Lda(Simulated):
    """A partition that shares out each class by a Dirichlet draw. Low `alpha` is more uneven."""

    alpha: Positive = 0.5

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        """Draw until every client has `min_images`, and return each one's positions in `labels`."""
        class_positions = _positions_by_class(labels)
        # Fewer tries on large problems keep a refusal quick.
        draws = int(
            np.clip(5e7 // (len(labels) + len(class_positions) * self.clients), 10, MAX_DRAWS)
        )
        for _ in range(draws):
            client_of = self._draw(class_positions, rng)
            if client_of is None:
                continue
            sizes = np.bincount(client_of, minlength=self.clients)
            if sizes.min() >= self.min_images:
                return np.split(np.argsort(client_of, kind="stable"), sizes.cumsum()[:-1])
        raise FedNASError(
            f"In {draws} draws with partition.alpha={self.alpha}, some client always got fewer "
            f"than {self.min_images} of the {len(labels):,} images. Raise partition.alpha, lower "
            f"partition.min_images, or use partition.clients={self._feasible_clients(labels, rng)}."
        )

    def _draw(self, class_positions: list[np.ndarray], rng: Rng) -> np.ndarray | None:
        """Make one Dirichlet draw. A client at the average size gets no further class.

        Args:
            class_positions: For each class, the positions of its images.
            rng: The source of the draw.

        Returns:
            Each image's client number, or None if a class's whole share fell on full clients.
        """
        client_of = np.empty(sum(map(len, class_positions)), dtype=np.int64)
        client_sizes = np.zeros(self.clients, dtype=np.int64)
        for positions in class_positions:
            shuffled = rng.permutation(positions)
            shares = rng.dirichlet(np.full(self.clients, self.alpha))
            shares[client_sizes >= len(client_of) / self.clients] = 0
            if not shares.sum() > 0:
                return None
            cuts = (np.cumsum(shares / shares.sum()) * len(shuffled)).astype(int)[:-1]
            counts = np.diff(cuts, prepend=0, append=len(shuffled))
            client_of[shuffled] = np.repeat(np.arange(self.clients), counts)
            client_sizes += counts
        return client_of

    def _feasible_clients(self, labels: np.ndarray, rng: Rng) -> int:
        """Suggest a lower number of clients, for which one trial draw gave each `min_images`."""
        class_positions = _positions_by_class(labels)
        clients = min(self.clients, super()._feasible_clients(labels, rng))
        while True:
            clients = clients * 3 // 4
            if clients <= 1:
                return 1
            client_of = self.model_copy(update={"clients": clients})._draw(class_positions, rng)
            if client_of is None:
                continue
            if np.bincount(client_of, minlength=clients).min() >= self.min_images:
                return clients


class Paper(Lda):
    """The partition of the FedNAS paper's global experiment, which ignores the run's seed."""

    def assign(self, images: ImageSet, rng: Rng) -> dict[str, np.ndarray]:
        """Map each client's id to positions in `images.train`, ignoring groups as the paper did."""
        return super().assign(replace(images, groups=None), rng)  # any copies still share a split

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        """Repeat the paper's draw on CIFAR-10's labels, with a fixed seed in place of `rng`.

        Returns:
            Each client's positions in `labels`. Any other data or settings are refused.
        """
        is_cifar10 = np.bincount(labels).tolist() == [5000] * 10
        if not is_cifar10 or (self.clients, self.alpha, self.min_images) != (16, 0.5, 10):
            raise FedNASError(
                "partition=paper is one fixed draw: all 50,000 CIFAR-10 training images, "
                f"16 clients, alpha 0.5. This run has {len(labels):,} images and {self.clients} "
                "clients. Use partition=lda for any other size."
            )
        paper_rng = np.random.RandomState(0)
        paper_rng.randint(17)  # the authors' run had drawn one number by this point
        return super().deal(labels, paper_rng)


class LabelSkew(Simulated):
    """A partition that gives each client `classes` classes in equal amounts, and drops the rest."""

    classes: Count = 5

    def deal(self, labels: np.ndarray, rng: Rng) -> list[np.ndarray]:
        """Pick each client's classes, and return the positions in `labels` of its images."""
        present, available = np.unique(labels, return_counts=True)
        self._check_coverage(len(present))
        holder_counts = np.zeros(len(present), dtype=np.int64)
        classes_by_client = []
        for _ in range(self.clients):
            # The least used classes first, so that all are in use; ties fall at random.
            picks = np.argsort(holder_counts + rng.random(len(present)))[: self.classes]
            holder_counts[picks] += 1
            classes_by_client.append(picks)
        piles = [iter(rng.permutation(np.flatnonzero(labels == label))) for label in present]
        shares = []
        for picks in classes_by_client:
            amount = (available // holder_counts)[picks].min()
            if amount * self.classes < self.min_images:
                raise FedNASError(
                    f"partition=label_skew would give a client {amount * self.classes} images, "
                    f"fewer than partition.min_images={self.min_images}, because the rarest class "
                    f"has {available.min()}. Lower partition.clients or partition.min_images."
                )
            shares.append(
                np.concatenate([np.fromiter(piles[pick], np.int64, amount) for pick in picks])
            )
        return shares

    def _check_coverage(self, class_count: int) -> None:
        """Refuse settings that need more classes than the data's `class_count`, or omit some."""
        if self.classes > class_count:
            raise FedNASError(
                f"partition.classes={self.classes}, but the data has {class_count} classes. "
                f"Use partition.classes={class_count} or fewer."
            )
        if self.classes * self.clients < class_count:
            raise FedNASError(
                f"{self.clients} clients with {self.classes} classes each cannot cover "
                f"{class_count} classes. Use "
                f"partition.clients={math.ceil(class_count / self.classes)} or more, or "
                f"partition.classes={math.ceil(class_count / self.clients)} or more."
            )
