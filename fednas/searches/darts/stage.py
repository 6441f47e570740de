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
from fednas.tensors import Tensors

COLLAPSED_IDENTITIES = 5  # of a normal cell's 8 edges
STILL_ALPHA = 0.01  # ten times the deviation of α's random start


@dataclass(kw_only=True)
class SupernetSearch(Federated):
    chooses: bool = True

    def genotype(self, state: State) -> Genotype | None:
        """Derive the genotype of the global α, if there is one."""
        if (model := self._final_model(state)) is None:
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
        findings: dict[str, Any] = {"genotype": genotype and genotype_text.to_json(genotype)}
        if self.ended_by(state) not in FAILURES:
            findings["alpha"] = self._alpha_movement(state)
        if not self._has_normal_cell:
            findings["unsearched_cells"] = ["normal"]
        return findings

    def _alpha_movement(self, state: State) -> dict[str, float]:
        """Measure how far α is from its uniform start, by an edge's mean entropy in nats."""
        candidates = self._searcher.network.architecture.candidates
        movement = {"uniform_entropy": math.log(len(candidates))}
        if (model := self._final_model(state)) is not None:
            described = self._searcher.describe_shared(model)
            movement |= {"entropy": described["alpha_entropy"], "spread": described["alpha_spread"]}
        clients = state.selected.scores.get("clients", ()) if state.selected else ()
        # Real sites can send anything under this name.
        entropies = [client.get("alpha_entropy") for client in clients]
        if numbers := [value for value in entropies if isinstance(value, float)]:
            movement["client_entropy"] = sum(value / len(numbers) for value in numbers)
        return movement

    def _final_model(self, state: State) -> Tensors | None:
        """Give the selected round's global supernet, or the last one's. None if α stays local."""
        if self.ended_by(state) in FAILURES:
            return None
        return self.as_model((state.selected.snapshot if state.selected else state.latest).shared)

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
