"""The coordinator's side of a masked sum (Bonawitz et al., 2017). Sites' is `site/masking.py`.

No total is unmasked over one site, over too few images, or over two different sets of sites.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from fednas.federation.channel import Channel, Request
from fednas.federation.holders import Holders, Holding, Runs
from fednas.federation.total import Term, Total
from fednas.secure import masks
from fednas.secure.keys import SEALED_BYTES, SECRET_BYTES
from fednas.site.masking import NONCE_BYTES, Group, Mask, Unmask, absent_pairs, by_group
from fednas.site.messages import Answer, Arrays, Work, checked_array, packed
from fednas.tensors import Layout

LARGEST_EXPONENT = 400  # beyond any product of two float32 values


class Ready(NamedTuple):
    """What a site says once it has stored its values. The arrays go by its tensors."""

    layout: Layout
    nonce: np.ndarray
    weights: np.ndarray
    images: np.ndarray
    exponents: np.ndarray
    named: frozenset[int]  # the answerers, if it has helped to unmask this sum before


@dataclass
class MaskedSum:
    channel: Channel
    name: str
    layout: Layout

    def add_up(self, terms: Iterable[Term], needs_all: bool) -> Total:
        """Run the three steps. The total has no values if too few sites got through them."""
        total = Total.empty(self.layout)
        self._asked: set[int] = set()
        self._ready = self._collect_ready(terms, total)
        named = self._named_before()
        if named:
            self._ready = {site: self._ready[site] for site in self._ready if site in named}
        required = named | self._asked if needs_all else named
        total.sites = list(self._ready)
        if len(self._ready) < 2 or not required <= self._ready.keys():
            return total

        self._sites = tuple(sorted(self._ready))
        self._holders = Holders(self.layout, self._holdings())
        self._sent = self._hiding_groups(self._sites)
        if not self._sent:
            return total
        self._exponents = self._common_exponents()
        words, sealed_seeds = self._collect_masked()
        total.sites = [site for site in total.sites if site in sealed_seeds]
        answerers = tuple(sorted(sealed_seeds))
        opened = self._hiding_groups(answerers)
        if opened and required <= set(answerers) and self._unmask(words, sealed_seeds, opened):
            self._fill(total, words, opened)
        return total

    def _collect_ready(self, terms: Iterable[Term], total: Total) -> dict[int, Ready]:
        ready = {}
        for result in self.channel.ask(map(self._preparing, terms)):
            if result is not None:
                site, total.answers[site], its_part = result
                if its_part:
                    ready[site] = its_part
        return ready

    def _preparing(self, term: Term) -> Request:
        task, count = term.request.task, len(term.layout.names)
        assert isinstance(task, Work)
        self._stage, self._round = task.stage, task.round
        self._asked.add(task.site)
        all_images = self.channel.roster.member(task.site).counts.sum()

        def read(answer: Answer, arrays: Arrays) -> tuple[int, Any, Ready | None]:
            term.check(answer)
            if answer.withheld or not count:
                return task.site, answer, None
            ready = Ready(
                term.layout,
                checked_array(arrays, "nonce", (NONCE_BYTES,), np.uint8),
                checked_array(arrays, "weights", (count,), np.float64),
                checked_array(arrays, "images", (count,), np.int64),
                checked_array(arrays, "exponents", (count,), np.int16),
                frozenset(np.flatnonzero(arrays["named"]).tolist()),
            )
            counts = np.concatenate([ready.weights, ready.images])
            in_range = np.abs(ready.exponents.astype(int)).max() <= LARGEST_EXPONENT
            if not (in_range and counts.min() >= 0 and counts.max() <= all_images):
                raise ValueError("its weights are not those of its images")
            return task.site, answer, ready

        if count or task.needs_masks:
            task = task.model_copy(update={"masked_as": self.name})
        return Request(task, term.request.payload, read, 32 * count)

    def _named_before(self) -> frozenset[int]:
        """The sites remember too, in case the coordinator was restored from a backup."""
        log = self.channel.answerer_log
        assert log is not None
        if not self._ready:
            return frozenset()
        remembered = [log.get(self._stage, self._round, self.name)]
        remembered += [ready.named for ready in self._ready.values()]
        return next(filter(None, remembered), frozenset())

    def _holdings(self) -> dict[int, Holding]:
        return {
            site: Holding(ready.layout, np.where(ready.weights > 0, ready.images, 0))
            for site, ready in self._ready.items()
        }

    def _hiding_groups(self, sites: Sequence[int]) -> dict[int, Group]:
        """The groups in which those sites are two or more, with enough images for each of them."""
        groups = {}
        for number, images_by_site in enumerate(self._holders.groups):
            senders = [site for site in images_by_site if site in sites]
            images = sum(images_by_site[site] for site in senders)
            minimums = [self.channel.roster.member(site).min_images for site in senders]
            if len(senders) >= 2 and images >= max(minimums):
                groups[number] = Group(sites=tuple(images_by_site), images=images)
        return groups

    def _common_exponents(self) -> np.ndarray:
        exponents = np.full(len(self.layout.names), -LARGEST_EXPONENT, np.int16)
        for ready in self._ready.values():
            np.maximum.at(exponents, self._places(ready.layout), ready.exponents)
        return exponents

    def _collect_masked(self) -> tuple[dict[int, np.ndarray], dict[int, np.ndarray]]:
        """Give each group's masked total, and each answerer's sealed seeds."""
        _, slices = by_group(*self._holders.runs().only(list(self._sent)))
        words = {number: np.zeros(at.stop - at.start, masks.WORD) for number, at in slices.items()}
        self._slices: dict[int, dict[int, slice]] = {}  # by site and group, in the site's vector
        sealed_seeds = {}
        answers = self.channel.ask(map(self._masking, self._sites))
        for site, answer in zip(self._sites, answers, strict=True):
            if answer is not None:
                masked, sealed_seeds[site] = answer
                for number, elements in self._slices[site].items():
                    words[number] += masked[elements]
        return words, sealed_seeds

    def _masking(self, site: int) -> Request:
        groups = _groups_of(site, self._sent)
        runs = self._holders.runs(site).only(list(groups))
        self._slices[site] = by_group(*runs)[1]
        length = _length(self._slices[site])

        def read(answer: Answer, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
            if answer.withheld:
                raise ValueError("it has lost the values that it prepared")
            shape = len(self._sites), SEALED_BYTES
            sealed_seeds = checked_array(arrays, "sealed_seeds", shape, np.uint8)
            return checked_array(arrays, "masked", (length,), masks.WORD), sealed_seeds

        arrays = {
            "nonces": self._nonces(),
            "exponents": self._exponents[self._places(self._ready[site].layout)],
            "run_groups": runs.groups,
            "run_lengths": runs.lengths,
        }
        max_bytes = masks.WORD.itemsize * length + SEALED_BYTES * len(self._sites)
        return Request(Mask(**self._fields(site), groups=groups), packed(arrays), read, max_bytes)

    def _unmask(
        self,
        words: dict[int, np.ndarray],
        sealed_seeds: dict[int, np.ndarray],
        opened: dict[int, Group],
    ) -> bool:
        """Remove the masks that did not cancel. Gives False if a seed for that is missing."""
        answerers, log = tuple(sorted(sealed_seeds)), self.channel.answerer_log
        assert log is not None
        log.put(self._stage, self._round, self.name, answerers)
        requests = (self._unmasking(site, sealed_seeds, opened) for site in answerers)
        self_seeds = None
        complete = True
        for site, answer in zip(answerers, self.channel.ask(requests), strict=True):
            pairs = absent_pairs(_groups_of(site, opened), answerers)
            if answer is None:
                complete = complete and not pairs
                continue
            self_seeds, pair_seeds = answer  # any one site can reveal all the former
            for (number, absent), seed in zip(pairs, pair_seeds, strict=True):
                masks.add_mask(words[number], seed.tobytes(), -masks.pair_sign(site, absent))
        if self_seeds is None or not complete:
            return False
        for site, seed in zip(answerers, self_seeds, strict=True):
            self_mask = np.zeros(_length(self._slices[site]), masks.WORD)
            masks.add_mask(self_mask, seed.tobytes(), 1)
            for number, elements in self._slices[site].items():
                words[number] -= self_mask[elements]
        return True

    def _unmasking(
        self, site: int, sealed_seeds: dict[int, np.ndarray], opened: dict[int, Group]
    ) -> Request:
        answerers, groups = tuple(sorted(sealed_seeds)), _groups_of(site, opened)
        counts = len(answerers), len(absent_pairs(groups, answerers))

        def read(answer: Answer, arrays: Arrays) -> tuple[np.ndarray, np.ndarray]:
            if answer.withheld:
                raise ValueError("it cannot open another site's sealed seed")
            self_seeds = checked_array(arrays, "self_seeds", (counts[0], SECRET_BYTES), np.uint8)
            pair_seeds = checked_array(arrays, "pair_seeds", (counts[1], SECRET_BYTES), np.uint8)
            return self_seeds, pair_seeds

        for_site = [sealed_seeds[sender][self._sites.index(site)] for sender in answerers]
        payload = packed({"nonces": self._nonces(), "sealed_seeds": np.stack(for_site)})
        task = Unmask(**self._fields(site), groups=groups, answerers=answerers)
        return Request(task, payload, read, SECRET_BYTES * sum(counts))

    def _fill(self, total: Total, words: dict[int, np.ndarray], opened: dict[int, Group]) -> None:
        runs: Runs = self._holders.runs().only(list(opened))
        order, slices = by_group(*runs)
        sums = total.sums.numpy()
        sums[order] = masks.from_words(np.concatenate([words[number] for number in slices]))
        sums *= masks.steps(self._exponents, len(self._sites)).repeat(self.layout.sizes)
        for site in total.sites:
            total.add_weights(self._ready[site].layout, self._ready[site].weights)
        is_opened = np.zeros(len(sums), bool)
        is_opened[order] = True
        total.keep_only(torch.from_numpy(is_opened))

    def _fields(self, site: int) -> dict[str, Any]:
        where = {"site": site, "stage": self._stage, "round": self._round}
        return where | {"name": self.name, "sites": self._sites}

    def _nonces(self) -> np.ndarray:
        return np.stack([self._ready[site].nonce for site in self._sites])

    def _places(self, part: Layout) -> list[int]:
        return [self.layout.order[name] for name in part.names]


def _groups_of(site: int, groups: dict[int, Group]) -> dict[int, Group]:
    return {number: group for number, group in groups.items() if site in group.sites}


def _length(slices: dict[int, slice]) -> int:
    return max((elements.stop for elements in slices.values()), default=0)
