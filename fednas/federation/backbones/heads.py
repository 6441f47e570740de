"""The stage that solves each site's own head: from all sites' sums, with its own counted more."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch

from fednas.errors import FedNASError
from fednas.federation.backbones.asking import Asking, Sites, total
from fednas.federation.channel import Channel
from fednas.federation.roster import Member
from fednas.federation.stage import Passes, Stage, StageResult
from fednas.federation.state import DECIDED, Row, Snapshot, State
from fednas.on_device import one_numpy_thread
from fednas.site import ridge
from fednas.site.messages import Arrays
from fednas.site.solving import BRIER
from fednas.spaces.backbones import is_within
from fednas.spaces.budget import Cost
from fednas.spaces.choices import Choices
from fednas.tensors import Tensors

REPEATS = (1, 3, 10, 30, 100)  # of a site's own images
# A site's few validation images cannot choose among those alone, so the pooled errors count too,
# as this many images.
POOLED_IMAGES = 100


@dataclass(kw_only=True)
class OwnHeads(Stage):
    """Heads go by name: `common/` and a network, or `own/` and a client."""

    sites: Sites
    images: int  # for training, in all
    searched: int  # of those, the ones that the search has met

    def round(self, state: State, channel: Channel) -> tuple[Snapshot, Row]:
        askings, costs = self._askings(), []
        for asking in askings:
            measured = asking.costs(channel, self._owners(asking.genotype))
            costs += [[index, cost.known()] for index, cost in measured.items()]
        heads = self.solved(askings, channel, self.searched)
        if not (heads or self.sites.alone):
            raise FedNASError("No site gave the sums for a head. Check the sites' logs.")
        clients = len(self.sites.roster.clients) - len(channel.absent)
        return Snapshot(1, heads), {"clients": clients, DECIDED: costs}

    def solved(self, askings: Iterable[Asking], channel: Channel, known: int = 0) -> Tensors:
        """None for sites that are alone, which solve their own."""
        found, options, errors = {}, dict[int, Arrays](), {}
        for asking in askings:
            genotype, asked = asking.genotype, self.asked(asking.genotype)
            channel.macs += asking.new_images(asked, known) * self.sites.space.macs(genotype)
            sent = {} if self.sites.alone else asking.sums(channel, asked)
            helpers, owners = self.sites.helpers(genotype, self.given), self._owners(genotype)
            if not (pooled := total(sent[x.index] for x in helpers if x.index in sent)):
                continue
            with one_numpy_thread():
                common = ridge.solve(pooled)
                own = {x.index: self._options(x, common, pooled, sent.get(x.index)) for x in owners}
            found[f"common/{genotype}"], options = common.logits, options | own
            judged = asking.judged(channel, [each for each in owners if each.index in sent], own)
            for each in (each for each in owners if each.index in judged):
                errors[each.index] = judged[each.index][:, BRIER], asking.solving(each).images[1]
        for index, head in self._chosen(options, errors):
            for_all = f"common/{self.given.genotypes[index]}"
            found[f"own/{index}" if self.sites.personalized else for_all] = head
        return Tensors.of({name: torch.tensor(head) for name, head in found.items()})

    def asked(self, genotype: Choices) -> list[Member]:
        """Those whose features its heads need."""
        helpers = [] if self.sites.alone else self.sites.helpers(genotype, self.given)
        owners = self._owners(genotype) * self.sites.personalized
        return list({each.index: each for each in helpers + owners}.values())

    def hand_over(self, state: State) -> StageResult:
        given, costs = self.given, dict(self.given.costs)
        for index, fields in state.history[0][DECIDED]:
            # Other work on a machine only adds time, so the budget's own measurement holds.
            genotype, latencies = given.genotypes[index], [fields["latency_ms"]]
            for offer in (each for each in given.offers[index] if is_within(genotype, each)):
                latencies += [costs[index, offer].latency_ms] if (index, offer) in costs else []
            costs[index, genotype] = Cost(**fields | {"latency_ms": min(latencies)})
        found = state.latest.shared
        return replace(given, heads=common_heads(found, given), solved=found, costs=costs)

    def loads(self) -> Iterator[Passes]:
        for asking in self._askings():
            asked = self.asked(asking.genotype)
            new = asking.new_images(asked, self.searched)
            yield Passes(asking.blueprint, new, len(asked) * asking.sums_bytes)

    def _askings(self) -> list[Asking]:
        networks = dict.fromkeys(self.given.genotypes)
        return [Asking(self.sites, x, self.given, self.name, 1, self.images) for x in networks]

    def _owners(self, genotype: Choices) -> list[Member]:
        return [x for x in self.sites.roster.clients if self.given.genotypes[x.index] == genotype]

    def _options(
        self, client: Member, common: ridge.Head, pooled: ridge.Sums, sent: Arrays | None
    ) -> Arrays:
        """The heads that it may get. An unseen client's sums serve its own alone."""
        sites = self.sites
        own = ridge.Sums.of_halved(sent) if sent and sites.personalized else None
        counts = client.counts[0] if sites.personalized else pooled.fy[0]
        is_pooled, heads, shifts = any(each is client for each in sites.members), [], []
        for repeats in REPEATS if sites.personalized else REPEATS[:1]:
            sums = pooled + own * (repeats - is_pooled) if own and repeats > is_pooled else pooled
            heads.append((common if sums is pooled else ridge.solve(sums, common.penalty)).logits)
            shifts.append(ridge.shift(sums, counts, sites.balanced))
        return {"heads": np.stack(heads), "shifts": np.stack(shifts)}

    def _chosen(
        self, options: Mapping[int, Arrays], errors: Mapping[int, tuple[np.ndarray, int]]
    ) -> Iterator[tuple[int, np.ndarray]]:
        seen = [errors[x.index] for x in self.sites.members if x.index in errors]
        pooled = sum(each for each, _ in seen) / max(1, sum(images for _, images in seen))
        for index, own in options.items():
            its = errors[index][0] if self.sites.personalized and index in errors else 0
            best = np.argmin(its + POOLED_IMAGES * pooled)
            yield index, ridge.variants(own["heads"], own["shifts"])[best]


def common_heads(solved: Mapping[str, torch.Tensor], given: StageResult) -> dict[Choices, Tensors]:
    names = {each: f"common/{each}" for each in given.genotypes}
    return {x: ridge.as_tensors(solved[names[x]].numpy()) for x in names if names[x] in solved}
