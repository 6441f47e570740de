"""What all stages of a run share: which clients train, and how the server aggregates.

A stage is one phase of a run, such as the search or the final training. A genotype describes an
architecture. The roster lists the clients with their image counts, and a blueprint describes a
network together with the method that trains it.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import cycle
from typing import Any

from fednas.config.settings import Settings
from fednas.data.images import natural_order
from fednas.errors import FedNASError, choose_from
from fednas.federation.accounting import noise_for
from fednas.federation.privacy import PrivateServer
from fednas.federation.roster import Roster
from fednas.federation.server import Server
from fednas.federation.stage import StageResult
from fednas.learners.training import Training
from fednas.searches.blueprints import Blueprints
from fednas.seeding import stream
from fednas.site.blueprint import Blueprint
from fednas.spaces.budget import Cost, budgets_of
from fednas.store.identity import BY_CONTENT, EXTENDABLE, checksum, computed_settings


class Setup:
    """A run's settings, applied to its clients.

    Attributes:
        unseen: The indices of the clients that never train, and are only scored.
        members: The clients that train.
    """

    def __init__(self, blueprints: Blueprints, named_genotypes: Sequence[Any]) -> None:
        """Work out which clients train, and check that there are enough of them.

        Args:
            blueprints: Builds the run's blueprints, and holds its settings and roster.
            named_genotypes: Those that the settings name: none, one for all, or one each.
        """
        settings = blueprints.settings
        roster = blueprints.roster
        self.settings = settings
        self.roster = roster
        self.blueprints = blueprints
        self.named_genotypes = named_genotypes
        has_training_images = {client.id: client.train > 0 for client in roster.clients}
        self.unseen = unseen_clients(settings, has_training_images, roster.absentees)
        self.members = roster.training_clients(self.unseen)
        self.clients_per_round = settings.clients_per_round or len(self.members)
        self.sampling_rate = self.clients_per_round / len(self.members)
        # The Hub's revisions of pretrained weights, by architecture, if a stored run names them.
        self.revisions: Mapping[str, str] = {}
        self._require_enough_clients()

    @property
    def retrains(self) -> bool:
        """Whether a genotype's network is trained from scratch, by the `retrain` settings."""
        has_genotype = self.settings.trains_alpha or bool(self.named_genotypes)
        return has_genotype and self.settings.mode.name != "personalized"

    @cached_property
    def noise(self) -> float:
        """The noise multiplier of differential privacy, as set or as `privacy.epsilon` requires.

        All stages use the same multiplier, since they share one privacy budget.
        """
        settings, privacy = self.settings, self.settings.privacy
        if privacy.epsilon is None:
            return privacy.noise or 0.0
        rounds = 0
        if settings.trains_alpha or not self.retrains:
            rounds += settings.rounds
        if self.retrains:
            rounds += settings.retrain.rounds
        return noise_for(privacy.epsilon, self.sampling_rate, rounds, privacy.delta)

    @cached_property
    def noise_key(self) -> str | None:
        """A hash of the run, which seeds the noise of `privacy.repeatable=true`. Otherwise None.

        Two runs that differ must not share their noise, or comparing them would cancel it.
        """
        if not (self.settings.privacy.private and self.settings.privacy.repeatable):
            return None
        settings = computed_settings(self.settings.as_config())
        fixed = {key: settings[key] for key in settings.keys() - {*EXTENDABLE, *BY_CONTENT}}
        splits = self.roster.facts.get("splits_sha256")
        parts = splits, self.noise, fixed, list(map(str, self.named_genotypes))
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def by_client(self, values: Sequence[Any]) -> list[Any]:
        """Return one value for each client, from one value for all or from one for each."""
        if len(values) == 1:
            return [values[0] for _ in self.roster.clients]
        return list(values)

    def federated_fields(
        self,
        name: str,
        previous: StageResult,
        blueprints: Sequence[Blueprint],
        training: Training,
        tested: bool,
        folder: str = "",
    ) -> dict[str, Any]:
        """Return the constructor arguments that all stages of federated training share.

        Args:
            name: The stage's name.
            previous: What the earlier stages decided.
            blueprints: The network and training method of each client.
            training: The local training settings, with the number of rounds.
            tested: Whether this stage gives the run's final model, which is scored on test images.
            folder: The name of its checkpoint folder, if that differs from `name`.
        """
        settings, personalized = self.settings, self.settings.mode.personalized
        # Under privacy, choosing a round by clients' scores would bypass the noise.
        selects = tested and not settings.privacy.private
        return {
            "name": name,
            "folder": folder,
            "rounds": training.rounds,
            "previous": previous,
            "tasks_per_round": self.clients_per_round,
            "eval_every": settings.eval_every,
            "select": settings.select if selects else "last",
            "patience": settings.patience,
            "watched": "val_accuracy" if settings.select == "last" else f"val_{settings.select}",
            "max_seconds": settings.max_seconds,
            "roster": self.roster,
            "blueprints": blueprints,
            "server": self._server(folder or name),
            "rule": settings.server,
            "unseen": self.unseen,
            "dropout": settings.client_dropout,
            "personalized": personalized,
            "tested": tested,
            "keep_better": settings.select if settings.keep_better else None,
            "stores": tested and (personalized or not self.roster.simulated),
        }

    def solver_fields(self) -> dict[str, Any]:
        """Return the constructor arguments that all of the run's `HeadSolver`s share."""
        settings = self.settings
        return {
            "balanced": settings.select == "balanced_accuracy" or settings.class_weights,
            "secure": settings.secure_aggregation,
            "public_rotation": settings.privacy.repeatable,
        }

    def _server(self, stage: str) -> Server:
        """Make the aggregating server for the named stage. A private one clips and adds noise."""
        seed = self.settings.seed
        privacy = self.settings.privacy
        if not privacy.private:
            return Server(seed, self.clients_per_round)
        return PrivateServer(
            seed,
            self.clients_per_round,
            self.noise,
            privacy.clip,
            privacy.alpha_share,
            stage,
            privacy.repeatable,
            self.noise_key,
        )

    def _require_enough_clients(self) -> None:
        """Raise if a round needs more clients than there are, or has too few to mask a sum."""
        settings, clients = self.settings, len(self.members)
        if self.clients_per_round > clients:
            which = "clients that train" if clients < len(self.roster.clients) else "clients"
            raise FedNASError(
                f"clients_per_round={self.clients_per_round}, but there are {clients} {which}. "
                f"Use clients_per_round={clients} or fewer."
            )
        # A private round asks every client, however few are sampled.
        in_each_sum = clients if settings.privacy.private else self.clients_per_round
        sends = settings.baseline.learner_class.has_global_model
        if settings.secure_aggregation and sends and in_each_sum < 2:
            fix = "Raise clients_per_round" if clients > 1 else "Add a site that trains"
            raise FedNASError(
                f"secure_aggregation hides a site's update in a sum of two or more. {fix}, or use "
                "secure_aggregation=false, which a real site accepts with --allow-plain."
            )


def unseen_clients(
    settings: Settings, has_training_images: Mapping[str, bool], absentees: Sequence[str] = ()
) -> frozenset[int]:
    """Return the indices of the clients that never train, and are scored apart from the rest.

    They are the same for every method. A client with only test images is among them in a
    personalized run. In a global run, its images join the others' test images.

    Args:
        settings: Their `unseen_clients` is a share of the clients, or a list of ids.
        has_training_images: For each client's id, in the clients' order.
        absentees: Real sites that the study began without, which the settings may still name.
    """
    ids = list(has_training_images)
    wanted = settings.unseen_clients
    trainable = [index for index, name in enumerate(ids) if has_training_images[name]]
    if isinstance(wanted, tuple):
        if unknown := [name for name in wanted if name not in (*ids, *absentees)]:
            raise FedNASError(
                f"unseen_clients names {unknown[0]!r}, which is not a client. Choose from "
                f"{choose_from(ids)}."
            )
        unseen = {ids.index(name) for name in wanted if name in ids}
        shown = f"[{','.join(wanted)}]"
    else:
        count = max(1, round(wanted * len(trainable))) if wanted else 0
        order = stream(settings.seed, "unseen").permutation(len(trainable))
        unseen = {trainable[place] for place in order[:count]}
        shown = f"{wanted:g}"
    if unseen >= set(trainable):
        raise FedNASError(
            f"unseen_clients={shown} leaves none of the {len(trainable)} clients to train. "
            "Lower it."
        )
    if settings.mode.personalized:
        unseen |= set(range(len(ids))) - set(trainable)
    return frozenset(unseen)


def without_absent_budgets(settings: Settings, roster: Roster) -> Settings:
    """Return the settings without the budgets of invited sites that never joined the study.

    Budgets that were listed in order become budgets by name, so every site keeps its own.
    """
    written = settings.search.budgets
    if not (roster.absentees and written):
        return settings
    if not isinstance(written, Mapping):
        invited = sorted(
            [*(client.id for client in roster.clients), *roster.absentees], key=natural_order
        )
        any_macs = 10**9  # any number of MACs, as only the order matters here
        if budgets_of(written, invited, any_macs)[0] != Cost.parse(written[0], any_macs):
            return settings  # the list is one budget, for all sites
        written = dict(zip(invited, cycle(written)))
    budgets = {site: written[site] for site in written if site not in roster.absentees}
    search = settings.search.model_copy(update={"budgets": budgets})
    return settings.model_copy(update={"search": search})


def networks_checksum(genotypes: Sequence[Any]) -> str:
    """Hash the clients' genotypes, or return "" for a fixed network, which has no genotype."""
    if genotypes[0] is None:
        return ""
    return checksum("\n".join(map(stored_text, genotypes)))


def network_name(genotype: Any) -> str:
    """Return a short hash of a genotype, under which its tensors and sums are stored."""
    return checksum(stored_text(genotype))


def stored_text(genotype: Any) -> str:
    """Return a genotype's text in the words whose hash names it in stored checkpoints."""
    return str(genotype).replace(", early exit", ", ending early")
