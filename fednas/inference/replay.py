"""A client's own model that its site does not hold, made again by the very task that scored it."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from fednas.errors import Damaged, FedNASError
from fednas.federation.executors.devices import choose_device
from fednas.federation.federated import Federated
from fednas.inference.card import client_card
from fednas.inference.classifier import Classifier
from fednas.on_device import thread_count
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.planning.stored import choice, stored_settings
from fednas.site.messages import Scores, Work
from fednas.site.storage import simulated_folder
from fednas.site.worker import Worker
from fednas.spaces import genotype_text
from fednas.store.folder import RunFolder
from fednas.store.stored import StoredRun

MOVED = "If the data has moved, say where with --data PATH (in Python, data=PATH)."

log = logging.getLogger(__name__)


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
        raise FedNASError(f"{why} {error}\n{MOVED}") from None
    return sites


def client_model(
    run: StoredRun, index: int, data: str | os.PathLike[str] | None, trust: bool
) -> Classifier:
    why = "This client's model is not stored, so it is made again from the run's data."
    sites, folder, results = dealt_again(run, data, trust, why), RunFolder(run.folder), run.results
    plan, reported = Plan(sites.settings, sites.roster), results["clients"][index]
    with (
        thread_count(sites.settings.threads),
        torch.inference_mode(False),
        torch.enable_grad(),
        TemporaryDirectory(ignore_cleanup_errors=True) as name,
    ):
        stage, scratch = _last_stage(plan, run), Path(name)  # the run's folder may be read-only
        round = results["selected_round"]
        snapshot = folder.checkpoints(stage.folder).load_round(round, (index, scratch))
        kept, site = snapshot.personal.get(index), simulated_folder(scratch, index)
        if kept and not site.has(stage.folder, kept):
            site.put(
                stage.folder,
                int(kept.partition("-")[0]),
                simulated_folder(run.folder, index).get(stage.folder, kept),
            )
        question = stage.scoring_again(plan.roster.clients[index], snapshot, reported)
        worker = Worker(sites.holdings(scratch), _device(folder))
        accuracy = Scores.model_validate_json(
            worker.perform(question.message).header
        ).test.accuracy()
    if accuracy != reported.get("test_accuracy", accuracy):
        log.warning(
            "Client %r scores %s here, and scored %s in the run. Adaptation gives the same bits "
            "only on the same kind of CPU, with the same versions of FedNAS and PyTorch.",
            *(reported["id"], f"{accuracy:.2%}", f"{reported['test_accuracy']:.2%}"),
        )
    origin = results.get("origin") or [sites.origin.model_dump(mode="json")]
    card = client_card(stage.blueprints[index], plan.roster, results | {"origin": origin}, index)
    assert isinstance(question.task, Work)
    weights = worker.built(question.task).learner.network.state_dict()
    return Classifier(card.model_copy(update={"test_accuracy": accuracy}), weights, trust)


def _last_stage(plan: Plan, run: StoredRun) -> Federated:
    """The results name its networks, so a search's checkpoints are not needed."""
    results, given = run.results, plan.first_handover
    if len(plan.makers) > 1 and all("genotype" in each for each in results["clients"]):
        genotypes = list(map(genotype_text.from_json, results["clients"]))
        searched = results["phases"].get("search", {}).get("rounds", 0)
        given = replace(given, genotypes=genotypes, searched_rounds=searched)
    for make in plan.makers[:-1]:
        with suppress(Damaged):
            stage = make(given)
            handed = stage.hand_over(RunFolder(run.folder).checkpoints(stage.folder).load_final())
            given = replace(handed, genotypes=given.genotypes)
    last = plan.makers[-1](given)
    assert isinstance(last, Federated)
    return last


def _device(folder: RunFolder) -> torch.device:
    """The kind that scored the model, if this computer has one."""
    try:
        return choose_device(folder.identity().environment.get("device", "cpu"))
    except FedNASError:
        return torch.device("cpu")
