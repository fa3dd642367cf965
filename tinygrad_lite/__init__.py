"""A small, readable deep-learning library on NumPy that compiles training steps to vector code."""

from tinygrad_lite import functions, linalg, losses, nn, optim, random
from tinygrad_lite.autograd.control.cond import cond
from tinygrad_lite.autograd.control.scan import scan
from tinygrad_lite.autograd.control.while_loop import while_loop
from tinygrad_lite.autograd.custom import custom_gradient
from tinygrad_lite.autograd.drawing import draw
from tinygrad_lite.autograd.modes import detect_anomaly, no_grad
from tinygrad_lite.autograd.tensor import Tensor
from tinygrad_lite.autograd.transforms import grad, hessian, jacobian, jvp, value_and_grad, vjp
from tinygrad_lite.compiler.runtime.threads import get_num_threads, set_num_threads
from tinygrad_lite.errors import CheckpointError, DivergenceError, RangeError, ShapeError, TraceError
from tinygrad_lite.export.export_onnx import export_onnx
from tinygrad_lite.functions import *  # noqa: F403
from tinygrad_lite.jit.function import jit
from tinygrad_lite.ops.activations import (
    elu,
    gelu,
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    silu,
    softmax,
    softplus,
)
from tinygrad_lite.ops.special import erf
from tinygrad_lite.random import seed
from tinygrad_lite.training import callbacks
from tinygrad_lite.training.files import load, save
from tinygrad_lite.training.fit import fit
from tinygrad_lite.training.history import History
from tinygrad_lite.training.inference import evaluate, predict

__all__ = [
    "CheckpointError",
    "DivergenceError",
    "History",
    "RangeError",
    "ShapeError",
    "Tensor",
    "TraceError",
    "callbacks",
    "cond",
    "custom_gradient",
    "detect_anomaly",
    "draw",
    "elu",
    "erf",
    "evaluate",
    "export_onnx",
    "fit",
    "gelu",
    "get_num_threads",
    "grad",
    "hessian",
    "jacobian",
    "jit",
    "jvp",
    "leaky_relu",
    "linalg",
    "load",
    "log_softmax",
    "logsumexp",
    "losses",
    "nn",
    "no_grad",
    "optim",
    "predict",
    "random",
    "relu",
    "save",
    "scan",
    "seed",
    "set_num_threads",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "value_and_grad",
    "vjp",
    "while_loop",
]
__all__ += functions.__all__
