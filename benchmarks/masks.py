"""What secure aggregation costs: `python -m benchmarks.masks`.

Each figure compares two simulations on random images, with and without masks. The training
itself is skipped in them, since masks cost the same whatever the weights are. It is timed once,
for one client, and added to both.
"""

import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

from benchmarks.rounds import experiment
from benchmarks.stand_ins import write_weights
from fednas.learners.supervised import Learner
from fednas.running import driver
from fednas.running.experiment import run_experiment
from fednas.site.messages import Message, parse_task
from fednas.site.worker import Worker
from fednas.store.stored import StoredRun

SUPERNET = "mode=personalized model.channels=16 model.cells=8 batch_size=32 eval_every=100"
IMAGES = 366  # a site's, of which 256 train: four steps a round, where the paper's clients take 27
ROUNDS = 5  # the first warms up, and the last has no next one to end it
BACKBONE = "mobilenetv3_small_100.lamb_in1k"


class Round(NamedTuple):
    site_seconds: float  # CPU time at one site
    coordinator_seconds: float
    bytes: float  # to and from all sites


def measure_round(sites: int, secure: bool, rounds: int = ROUNDS) -> Round:
    """Run a simulation, and give the median of its rounds after the first."""
    seconds_at_sites: dict[int, float] = dict.fromkeys(range(rounds + 1), 0.0)
    first_task_at: dict[int, float] = {}
    perform = Worker.perform

    def timed_perform(worker: Worker, message: Message) -> Message:
        round = parse_task(message.header).round
        started = time.process_time()
        first_task_at.setdefault(round, started)
        answer = perform(worker, message)
        seconds_at_sites[round] += time.process_time() - started
        return answer

    clients = f"partition.clients={sites} clients_per_round={sites}"
    overrides = f"{SUPERNET} {clients} rounds={rounds} secure_aggregation={secure}"
    with (
        experiment(overrides, sites * IMAGES) as settings,
        patch.object(Worker, "perform", timed_perform),
        patch.object(driver, "conclude", lambda stage, state, channel: state),
    ):
        run_experiment(settings)
        results = StoredRun(Path(str(settings.out))).results
    timed = range(2, rounds)
    whole = median(first_task_at[round + 1] - first_task_at[round] for round in timed)
    at_sites = median(seconds_at_sites[round] for round in timed)
    sent = (results["bytes_up"] + results["bytes_down"]) / rounds
    return Round(at_sites / sites, whole - at_sites, sent)


def feature_sum_bytes(sites: int, secure: bool, weights: Path) -> int:
    """Solve one backbone's head, and count the bytes that the sites send for it."""
    network = f"space.architectures=[{BACKBONE}] space.sizes=[32] search.pick=largest rounds=0"
    overrides = (
        f"mode=personalized space=backbones {network} pretrained={weights} "
        f"partition.clients={sites} secure_aggregation={secure}"
    )
    with experiment(overrides, sites * 100) as settings:
        run_experiment(settings)
        return int(StoredRun(Path(str(settings.out))).results["bytes_up"])


def main() -> None:
    training_seconds = measure_round(1, secure=False, rounds=3).site_seconds
    print(f"One site trains for {training_seconds:.1f} CPU seconds a round.")
    print("| Sites | Round, time | Round, traffic | Feature sums, traffic |\n|---|---|---|---|")
    for sites in (5, 50):
        with patch.object(Learner, "fit", lambda *_, **__: 0.0):
            plain, masked = (measure_round(sites, secure) for secure in (False, True))
        # Real sites work side by side, and then wait for the coordinator.
        plain_seconds, masked_seconds = (
            training_seconds + round.site_seconds + round.coordinator_seconds
            for round in (plain, masked)
        )
        with TemporaryDirectory() as folder:
            write_weights(Path(folder), BACKBONE)
            plain_sums, masked_sums = (
                feature_sum_bytes(sites, secure, Path(folder)) for secure in (False, True)
            )
        print(
            f"| {sites} "
            f"| {masked_seconds / plain_seconds:.3f}× (+{masked_seconds - plain_seconds:.2f} s) "
            f"| {masked.bytes / plain.bytes:.3f}× | {masked_sums / plain_sums:.3f}× |",
            flush=True,
        )


if __name__ == "__main__":
    main()
