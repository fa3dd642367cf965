"""The loop that all optimizers share. A new optimizer supplies only its update rule."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from tinygrad_lite.autograd.control.cond import run_if
from tinygrad_lite.autograd.tensor import Tensor, gradient_cell, gradient_of, is_leaf, is_sparse, is_table
from tinygrad_lite.ops.arithmetic import astype
from tinygrad_lite.ops.primitive import Value, as_array, as_number
from tinygrad_lite.ops.reductions import sum as accurate_sum
from tinygrad_lite.optim.flat_parameters import FlatParameters, StateCell
from tinygrad_lite.optim.group import Group, Rate
from tinygrad_lite.optim.selection import Selection, coalesced
from tinygrad_lite.state import Cell, Maybe, active_tracer, borrow, peek, read, store, write

type Parameters = Iterable[Tensor] | Iterable[Mapping[str, Any]]
type State = dict[str, Value]

_ELEMENTWISE: set[Callable[..., Any]] = set()


def elementwise[Function: Callable[..., Any]](method: Function) -> Function:
    """Mark an `update` or a `decay` as elementwise, so that it may be applied to flat parameters."""
    _ELEMENTWISE.add(method)
    return method


class Optimizer:
    """Updates parameters from their gradients. Subclass it, and define `update` and, if needed, `initial_state`.

    `parameters` is a list of Tensors, or of groups such as `{"params": [...], "lr": 0.1}` that override settings.
    `lr` is a number or one of `optim.schedules`. `weight_decay` adds that multiple of each weight to its gradient.
    `clip_norm` first scales all gradients down together so that their joint norm is at most that.

    >>> class SignDescent(Optimizer):
    ...     def update(self, weight, gradient, state, group):
    ...         return weight - group.rate * np.sign(gradient)
    """

    # Whether `fit` takes the whole data set as one batch unless it is told otherwise.
    full_batch = False

    def __init__(
        self,
        parameters: Parameters,
        lr: Rate = 0.01,
        *,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
        maximize: bool = False,
        **settings: Any,
    ) -> None:
        if isinstance(lr, Mapping):
            raise TypeError("An optimizer takes its settings as keywords: super().__init__(parameters, **defaults).")
        if clip_norm is not None and not clip_norm > 0:
            raise ValueError(f"clip_norm must be positive or None, not {clip_norm}.")
        self.clip_norm = clip_norm
        self.param_groups: list[Group] = []
        self._defaults = {"lr": lr, "weight_decay": weight_decay, "maximize": maximize, **settings}
        self._steps = Cell(np.float64(0))
        self._state: dict[Tensor, dict[str, StateCell]] = {}
        for group in _as_groups(parameters):
            self.add_param_group(group)

    def initial_state(self, weight: NDArray[Any], group: Group) -> State:
        """The initial optimizer state of one parameter: arrays like the weight, or Python floats, by name."""
        return {}

    def update(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        """The new weight. Put new values into `state`, and change no array in place.

        `group` has the settings as attributes, and `group.rate` is the learning rate for this step.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update(weight, gradient, state, group).")

    @elementwise
    def decay(self, weight: Value, gradient: Value, group: Group) -> tuple[Value, Value]:
        """The weight and the gradient after weight decay."""
        return weight, gradient + group.weight_decay * weight

    def step(self) -> None:
        """Update each parameter that has a gradient. The others, and their state, are left alone."""
        methods = getattr(self.update, "__func__", None), getattr(self.decay, "__func__", None)
        is_elementwise, is_eager = _ELEMENTWISE.issuperset(methods), active_tracer.get() is None
        gradients, selections = self._gradients(is_elementwise)
        # In a trace, whether there is a gradient may depend on a branch that is taken at run time.
        uncertain = {} if is_eager else {p: each for p, each in gradients.items() if type(each) is Maybe}
        for parameter, gradient in uncertain.items():
            gradients[parameter] = gradient.value
        if self.clip_norm is not None and gradients:
            scale = _clip_scale(gradients.values(), self.clip_norm)
            gradients = {parameter: gradient * scale for parameter, gradient in gradients.items()}
        for group in self.param_groups:
            settings, parameters = group.at_this_step(), [p for p in group.params if p in gradients]
            if selections:
                for table in filter(selections.__contains__, parameters):
                    self._update_rows(table, gradients[table], settings, selections[table])
                parameters = [p for p in parameters if p not in selections]
            # Compiled code needs no flat parameters: it fuses each update into the kernel that computes the gradient.
            if is_eager and is_elementwise:
                parameters = self._update_flat(group, parameters, gradients, settings)
            for parameter in parameters:
                if parameter in uncertain:
                    update = partial(self._update, parameter, gradients[parameter], settings)
                    run_if(uncertain[parameter].is_present, update)
                else:
                    self._update(parameter, gradients[parameter], settings)
        write(self._steps, read(self._steps) + 1)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Set every parameter's gradient to None, or else those that exist to zero."""
        for parameter in self._state:
            if set_to_none:
                parameter.grad = None
            else:
                gradient_cell(parameter).zero(parameter.shape, parameter.dtype)

    @property
    def parameters(self) -> list[Tensor]:
        """The parameters of all groups, each once."""
        return list(self._state)

    @property
    def lr(self) -> float:
        """The rate of the next step, in the first group. Setting a number or a schedule changes every group."""
        return self.param_groups[0].lr

    @lr.setter
    def lr(self, rate: Rate) -> None:
        for group in self.param_groups:
            group.lr = rate

    learning_rate = lr  # Keras's name, which a callback would otherwise set to no effect.

    def add_param_group(self, settings: Mapping[str, Any]) -> None:
        """Start to update more parameters: `{"params": [...]}`, with any settings that differ for them."""
        if unknown := settings.keys() - self._defaults.keys() - {"params"}:
            raise TypeError(f"Unknown settings {sorted(unknown)}. A group may set: {', '.join(self._defaults)}.")
        if "params" not in settings:
            raise ValueError('A group lists its parameters under "params", as in {"params": layer.parameters()}.')
        group = Group(_checked_parameters(settings["params"]), self._steps, {**self._defaults, **settings})
        if any(parameter in self._state for parameter in group.params):
            raise ValueError("A parameter is in two groups, so its settings are ambiguous. List it in one.")
        self.param_groups.append(group)
        for parameter in group.params:
            state = self.initial_state(read(parameter), group)
            self._state[parameter] = {name: StateCell(np.array(value)) for name, value in state.items()}

    def state_dict(self) -> dict[str, NDArray[Any]]:
        """Copies of the step count, the rates and each parameter's state, by name."""
        return {name: np.array(borrow(cell), order="C") for name, cell in self.cells().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Overwrite the state: all of it or, with a ValueError, none."""
        cells = self.cells()
        # Checkpoints of format 1 have no minimum learning rate.
        state = {f"group.{number}.floor": 0.0 for number in range(len(self.param_groups))} | dict(state)
        problems = [f"{name} is {'missing' if name in cells else 'unknown'}" for name in cells.keys() ^ state.keys()]
        problems += [
            f"{name} has shape {np.shape(state[name])}, not {peek(cell).shape}"
            for name, cell in cells.items()
            if name in state and np.shape(state[name]) != peek(cell).shape
        ]
        problems += [
            f"group {number} followed a schedule, so pass that as lr"
            for number, group in enumerate(self.param_groups)
            if state.get(f"group.{number}.scheduled") and group.schedule is None
        ]
        if problems:
            raise ValueError(f"This state is from a different optimizer or model: {'; '.join(sorted(problems)[:8])}.")
        for name, cell in cells.items():
            write(cell, np.array(state[name], order="F" if np.asarray(peek(cell)).flags.fnc else "C"))

    def cells(self) -> dict[str, Cell]:
        """The cells that hold the state, under the keys of `state_dict`."""
        owners: dict[str, Mapping[str, Cell]] = {
            f"group.{number}": group.cells for number, group in enumerate(self.param_groups)
        }
        owners |= {str(number): state for number, state in enumerate(self._state.values())}
        cells = {f"{owner}.{name}": cell for owner, state in owners.items() for name, cell in state.items()}
        return {"steps": self._steps, **cells}

    def _row_cells(self, table: Tensor) -> list[Cell]:
        """A parameter, and that state of it which has a row for each of its rows."""
        return [table, *[cell for cell in self._state[table].values() if peek(cell).shape[:1] == table.shape[:1]]]

    def _truncate_groups(self, count: int) -> None:
        """Undo `add_param_group`."""
        for group in self.param_groups[count:]:
            for parameter in group.params:
                del self._state[parameter]
        del self.param_groups[count:]

    def _ignores_zeros(self, group: Group) -> bool:
        """Whether the built-in `update` changes neither an element nor its state where the gradient is zero."""
        return False

    def _gradients(self, is_elementwise: bool) -> tuple[dict[Tensor, Value], dict[Tensor, Selection]]:
        """Each gradient. Where only some rows of a table are to be updated, it is that of a selection of them."""
        gradients, selections = {}, {}
        for group in self.param_groups:
            for parameter in group.params:
                if is_table(parameter) and (rows := self._rows_to_update(parameter, group, is_elementwise)):
                    selections[parameter], gradients[parameter] = coalesced(rows, parameter.shape, is_elementwise)
                elif (gradient := gradient_of(parameter)) is not None:
                    gradients[parameter] = gradient
        return gradients, selections

    def _rows_to_update(self, table: Tensor, group: Group, is_elementwise: bool) -> Maybe | None:
        """A table's gradient as `Rows`, if it is sparse or if the dense rule would give the same result."""
        if not table.requires_grad:
            return None
        may_skip = is_elementwise and not group.weight_decay and self._ignores_zeros(group)
        cell = gradient_cell(table)
        return cell.sparse() if is_sparse(table) or (may_skip and read(cell) is None) else None

    def _update_flat(
        self, group: Group, parameters: list[Tensor], gradients: dict[Tensor, Value], settings: Group
    ) -> list[Tensor]:
        """Update the small parameters as one flat array, and return the others."""
        flat: FlatParameters | None = peek(group._flat)
        if flat is None or not flat.is_valid_for(parameters):
            store(group._flat, flat := FlatParameters(parameters, self._state))
        if flat.members:
            gradient, state = flat.flatten([gradients[member] for member in flat.members]), _State(flat.state)
            flat.commit(self._apply_rule(flat.weight, gradient, state, settings), state)
        return flat.others

    def _update(self, parameter: Tensor, gradient: Value, group: Group) -> None:
        cells = self._state[parameter]
        state = {name: _read_state(cell, parameter.dtype) for name, cell in cells.items()}
        weight, state = self._checked_step(read(parameter), gradient, state, group)
        for name, cell in cells.items():
            write(cell, state[name])
        write(parameter, weight)

    def _update_rows(self, table: Tensor, gradient: Value, group: Group, selection: Selection) -> None:
        """Run the rule between a gather and a scatter, on the weight and on all state that has a row for each row."""
        cells, row_cells = self._state[table], set(self._row_cells(table))
        # Other state, such as a count of steps, changes whenever the table has a gradient.
        parts = {n: selection if c in row_cells else Selection(None, selection.is_present) for n, c in cells.items()}
        old = selection.read(table), {name: _read_state(cells[name], table.dtype, parts[name].read) for name in cells}
        shown = {name: parts[name].shown(value) for name, value in old[1].items()}
        with np.errstate(all="ignore"):  # The rule may divide by the zeros of entries that are not used.
            weight, state = self._checked_step(selection.shown(old[0]), gradient, shown, group)
        selection.mark(table)
        for name, cell in cells.items():
            parts[name].write(cell, old[1][name], state[name])
        selection.write(table, old[0], weight)

    def _checked_step(self, weight: Value, gradient: Value, state: State, group: Group) -> tuple[Value, State]:
        """The new weight and state, in the shapes and dtypes of the old ones."""
        new = _State(state)
        updated = self._apply_rule(weight, gradient, new, group)
        if new.keys() != state.keys() or getattr(updated, "shape", None) != weight.shape:
            raise TypeError("update() must return the new weight, and use only the state that initial_state() made.")
        updated = updated if updated.dtype is weight.dtype else astype(updated, weight.dtype)
        return updated, {name: _cast_like(old, new[name], name) for name, old in state.items()}

    def _apply_rule(self, weight: Value, gradient: Value, state: State, group: Group) -> Value:
        if group.maximize:
            gradient = -gradient
        if group.weight_decay:
            weight, gradient = self.decay(weight, gradient, group)
        return self.update(weight, gradient, state, group)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({len(self._state)} parameters, lr={self.lr:g})"


class _State(dict[str, Value]):
    def __missing__(self, name: str) -> NoReturn:
        raise ValueError(
            f"initial_state() made no {name!r}. A setting that needs state, such as momentum, cannot be switched on "
            "later: make a new optimizer."
        )


def _read_state(cell: Cell, dtype: np.dtype[Any], reader: Callable[[Cell], Value] = read) -> Value:
    """Read one state entry for a weight of this dtype. Scalars stay in float64 without promoting the update."""
    value = peek(cell)
    if (value.dtype is dtype and value.ndim) or value.dtype.kind != "f":
        return reader(cell)
    if value.dtype != dtype and (value.shape or dtype == np.float64):
        # The model has been converted. This happens once, so it must not become part of a compiled step.
        store(cell, value.astype(dtype))
    return reader(cell) if value.shape else as_number(reader(cell))


def _cast_like(old: Value, new: Value, name: str) -> Value:
    """The new value with the shape and dtype of the old one, which compiled code overwrites in place."""
    old, new = [np.float64(each) if type(each) is float else as_array(each) for each in (old, new)]
    if new.dtype is old.dtype and new.shape == old.shape:
        return new
    if new.shape != old.shape or not np.can_cast(new.dtype, old.dtype, "same_kind"):
        raise TypeError(
            f"update() made {name!r} {new.dtype}{list(new.shape)}, but initial_state() made it "
            f"{old.dtype}{list(old.shape)}. Start from np.zeros_like(weight) for an array, or 0.0 for a number."
        )
    return astype(new, old.dtype)


def _clip_scale(gradients: Iterable[Value], limit: float) -> Value:
    # Float32 squares would overflow just when clipping is needed most.
    norm = np.sqrt(sum(accurate_sum(np.square(astype(gradient, np.float64))) for gradient in gradients))
    return as_number(np.minimum(limit / (norm + 1e-6), 1.0))


def _as_groups(parameters: Any) -> list[Mapping[str, Any]]:
    if isinstance(parameters, Tensor) or callable(parameters):
        raise TypeError("An optimizer takes a list of parameters, such as model.parameters().")
    items = _as_list(parameters)
    if not items:
        raise ValueError("The optimizer got no parameters. Assign layers or Parameters to the Module's attributes.")
    return items if isinstance(items[0], Mapping) else [{"params": items}]


def _as_list(parameters: Any) -> list[Any]:
    if isinstance(parameters, (set, frozenset)):
        raise TypeError("The order of a set changes between runs, which would mix up saved state. Pass a list.")
    return list(parameters)


def _checked_parameters(parameters: Any) -> list[Tensor]:
    parameters = [parameters] if isinstance(parameters, Tensor) else _as_list(parameters)
    for parameter in parameters:
        if not isinstance(parameter, Tensor):
            raise TypeError(f"An optimizer updates Tensors, not {type(parameter).__name__}. Pass model.parameters().")
        if not is_leaf(parameter):
            raise ValueError("A computed Tensor cannot be optimized. Wrap its value in nn.Parameter.")
        if type(parameter) is Tensor and not parameter.requires_grad:
            raise ValueError("A Tensor without requires_grad=True would never be updated. Make it an nn.Parameter.")
    return list(dict.fromkeys(parameters))
