"""What a real site keeps to itself: the common head, and the evaluation of its model."""

import numpy as np
import pytest

import fednas
from tests.backbones import ONE
from tests.inference.test_evaluating import assert_as_reported, read_predictions
from tests.study.studies import QUIET


def test_the_common_head_and_the_evaluation_are_right_and_stay_at_the_sites(study, backbones):
    _, _, size, weights, *_ = backbones
    north, south = study.folder / "north", study.folder / "south"
    south.mkdir()
    (south / "predictions.csv").write_text("mine")
    settings = "experiment=sites", size, weights, *ONE, *QUIET, "rounds=0"
    serve = study.serve(*settings)
    preview = study.command("join", study.kits / "north", "--preview").ends()
    assert "rotated by a secret that only the sites share" in " ".join(preview.split())
    assert not north.exists()
    commands = [
        serve,
        study.join("north", weights, "--keep-messages"),
        study.join("south", weights),
    ]
    *_, refusal = (command.ends() for command in commands)
    assert_as_reported(north, study.results["sites"][0], study.results["classes"])
    assert "gain_accuracy_low" in study.results["clients"][0]
    assert (north / "report.html").is_file()

    elsewhere = [*north.glob("sent/*"), *(study.folder / "run").rglob("*.*")]
    content = b"".join(path.read_bytes() for path in elsewhere if path.is_file())
    for row in read_predictions(north):
        assert row["path"].encode() not in content
        assert row["p_tumour"].encode() not in content or len(row["p_tumour"]) < 8

    # South's own file was in the way. It gets its evaluation later, without the coordinator.
    assert "Move that file" in " ".join(refusal.split())
    assert (south / "predictions.csv").read_text() == "mine"
    (south / "predictions.csv").unlink()
    study.join("south", weights, "--wait=0").ends()
    assert_as_reported(south, study.results["sites"][1], study.results["classes"])

    # The sites have turned the common head back, which the coordinator cannot.
    images = sorted(study.scans.glob("north/*/*.png"))
    at_north, at_south = (
        fednas.load_model(site / "common").probabilities(images) for site in (north, south)
    )
    np.testing.assert_array_equal(at_north, at_south)
    study.simulated(*settings, "secure_aggregation=false")
    plain = fednas.load_model(study.folder / "simulated")
    np.testing.assert_allclose(at_north, plain.probabilities(images), atol=0.02)
    with pytest.raises(fednas.FedNASError, match="hold its models"):
        fednas.load_model(study.folder / "run")
