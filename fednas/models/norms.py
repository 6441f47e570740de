"""BatchNorm without learned parameters, in the form that cuDNN's kernel takes."""

from torch import Tensor, nn
from torch.nn import functional as F

from fednas.on_device import constant


def scale_and_shift(mean: Tensor, scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """Return the `weight` and `bias` arguments for `F.batch_norm`, where no shift is wanted.

    PyTorch calls cuDNN only if it is given both, so off the CPU ones and zeros are filled in.

    Args:
        mean: The norm's mean for each channel, which shows their number, device and dtype.
        scale: A factor for each channel, or None for no scaling.
    """
    if mean.is_cpu:
        return scale, None
    ones, zeros = (constant((value,) * len(mean), mean.device) for value in (1.0, 0.0))
    if scale is None:
        scale = ones.to(mean.dtype)
    return scale, zeros.to(mean.dtype)


class BareBatchNorm(nn.BatchNorm2d):
    """A BatchNorm2d without a learned scale or shift, which still runs on cuDNN."""

    running_mean: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int) -> None:
        """Make a norm for maps with that many channels."""
        super().__init__(channels, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        """Normalise a batch of maps as BatchNorm2d does, with constant ones and zeros on a GPU."""
        if input.is_cpu or self.momentum is None or not self.track_running_stats:
            return super().forward(input)
        if self.training:
            self.num_batches_tracked.add_(1)
        mean, variance = self.running_mean, self.running_var
        scale, shift = scale_and_shift(mean, None)
        return F.batch_norm(
            input, mean, variance, scale, shift, self.training, self.momentum, self.eps
        )
