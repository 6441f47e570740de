"""The genotype of every search space but DARTS's.

A genotype describes one network. A space is a list of decisions, such as a layer's width.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

Choice = str | int | float


@dataclass(frozen=True)
class Choices(Mapping[str, Choice]):
    """An immutable, hashable mapping from each decision of a space to the choice made for it."""

    space: str  # its name
    pairs: tuple[tuple[str, Choice], ...]  # each decision with its choice
    text: str = field(default="", compare=False)  # its notation, if the space has one

    def __getitem__(self, decision: str) -> Choice:
        """Return the choice for the decision of that name."""
        return dict(self.pairs)[decision]

    def __iter__(self) -> Iterator[str]:
        return (decision for decision, _ in self.pairs)

    def __len__(self) -> int:
        return len(self.pairs)

    def __str__(self) -> str:
        """Return the space's notation for this network, or else its `decision=choice` pairs."""
        return self.text or " ".join(f"{decision}={choice}" for decision, choice in self.pairs)
