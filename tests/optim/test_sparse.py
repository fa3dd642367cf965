"""Steps that update only the rows of a table that they have used."""

import copy
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_lite as tl
from tests.optim.test_optimizers import Lion
from tinygrad_lite import nn, optim
from tinygrad_lite.testing import gradcheck

ROWS = 12
# With repeats, and with the last row, onto which entries that use no row are scattered.
BATCHES = np.array([[3, 1, 3, 11], [0, 1, 1, 5], [11, 7, 11, 3], [2, 2, 2, 2]])


class RowwiseLamb(optim.Optimizer):
    """A user's rule with one number of state for each row, and with norms over all rows."""

    def initial_state(self, weight, group):
        return {"squares": np.ones((len(weight), 1)), "steps": 0.0}

    def update(self, weight, gradient, state, group):
        state["steps"] = state["steps"] + 1
        state["squares"] = state["squares"] + np.mean(gradient**2, axis=1, keepdims=True)
        trust = np.linalg.norm(weight) / np.linalg.norm(gradient) / state["steps"]
        return weight - group.rate * trust * gradient / np.sqrt(state["squares"])


def table(rows=ROWS, width=3, **options):
    tl.seed(0)
    return nn.Embedding(rows, width, **{"sparse": True} | options).astype(np.float64)


def trained(embedding, loss, prepare=lambda step: step, kind=optim.AdamW, batches=BATCHES, **options):
    """The weight and the optimizer's state after a step on each batch."""
    optimizer = kind(embedding.parameters(), 0.1, **options)

    def step(indices):
        optimizer.zero_grad()
        loss(embedding, tl.Tensor(indices)).backward()
        optimizer.step()

    step = prepare(step)
    for indices in batches:
        step(indices)
    return embedding.state_dict() | optimizer.state_dict()


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name in expected:
        assert_allclose(found[name], expected[name], rtol=1e-10, atol=1e-13, err_msg=name)


def sines(embedding, indices):
    return np.sin(embedding(indices)).sum()


def by_hand(kind, batches, **options):
    """A dense optimizer takes each step on a parameter made of the rows that it uses."""
    embedding = table()
    weight, state = embedding.weight.numpy(), kind(embedding.parameters(), 0.1, **options).state_dict()
    for indices in batches:
        used, places = np.unique(indices, return_inverse=True)
        optimizer = kind([rows := nn.Parameter(weight[used])], 0.1, **options)
        optimizer.load_state_dict({name: each[used] if each.ndim else each for name, each in state.items()})
        np.sin(rows[places]).sum().backward()
        optimizer.step()
        weight[used] = rows.numpy()
        for name, each in optimizer.state_dict().items():
            state[name][used if each.ndim else ...] = each
    return {"weight": weight} | state


def test_adam_leaves_unused_rows_alone(prepare):
    for sparse, expected in (True, [0.9, 0.9256, 1]), (False, [0.8330, 0.9256, 1]):
        ones = nn.Embedding(3, 1, sparse=sparse, initializer=np.ones)
        found = trained(ones, lambda e, i: e(i).sum(), prepare, optim.Adam, np.array([[0], [1]]))
        assert_allclose(found["weight"].ravel(), expected, atol=5e-5)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (optim.SGD, {"weight_decay": 0.1, "maximize": True}),
        (optim.MomentumSGD, {"dampening": 0.2, "clip_norm": 0.5}),
        (optim.AdaGrad, {"lr_decay": 0.1}),
        (optim.RMSprop, {"centered": True, "momentum": 0.5}),
        (optim.AdamW, {"amsgrad": True}),
        (Lion, {"weight_decay": 0.1}),
        (RowwiseLamb, {}),
    ],
)
def test_each_rule_runs_on_the_rows_that_were_used(prepare, kind, options):
    assert_same(trained(table(), sines, prepare, kind, **options), by_hand(kind, BATCHES, **options))


def test_more_lookups_than_rows(prepare):
    batches = np.tile(BATCHES, 5)
    assert_same(trained(table(), sines, prepare, RowwiseLamb, batches), by_hand(RowwiseLamb, batches))


@pytest.mark.parametrize("padding", [1, 11])
def test_the_padding_row_is_never_used(prepare, padding):
    embedding = table(padding_idx=padding)
    embedding.weight.assign(table().weight)
    assert_same(trained(embedding, sines, prepare), by_hand(optim.AdamW, [each[each != padding] for each in BATCHES]))


def in_scan(embedding, indices):
    return tl.scan(lambda total, i: (total + sines(embedding, i), None), np.float64(0), indices)[0]


def in_while_loop(embedding, indices):
    def body(carry):
        return carry[0] + 1, carry[1] + sines(embedding, indices[carry[0]])

    return tl.while_loop(lambda carry: carry[0] < len(indices), body, (np.int64(0), np.float64(0)))[1]


def in_branches(embedding, indices):
    return tl.cond(indices[0] > 2, lambda: in_scan(embedding, indices), lambda: sines(embedding, indices))


@pytest.mark.parametrize(
    "loss",
    [
        lambda e, i: sines(e, i[:1]) + sines(e, i[1:].reshape(1, 3)),
        lambda e, i: np.sin(e.weight[i[:2] - ROWS]).sum() + np.sin(np.take(e.weight, i[2:], axis=0)).sum(),
        in_scan,
        in_while_loop,
        in_branches,
    ],
)
def test_any_way_to_look_rows_up(prepare, loss):
    assert_same(trained(table(), loss, prepare), by_hand(optim.AdamW, BATCHES))


def test_a_slice_uses_its_rows(prepare):
    found = trained(table(), lambda e, _: np.sin(e.weight[1:4]).sum() + np.sin(e.weight[-1, :]).sum(), prepare)
    assert_same(found, by_hand(optim.AdamW, [[1, 2, 3, 11]] * len(BATCHES)))


def if_odd(embedding, index):
    vector = embedding(index)
    return tl.cond(index % 2 == 1, lambda: np.sin(vector).sum(), lambda: np.float64(0))


@pytest.mark.parametrize(
    "loss",
    [
        lambda e, i: if_odd(e, i[0]) + 0 * sines(e, i[1:] * 0),
        lambda e, i: tl.scan(lambda total, index: (total + if_odd(e, index), None), sines(e, [4]), i)[0],
        lambda e, i: tl.scan(lambda last, index: (sines(e, index), last), np.float64(0), i)[1].sum(),
        lambda e, i: sines(e, i) + tl.cond(i[0] == 0, lambda: (e.weight**2).sum(), lambda: np.float64(0)),
    ],
)
def test_compiled_code_uses_no_row_that_an_eager_backward_pass_misses(loss):
    assert_same(trained(table(), loss, tl.jit), trained(table(), loss))


def test_a_tied_table_uses_every_row(prepare):
    def loss(embedding, indices):
        return np.sin(embedding(indices) @ embedding.weight.T).sum()

    assert_same(trained(table(), loss, prepare), trained(table(sparse=False), loss))


@pytest.mark.parametrize("rows", [ROWS, 200])
def test_gradients_add_up_over_calls(prepare, compilations, rows):
    embedding, batches = table(rows), np.tile(BATCHES[:3], (3, 1))
    optimizer = optim.AdamW(embedding.parameters(), 0.1)
    backward, step = prepare(lambda indices: sines(embedding, indices).backward()), prepare(optimizer.step)
    for _ in range(2):
        for indices in batches:
            backward(indices)
        step()
        optimizer.zero_grad()
    assert len(compilations) <= 2
    assert_same(embedding.state_dict() | optimizer.state_dict(), trained(table(rows), sines, batches=[batches] * 2))


def test_a_step_on_every_so_many_calls_settles_on_a_few_versions(compilations):
    def run(prepare):
        embedding = table(30_000, sparse=False)
        optimizer = optim.SGD(embedding.parameters(), 0.1)

        @prepare
        def accumulate(indices, is_last):
            sines(embedding, indices).backward()
            tl.cond(is_last, lambda: (optimizer.step(), optimizer.zero_grad()), lambda: (None, None))

        counts = []
        for _ in range(4):
            for number in range(20):
                accumulate(BATCHES[number % 4], np.array(number == 19))
            counts.append(len(compilations))
        assert counts[-2] == counts[-1]
        return embedding.state_dict()

    assert_same(run(tl.jit), run(lambda function: function))


def accumulating_in_scan(backward, step, batches):
    tl.scan(lambda _, indices: (None, backward(indices)), None, batches)
    step()


def stepping_in_scan(backward, step, batches):
    tl.scan(lambda _, indices: (backward(indices), step()), None, batches)


def in_either_branch(backward, step, batches):
    for indices in batches[:2]:
        tl.cond(indices[0] > 2, backward, lambda indices: backward(indices[:2]), indices)
    tl.cond(batches[0, 0] > 2, step, lambda: None)


@pytest.mark.parametrize("control", [accumulating_in_scan, stepping_in_scan, in_either_branch])
@pytest.mark.parametrize(("kind", "options"), [(optim.AdamW, {}), (optim.SGD, {"rows": 30_000, "sparse": False})])
def test_backward_and_step_within_control_flow(control, kind, options):
    def run(prepare):
        embedding = table(**options)
        optimizer = kind(embedding.parameters(), 0.1)

        def step():
            optimizer.step()
            optimizer.zero_grad()

        function = prepare(lambda batches: control(lambda i: sines(embedding, i).backward(), step, tl.Tensor(batches)))
        for shift in range(4):
            function(np.roll(np.tile(BATCHES, (2, 1))[:5], shift, axis=0))
        return embedding.state_dict() | optimizer.state_dict()

    assert_same(run(tl.jit), run(lambda function: function))


def test_grad_is_dense_and_can_be_clipped_by_value(prepare):
    class Clipping(optim.AdamW):
        def update(self, weight, gradient, state, group):
            return super().update(weight, np.clip(gradient, -0.5, 0.5), state, group)

    class Assigning(optim.AdamW):
        def step(self):
            for parameter in self.parameters:
                parameter.grad.assign(np.clip(parameter.grad, -0.5, 0.5))
            super().step()

    assert_same(trained(table(), sines, prepare, Assigning), by_hand(Clipping, BATCHES))


def test_an_assigned_gradient_uses_the_rows_that_are_not_zero():
    embedding = table()
    before = embedding.weight.numpy()
    (0 * sines(embedding, [1])).backward()
    embedding.weight.grad += np.eye(ROWS, 3, -9)
    optim.AdamW(embedding.parameters()).step()
    assert_array_equal(np.flatnonzero((embedding.weight.numpy() != before).any(axis=1)), [1, 9, 10, 11])


def test_a_gradient_that_is_set_to_zero_uses_no_row(prepare):
    class Zeroing(optim.AdamW):
        def zero_grad(self):
            super().zero_grad(set_to_none=False)

    assert_same(trained(table(), sines, prepare, Zeroing), by_hand(optim.AdamW, BATCHES))


def test_what_was_read_or_recorded_stays_as_it_was():
    embedding = table()
    trained(embedding, sines)
    vector, before = embedding(tl.Tensor(np.arange(3)).sum()), embedding.weight.numpy()
    trained(embedding, sines)
    assert_array_equal(vector.numpy(), before[3])
    view, before = embedding.weight[:4, :2], embedding.weight.numpy()
    trained(embedding, sines)
    assert_array_equal(view.numpy(), before[:4, :2])


def test_a_bad_index_changes_nothing(prepare):
    embedding = table()
    with pytest.raises(IndexError, match="out of bounds"):
        trained(embedding, lambda e, i: e.weight[i].sum(), prepare, batches=np.array([[0, ROWS]]))
    assert_array_equal(embedding.weight.numpy(), table().weight.numpy())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda each: pickle.loads(pickle.dumps(each))])
def test_a_copy_is_sparse_and_so_is_a_new_weight(duplicate):
    embedding = table()
    embedding.weight = nn.Parameter(embedding.weight.numpy())
    sines(embedding, BATCHES[0]).backward()
    embedding = duplicate(embedding)
    optim.AdamW(embedding.parameters(), 0.1).step()
    assert_array_equal(embedding.weight.numpy(), by_hand(optim.AdamW, BATCHES[:1])["weight"])


def test_other_tools_see_an_ordinary_table():
    embedding = table(padding_idx=3)
    gradcheck(lambda: sines(embedding, BATCHES[1]))
    assert "words" in str(tl.draw(sines(embedding, [1]), {"words": embedding.weight}))
    with tl.detect_anomaly(), pytest.raises(FloatingPointError, match="sqrt"):
        np.sqrt(embedding([1]) - embedding([1]).detach()).sum().backward()


@pytest.mark.parametrize(
    ("kind", "options"),
    [(optim.SGD, {}), (optim.AdaGrad, {"clip_norm": 0.1}), (optim.SGD, {"weight_decay": 0.1}), (optim.MomentumSGD, {})],
)
def test_skipping_rows_unasked_gives_the_dense_result(prepare, kind, options):
    def loss(embedding, indices):
        return np.sin(embedding.weight[indices - 5]).sum()

    found = trained(table(30_000, sparse=False), loss, prepare, kind, **options)
    dense = trained(table(30_000, sparse=False), lambda e, i: loss(e, i) + 0 * e.weight.sum(), kind=kind, **options)
    assert_same(found, dense)


@pytest.mark.parametrize(("kind", "sparse"), [(optim.SGD, False), (optim.AdaGrad, False), (optim.Adam, True)])
def test_a_step_has_no_array_or_loop_as_large_as_the_table(prepare, kind, sparse):
    embedding = table(20_000, 32, sparse=sparse)
    optimizer = kind(embedding.parameters())

    def step(indices):
        optimizer.zero_grad()
        in_branches(embedding, tl.Tensor(indices)).backward()
        optimizer.step()

    step = prepare(step)
    step(BATCHES[0])
    tracemalloc.start()
    step(BATCHES[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500_000
    if hasattr(step, "plan"):
        assert not re.search(r"kernel.* < \d{4}", step.stages(BATCHES[0])["plan_memory"])
