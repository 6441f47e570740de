"""The paper's search: a stage that trains a supernet's weights w and architecture weights α.

A genotype is the discrete architecture that is derived from α. A `State` holds a stage's progress:
its latest model, the round that validation selected, and a row of metrics for each round.
"""

import math
from collections.abc import Iterator, Sequence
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
    """Federated training of a supernet, which passes its genotypes to the next stage."""

    is_search: bool = True

    def genotype(self, state: State) -> Genotype | None:
        """Derive the genotype from the global α. Return None if the search failed or has none."""
        model = self._final_model(state)
        if model is None:
            return None
        self._searcher.load(model)
        return self._searcher.genotype()

    def hand_over(self, state: State) -> StageResult:
        """Pass each client's own genotype to the next stage.

        A client that reported none gets the global genotype, or else another client's.
        """
        personal = {}
        for index, client in enumerate(_client_scores(state)):
            if "genotype" in client:
                personal[index] = genotype_text.from_json(client)
        common = self.genotype(state) or next(iter(personal.values()), None)
        genotypes = [personal.get(index, common) for index in range(len(self.blueprints))]
        return replace(self.previous, genotypes=genotypes, searched_rounds=state.round)

    def findings(self, state: State) -> dict[str, Any]:
        """Return this stage's fields of results.json: the genotype, and how far α moved."""
        genotype = self.genotype(state)
        findings: dict[str, Any] = {
            "genotype": genotype_text.to_json(genotype) if genotype else None
        }
        if self.ended_by(state) not in FAILURES:
            findings["alpha"] = self._alpha_movement(state)
        if not self._has_normal_cell:
            findings["unsearched_cells"] = ["normal"]
        return findings

    def _alpha_movement(self, state: State) -> dict[str, float]:
        """Measure how far α is from its uniform start, by an edge's mean entropy in nats."""
        candidates = self._searcher.network.architecture.candidates
        movement = {"uniform_entropy": math.log(len(candidates))}
        model = self._final_model(state)
        if model is not None:
            described = self._searcher.describe_shared(model)
            movement |= {"entropy": described["alpha_entropy"], "spread": described["alpha_spread"]}
        # Real sites can send anything under this name.
        entropies = [client.get("alpha_entropy") for client in _client_scores(state)]
        numbers = [value for value in entropies if isinstance(value, float)]
        if numbers:
            movement["client_entropy"] = sum(value / len(numbers) for value in numbers)
        return movement

    def _final_model(self, state: State) -> Tensors | None:
        """Return the global supernet's tensors from the selected round, or else from the last.

        Returns None if the search failed, or if α stays at the clients.
        """
        if self.ended_by(state) in FAILURES:
            return None
        return self.as_model((state.selected.snapshot if state.selected else state.latest).shared)

    def warnings(self, state: State) -> Iterator[str]:
        """Warn if the search collapsed to identities, or if α moved no more than noise would."""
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
        spread = last["alpha_spread"]
        server = self.server
        noise = 0.0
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
        """The coordinator's copy of the learner, which holds a supernet."""
        assert isinstance(self.learner, SearchLearner)
        return self.learner

    @property
    def _has_normal_cell(self) -> bool:
        """Whether the supernet is deep enough to have a normal cell beside its reduction cells."""
        return (self.blueprints[0].network.cells or 0) >= FEWEST_WITH_NORMAL_CELL


def _client_scores(state: State) -> Sequence[dict[str, Any]]:
    """Return each client's scores in the selected round, or nothing if no round was scored."""
    return state.selected.scores.get("clients", ()) if state.selected else ()
