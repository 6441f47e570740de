"""The stage that solves each site's own head: from all sites' sums, with its own counted more."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from fednas.errors import FedNASError
from fednas.federation.backbones.asking import Asking, Sites, total
from fednas.federation.line import Line
from fednas.federation.roster import Member
from fednas.federation.stage import Handover, Passes, Stage
from fednas.federation.state import DECIDED, Row, Snapshot, State
from fednas.on_device import one_numpy_thread
from fednas.site import ridge
from fednas.site.backbone_jobs import BRIER
from fednas.site.messages import Arrays
from fednas.spaces.backbones import is_within
from fednas.spaces.budget import Cost
from fednas.tensors import Tensors

REPEATS = (1, 3, 10, 30, 100)  # of a site's own images
# A site's few validation images cannot choose among those alone, so the pooled errors count too,
# as this many images.
POOLED_IMAGES = 100


@dataclass(kw_only=True)
class OwnHeads(Stage):
    sites: Sites
    images: int  # for training, in all
    searched: int  # of those, the ones that the search has met

    def round(self, state: State, line: Line) -> tuple[Snapshot, Row]:
        """Gives each network's head under its number, and each site's under `own/` and its own."""
        found, options, errors, costs = {}, dict[int, Arrays](), {}, dict[int, Cost]()
        for number, (asking, owners, asked) in enumerate(self._askings()):
            costs |= asking.costs(line, owners)
            line.macs += asking.new_images(asked, self.searched) * (asking.cost.macs or 0)
            if self.sites.alone:  # each then solves its own
                continue
            sent, helpers = (
                asking.sums(line, asked),
                self.sites.helpers(asking.genotype, self.given),
            )
            if not (pooled := total(sent[x.index] for x in helpers if x.index in sent)):
                continue
            with one_numpy_thread():
                common = ridge.solve(pooled)
                own = {x.index: self._options(x, common, pooled, sent.get(x.index)) for x in owners}
            found[str(number)], options = common.logits, options | own
            judges = [each for each in owners if self.sites.personalized or each.index in sent]
            for index, judged in asking.judged(line, judges, own).items():
                images = asking.solving(self.sites.roster.clients[index]).images[1]
                errors[index] = judged[:, BRIER], images
        if not (found or self.sites.alone):
            raise FedNASError(
                "No site gave the sums for a head. Check the sites and their weights."
            )
        found |= self._chosen(options, errors)
        row = {"clients": len(self.sites.roster.clients) - len(line.absent)}
        decided = [[index, cost.known()] for index, cost in costs.items()]
        heads = Tensors.of({name: torch.tensor(head) for name, head in found.items()})
        return Snapshot(1, heads), row | {DECIDED: decided}

    def hand_over(self, state: State) -> Handover:
        found, given = state.latest.shared, self.given
        numbered = enumerate(dict.fromkeys(given.genotypes))
        heads = {
            x: ridge.as_tensors(found[str(at)].numpy()) for at, x in numbered if str(at) in found
        }
        own = {int(name[4:]): found[name].numpy() for name in found if name.startswith("own/")}
        costs = dict(given.costs)
        for index, fields in state.history[0][DECIDED]:
            # Other work on a machine only adds time, so the budget's own measurement holds.
            genotype = given.genotypes[index]
            earlier = (
                x
                for (at, its), x in given.costs.items()
                if at == index and is_within(genotype, its)
            )
            latency = min([fields["latency_ms"], *(x.known()["latency_ms"] for x in earlier)])
            costs[index, genotype] = Cost(**fields | {"latency_ms": latency})
        return replace(given, heads=heads, own_heads=own, costs=costs)

    def loads(self) -> Iterator[Passes]:
        for asking, _, asked in self._askings():
            new = asking.new_images(asked, self.searched)
            yield Passes(asking.blueprint, new, len(asked) * asking.sums_bytes)

    def _askings(self) -> Iterator[tuple[Asking, list[Member], Sequence[Member]]]:
        """With the network's own clients, and those whose features it needs."""
        sites, given = self.sites, self.given
        for genotype in dict.fromkeys(given.genotypes):
            owners = [x for x in sites.roster.clients if given.genotypes[x.index] == genotype]
            asked = [] if sites.alone else sites.helpers(genotype, given)
            asked = list({x.index: x for x in asked + owners * sites.personalized}.values())
            yield Asking(sites, genotype, given, self.name, 1, self.images), owners, asked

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
        self, options: dict[int, Arrays], errors: dict[int, tuple[np.ndarray, int]]
    ) -> dict[str, np.ndarray]:
        seen = [errors[each.index] for each in self.sites.members if each.index in errors]
        pooled = sum(each for each, _ in seen) / max(1, sum(images for _, images in seen))
        chosen = {}
        for index, own in options.items():
            its = errors[index][0] if self.sites.personalized and index in errors else 0
            best = np.argmin(its + POOLED_IMAGES * pooled)
            chosen[f"own/{index}"] = ridge.variants(own["heads"], own["shifts"])[best]
        if self.sites.personalized:
            return chosen
        return {"0": next(iter(chosen.values()))}
