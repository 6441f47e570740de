"""The rounds that a private run's ε counts: every one whose noise was ever drawn and stored."""

import json
from contextlib import suppress

from fednas.errors import FedNASError
from fednas.store import migrate
from fednas.store.files import write_json
from fednas.store.folder import CHECKPOINTS, EARLIER, LEDGER, RunFolder
from fednas.store.stored import StoredRun


def note(folder: RunFolder, redrawn: tuple[str, int] | None = None) -> int:
    """Write down each stage's rounds, which deleting its checkpoints must not undo. Gives the sum.

    `redrawn` is a stage that goes on with new noise after that round. Its later rounds count apart.
    """
    rounds = _noted(folder)
    for stage in (folder.path / CHECKPOINTS).glob("*/"):
        if run := folder.checkpoints(stage.name).rounds_run():
            rounds[stage.name] = max(run, rounds.get(stage.name, 0))
    if redrawn and (lost := rounds.get(redrawn[0], 0) - redrawn[1]) > 0:
        rounds |= {redrawn[0]: redrawn[1], f"{redrawn[0]}, lost {len(rounds)}": lost}
    write_json(
        folder.path / LEDGER, {"format": migrate.FORMAT, "rounds": dict(sorted(rounds.items()))}
    )
    return sum(rounds.values())


def _noted(folder: RunFolder) -> dict[str, int]:
    path, earlier = folder.path / LEDGER, []
    if not path.exists():
        for each in folder.path.glob(f"{EARLIER}/*"):
            with suppress(FedNASError):
                earlier.append(StoredRun(each).results)
        return migrate.private_rounds(earlier)
    try:
        migrate.is_released(content := json.loads(path.read_bytes()), path)
        return {name: int(count) for name, count in content["rounds"].items()}
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise FedNASError(f"{path} is damaged, and ε needs it. Restore it.") from error
