"""The search space of ResNet-18's parts: narrower or fewer blocks, fewer stages, smaller images.

A point is a dict of choices, and a genotype (`Choices`) is its hashable form. `stages` is how many
stages are kept, and `scale` resizes the images. `widthS` and `blockS.B` are the shares of channels
kept in stage S, and inside its block B. Costs are multiply-accumulates (MACs) for one image.
"""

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
INNER_SHARES = (0, 0.125, 0.25, 0.5, 0.75, 1)  # 0 drops the block's branch
WIDTH_SHARES = (0.125, 0.25, 0.5, 0.75, 1)
# Fixed rules, the controls for a search, narrow channel by channel so that they fill a budget too.
FINE_SHARES = tuple(channels / WIDTHS[0] for channels in range(1, WIDTHS[0] + 1))


class ResNets(Space):
    """The space of networks that are cut out of ResNet-18."""

    network = sub_resnet

    @cached_property
    def decisions(self) -> dict[str, Sequence[Choice]]:
        """The choices for the scale, the number of stages, and each stage's and block's width."""
        decisions: dict[str, Sequence[Choice]] = {"scale": SCALES, "stages": STAGES}
        for stage in range(1, len(WIDTHS) + 1):
            # A pretrained stage keeps its width, as its channels have no order of importance.
            if not self.spec.pretrained:
                decisions[f"width{stage}"] = WIDTH_SHARES
            decisions |= {f"block{stage}.{block}": INNER_SHARES for block in BLOCKS}
        return decisions

    def genotype(self, point: Point) -> Choices:
        """Return the point's genotype, which leaves out the choices for stages that it drops."""
        stages = int(point["stages"])
        shares = [
            (name, float(point[name]))
            for name in self._share_decisions
            if _stage_number(name) <= stages
        ]
        return Choices(self.name, (("scale", float(point["scale"])), ("stages", stages), *shares))

    @cached_property
    def _share_decisions(self) -> list[str]:
        """The names of the decisions that choose a share of channels."""
        return [name for name in self.decisions if name not in ("scale", "stages")]

    def has(self, decision: str, choice: Choice) -> bool:
        """Tell whether `choice` is valid for the decision, counting the finer shares too."""
        return super().has(decision, choice) or (
            decision in self._share_decisions and choice in FINE_SHARES
        )

    def macs(self, genotype: Choices) -> int:
        """Compute the network's multiply-accumulates for one image, without building it."""
        size = scaled_size(self.spec, float(genotype["scale"]))

        def pixels(total_stride: int) -> int:
            """Count a map's pixels after the image is shrunk by that stride."""
            return math.prod(math.ceil(side / total_stride) for side in size)

        stages = stages_of(genotype)
        kernel, stride = stem_kernel_and_stride(self.spec)
        inputs = stages[0].channels
        total = kernel**2 * self.spec.in_channels * inputs * pixels(stride)
        for halvings, (outputs, inners) in enumerate(stages):
            weights = inputs * outputs if halvings else 0  # the shortcut's 1×1 convolution
            for inner in inners:
                weights += 9 * inner * (inputs + outputs)
                inputs = outputs
            # A stem of stride 2 is followed by a pool of stride 2.
            total += weights * pixels(stride**2 * 2**halvings)
        return total + inputs * self.spec.classes

    def uniform(self) -> Iterator[Point]:
        """Give the full-depth networks that keep the same share of channels everywhere."""
        return (
            self.largest() | dict.fromkeys(self._share_decisions, share) for share in FINE_SHARES
        )

    def shallow(self) -> Iterator[Point]:
        """Give the networks that are whole up to one narrowed block, and drop all later ones."""
        blocks = [name for name in self._share_decisions if name.startswith("block")]
        for index, last in enumerate(blocks):
            dropped = dict.fromkeys(blocks[index + 1 :], 0)
            ends = {"stages": max(STAGES[0], _stage_number(last))}
            yield from (self.largest() | dropped | ends | {last: share} for share in FINE_SHARES)

    def guesses(self, max_macs: int) -> Iterator[Point | None]:
        """Yield networks within `max_macs` for a search to try first, or None where none fits.

        They favour one block per stage, which keeps more of a trained network than thinning all.
        """
        second_blocks = [name for name in self._share_decisions if name.endswith(".2")]
        lean = self.largest() | dict.fromkeys(second_blocks, 0) | {"stages": 3}
        yield self.costliest([self.largest() | {"stages": 3}], max_macs)
        for scale in (1, 0.75):
            firsts = [
                lean | {"scale": scale, "block1.1": early, "block2.1": late, "block3.1": late}
                for early in INNER_SHARES[1:]
                for late in INNER_SHARES
            ]
            yield self.costliest(firsts, max_macs)
        yield from super().guesses(max_macs)

    def cover(self) -> Iterator[Point]:
        """Give the widest network at each depth. Between them they hold every tensor."""
        return (self.largest() | {"stages": stages} for stages in reversed(STAGES))


def _stage_number(decision: str) -> int:
    """Return the stage that a decision belongs to, such as 2 for "block2.1" or "width2"."""
    return int(decision.removeprefix("block").removeprefix("width")[0])
