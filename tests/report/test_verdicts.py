"""Paired differences, their verdicts, and scores at equal cost."""

import pytest

from fednas.cli import main
from fednas.report import costs, differences
from fednas.report.comparison import compare
from fednas.report.discovery import find_runs
from fednas.report.tables import comparison_table, summary_table
from fednas.store.files import read_csv, write_csv
from tests.report.made_up import client, comparison_of, make_run, scoring, shown


def seeds_of(baseline, *clients, seeds=3, **run):
    same = {"baseline": baseline, "results": scoring(*clients)} | run
    return [same | {"seed": seed} for seed in range(seeds)]


def records(folder, *runs, **options):
    return differences.table(comparison_of(folder, *runs, **options)).records


@pytest.mark.parametrize("mode", ["personalized", "global"])
def test_always_saying_healthy_loses_where_balanced_accuracy_selects(tmp_path, mode):
    def method(baseline, *recalls):
        runs = seeds_of(
            baseline, client("a", *recalls), mode__name=mode, select="balanced_accuracy"
        )
        for run in runs:
            run["results"]["confusion"] = run["results"]["clients"][0]["confusion"]
        return runs

    comparison = comparison_of(tmp_path, *method("fedavg", 0.6, 1), *method("ditto", 1, 0))
    (found,) = differences.table(comparison).records
    assert (found["difference"], found["verdict"]) == (pytest.approx(0.5 - 0.8), "lower")
    useful, idle = shown(comparison_table(comparison))
    assert (useful["Test accuracy"], idle["Test accuracy"]) == ("64.00 ± 0.00", "90.00 ± 0.00")
    assert summary_table([comparison]).bold == {(0, "Digits")}
    assert costs.table(comparison).records[1]["test_balanced_accuracy_within_bytes"] == 0.5


@pytest.mark.parametrize("mode", ["personalized", "global"])
def test_one_seed_gives_no_verdict_however_large_the_gap(tmp_path, mode):
    runs = {"test": 0.1}, {"baseline": "ditto", "test": 0.9}
    (found,) = records(tmp_path, *(run | {"mode__name": mode} for run in runs))
    assert (found["verdict"], found["low"], found["high"]) == ("one seed cannot tell", None, None)


def test_the_reference_can_be_turned_round(tmp_path):
    runs = seeds_of("fedavg", client("a", 0.5, 0.5)) + seeds_of("ditto", client("a", 0.6, 0.6))
    (found,), (turned,) = records(tmp_path, *runs), records(tmp_path, *runs, against="dit")
    assert (found["verdict"], found["seeds_higher"], turned["verdict"]) == ("higher", 3, "lower")
    # Two independent shares of 1,000 images, on which more seeds shed no more light.
    half = 1.96 * (0.5 * 0.5 / 1000 + 0.6 * 0.4 / 1000) ** 0.5
    assert (found["low"], turned["low"]) == pytest.approx((0.1 - half, -0.1 - half), abs=1e-4)


@pytest.mark.parametrize(
    ("partition", "verdict"), [("natural", "higher"), ("split", "within the noise")]
)
def test_a_lead_that_rests_on_one_of_two_sites_is_noise(tmp_path, partition, verdict):
    names = [f"{site}-{part}" for site in ("north", "south") for part in range(1, 6)]
    level = [client(name, 0.5, 0.5) for name in names]
    ahead = [client(name, 0.8, 0.8) for name in names[:5]] + level[5:]
    same = {"partition__name": partition}
    (found,) = records(
        tmp_path, *seeds_of("fedavg", *level, **same), *seeds_of("ditto", *ahead, **same)
    )
    assert (found["difference"], found["verdict"]) == (pytest.approx(0.15), verdict)


def test_a_client_that_did_not_answer_is_left_out_of_both_sides(tmp_path):
    silent = {"id": "hard", "train": 700, "val": 100, "test": 1000}
    runs = seeds_of("fedavg", client("easy", 0.9, 0.9), client("hard", 0.1, 0.1))
    (found,) = records(tmp_path, *runs, *seeds_of("ditto", client("easy", 0.9, 0.9), silent))
    assert (found["difference"], found["verdict"]) == (0, "within the noise")


def test_a_narrow_lead_is_no_verdict_among_many_rows(tmp_path):
    def row(baseline, recall):
        return seeds_of(baseline, client("a", recall, recall), seeds=2)

    runs = row("fedavg", 0.5) + row("ditto", 0.55)  # 2.2 standard errors
    assert records(tmp_path, *runs)[0]["verdict"] == "higher"
    more = row("maml", 0.5) + row("local", 0.3)
    assert [each["verdict"] for each in records(tmp_path, *runs, *more)] == [
        "may be chance among 3 rows",
        "within the noise",
        "lower",
    ]


@pytest.mark.parametrize(
    ("recall", "verdict"), [(0.3, "unequal tuning cannot tell"), (0.7, "higher")]
)
def test_a_row_that_was_tuned_less_can_win_but_not_lose(tmp_path, recall, verdict):
    runs = seeds_of("fedavg", client("a", 0.5, 0.5)) + seeds_of(
        "ditto", client("a", recall, recall)
    )
    assert records(tmp_path, *runs, {"lr": 1.0, "val": 0.1})[0]["verdict"] == verdict


def test_without_counts_of_the_test_images_there_is_no_verdict(tmp_path):
    same = {"select": "balanced_accuracy"}
    runs = [same | {"baseline": name, "seed": n} for name in ("fedavg", "ditto") for n in (0, 1)]
    assert records(tmp_path, *runs)[0]["verdict"] == "the test images were not counted"


def test_at_equal_cost_a_row_has_the_round_that_validation_had_chosen_by_then(tmp_path):
    runs = (
        {"results": {"seconds": 35.0}},
        {"baseline": "ditto"},
        {"baseline": "maml", "eval_every": 5},
    )
    for at, run in enumerate(runs):
        make_run(tmp_path / str(at), **run)
    scores = (0.2, 0.3), (0.6, 0.4), (0.5, 0.8), (0.9, 0.9), (0.9, 0.9)
    rows = (["train", at, 10**8, 0, *each] for at, each in enumerate(scores, 1))
    header = ["phase", "round", "bytes_up", "bytes_down", "val_accuracy", "test_accuracy"]
    write_csv(tmp_path / "1/metrics.csv", [header, *rows])
    times = [["phase", "round", "seconds"], *(["train", round, 10] for round in range(1, 6))]
    write_csv(tmp_path / "1/times.csv", times)
    fedavg, ditto, maml = costs.table(*compare(find_runs([tmp_path]).runs)).records
    assert (fedavg["test_accuracy_within_seconds"], fedavg["seconds"]) == (0.5, 35)
    assert (ditto["test_accuracy_within_seconds"], ditto["seconds"]) == (0.4, 30)
    assert ditto["test_accuracy_within_bytes"] is maml["test_accuracy_within_seconds"] is None
    assert "macs" not in fedavg


def test_captions_state_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("fednas.report.page.charts_of", lambda _: ())
    for baseline in ("fedavg", "ditto"):
        make_run(tmp_path / baseline, baseline, dataset__name="cifar10", dataset__image_size=16)
    assert main(["report", str(tmp_path), "--against", "2"]) == 0
    for name in ("comparison", "differences", "clients", "summary"):
        latex = (tmp_path / f"tables/{name}.tex").read_text(encoding="utf-8")
        (caption,) = (line for line in latex.splitlines() if "FedNASCaption" in line)
        assert "CIFAR-10 (2,100 training images of 16 px)" in caption
    assert read_csv(tmp_path / "tables/differences.csv")[1][0] == "FedAvg + adaptation"


def test_the_test_images_of_several_clients_count_as_one_larger_sample(tmp_path):
    def method(baseline, recall):
        return seeds_of(baseline, *(client(name, recall, recall) for name in "abcd"), seeds=2)

    (found,) = records(tmp_path, *method("fedavg", 0.5), *method("ditto", 0.6))
    half = 1.96 * (0.5 * 0.5 / 4000 + 0.6 * 0.4 / 4000) ** 0.5
    assert (found["low"], found["high"]) == pytest.approx((0.1 - half, 0.1 + half), abs=1e-4)
