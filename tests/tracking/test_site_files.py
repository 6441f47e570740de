from tests.inference.test_evaluating import CLASSES, write_patients


def test_no_sites_file_or_patient_goes_to_wandb(run, tmp_path, monkeypatch):
    monkeypatch.setattr("fednas.report.figures.single_run_charts", lambda _: ())  # they are slow
    for site, first in ("north", 1000), ("south", 1100):
        write_patients(tmp_path / "scans" / site, CLASSES, range(first, first + 10))
    data = "dataset=folder", f"dataset.root={tmp_path / 'scans'}", "dataset.image_size=8"
    method = "mode=personalized", "baseline=fedavg", "model=cnn", "partition.clients=2", "rounds=1"
    folder = run(*data, *method, "logger=wandb").folder
    assert "P10" in (folder / "sites/0/predictions.csv").read_text(encoding="utf-8")
    logged = b"".join(path.read_bytes() for path in folder.glob("wandb/**/*") if path.is_file())
    assert b"north" in logged
    names = [f"P{number}_" for number in (*range(1000, 1010), *range(1100, 1110))]
    assert [x for x in (*names, "predictions.csv", "evaluation.json") if x.encode() in logged] == []
