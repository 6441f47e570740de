import os
import signal
import subprocess
import sys
import threading

import pytest

from fednas.errors import ClientError, FedNASError
from fednas.federation.channel import Channel, Envelope
from fednas.federation.executors import processes
from fednas.learners.ditto import Ditto
from fednas.site.keeping import Check
from fednas.site.messages import Message
from fednas.stopping import Stopped, stop_on_signals
from tests import support
from tests.federation.bench import SMALL_NETWORK, Bench
from tests.federation.executors import misbehaving, stand_in, workers
from tests.federation.executors.misbehaving import alive, wait_until
from tests.runs import SMALL_SEARCH, contents, outcome


@pytest.fixture
def stand_ins(monkeypatch):
    monkeypatch.setattr(processes, "PROGRAM", stand_in.PROGRAM)
    return lambda count: processes.Processes(workers=count).start(workers.workload())


def envelopes(*deeds):
    """For three clients, of which the second does those deeds."""
    for site in range(3):
        header = Check(site=site, stage="train", round=1, references=()).model_dump_json()
        payload = "\n".join(map(str, deeds)) if site == 1 else ""
        yield Envelope(site, Message(header.encode(), payload.encode() or b"."), 0)


def processes_of(answers):
    assert [each.header for each in answers] == [each.message.header for each in envelopes()]
    return [int(each.payload) for each in answers]


@pytest.mark.parametrize(
    "method",
    [
        (*SMALL_SEARCH, "keep_local=[alpha]"),
        (*SMALL_NETWORK, "baseline=ditto", "baseline._target_=__main__.Own"),
    ],
    ids=["search", "a script's ditto"],
)
def test_a_worker_gives_the_bits_and_the_sites_files_of_one_process(
    run, tmp_path, monkeypatch, method
):
    workers.stop_own_cpu_clock(monkeypatch)
    monkeypatch.setattr(sys.modules["__main__"], "Own", workers.ScriptsDitto, raising=False)
    here, there = run(*workers.SITES, *method), workers.run_on_worker(tmp_path / "there", *method)
    assert outcome(there) == outcome(here)
    assert there.results["cpu_seconds"] > here.results["cpu_seconds"] == 0
    by_round = [row["cpu_seconds"] for row in there.times.values()]
    assert sum(by_round) == pytest.approx(there.results["cpu_seconds"])
    files = contents(here.folder / "sites")
    assert contents(there.folder / "sites") == files
    assert any("personal-" in name for name in files)


def test_a_killed_worker_is_replaced_and_none_outlives_the_run(stand_ins, tmp_path, warnings):
    with stand_ins(1) as execute:
        first, second, third = processes_of(list(execute(envelopes(tmp_path / "die"))))
    assert first != second == third
    assert warnings == ["A worker died. Client '1' starts again."]
    assert not any(map(alive, (first, second)))


def test_workers_that_keep_dying_end_the_run_and_name_the_client(stand_ins, tmp_path):
    with (
        stand_ins(1) as execute,
        pytest.raises(ClientError, match=r"Client '1' failed in round 1.*executor\.workers"),
    ):
        list(execute(envelopes(*(tmp_path / f"die {n}" for n in range(processes.ATTEMPTS)))))


def test_workers_back_off_when_memory_runs_out_until_one_is_left(stand_ins, tmp_path, warnings):
    with stand_ins(2) as execute:
        _, second, _ = processes_of(list(execute(envelopes(tmp_path / "fill"))))
        assert warnings == ["Memory ran out on cpu, which goes on with one worker fewer."]
        assert not alive(int((tmp_path / "fill").read_text()))
        assert processes_of(list(execute(envelopes()))) == [second] * 3
        with pytest.raises(ClientError, match="not enough memory"):
            list(execute(envelopes(tmp_path / "fill again")))


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_ctrl_c_reaches_the_driver_alone_which_ends_a_busy_worker(stand_ins, tmp_path):
    deed, groups = tmp_path / "hang", []

    def interrupt():
        wait_until(lambda: deed.exists() and deed.read_text())
        groups.append(os.getpgid(int(deed.read_text())))
        os.kill(os.getpid(), signal.SIGINT)

    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(Stopped), stop_on_signals(), stand_ins(1) as execute:
        list(execute(envelopes(deed)))
    assert groups == [int(deed.read_text())] != [os.getpgid(0)]
    assert not alive(groups[0])


def test_an_error_names_the_client_and_keeps_its_trace(tmp_path):
    with pytest.raises(ClientError, match=r"'1' failed in round 2: ValueError: no such") as raised:
        workers.run_on_worker(tmp_path / "run", *misbehaving.overrides(tmp_path, "raise"))
    assert "in train_round" in raised.value.__notes__[0]


def test_one_worker_serves_different_networks_and_empty_rounds(tmp_path):
    fixed, search = (Bench(tmp_path, *workers.SITES, *x) for x in (SMALL_NETWORK, SMALL_SEARCH))
    requests = fixed.trainings()
    requests.insert(1, search.trainings()[1])
    sent = [Envelope(each.task.site, each.message, 0) for each in requests]
    assert list(workers.pool().execute([])) == []
    assert list(workers.pool().execute(sent)) == [fixed.worker.perform(x.message) for x in sent]


def test_the_global_tensors_go_to_a_worker_once_a_round(monkeypatch, tmp_path):
    bench, pool = Bench(tmp_path, *workers.SITES, *SMALL_NETWORK), workers.pool()
    wait_until(lambda: pool.ready)
    payloads, send = [], processes.child.send

    def watched(pipe, message):
        payloads.append(message[1])
        send(pipe, message)

    monkeypatch.setattr(processes.child, "send", watched)
    assert all(Channel(pool.execute, bench.roster).ask(requests := bench.trainings()))
    assert payloads == [requests[0].payload, None, None]


def test_a_module_that_workers_cannot_import_is_explained(tmp_path, monkeypatch):
    source = "from fednas.learners.supervised import Learner\nclass Late(Learner): pass\n"
    (tmp_path / "found_late.py").write_text(source)
    workers.pool()
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(FedNASError, match=r"found_late.*PYTHONPATH"):
        workers.run_on_worker(tmp_path / "run", *SMALL_NETWORK, "baseline._target_=found_late.Late")


def test_a_scripts_learner_that_cannot_be_sent_is_explained(run, monkeypatch):
    target = workers.in_script(monkeypatch, Ditto)
    sys.modules["__main__"].Own.lock = threading.Lock()
    with pytest.raises(FedNASError, match=r"cannot be sent to a worker.*executor=inline"):
        run(*SMALL_NETWORK, "mode=personalized", target, "executor=processes")


SCRIPT = """
import sys
import torch
from fednas.federation.channel import Envelope
from fednas.federation.executors import processes
from fednas.federation.executors.base import Workload
from fednas.site.messages import Message
from tests.federation.executors import stand_in

print("script started", flush=True)
processes.PROGRAM = stand_in.PROGRAM
with processes.Processes(workers=1).start(Workload(None, torch.device("cpu"), 1, 1)) as execute:
    list(execute([Envelope(0, Message(b"{}", sys.argv[1].encode()), 0)]))
"""


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
def test_a_busy_worker_ends_with_the_killed_script_and_never_runs_it_again(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    deed = tmp_path / "hang"
    driver = subprocess.Popen(
        [sys.executable, tmp_path / "script.py", deed],
        env=os.environ | {"PYTHONPATH": str(support.REPOSITORY)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    try:
        wait_until(lambda: (deed.exists() and deed.read_text()) or driver.poll() is not None)
        driver.kill()
        output, _ = driver.communicate(timeout=60)
    finally:
        driver.kill()
    assert driver.returncode == -signal.SIGKILL, output
    assert output.count("script started") == 1  # though it has no guard for `__main__`
    worker = int(deed.read_text())
    assert worker != driver.pid
    wait_until(lambda: not alive(worker), seconds=60)
