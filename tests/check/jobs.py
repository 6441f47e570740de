"""A case of the device check, as a task that a test can carry out."""

from fednas.check.cases import CASES
from fednas.seeding import CPU
from fednas.site.training import Train
from fednas.site.worker import Worker

BY_NAME = {case.name: case for case in CASES}


def started(case, folder, device=CPU):
    """A worker, and a task that starts from the weights which that builds."""
    task = Train(site=0, stage="check", round=1, blueprint=case.blueprint(0))
    return Worker(case.holdings(folder, 0), device), task
