"""Conversions of a Tensor to arrays and numbers. The implicit ones raise if they would drop a gradient."""

from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_lite import trees
from tinygrad_lite.autograd.graph import UNRECORDED, Node
from tinygrad_lite.autograd.modes import recording
from tinygrad_lite.ops.methods import ArrayMethods
from tinygrad_lite.state import Cell, borrow, read


class Conversions(Cell, ArrayMethods):
    """The part of a Tensor that turns it into arrays, numbers and text."""

    __slots__ = ()
    _node: Node | None

    def numpy(self) -> NDArray[Any]:
        """A copy of the values as a NumPy array."""
        return np.array(borrow(self), order="C")

    def item(self) -> Any:
        """The only element, as a Python number."""
        return read(self).item()

    def tolist(self) -> Any:
        """The values as nested Python lists."""
        return self.numpy().tolist()

    @property
    def data(self) -> NoReturn:
        """An error, since a write through it would change recorded values. Use `numpy` and `assign`."""
        raise AttributeError("Tensors have no .data. Read values with .numpy() and overwrite them with .assign(value).")

    def _refuse_to_drop_gradient(self, action: str) -> None:
        if self._node is not None and self._node is not UNRECORDED and recording.get() and not self._node.is_freed:
            raise TypeError(
                f"{action} would drop this Tensor's gradient. To keep it, use NumPy functions that Tensors support "
                "(np.exp, not math.exp; np.stack, not np.array) or tl.custom_gradient. In place of `out[i] = tensor`, "
                "make `out` a Tensor and write `out = out.at[i].set(tensor)`. To drop the gradient, "
                "call .detach(), .numpy() or .item()."
            )

    def _without_rule(self, function: Callable[..., Any], arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        name = f"{getattr(function, '__module__', None) or ''}.{function.__name__}".replace("numpy", "np").lstrip(".")

        def unwrap(value: Any) -> Any:
            if not isinstance(value, Conversions):
                return value
            value._refuse_to_drop_gradient(f"{name} has no derivative rule, so it")
            array = read(value)
            # Read-only, so that a function that works in place fails rather than changing recorded values.
            return np.broadcast_to(array, array.shape) if isinstance(array, np.ndarray) else array

        arguments, options = trees.map_leaves(unwrap, (arguments, options))
        return function(*arguments, **options)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        self._refuse_to_drop_gradient(
            "Converting to an array (np.asarray, a list given to Tensor, `array[i] = tensor`)"
        )
        if copy is False:
            raise ValueError("A Tensor does not share its memory. Leave out copy=False.")
        return np.array(borrow(self), dtype)

    def __float__(self) -> float:
        self._refuse_to_drop_gradient("float(), which math's functions and `array[i] = tensor` call too,")
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __index__(self) -> int:
        return read(self).__index__()  # type: ignore[no-any-return]

    def __bool__(self) -> bool:
        return bool(read(self))

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else str(self)
