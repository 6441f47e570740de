"""Broken and extended runs end as unbroken ones do. `test_signals.py` kills real processes."""

import shutil
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from fednas.errors import FedNASError
from fednas.report import ensure_report
from fednas.running import driver
from fednas.running.experiment import run_experiment
from fednas.spaces.genotype import PUBLISHED
from fednas.store.checkpoint import Checkpoints
from tests import support
from tests.backbones import ONE
from tests.methods import CELLS, LINEAR, METHODS, PERSONALIZED, RETRAIN
from tests.runs import (
    FEDAVG,
    SMALL_SEARCH,
    Crash,
    contents,
    outcome,
    rounds_trained,
    tasks_performed,
    warnings_given,
)

BRIEF = ("partition.clients=2", "dataset.limit=30", "search.budgets=0.3", "search.trial_epochs=0")

pytestmark = pytest.mark.usefixtures("quick_backbones")


@pytest.mark.parametrize("method", METHODS)
def test_a_run_that_crashes_in_every_round_ends_as_an_unbroken_one(run, finished, method):
    unbroken = finished(*METHODS[method])
    sizes = [row["clients"] for row in unbroken.metrics]
    # Each attempt has the time to finish one round, and to train one client of the next.
    for size in sizes[:-1]:
        with suppress(Crash), tasks_performed(crash_at=size + 1):
            run(*METHODS[method])
    with tasks_performed() as tasks:
        resumed = run(*METHODS[method])
    assert len(rounds_trained(tasks)) == sizes[-1]
    assert outcome(resumed) == outcome(unbroken)


def sites_models(run):
    return {k: v for k, v in contents(run.folder / "sites").items() if "model." in k}


@pytest.mark.parametrize(
    ("overrides", "least"),
    [
        ((*LINEAR, *PERSONALIZED, "baseline=ditto", "server=fedadam", "rounds=5"), 35),
        ((*CELLS, *BRIEF, "keep_local=[norms]"), 25),
        ((*ONE[:2], *BRIEF[:2], "search.images=16", "tuning=lora", "rounds=1"), 20),
    ],
    ids=["ditto", "all stages", "backbones"],
)
def test_a_run_that_is_cut_off_after_every_write_and_deletion(
    run, monkeypatch, backbones, overrides, least
):
    monkeypatch.setattr("fednas.models.onnx_runtime.latency_ms", len)  # which a card holds
    overrides = *backbones * (ONE[0] in overrides), *overrides
    unbroken, seen = run(*overrides, out="unbroken"), set()

    def crashing(step):
        def once_for_each_file(path, *arguments, **keywords):
            existed, done = path.exists(), step(path, *arguments, **keywords)
            if existed and (step, path) not in seen and path.name != ".lock":
                seen.add((step, path))
                raise Crash
            return done

        return once_for_each_file

    with monkeypatch.context() as patch, warnings_given() as warnings:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, crashing(getattr(Path, name)))
        resumed = None
        while resumed is None:
            with suppress(Crash):
                resumed = run(*overrides)
    assert len(seen) > least
    assert not [each for each in warnings if "damaged" in each]
    assert outcome(resumed) == outcome(unbroken)
    assert sites_models(resumed) == sites_models(unbroken) != {}


@pytest.mark.parametrize("lost", ["sites/*/train/personal-3-*", "checkpoint/train/shared-3-*"])
def test_a_damaged_file_costs_one_round(run, finished, copied, warnings, lost):
    folder = copied(*METHODS["ditto"]).folder
    (folder / "results.json").unlink()
    next(folder.glob(lost)).write_bytes(b"damaged")
    warnings.clear()
    with tasks_performed() as tasks:
        resumed = run(*METHODS["ditto"])
    assert (outcome(resumed), rounds_trained(tasks)) == (
        outcome(finished(*METHODS["ditto"])),
        [3, 3],
    )
    assert "Skipping round 3" in warnings[0]
    assert sites_models(resumed) == sites_models(finished(*METHODS["ditto"]))


@pytest.mark.parametrize(("method", "trained"), [("adapted fedavg", 0), ("ditto", 6)])
def test_lost_sites_get_their_models_again(run, finished, copied, method, trained):
    folder = copied(*METHODS[method]).folder
    (folder / "results.json").unlink()
    shutil.rmtree(folder / "sites")
    with tasks_performed() as tasks:
        resumed = run(*METHODS[method])
    assert len(rounds_trained(tasks)) == trained  # only personal tensors need training again
    assert sites_models(resumed) == sites_models(finished(*METHODS[method]))


@pytest.fixture
def search(finished):
    return finished(*SMALL_SEARCH, "eval_every=3")


@pytest.fixture
def again(search, run, tmp_path):
    """Runs the finished search once more, in a copy of its folder."""
    shutil.copytree(search.folder, tmp_path / "run")
    return lambda *overrides, **out: run(*SMALL_SEARCH, "eval_every=3", *overrides, **out)


def test_a_finished_run_does_no_work_and_writes_nothing(search, again):
    with tasks_performed() as tasks, warnings_given() as warnings:
        reused = again()
    assert (tasks, warnings) == ([], [])
    assert contents(reused.folder) == contents(search.folder)


def test_overwrite_starts_a_run_over(run, copied):
    first = outcome(copied(*FEDAVG))
    with tasks_performed() as tasks:
        assert outcome(run(*FEDAVG, "overwrite=true")) == first
    assert rounds_trained(tasks) == [1, 1, 1, 2, 2, 2]


def test_overwrite_leaves_the_users_own_figures_and_tables(run, copied):
    stored = copied(*FEDAVG)
    ensure_report(stored)
    written = sorted(stored.folder.glob("tables/*"))
    mine = [stored.folder / "figures" / "mine.png", written[0]]
    for path in mine:
        path.write_text("mine")
    run(*FEDAVG, "overwrite=true")
    assert len(written) > 1
    assert [*stored.folder.glob("figures/*"), *stored.folder.glob("tables/*")] == mine


def test_lost_results_are_written_again_from_the_checkpoints(search, again, tmp_path):
    for name in ("results.json", "metrics.csv", "genotype.json"):
        (tmp_path / "run" / name).unlink()
    with tasks_performed() as tasks:
        assert again().results == search.results
    assert not tasks
    assert outcome(again()) == outcome(search)


@pytest.mark.parametrize(
    ("more", "rounds"), [("retrain.rounds=4", [3, 4]), ("rounds=3", [3, 1, 2])]
)
def test_an_extended_run_equals_one_that_was_long_from_the_start(search, again, more, rounds):
    with tasks_performed() as tasks, warnings_given() as warnings:
        extended = again(more)
    assert rounds_trained(tasks)[::3] == rounds
    assert not [line for line in warnings if "number of rounds" in line]
    assert outcome(extended) == outcome(again(more, out="long"))
    earlier = contents(extended.folder / "earlier" / "1")
    assert {"results.json", "metrics.csv", "genotype.json", "config.yaml"} <= earlier.keys()
    assert earlier.items() <= contents(search.folder).items()


@pytest.mark.parametrize(
    ("overrides", "more", "schedule"),
    [
        ((*FEDAVG, "schedule=cosine_rounds"), "rounds=2", "schedule=cosine_rounds"),
        ((*SMALL_SEARCH, "search=sampled", "mode=personalized"), "rounds=2", "temperature"),
        (
            (*RETRAIN, "retrain.drop_path=0.2", "retrain.ramp_drop_path=true"),
            "retrain.rounds=2",
            "ramp_drop_path",
        ),
    ],
)
def test_extending_a_schedule_gives_a_warning(run, overrides, more, schedule):
    run(*overrides, "rounds=1", "retrain.rounds=1")
    with warnings_given() as warnings:
        assert run(*overrides, "rounds=1", "retrain.rounds=1", more).results["rounds"] == 2
    assert sum(f"{schedule} depends on the number of rounds" in line for line in warnings) == 1


@pytest.mark.parametrize(
    ("overrides", "more"), [(FEDAVG, "retrain.rounds=9"), (RETRAIN, "rounds=9")]
)
def test_raising_a_total_that_is_not_used_does_no_harm(run, copied, overrides, more):
    before = contents(copied(*overrides).folder)
    assert contents(run(*overrides, more).folder) == before


def test_an_extended_ditto_run_forgets_the_scores_of_its_earlier_end(run, finished, copied):
    assert copied(*METHODS["ditto"]).metrics[2]["val_accuracy"] >= 0
    extended, long = run(*METHODS["ditto"], "rounds=5"), finished(*METHODS["ditto"], "rounds=5")
    assert outcome(extended) == outcome(long)
    assert sites_models(extended) == sites_models(long)


def test_sites_keep_the_model_of_the_round_that_a_longer_run_may_select():
    scores = {2: 0.5, 4: 0.7, 6: 0.6, 7: 0.9}  # round 7 is scored only because it is the last
    history = [{"round": round} for round in range(1, 8)]
    for round, accuracy in scores.items():
        history[round - 1]["val_accuracy"] = accuracy
    stage = SimpleNamespace(select="accuracy", eval_every=2)
    assert driver._best_scheduled_round(stage, SimpleNamespace(history=history)) == 4


def test_a_run_that_failed_in_its_first_round_takes_mended_settings(run):
    with pytest.raises(Crash), tasks_performed(crash_at=1):
        run(*FEDAVG, "batch_size=4096")
    assert run(*FEDAVG).config["batch_size"] == 16


def test_data_counts_by_its_content(run, tmp_path):
    rng = np.random.default_rng(0)
    for number in range(40):
        path = tmp_path / "images" / "ab"[number % 2] / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.integers(256, size=(8, 8), dtype=np.uint8)).save(path)
    overrides = *FEDAVG, "dataset=folder", "dataset.image_size=8", "model=cnn", "partition=iid"
    first = run(*overrides, f"dataset.root={tmp_path / 'images'}")
    before = contents(first.folder)
    moved = (tmp_path / "images").rename(tmp_path / "moved")
    assert contents(run(*overrides, f"dataset.root={moved}").folder) == before
    Image.new("L", (8, 8)).save(moved / "a" / "0.png")
    with pytest.raises(FedNASError, match="the data changed"):
        run(*overrides, f"dataset.root={moved}")
    assert contents(first.folder) == before


def test_a_changed_setting_is_refused_and_nothing_is_touched(search, again, tmp_path):
    with pytest.raises(FedNASError, match=r"lr was 0.05, and is now 0.1\n  seed was 0"):
        again("lr=0.1", "seed=1")
    with pytest.raises(FedNASError, match=f"`fednas resume {tmp_path / 'run'}` continues it"):
        again("lr=0.1")
    assert contents(tmp_path / "run") == contents(search.folder)


def test_other_threads_give_a_warning_on_a_reused_result(again, warnings):
    again("threads=2")
    assert "threads 1 and now has 2" in warnings[0]


def test_a_genotype_counts_by_its_content(run, tmp_path):
    file = tmp_path / "cells.txt"
    file.write_text(str(PUBLISHED["DARTS_V2"]))
    first = run(*RETRAIN, "retrain.rounds=1").results
    assert run(*RETRAIN, "retrain.rounds=1", f"genotype={file}").results == first
    file.write_text(str(PUBLISHED["FedNAS_V1"]))
    with pytest.raises(FedNASError, match="the genotype changed"):
        run(*RETRAIN, "retrain.rounds=1", f"genotype={file}")


def test_a_truncated_checkpoint_costs_one_round(search, again, tmp_path):
    (tmp_path / "run" / "results.json").unlink()
    (newest,) = (tmp_path / "run" / "checkpoint" / "retrain-after-2").glob("shared-2-*")
    newest.write_bytes(newest.read_bytes()[:1000])
    with tasks_performed() as tasks, warnings_given() as warnings:
        assert outcome(again()) == outcome(search)
    assert rounds_trained(tasks) == [2, 2, 2]
    assert f"{newest.name} is damaged" in warnings[0]


def test_a_crash_after_the_last_round_costs_no_training(run, monkeypatch):
    def crash(*_):
        raise Crash

    overrides = *FEDAVG, "eval_every=5"
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoints, "save_final", crash)
        with pytest.raises(Crash):
            run(*overrides)
    with tasks_performed() as tasks:
        resumed = run(*overrides)
    assert not rounds_trained(tasks)
    assert outcome(resumed) == outcome(run(*overrides, out="unbroken"))


def test_without_out_each_length_has_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    short = run_experiment(support.settings(*FEDAVG))
    before = contents(short.folder)
    assert run_experiment(support.settings(*FEDAVG, "rounds=3")).results["rounds"] == 3
    assert contents(short.folder) == before
