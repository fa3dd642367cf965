"""Convolutional layers. Images are `(batch, channels, height, width)`."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from tinygrad_lite.autograd.tensor import Tensor, as_tensor
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn import init
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.ops.convolution import correlation, input_extents, output_extents, transposed_correlation
from tinygrad_lite.ops.primitive import Shape, Value

# One number for all spatial axes, or one for each.
type Sizes = int | Sequence[int]

# The spatial axes of each rank, for error messages.
AXIS_NAMES = {1: "length", 2: "height, width"}
_PADDING_MODES = {"zeros": "constant", "reflect": "reflect", "replicate": "edge", "circular": "wrap"}


def per_axis(name: str, sizes: Sizes, rank: int, minimum: int = 1) -> Shape:
    """A checked size for each spatial axis."""
    each = np.ravel(sizes)
    if each.dtype.kind not in "iu" or each.size not in (1, rank) or each.min() < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, or {rank} of them, not {sizes!r}.")
    return tuple(np.broadcast_to(each, rank).tolist())


class _ConvBase(Module):
    """The base of the convolutional layers. The weight is `(first, second / groups, *kernel_size)`."""

    rank: ClassVar[int]
    in_channels: int
    out_channels: int

    def _init_parameters(
        self, first: int, second: int, outputs: int, kernel_size: Sizes, groups: int, bias: bool
    ) -> None:
        if min(first, second, groups) < 1 or first % groups or second % groups:
            raise ValueError(f"The channels, {first} and {second}, must be positive multiples of groups, {groups}.")
        self.groups, self.kernel_size = groups, per_axis("kernel_size", kernel_size, self.rank)
        self.weight = Parameter(init.he_uniform((first, second // groups, *self.kernel_size)))
        self.bias = Parameter(init.zeros((outputs,))) if bias else None

    def forward(self, x: Value) -> Any:
        x, channels = as_tensor(x, self.weight.dtype), self.in_channels
        if x.ndim - self.rank not in (1, 2) or x.shape[-self.rank - 1] != channels:
            wanted = f"(batch, {channels}, {AXIS_NAMES[self.rank]})"
            raise ShapeError(f"convolution needs the shape {wanted}, with channels first, but got {x.shape}.")
        batch, space = x.shape[: -self.rank - 1], x.shape[-self.rank :]
        kernel = self.weight.reshape(self.groups, -1, *self.weight.shape[1:])
        y = self._convolve(x.reshape(math.prod(batch), self.groups, channels // self.groups, *space), kernel)
        y = y.reshape(*batch, self.out_channels, *y.shape[3:])
        return y if self.bias is None else y + self.bias.reshape(-1, *[1] * self.rank)

    def _convolve(self, x: Tensor, kernel: Tensor) -> Any:
        raise NotImplementedError

    def _describe(self) -> str:
        return f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"


class _Conv(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
    ) -> None:
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {', '.join(_PADDING_MODES)}, not {padding_mode!r}.")
        self._init_parameters(out_channels, in_channels, out_channels, kernel_size, groups, bias)
        self.in_channels, self.out_channels, self.padding_mode = in_channels, out_channels, padding_mode
        self.stride, self.dilation = per_axis("stride", stride, self.rank), per_axis("dilation", dilation, self.rank)
        self.padding = self._padding_pairs(padding)

    def _padding_pairs(self, padding: Sizes | str) -> tuple[tuple[int, int], ...]:
        if not isinstance(padding, str):
            return tuple([(size, size) for size in per_axis("padding", padding, self.rank, minimum=0)])
        if padding == "valid":
            return self._padding_pairs(0)
        if padding != "same" or max(self.stride) > 1:
            raise ValueError(f"padding must be a number, 'valid', or 'same' with a stride of 1, not {padding!r}.")
        totals = [(taps - 1) * gap for taps, gap in zip(self.kernel_size, self.dilation, strict=True)]
        return tuple([(total // 2, total - total // 2) for total in totals])

    def _convolve(self, x: Any, kernel: Tensor) -> Any:
        padding, space = self.padding, x.shape[3:]
        full = tuple([extent + sum(pair) for extent, pair in zip(space, padding, strict=True)])
        if min(output_extents(full, self.kernel_size, self.stride, self.dilation)) < 1:
            raise ShapeError(f"the kernel {self.kernel_size} does not fit in an input of size {space}. Add padding.")
        if self.padding_mode != "zeros":
            mode: Any = _PADDING_MODES[self.padding_mode]
            x, padding = np.pad(x, [(0, 0)] * 3 + list(padding), mode), self._padding_pairs(0)
        return correlation(x, kernel, stride=self.stride, dilation=self.dilation, padding=padding)


class Conv1d(_Conv):
    """Convolution over `(batch, channels, length)`. The arguments are those of `Conv2d`."""

    rank = 1


class Conv2d(_Conv):
    """Convolution over `(batch, channels, height, width)`. The weight is `(out, in / groups, *kernel_size)`.

    `padding` is a number, a pair, "valid" or "same", and `padding_mode` "zeros", "reflect", "replicate" or "circular".

    >>> Conv2d(3, 8, 3, padding="same")(np.ones((2, 3, 5, 5))).shape
    (2, 8, 5, 5)
    """

    rank = 2


class _ConvTranspose(_ConvBase):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
    ) -> None:
        self._init_parameters(in_channels, out_channels, out_channels, kernel_size, groups, bias)
        self.in_channels, self.out_channels = in_channels, out_channels
        self.stride, self.dilation = per_axis("stride", stride, self.rank), per_axis("dilation", dilation, self.rank)
        self.padding = per_axis("padding", padding, self.rank, minimum=0)
        self.output_padding = per_axis("output_padding", output_padding, self.rank, minimum=0)

    def _convolve(self, x: Tensor, kernel: Tensor) -> Any:
        full = input_extents(x.shape[3:], self.kernel_size, self.stride, self.dilation)
        space = tuple((np.array(full) - 2 * np.array(self.padding) + self.output_padding).tolist())
        if min(space) < 1:
            raise ShapeError(f"a padding of {self.padding} leaves nothing of a result of size {full}. Reduce it.")
        return transposed_correlation(x, kernel, self.stride, self.dilation, self.padding, space)


class ConvTranspose1d(_ConvTranspose):
    """The transpose of `Conv1d`, which lengthens sequences. The arguments are those of `ConvTranspose2d`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """The transpose of `Conv2d`, which enlarges images. The weight is `(in, out / groups, *kernel_size)`.

    `padding` is cut from both sides of the result, and `output_padding` is added at the far side.

    >>> ConvTranspose2d(8, 3, 4, stride=2, padding=1)(np.ones((2, 8, 5, 5))).shape
    (2, 3, 10, 10)
    """

    rank = 2
