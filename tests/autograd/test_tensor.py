import copy
import math
import pickle
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tinygrad_lite as tl
from tinygrad_lite import nn
from tinygrad_lite.errors import ShapeError


@pytest.fixture
def x():
    return tl.Tensor([1.0, 2.0], requires_grad=True)


@pytest.mark.parametrize(
    ("data", "requires_grad", "dtype"),
    [
        (1.5, False, np.float32),
        ([[1, 2.5]], False, np.float32),
        ([1, 2], False, np.int64),
        ([1, 2], True, np.float32),
        ([True], False, np.bool_),
        (np.ones(2), True, np.float64),
        (np.ones(2, ">f8"), True, np.float64),
        (np.ones(2, np.uint8), False, np.uint8),
    ],
)
def test_dtype_of_a_new_tensor(data, requires_grad, dtype):
    assert tl.Tensor(data, requires_grad).dtype == dtype


@pytest.mark.parametrize("data", [np.ones(2, int), np.ones(2, np.float16), [1j], "one", None, np.ma.ones(2)])
def test_what_cannot_have_a_gradient_is_refused(data):
    with pytest.raises(TypeError):
        tl.Tensor(data, requires_grad=True)


@pytest.mark.parametrize(
    ("other", "dtype"),
    [
        (2.0, np.float32),
        (np.float64(2), np.float32),
        (np.array(2.0), np.float32),
        ([2.0, 2.0], np.float32),
        (np.array([2, 2]), np.float32),
        (tl.Tensor([2, 2]), np.float32),
        (np.array([2.0, 2.0]), np.float64),
        (tl.Tensor(np.array(2.0)), np.float64),
    ],
)
def test_promotion(differentiate, other, dtype):
    value, gradient = differentiate(lambda x: x * other, [1, 2])
    assert_array_equal(value, np.array([2, 4], dtype), strict=True)
    assert_array_equal(gradient, np.array([2, 2], np.float32), strict=True)


def test_a_tensor_owns_its_values():
    source = np.zeros(2)
    tensor = tl.Tensor(source)
    source[0] = tensor.numpy()[1] = np.asarray(tensor)[1] = 1
    earlier, detached = tensor.numpy(), tensor.detach()
    tensor.assign(5)
    assert (earlier.tolist(), detached.tolist(), tensor.tolist()) == ([0, 0], [0, 0], [5, 5])


def test_gradients_accumulate_until_cleared(x):
    assert x.grad is None
    x.sum().backward()
    (2 * x).sum().backward()
    assert x.grad.tolist() == [3, 3]
    x.grad = None
    x.backward([4, 5])
    assert x.grad.tolist() == [4, 5]


def test_retain_grad(x):
    kept, dropped = 2 * x, 3 * x
    kept.retain_grad()
    (kept * dropped).sum().backward()
    assert (kept.grad.tolist(), dropped.grad, x.grad.tolist()) == ([3, 6], None, [12, 24])


def test_backward_needs_a_graph_and_a_fitting_gradient(x):
    with pytest.raises(ShapeError, match="needs a gradient"):
        (2 * x).backward()
    with pytest.raises(ShapeError, match=r"\(3,\).*\(2,\)"):
        (2 * x).backward(np.ones(3))
    with pytest.raises(RuntimeError, match="no graph"):
        x.detach().sum().backward()


def test_refused_backward_changes_nothing(x):
    stale = x * x
    stale.sum().backward()
    with pytest.raises(RuntimeError, match="retain_graph"):
        (stale + x).sum().backward()
    assert x.grad.tolist() == [2, 4]


def test_updates_in_place(x):
    same = x
    with pytest.raises(RuntimeError, match="no_grad"):
        x -= 1
    with tl.no_grad():
        x -= 1
    assert x is same and x.requires_grad and x.tolist() == [0, 1]
    total = first = 2 * x
    total += x
    assert (first.tolist(), total.tolist()) == ([0, 2], [0, 3])


def test_other_writes_name_the_remedy(x):
    with pytest.raises(AttributeError, match=r"numpy.*assign"):
        _ = x.data
    with pytest.raises(TypeError, match=r"\.at\[index\]\.set"):
        x[0] = 1
    with pytest.raises(RuntimeError, match="leaf"):
        (2 * x).assign(0)
    with pytest.raises(ShapeError, match=r"\(1,\).*\(2,\)"):
        x.assign([1.0])


def _add_to_array(x):
    array = np.zeros(2)
    array += x


def _store_in_array(x):
    np.zeros(2)[0] = x[0]


def _store_in_slice(x):
    np.zeros(2)[:] = x


@pytest.mark.parametrize(
    "drop",
    [
        np.asarray,
        np.array,
        np.float32,
        np.spacing,
        np.fft.fft,
        tl.Tensor,
        _add_to_array,
        _store_in_slice,
        pytest.param(lambda x: float(x[0]), id="float"),
        pytest.param(lambda x: complex(x[0]), id="complex"),
        pytest.param(lambda x: math.exp(x[0]), id="math.exp"),
        pytest.param(lambda x: tl.Tensor([x, x]), id="Tensor of a list"),
        pytest.param(lambda x: tl.Tensor([x[0], x[1]]), id="Tensor of scalars"),
        pytest.param(lambda x: np.sum([x, x]), id="sum of a list"),
        pytest.param(lambda x: x * [x[0], 1.0], id="list operand"),
        pytest.param(lambda x: np.ones(2).dot(x), id="array method"),
        pytest.param(lambda x: copy.deepcopy(2 * x), id="deepcopy"),
        pytest.param(lambda x: np.exp(x, out=np.zeros(2)), id="out"),
        pytest.param(lambda x: x.astype(complex), id="complex dtype"),
    ],
)
def test_no_gradient_is_dropped_silently(x, drop):
    with pytest.raises(TypeError):
        drop(x)


def test_storing_an_element_drops_no_gradient(x):
    with pytest.raises(ValueError, match="array element") as caught:  # NumPy wraps our error in its own.
        _store_in_array(x)
    assert "out.at[i].set(tensor)" in str(caught.value.__cause__)


def test_a_function_without_a_rule_is_named_and_works_without_gradients(x):
    with pytest.raises(TypeError, match="fft"):
        np.fft.fft(x)
    assert_array_equal(np.fft.fft(x.detach()), [3, -1])
    with tl.no_grad():
        assert_array_equal(np.fft.fft(x), [3, -1])


def test_values_can_always_be_read(x):
    total = x.sum()
    assert (total.item(), f"{total:.1f}", bool(total > 2)) == (3, "3.0", True)
    total.backward()
    assert float(total) == 3


def test_results_of_compiled_code_refuse_backward(x):
    result = tl.jit(lambda: x * x)()
    with pytest.raises(RuntimeError, match="jit"):
        (result * x).sum().backward()


def test_no_grad_is_per_thread(x):
    recorded = []
    with tl.no_grad():
        thread = threading.Thread(target=lambda: recorded.append((2 * x).requires_grad))
        thread.start()
        thread.join()
        recorded.append((2 * x).requires_grad)
    assert recorded == [True, False]


def test_no_grad_decorates_and_survives_errors(x):
    double = tl.no_grad()(lambda t: 2 * t)
    assert not double(x).requires_grad
    with pytest.raises(TypeError):
        double(None)
    assert (2 * x).requires_grad


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_copies_are_independent_leaves(x, duplicate):
    x.sum().backward()
    other = duplicate(x)
    (other * other).sum().backward()
    assert (other.tolist(), other.grad.tolist(), x.grad.tolist()) == ([1, 2], [3, 5], [1, 1])


def test_repr(x):
    assert repr(x) == "Tensor([1., 2.], requires_grad=True)"
    assert repr(x.astype(np.float64) + 1) == "Tensor([2., 3.], dtype=float64, op=add)"


def test_shape_errors_name_the_op_the_layer_and_the_shapes(run):
    model = nn.Sequential(nn.Dense(2, 3), nn.Sequential(nn.Dense(4, 1)))
    with pytest.raises(ShapeError, match=r"layer 1\.0 \(Dense\): matmul.*\(1, 4\).*\(5, 3\)"):
        run(model, np.ones((5, 2)))
    with pytest.raises(ShapeError, match=r"add.*\(2,\).*\(3,\)"):
        run(lambda a, b: a + b, tl.Tensor(np.ones(2)), tl.Tensor(np.ones(3)))
