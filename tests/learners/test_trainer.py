import logging
import os
import signal
from dataclasses import replace

import pytest

from fednas.learners.supervised import Learner
from fednas.learners.trainer import ClientTrainer
from fednas.seeding import CPU
from fednas.stopping import Stopped, stop_on_signals
from tests.learners import plain


def trained(trainer=None, epochs=2, client=0, kind=Learner):
    learner = kind(plain.network(), plain.training(local_epochs=epochs, schedule="cosine"))
    visit = plain.visit(learner, plain.feed(5 + 4 * client, client=client), trainer=trainer)
    return learner.train_round(replace(visit, round=2)).shared.sha256()


def test_a_reused_trainer_equals_a_fresh_one():
    trainer = ClientTrainer(CPU)
    for epochs, client in [(3, 2), (1, 0), (2, 1), (2, 1)]:
        assert trained(trainer, epochs, client) == trained(None, epochs, client)


def test_a_client_is_no_rank_of_a_slurm_job(monkeypatch):
    alone = trained()
    job = {"NTASKS": "4", "PROCID": "3", "LOCALID": "3", "NODEID": "0", "JOB_NAME": "sweep"}
    for name, value in job.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert trained() == alone


def test_lightning_says_nothing_and_writes_nothing(capfd, recwarn, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = []
    monkeypatch.setattr(logging.StreamHandler, "emit", lambda _, record: said.append(record))
    trained()
    assert [*said, *recwarn, *os.listdir()] == []
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_inside_fit_stops_at_once_and_the_handlers_come_back(number, monkeypatch):
    steps, said = [], []
    monkeypatch.setattr(logging.StreamHandler, "emit", lambda _, record: said.append(record))

    class Signalled(Learner):
        def training_step(self, batch):
            steps.append(batch)
            signal.raise_signal(number)

    before = signal.getsignal(number)
    with pytest.raises(Stopped) as stop, stop_on_signals():
        trained(kind=Signalled)
    assert (stop.value.exit_code, len(steps)) == (128 + number, 1)
    assert signal.getsignal(number) == before
    assert not said
