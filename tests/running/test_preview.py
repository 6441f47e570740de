import re
from types import SimpleNamespace

import pytest

from fednas.data.digits import Digits
from fednas.data.files import image_files
from fednas.data.reader import Forecast
from fednas.errors import FedNASError
from fednas.federation.executors import resources
from fednas.running import estimate, preview
from fednas.running.estimate import ENOUGH_SECONDS
from fednas.seeding import CPU
from fednas.site.blueprint import Blueprint
from fednas.site.worker import Worker
from tests import support
from tests.data.samples import write_images
from tests.methods import LINEAR, METHODS
from tests.runs import FEDAVG, SMALL_SEARCH, Crash, tasks_performed


@pytest.mark.parametrize("method", [SMALL_SEARCH, METHODS["local"]])
def test_a_dry_run_foretells_the_real_one_and_writes_only_the_partition(run, capsys, method):
    dry = run(*method, "dry_run=true")
    printed, partition = capsys.readouterr().out, (dry.folder / "partition.csv").read_text()
    assert [path.name for path in dry.folder.iterdir()] == ["partition.csv"]

    real = run(*method)
    assert (real.folder / "partition.csv").read_text() == partition
    for client in real.results["clients"]:
        assert re.search(r"{id} +{train} +{val} +{test} ".format(**client), printed)
    assert re.search(r"Time +about \d+:\d\d:\d\d.*Memory +about [\d.]+ [MG]B", printed, re.DOTALL)
    first = next(estimate.estimate_stages(support.plan(*method), CPU))
    sent = real.metrics[0]["bytes_up"] + real.metrics[0]["bytes_down"]
    assert first.bytes_per_round == pytest.approx(sent, abs=100)  # the digits of losses vary
    assert f"{first.stage.cost(0).parameters:,} parameters" in printed


def test_a_dry_run_never_overwrites(run, copied):
    folder = copied(*FEDAVG).folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    run(*FEDAVG, "seed=1", "dry_run=true", "overwrite=true")
    assert {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()} == before


@pytest.mark.parametrize(
    ("mode", "method"),
    [("global", "fedavg"), ("personalized", "fedavg"), ("personalized", "ditto")],
)
def test_the_estimate_is_right_on_a_clock_that_counts_work(run, monkeypatch, mode, method):
    settings = *LINEAR, f"mode={mode}", f"baseline={method}", "rounds=3", "local_epochs=2"
    settings += "eval_every=2", "dataset.limit=120"
    clock, answer = [0.0], Worker.answer

    def counted(worker, task, arrays):
        train, val, test = map(len, worker.holdings.clients[task.site].shards)
        if task.kind == "train":
            clock[0] += 5 + 3 * train * task.blueprint.training.local_epochs
        elif task.kind == "score":
            clock[0] += 5 + val + test + task.personalize * (3 * train + test)
        return answer(worker, task, arrays)

    monkeypatch.setattr(Worker, "answer", counted)
    monkeypatch.setattr(estimate, "ENOUGH_SECONDS", ENOUGH_SECONDS)
    monkeypatch.setattr(estimate, "time", SimpleNamespace(perf_counter=lambda: clock[0] / 1000))
    (foretold,) = estimate.estimate_stages(support.plan(*settings), CPU)
    clock[0] = 0
    run(*settings)
    assert foretold.seconds == pytest.approx(clock[0] / 1000, rel=0.05)  # whole images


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
    assert estimate._extrapolate(sizes.append, 100, 64, warms_up=False) == 25
    assert sizes == [0, estimate.FEWEST_IMAGES]


def test_a_dry_run_decodes_a_sample_and_the_run_all(run, tmp_path, monkeypatch, capsys):
    names = [f"{label}/{n}.png" for label in "ab" for n in range(100)]
    root, decoded, decode = write_images(tmp_path / "images", *names), [], image_files.decode
    monkeypatch.setattr(image_files, "decode", lambda *a: decoded.append(a[0]) or decode(*a))
    own = "dataset=folder", f"dataset.root={root}", "dataset.limit=null", "dataset.image_size=8"
    own += "baseline=fedavg", "model=cnn", "rounds=1"
    partition = (run(*own, "dry_run=true").folder / "partition.csv").read_text()
    assert (len(set(decoded)), {path.parent.name for path in decoded}) == (64, {"a", "b"})
    assert "It decoded 64 of the images" in capsys.readouterr().out
    assert (run(*own).folder / "partition.csv").read_text() == partition
    assert len(decoded) == 2 * (64 + 200)  # each for its pixels and for its thumbnail
    run(*own, "dry_run=true")
    assert "It decoded" not in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "phase"),
    [
        (["model.channels=1024", "model.cells=3"], "search"),
        (["retrain.channels=1024", "retrain.cells=6", "model.cells=3"], "retrain"),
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


def test_a_run_says_what_it_is_before_its_first_task(run, capsys):
    with tasks_performed(crash_at=0), pytest.raises(Crash):
        run("partition=iid", "partition.clients=12", "clients_per_round=5", "retrain.rounds=7")
    device, *lines, folder = capsys.readouterr().out.splitlines()
    assert device.startswith("Device   cpu (")
    assert lines == [
        "Data     digits: 120 images of 8×8 px (84 training, 12 validation, 24 test)",
        "Classes  10: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9",
        "Clients  12: 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, and 2 more",
        "Model    supernet (C=4 L=1), then derived (C=4 L=1); baseline=fednas, mode=global",
        "Rounds   2 to search (1 local epoch), then 7 to retrain (1 local epoch); "
        "5 of the clients in each",
    ]
    assert re.fullmatch(r"Folder   .*run", folder)


def test_names_stay_text(run, tmp_path, capsys):
    names = [f"\x1b[2J[red]site/{label}/{n}.png" for label in ("a", "b" * 99) for n in range(6)]
    root = write_images(tmp_path / "images", *names)
    own = "dataset=folder", f"dataset.root={root}", "dataset.image_size=8", "partition.clients=1"
    run(*LINEAR, *own, "dry_run=true")
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert printed.count(r"\x1b[2J[red]site") == 2
    assert f"2: a, {'b' * 30}…\n" in printed


def test_a_large_run_is_timed_first_and_a_resumed_one_counts_what_is_left(run, monkeypatch, capsys):
    def an_hour_a_round(plan, device):
        return [estimate.TimeEstimate(stage, 0, 3600 * stage.rounds) for stage in plan.stages]

    monkeypatch.setattr(preview, "MIN_PIXELS_TO_TIME", 0)
    monkeypatch.setattr(preview, "estimate_stages", an_hour_a_round)
    with tasks_performed(crash_at=3), pytest.raises(Crash):
        run(*SMALL_SEARCH)
    assert re.search(r"Time +about 4:00:00 on cpu.*\n +For a first look", capsys.readouterr().out)
    run(*SMALL_SEARCH)
    printed = capsys.readouterr().out
    assert re.findall(r"Time +about (\S+)", printed) == ["3:00:00"]
    assert "first look" not in printed


def test_a_small_run_tells_its_time_from_its_own_pace(run, capsys):
    run(*LINEAR, "rounds=4")
    assert re.search(r"round 2/4.* \d:\d\d:\d\d left", printed := capsys.readouterr().out)
    assert "Time" not in printed


def test_hours_name_the_datasets_quick_preset():
    assert (
        "fednas experiment=gld23k_quick"
        in support.settings("dataset=gld23k").dataset.quick_run_advice()
    )


def test_a_run_that_seems_too_large_is_warned_and_may_still_try(run, monkeypatch, warnings):
    monkeypatch.setattr(preview, "MIN_PIXELS_TO_TIME", 0)
    monkeypatch.setattr(resources, "free_memory", lambda: 1)
    assert run(*FEDAVG).results["status"] == "finished"
    assert "will not fit" in warnings[0]
