import re
from types import SimpleNamespace

import pytest
from fednas.federation.tasks import Blueprint, Train
from fednas.federation.worker import Worker
from fednas.planning.clients import load_federation

from fednas.data.digits import Digits
from fednas.data.files import image_files
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.federation.executors import resources
from fednas.planning.plan import Plan
from fednas.running import estimate
from fednas.seeding import CPU
from tests import support
from tests.data.samples import write_images


def plan_of(*overrides):
    settings = support.settings(*overrides)
    return Plan(settings, load_federation(settings))


@pytest.mark.parametrize("method", [("baseline=fednas",), ("baseline=local", "mode=personalized")])
def test_a_dry_run_foretells_the_real_one_and_writes_only_the_partition(run, capsys, method):
    dry = run(*method, "dry_run=true")
    printed, partition = capsys.readouterr().out, (dry.folder / "partition.csv").read_text()
    assert [path.name for path in dry.folder.iterdir()] == ["partition.csv"]

    real = run(*method)
    assert (real.folder / "partition.csv").read_text() == partition
    for client in real.results["clients"]:
        assert re.search(r"{id} +{train} +{val} +{test} ".format(**client), printed)
    assert re.search(r"Time +about \d+:\d\d:\d\d.*Memory +about [\d.]+ [MG]B", printed, re.DOTALL)
    first = estimate.estimates(plan_of(*method), CPU)[0]
    assert first.bytes_per_round == real.metrics[0]["bytes_up"] + real.metrics[0]["bytes_down"]
    assert f"{first.parameters:,} parameters" in printed


def test_a_dry_run_never_overwrites(run):
    folder = run("baseline=fedavg").folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    run("baseline=fedavg", "seed=1", "dry_run=true", "overwrite=true")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("mode", "method"),
    [("global", "fedavg"), ("personalized", "fedavg"), ("personalized", "ditto")],
)
def test_the_estimate_is_exact_on_a_clock_that_counts_work(run, monkeypatch, mode, method):
    settings = (f"mode={mode}", f"baseline={method}", "rounds=3", "local_epochs=2", "eval_every=2")
    clock, perform = [0.0], Worker.perform

    def counted(worker, task):
        train, val, test = map(len, task.client.shards)
        if isinstance(task, Train):
            clock[0] += 5 + 3 * train * task.blueprint.settings.local_epochs
        else:
            clock[0] += 5 + val + test + task.personalize * (3 * train + test)
        return perform(worker, task)

    monkeypatch.setattr(Worker, "perform", counted)
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: clock[0] / 1000))
    (foretold,) = estimate.estimates(plan_of(*settings), CPU)
    clock[0] = 0
    run(*settings)
    assert foretold.seconds == pytest.approx(clock[0] / 1000)


def test_time_memory_and_disk_are_told_before_a_download(run, capsys, monkeypatch):
    forecast = Forecast(500, 7, 12, 2 * 10**9, 3 * 10**9, "Try experiment=small first.")
    monkeypatch.setattr(Digits, "forecast", lambda _: forecast)
    monkeypatch.setattr(Digits, "read", lambda _: pytest.fail("the download began"))
    dry = run("baseline=fedavg", "dry_run=true")
    assert not dry.folder.exists()
    capsys.readouterr()
    with pytest.raises(pytest.fail.Exception, match="the download began"):
        run("baseline=fedavg")
    told = "2 GB to download.*3 GB of disk.*experiment=small.*Time +about.*Memory +about"
    assert re.search(told, capsys.readouterr().out, re.DOTALL)


def test_a_slow_task_is_timed_only_once(monkeypatch):
    sizes = [0]
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: sum(sizes) / 4))
    assert estimate.Pace.of(sizes.append, 64, 1000)(100) == 25
    assert sizes == [0, estimate.FEWEST_IMAGES]


def test_a_dry_run_decodes_a_sample_and_the_run_all(run, tmp_path, monkeypatch, capsys):
    names = [f"{label}/{n}.png" for label in "ab" for n in range(100)]
    root, decoded, decode = write_images(tmp_path / "images", *names), [], image_files.decode
    monkeypatch.setattr(image_files, "decode", lambda *a: decoded.append(a[0]) or decode(*a))
    own = "dataset=folder", f"dataset.root={root}", "dataset.limit=null", "dataset.image_size=8"
    own += "baseline=fedavg", "model=cnn", "rounds=1"
    partition = (run(*own, "dry_run=true").folder / "partition.csv").read_text()
    assert (len(decoded), {path.parent.name for path in decoded}) == (64, {"a", "b"})
    assert "It decoded 64 of the images" in capsys.readouterr().out
    assert (run(*own).folder / "partition.csv").read_text() == partition
    assert len(decoded) == 64 + 200
    run(*own, "dry_run=true")
    assert "It decoded" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "phase"),
    [
        (["model.channels=1024", "model.cells=3"], "search"),
        (["retrain.channels=1024", "retrain.cells=50", "model.cells=3"], "retrain"),
        (
            ["model.channels=64", "dataset.image_size=64", "batch_size=400", "dataset.limit=null"],
            "",
        ),
    ],
)
def test_what_will_not_fit_is_told_without_building_it(run, monkeypatch, overrides, phase):
    monkeypatch.setattr(resources, "free_memory", lambda: 2 * 10**9)
    monkeypatch.setattr(Blueprint, "build", lambda *_: pytest.fail("it took the memory"))
    with pytest.raises(FedNASError, match=f"will not fit. Its {phase}.*2 GB is free.*Lower"):
        run(*overrides, "dry_run=true")
