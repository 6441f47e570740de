"""The coordinator's side of secure aggregation (Bonawitz et al., 2017). See `site/masking.py` too.

A masked sum takes three exchanges with the sites, which go by their indices:

1. Prepare. Each site carries out its task, stores the values, and says that it is "ready".
2. Mask. Each ready site sends its values as integers ("words"), under a self mask and a pairwise
   mask for each other site. The sites whose words arrive are the "answerers". Each also sends the
   seed of its self mask, encrypted ("sealed") once for every ready site.
3. Unmask. The answerers reveal the self masks' seeds, and those of their pairs with absent sites.

Masks cancel only among sites that send the same elements, so the elements fall into numbered
"groups", each with its own set of sites. No total is unmasked over one site, over too few images,
or over two different sets of sites.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation.channel import Channel, Request
from fednas.federation.holders import Holders, Holding
from fednas.federation.total import Term, Total
from fednas.secure import masks
from fednas.secure.keys import SEALED_BYTES, SECRET_BYTES
from fednas.site.masking import NONCE_BYTES, Group, Mask, Unmask, absent_pairs, sort_by_group
from fednas.site.messages import Answer, Arrays, Work, checked_array, packed
from fednas.tensors import Layout

LARGEST_EXPONENT = 400  # beyond any product of two float32 values

GroupsByNumber = dict[int, Group]  # a `Group` lists its sites, and counts their images
WordsByGroup = dict[int, np.ndarray]  # a group's number → the sum of its answerers' words
SealedSeedsBySite = dict[int, np.ndarray]  # an answerer → its seed, in a row for each ready site


class Ready(NamedTuple):
    """What a site announces in step 1, once it has stored its values.

    Attributes:
        layout: The names and shapes of the site's tensors.
        nonce: Random bytes, so that no two sums ever share a mask.
        weights: Each tensor's weight in the sum.
        images: The number of images that each tensor describes.
        exponents: For each tensor, an e such that its weighted values lie within ±2 ** e.
        earlier_answerers: The answerers, if this site has helped to unmask this sum before.
    """

    layout: Layout
    nonce: np.ndarray
    weights: np.ndarray
    images: np.ndarray
    exponents: np.ndarray
    earlier_answerers: frozenset[int]


@dataclass
class MaskedSum:
    """One sum under secure aggregation.

    Attributes:
        channel: The connection to the sites.
        name: Tells this sum from the others of its stage and round.
        layout: The names and shapes of the total's tensors.
    """

    channel: Channel
    name: str
    layout: Layout

    def add_up(self, terms: Iterable[Term], needs_all: bool) -> Total:
        """Run the three steps, and return the total. It has no values if too few sites finish.

        Args:
            terms: The request for each site's values.
            needs_all: Whether the total stays masked unless every one of those sites answers.
        """
        total = Total.empty(self.layout)
        self._asked: set[int] = set()
        self._ready = self._collect_ready(terms, total)
        # A sum that was unmasked before may be repeated only over exactly the same sites.
        earlier = self._earlier_answerers()
        if earlier:
            self._ready = {site: self._ready[site] for site in self._ready if site in earlier}
        required = earlier | self._asked if needs_all else earlier
        total.sites = list(self._ready)
        if len(self._ready) < 2 or not required <= self._ready.keys():
            return total

        self._ready_sites = tuple(sorted(self._ready))
        self._holders = Holders(self.layout, self._holdings())
        self._masked_groups = self._safe_groups(self._ready_sites)
        if not self._masked_groups:
            return total
        self._exponents = self._common_exponents()
        words, sealed_seeds = self._collect_masked()
        total.sites = [site for site in total.sites if site in sealed_seeds]

        answerers = tuple(sorted(sealed_seeds))
        groups = self._safe_groups(answerers)
        if groups and required <= set(answerers) and self._unmask(words, sealed_seeds, groups):
            self._fill_total(total, words, groups)
        return total

    def _collect_ready(self, terms: Iterable[Term], total: Total) -> dict[int, Ready]:
        """Run step 1 for the requests in `terms`, and return the ready sites' announcements.

        The JSON part of every answer is stored in `total.answers`.
        """
        ready_by_site = {}
        for result in self.channel.ask(map(self._prepare_request, terms)):
            if result is not None:
                site, answer, ready = result
                total.answers[site] = answer
                if ready:
                    ready_by_site[site] = ready
        return ready_by_site

    def _prepare_request(self, term: Term) -> Request:
        """Make step 1's request from a site's `term`, and note that the site was asked.

        The request yields the site's index, its answer, and its `Ready` if it has values to add.
        """
        task = term.request.task
        assert isinstance(task, Work)
        self._stage, self._round = task.stage, task.round
        self._asked.add(task.site)
        tensor_count = len(term.layout.names)
        site_images = self.channel.roster.member(task.site).counts.sum()

        def read(answer: Answer, arrays: Arrays) -> tuple[int, Any, Ready | None]:
            term.check(answer)
            if answer.withheld or not tensor_count:
                return task.site, answer, None
            ready = Ready(
                term.layout,
                checked_array(arrays, "nonce", (NONCE_BYTES,), np.uint8),
                checked_array(arrays, "weights", (tensor_count,), np.float64),
                checked_array(arrays, "images", (tensor_count,), np.int64),
                checked_array(arrays, "exponents", (tensor_count,), np.int16),
                frozenset(np.flatnonzero(arrays["named"]).tolist()),
            )
            counts = np.concatenate([ready.weights, ready.images])
            in_range = np.abs(ready.exponents.astype(int)).max() <= LARGEST_EXPONENT
            if not (in_range and counts.min() >= 0 and counts.max() <= site_images):
                raise ValueError("its weights are not those of its images")
            return task.site, answer, ready

        if tensor_count or task.needs_masks:
            task = task.model_copy(update={"masked_as": self.name})
        return Request(task, term.request.payload, read, 32 * tensor_count)

    def _earlier_answerers(self) -> frozenset[int]:
        """Return the sites over which this sum was unmasked before a restart, if it was.

        The sites' own records count too, in case the coordinator was restored from a backup.
        """
        answerer_log = self.channel.answerer_log
        assert answerer_log is not None
        if not self._ready:
            return frozenset()
        records = [answerer_log.get(self._stage, self._round, self.name)]
        records += [ready.earlier_answerers for ready in self._ready.values()]
        return next(filter(None, records), frozenset())

    def _holdings(self) -> dict[int, Holding]:
        """Return each ready site's tensors and their image counts. Weight 0 counts as no images."""
        return {
            site: Holding(ready.layout, np.where(ready.weights > 0, ready.images, 0))
            for site, ready in self._ready.items()
        }

    def _safe_groups(self, sites: Sequence[int]) -> GroupsByNumber:
        """Select the groups whose total over `sites` may be revealed.

        Two or more of `sites` must be in such a group, and their images together must reach the
        `min_images` of every one of them.
        """
        groups = {}
        for number, images_by_site in enumerate(self._holders.groups):
            senders = [site for site in images_by_site if site in sites]
            images = sum(images_by_site[site] for site in senders)
            minimums = [self.channel.roster.member(site).min_images for site in senders]
            if len(senders) >= 2 and images >= max(minimums):
                groups[number] = Group(sites=tuple(images_by_site), images=images)
        return groups

    def _common_exponents(self) -> np.ndarray:
        """Return each tensor's largest exponent at any site, which sets its fixed-point scale."""
        exponents = np.full(len(self.layout.names), -LARGEST_EXPONENT, np.int16)
        for ready in self._ready.values():
            np.maximum.at(exponents, self._tensor_indices(ready.layout), ready.exponents)
        return exponents

    def _collect_masked(self) -> tuple[WordsByGroup, SealedSeedsBySite]:
        """Run step 2, and return each group's masked total and each answerer's sealed seeds."""
        _, slices = sort_by_group(*self._holders.runs().only(list(self._masked_groups)))
        words = {
            number: np.zeros(elements.stop - elements.start, masks.WORD)
            for number, elements in slices.items()
        }
        self._slices: dict[int, dict[int, slice]] = {}  # by site and group, in the site's vector
        sealed_seeds = {}
        answers = self.channel.ask(map(self._mask_request, self._ready_sites))
        for site, answer in zip(self._ready_sites, answers, strict=True):
            if answer is not None:
                masked, sealed_seeds[site] = answer
                for number, elements in self._slices[site].items():
                    words[number] += masked[elements]
        return words, sealed_seeds

    def _mask_request(self, site: int) -> Request:
        """Make step 2's request for a site. It yields the site's masked words and sealed seeds."""
        groups = _groups_of(site, self._masked_groups)
        runs = self._holders.runs(site).only(list(groups))
        _, self._slices[site] = sort_by_group(*runs)
        length = _vector_length(self._slices[site])

        def read(answer: Answer, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
            if answer.withheld:
                raise ValueError("it has lost the values that it prepared")
            shape = len(self._ready_sites), SEALED_BYTES
            sealed_seeds = checked_array(arrays, "sealed_seeds", shape, np.uint8)
            return checked_array(arrays, "masked", (length,), masks.WORD), sealed_seeds

        arrays = {
            "nonces": self._nonces(),
            "exponents": self._exponents[self._tensor_indices(self._ready[site].layout)],
            "run_groups": runs.groups,
            "run_lengths": runs.lengths,
        }
        task = Mask(**self._task_fields(site), groups=groups)
        max_bytes = masks.WORD.itemsize * length + SEALED_BYTES * len(self._ready_sites)
        return Request(task, packed(arrays), read, max_bytes)

    def _unmask(
        self, words: WordsByGroup, sealed_seeds: SealedSeedsBySite, groups: GroupsByNumber
    ) -> bool:
        """Run step 3: remove the masks that did not cancel. Return False if a seed is missing.

        Args:
            words: Each group's masked total. It is unmasked in place.
            sealed_seeds: What the answerers sent in step 2.
            groups: The groups whose totals may be revealed.
        """
        answerers = tuple(sorted(sealed_seeds))
        answerer_log = self.channel.answerer_log
        assert answerer_log is not None
        answerer_log.put(self._stage, self._round, self.name, answerers)
        requests = (self._unmask_request(site, sealed_seeds, groups) for site in answerers)
        self_seeds = None
        has_all_pair_seeds = True
        for site, answer in zip(answerers, self.channel.ask(requests), strict=True):
            pairs = absent_pairs(_groups_of(site, groups), answerers)
            if answer is None:
                if pairs:
                    has_all_pair_seeds = False
                continue
            self_seeds, pair_seeds = answer  # any one site reveals the self seeds of all
            for (number, absent), seed in zip(pairs, pair_seeds, strict=True):
                masks.add_mask(words[number], seed.tobytes(), -masks.pair_sign(site, absent))
        if self_seeds is None or not has_all_pair_seeds:
            return False
        for site, seed in zip(answerers, self_seeds, strict=True):
            self_mask = np.zeros(_vector_length(self._slices[site]), masks.WORD)
            masks.add_mask(self_mask, seed.tobytes(), 1)
            for number, elements in self._slices[site].items():
                words[number] -= self_mask[elements]
        return True

    def _unmask_request(
        self, site: int, sealed_seeds: SealedSeedsBySite, groups: GroupsByNumber
    ) -> Request:
        """Make step 3's request for a site. It yields all self seeds, and the site's pair seeds.

        Args:
            site: The answerer to ask.
            sealed_seeds: What the answerers sent in step 2. The site gets those sealed for it.
            groups: The groups whose totals may be revealed.
        """
        answerers = tuple(sorted(sealed_seeds))
        site_groups = _groups_of(site, groups)
        self_count = len(answerers)
        pair_count = len(absent_pairs(site_groups, answerers))

        def read(answer: Answer, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
            if answer.withheld:
                raise ValueError("it cannot open another site's sealed seed")
            self_seeds = checked_array(arrays, "self_seeds", (self_count, SECRET_BYTES), np.uint8)
            pair_seeds = checked_array(arrays, "pair_seeds", (pair_count, SECRET_BYTES), np.uint8)
            return self_seeds, pair_seeds

        row = self._ready_sites.index(site)
        sealed_for_site = np.stack([sealed_seeds[sender][row] for sender in answerers])
        payload = packed({"nonces": self._nonces(), "sealed_seeds": sealed_for_site})
        task = Unmask(**self._task_fields(site), groups=site_groups, answerers=answerers)
        return Request(task, payload, read, SECRET_BYTES * (self_count + pair_count))

    def _fill_total(self, total: Total, words: WordsByGroup, groups: GroupsByNumber) -> None:
        """Turn the unmasked `words` of `groups` back into floats, and write them into `total`.

        The elements of all other groups get weight 0, as if nobody had sent them.
        """
        positions, slices = sort_by_group(*self._holders.runs().only(list(groups)))
        sums = total.sums.numpy()
        sums[positions] = masks.from_words(np.concatenate([words[number] for number in slices]))
        sums *= masks.step_sizes(self._exponents, len(self._ready_sites)).repeat(self.layout.sizes)
        for site in total.sites:
            total.add_weights(self._ready[site].layout, self._ready[site].weights)
        is_unmasked = np.zeros(len(sums), bool)
        is_unmasked[positions] = True
        total.keep_only(torch.from_numpy(is_unmasked))

    def _task_fields(self, site: int) -> dict[str, Any]:
        """Return the fields that a site's tasks of steps 2 and 3 have in common."""
        return {
            "site": site,
            "stage": self._stage,
            "round": self._round,
            "name": self.name,
            "sites": self._ready_sites,
        }

    def _nonces(self) -> np.ndarray:
        """Stack the ready sites' nonces, with a row for each site."""
        return np.stack([self._ready[site].nonce for site in self._ready_sites])

    def _tensor_indices(self, site_layout: Layout) -> list[int]:
        """Return the index of each of a site's tensors among the sum's tensors."""
        return [self.layout.order[name] for name in site_layout.names]


def _groups_of(site: int, groups: GroupsByNumber) -> GroupsByNumber:
    """Select the groups that the site belongs to."""
    return {number: group for number, group in groups.items() if site in group.sites}


def _vector_length(slices_by_group: dict[int, slice]) -> int:
    """Return the length of a site's vector of words, given each group's slice of it."""
    return max((elements.stop for elements in slices_by_group.values()), default=0)
