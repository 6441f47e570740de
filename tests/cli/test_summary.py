"""The terminal's summary and the report give each figure one name and one value."""

import re

import pytest

from fednas.cli.summary import conclude
from fednas.report import details, sites
from fednas.report.comparison import compare
from fednas.report.tables import comparison_table
from fednas.store.migrate import FORMAT
from tests.report.made_up import client, make_run, scoring, shown

GAIN = "Gain from joining (95% interval)"
POOLED = {"format": FORMAT, "auroc": 0.9, "majority_accuracy": 0.9, "natural_clients": True}


def site(name, *recalls, interval=None, **facts):
    """Its interval of plain accuracy is far from any that the tests give for the balanced one."""
    facts |= {"alone_test_accuracy": 0.5, "alone_test_balanced_accuracy": 0.6}
    if interval:
        facts |= {"gain_accuracy_low": 0.21, "gain_accuracy_high": 0.49}
        facts["gain_balanced_accuracy_low"], facts["gain_balanced_accuracy_high"] = interval
    return client(name, *recalls, **facts)


def study(folder, *clients, results=None, select="balanced_accuracy", **settings):
    rows = [{"id": each["id"], "test_images": each["test"]} for each in clients]
    results = scoring(*clients, sites=rows) | POOLED | (results or {})
    return make_run(folder, select=select, results=results, **settings)


@pytest.fixture
def printed(capsys):
    """Gives the cells of each line of a run's summary, by the line's first cell."""

    def printed(run):
        assert conclude(run) == 0
        lines = (re.split(r"\s{2,}", line) for line in capsys.readouterr().out.splitlines())
        return {label: cells for label, *cells in lines}

    return printed


@pytest.mark.parametrize(
    ("recall", "interval", "text"),
    [
        (0.7, (0.02, 0.17), "+10.00 (+2.00 to +17.00)"),
        (0.7, (-0.02, 0.17), "+10.00 (−2.00 to +17.00), no clear difference"),
        (0.7, (0.0, 0.17), "+10.00 (+0.00 to +17.00), no clear difference"),
        (0.5, (-0.17, 0.0), "−10.00 (−17.00 to +0.00), no clear difference"),
        (0.5, (-0.17, -0.02), "−10.00 (−17.00 to −2.00)"),
        (0.85, None, "cannot tell: no interval"),
    ],
)
def test_a_gain_never_stands_without_its_interval(tmp_path, printed, recall, interval, text):
    run = study(tmp_path, site("north", recall, recall, interval=interval))
    lines = printed(run)
    assert lines["Site"] == ["Balanced accuracy", "Alone (balanced)", GAIN]
    assert lines["north"] == [f"{recall:.2%}", "60.00%", text]
    table = sites.networks_table(*compare([run]))
    assert shown(table)[0][GAIN] == text
    (record,) = table.records
    assert (record["gain_low"], record["gain_high"]) == (interval or (None, None))


def test_the_interval_is_that_of_the_measure_that_selects(tmp_path, printed):
    run = study(tmp_path, site("north", 0.9, 0.4, interval=(-0.1, 0.2)), select="accuracy")
    lines = printed(run)
    assert lines["Site"] == ["Test accuracy", "Alone", GAIN]
    assert lines["north"] == ["85.00%", "50.00%", "+35.00 (+21.00 to +49.00)"]


def test_sites_that_never_joined_have_no_gain(tmp_path, printed):
    run = study(tmp_path, site("north", 0.6, 0.6, interval=(-0.1, 0.1)), baseline="local")
    assert "north" not in printed(run)
    assert GAIN not in shown(sites.networks_table(*compare([run])))[0]


@pytest.mark.parametrize(
    ("intervals", "natural", "count"),
    [
        ([(0.02, 0.2), (-0.1, 0.2), (0.01, 0.2)], True, "better on 2 of 3"),
        ([(0.02, 0.2), (-0.2, -0.1), None], True, "better on 1, worse on 1 of 2"),
        ([(-0.02, 0.2), (-0.1, 0.2)], True, "none of 2"),
        ([(0.02, 0.2)], True, None),
        ([(0.02, 0.2), (0.02, 0.2)], False, None),  # each seed has other clients
    ],
)
def test_seeds_are_counted_and_never_narrow_a_sites_interval(tmp_path, intervals, natural, count):
    runs = [
        study(
            tmp_path / str(seed),
            site("north", 0.7, 0.7, interval=interval),
            seed=seed,
            results={"natural_clients": natural},
        )
        for seed, interval in enumerate(intervals)
    ]
    table = sites.networks_table(*compare(runs))
    assert (table.records[0]["gain_low"], table.records[0]["gain_high"]) == intervals[0]
    assert shown(table)[0].get("Seeds with a clear difference") == count


@pytest.mark.parametrize(
    ("select", "suffix", "worst", "unseen"),
    [("accuracy", "", "60.00", "30.00"), ("balanced_accuracy", " (balanced)", "55.00", "20.00")],
)
def test_a_name_has_one_value_in_the_summary_and_the_report(
    tmp_path, printed, select, suffix, worst, unseen
):
    clients = client("north", 0.9, 0.2), client("south", 0.6, 0.6), client("east", 0.1, 0.1)
    clients[2]["unseen"] = True
    results = {"unseen_test_accuracy": 0.3, "unseen_test_balanced_accuracy": 0.2}
    results |= {"test_worst_tenth": 0.6, "scoring_bytes_down": 7 * 10**6}
    run = study(tmp_path, *clients, results=results, select=select)
    lines, (comparison,) = printed(run), compare([run])
    (row,) = shown(comparison_table(comparison))
    expected = {"Test accuracy": "71.50", f"Worst tenth{suffix}": worst}
    expected[f"Unseen clients{suffix}"] = unseen
    if suffix:
        expected["Balanced accuracy"] = "57.50"
    for name, value in expected.items():
        assert (lines[name][0].partition("%")[0], row[name]) == (value, value)
    assert sum(name.startswith("Worst tenth") for name in lines) == 1
    assert row["Sent"] == "50 MB"
    assert lines["Cost"][0].endswith(", 50 MB sent, and 7 MB more for scoring")

    marked = ["north", "south", "east (unseen)"]
    assert set(marked) <= lines.keys()
    assert [row["Site"] for row in shown(sites.networks_table(comparison))] == marked
    assert [row["Client"] for row in shown(details.tables(comparison)[1])] == marked


@pytest.mark.parametrize(
    ("selected", "kept", "name", "round_line", "round_cell"),
    [
        (0, "head", "none", None, "no fine-tuning"),
        (1, "lora", "lora", ["1 of the 2 that ran"], "1"),
    ],
)
def test_round_0_is_called_no_fine_tuning(
    tmp_path, printed, selected, kept, name, round_line, round_cell
):
    results = {"selected_round": selected, "rounds": 2, "tuning_kept": kept}
    run = study(tmp_path, client("north", 0.9, 0.2), results=results)
    lines, (comparison,) = printed(run), compare([run])
    assert lines["Fine-tuning kept"][0].partition(":")[0] == name
    assert lines.get("Selected round") == round_line
    assert shown(comparison_table(comparison))[0]["Fine-tuning kept"] == name
    assert shown(details.tables(comparison)[-1])[0]["Selected round"] == round_cell
