"""The verifier accepts a legal program, and names each fault that is seeded in it."""

from dataclasses import replace

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.ir.buffers import Access, Buffer, dense
from tinygrad_lite.compiler.ir.graph import ROW, STACK
from tinygrad_lite.compiler.ir.kernels import Instruction, Kernel, copy, fill
from tinygrad_lite.compiler.ir.steps import If, Loop, MemoryPlan, Parallel, While
from tinygrad_lite.compiler.ir.tiled import Tiled
from tinygrad_lite.compiler.ir.verifier import verify
from tinygrad_lite.ops.primitive import PRIMITIVES

FLOAT, INT, BOOL = map(np.dtype, (np.float32, np.int64, bool))
X, Y, FLAG = dense((8,), FLOAT, slot=0), dense((8,), FLOAT, slot=1), dense((), BOOL, slot=2)
A, B, C = (dense((8,), FLOAT) for _ in range(3))
PRIVATE = Access(Buffer(4, FLOAT, copies=2), 0, (1,))
LOAD, STORE = Instruction("load", FLOAT, (), X), Instruction("store", FLOAT, (0,), Y)


@pytest.fixture
def graph(monkeypatch):
    """That of a scan and then a cond."""

    def function(xs):
        last, stack = tl.scan(lambda total, x: (total + x, total), xs[0], xs)
        return tl.cond(last[0] > 0, np.sin, np.cos, stack)

    stages = {}
    monkeypatch.setattr(pipeline, "observers", [verify, stages.__setitem__])
    tl.jit(function).stages(np.ones((3, 2), np.float32))
    return stages["graph"]


def node(graph, primitive):
    return next(each for each in graph.nodes if each.primitive is PRIMITIVES.get(primitive, primitive))


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        (lambda g: g.regions[0].body.reverse(), "an operand of add is out of scope"),
        (lambda g: g.outputs.append(node(g, "add")), "an output is out of scope"),
        (lambda g: setattr(node(g, "sin"), "operands", (node(g, "add"),)), "an operand of sin is out of scope"),
        (lambda g: setattr(node(g, "sin"), "dtype", INT), "sin of .* cannot give int64"),
        (lambda g: setattr(node(g, "add"), "shape", (3,)), "add has the wrong shape"),
        (lambda g: setattr(node(g, ROW), "dtype", INT), "a stack does not fit"),
        (lambda g: setattr(node(g, STACK), "shape", (4, 2)), "a stack does not fit"),
        (lambda g: setattr(g.regions[1], "predicate", g.inputs[0]), "not a boolean scalar"),
        (lambda g: g.regions[0].carries.update(dict.fromkeys(g.regions[0].carries, g.inputs[0])), "changes its type"),
        (lambda g: g.updates.update({g.inputs[0]: node(g, "greater")}), "an update changes the type"),
    ],
)
def test_faults_in_a_graph(graph, fault, words):
    fault(graph)
    with pytest.raises(AssertionError, match=words):
        verify("graph", graph)


def halves(*body, stride=4):
    return Parallel(list(body), 2, {X.buffer: 4, Y.buffer: stride})


def test_legal_steps():
    rows = Loop([copy((2,), X._replace(loop_stride=2), A._replace(offset=6, loop_stride=-2))], 4)
    verify("lower", [rows, While([halves(copy((4,), X, PRIVATE), copy((4,), PRIVATE, Y))], FLAG)])


@pytest.mark.parametrize(
    ("step", "words"),
    [
        (Kernel((8,), (STORE, LOAD)), "store uses an undefined value"),
        (Kernel((8,), (LOAD, Instruction("cast", INT, (0,)), STORE._replace(operands=(1,)))), "store has the wrong"),
        (Kernel((8,), (LOAD, Instruction("less", FLOAT, (0, 0)), STORE)), "less has the wrong types"),
        (Kernel((8,), (LOAD, STORE._replace(operands=(0, 0)))), "store has the wrong types"),
        (Kernel((8,), (Instruction("reduced", FLOAT), STORE)), "reduced has the wrong types"),
        (copy((9,), X, Y), "out of bounds"),
        (copy((2,), X.with_strides([-1]), Y), "out of bounds"),
        (Loop([copy((2,), X._replace(loop_stride=2), Y)], 5), "out of bounds"),
        (halves(copy((4,), X, Y), stride=5), "out of bounds"),
        (copy((2,), X._replace(loop_stride=2), Y), "not in a loop"),
        (copy((8,), A, Y), "before any write"),
        (copy((8,), X, A, "accumulate"), "before any write"),
        (If([], dense((), FLOAT, slot=2)), "not a boolean"),
        (halves(While([], FLAG)), "must not fork or return to Python"),
        (halves(halves()), "must not fork or return to Python"),
        (halves(copy((4,), X, Y), stride=0), "all shards write the same"),
        (halves(copy((4,), X, Y), stride=3), "shards overlap"),
        (halves(fill((2,), Y), copy((2,), Y._replace(offset=1), PRIVATE), stride=2), "shards overlap"),
        (replace(halves(fill((4,), PRIVATE)), shards=3), "a copy for each shard"),
        (Tiled(copy((8,), X, Y.with_strides([0]), "accumulate"), 1, 1, split=0, parts=2), "write the same elements"),
    ],
)
def test_faults_in_steps(step, words):
    with pytest.raises(AssertionError, match=f"(?s){words}.*at the stage 'fuse'"):
        verify("fuse", [step])


@pytest.mark.parametrize(
    "region", [lambda body: Loop(body, 2), lambda body: While(body, FLAG), lambda body: Parallel(body, 2)]
)
def test_memory_is_reused_only_after_its_last_use_in_any_iteration_or_shard(region):
    def plan(steps, last):
        return MemoryPlan(steps, {A.buffer: [0], B.buffer: [32], C.buffer: [last]}, 96)

    first, *rest = fill((8,), A), copy((8,), A, B), copy((8,), B, C), copy((8,), C, Y)
    verify("plan_memory", plan([first, *rest], last=0))
    verify("plan_memory", plan([first, region(rest)], last=64))
    for faulty in plan([first, *rest], last=4), plan([first, region(rest)], last=0):
        with pytest.raises(AssertionError, match="live buffers overlap"):
            verify("plan_memory", faulty)
    with pytest.raises(AssertionError, match="outside the arena"):
        verify("plan_memory", plan([first, *rest], last=68))
