"""The paper's search: a stage that trains a supernet's w and α, and hands genotypes on."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from fednas.federation.federated import Federated
from fednas.federation.privacy import PrivateServer
from fednas.federation.stage import FAILURES, StageResult
from fednas.federation.state import State
from fednas.learners.search import SearchLearner
from fednas.models.skeleton import FEWEST_WITH_NORMAL_CELL
from fednas.spaces import genotype_text
from fednas.spaces.genotype import Genotype

COLLAPSED_IDENTITIES = 5  # of a normal cell's 8 edges
STILL_ALPHA = 0.01  # ten times the deviation of α's random start


@dataclass(kw_only=True)
class SupernetSearch(Federated):
    chooses: bool = True

    def genotype(self, state: State) -> Genotype | None:
        """That of the global α: the last round's, or the selected one's if that is tested."""
        snapshot = state.selected.snapshot if state.selected else state.latest
        if (model := self.as_model(snapshot.shared)) is None or self.ended_by(state) in FAILURES:
            return None
        self._searcher.load(model)
        return self._searcher.genotype()

    def hand_over(self, state: State) -> StageResult:
        """Each client's own genotype. One that did not say gets the global one, or another's."""
        clients = state.selected.scores.get("clients", ()) if state.selected else ()
        own = {at: genotype_text.from_json(x) for at, x in enumerate(clients) if "genotype" in x}
        common = self.genotype(state) or next(iter(own.values()), None)
        genotypes = [own.get(index, common) for index in range(len(self.blueprints))]
        return replace(self.previous, genotypes=genotypes, searched_rounds=state.round)

    def findings(self, state: State) -> dict[str, Any]:
        genotype = self.genotype(state)
        found = {"genotype": genotype and genotype_text.to_json(genotype)}
        return found | ({} if self._has_normal_cell else {"unsearched_cells": ["normal"]})

    def warnings(self, state: State) -> Iterator[str]:
        last = state.history[-1]
        if self.ended_by(state) in FAILURES or "identities" not in last:
            return
        if last["identities"] >= COLLAPSED_IDENTITIES and self._has_normal_cell:
            yield (
                f"The search has collapsed: {last['identities']} of the normal cell's 8 edges are "
                "identities. Set search.max_identities=2, or search.warmup_rounds."
            )
        if self._searcher.rules.alpha_lr == 0:
            return
        spread, server, noise = last["alpha_spread"], self.server, 0.0
        if isinstance(server, PrivateServer):  # whose noise spreads α without help from the data
            noise = server.noise * server.clip / server.clients_per_round * state.round**0.5
        if spread < STILL_ALPHA:
            yield (
                f"α has hardly moved (its spread is {spread:.4f}, from 0.001), so the genotype is "
                "mostly noise. Raise alpha_lr or rounds."
            )
        elif spread < math.sqrt(2) * noise:
            yield (
                f"α's spread is {spread:.4f}, and privacy's noise alone gives about {noise:.4f}, "
                "so the genotype is mostly noise. Raise alpha_lr, privacy.alpha_share or the "
                "clients."
            )

    @property
    def _searcher(self) -> SearchLearner:
        assert isinstance(self.learner, SearchLearner)
        return self.learner

    @property
    def _has_normal_cell(self) -> bool:
        return (self.blueprints[0].network.cells or 0) >= FEWEST_WITH_NORMAL_CELL
