import os
import signal
import subprocess

import pytest

from fednas.store.stored import StoredRun
from tests import support
from tests.federation.executors import misbehaving

posix = pytest.mark.skipif(os.name != "posix", reason="submitit and SLURM need POSIX")

# Just enough of SLURM to start one job, and to start it again when it asks to be requeued.
SLURM = {
    "sbatch": """
        cp "${@: -1}" "$SPOOL/script"
        export SLURM_JOB_ID=7 SLURM_NTASKS=1 SLURM_PROCID=0 SLURM_LOCALID=0 SLURM_NODEID=0
        export SLURM_JOB_NUM_NODES=1 SLURM_JOB_NODELIST=localhost
        echo RUNNING > "$SPOOL/state"
        {
            bash "$SPOOL/script"
            if [ -e "$SPOOL/requeued" ]; then bash "$SPOOL/script"; fi
            echo COMPLETED > "$SPOOL/state"
        } > "$SPOOL/log" 2>&1 &
        echo "Submitted batch job 7"
    """,
    "srun": 'while [[ $1 != *python* ]]; do shift; done; exec "$@"',
    "scontrol": 'echo "$@" > "$SPOOL/requeued"',
    "sacct": 'echo "JobID|State|NodeList"; echo "7|$(cat "$SPOOL/state")|localhost"',
}


@pytest.fixture
def commands(tmp_path, monkeypatch):
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("SPOOL", str(tmp_path))

    def install(scripts):
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/usr/bin/env bash\n{script}\n")
            (folder / name).chmod(0o755)

    return install


@pytest.fixture
def expected(finished):
    """The bits of the sweeps' job with seed=1, run alone."""
    alone = finished("baseline=fedavg", "dataset.limit=60", "partition=iid", "seed=1")
    return alone.results["state_sha256"]


def bits(folder):
    return StoredRun(folder).results["state_sha256"]


def test_joblib_with_worker_processes(sweep, jobs, tmp_path, expected):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    from joblib.externals.loky import get_reusable_executor

    launcher = "hydra/launcher=joblib", "hydra.launcher.n_jobs=2"
    try:
        code = sweep(*launcher, "executor=processes", "executor.workers=1", "seed=-1,1")
    finally:
        get_reusable_executor().shutdown(kill_workers=True)
    assert (code, set(jobs())) == (1, {"seed=1"})
    assert bits(tmp_path / "sweep" / "seed=1") == expected


@posix
def test_submitit_on_this_machine_from_another_folder(sweep, tmp_path, monkeypatch, capsys):
    """Its job fails before it imports torch. SLURM's test below trains through submitit."""
    pytest.importorskip("submitit")
    monkeypatch.chdir(tmp_path)
    assert sweep("hydra/launcher=submitit_local", "seed=-1") == 1
    assert "Failed: run: seed=-1" in capsys.readouterr().err


@posix
def test_a_preempted_slurm_job_is_requeued_and_resumes(sweep, commands, tmp_path, expected):
    pytest.importorskip("submitit")
    commands(SLURM)
    preempted = misbehaving.overrides(tmp_path, "SIGTERM", "SIGUSR2")
    assert sweep("hydra/launcher=slurm", *preempted, "seed=1") == 0
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
    assert "#SBATCH --gpus-per-node=1\n" in (tmp_path / "script").read_text()
    assert "222" in [path.read_text() for path in tmp_path.glob("*.pid")]
    assert bits(tmp_path / "sweep" / "run") == expected


def test_overwriting_is_refused_where_jobs_are_requeued(sweep, capsys):
    pytest.importorskip("submitit")
    assert sweep("hydra/launcher=slurm", "overwrite=true", "seed=0,1") == 1
    assert "start over each time" in capsys.readouterr().err


@posix
def test_the_sbatch_example_stops_its_run_and_requeues(commands, tmp_path):
    run = """
        trap 'echo "$@" > "$SPOOL/stopped"; exit 143' TERM
        touch "$SPOOL/started"
        while true; do sleep 0.05; done
    """
    commands({"scontrol": SLURM["scontrol"], "python": run})
    script = support.REPOSITORY / "experiments" / "slurm.sbatch"
    batch = subprocess.Popen(["bash", script, "out=a"], env=os.environ | {"SLURM_JOB_ID": "7"})
    misbehaving.wait_until((tmp_path / "started").exists)
    batch.send_signal(signal.SIGUSR1)
    batch.wait(timeout=60)
    assert (tmp_path / "stopped").read_text() == "run.py out=a\n"
    assert (tmp_path / "requeued").read_text() == "requeue 7\n"
