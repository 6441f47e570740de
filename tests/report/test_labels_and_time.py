"""What rows are called, and which clock compares them."""

import pytest

from fednas.config import composed
from fednas.report import costs
from fednas.report.comparison import compare
from fednas.report.discovery import find_runs
from fednas.report.tables import comparison_table
from fednas.store.files import write_csv
from fednas.store.identity import folder_name
from tests.report.made_up import comparison_of


def labels(comparison):
    return [method.label for method in comparison.methods]


def test_methods_print_under_their_papers_names(tmp_path):
    runs = [{"baseline": name} for name in ("feddbe", "fedala", "fedproto", "fedrod", "fedbabu")]
    runs += [{"baseline": "fedper", "adapt_epochs": 0}, {"baseline": "fedprox", "proximal": 0.01}]
    assert labels(comparison_of(tmp_path, *runs)) == [
        *("FedProx + adaptation", "FedPer", "FedBABU", "FedRoD", "FedProto", "FedALA", "FedDBE")
    ]


def test_a_label_names_the_row_stays_text_and_changes_no_run(tmp_path):
    text = "Ours, 50% [a_b] ${x}"
    labelled = composed([f"label={text}"])
    assert labelled["label"] == text
    assert folder_name(labelled) == folder_name(composed([]))

    comparison = comparison_of(tmp_path, {"seed": 0}, {"seed": 1, "label": text})
    assert labels(comparison) == [text]
    assert r"Ours, 50\% " in comparison_table(comparison).latex()


@pytest.mark.parametrize(
    ("of_second", "measure", "score"),
    [
        ({"device": "cpu", "cpu_seconds": 50.0}, "cpu_seconds", 0.3),
        ({"device": "cuda", "cpu_seconds": 50.0}, "seconds", 0.5),
        ({}, "seconds", 0.5),
    ],
)
def test_equal_time_is_cpu_time_where_all_rows_have_it_on_a_cpu(
    tmp_path, of_second, measure, score
):
    """The first run waited for a core, so by the wall clock the second has time to finish."""
    first = {"results": {"device": "cpu", "seconds": 90.0, "cpu_seconds": 35.0}}
    second = {"baseline": "ditto", "results": {"seconds": 50.0} | of_second}
    for number, cpu_seconds in enumerate((7, 10)):
        rows = (["train", round, 10, cpu_seconds] for round in range(1, 6))
        (tmp_path / str(number)).mkdir()
        header = ["phase", "round", "seconds", "cpu_seconds"]
        write_csv(tmp_path / str(number) / "times.csv", [header, *rows])
    comparison_of(tmp_path, first, second)
    scores = (["train", round, round / 10, round / 10] for round in range(1, 6))
    header = ["phase", "round", "val_accuracy", "test_accuracy"]
    write_csv(tmp_path / "1/metrics.csv", [header, *scores])
    _, ditto = costs.table(*compare(find_runs([tmp_path]).runs)).records
    assert ditto[f"test_accuracy_within_{measure}"] == pytest.approx(score)
