"""The table that `Module.summary` returns."""

from typing import Any

from tinygrad_lite import trees
from tinygrad_lite.state import Mode

# While a summary is made, each Module leaves its output here, under its id.
recorded_outputs: Mode[dict[int, Any] | None] = Mode("recorded_outputs", default=None)


class Summary(str):
    """Text that shows without quotes at a prompt and in a notebook."""

    def __repr__(self) -> str:
        return str(self)

    @classmethod
    def of(cls, model: Any, outputs: dict[int, Any]) -> Summary:
        """The table for a model whose layers gave these outputs."""
        rows = [("Layer", "Type", "Output shape", "Parameters")]
        for name, module in model.named_modules():
            leaves, _ = trees.flatten(outputs.get(id(module)))
            shapes = ", ".join(str(leaf.shape) for leaf in leaves if hasattr(leaf, "shape"))
            count = sum(parameter.size for parameter in module.parameters())
            rows.append((name or "(model)", type(module).__name__, shapes, f"{count:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ["  ".join([*map(str.ljust, row[:-1], widths), row[-1].rjust(widths[-1])]) for row in rows]
        total = sum(parameter.size for parameter in model.parameters())
        trainable = sum(parameter.size for parameter in model.parameters() if parameter.requires_grad)
        return cls("\n".join([*lines, f"{total:,} parameters, {trainable:,} trainable"]))
