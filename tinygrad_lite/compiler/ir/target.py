"""The target: the processor that a program is compiled for."""

import functools
from typing import NamedTuple

import llvmlite.binding as llvm

from tinygrad_lite.compiler.cores import shard_count
from tinygrad_lite.compiler.ir.extents import is_static
from tinygrad_lite.compiler.ir.graph import DType


class Target(NamedTuple):
    """A processor, in LLVM's terms. Work is laid out for its `cores`, however many threads then run it."""

    triple: str
    cpu: str
    features: str
    cores: int = 2

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def vector_bytes(self) -> int:
        return _vector_bytes(self.features)

    @property
    def registers(self) -> int:
        return 32 if self.vector_bytes == 64 or self.is_arm else 16

    def lanes(self, dtype: DType, extent: int) -> int:
        """The vector width for an axis: a whole register, or the smallest power of two that covers a short axis."""
        most = self.vector_bytes // max(dtype.itemsize, 4)
        return min(most, 1 << (max(extent, 1) - 1).bit_length()) if is_static(extent) else most


def host() -> Target:
    """The processor that this process runs on."""
    return Target(*_instruction_set(), shard_count())


@functools.cache
def _vector_bytes(features: str) -> int:
    names = features.split(",")
    return 64 if "+avx512f" in names else 32 if "+avx2" in names else 16


@functools.cache
def _instruction_set() -> tuple[str, str, str]:
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), llvm.get_host_cpu_features().flatten()
