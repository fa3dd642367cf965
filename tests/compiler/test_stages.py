import itertools

import llvmlite.binding as llvm
import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.compiler.codegen import native
from tinygrad_lite.compiler.codegen.driver import driver_source
from tinygrad_lite.compiler.ir.printer import Printer
from tinygrad_lite.compiler.ir.steps import HostCall
from tinygrad_lite.compiler.ir.target import Target, host
from tinygrad_lite.compiler.lower.control import lower
from tinygrad_lite.compiler.passes import memory
from tinygrad_lite.compiler.passes.fusion import fuse
from tinygrad_lite.compiler.pipeline import compile_graph, run_passes
from tinygrad_lite.compiler.trace.recorder import Recorder


def graph_of(function, *shapes):
    recorder = Recorder()
    inputs = [recorder.handle(recorder.input(np.ones(shape, np.float32))) for shape in shapes]
    return recorder.finish([function(*inputs).node], {})


def steps_of(function, *shapes):
    return fuse(lower(graph_of(function, *shapes), host())[0])


def test_repeats_dead_code_and_identities_leave_the_graph():
    def wasteful(x):
        np.log(x)
        return (np.exp(x) * 1 + np.exp(x)).reshape(6).reshape(2, 3).astype(np.float32)

    assert Printer().text(graph_of(wasteful, (2, 3))).splitlines() == [
        "v0: float32[2, 3] = input(order=C, number=0, is_sizable=False)",
        "v1: float32[2, 3] = exp(v0)",
        "v2: float32[2, 3] = add(v1, v1)",
        "return v2",
    ]


def test_each_stage_can_be_printed_and_no_state_changes():
    total = tl.Tensor(np.zeros(4, np.float32))

    @tl.jit
    def add_rows(xs):
        total.assign(tl.scan(lambda total, x: (total + x, None), total, xs, reverse=True)[0])

    stages = add_rows.stages(np.ones((3, 4), np.float32))
    assert stages["graph"].splitlines()[2:] == [
        "scan(length=3, reverse=True):",
        "  v2: float32[4] = carry(v1)",
        "  v3: float32[4] = row(v0)",
        "  v4: float32[4] = add(v2, v3)",
        "  next v2 = v4",
        "v5: float32[4] = final(v2)",
        "update v1 = v5",
        "return",
    ]
    loop = [
        "repeat 3 times:",
        "  kernel(i0 < 4):",
        "    %0: float32 = load t0[i0]",
        "    %1: float32 = load slot0[8 - 4*iteration + i0]",
        "    %2: float32 = add %0, %1",
        "    store %2, t0[i0]",
    ]
    assert "\n".join(loop) in stages["fuse"]
    assert "kernel(i0 < 1, i1 < 4); tile 1 x 4 along:" in stages["tile"]
    assert "t0: float32[4], at byte 0" in stages["plan_memory"]
    assert "fadd" in stages["llvm"]
    assert not total.numpy().any()


def test_graphs_that_differ_only_in_a_setting_share_a_program():
    first, second = (graph_of(lambda x, k=k: x * k, (4,)) for k in (0.123, 0.456))
    assert compile_graph(first) is compile_graph(second)


def test_views_become_strides():
    (kernel,) = steps_of(lambda x: x.T[::-1, 1:].reshape(3, 1, 3) + 1, (4, 3))
    assert str(kernel) == "kernel [3, 3]: add store"


def test_elementwise_work_joins_products_and_reductions():
    (product,) = steps_of(lambda x, w, b: np.tanh(x @ w + b).T, (5, 2, 7), (7, 9), (9,))
    assert (product.reduction, len(product.writes)) == ("dot", 1)
    (reduction,) = steps_of(lambda x: np.sqrt((x * x).sum(axis=1)), (5, 7))
    assert str(reduction) == "kernel [5]: add over [7] (multiply), sqrt store"


def test_the_update_runs_in_the_epilogue_of_the_weight_gradient():
    model = nn.MLP([20, 30, 5])
    optimizer = optim.Adam(model.parameters())

    @tl.jit
    def step(x, y):
        losses.mse(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    plan = step.plan(np.ones((8, 20)), np.ones((8, 5))).splitlines()
    (update,) = [line for line in plan if "kernel [20, 30]" in line]
    assert "dot over [8]" in update
    assert update.count("store") == 3  # The weight and two moments, but not the gradient.


def test_an_op_without_code_runs_in_numpy_between_kernels():
    def function(x):
        return np.linalg.inv(x + 2 * np.eye(3, dtype=np.float32)) * 2

    assert [isinstance(step, HostCall) for step in steps_of(function, (3, 3))] == [False, True, False]
    x = np.arange(9, dtype=np.float32).reshape(3, 3)
    np.testing.assert_allclose(tl.jit(function)(x), function(x), rtol=1e-6)


def deep(x, w):
    for _ in range(30):
        x = np.tanh(x @ w)
    return x


def test_buffers_are_aligned_reused_and_never_shared_while_live():
    steps = steps_of(deep, (9, 9), (9, 9))
    _, offsets, size, _ = memory.plan(steps)
    offsets = {buffer: offset for buffer, (offset,) in offsets.items()}
    assert size == 2 * 384
    assert all(offset % memory.ALIGNMENT == 0 for offset in offsets.values())
    for step in steps:
        spans = sorted((offsets[b], offsets[b] + b.bytes) for b in {*step.reads, *step.writes} if b in offsets)
        assert all(first[1] <= second[0] for first, second in itertools.pairwise(spans))


def test_identical_kernels_are_compiled_once():
    program = compile_graph(graph_of(deep, (9, 9), (9, 9)))
    assert (len(program.functions), len(set(program.functions.values()))) == (30, 1)


@pytest.mark.parametrize(
    "processor",
    [
        Target("aarch64-unknown-linux-gnu", "generic", "+neon"),
        Target("arm64-apple-darwin", "apple-m1", ""),
        Target("x86_64-pc-windows-msvc", "haswell", "+avx2,+fma"),
    ],
)
def test_valid_code_is_emitted_for_other_systems(processor):
    graph = graph_of(lambda x, w: tl.log_softmax(np.tanh(x @ w.T)).T[[0, 2]], (13, 37), (21, 37))
    kernels = [step for step in run_passes(graph, processor)[0].steps if not isinstance(step, HostCall)]
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    for source in (native.kernel_source(kernels, processor), driver_source(processor)):
        module = llvm.parse_assembly(source)
        module.triple = processor.triple
        module.verify()
        assert len(native.target_machine(processor).emit_object(module)) > 100


@pytest.mark.skipif(not host().is_x86, reason="It asks for x86-64 code.")
def test_a_large_stack_frame_is_probed_on_windows():
    windows = Target("x86_64-pc-windows-msvc", "skylake-avx512", "+avx512f")
    steps = run_passes(graph_of(lambda a, b: a @ b, (64, 64), (64, 64)), windows)[0].steps
    source = native.kernel_source([steps[-1]._replace(rows=24, columns=64)], windows)  # Its sums take 6 KB or more.
    assert "__chkstk" in native.target_machine(windows).emit_assembly(llvm.parse_assembly(source))
