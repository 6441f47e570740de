"""The genotype of every space but DARTS's: a choice for each of the space's decisions."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Choice = str | int | float


@dataclass(frozen=True)
class Choices(Mapping[str, Choice]):
    space: str
    pairs: tuple[tuple[str, Choice], ...]
    text: str = field(default="", compare=False)  # where a space has a notation of its own

    def __getitem__(self, decision: str) -> Choice:
        return dict(self.pairs)[decision]

    def __iter__(self) -> Iterator[str]:
        return (decision for decision, _ in self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __str__(self) -> str:
        return self.text or " ".join(f"{decision}={choice}" for decision, choice in self.pairs)
