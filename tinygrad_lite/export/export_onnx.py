"""`export_onnx`."""

from typing import Any

from tinygrad_lite.errors import import_extra
from tinygrad_lite.nn.module import Module
from tinygrad_lite.training.files import FilePath, write_atomically
from tinygrad_lite.training.inference import checked_model


def export_onnx(path: FilePath, model: Module, example: Any) -> None:
    """Write the model's forward pass in evaluation mode to an ONNX file, atomically. It needs the extra `onnx`.

    `example` is a batch of input, or a tuple of them for a model with several inputs. The file takes the same dtypes
    and shapes, with any number of rows up to a large limit. What it could not reproduce is a `TraceError` that names
    the line.
    """
    if isinstance(path, Module):
        raise TypeError("The path comes first: tl.export_onnx(path, model, example).")
    import_extra("onnx", "onnx")
    # These load onnx, which is optional, and the compiler, which is slow to load.
    from tinygrad_lite.export import dynamic_batch, tracing, writer  # noqa: PLC0415

    graph = dynamic_batch.dynamic_batch_graph(checked_model(model), tracing.Example(example))
    write_atomically(path, writer.to_model(graph, type(model).__name__).SerializeToString())
