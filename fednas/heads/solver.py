"""The coordinator's side of a closed-form head: a linear layer, solved by ridge regression.

Each site (`Member`) sums its features, and the coordinator solves one common head from the total.
Under secure aggregation the sites first rotate their features by a secret, so the coordinator
cannot read that head. A `Channel` sends tasks to the sites, and a payload is the arrays sent with a
task.
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member
from fednas.federation.stage import Passes
from fednas.federation.sums import add_up, vector_term
from fednas.federation.total import Term, Total
from fednas.heads import personal, ridge, tasks, wire
from fednas.heads.at_site import HEAD, HeadSpec, RotationKey
from fednas.heads.features import NORMS
from fednas.heads.sampling import Sample, fitting_weights
from fednas.on_device import one_numpy_thread
from fednas.site.addend import Addend
from fednas.site.blueprint import Blueprint
from fednas.site.messages import Answer, Arrays, checked_array, packed
from fednas.tensors import Layout

ELEMENT_COST = 200  # multiply-adds of a matrix product, for a few elementwise steps on one value
LARGEST_STATISTIC = float(np.finfo(np.float32).max)


class CommonHead(NamedTuple):
    """A head that was solved from several sites' images."""

    matrix: np.ndarray  # (1 + width) × classes: the biases, and then the weights
    rotation: RotationKey | None  # that only the sites can undo
    norms: Mapping[str, np.ndarray] = {}  # BN's statistics, where they were measured


class HeadScore(NamedTuple):
    """A head's validation error and accuracy, as means in which each site counts alike."""

    sites: list[int]
    error: float
    accuracy: float


class _Pooled(NamedTuple):
    """A total over sites, and what went into it."""

    total: Total
    counts: np.ndarray  # its images, by class
    class_weights: np.ndarray  # the weight of one image of each class


@dataclass(kw_only=True)
class HeadSolver:
    """Solves and scores the head of one network, in one round of one stage."""

    stage: str
    round: int
    name: str  # tells this network's sums from the others of that round
    blueprint: Blueprint
    macs: int  # of that network, for one image
    width: int  # of its features, after any projection
    sample_of: Callable[[Member], Sample]  # how many images a site contributes
    balanced: bool  # whether every class counts alike
    secure: bool  # whether sums are masked and rotated
    public_rotation: bool = False  # whether the rotation comes from the run's seed
    weights: Arrays = field(default_factory=dict)  # that sites cannot build by themselves
    sent_layout: Layout = field(default_factory=Layout)  # the tensors that training would send
    projection: int | None = None  # the width to which features are randomly projected
    measures_norms: bool = False  # whether sites measure BN's statistics as they compute features
    norms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # shapes of those to pool

    @property
    def rotation(self) -> RotationKey | None:
        """The label of this head's secret rotation, or None without secure aggregation."""
        if not self.secure:
            return None
        label = f"{self.stage}/{self.round}/{self.name}"
        return RotationKey(label=label, public=self.public_rotation)

    def can_pool(self, sites: Sequence[Member]) -> bool:
        """Tell whether these sites are enough for a common head. A masked sum needs two."""
        return len(sites) >= (2 if self.secure else 1)

    def spec(self, site: Member, **fields: Any) -> HeadSpec:
        """Describe how a site takes part in solving this head. `fields` sets further fields."""
        return HeadSpec(
            sample=self.sample_of(site),
            balanced=self.balanced,
            projection=self.projection,
            measures_norms=self.measures_norms,
            **fields,
        )

    def common_head(self, channel: Channel, sites: Sequence[Member]) -> CommonHead | None:
        """Ask the sites for their sums, and solve the head from the total. None without a total."""
        layout = wire.sums_layout(self.width, self.blueprint.spec.classes)
        pooled = self._pool(channel, sites, layout, self._sums_request)
        if pooled is None:
            return None
        total, counts, class_weights = pooled
        by_class, products = total.sum_of(wire.BY_CLASS), total.sum_of(wire.PRODUCTS)
        sums = wire.from_additive(counts * class_weights, by_class, products)
        with one_numpy_thread():
            head = ridge.solve_from_sums(sums, class_weights.repeat(counts))
        return self._finite_head(head, self.rotation, total)

    def readable_head(self, channel: Channel, sites: Sequence[Member]) -> CommonHead | None:
        """Ask the sites for a common head that is not rotated, so that the coordinator can read it.

        Under secure aggregation it is the mean of the sites' own heads. Returns None without a
        total.
        """
        if not self.secure:
            return self.common_head(channel, sites)
        shape = self.width + 1, self.blueprint.spec.classes
        layout = Layout.of_shapes({tasks.MEAN_HEAD: shape}, torch.float64)
        pooled = self._pool(channel, sites, layout, self._mean_head_request)
        if pooled is None:
            return None
        return self._finite_head(pooled.total.sum_of(tasks.MEAN_HEAD), None, pooled.total)

    def score(
        self, channel: Channel, sites: Sequence[Member], head: CommonHead | None
    ) -> HeadScore | None:
        """Score a head on the sites' validation images. Returns None if no site gave a score.

        Args:
            channel: Sends the tasks.
            sites: The sites to ask.
            head: The common head, or None for each site to score the head from its own images.
        """
        sites = [site for site in sites if self.sample_of(site).val]
        if not sites:
            return None
        layout = Layout.of_shapes({tasks.ERRORS: (2,)}, torch.float64)
        payload = self.payload(head)
        rotation = head.rotation if head else None
        terms = (
            vector_term(
                tasks.ScoreHead(**self.task_fields(site), head=self.spec(site, rotation=rotation)),
                payload,
                layout,
                limit=tasks.WORST_ERROR + 1e-6,
            )
            for site in sites
        )
        name = f"errors-{self.name}-{min(site.index for site in sites)}"
        total = add_up(channel, name, layout, terms, in_clear=len(sites) == 1)
        if not total.has_values:
            return None
        error, accuracy = total.mean_of(tasks.ERRORS).tolist()
        return HeadScore(sorted(total.sites), error, accuracy)

    def payload(self, head: CommonHead | None) -> bytes:
        """Serialise the network's weights for a site, with a common head if there is one."""
        return packed({**self.weights, HEAD: head.matrix} if head else self.weights)

    def task_fields(self, site: Member) -> dict[str, Any]:
        """Return the fields that every task of this solver has, for one site."""
        return {
            "site": site.index,
            "stage": self.stage,
            "round": self.round,
            "blueprint": self.blueprint,
        }

    def pooled_counts(self, sites: Sequence[Member]) -> np.ndarray:
        """Count, by class, the training images that a head from these sites would learn from.

        Under secure aggregation, a class with fewer than `--min-images` is left out, and counts 0.
        """
        counts = np.sum([self._counts(site) for site in sites], 0)
        if not self.secure:
            return counts
        # A class's sum is a total like any other. No rotation hides its length.
        return np.where(counts >= max(site.min_images for site in sites), counts, 0)

    def validation(self, sites: Sequence[Member]) -> personal.Validation:
        """Describe the size of these sites' validation samples, taken together."""
        images = sum(self.sample_of(site).val for site in sites)
        train_counts = np.sum([site.counts[0] for site in sites], 0)
        return personal.Validation.of(images, train_counts, self.balanced)

    def passes(self, sites: Sequence[Member], cached_images: int = 0) -> Passes:
        """Estimate the work of solving and scoring a head at these sites, for the forecast of time.

        Args:
            sites: The sites that take part.
            cached_images: How many of their images need no forward pass, as the features are
                cached.
        """
        samples = [self.sample_of(site) for site in sites]
        train = sum(sample.train for sample in samples)
        images = train + sum(sample.val for sample in samples) - cached_images
        # Products of the features, copies of the sums, and a decomposition.
        operations = self.width**2 * (train + 600 * len(sites) + 10 * min(train, self.width))
        return Passes(self.blueprint, images, len(sites) * self._bytes_per_site(), operations)

    def own_head_work(self, site: Member) -> Passes:
        """Estimate the work of fitting a site's own heads, and of choosing among them."""
        sample = self.sample_of(site)
        heads = 1 + len(personal.PULLS)
        classes = self.blueprint.spec.classes
        fitting = heads * self.width * classes * (sample.train + sample.val + ELEMENT_COST)
        choosing = heads * len(personal.SCALES) * classes * sample.val * ELEMENT_COST
        return Passes(self.blueprint, 0, operations=fitting + choosing, builds=False)

    def _bytes_per_site(self) -> int:
        """Estimate the bytes of a site's sums, plus those of the head that it gets back."""
        bytes_per_product = 4 if self.secure else 2
        classes = self.blueprint.spec.classes
        return bytes_per_product * self.width**2 // 2 + 2 * 4 * self.width * classes

    def _counts(self, site: Member) -> np.ndarray:
        """Count the training images in a site's sample, by class."""
        return self.sample_of(site).train_counts(site.counts[0], site.index)

    def _pool(
        self,
        channel: Channel,
        sites: Sequence[Member],
        layout: Layout,
        request_for: Callable[[Member, np.ndarray, np.ndarray], Request],
    ) -> _Pooled | None:
        """Add up one answer from each site. Returns None if too few sites answer.

        The class weights depend on who is in the sum, so it starts again without any site that
        fails.

        Args:
            channel: Sends the tasks.
            sites: The sites to ask.
            layout: The names and shapes of the arrays to add, apart from batch norm statistics.
            request_for: Makes a site's request, from the site, the pooled image counts by class,
                and the class weights.
        """
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        shapes |= {NORMS + name: shape for name, shape in self.norms.items()}
        layout = Layout.of_shapes(shapes, torch.float64)
        while self.can_pool(sites):
            counts = self.pooled_counts(sites)
            senders = [site for site in sites if self._counts(site) @ counts]
            if len(senders) == len(sites):
                all_counts = np.sum([site.counts[0] for site in sites], 0)
                class_weights = fitting_weights(counts, all_counts, self.balanced)
                terms = (Term(request_for(site, counts, class_weights), layout) for site in sites)
                total = add_up(channel, f"head-{self.name}", layout, terms, needs_all=True)
                senders = [site for site in sites if site.index in total.sites]
                if len(senders) == len(sites):
                    return _Pooled(total, counts, class_weights) if total.has_values else None
            sites = senders
        return None

    def _sums_request(self, site: Member, _: np.ndarray, class_weights: np.ndarray) -> Request:
        """Make the request for a site's feature sums, with these weights for its classes."""
        counts = self._counts(site)

        def read(_: Answer, arrays: Arrays) -> Addend:
            """Check a site's unmasked, compact sums, and turn them into its term of the total."""
            values = wire.read_compact(arrays, counts * class_weights, self.width)
            return tasks.with_norms(values | self._read_norms(arrays), int(counts.sum()))

        spec = self.spec(site, rotation=self.rotation)
        task = tasks.SumFeatures(**self.task_fields(site), head=spec, norms=tuple(self.norms))
        payload = packed({**self.weights, tasks.CLASS_WEIGHTS: class_weights})
        norms_bytes = sum(256 + 8 * math.prod(shape) for shape in self.norms.values())
        return Request(task, payload, read, 2 * self._bytes_per_site() + norms_bytes)

    def _mean_head_request(self, site: Member, counts: np.ndarray, _: np.ndarray) -> Request:
        """Make the request for a site's own head, weighted by its share of the pooled `counts`."""
        shares = np.where(counts > 0, self._counts(site) / np.maximum(counts, 1), 0)
        fields = self.task_fields(site) | {"head": self.spec(site), "norms": tuple(self.norms)}
        payload = packed({**self.weights, tasks.CLASS_SHARES: shares})
        return Request(tasks.AverageHead(**fields), payload)

    def _read_norms(self, arrays: Arrays) -> dict[str, np.ndarray]:
        """Take the batch norm statistics from a site's arrays. Raises ValueError if implausible."""
        norms = {}
        for name, shape in self.norms.items():
            values = checked_array(arrays, NORMS + name, shape, np.float64)
            lowest = 0 if name.endswith("running_var") else -LARGEST_STATISTIC
            if not ((values >= lowest) & (values <= LARGEST_STATISTIC)).all():
                raise ValueError("its BN statistics are out of range")
            norms[NORMS + name] = values
        return norms

    def _finite_head(
        self, head: np.ndarray, rotation: RotationKey | None, total: Total
    ) -> CommonHead | None:
        """Wrap a solved head as a `CommonHead`, or return None if its logits could overflow.

        Args:
            head: The biases and weights, (1 + width) × classes.
            rotation: The rotation that it is under, if any.
            total: The sum that it was solved from, which holds any batch norm statistics.
        """
        if not np.abs(head).max() < LARGEST_STATISTIC / personal.SCALES[-1]:
            return None
        norms = {name: total.mean_of(NORMS + name) for name in self.norms}
        return CommonHead(head.astype(np.float32), rotation, norms)


def pooled_losses(
    channel: Channel, name: str, requests: Iterable[Request], own_heads: bool
) -> np.ndarray | None:
    """Add up the sites' tables of validation losses. Returns None if there is no total.

    Args:
        channel: Sends the tasks.
        name: Tells this sum from the others of its round.
        requests: A `SumLosses` task for each site.
        own_heads: Whether the tables cover the sites' own heads, or only the common one.
    """
    heads = 1 + len(personal.PULLS) if own_heads else 1
    shape = len(personal.LAYERS), heads, len(personal.SCALES)
    layout = Layout.of_shapes({tasks.LOSSES: shape}, torch.float64)

    def term(request: Request) -> Term:
        """Turn a site's request into a term of the sum, with a limit on plausible values."""
        task = request.task
        assert isinstance(task, tasks.SumLosses)
        return vector_term(task, request.payload, layout, limit=5 * task.head.sample.val**2)

    total = add_up(channel, name, layout, map(term, requests))
    return total.sum_of(tasks.LOSSES).astype(np.float32) if total.has_values else None
