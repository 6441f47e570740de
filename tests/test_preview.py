import re
from types import SimpleNamespace

import pytest

from fednas import estimate
from fednas.data.digits import Digits
from fednas.data.reader import Forecast
from fednas.experiment import load_federation
from fednas.federation.tasks import Train
from fednas.federation.worker import Worker
from fednas.plan import Plan
from fednas.seeding import CPU
from tests import support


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


@pytest.mark.parametrize("mode", ["global", "personalized"])
def test_the_estimate_is_exact_on_a_clock_that_counts_work(run, monkeypatch, mode):
    settings = (f"mode={mode}", "baseline=fedavg", "rounds=3", "local_epochs=2", "eval_every=2")
    clock, perform = [0.0], Worker.perform

    def counted(worker, task):
        train, val, test = map(len, task.client.shards)
        if isinstance(task, Train):
            clock[0] += 5 + 3 * train * task.blueprint.settings.local_epochs
        else:
            clock[0] += 5 + val + test + task.personalize * (3 * train + test)
        return perform(worker, task)

    monkeypatch.setattr(Worker, "perform", counted)
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    (foretold,) = estimate.estimates(plan_of(*settings), CPU)
    clock[0] = 0
    run(*settings)
    # The trial's own two training images and one test image are all that it gets wrong.
    assert foretold.seconds == pytest.approx(clock[0], rel=0.025)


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
