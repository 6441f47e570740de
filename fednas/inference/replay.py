"""Makes a model that a simulated run has not stored, by repeating the very task that scored it.

A client is one simulated site. A run is a list of stages, such as a search and then a training, and
a snapshot is the coordinator's tensors after one round. In the arguments here, `index` is a
client's number, `data` is where the run's dataset has moved to, and `trust` lets the run's settings
name Python code that is not part of FedNAS.
"""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import safetensors.torch
import torch

from fednas.errors import FedNASError
from fednas.federation.executors.devices import choose_device
from fednas.federation.federated import Federated
from fednas.federation.stage import StageResult
from fednas.federation.state import Snapshot
from fednas.inference.card import client_card
from fednas.inference.classifier import Classifier
from fednas.models.adapters import merge_adapters
from fednas.on_device import thread_count
from fednas.planning.origin import ORIGINS
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.planning.stored import load_choice, stored_settings
from fednas.secure.keys import SiteKeys
from fednas.seeding import CPU
from fednas.site.messages import Work, unpacked
from fednas.site.scoring import Scores
from fednas.site.storage import SiteFolder, simulated_folder
from fednas.site.worker import Worker
from fednas.spaces import genotype_text
from fednas.store import migrate
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun
from fednas.tensors import Tensors

log = logging.getLogger(__name__)


class Rescored(NamedTuple):
    """What repeating a client's scoring has given."""

    stage: Federated  # the run's last
    weights: dict[str, torch.Tensor]
    test_accuracy: float | None


def rebuild_client_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    """Make the personal model of the run's client number `index` again."""
    purpose = "This client's model is not stored, so it is made again from the run's data."
    simulation = reload_simulation(run, data, trust, purpose)
    stage, weights, accuracy = _repeat_scoring(run, simulation, index, common=False)
    reported = run.results["clients"][index]
    if accuracy is not None and accuracy != reported.get("test_accuracy", accuracy):
        log.warning(
            "Client %r scores %s here, and scored %s in the run. Adaptation gives the same bits "
            "only on the same kind of CPU, with the same versions of FedNAS and PyTorch.",
            reported["id"],
            f"{accuracy:.2%}",
            f"{reported['test_accuracy']:.2%}",
        )
    origin = {"origin": ORIGINS.dump_python(simulation.origins(), mode="json")}
    card = client_card(stage.blueprints[index], simulation.roster, origin | run.results, index)
    if card.test_accuracy is not None:
        card = card.model_copy(update={"test_accuracy": accuracy})
    return Classifier(card, weights, trust)


def rebuild_common_weights(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> dict[str, torch.Tensor]:
    """Make the weights of the model that all clients share, as client `index` stored them."""
    purpose = "The common model is not stored, so it is made again from the run's data."
    simulation = reload_simulation(run, data, trust, purpose)
    return _repeat_scoring(run, simulation, index, common=True).weights


def reload_simulation(
    run: StoredRun, data: str | os.PathLike[str] | None, trust: bool, purpose: str
) -> Simulation:
    """Read a run's dataset again, and give each client the very images that it had.

    Args:
        purpose: A sentence on what needs the data, with which any error begins.
    """
    changes: dict[str, Any] = {
        "executor": load_choice("executor/inline"),
        "logger": load_choice("logger/none"),
    }
    if data is not None:
        changes["dataset.root"] = os.path.abspath(os.path.expanduser(data))
    settings = stored_settings(RunFolder(run.folder), changes, trust)
    try:
        if settings.dataset.forecast() is not None:
            raise FedNASError("It is not here: fednas prepare, with its settings, downloads it.")
        simulation = Simulation(settings)
        if simulation.roster.facts["splits_sha256"] != run.results["splits_sha256"]:
            name = settings.dataset.root or settings.dataset.name
            raise FedNASError(f"The images, labels or splits of {name} are not those of the run.")
    except FedNASError as error:
        raise FedNASError(
            f"{purpose} {error}\n"
            "If the data has moved, say where with --data PATH (in Python, data=PATH)."
        ) from None
    return simulation


def _repeat_scoring(run: StoredRun, simulation: Simulation, index: int, common: bool) -> Rescored:
    """Repeat a client's scoring in a scratch folder, since the run's own may be read-only.

    Args:
        simulation: The run's clients, with their images.
        common: Whether to return the weights of the model that all share, or the client's own.
    """
    folder = RunFolder(run.folder)
    settings = simulation.settings
    plan = Plan(settings, simulation.roster)
    plan.revisions = folder.identity().revisions
    device = CPU
    with suppress(FedNASError):  # the kind that scored the model, if this computer has one
        device = choose_device(folder.identity().environment["device"])
    with (
        thread_count(settings.threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        stage, snapshot = _rebuild_last_stage(plan, folder, run.results, index)
        holdings = simulation.holdings(Path(scratch), stage.previous.own_file)
        site = holdings.folder(index)
        snapshot = _copy_kept_tensors(folder, stage, snapshot, index, site)
        if stage.heads_at_sites and settings.secure_aggregation:
            SiteKeys.load(simulated_folder(run.folder, index).path).save(site.path)

        worker = Worker(holdings, device)
        reported = run.results["clients"][index]
        request = stage.rescore_request(plan.roster.clients[index], snapshot, reported)
        head = migrate.site_head(snapshot.shared, index)
        if head is not None and run.results["format"] == migrate.THIRD:
            # That release's checkpoints hold each site's head, so nothing is fitted again.
            assert isinstance(request.task, Work)
            model = merge_adapters(
                worker.prepare_job(request.task, unpacked(request.payload)).visit.shared
            )
            model |= {"head.bias": head[0], "head.weight": head[1:].T}
            site.store_scored(stage.folder, snapshot.round, Tensors.of(model), None)
            accuracy = reported["test_accuracy"]
        else:
            scores = Scores.model_validate_json(worker.perform(request.message).header)
            accuracy = scores.test.accuracy if scores.test else None
        (path,) = (site.common if common else site).path.glob(f"{stage.folder}/scored-*")
        return Rescored(stage, safetensors.torch.load(path.read_bytes()), accuracy)


def _copy_kept_tensors(
    folder: RunFolder, stage: Federated, snapshot: Snapshot, index: int, site: SiteFolder
) -> Snapshot:
    """Copy the tensors that a client kept to itself, from the run's `folder` into a scratch `site`.

    Returns:
        The `snapshot` of that `stage`, now naming the copy.
    """
    reference = snapshot.personal.get(index)
    if reference:
        personal = folder.checkpoints(stage.folder).personal(index, reference)
        return replace(snapshot, personal={index: site.put(stage.folder, 1, personal)})
    start = stage.previous.site_starts.get(index)
    if start:
        first_weights = simulated_folder(folder.path, index).get(start.stage, start.reference)
        site.put(start.stage, 1, first_weights)
    return snapshot


def _rebuild_last_stage(
    plan: Plan, folder: RunFolder, results: dict[str, Any], index: int
) -> tuple[Federated, Snapshot]:
    """Make the stage that gave the run's models, and read the snapshot of its selected round.

    Args:
        plan: Lists the run's stages.
        folder: The run's, with its checkpoints.
        results: What its results.json holds.
    """
    steps = plan.recipe.steps
    # The results name the networks, so a search's checkpoints are not needed.
    networks = (client.get("genotype") or results["genotype"] for client in results["clients"])
    genotypes = [genotype_text.from_json(fields) if fields else None for fields in networks]
    searched_rounds = results["phases"].get("search", {}).get("rounds", 0)

    def stage_after(previous: StageResult) -> tuple[Federated, Snapshot]:
        """Make the last stage from the earlier stages' result, and load its selected round."""
        stage = steps[-1](replace(previous, genotypes=genotypes, searched_rounds=searched_rounds))
        assert isinstance(stage, Federated)
        return stage, folder.checkpoints(stage.folder).load_round(results["selected_round"])

    if not plan.settings.among_backbones:  # whose pretrained weights are in no checkpoint
        stage, snapshot = stage_after(StageResult(genotypes))
        # A client that never trained still has the first weights.
        if index in snapshot.personal or stage.learner.first_personal() is None:
            return stage, snapshot
    previous = replace(plan.recipe.start, genotypes=genotypes)
    for step in steps[:-1]:
        earlier_stage = step(previous)
        checkpoints = folder.checkpoints(earlier_stage.folder)
        is_new_stage = results["format"] == migrate.THIRD and not checkpoints.folder.exists()
        if not (earlier_stage.is_search or is_new_stage):
            handed_over = earlier_stage.hand_over(checkpoints.load_final())
            previous = replace(handed_over, genotypes=genotypes)
    return stage_after(previous)
