from types import SimpleNamespace

import pytest

from fednas.errors import FedNASError
from fednas.report.cautions import cautions
from fednas.report.comparison import compare
from fednas.report.paper import paper_accuracy
from fednas.report.tables import comparison_table, summary_table
from fednas.report.trial import Trial
from tests.report.made_up import comparison_of, genotype, make_run, shown
from tests.support import composed


@pytest.fixture
def study(tmp_path):
    runs = []

    def add(*arguments, **keywords):
        runs.append(make_run(tmp_path / str(len(runs)), *arguments, **keywords))
        return runs[-1]

    def only():
        (comparison,) = compare(runs)
        return comparison

    return SimpleNamespace(
        add=add,
        rows=lambda: shown(comparison_table(only())),
        summary=lambda: summary_table(compare(runs)),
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
        study.add(lr=lr, val=val, balanced=(balanced, balanced), select="balanced_accuracy")
    (row,) = study.rows()
    assert (row["lr"], row["Balanced accuracy"]) == ("0.1", "60.00")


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
    assert study.cautions() == (
        "FedAvg + adaptation: on seed 1 at lr=0.3: The run's status is diverged."
    )


def test_a_method_that_only_diverged_keeps_its_row(study):
    study.add("fedavg")
    study.add("maml", val=None)
    assert [(row["Test accuracy"], row["Failure"]) for row in study.rows()] == [
        ("50.00", "–"),
        ("–", "diverged"),
    ]


def test_the_legend_names_the_rows_whose_round_was_not_chosen(study):
    study.add("fedavg")
    study.add("ditto", select="last")
    study.add("maml", val=None, select="last")
    assert "No round was chosen for Ditto: " in study.legend()


def test_a_row_gets_no_mean_from_the_seeds_that_survived(study):
    for seed in (0, 1):
        study.add("fedavg", seed=seed)
        study.add("ditto", seed=seed, val=None if seed else 0.5, test=0.9)
    assert [(row["Test accuracy"], row["Seeds"]) for row in study.rows()] == [
        ("50.00 ± 0.00", "2"),
        ("–", "0"),
    ]


def test_means_are_over_the_seeds_that_all_rows_have(study):
    study.add("fedavg", seed=0, test=0.8)
    study.add("fedavg", seed=1, test=0.2)  # a hard split
    study.add("ditto", seed=0, test=0.7)
    assert [row["Test accuracy"] for row in study.rows()] == ["80.00", "70.00"]
    assert "Ditto lacks seed 1" in study.cautions()


def test_a_run_that_only_retrains_is_tuned_by_its_retraining_lr(study):
    same = {"genotype": "FedNAS_V1", "mode__name": "retrain", "results": {"genotype": genotype(0)}}
    study.add("fednas", retrain__lr=0.2, val=0.5, **same)
    study.add("fednas", retrain__lr=0.4, val=0.6, **same)
    study.add("fednas", retrain__lr=0.4, val=0.6, lr=0.001, **same)
    (row,) = study.rows()
    assert (row["Method"], row["lr"], row["Rounds"]) == ("FedNAS_V1 retrained", "0.4", "20")
    assert row["Seeds"] == "1"
    assert "1, and is not counted" in study.cautions()


def test_a_search_and_its_retraining_are_tuned_together(study):
    for lr, retrain_lr, val in ((0.1, 0.01, 0.5), (0.1, 0.02, 0.7), (0.1, 0.04, 0.6)):
        study.add("fednas", mode__name="global", lr=lr, retrain__lr=retrain_lr, val=val)
    (row,) = study.rows()
    assert (row["lr"], row["Retraining lr"], study.cautions()) == ("0.1", "0.02", "")
    assert (row["Rounds"], row["Retraining rounds"]) == ("5", "20")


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
    study.add("fednas", privacy__name="dp", privacy__noise=2, results={"nominal_epsilon": 3.0})
    study.add("fednas")
    study.add("fednas", mode__name="transfer", retrain__share_weights=True)
    study.add("fednas", mode__name="transfer", retrain__share_weights=False)
    assert study.labels() == [
        [
            "FedNAS (adapted supernet)",
            "FedNAS (adapted supernet), ε = 6.58",
            "FedNAS (adapted supernet), nominal ε = 3",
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
    assert len(rows) == 2
    assert "lacks seed 1" in study.cautions()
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
    config = composed("mode=personalized", *overrides.split())
    count, images = (20, 50_000) if "cifar10" in overrides else (27, 8656)
    trial = Trial.of(make_run(tmp_path, config=config, clients=list(map(str, range(count)))))
    assert paper_accuracy(trial) is None  # with a part of the images
    trial.results["clients"][0]["train"] += images - 2800 * count
    assert paper_accuracy(trial) == figure


DITTOS = [
    {"baseline": "ditto", "lr": lr, "baseline__pull": pull, "val": val, "test": test}
    for lr, pull, val, test in ((0.1, 0.1, 0.7, 0.4), (0.1, 1, 0.6, 0.9), (0.3, 1, 0.5, 0.9))
]


def test_validation_chooses_a_methods_constants_too(tmp_path):
    comparison = comparison_of(tmp_path, *DITTOS, {"baseline": "local"})
    ditto, local = shown(comparison_table(comparison))
    chosen = [
        ditto[name] for name in ("Method", "lr", "Also chosen", "Settings tried", "Test accuracy")
    ]
    assert (chosen, local["Settings tried"]) == (
        ["Ditto", "0.1", "baseline.pull=0.1", "3", "40.00"],
        "1",
    )
    assert "the best baseline.pull, 0.1, is at the edge" in "".join(cautions(comparison))


def test_the_reader_decides_which_keys_are_tuned(tmp_path):
    apart = comparison_of(tmp_path, *DITTOS, apart=("baseline.pull",))
    assert [m.label for m in apart.methods] == [f"Ditto, baseline.pull={x}" for x in (0.1, 1)]
    runs = {"optimizer": "adamw", "val": 0.4}, {"val": 0.6}, {"batch_size": 8, "val": 0.5}
    (row,) = shown(
        comparison_table(comparison_of(tmp_path, *runs, tune=("optimizer", "batch_size")))
    )
    assert (row["Method"], row["Also chosen"]) == (
        "FedAvg + adaptation",
        "batch_size=32, optimizer=sgd",
    )


def test_a_whole_group_can_be_tuned(tmp_path):
    runs = {}, {"model__name": "resnet8", "model___target_": "r", "val": 0.9}
    (row,) = shown(comparison_table(comparison_of(tmp_path, *runs, tune=("model",))))
    assert (row["Model"], row["Also chosen"]) == ("resnet8", "model.name=resnet8")


def test_a_search_comes_before_its_controls(tmp_path):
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
        ("FedAvg + adaptation (proximal)", 2),
    ]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tune": ("pull",)}, "No run has a setting 'pull'"),
        ({"tune": ("seed",)}, "cannot choose seed"),
        ({"tune": ("select",)}, "cannot choose select"),
        ({"against": "FedNAS"}, "does not match exactly one row.*1 Ditto"),
    ],
)
def test_a_bad_option_is_refused(tmp_path, options, cause):
    with pytest.raises(FedNASError, match=cause):
        comparison_of(tmp_path, *DITTOS, **options)


def test_no_epsilon_is_claimed_for_settings_that_validation_chose(study):
    for lr in (0.1, 0.2):
        study.add(lr=lr, results={"epsilon": 4.0, "delta": 1e-5})
    assert study.labels() == [["FedAvg + adaptation, nominal ε = 4"]]
    assert "A nominal ε guarantees nothing" in study.legend()


def test_a_warning_is_repeated_even_from_a_setting_that_lost(study):
    study.add(results={"majority_accuracy": 0.4})
    study.add(lr=1.0, val=0.1, results={"warnings": ["It learned nothing."]})
    assert "on seed 0 at lr=1: It learned nothing." in study.cautions()
    assert "commonest class has a test accuracy of 40.00" in study.legend()


def test_the_same_test_images_are_compared_at_any_size(study):
    for size in (64, 160):
        found = {"data_sha256": f"at {size}", "splits_sha256": f"at {size}"}
        found |= {"test_images_sha256": "same", "image_size": [size, size]}
        study.add(dataset__image_size=size, results=found)
    assert [row["Pixels"] for row in study.rows()] == ["64", "160"]
    assert "of 64 or 160 px" in study.titles()[0]


@pytest.mark.parametrize(
    "other", [{"results": {"test_images_sha256": "other"}}, {"partition__name": "iid"}]
)
def test_other_test_images_or_another_partition_make_another_table(study, other):
    study.add(results={"test_images_sha256": "same"})
    found = {"splits_sha256": "other", "test_images_sha256": "same"} | other.get("results", {})
    study.add("ditto", **other | {"results": found})
    assert len(study.labels()) == 2


@pytest.mark.parametrize(
    ("partition", "clients", "stated", "ending"),
    [
        ("auto", ["0", "1"], {"natural_clients": True}, "2 sites"),
        ("auto", ["0", "1"], {"natural_clients": False}, "2 clients, LDA 0.5"),
        ("auto", ["0", "1"], {}, "2 clients, LDA 0.5"),
        ("auto", ["north", "south"], {}, "2 sites"),
        ("split", ["a-b-1", "a-b-2", "a-c-1", "a-c-2"], {}, "2 sites, split into 4 clients"),
    ],
)
def test_a_title_says_where_the_clients_come_from(study, partition, clients, stated, ending):
    study.add(partition__name=partition, clients=clients, results=stated)
    assert study.titles()[0].endswith(f"personalized: {ending}")


def test_the_summary_has_methods_down_partitions_across_and_the_best_in_bold(study):
    for partition, tests in (("iid", (0.6, 0.7, 0.8)), ("lda", (0.5, 0.4))):
        for (baseline, rounds), test in zip(
            (("fedavg", 5), ("ditto", 5), ("ditto", 9)), tests, strict=False
        ):
            for seed in (0, 1):
                same = {"partition__name": partition, "results": {"splits_sha256": partition}}
                same["partition__alpha"] = 0.5 if partition == "lda" else None
                study.add(baseline, rounds=rounds, seed=seed, test=test + seed / 50, **same)
    assert study.summary().markdown().splitlines()[:5] == [
        "| Method | IID | LDA 0.5 |",
        "| :-- | --: | --: |",
        "| FedAvg + adaptation | 61.00 ± 1.41 | **51.00 ± 1.41** |",
        "| Ditto, rounds=5 | 71.00 ± 1.41 | 41.00 ± 1.41 |",
        "| Ditto, rounds=9 | **81.00 ± 1.41** | – |",
    ]
    latex = study.summary().latex()
    assert r"Ditto, rounds=9 & \textbf{81.00 $\pm$ 1.41} & -- \\" in latex
    assert r"\resizebox{\ifdim\width>\linewidth" in latex
