from types import SimpleNamespace

import pytest

from fednas.config import composed
from fednas.report.cautions import cautions
from fednas.report.comparison import compare
from fednas.report.paper import paper_accuracy
from fednas.report.tables import comparison_table
from fednas.report.trial import Trial
from tests.report.made_up import genotype, make_run


@pytest.fixture
def study(tmp_path):
    runs = []

    def add(*arguments, **keywords):
        runs.append(make_run(tmp_path / str(len(runs)), *arguments, **keywords))
        return runs[-1]

    def only():
        (comparison,) = compare(runs)
        return comparison

    def rows():
        table = comparison_table(only())
        return [dict(zip(table.header, row, strict=True)) for row in table.rows]

    return SimpleNamespace(
        add=add,
        rows=rows,
        labels=lambda: [[method.label for method in each.methods] for each in compare(runs)],
        legend=lambda: comparison_table(only()).legend,
        titles=lambda: [each.title for each in compare(runs)],
        cautions=lambda: "\n".join(cautions(only())),
    )


def test_a_row_is_the_mean_and_sample_deviation_over_seeds(study):
    for seed, test in enumerate((0.7, 0.8, 0.9)):
        study.add(seed=seed, test=test, results={"seconds": 60 * seed, "macs": 999_999})
    assert study.rows() == [
        {
            "Method": "FedAvg + adaptation",
            "Model": "cnn",
            "Rounds": "5",
            "lr": "0.05",
            "Seeds": "3",
            "Test accuracy": "80.00 ± 10.00",
            "Worst tenth": "70.00 ± 10.00",
            "Best round (optimistic)": "81.00 ± 10.00",
            "Parameters": "1.93 M",
            "MACs": "1 M",
            "Time": "0:01:00",
            "Sent": "50 MB",
        }
    ]
    assert study.cautions() == ""


def test_validation_chooses_the_lr_and_test_does_not(study):
    for lr, val, test in ((0.01, 0.5, 0.9), (0.03, 0.7, 0.4), (0.1, 0.7, 0.8)):
        study.add(lr=lr, val=val, test=test)
    (row,) = study.rows()
    assert (row["lr"], row["Test accuracy"]) == ("0.03", "40.00")
    assert "edge" not in study.cautions()


def test_balanced_accuracy_chooses_the_lr_where_it_chose_the_round(study):
    for lr, val, balanced in ((0.01, 0.9, 0.5), (0.1, 0.7, 0.6)):
        scores = {"val_balanced_accuracy": balanced, "test_balanced_accuracy": balanced}
        study.add(lr=lr, val=val, select="balanced_accuracy", results=scores)
    (row,) = study.rows()
    assert (row["lr"], row["Balanced"]) == ("0.1", "60.00")


def test_further_seeds_at_the_best_lr_do_not_change_the_choice(study):
    study.add(lr=0.01, val=0.75)
    study.add(lr=0.1, val=0.8)
    study.add(lr=0.1, val=0.2, seed=1)  # a hard split, on which 0.01 was never tried
    (row,) = study.rows()
    assert (row["lr"], row["Seeds"]) == ("0.1", "2")


def test_an_lr_on_other_seeds_is_named_and_does_not_compete(study):
    study.add(lr=0.01, val=0.5)
    study.add(lr=0.1, val=0.6)
    study.add(lr=0.3, val=0.9, seed=1)
    assert study.rows()[0]["lr"] == "0.1"
    assert "lr=0.3 took no part" in study.cautions()


@pytest.mark.parametrize(("best", "advice"), [(0.01, "smaller"), (0.1, "larger")])
def test_the_edge_of_the_grid_is_pointed_out(study, best, advice):
    for lr in (0.01, 0.03, 0.1):
        study.add(lr=lr, val=0.9 if lr == best else 0.5)
    assert f"lr, {best}, is at the edge of the grid. Try a {advice}" in study.cautions()


def test_an_lr_that_diverged_loses_and_is_named(study):
    for seed in (0, 1):
        study.add(lr=0.01, val=0.4, seed=seed)
        study.add(lr=0.1, val=0.5, seed=seed)
    study.add(lr=0.3, val=0.99)
    study.add(lr=0.3, val=None, seed=1, results={"val_accuracy": 0.99})
    assert study.rows()[0]["lr"] == "0.1"
    assert study.cautions() == "FedAvg + adaptation: lr=0.3 diverged on seed 1 (5)."


def test_a_method_that_only_diverged_keeps_its_row(study):
    study.add("fedavg")
    study.add("maml", val=None)
    assert [row["Test accuracy"] for row in study.rows()] == ["50.00", "diverged"]


def test_the_legend_names_the_rows_whose_round_was_not_chosen(study):
    study.add("fedavg")
    study.add("ditto", select="last")
    study.add("maml", val=None, select="last")
    assert "No round was chosen for Ditto: " in study.legend()


def test_a_mean_without_a_diverged_seed_says_so(study):
    for seed in (0, 1):
        study.add("fedavg", seed=seed)
        study.add("ditto", seed=seed, val=None if seed else 0.5)
    assert "which flatters it" in study.cautions()
    assert "Ditto: its mean lacks seed 1" in study.cautions()


def test_a_run_that_only_retrains_is_tuned_by_its_retraining_lr(study):
    same = {"genotype": "FedNAS_V1", "mode__name": "retrain", "results": {"genotype": genotype(0)}}
    study.add("fednas", retrain__lr=0.2, val=0.5, **same)
    study.add("fednas", retrain__lr=0.4, val=0.6, **same)
    study.add("fednas", retrain__lr=0.4, val=0.6, lr=0.001, **same)
    (row,) = study.rows()
    assert (row["Method"], row["lr"], row["Rounds"]) == ("FedNAS_V1 retrained", "0.4", "20")
    assert row["Seeds"] == "1"
    assert "(retrain.lr=0.4, seed 0), and is not counted" in study.cautions()


def test_a_search_and_its_retraining_are_tuned_together(study):
    for lr, retrain_lr, val in ((0.1, 0.01, 0.5), (0.1, 0.02, 0.7), (0.1, 0.04, 0.6)):
        study.add("fednas", mode__name="global", lr=lr, retrain__lr=retrain_lr, val=val)
    (row,) = study.rows()
    assert (row["lr"], row["Rounds"], study.cautions()) == ("0.1, 0.02", "5 + 20", "")


def test_whatever_else_differs_makes_a_row_with_a_label_of_its_own(study):
    study.add("my_method")
    study.add("fedavg", batch_size=64)
    study.add("fedavg", batch_size=8)
    study.add("fedavg", batch_size=8, model__name="resnet18", model___target_="r")
    study.add("perfedavg", baseline__hessian_free=True)
    study.add("perfedavg", baseline__hessian_free=False)
    study.add("fednas", alpha_lr=0.0)
    study.add("fednas", search__name="partial")
    study.add("fednas", privacy__name="dp", results={"epsilon": 6.583, "delta": 1e-5})
    study.add("fednas")
    study.add("fednas", mode__name="transfer", retrain__share_weights=True)
    study.add("fednas", mode__name="transfer", retrain__share_weights=False)
    assert study.labels() == [
        [
            "FedNAS (adapted supernet)",
            "FedNAS (adapted supernet), ε = 6.58",
            "FedNAS (adapted supernet, partial search)",
            "FedNAS (adapted supernet, α frozen)",
            "FedNAS transfer, each alone",
            "FedNAS transfer, shared weights",
            "FedAvg + adaptation, model=cnn, batch_size=8",
            "FedAvg + adaptation, model=resnet18, batch_size=8",
            "FedAvg + adaptation, model=cnn, batch_size=64",
            "Per-FedAvg",
            "Per-FedAvg (Hessian-free)",
            "my_method",
        ]
    ]


def test_where_a_run_was_carried_out_makes_no_new_row(study):
    study.add(seed=0)
    study.add(seed=1, device="cuda", executor__name="dask", dataset__root="/moved", out="x")
    assert [row["Seeds"] for row in study.rows()] == ["2"]


def test_a_genotype_counts_by_its_content(study):
    for seed, path, cells in ((0, "a/g.json", 1), (1, "b/g.json", 1), (0, "a/g.json", 2)):
        found = {"genotype": genotype(cells)}
        study.add("fednas", seed=seed, mode__name="retrain", genotype=path, results=found)
    rows = study.rows()
    assert sorted(row["Seeds"] for row in rows) == ["1", "2"]
    assert rows[0]["Method"] != rows[1]["Method"]


@pytest.mark.parametrize(
    "others",
    [
        [{"seed": 0}, {"seed": 1, "results": {"splits_sha256": "other"}}],
        [{"seed": 2}],
        [{"mode__name": "global"}],
    ],
)
def test_methods_share_a_table_only_if_their_splits_match_seed_by_seed(study, others):
    study.add("fedavg", seed=0)
    study.add("fedavg", seed=1)
    study.add("ditto", seed=1, rounds=30, model__name="resnet18")
    for changes in others:
        study.add("maml", **changes)
    assert sorted(study.labels()) == [["FedAvg + adaptation", "Ditto"], ["MAML"]]
    assert len(set(study.titles())) == 2


def test_seeds_on_different_data_are_not_averaged(study):
    study.add(seed=0)
    study.add(seed=1, results={"data_sha256": "changed"})
    assert len(study.labels()) == 2


@pytest.mark.parametrize(
    ("overrides", "figure"),
    [
        ("dataset=cifar10", 0.9064),
        ("dataset=cifar10 baseline=ditto lr=0.3 seed=4", 0.88),
        ("dataset=gld23k", 0.5645),
        ("dataset=gld23k baseline=maml", 0.345),
        ("dataset=gld23k baseline=perfedavg", None),
        ("dataset=cifar10 partition=label_skew", None),
        ("dataset=cifar10 rounds=499", None),
        ("dataset=cifar10 alpha_lr=0", None),
        ("dataset=cifar10 privacy.local_alpha=true", None),
        ("dataset=cifar10 baseline=fedavg model=cnn", None),
        ("dataset=cifar10 privacy=dp privacy.noise=1", None),
    ],
)
def test_the_papers_figure_is_shown_only_in_its_setting(tmp_path, overrides, figure):
    config = composed(["mode=personalized", *overrides.split()])
    count, images = (20, 50_000) if "cifar10" in overrides else (27, 8656)
    trial = Trial.of(make_run(tmp_path, config=config, clients=list(map(str, range(count)))))
    assert paper_accuracy(trial) is None  # with a part of the images
    trial.results["clients"][0]["train"] += images - 100 * count
    assert paper_accuracy(trial) == figure
