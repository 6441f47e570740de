"""A real site evaluates its model at home, and sends nothing of that."""

from tests.backbones import ONE
from tests.inference.test_evaluating import assert_as_reported, read_predictions
from tests.study.studies import QUIET


def test_a_sites_files_give_its_reported_figures_and_stay_with_it(study, backbones):
    _, _, size, weights, *_ = backbones
    north, south = study.folder / "north", study.folder / "south"
    south.mkdir()
    (south / "predictions.csv").write_text("mine")
    commands = [
        study.serve("experiment=sites", size, weights, *ONE, *QUIET, "rounds=0"),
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
