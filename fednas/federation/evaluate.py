"""Has the sites score one model on their own images, and gathers the answers that can be true.

A site sends only figures (its `Scores`), with `Metrics` for each split: "val" and "test". It
withholds any figure over fewer than its `min_images` images. Under secure aggregation, the recalls
of such "small classes" go into a masked sum over sites instead. Unseen clients are those held out
of training. `pooling.py` combines the answers into the run's scores.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation.channel import Channel, Request
from fednas.federation.roster import Member, Roster
from fednas.federation.sums import add_up
from fednas.federation.total import Term, Total
from fednas.site.metrics import Metrics
from fednas.site.scoring import Score, Scores, find_small_classes, require_description
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype
from fednas.tensors import Layout

SPLITS = ("val", "test")


class Scored(NamedTuple):
    """One site's answer about a model."""

    member: Member  # the site
    scores: Scores
    counts: Mapping[str, np.ndarray]  # by split: the scored images of each class

    def images(self, split: str) -> int:
        """Count the images of that split, "val" or "test", that the site was asked to score."""
        return int(self.counts[split].sum())

    def metrics(self, split: str) -> Metrics | None:
        """Return the site's figures for "val" or "test", or None if it has too few images."""
        return getattr(self.scores, split)


class Recall(NamedTuple):
    """How many of one class's images were predicted correctly."""

    hits: int
    images: int


SmallClasses = Mapping[str, Recall]  # summed over sites, by split and label, such as "test:3"


class CollectedScores(NamedTuple):
    """The sites' answers about one model."""

    sites: list[Scored]  # in the order of their indices
    small_classes: SmallClasses
    unscored: Sequence[Member] = ()  # the sites that were asked, and gave no usable answer

    def to_json(self) -> dict[str, Any]:
        """Return the answers as JSON for a checkpoint. The unscored sites are left out."""
        sites = [
            {
                "site": site.member.index,
                "scores": site.scores.model_dump(mode="json", exclude_defaults=True),
                "counts": {split: site.counts[split].tolist() for split in SPLITS},
            }
            for site in self.sites
        ]
        small = {name: recall._asdict() for name, recall in self.small_classes.items()}
        return {"sites": sites, "small_classes": small}

    @classmethod
    def from_json(cls, fields: Mapping[str, Any], roster: Roster) -> "CollectedScores":
        """Rebuild the answers from the `fields` of `to_json`, looking the sites up in `roster`."""
        sites = [
            Scored(
                roster.member(site["site"]),
                Scores.model_validate(site["scores"]),
                {split: np.array(site["counts"][split]) for split in SPLITS},
            )
            for site in fields["sites"]
        ]
        small = {name: Recall(**recall) for name, recall in fields["small_classes"].items()}
        return cls(sites, small)

    def with_late(self, late: "CollectedScores") -> "CollectedScores":
        """Return these answers together with the `late` ones, of sites that were asked again."""
        sites = sorted(self.sites + late.sites, key=lambda site: site.member.index)
        return CollectedScores(sites, self.small_classes, late.unscored)


def evaluate(
    channel: Channel, requests: Iterable[Request], unseen: frozenset[int]
) -> CollectedScores:
    """Send scoring tasks to sites, and gather the answers that pass the checks.

    Args:
        channel: The connection to the sites.
        requests: A `Score` task for each site, all about one model.
        unseen: The indices of the unseen clients, whose small classes are not summed.
    """
    roster = channel.roster
    counts_by_site: dict[int, dict[str, np.ndarray]] = {}

    def term(request: Request) -> Term:
        """Make a site's part of the sum of small classes' recalls, with the check of its scores."""
        task = request.task
        assert isinstance(task, Score)
        member = roster.member(task.site)
        counts = counts_by_site[member.index] = _scored_counts(task, member)
        names: list[str] = []
        if channel.secure and member.index not in unseen:
            for split in SPLITS:
                names += find_small_classes(split, counts[split], member.min_images)
        return Term(
            request._replace(read=lambda *_: None),  # without masks, nothing is added
            _scalar_layout(names),
            lambda scores: _check(task, Scored(member, scores, counts), roster.simulated),
        )

    labels = range(len(roster.classes) if channel.secure else 0)
    layout = _scalar_layout([f"{split}:{label}" for split in SPLITS for label in labels])
    total = add_up(channel, "recalls", layout, map(term, requests))
    sites = [
        Scored(roster.member(site), total.answers[site], counts_by_site[site])
        for site in sorted(total.answers)
    ]
    unscored = [roster.member(site) for site in sorted(counts_by_site) if site not in total.answers]
    return CollectedScores(sites, _read_small_classes(total), unscored)


def _read_small_classes(total: Total) -> SmallClasses:
    """Turn the sum of small classes' recalls, each weighted by its images, into whole counts."""
    recalls = {}
    for name in total.layout.names:
        images = round(total.weight_of(name))
        if images:
            hits = min(images, max(0, round(float(total.sum_of(name)))))
            recalls[name] = Recall(hits, images)
    return recalls


def _scored_counts(task: Score, member: Member) -> dict[str, np.ndarray]:
    """Count, by split and class, the images of a site (`member`) that its task has it score."""
    _, val, test = member.counts
    if task.images == "all":  # all of its images count as test images
        return {"val": np.zeros_like(val), "test": member.counts.sum(0)}
    return {"val": val, "test": np.zeros_like(test) if task.images == "val" else test}


def _scalar_layout(names: Sequence[str]) -> Layout:
    """Return the layout of a sum that has one float64 number for each name."""
    return Layout.of_shapes(dict.fromkeys(names, ()), torch.float64)


def _check(task: Score, site: Scored, simulated: bool) -> None:
    """Raise ValueError unless a site's answer can be true, given the images that it said it has.

    A genotype (architecture) in the answer is replaced by its checked form.

    Args:
        task: What the site was asked.
        site: Its answer.
        simulated: Whether it must send every figure that its `min_images` allows. A real site need
            not, as it may have come back with a higher --min-images.
    """
    min_images = site.member.min_images
    for split in SPLITS:
        metrics, images = site.metrics(split), site.images(split)
        if metrics is None:
            fits = images < min_images or not simulated
        else:
            fits = images > 0 and metrics.fits(site.counts[split], min_images, simulated)
        if not fits:
            raise ValueError("its scores do not add up to its images")
    if any(low > high for _, (low, high) in site.scores.gain or ()):
        raise ValueError("the interval of its gain ends before it begins")
    description = site.scores.description
    require_description(description)
    candidates = task.blueprint.network.candidates if task.personalize else None
    if candidates or "genotype" in description:
        description["genotype"] = _checked_genotype(description["genotype"], candidates)


def _checked_genotype(fields: Any, candidates: Sequence[str] | None) -> dict[str, Any]:
    """Parse the genotype (architecture) that a site has sent, and return it as clean JSON.

    A search's genotype may later become a network, and an operation's name may be code to import.

    Args:
        fields: The genotype's JSON, as it was sent.
        candidates: The search's operations, or None outside a search. Any other raises ValueError.
    """
    genotype = genotype_text.from_json(fields)
    edges = genotype.normal + genotype.reduce if isinstance(genotype, Genotype) else ()
    if candidates and not (edges and all(edge.operation in candidates for edge in edges)):
        raise ValueError("its genotype is not one of this search")
    return genotype_text.to_json(genotype)
