"""Which W&B run belongs to a run's folder."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from fednas.store.files import write_json

FORMAT = 1
FILE = Path("wandb", "fednas.json")


@dataclass(frozen=True)
class Link:
    id: str
    project: str
    entity: str | None
    rounds: list[int]  # more rounds make another result, and so another W&B run

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        try:
            fields = json.loads((folder / FILE).read_bytes())
            return cls(**fields["run"]) if fields["format"] == FORMAT else None
        except (OSError, ValueError, KeyError, TypeError):
            return None

    def write(self, folder: Path) -> None:
        write_json(folder / FILE, {"format": FORMAT, "run": asdict(self)})
