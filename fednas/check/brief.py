"""The check that a GPU takes before its first run, as a process. See `executors.vetting`."""

import json

import torch

from fednas.check.cases import CASES
from fednas.check.compare import compare
from fednas.errors import FedNASError
from fednas.federation.executors.vetting import VERDICT


def first_fault(device: torch.device) -> str | None:
    """Run the brief cases on a device, and describe the first wrong answer, if there is one."""
    faults = (compare(case, device).fault for case in CASES if case.brief)
    return next(filter(None, faults), None)


def main(device: str) -> None:
    """An error gives no verdict, since its cause may pass."""
    torch.set_num_threads(1)
    try:
        print(VERDICT + json.dumps(first_fault(torch.device(device))), flush=True)
    except FedNASError as error:
        raise SystemExit(str(error).strip().partition("\n")[0]) from None
