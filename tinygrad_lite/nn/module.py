"""Modules: objects that hold parameters and compute with them."""

import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tinygrad_lite.autograd.modes import no_grad, set_mode
from tinygrad_lite.autograd.operands import FLOAT32
from tinygrad_lite.autograd.tensor import Tensor, convert, is_leaf
from tinygrad_lite.errors import ShapeError
from tinygrad_lite.nn.inputs import promote_input
from tinygrad_lite.nn.summary import Summary, recorded_outputs


class Parameter(Tensor):
    """A Tensor that a Module trains. It requires a gradient unless it is frozen."""

    __slots__ = ()
    _is_parameter = True

    def __init__(self, data: Any, requires_grad: bool = True, dtype: DTypeLike | None = None) -> None:
        with no_grad():
            super().__init__(data, requires_grad, dtype)


class Module:
    """A layer or a model. Subclass it and define `forward`.

    Assigning a Parameter or a Module to an attribute registers it, also inside lists, tuples and dicts. Any other
    Tensor that `__init__` assigns is saved with the model but not trained, as running statistics are.

    >>> class Scale(Module):
    ...     def __init__(self):
    ...         self.factor = Parameter(2.0)
    ...     def forward(self, x):
    ...         return self.factor * x
    >>> Scale().state_dict()
    {'factor': array(2., dtype=float32)}
    """

    # The cache of compiled steps. As a slot, it stays out of the model's attributes, copies and checkpoints.
    __slots__ = ("__dict__", "__weakref__", "_workspace")
    _workspace: dict[str, Any] | None
    training: bool
    frozen = False
    # The columns of each frame that `fit` was given, against which `predict` checks its own.
    fitted_columns: list[list[str] | None] | None = None
    forward: Callable[..., Any]

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        module = super().__new__(cls)
        module.training = True  # Set here, so that subclasses need not call super().__init__().
        return module

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if "__init__" in vars(cls):
            cls.__init__ = _registering_buffers(cls.__init__)  # type: ignore[method-assign]

    def __getstate__(self) -> Any:
        state = super().__getstate__()
        return (state[0], state[1] | {"_workspace": None}) if isinstance(state, tuple) else state

    def __call__(self, *inputs: Any, **options: Any) -> Any:
        try:
            if len(inputs) == 1 and not options:  # Every layer passes through here, so the usual case is kept short.
                x = inputs[0]
                output = self.forward(x if type(x) is Tensor and x._value.dtype is FLOAT32 else promote_input(x))
            else:
                output = self.forward(
                    *map(promote_input, inputs), **{name: promote_input(x) for name, x in options.items()}
                )
        except ShapeError as error:
            error._add_layer(self, {id(module): name for name, module in self.named_modules()})
            raise
        if (outputs := recorded_outputs.get()) is not None:
            outputs[id(self)] = output
        return output

    def named_modules(self) -> list[tuple[str, Module]]:
        """This Module (named "") and all within it, each once."""
        return _deduplicate([(name, member) for name, member in _walk(self) if isinstance(member, Module)])

    def modules(self) -> list[Module]:
        """This Module and all within it, each once."""
        return [module for _, module in self.named_modules()]

    def named_tensors(self) -> list[tuple[str, Tensor]]:
        """Parameters and other saved Tensors. A shared one is listed under each of its names."""
        return [(name, member) for name, member in _walk(self) if isinstance(member, Tensor) and is_leaf(member)]

    def named_parameters(self) -> list[tuple[str, Tensor]]:
        """The parameters with their dotted names, shared ones once."""
        tensors = _deduplicate(self.named_tensors())
        return [(name, tensor) for name, tensor in tensors if isinstance(tensor, Parameter) or tensor.requires_grad]

    def parameters(self) -> list[Tensor]:
        """The parameters, shared ones once."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the parameters and running statistics, by name."""
        return {name: tensor.numpy() for name, tensor in self.named_tensors()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Overwrite the parameters and running statistics in place: all of them or, with a ValueError, none."""
        for tensor, value in _match_state(self.named_tensors(), state):
            tensor.assign(value)

    def train(self, mode: bool = True) -> Self:
        """Switch to training mode, in which dropout drops and batch statistics are used."""
        for _, module in self.named_modules():
            module.training = mode
        return self

    def eval(self) -> Self:
        """Switch to evaluation mode."""
        return self.train(False)

    def freeze(self) -> Self:
        """Stop training this Module: it gets no gradients and keeps its running statistics."""
        return self._set_frozen(True)

    def unfreeze(self) -> Self:
        """Undo `freeze`."""
        return self._set_frozen(False)

    def zero_grad(self) -> None:
        """Set the gradient of every parameter to None."""
        for parameter in self.parameters():
            parameter.grad = None

    def astype(self, dtype: DTypeLike) -> Self:
        """Convert the parameters and running statistics to float32 or float64, in place."""
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise TypeError(f"Models compute in float32 or float64, not {np.dtype(dtype)}.")
        for _, tensor in self.named_tensors():
            if tensor.dtype.kind == "f":
                convert(tensor, dtype)
        return self

    def summary(self, *example: Any) -> Summary:
        """A printable table of the layers, their output shapes for an example input, and their parameter counts."""
        outputs: dict[int, Any] = {}
        with set_mode(recorded_outputs, outputs), no_grad(), in_mode(self.modules(), training=False):
            self(*example)
        return Summary.of(self, outputs)

    def _set_frozen(self, frozen: bool) -> Self:
        for _, module in self.named_modules():
            module.frozen = frozen
        for parameter in self.parameters():
            # A plain Tensor counts as a parameter only while it requires a gradient, and must be found again.
            parameter.__class__ = Parameter if type(parameter) is Tensor else type(parameter)
            parameter.requires_grad, parameter.grad = not frozen, None
        return self

    def _attributes(self) -> Mapping[str, Any]:
        """The attributes that are searched for parameters, by the names that prefix theirs."""
        return vars(self)

    def _describe(self) -> str:
        """What `repr` shows between the brackets of a layer."""
        return ""

    def __repr__(self) -> str:
        inner = self.named_modules()[1:]
        children = [(name, child) for name, child in inner if not any(name.startswith(f"{n}.") for n, _ in inner)]
        lines = "".join(f"{name}: {child!r}\n" for name, child in children)
        body = self._describe() + ("\n" + textwrap.indent(lines, "  ") if lines else "")
        return f"{type(self).__name__}({body})"


@contextmanager
def in_mode(modules: Iterable[Module], *, training: bool) -> Iterator[None]:
    """Put Modules in a mode for a `with` block, and each back into its own afterwards."""
    changed = [module for module in modules if module.training != training]
    for module in changed:
        module.training = training
    try:
        yield
    finally:
        for module in changed:
            module.training = not training


def _registering_buffers(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap `__init__` so that the Tensors it computes, such as a random projection, become leaves and are saved.

    Later they could not be told from an activation that `forward` has stored.
    """

    @functools.wraps(initialize)
    def __init__(self: Module, /, *arguments: Any, **options: Any) -> None:
        initialize(self, *arguments, **options)
        for _, member in _walk(self):
            if isinstance(member, Tensor) and not is_leaf(member) and not member.requires_grad:
                member.assign(member)

    return __init__


def _walk(value: Any, name: str = "", path: frozenset[int] = frozenset()) -> Iterator[tuple[str, Any]]:
    """Every Module and Tensor within `value`, with its dotted name. `path` guards against references to a parent."""
    if id(value) in path:
        return
    if isinstance(value, (Module, Tensor)):
        yield name, value
    if isinstance(value, (Module, Mapping)):
        children: Any = (value._attributes() if isinstance(value, Module) else value).items()
    elif isinstance(value, (list, tuple)):
        children = enumerate(value)
    else:
        if isinstance(value, (set, frozenset)) and any(isinstance(each, (Module, Parameter)) for each in value):
            raise TypeError(f"{name} is a set, whose order changes between runs. Keep layers in a list or a dict.")
        return
    path = path | {id(value)}
    for key, child in children:
        if not isinstance(child, (int, float, str)):
            yield from _walk(child, f"{name}.{key}" if name else str(key), path)


def _deduplicate(named: list[tuple[str, Any]]) -> list[tuple[str, Any]]:
    first: dict[int, tuple[str, Any]] = {}
    for name, member in named:
        first.setdefault(id(member), (name, member))
    return list(first.values())


def _match_state(tensors: list[tuple[str, Tensor]], state: Mapping[str, Any]) -> list[tuple[Tensor, NDArray[Any]]]:
    """Each Tensor with its new value, or a ValueError that lists everything that does not fit."""
    names = {name for name, _ in tensors}
    problems = [f"{name} is not in the model" for name in state if name not in names]
    values: dict[Tensor, NDArray[Any]] = {}
    for name, tensor in tensors:
        if name in state:
            with no_grad():
                value = np.asarray(state[name])
            if value.shape != tensor.shape:
                problems.append(f"{name} has shape {value.shape}, but the model's is {tensor.shape}")
            elif not np.can_cast(value.dtype, tensor.dtype, "same_kind"):
                problems.append(f"{name} is {value.dtype}, but the model's is {tensor.dtype}")
            elif _overflows(value, tensor.dtype):
                problems.append(f"{name} has values beyond the model's {tensor.dtype}; call model.astype(np.float64)")
            elif tensor in values and not np.array_equal(values[tensor], value, equal_nan=True):
                problems.append(f"{name} differs from the weight that it is tied to")
            values[tensor] = value
    problems += [f"{name} is missing" for name, tensor in _deduplicate(tensors) if tensor not in values]
    if problems:
        raise ValueError(f"These weights are from a different model: {'; '.join(problems)}.")
    return list(values.items())


def _overflows(value: NDArray[Any], dtype: np.dtype[Any]) -> bool:
    with np.errstate(over="ignore"):
        return value.itemsize > dtype.itemsize and bool(np.any(np.isinf(value.astype(dtype)) & np.isfinite(value)))
