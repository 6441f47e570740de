"""A client's own model that its site does not hold, made again by the very task that scored it."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch

from fednas.errors import FedNASError
from fednas.federation.executors.devices import choose_device
from fednas.federation.federated import Federated
from fednas.federation.stage import StageResult
from fednas.federation.state import Snapshot
from fednas.inference.card import client_card
from fednas.inference.classifier import Classifier
from fednas.models.adapters import merged
from fednas.on_device import thread_count
from fednas.planning.origin import ORIGINS
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.planning.stored import choice, stored_settings
from fednas.secure.keys import SiteKeys
from fednas.seeding import CPU
from fednas.site.messages import Work, unpacked
from fednas.site.metrics import FinalMetrics
from fednas.site.scoring import Scores
from fednas.site.storage import SiteFolder, simulated_folder
from fednas.site.worker import Worker
from fednas.spaces import genotype_text
from fednas.store import migrate
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun
from fednas.tensors import Tensors

log = logging.getLogger(__name__)


def client_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Make that client's own model again."""
    why = "This client's model is not stored, so it is made again from the run's data."
    sites, results = dealt_again(run, data, trust, why), run.results
    reported = results["clients"][index]
    with _scored_again(run, sites, index) as (stage, folder, scores):
        weights = _scored_weights(folder, stage)
    accuracy = scores.test.accuracy if scores.test else None
    if accuracy is not None and accuracy != reported.get("test_accuracy", accuracy):
        log.warning(
            "Client %r scores %s here, and scored %s in the run. Adaptation gives the same bits "
            "only on the same kind of CPU, with the same versions of FedNAS and PyTorch.",
            *(reported["id"], f"{accuracy:.2%}", f"{reported['test_accuracy']:.2%}"),
        )
    origin = {"origin": ORIGINS.dump_python(sites.origins(), mode="json")}
    card = client_card(stage.blueprints[index], sites.roster, origin | results, index)
    if card.test_accuracy is not None:
        card = card.model_copy(update={"test_accuracy": accuracy})
    return Classifier(card, weights, trust)


def common_weights(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> dict[str, torch.Tensor]:
    """Make the common model again, as that client stored it."""
    why = "The common model is not stored, so it is made again from the run's data."
    with _scored_again(run, dealt_again(run, data, trust, why), index) as (stage, folder, _):
        return _scored_weights(folder.common, stage)


@contextmanager
def _scored_again(
    run: StoredRun, sites: Simulation, index: int
) -> Iterator[tuple[Federated, SiteFolder, Scores]]:
    """Repeat a client's scoring in a scratch folder, since the run may be read-only."""
    folder, results, settings = RunFolder(run.folder), run.results, sites.settings
    plan, device = Plan(settings, sites.roster), CPU
    plan.revisions = folder.identity().revisions
    with suppress(FedNASError):  # the kind that scored the model, if this computer has one
        device = choose_device(folder.identity().environment["device"])
    with (
        thread_count(settings.threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        stage, snapshot = _last_stage(plan, folder, results, index)
        holdings = sites.holdings(Path(scratch), stage.previous.own_file)
        site, stored_site = holdings.folder(index), simulated_folder(run.folder, index)
        if reference := snapshot.personal.get(index):
            kept = folder.checkpoints(stage.folder).personal(index, reference)
            snapshot = replace(snapshot, personal={index: site.put(stage.folder, 1, kept)})
        elif start := stage.previous.site_starts.get(index):
            site.put(start.stage, 1, stored_site.get(start.stage, start.reference))
        if stage.heads_at_sites and settings.secure_aggregation:
            SiteKeys.load(stored_site.path).save(site.path)

        worker, client = Worker(holdings, device), plan.roster.clients[index]
        request = stage.scoring_again(client, snapshot, results["clients"][index])
        head = migrate.site_head(snapshot.shared, index)
        if head is not None and results["format"] == migrate.THIRD:
            assert isinstance(request.task, Work)
            model = merged(worker.visit(request.task, unpacked(request.payload)).visit.shared)
            model |= {"head.bias": head[0], "head.weight": head[1:].T}
            site.put_scored(stage.folder, snapshot.round, Tensors.of(model), None)
            accuracy = results["clients"][index]["test_accuracy"]
            test = FinalMetrics(accuracy=accuracy, balanced_accuracy=accuracy)
            yield stage, site, Scores(test=test)
        else:
            yield stage, site, Scores.model_validate_json(worker.perform(request.message).header)


def _last_stage(
    plan: Plan, folder: RunFolder, results: dict[str, Any], index: int
) -> tuple[Federated, Snapshot]:
    """Make the stage that gave the run's models, and read its selected round."""
    steps = plan.recipe.steps
    # The results name the networks, so a search's checkpoints are not needed.
    networks = (client.get("genotype") or results["genotype"] for client in results["clients"])
    genotypes = [fields and genotype_text.from_json(fields) for fields in networks]
    searched = results["phases"].get("search", {}).get("rounds", 0)

    def stage_after(previous: StageResult) -> tuple[Federated, Snapshot]:
        stage = steps[-1](replace(previous, genotypes=genotypes, searched_rounds=searched))
        assert isinstance(stage, Federated)
        return stage, folder.checkpoints(stage.folder).load_round(results["selected_round"])

    if not plan.settings.among_backbones:  # whose pretrained weights are in no checkpoint
        stage, snapshot = stage_after(StageResult(genotypes))
        # A client that never trained still has the first weights.
        if index in snapshot.personal or stage.learner.first_personal() is None:
            return stage, snapshot
    previous = replace(plan.recipe.start, genotypes=genotypes)
    for step in steps[:-1]:
        stage_before = step(previous)
        checkpoints = folder.checkpoints(stage_before.folder)
        is_new_stage = results["format"] == migrate.THIRD and not checkpoints.folder.exists()
        if not (stage_before.chooses or is_new_stage):
            previous = replace(
                stage_before.hand_over(checkpoints.load_final()), genotypes=genotypes
            )
    return stage_after(previous)


def _scored_weights(folder: SiteFolder, stage: Federated) -> dict[str, torch.Tensor]:
    (path,) = folder.path.glob(f"{stage.folder}/scored-*")
    return safetensors.torch.load(path.read_bytes())


def dealt_again(
    run: StoredRun, data: str | os.PathLike[str] | None, trust: bool, why: str
) -> Simulation:
    """The run's clients, with the very images that they had."""
    changes = {"executor": choice("executor/inline"), "logger": choice("logger/none")}
    moved = {} if data is None else {"dataset.root": os.path.abspath(os.path.expanduser(data))}
    settings = stored_settings(RunFolder(run.folder), changes | moved, trust)
    try:
        if settings.dataset.forecast() is not None:
            raise FedNASError("It is not here: fednas prepare, with its settings, downloads it.")
        sites = Simulation(settings)
        if sites.roster.facts["splits_sha256"] != run.results["splits_sha256"]:
            name = settings.dataset.root or settings.dataset.name
            raise FedNASError(f"The images, labels or splits of {name} are not those of the run.")
    except FedNASError as error:
        raise FedNASError(
            f"{why} {error}\n"
            "If the data has moved, say where with --data PATH (in Python, data=PATH)."
        ) from None
    return sites
