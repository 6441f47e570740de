"""BatchNorm without learned parameters, in the form that cuDNN's kernel takes."""

from torch import Tensor, nn
from torch.nn import functional as F

from fednas.on_device import constant


def scale_and_shift(mean: Tensor, scale: Tensor | None) -> tuple[Tensor | None, Tensor | None]:
    """PyTorch calls cuDNN only if it is given both. A CPU needs neither."""
    if mean.is_cpu:
        return scale, None
    ones, zeros = (constant((value,) * len(mean), mean.device) for value in (1.0, 0.0))
    return ones.to(mean.dtype) if scale is None else scale, zeros.to(mean.dtype)


class BareBatchNorm(nn.BatchNorm2d):
    running_mean: Tensor
    num_batches_tracked: Tensor

    def __init__(self, channels: int) -> None:
        super().__init__(channels, affine=False)

    def forward(self, input: Tensor) -> Tensor:
        if input.is_cpu or self.momentum is None or not self.track_running_stats:
            return super().forward(input)
        if self.training:
            self.num_batches_tracked.add_(1)
        mean, variance = self.running_mean, self.running_var
        scale, shift = scale_and_shift(mean, None)
        return F.batch_norm(
            input, mean, variance, scale, shift, self.training, self.momentum, self.eps
        )
