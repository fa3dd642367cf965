"""Layers and models, composed from ops."""

from typing import TYPE_CHECKING

from tinygrad_lite.nn import init
from tinygrad_lite.nn.convolution import Conv1d, Conv2d, ConvTranspose1d, ConvTranspose2d
from tinygrad_lite.nn.dense import MLP, Dense, Sequential
from tinygrad_lite.nn.layers import Dropout, Embedding
from tinygrad_lite.nn.module import Module, Parameter
from tinygrad_lite.nn.normalization import BatchNorm, BatchNorm1d, BatchNorm2d, BatchNorm3d, LayerNorm, RMSNorm
from tinygrad_lite.nn.pooling import AvgPool1d, AvgPool2d, Flatten, GlobalAvgPool, MaxPool1d, MaxPool2d
from tinygrad_lite.nn.recurrent import GRU, LSTM, RNN
from tinygrad_lite.nn.transformer import MultiheadAttention, TransformerEncoder, TransformerEncoderLayer, attention
from tinygrad_lite.ops import hints

__all__ = [
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "AvgPool1d",
    "AvgPool2d",
    "BatchNorm",
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "Conv1d",
    "Conv2d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "Dense",
    "Dropout",
    "Embedding",
    "Flatten",
    "GlobalAvgPool",
    "LayerNorm",
    "MaxPool1d",
    "MaxPool2d",
    "Module",
    "MultiheadAttention",
    "Parameter",
    "RMSNorm",
    "Sequential",
    "TransformerEncoder",
    "TransformerEncoderLayer",
    "attention",
    "init",
]

if not TYPE_CHECKING:  # A type checker would take every name to exist.
    __getattr__ = hints.missing_attribute(__name__, hints.LAYERS)
