import csv

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fednas.errors import FedNASError
from fednas.store.files import read_csv, write_csv, write_json
from fednas.store.stored import StoredRun
from fednas.store.tables import MetricsFile

NAMES = st.text("=+-@'\",\t\r\n a1α", max_size=5)


@given(st.lists(st.lists(NAMES, min_size=2, max_size=2), max_size=3))
def test_any_names_come_back_from_a_table_and_none_is_a_formula(tmp_path, rows):
    path = tmp_path / "table.csv"
    write_csv(path, rows)
    assert read_csv(path) == rows
    with path.open(encoding="utf-8", newline="") as file:
        cells = [cell for row in csv.reader(file) for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(FedNASError, match=r"Cannot write .*results\.json"):
        write_json(tmp_path / "file" / "results.json", {})


def history(rounds, **columns):
    rows = [{"round": round, "left_out": [], **columns} for round in range(1, rounds + 1)]
    return [row | {"val_accuracy": 0.5} if row["round"] % 3 == 0 else row for row in rows]


def test_metrics_written_round_by_round_equal_those_written_at_once(tmp_path):
    phases = {"search": history(7, **{"normal/none": 0.125}), "retrain": history(4, loss=-1e-9)}
    by_round, at_once = MetricsFile(tmp_path / "a"), MetricsFile(tmp_path / "b")
    for phase, rows in phases.items():
        at_once.update(phase, rows)
        for end in range(len(rows)):
            by_round.update(phase, rows[: end + 1])
    assert by_round.path.read_bytes() == at_once.path.read_bytes()
    last = {"phase": "retrain", "round": 4, "loss": -1e-9}
    assert StoredRun(tmp_path / "a").metrics[-1] == last


def test_metrics_grow_in_place_and_a_resumed_run_writes_them_anew(tmp_path):
    metrics = MetricsFile(tmp_path)
    metrics.update("train", history(3))
    metrics.path.write_text("torn li")
    metrics.update("train", history(4))
    assert metrics.path.read_text() == "torn litrain,4,,\n"
    MetricsFile(tmp_path).update("train", history(5))
    assert len(StoredRun(tmp_path).metrics) == 5


@pytest.mark.parametrize("content", [None, b"", b"\xff\xfe", b"a,b\n1\n2,x", b"[1"])
@pytest.mark.parametrize("file", ["results.json", "config.yaml", "metrics.csv", "partition.csv"])
def test_a_damaged_file_is_named(tmp_path, file, content):
    if content is not None:
        (tmp_path / file).write_bytes(b"a,b\n" + content + b",," if file[-3:] == "csv" else content)
    with pytest.raises(FedNASError, match=file):
        getattr(StoredRun(tmp_path), file.partition(".")[0])


def test_results_of_a_newer_format_ask_for_an_upgrade(tmp_path):
    write_json(tmp_path / "results.json", {"format": 99})
    with pytest.raises(FedNASError, match="Upgrade"):
        _ = StoredRun(tmp_path).results
