from dataclasses import replace

import pytest

from fednas.federation import worker
from fednas.federation.executors.inline import Inline
from fednas.federation.tasks import Blueprint
from tests.federation.executors.tasks import WORKLOAD, tasks_of


@pytest.mark.parametrize(
    ("learners", "weights", "builds"), [(3, 10**9, "012"), (2, 10**9, "01212"), (3, 0, "012012")]
)
def test_a_learner_is_built_once_if_the_allowance_holds_it(monkeypatch, learners, weights, builds):
    tasks = [
        replace(task, blueprint=replace(task.blueprint, key=task.client.id))
        for task in tasks_of("baseline=fedavg")
    ]
    built, build = [], Blueprint.build

    def counted(blueprint, device):
        built.append(blueprint.key)
        return build(blueprint, device)

    monkeypatch.setattr(Blueprint, "build", counted)
    monkeypatch.setattr(worker, "KEPT_LEARNERS", learners)
    monkeypatch.setattr(worker, "KEPT_WEIGHTS", weights)
    with Inline().start(WORKLOAD) as execute:
        bits = [update.shared.sha256() for update in execute(tasks * 2)]
    assert "".join(built) == builds
    assert bits[:3] == bits[3:]
