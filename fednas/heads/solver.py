"""The coordinator's side of the closed-form head. It sees totals, and solves one head from them."""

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
    matrix: np.ndarray  # see `ridge`
    rotation: RotationKey | None  # that only the sites can undo
    norms: Mapping[str, np.ndarray] = {}  # BN's statistics, where they were measured


class HeadScore(NamedTuple):
    """Means over sites, each of which counts alike."""

    sites: list[int]
    error: float
    accuracy: float


@dataclass(kw_only=True)
class HeadSolver:
    """Serves one network, in one round of one stage."""

    stage: str
    round: int
    name: str  # tells this network's sums from the others of that round
    blueprint: Blueprint
    macs: int  # of that network, for one image
    width: int  # of its features, after any projection
    sample_of: Callable[[Member], Sample]
    balanced: bool
    secure: bool
    public_rotation: bool = False
    weights: Arrays = field(default_factory=dict)  # that sites cannot build by themselves
    travelling: Layout = field(default_factory=Layout)  # the tensors that training would send
    projection: int | None = None
    measures_norms: bool = False
    norms: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # shapes of those to pool

    @property
    def rotation(self) -> RotationKey | None:
        if not self.secure:
            return None
        label = f"{self.stage}/{self.round}/{self.name}"
        return RotationKey(label=label, public=self.public_rotation)

    def can_pool(self, sites: Sequence[Member]) -> bool:
        """Tell whether those sites get a common head. A lone site has no sum to hide in."""
        return len(sites) >= (2 if self.secure else 1)

    def spec(self, site: Member, **fields: Any) -> HeadSpec:
        return HeadSpec(
            sample=self.sample_of(site),
            balanced=self.balanced,
            projection=self.projection,
            measures_norms=self.measures_norms,
            **fields,
        )

    def common_head(self, channel: Channel, sites: Sequence[Member]) -> CommonHead | None:
        """Solve ridge regression on those sites' pooled sums. None if there is no total."""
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
        """Give a head that the coordinator may read: under masks, the mean of the sites' own."""
        if not self.secure:
            return self.common_head(channel, sites)
        shape = self.width + 1, self.blueprint.spec.classes
        layout = Layout.of_shapes({tasks.MEAN_HEAD: shape}, torch.float64)
        pooled = self._pool(channel, sites, layout, self._mean_head_request)
        if pooled is None:
            return None
        return self._finite_head(pooled[0].sum_of(tasks.MEAN_HEAD), None, pooled[0])

    def score(
        self, channel: Channel, sites: Sequence[Member], head: CommonHead | None
    ) -> HeadScore | None:
        """Score a head on those sites' validation images. Without one, each scores its own."""
        sites = [site for site in sites if self.sample_of(site).val]
        if not sites:
            return None
        layout, payload = Layout.of_shapes({tasks.ERRORS: (2,)}, torch.float64), self.payload(head)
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
        return packed({**self.weights, HEAD: head.matrix} if head else self.weights)

    def task_fields(self, site: Member) -> dict[str, Any]:
        where = {"site": site.index, "stage": self.stage, "round": self.round}
        return where | {"blueprint": self.blueprint}

    def pooled_counts(self, sites: Sequence[Member]) -> np.ndarray:
        """Count the training images by class that a head from those sites would learn from."""
        counts = np.sum([self._counts(site) for site in sites], 0)
        if not self.secure:
            return counts
        # A class's sum is a total like any other. No rotation hides its length.
        return np.where(counts >= max(site.min_images for site in sites), counts, 0)

    def validation(self, sites: Sequence[Member]) -> personal.Validation:
        """Describe those sites' validation samples, taken together."""
        images = sum(self.sample_of(site).val for site in sites)
        train_counts = np.sum([site.counts[0] for site in sites], 0)
        return personal.Validation.of(images, train_counts, self.balanced)

    def passes(self, sites: Sequence[Member], cached_images: int = 0) -> Passes:
        """Estimate the work of solving and judging a head at those sites."""
        samples = [self.sample_of(site) for site in sites]
        train = sum(sample.train for sample in samples)
        images = train + sum(sample.val for sample in samples) - cached_images
        # Products of the features, copies of the sums, and a decomposition.
        operations = self.width**2 * (train + 600 * len(sites) + 10 * min(train, self.width))
        return Passes(self.blueprint, images, len(sites) * self._bytes_per_site(), operations)

    def own_head_work(self, site: Member) -> Passes:
        """Estimate the work of fitting a site's own heads, and of choosing among them."""
        sample, heads = self.sample_of(site), 1 + len(personal.PULLS)
        classes = self.blueprint.spec.classes
        fitting = heads * self.width * classes * (sample.train + sample.val + ELEMENT_COST)
        choosing = heads * len(personal.SCALES) * classes * sample.val * ELEMENT_COST
        return Passes(self.blueprint, 0, operations=fitting + choosing, builds=False)

    def _bytes_per_site(self) -> int:
        """Estimate a site's sums, and the head that it gets back."""
        bytes_per_product = 4 if self.secure else 2
        classes = self.blueprint.spec.classes
        return bytes_per_product * self.width**2 // 2 + 2 * 4 * self.width * classes

    def _counts(self, site: Member) -> np.ndarray:
        return self.sample_of(site).train_counts(site.counts[0], site.index)

    def _pool(
        self,
        channel: Channel,
        sites: Sequence[Member],
        layout: Layout,
        request_for: Callable[[Member, np.ndarray, np.ndarray], Request],
    ) -> tuple[Total, np.ndarray, np.ndarray] | None:
        """Give the total, its images by class, and their weights.

        The weights depend on who is in the sum, so it starts again without those that fail.
        """
        shapes = dict(zip(layout.names, layout.shapes, strict=True))
        shapes |= {NORMS + name: shape for name, shape in self.norms.items()}
        layout = Layout.of_shapes(shapes, torch.float64)
        while self.can_pool(sites):
            counts = self.pooled_counts(sites)
            senders = [site for site in sites if self._counts(site) @ counts]
            if len(senders) == len(sites):
                in_all = np.sum([site.counts[0] for site in sites], 0)
                class_weights = fitting_weights(counts, in_all, self.balanced)
                terms = (Term(request_for(site, counts, class_weights), layout) for site in sites)
                total = add_up(channel, f"head-{self.name}", layout, terms, needs_all=True)
                senders = [site for site in sites if site.index in total.sites]
                if len(senders) == len(sites):
                    return (total, counts, class_weights) if total.has_values else None
            sites = senders
        return None

    def _sums_request(self, site: Member, _: np.ndarray, class_weights: np.ndarray) -> Request:
        counts = self._counts(site)

        def read(_: Answer, arrays: Arrays) -> Addend:
            values = wire.read_compact(arrays, counts * class_weights, self.width)
            return tasks.with_norms(values | self._read_norms(arrays), int(counts.sum()))

        spec = self.spec(site, rotation=self.rotation)
        task = tasks.SumFeatures(**self.task_fields(site), head=spec, norms=tuple(self.norms))
        payload = packed({**self.weights, tasks.CLASS_WEIGHTS: class_weights})
        norms_bytes = sum(256 + 8 * math.prod(shape) for shape in self.norms.values())
        return Request(task, payload, read, 2 * self._bytes_per_site() + norms_bytes)

    def _mean_head_request(self, site: Member, counts: np.ndarray, _: np.ndarray) -> Request:
        shares = np.where(counts > 0, self._counts(site) / np.maximum(counts, 1), 0)
        fields = self.task_fields(site) | {"head": self.spec(site), "norms": tuple(self.norms)}
        payload = packed({**self.weights, tasks.CLASS_SHARES: shares})
        return Request(tasks.AverageHead(**fields), payload)

    def _read_norms(self, arrays: Arrays) -> dict[str, np.ndarray]:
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
        if not np.abs(head).max() < LARGEST_STATISTIC / personal.SCALES[-1]:
            return None
        norms = {name: total.mean_of(NORMS + name) for name in self.norms}
        return CommonHead(head.astype(np.float32), rotation, norms)


def pooled_losses(
    channel: Channel, name: str, requests: Iterable[Request], own_heads: bool
) -> np.ndarray | None:
    """Add up the answers to `SumLosses` tasks. Gives None if there is no total.

    Args:
        own_heads: Whether the tables cover the sites' own heads, or only the common one.
    """
    shape = len(personal.LAYERS), 1 + len(personal.PULLS) if own_heads else 1, len(personal.SCALES)
    layout = Layout.of_shapes({tasks.LOSSES: shape}, torch.float64)

    def term(request: Request) -> Term:
        task = request.task
        assert isinstance(task, tasks.SumLosses)
        return vector_term(task, request.payload, layout, limit=5 * task.head.sample.val**2)

    total = add_up(channel, name, layout, map(term, requests))
    return total.sum_of(tasks.LOSSES).astype(np.float32) if total.has_values else None
