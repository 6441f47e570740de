"""A tiny run's first tasks, for executors to be handed directly."""

import torch

from fednas.federation.executors.base import Workload
from fednas.planning.clients import load_federation
from fednas.planning.plan import Plan
from tests import support

CPU = torch.device("cpu")
WORKLOAD = Workload(CPU, threads=1, tasks_per_round=3)


def tasks_of(*overrides):
    settings = support.settings(*overrides)
    phase = Plan(settings, load_federation(settings)).first_stage().phase
    start = phase.initial_state().latest
    return [phase.train_task(client, start, None) for client in phase.federation.clients]
