"""The file in a run's folder that says which Weights & Biases (W&B) run logs it."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fednas.store.files import write_json

FORMAT = 1
FILE = Path("wandb", "fednas.json")


@dataclass(frozen=True)
class WandbLink:
    """The address of a W&B run."""

    id: str
    project: str
    entity: str | None
    # The settings `rounds` and `retrain.rounds`. More make another result, and another W&B run.
    rounds: list[int]

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """Read the link in a run's folder. None if it is missing, damaged or of another format."""
        try:
            fields = json.loads((folder / FILE).read_bytes())
            return cls(**fields["run"]) if fields["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        """Store the link in a run's folder."""
        write_json(folder / FILE, {"format": FORMAT, "run": asdict(self)})
