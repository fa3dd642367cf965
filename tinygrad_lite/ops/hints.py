"""What to write in place of the PyTorch names that newcomers try first."""

from collections.abc import Callable, Mapping
from typing import NoReturn

METHODS = {
    "add_": "x.assign(x + value)",
    "chunk": "np.array_split(x, count, axis)",
    "clamp": "x.clip(low, high)",
    "clone": "x.copy()",
    "contiguous": "x itself",
    "copy_": "x.assign(value)",
    "cpu": "x itself",
    "dim": "x.ndim",
    "expand": "np.broadcast_to(x, shape)",
    "gather": "np.take_along_axis(x, indices, axis)",
    "masked_fill": "np.where(mask, value, x)",
    "multinomial": "tl.random.categorical(logits)",
    "numel": "x.size",
    "permute": "x.transpose(axes)",
    "pow": "x ** exponent",
    "to": "x.astype(dtype)",
    "topk": "np.top_k(x, k)",
    "unsqueeze": "np.expand_dims(x, axis)",
    "view": "x.reshape(shape)",
    **dict.fromkeys(("double", "float", "long"), "x.astype(dtype)"),
}
LAYERS = {
    "Linear": "nn.Dense",
    "ModuleDict": "a plain dict",
    "ModuleList": "a plain list",
    "functional": "tl.relu, tl.softmax, losses.mse and the like",
    "BCELoss": "the function losses.binary_cross_entropy",
    "BCEWithLogitsLoss": "the function losses.binary_cross_entropy_with_logits",
    "CrossEntropyLoss": "the function losses.cross_entropy",
    "L1Loss": "the function losses.mae",
    "MSELoss": "the function losses.mse",
    "LeakyReLU": "the function tl.leaky_relu",
    "LogSoftmax": "the function tl.log_softmax",
    **{
        name: f"the function tl.{name.lower()}"
        for name in ("ELU", "GELU", "ReLU", "Sigmoid", "SiLU", "Softmax", "Softplus", "Tanh")
    },
}
OPTIMIZERS = {"Adagrad": "optim.AdaGrad", "lr_scheduler": "one of optim.schedules as the optimizer's lr"}


def missing_attribute(owner: str, hints: Mapping[str, str]) -> Callable[[str], NoReturn]:
    """A function that raises the AttributeError for a missing name, with its hint if there is one."""

    def raise_error(name: str) -> NoReturn:
        remedy = f". In place of PyTorch's, use {hints[name]}." if name in hints else ""
        raise AttributeError(f"{owner} has no attribute {name!r}{remedy}")

    return raise_error


def missing_method(name: str) -> property:
    """A property that raises the hint for one of `METHODS`. `__getattr__` would slow down all other attributes."""
    return property(lambda self: missing_attribute("A Tensor", METHODS)(name), doc=f"An error. Use {METHODS[name]}.")
