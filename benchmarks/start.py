"""How soon the command answers, against importing torch: `python -m benchmarks.start`."""

import subprocess
import sys
import time

from fednas.config import HOME

TRIES = 5
COMMANDS = (["-c", "import torch"], ["run.py", "--help"], ["run.py", "lr=-1"])


def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    subprocess.run([sys.executable, *arguments], capture_output=True, cwd=HOME)
    return time.perf_counter() - started


def main() -> None:
    laps = [[seconds(command) for command in COMMANDS] for _ in range(TRIES)]
    quickest = [min(times) for times in zip(*laps, strict=True)]
    print("| `python` | Seconds | Against importing torch |\n|---|---|---|")
    for command, taken in zip(COMMANDS, quickest, strict=True):
        print(f"| `{' '.join(command)}` | {taken:.2f} | {taken / quickest[0]:.2f}× |")


if __name__ == "__main__":
    main()
