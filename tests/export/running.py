"""Runs a file with ONNX Runtime or, on a Python that it has no build for, with onnx's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tests.export.drawing import nodes

try:
    import onnxruntime
except ModuleNotFoundError:
    onnxruntime = None


def run(path, *inputs):
    """The file's outputs, for its inputs in order."""
    if onnxruntime is None:
        file = onnx.load(path)
        if any(map(_is_beyond_the_reference, nodes(file.graph))):
            pytest.skip("The reference evaluator has no reversed Scan, and misshapes the stacks of a Loop.")
        session = ReferenceEvaluator(file)
        names = session.input_names
    else:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        names = [each.name for each in session.get_inputs()]
    with np.errstate(all="ignore"):
        return session.run(None, dict(zip(names, map(np.asarray, inputs), strict=True)))


def _is_beyond_the_reference(node):
    is_reversed = any(1 in each.ints for each in node.attribute if "directions" in each.name)
    return is_reversed or (node.op_type == "Loop" and len(node.output) > len(node.input) - 2)
