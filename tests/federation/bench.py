"""Ways to stand between a coordinator and its sites."""

from collections import OrderedDict
from contextlib import contextmanager
from types import MappingProxyType
from typing import NamedTuple

import numpy as np
import pytest
from torch import nn

from fednas.federation.channel import Channel
from fednas.federation.executors.inline import Inline
from fednas.federation.stage import conclude, run_rounds
from fednas.federation.total import Total
from fednas.models.spec import make_norm
from fednas.planning.plan import Plan
from fednas.planning.simulation import Simulation
from fednas.secure.answerers import AnswererLog
from fednas.secure.keys import set_up_simulated
from fednas.seeding import CPU
from fednas.site.messages import Message, Task, packed, parse_task, unpacked
from fednas.site.worker import Worker
from fednas.spaces.space import Space
from tests import support

SMALL_NETWORK = "baseline=fedavg", f"model._target_={__name__}.small_network", "dataset.limit=60"
# Every stage that comes before training, for two budgets.
EVOLUTION = (
    *("mode=personalized", "dataset.limit=60", "partition=iid", "closed_form_head=true"),
    *("space=nasbench201", f"space._target_={__name__}.Widths", "search=evolution"),
    *("search.budgets=[1,0.7]", "search.fill=0.5", "search.population=2"),
    *("search.generations=1", "search.shared_rounds=2", "search.trial_epochs=1"),
)


def small_network(spec, genotype=None):
    width = genotype["width"] if genotype else 6
    body = nn.Conv2d(spec.in_channels, width, 3, stride=2), make_norm(spec.norm, width), nn.ReLU()
    head = nn.Linear(width * 3 * 3, spec.classes)
    return nn.Sequential(OrderedDict(body=nn.Sequential(*body, nn.Flatten()), head=head))


class Widths(Space):
    network = small_network
    decisions = MappingProxyType({"width": range(4, 21)})


class Crossing(NamedTuple):
    task: Task
    down: Message
    up: Message | None


def unchanged(task, answer):
    return answer


def answering(worker, meddle=unchanged, crossed=None):
    def execute(envelopes):
        for envelope in envelopes:
            task = parse_task(envelope.message.header)
            answer = meddle(task, worker.perform(envelope.message))
            if crossed is not None:
                crossed.append(Crossing(task, envelope.message, answer))
            yield answer

    return execute


@contextmanager
def crossings(meddle=unchanged):
    """Lists all that crosses in inline runs. `meddle(task, answer)` gives what arrives."""
    crossed = []

    @contextmanager
    def start(_, workload):
        yield answering(workload.worker(), meddle, crossed)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Inline, "start", start)
        yield crossed


def with_arrays(message, change):
    arrays = unpacked(message.payload)
    return message._replace(payload=packed({name: change(arrays[name]) for name in arrays}))


def vector(message):
    """The tensors that travelled."""
    (flat,) = (each for name, each in unpacked(message.payload).items() if name[:5] == "flat:")
    return flat


def total_of(layout, updates):
    """The total of (weight, tensors) pairs."""
    total = Total.empty(layout)
    for weight, tensors in updates:
        total.add(tensors, np.full(len(tensors), float(weight)))
    return total


class Bench:
    """A tiny simulation's first stage, without a driver or checkpoints."""

    def __init__(self, folder, *overrides):
        self.sites = Simulation(settings := support.settings(*overrides))
        self.stage, self.roster = Plan(settings, self.sites.roster).stages[0], self.sites.roster
        self.worker, self.crossed = Worker(self.sites.holdings(folder), CPU), []
        self.answerer_log = AnswererLog(folder) if settings.secure_aggregation else None
        if settings.secure_aggregation:
            set_up_simulated(
                [self.worker.holdings.folder(x.index).path for x in self.roster.clients]
            )

    def line(self, meddle=unchanged):
        execute = answering(self.worker, meddle, self.crossed)
        return Channel(execute, self.roster, answerer_log=self.answerer_log)

    def states(self, meddle=unchanged):
        """One for each round."""
        folded = run_rounds(self.stage, self.stage.initial_state(), lambda: self.line(meddle))
        *earlier, last = {state.round: state for state in folded}.values()
        return [*earlier, conclude(self.stage, last, self.line(meddle))]

    def trainings(self):
        """The first round's requests."""
        start = self.stage.initial_state()
        return [self.stage.training(client, start) for client in self.roster.clients]
