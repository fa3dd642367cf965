"""Turns kernels into machine code with llvmlite, each distinct kernel once.

llvmlite ends the process where Python would raise, so each library owns its context, target machine and engine, and
symbols are resolved before anything runs.
"""

import ctypes
import functools
import os
import re
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

import llvmlite
import llvmlite.binding as llvm

from tinygrad_lite.compiler.codegen import cache
from tinygrad_lite.compiler.codegen.builder import Builder
from tinygrad_lite.compiler.codegen.driver import driver_source
from tinygrad_lite.compiler.codegen.loops import emit_kernel
from tinygrad_lite.compiler.codegen.scans import emit_scan
from tinygrad_lite.compiler.ir.buffers import Access, Buffer
from tinygrad_lite.compiler.ir.extents import Extent, Symbol, symbolic
from tinygrad_lite.compiler.ir.graph import DType
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel
from tinygrad_lite.compiler.ir.steps import PrefixScan
from tinygrad_lite.compiler.ir.target import Target
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.ops.primitive import Shape

# A prefetch kernel is called through its address, so which one it is makes no difference to the code.
_ANY_PREFETCH = Tiled(Kernel((), ()), 1, 1)
_OPTIONS = {"opt": 2, "jit": True}
_DECLARATION = re.compile(r"declare .*")

lock = threading.RLock()
if hasattr(os, "register_at_fork"):  # A child must not inherit a compilation that is half done.
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)


class Library:
    """Object files loaded as machine code, which lives as long as this object."""

    def __init__(self, objects: Sequence[bytes], target: Target) -> None:
        with lock:
            llvm.check_jit_execution()  # Where the system forbids generated code, running it would crash.
            self._context = llvm.create_context()
            empty = llvm.parse_assembly("", self._context)
            self._engine = llvm.create_mcjit_compiler(empty, target_machine(target))
            self._objects = objects  # LLVM may read them where they lie.
            for code in objects:
                self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))

    def address(self, name: str) -> int:
        """The address of a function. The first call links the objects."""
        return int(self._engine.get_function_address(name))

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        # At exit this module's names may be gone, and a thread that will never run again may hold the lock.
        if is_finalizing():
            self._free()
        else:
            with lock:
                self._free()

    def _free(self) -> None:
        self.__dict__.pop("_engine", None)  # Its module must go before the context that it was made in.
        self.__dict__.clear()


@dataclass(eq=False)
class Function:
    """A compiled kernel."""

    address: int
    library: Library


@dataclass(eq=False)
class Driver:
    """The native loop that runs programs, and the addresses of its companions."""

    run: Callable[..., int]
    run_each: int
    with_subnormals: int
    worker: int
    library: Library


_functions: weakref.WeakValueDictionary[Hashable, Function] = weakref.WeakValueDictionary()


def target_machine(target: Target) -> llvm.TargetMachine:
    """Explicit vector code gains nothing from LLVM's IR passes, so only its code generator is used."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(target.triple)
    return machine.create_target_machine(cpu=target.cpu, features=target.features, **_OPTIONS)


def compile_kernels(kernels: Sequence[Tiled | PrefixScan], target: Target) -> list[Function]:
    """The machine code of each kernel."""
    keys = [(_cache_key(kernel), target) for kernel in kernels]
    with lock:
        found = {key: function for key in keys if (function := _functions.get(key)) is not None}
        missing = {key: tiled for key, tiled in zip(keys, kernels, strict=True) if key not in found}
        if missing:
            sources = [_kernel_source(kernel, target) for kernel in missing.values()]
            library, symbols = _library(sources, target)
            for key, symbol in zip(missing, symbols, strict=True):
                found[key] = _functions[key] = Function(library.address(symbol), library)
    return [found[key] for key in keys]


def kernel_source(kernels: Sequence[Tiled | PrefixScan], target: Target) -> str:
    """A module of LLVM IR that defines `kernel0`, `kernel1` and so on."""
    return _module({f"kernel{number}": _kernel_source(kernel, target) for number, kernel in enumerate(kernels)})


@functools.cache
def driver(target: Target) -> Driver:
    """The compiled driver."""
    library, _ = _library([driver_source(target)], target)
    signature = ctypes.CFUNCTYPE(ctypes.c_int)  # Declaring the argument would only add a conversion to every call.
    run, run_each, with_subnormals, worker = map(library.address, ["run", "run_each", "with_subnormals", "worker"])
    return Driver(signature(run), run_each, with_subnormals, worker, library)


def _library(sources: Sequence[str], target: Target) -> tuple[Library, list[str]]:
    """Machine code for some LLVM IR, from the disk if it is there, and the name that each `@kernel` has in it."""
    toolchain = f"{llvmlite.__version__} {llvm.llvm_version_info} {_OPTIONS} {target.triple} {target.cpu}"
    keys = [cache.key_of(toolchain, target.features, source) for source in sources]
    entries = cache.load(keys)
    cached = {key for entry in entries for key in entry.keys}
    if missing := {key: source for key, source in zip(keys, sources, strict=True) if key not in cached}:
        entries.append(cache.Entry(list(missing), _object_code(_module(missing), target)))
    library = Library([entry.contents for entry in entries], target)
    # Windows grows a stack a page at a time, so LLVM has each larger frame call the system's probe.
    probes = ["__chkstk"] * ("windows" in target.triple)
    for name in re.findall(r"declare \S+ @(\w+)\(", "".join(sources)) + probes:
        if not llvm.address_of_symbol(name):
            raise RuntimeError(f"The C library of this process has no function {name}.")
    if missing:
        cache.store(entries[-1])
    return library, keys


def _object_code(source: str, target: Target) -> bytes:
    with (
        lock,
        llvm.create_context() as context,
        target_machine(target) as machine,
        llvm.parse_assembly(source, context) as module,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


def _module(sources: dict[str, str]) -> str:
    """One module from several, in each of which `@kernel` gets the name that it has here."""
    text = "\n".join([source.replace("@kernel", f"@{name}") for name, source in sources.items()])
    return "\n".join([*sorted(set(_DECLARATION.findall(text))), _DECLARATION.sub("", text)])


def _kernel_source(kernel: Tiled | PrefixScan, target: Target) -> str:
    attributes = f'nounwind "min-legal-vector-width"="{8 * target.vector_bytes}"'
    lines: list[str] = []
    for builder in _emitted("kernel", kernel, target):
        linkage = "internal" * ("." in builder.name)
        head = f"define {linkage} void @{builder.name}({', '.join(builder.parameters)}) {attributes} {{"
        lines += [*sorted(builder.declarations), head, *builder.lines, "  ret void", "}"]
    return "\n".join(lines)


def _cache_key(kernel: Tiled | PrefixScan) -> Hashable:
    if isinstance(kernel, PrefixScan):
        return kernel.operation, kernel.shape, kernel.array.buffer.dtype
    return _abstract(kernel, lambda place, dtype, strides: (place, strides))


def _emitted(name: str, kernel: Tiled | PrefixScan, target: Target) -> list[Builder]:
    if isinstance(kernel, PrefixScan):
        return [emit_scan(name, kernel, target)]
    numbered = _abstract(kernel, lambda place, dtype, strides: Access(Buffer(0, dtype, place), 0, strides))
    return emit_kernel(name, numbered, target)


def _abstract(tiled: Tiled, describe: Callable[[int, DType, Shape], object]) -> Tiled:
    """A kernel with each access and symbolic extent described by its place among the arguments."""
    kernel, arguments = tiled.kernel, list(enumerate(tiled.kernel.arguments))
    # All have one hint, so that the code depends on none.
    symbols: dict[object, int] = {each: symbolic(Symbol(n, 1)) for n, each in arguments if isinstance(each, Extent)}

    def renamed(numbers: Shape) -> Shape:
        return tuple([symbols.get(each, each) for each in numbers])

    def code(instructions: Sequence[Instruction]) -> tuple[Instruction, ...]:
        return tuple([Instruction(*each[:3], described.get(each.argument, each.argument)) for each in instructions])

    accesses = [(place, each) for place, each in arguments if isinstance(each, Access)]
    described = symbols | {each: describe(place, each.buffer.dtype, renamed(each.strides)) for place, each in accesses}
    kernel = Kernel(
        renamed(kernel.shape), code(kernel.body), kernel.reduction, renamed(kernel.reduced), code(kernel.terms)
    )
    return tiled._replace(kernel=kernel, cycles=0, parts=1, prefetch=tiled.prefetch and _ANY_PREFETCH)
