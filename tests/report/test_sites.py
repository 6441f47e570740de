from fednas.report import budgets, sites
from fednas.report.comparison import compare
from fednas.report.tables import comparison_table
from tests.report.made_up import client, comparison_of, make_sites_run, scoring, shown


def test_a_site_has_its_network_costs_score_and_score_alone(tmp_path):
    (comparison,) = compare([make_sites_run(tmp_path)])
    phone, _, silent = shown(sites.networks_table(comparison))
    assert phone == {
        "Site": "phone",
        "Network": "mobilenetv3_small_100.lamb_in1k at 160 px",
        "Balanced accuracy": "80.00",
        "Alone (balanced)": "65.00",
        "Gain from joining (95% interval)": "cannot tell: no interval",
        "Test images": "1,000",
        "MACs": "29 M",
        "Parameters": "1.5 M",
        "Size (MB)": "6.1",
        "Latency (ms)": "3.2",
        "Budget": "8 MB, 5 ms",
        "Note": "–",
    }
    assert (silent["Balanced accuracy"], silent["MACs"], silent["Note"]) == ("–", "–", "no score")
    (row,) = shown(comparison_table(comparison))
    assert (row["Alone (balanced)"], row["Worst tenth (balanced)"]) == ("65.00", "75.00")
    assert row["Fine-tuning kept"] == "none"


def test_a_method_without_budgets_is_scored_on_each_budgets_clients(tmp_path):
    limited = (
        client("a", 0.5, 0.5, budget_macs=10, macs=9),
        client("b", 0.7, 0.7, budget_macs=20, macs=18),
    )
    free = client("a", 0.6, 0.6), client("b", 0.9, 0.9)
    runs = (
        {"baseline": "fednas", "results": scoring(*limited)},
        {"results": scoring(*free, macs=99)},
    )
    records = budgets.table(comparison_of(tmp_path, *runs)).records
    assert [(each["budget_macs"], each["macs"], each["test_accuracy"]) for each in records] == [
        (10, 9, 0.5),
        (20, 18, 0.7),
        (10, 99, 0.6),
        (20, 99, 0.9),
    ]


def test_each_site_has_its_recall_and_unseen_ones_are_apart(tmp_path):
    site = {"val_accuracy": 0.1, "val_balanced_accuracy": 0.2, "test_accuracy": 0.7, "auroc": None}
    site |= {"test_balanced_accuracy": 0.375, "calibration": [[5, 0.9, 0.6]]}
    site |= {"confusion": [[0, 0, 3], [0, 1, 1], [1, 2, 1]]}
    found = {"sites": [site | {"id": "a", "unseen": False}, site | {"id": "b", "unseen": True}]}
    run = {"results": found, "select": "balanced_accuracy", "mode__name": "global"}
    tables = {table.name: table.rows()[1:] for table in sites.tables(comparison_of(tmp_path, run))}
    assert tables["site-scores"][0][1:-1] == ["a", "5", "20.00", "70.00", "37.50", "30.00"]
    assert [row[1:] for row in tables["unseen-recall"]] == [
        ["b", "cat", "dog", "4", "75.00"],
        ["b", "dog", "(not a number)", "1", "0.00"],
    ]


def test_a_budgets_mean_omits_unseen_clients_as_the_runs_score_does(tmp_path):
    seen = client("a", 0.8, 0.8, budget_macs=10)
    unseen = client("b", 0.2, 0.2, budget_macs=10, unseen=True)
    (record,) = budgets.table(comparison_of(tmp_path, {"results": scoring(seen, unseen)})).records
    assert record["test_accuracy"] == 0.8
