import os
import signal
import subprocess
import sys
from contextlib import closing
from dataclasses import replace

import pytest

from fednas.errors import ClientError, FedNASError
from fednas.federation.executors import processes
from fednas.federation.worker import Worker
from tests import support
from tests.federation.executors import misbehaving
from tests.federation.executors.misbehaving import alive, trainers, wait_until
from tests.federation.executors.tasks import CPU, WORKLOAD, tasks_of


@pytest.fixture(scope="module")
def pool():
    with closing(processes.Pool(WORKLOAD, 1)) as pool:
        yield pool


def test_a_search_gives_the_bits_of_one_process(run):
    inline, parallel = run(out="a"), run("executor=processes", "executor.workers=2", out="b")
    assert parallel.results["state_sha256"] == inline.results["state_sha256"]
    assert parallel.metrics == inline.metrics


def test_a_killed_worker_changes_nothing(run, tmp_path):
    deed = misbehaving.overrides(tmp_path, "die")
    broken = run(*deed, "executor=processes", "executor.workers=1", out="a")
    assert len(trainers(tmp_path)) == 2
    assert not any(map(alive, trainers(tmp_path)))
    whole = run("baseline=fedavg", out="b")
    assert broken.results["state_sha256"] == whole.results["state_sha256"]


def test_workers_that_keep_dying_end_the_run_and_name_the_client(monkeypatch):
    monkeypatch.setattr(processes, "PROGRAM", "pass")
    tasks = tasks_of("baseline=fedavg")
    with (
        processes.Processes(workers=1).start(WORKLOAD) as execute,
        pytest.raises(ClientError, match=r"Client '1' failed in round 1.*executor\.workers"),
    ):
        list(execute(tasks[1:2]))


def test_an_error_names_the_client_and_keeps_its_trace(pool, tmp_path):
    tasks = [replace(each, round=2) for each in tasks_of(*misbehaving.overrides(tmp_path, "raise"))]
    with pytest.raises(ClientError, match=r"'1' failed in round 2: ValueError: no such") as raised:
        list(pool.execute(tasks))
    assert "in train_round" in raised.value.__notes__[0]


def test_workers_back_off_when_memory_runs_out_until_one_is_left(tmp_path, warnings):
    def second_round(*deeds):
        return [replace(t, round=2) for t in tasks_of(*misbehaving.overrides(tmp_path, *deeds))]

    expected = [Worker(CPU).perform(task).shared.sha256() for task in second_round()]
    with processes.Processes(workers=2).start(WORKLOAD) as execute:
        assert [update.shared.sha256() for update in execute(second_round("fill"))] == expected
        assert warnings == ["Memory ran out on cpu, which goes on with one worker fewer."]
        with pytest.raises(ClientError, match="not enough memory"):
            list(execute(second_round("fill_again")))


def test_one_worker_serves_different_networks_and_empty_rounds(pool):
    fixed, search = tasks_of("baseline=fedavg"), tasks_of()
    tasks = [fixed[0], search[1], fixed[1], fixed[2]]
    expected = [Worker(CPU).perform(task).shared.sha256() for task in tasks]
    assert list(pool.execute([])) == []
    assert [update.shared.sha256() for update in pool.execute(tasks)] == expected


def test_the_global_tensors_go_to_a_worker_once_a_round(pool, monkeypatch):
    sizes, send = [], processes.child.send

    def measured(pipe, message):
        sizes.append(len(message))
        send(pipe, message)

    monkeypatch.setattr(processes.child, "send", measured)
    tasks = tasks_of("baseline=fedavg")
    list(pool.execute(tasks))
    assert [size > tasks[0].shared.layout.nbytes for size in sizes] == [True, False, False]


def test_a_module_that_workers_cannot_import_is_explained(pool, tmp_path, monkeypatch):
    source = "from fednas.learners.supervised import Learner\nclass Late(Learner): pass\n"
    (tmp_path / "found_late.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(FedNASError, match=r"found_late.*PYTHONPATH"):
        list(pool.execute(tasks_of("baseline=fedavg", "baseline._target_=found_late.Late")))


SCRIPT = """
import sys
from tests import support
from tests.federation.executors.misbehaving import Misbehaving

class Own(Misbehaving):
    pass

print("script started", flush=True)
support.run(*sys.argv[1:], "baseline._target_=__main__.Own")
"""


@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize("stop", ["SIGINT", "SIGKILL"])
def test_a_busy_worker_ends_with_a_script_that_has_no_main_guard(tmp_path, stop):
    (tmp_path / "script.py").write_text(SCRIPT)
    arguments = [*misbehaving.overrides(tmp_path, "hang"), "executor=processes"]
    driver = subprocess.Popen(
        [
            sys.executable,
            tmp_path / "script.py",
            tmp_path / "run",
            *arguments,
            "executor.workers=1",
        ],
        env=os.environ | {"PYTHONPATH": str(support.REPOSITORY)},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    )
    try:
        wait_until(lambda: (tmp_path / "hang").exists() or driver.poll() is not None)
        os.killpg(driver.pid, getattr(signal, stop))  # as a terminal sends Ctrl-C
        output, _ = driver.communicate(timeout=60)
    finally:
        driver.kill()
    assert driver.returncode != 0
    assert output.count("script started") == 1
    assert "KeyboardInterrupt" not in output
    (worker,) = trainers(tmp_path)
    assert worker != driver.pid
    wait_until(lambda: not alive(worker), seconds=60)
