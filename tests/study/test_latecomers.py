"""Whole studies in which sites fail, are removed, come late, or only test."""

import csv
import json
import os
import pty
import signal

import numpy as np
import pytest

import fednas
from tests.study.studies import QUIET, SMALL, wait_until, write_scans
from tests.study.test_studies import assert_same, assert_told

FEDAVG = (*SMALL[:2], *QUIET, "baseline=fedavg", "model=resnet8")
KILLED = -signal.SIGKILL


def words(output):
    return " ".join(output.split())


def test_a_site_that_misses_the_scoring_is_scored_when_it_returns(study):
    settings = (*FEDAVG, "rounds=1")
    north, south = study.join("north"), study.join("south", STOP_AT="score 1 SIGKILL")
    serve = study.serve(*settings)
    south.ends(KILLED)
    study.enrol("--remove", "south")
    assert "These sites were not scored: 'south'" in words(serve.ends())
    assert "south not scored Test accuracy incomplete" in words(serve.output)
    north.ends()

    results = study.results
    assert results["test_accuracy"] is results["optimistic_test_accuracy"] is None
    north_row, south_row = results["sites"]
    assert results["partial_scores"]["test_accuracy"] == north_row["test_accuracy"]
    assert (south_row["id"], south_row["test_accuracy"]) == ("south", None)
    card = study.card("north")
    assert card["test_accuracy"] is None
    assert "1 of its 2 sites missed the scoring" in card["warnings"][-1]
    assert "south" not in json.dumps(card)

    study.enrol("south")
    for command in study.serve(*settings), study.join("south"):  # north is not needed
        command.ends()
    results, simulated = study.results, study.simulated(*settings)
    assert_same(results, simulated)
    assert not results.keys() & {"unscored", "partial_scores", "sites_without_model"}
    assert study.card("south")["test_accuracy"] == simulated["test_accuracy"]


def test_a_study_opens_and_goes_on_without_the_sites_that_fail(study, tmp_path):
    """East comes first, and so would deal the rotation secret. It has too few images to split."""
    sites = {"north": "ab", "south": "ab", "unseen": "ab", "west/test": "b"}
    study.scans = write_scans(tmp_path / "scans", sites)
    write_scans(study.scans, {"east": "ab"}, images=2, side=9)
    study.enrol("east", "unseen", "west", "zeta")
    serve = study.serve(*FEDAVG, "rounds=2", "unseen_clients=[unseen,zeta]", "--deadline", "5")
    study.command("join", study.kits / "zeta", "--preview").ends()
    east, south = study.join("east"), study.join("south", STOP_AT="mask 1 SIGSTOP")
    north, unseen, west = (study.join(x, "--keep-messages") for x in ("north", "unseen", "west"))
    assert "too few to split" in east.ends(1)
    serve.says("The study begins without 'east', 'zeta'")
    assert "began without this site" in words(study.join("zeta").ends(1))

    wait_until(lambda: study.has_trained(1))
    os.kill(south.process.pid, signal.SIGCONT)
    for command in north, south, unseen, west, serve:
        command.ends()
    with (study.folder / "run" / "metrics.csv").open() as file:
        assert "south" in next(csv.DictReader(file))["absent"]
    results = study.results
    assert any("fewer than two sites" in warning for warning in results["warnings"])
    assert_told(study, "west", west.output)
    keys = [json.loads((study.folder / x / "keys.json").read_bytes()) for x in ("north", "west")]
    assert keys[0]["rotation_secret"] == keys[1]["rotation_secret"]

    rows = {row["id"]: row for row in results["sites"]}
    for site, pattern in ("unseen", "unseen/*/*.png"), ("west", "west/test/*/*.png"):
        assert "train" not in {kind for kind, _, _ in study.sent_by(site)}
        images = sorted(study.scans.glob(pattern))
        predicted = fednas.load_model(study.folder / site).predict(images)
        accuracy = np.mean(np.array(predicted) == [path.parent.name for path in images])
        assert rows[site]["test_accuracy"] == accuracy
    assert results["unseen_test_accuracy"] == rows.pop("unseen")["test_accuracy"]
    accuracies, images = (
        [x[key] for x in rows.values()] for key in ("test_accuracy", "test_images")
    )
    assert results["test_accuracy"] == pytest.approx(np.average(accuracies, weights=images))


def test_class_names_are_matched_as_in_a_simulation_and_the_remedy_works(study, tmp_path):
    study.scans = write_scans(tmp_path / "scans", {"north": ["cat", "dog"], "south": "01"})
    settings = (*FEDAVG, "secure_aggregation=false")
    serve = study.serve(*settings, "rounds=1")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"y\n")
    north = study.join("north", "--allow-plain", TERMINAL=os.ttyname(terminal))
    for command in study.join("south", "--allow-plain"), north, serve:
        assert "These sites share no class with any other" in command.ends(1)
    assert not (study.folder / "run" / "checkpoint").exists()

    # South's own rename comes first, and it alone names a frame.
    settings += ("dataset.rename={0:cat,hound:dog}",)
    of_south = "--allow-plain", "dataset.rename={1:hound}", "dataset.frame=middle"
    os.write(keyboard, b"y\n")
    north = study.join("north", "--allow-plain", TERMINAL=os.ttyname(terminal))
    for command in study.serve(*settings, "rounds=1"), study.join("south", *of_south), north:
        command.ends()
    assert north.output.count("Take part in this study?") == 1
    os.close(keyboard)
    os.close(terminal)
    assert study.results["classes"] == ["cat", "dog"]
    frames = [study.card(site)["preprocessing"]["frame"] for site in ("north", "south")]
    assert frames == [None, "middle"]

    # After an extension is cut short, the model in the folder is no longer the study's.
    serve = study.serve(*settings, "rounds=2")
    study.join("north", "--allow-plain", STOP_AT="train 2 SIGKILL").ends(KILLED)
    serve.process.terminate()
    serve.process.join()
    north = study.join("north", "--allow-plain", "--wait", "0")
    north.says("Trying again")
    assert "ready" not in north.output
