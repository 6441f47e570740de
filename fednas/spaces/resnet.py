"""The parts of ResNet-18: narrower blocks, fewer blocks, an earlier end, smaller images."""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property

from fednas.models.resnet import (
    BLOCKS,
    WIDTHS,
    scaled_size,
    stages_of,
    stem_kernel_and_stride,
    sub_resnet,
)
from fednas.spaces.choices import Choice, Choices
from fednas.spaces.space import Point, Space

STAGES = (2, 3, 4)
SCALES = (0.5, 0.625, 0.75, 0.875, 1)
INNER_SHARES = (0, 0.125, 0.25, 0.5, 0.75, 1)
WIDTH_SHARES = (0.125, 0.25, 0.5, 0.75, 1)
# The controls narrow channel by channel, so that they fill a budget as well as a search does.
FINE_SHARES = tuple(channels / WIDTHS[0] for channels in range(1, WIDTHS[0] + 1))


class ResNets(Space):
    network = sub_resnet

    @cached_property
    def decisions(self) -> dict[str, Sequence[Choice]]:
        found: dict[str, Sequence[Choice]] = {"scale": SCALES, "stages": STAGES}
        for stage in range(1, len(WIDTHS) + 1):
            if not self.spec.pretrained:  # whose stages' channels have no order of importance
                found[f"width{stage}"] = WIDTH_SHARES
            found |= {f"block{stage}.{block}": INNER_SHARES for block in BLOCKS}
        return found

    def genotype(self, point: Point) -> Choices:
        stages = int(point["stages"])
        shares = [(name, float(point[name])) for name in self._shares if _stage(name) <= stages]
        return Choices(self.name, (("scale", float(point["scale"])), ("stages", stages), *shares))

    @cached_property
    def _shares(self) -> list[str]:
        return [name for name in self.decisions if name not in ("scale", "stages")]

    def has(self, decision: str, choice: Choice) -> bool:
        return super().has(decision, choice) or (decision in self._shares and choice in FINE_SHARES)

    def macs(self, genotype: Choices) -> int:
        size = scaled_size(self.spec, float(genotype["scale"]))

        def pixels(shrunk: int) -> int:
            return math.prod(math.ceil(side / shrunk) for side in size)

        stages, (kernel, stride) = stages_of(genotype), stem_kernel_and_stride(self.spec)
        inputs = stages[0].channels
        total = kernel**2 * self.spec.in_channels * inputs * pixels(stride)
        for halvings, (outputs, inners) in enumerate(stages):
            weights = inputs * outputs if halvings else 0
            for inner in inners:
                weights, inputs = weights + 9 * inner * (inputs + outputs), outputs
            total += weights * pixels(stride**2 * 2**halvings)
        return total + inputs * self.spec.classes

    def uniform(self) -> Iterator[Point]:
        return (self.largest() | dict.fromkeys(self._shares, share) for share in FINE_SHARES)

    def shallow(self) -> Iterator[Point]:
        blocks = [name for name in self._shares if name.startswith("block")]
        for whole, last in enumerate(blocks):
            dropped = dict.fromkeys(blocks[whole + 1 :], 0)
            ends = {"stages": max(STAGES[0], _stage(last))}
            yield from (self.largest() | dropped | ends | {last: share} for share in FINE_SHARES)

    def guesses(self, most: int) -> Iterator[Point | None]:
        """One block in each stage, which keeps more of a trained network than thinning all does."""
        second_blocks = dict.fromkeys((name for name in self._shares if name.endswith(".2")), 0)
        lean = self.largest() | second_blocks | {"stages": 3}
        yield self.costliest([self.largest() | {"stages": 3}], most)
        for scale in (1, 0.75):
            firsts = [
                lean | {"scale": scale, "block1.1": early, "block2.1": late, "block3.1": late}
                for early in INNER_SHARES[1:]
                for late in INNER_SHARES
            ]
            yield self.costliest(firsts, most)
        yield from super().guesses(most)

    def cover(self) -> Iterator[Point]:
        return (self.largest() | {"stages": stages} for stages in reversed(STAGES))


def _stage(decision: str) -> int:
    return int(decision.removeprefix("block").removeprefix("width")[0])
