"""Tuning, paired differences and equal costs."""

import numpy as np
import pytest
from scipy import stats

from fednas.cli import main
from fednas.errors import FedNASError
from fednas.report import costs, sites
from fednas.report.cautions import cautions
from fednas.report.comparison import compare
from fednas.report.differences import differences, margin
from fednas.report.options import ReportOptions
from fednas.report.tables import comparison_table
from fednas.store.files import read_csv, write_csv
from tests.report.made_up import make_run


def comparison_of(folder, *runs, **options):
    stored = [make_run(folder / str(at), **run) for at, run in enumerate(runs)]
    (comparison,) = compare(stored, ReportOptions(**options))
    return comparison


def cells(table):
    return [dict(zip(table.header, row, strict=True)) for row in table.rows]


def scoring(*accuracies, **run):
    clients = [
        {"id": str(at), "train": 70, "val": 10, "test": 20, "test_accuracy": each}
        for at, each in enumerate(accuracies)
    ]
    return {"results": {"clients": clients}, "test": float(np.mean(accuracies))} | run


DITTOS = [
    {"baseline": "ditto", "lr": lr, "baseline__pull": pull, "val": val, "test": test}
    for lr, pull, val, test in ((0.1, 0.1, 0.7, 0.4), (0.1, 1, 0.6, 0.9), (0.3, 1, 0.5, 0.9))
]


def test_validation_chooses_a_methods_constants_too(tmp_path):
    comparison = comparison_of(tmp_path, *DITTOS, {"baseline": "local"})
    ditto, local = cells(comparison_table(comparison))
    chosen = [ditto[name] for name in ("Method", "lr", "Also chosen", "Tried", "Test accuracy")]
    assert (chosen, local["Tried"]) == (["Ditto", "0.1", "baseline.pull=0.1", "3", "40.00"], "1")
    said = "\n".join(cautions(comparison))
    assert "the best baseline.pull, 0.1, is at the edge" in said
    assert "Ditto chose among 3 settings, and these among fewer: Local (1)" in said


def test_the_reader_decides_which_keys_are_tuned(tmp_path):
    apart = comparison_of(tmp_path, *DITTOS, apart=("baseline.pull",))
    assert [m.label for m in apart.methods] == [f"Ditto, baseline.pull={x}" for x in (0.1, 1)]
    runs = {"optimizer": "adamw", "val": 0.4}, {"val": 0.6}, {"batch_size": 8, "val": 0.5}
    (row,) = cells(
        comparison_table(comparison_of(tmp_path, *runs, tune=("optimizer", "batch_size")))
    )
    assert (row["Method"], row["Also chosen"]) == (
        "FedAvg + adaptation",
        "batch_size=32, optimizer=sgd",
    )


def test_a_whole_group_can_be_tuned(tmp_path):
    runs = {}, {"model__name": "resnet8", "model___target_": "r", "val": 0.9}
    (row,) = cells(comparison_table(comparison_of(tmp_path, *runs, tune=("model",))))
    assert (row["Model"], row["Also chosen"]) == ("resnet8", "model.name=resnet8")


def test_a_search_comes_before_its_controls_and_labels_leave_out_what_all_share(tmp_path):
    runs = (
        {"baseline": "fednas", "optimizer": "adamw", "search__pick": pick}
        for pick in ("largest", "best")
    )
    comparison = comparison_of(tmp_path, *runs)
    assert comparison.reference.label == "FedNAS (adapted supernet)"


def test_a_constant_at_0_is_another_method(tmp_path):
    runs = [{"proximal": 0.0}, {"proximal": 0.01}, {"proximal": 0.1, "val": 0.9}]
    runs += [{"baseline": "fednas", "alpha_lr": rate} for rate in (0.0, 0.01, 0.1)]
    assert [(m.label, len(m.grid)) for m in comparison_of(tmp_path, *runs).methods] == [
        ("FedNAS (adapted supernet)", 2),
        ("FedNAS (adapted supernet, α frozen)", 1),
        ("FedAvg + adaptation", 1),
        ("FedAvg + adaptation (proximal=0.1)", 2),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tune": ("pull",)}, "No run has a setting 'pull'"),
        ({"tune": ("seed",)}, "cannot choose seed"),
        ({"against": "FedNAS"}, "names no one row.*1 Ditto"),
    ],
)
def test_a_bad_option_is_refused(tmp_path, options, cause):
    with pytest.raises(FedNASError, match=cause):
        comparison_of(tmp_path, *DITTOS, **options)


def test_global_models_get_students_paired_interval(tmp_path):
    ours, theirs = [0.5, 0.7, 0.6], [0.61, 0.8, 0.72]
    runs = [
        {"baseline": name, "mode__name": "global", "seed": seed, "test": test}
        for name, tests in (("fedavg", ours), ("scaffold", theirs))
        for seed, test in enumerate(tests)
    ]
    (found,) = differences(comparison_of(tmp_path, *runs))
    ends = found.mean - found.margin, found.mean + found.margin
    assert ends == pytest.approx(stats.ttest_rel(theirs, ours).confidence_interval())
    assert (found.verdict, found.wins) == ("higher", 3)
    (turned,) = differences(comparison_of(tmp_path, *runs, against="scaf"))
    assert (turned.mean, turned.verdict) == (pytest.approx(-found.mean), "lower")
    (alone,) = differences(comparison_of(tmp_path, runs[0], runs[3]))
    assert alone.verdict == "one seed cannot tell"


def test_a_lead_on_every_seed_that_rests_on_one_client_is_noise(tmp_path):
    runs = [scoring(0.5, 0.5, 0.5, 0.5, seed=seed) for seed in range(3)]
    runs += [scoring(0.9, 0.49, 0.5, 0.51, seed=seed, baseline="ditto") for seed in range(3)]
    (found,) = differences(comparison_of(tmp_path, *runs))
    assert (found.mean, found.wins, found.verdict) == (pytest.approx(0.1), 3, "within the noise")


@pytest.mark.parametrize(("of_seeds", "of_clients"), [(1, 0), (0, 1), (1, 2), (0, 0)])
def test_the_interval_holds_the_truth_19_times_in_20(of_seeds, of_clients):
    rng, misses = np.random.default_rng(0), 0
    for _ in range(300):
        noise = of_seeds * rng.normal(size=(3, 1)) + of_clients * rng.normal(size=8)
        noise = noise + 0.3 * rng.normal(size=(3, 8))
        misses += abs(noise.mean()) > margin([dict(enumerate(seed)) for seed in noise])
    assert misses <= stats.binom.ppf(0.99, 300, 0.05)


def test_at_equal_cost_a_row_has_the_round_that_validation_had_chosen_by_then(tmp_path):
    runs = (
        {"results": {"seconds": 35.0}},
        {"baseline": "ditto"},
        {"baseline": "maml", "eval_every": 5},
    )
    comparison = comparison_of(tmp_path, *runs)
    scores = (0.2, 0.3), (0.6, 0.4), (0.5, 0.8), (0.9, 0.9), (0.9, 0.9)
    rows = (["train", at, 10**8, 0, *each] for at, each in enumerate(scores, 1))
    header = ["phase", "round", "bytes_up", "bytes_down", "val_accuracy", "test_accuracy"]
    write_csv(tmp_path / "1/metrics.csv", [header, *rows])
    times = [["phase", "round", "seconds"], *(["train", round, 10] for round in range(1, 6))]
    write_csv(tmp_path / "1/times.csv", times)
    fedavg, ditto, maml = cells(*costs.tables(comparison))
    assert (fedavg["Within its time"], fedavg["Time used"]) == ("50.00", "0:00:35")
    assert (ditto["Within its time"], ditto["Time used"]) == ("40.00", "0:00:30")
    assert (ditto["Within its bytes"], maml["Within its time"]) == ("–", "–")
    assert "Within its compute" not in fedavg


def test_a_row_that_had_far_more_time_is_named(tmp_path):
    comparison = comparison_of(tmp_path, {"results": {"seconds": 500}}, {"baseline": "ditto"})
    assert "over 3 times as long as these, which might do better" in cautions(comparison)[0]


def test_a_run_that_learned_nothing_is_named_even_if_it_lost_and_stored_no_warning(tmp_path):
    trivial = {"majority_accuracy": 0.4}
    runs = {"results": trivial}, {"results": trivial, "lr": 1.0, "val": 0.1, "test": 0.3}
    comparison = comparison_of(tmp_path, *runs)
    assert "on seed 0 at lr=1: The model does no better than naming" in cautions(comparison)[-1]
    last = cells(comparison_table(comparison))[-1]
    assert (last["Method"], last["Test accuracy"]) == ("Naming the commonest class", "40.00")


def test_titles_and_captions_state_the_images(tmp_path, monkeypatch):
    monkeypatch.setattr("fednas.report.page.charts_of", lambda _: ())
    for baseline in ("fedavg", "ditto"):
        make_run(tmp_path / baseline, baseline, dataset__name="cifar10", dataset__image_size=16)
    assert main(["report", str(tmp_path), "--against", "2"]) == 0
    for name in ("comparison", "differences", "clients"):
        latex = (tmp_path / f"tables/{name}.tex").read_text(encoding="utf-8")
        (caption,) = (line for line in latex.splitlines() if "FedNASCaption" in line)
        assert "CIFAR-10 (210 training images of 16 px)" in caption
    assert read_csv(tmp_path / "tables/differences.csv")[1][0] == "FedAvg + adaptation"


def test_each_site_has_its_recall_and_unseen_ones_are_apart(tmp_path):
    site = {"val_accuracy": 0.1, "val_balanced_accuracy": 0.2, "test_accuracy": 0.7, "auroc": None}
    site |= {"test_balanced_accuracy": 0.375, "calibration": [[5, 0.9, 0.6]]}
    site |= {"confusion": [[0, 0, 3], [0, 1, 1], [1, 2, 1]]}
    found = {"sites": [site | {"id": "a", "unseen": False}, site | {"id": "b", "unseen": True}]}
    run = {"results": found | {"val_balanced_accuracy": 0.2}, "select": "balanced_accuracy"}
    tables = {table.name: table.rows for table in sites.tables(comparison_of(tmp_path, run))}
    assert tables["site-scores"][0][1:] == ["a", "5", "20.00", "70.00", "37.50", "–", "30.00"]
    assert [row[1:] for row in tables["unseen-recall"]] == [
        ["b", "cat", "dog", "4", "75.00"],
        ["b", "dog", "(not a number)", "1", "0.00"],
    ]
