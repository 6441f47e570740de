"""A client's own model that its site does not hold, made again by the very task that scored it."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import safetensors.torch
import torch

from fednas.errors import FedNASError
from fednas.federation.executors.devices import choose_device
from fednas.federation.stage import StageResult
from fednas.inference.card import client_card
from fednas.inference.classifier import Classifier
from fednas.on_device import thread_count
from fednas.planning.origin import ORIGINS
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.planning.stored import choice, stored_settings
from fednas.seeding import CPU
from fednas.site.messages import Scores
from fednas.site.storage import Holdings
from fednas.site.worker import Worker
from fednas.spaces import genotype_text
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun

log = logging.getLogger(__name__)


def client_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    why = "This client's model is not stored, so it is made again from the run's data."
    sites, folder, results = dealt_again(run, data, trust, why), RunFolder(run.folder), run.results
    plan, reported, device = Plan(sites.settings, sites.roster), results["clients"][index], CPU
    with suppress(FedNASError):  # the kind that scored the model, if this computer has one
        device = choose_device(folder.identity().environment["device"])
    with (
        thread_count(sites.settings.threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        TemporaryDirectory(ignore_cleanup_errors=True) as scratch,  # the run may be read-only
    ):
        # The results name the networks, so a search's checkpoints are not needed.
        networks = (each.get("genotype") or results["genotype"] for each in results["clients"])
        genotypes = [each and genotype_text.from_json(each) for each in networks]
        searched = results["phases"].get("search", {}).get("rounds", 0)
        stage: Any = plan.makers[-1](StageResult(genotypes, searched_rounds=searched))
        checkpoints = folder.checkpoints(stage.folder)
        snapshot = checkpoints.load_round(results["selected_round"])
        is_new = index not in snapshot.personal and stage.learner.first_personal() is not None
        if is_new or plan.backbones:
            stage = plan.makers[-1](_first_weights(plan, folder, stage.given))

        pixels, client = sites.federation.images.pixels, sites.federation.clients[index]
        holdings = Holdings(pixels, {index: client}, Path(scratch), stage.given.own_file)
        if reference := snapshot.personal.get(index):
            kept, site = checkpoints.personal(index, reference), holdings.folder(index)
            snapshot = replace(snapshot, personal={index: site.put(stage.folder, 1, kept)})
        question = stage.scoring_again(plan.roster.clients[index], snapshot, reported)
        answer = Worker(holdings, device).perform(question.message)
        (scored,) = holdings.folder(index).path.glob(f"{stage.folder}/scored-*")
        weights = safetensors.torch.load(scored.read_bytes())
    accuracy = Scores.model_validate_json(answer.header).test.accuracy()
    if accuracy != reported["test_accuracy"]:
        log.warning(
            "Client %r scores %s here, and scored %s in the run. Adaptation gives the same bits "
            "only on the same kind of CPU, with the same versions of FedNAS and PyTorch.",
            *(reported["id"], f"{accuracy:.2%}", f"{reported['test_accuracy']:.2%}"),
        )
    origin = {"origin": ORIGINS.dump_python(sites.origins(), mode="json")}
    card = client_card(stage.blueprints[index], plan.roster, origin | results, index)
    return Classifier(card.model_copy(update={"test_accuracy": accuracy}), weights, trust)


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


def _first_weights(plan: Plan, folder: RunFolder, found: StageResult) -> StageResult:
    """A client that never trained still has them, and a head on a backbone is never trained."""
    given = replace(plan.first_handover, genotypes=found.genotypes)
    for make in plan.makers[:-1]:
        if not (stage := make(given)).chooses or plan.backbones:
            given = stage.hand_over(folder.checkpoints(stage.folder).load_final())
    return replace(given, searched_rounds=found.searched_rounds)
