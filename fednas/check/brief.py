"""The brief device check, which a GPU must pass before its first run.

It runs a few small training tasks, the brief cases, on the GPU and compares them with float64 on
the CPU. `federation.executors.vetting` starts it as a child process.
"""

import json

import torch

from fednas.check.cases import CASES
from fednas.check.compare import compare
from fednas.errors import FedNASError
from fednas.federation.executors.vetting import VERDICT


def first_fault(device: torch.device) -> str | None:
    """Run the brief cases on a device, and describe the first wrong answer, if there is one."""
    for case in CASES:
        if case.brief:
            mismatch = compare(case, device).fault
            if mismatch:
                return mismatch
    return None


def main(device: str) -> None:
    """Check the named device, such as "cuda:0", and print the verdict for the parent process.

    An error exits with no verdict, because its cause, such as a full GPU, may go away.
    """
    torch.set_num_threads(1)
    try:
        print(VERDICT + json.dumps(first_fault(torch.device(device))), flush=True)
    except FedNASError as error:
        raise SystemExit(str(error).strip().partition("\n")[0]) from None
