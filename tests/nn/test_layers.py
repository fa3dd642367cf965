"""Dense, Dropout, Embedding, the normalisations and the initialisers."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import integers
from numpy.testing import assert_allclose, assert_array_equal

import tinygrad_lite as tl
from tinygrad_lite import nn
from tinygrad_lite.testing import fuzz_gradients, gradcheck

LAYERS = {
    **{name: (lambda name=name: nn.Dense(3, 2, name), "(n,3)") for name in nn.dense.ACTIVATIONS},
    "Dense without a bias": (lambda: nn.Dense(3, 2, bias=False), "(n,t,3)"),
    "Dense of a vector": (lambda: nn.Dense(3, 2), "(3)"),
    "MLP": (lambda: nn.MLP([2, 3, 2], "tanh", "softmax"), "(n,2)"),
    "Dropout": (lambda: nn.Dropout(0.3), "(n,k)"),
    "LayerNorm": (lambda: nn.LayerNorm(3), "(n,3)"),
    "LayerNorm over two axes": (lambda: nn.LayerNorm((2, 2), bias=False), "(n,2,2)"),
    "RMSNorm": (lambda: nn.RMSNorm(3, eps=1e-5), "(n,3)"),
    "BatchNorm": (lambda: nn.BatchNorm(2), "(n,2)"),
    "BatchNorm of sequences": (lambda: nn.BatchNorm(2, affine=False), "(n,2,t)"),
    "BatchNorm in evaluation": (lambda: nn.BatchNorm(2).eval(), "(n,2)"),
}
# Each of our layers with PyTorch's name for it, the arguments of both, and the shape of an input.
TWINS = [
    (nn.Dense, "Linear", {"in_features": 3, "out_features": 2}, (4, 5, 3)),
    (nn.Dense, "Linear", {"in_features": 3, "out_features": 2, "bias": False}, (4, 3)),
    (nn.Embedding, "Embedding", {"num_embeddings": 4, "embedding_dim": 2}, (5, 3)),
    (nn.Embedding, "Embedding", {"num_embeddings": 4, "embedding_dim": 2, "padding_idx": -1}, (5, 3)),
    (nn.LayerNorm, "LayerNorm", {"normalized_shape": (5, 3)}, (4, 5, 3)),
    (nn.LayerNorm, "LayerNorm", {"normalized_shape": 3, "elementwise_affine": False, "eps": 0.1}, (4, 3)),
    (nn.RMSNorm, "RMSNorm", {"normalized_shape": 3}, (4, 5, 3)),
    (nn.BatchNorm, "BatchNorm1d", {"num_features": 3}, (4, 3)),
    (nn.BatchNorm, "BatchNorm1d", {"num_features": 3, "momentum": None, "affine": False}, (4, 3, 5)),
    (nn.BatchNorm, "BatchNorm2d", {"num_features": 3, "momentum": 0.3}, (1, 3, 2, 2)),
]


@pytest.fixture(params=[lambda function: function, tl.jit], ids=["eager", "compiled"])
def prepare(request):
    return request.param


def randomised(layer):
    for parameter in layer.parameters():
        parameter.assign(tl.random.normal(size=parameter.shape))
    return layer


@pytest.mark.parametrize(("make", "signature"), LAYERS.values(), ids=LAYERS)
def test_gradients(make, signature):
    fuzz_gradients(randomised(make()), signature)


@given(arrays(int, array_shapes(min_dims=0, max_side=3), elements=integers(0, 2)))
def test_gradients_of_an_embedding(indices):
    gradcheck(nn.Embedding(3, 2), indices)


@pytest.mark.parametrize(("kind", "name", "arguments", "shape"), TWINS, ids=[twin[1] for twin in TWINS])
def test_values_gradients_and_statistics_are_pytorchs(kind, name, arguments, shape):
    torch = pytest.importorskip("torch")
    ours, theirs = randomised(kind(**arguments)).astype(np.float64), getattr(torch.nn, name)(**arguments).double()
    theirs.load_state_dict({key: torch.tensor(value) for key, value in ours.state_dict().items()})
    random = np.random.default_rng(0)
    for training in (True, True, False):
        x = random.integers(4, size=shape) if kind is nn.Embedding else random.normal(1, 2, shape)
        our_x, their_x = (make(x, requires_grad=x.dtype == float) for make in (tl.Tensor, torch.tensor))
        our_y, their_y = ours.train(training)(our_x), theirs.train(training)(their_x)
        upstream = random.standard_normal(our_y.shape)
        our_y.backward(upstream)
        their_y.backward(torch.tensor(upstream))
        assert_allclose(our_y.numpy(), their_y.detach(), atol=1e-12)
        for mine, other in zip([our_x, *ours.parameters()], [their_x, *theirs.parameters()], strict=True):
            if other.requires_grad:
                assert_allclose(mine.grad.numpy(), other.grad, atol=1e-12)
    for key, value in theirs.state_dict().items():
        assert_allclose(ours.state_dict()[key], value, atol=1e-12)


@pytest.mark.parametrize("make", [lambda: nn.Dense(2, 2), *(lambda k=k: k(2) for k in (nn.LayerNorm, nn.BatchNorm))])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_input_is_cast_to_the_dtype_of_the_parameters(make, dtype):
    layer = make().astype(dtype)
    assert {layer(np.eye(2, dtype=kind)).dtype for kind in (bool, np.uint8, "f2", "f4", "f8")} == {np.dtype(dtype)}


def test_repeated_indices_add_their_gradients(prepare):
    layer = nn.Embedding(3, 1, initializer=lambda shape: [[2], [5], [7]])
    prepare(lambda indices: layer(indices).sum().backward())(np.array([0, 0, 2, 0]))
    assert layer.weight.grad.numpy().ravel().tolist() == [3, 0, 1]


@pytest.mark.parametrize("index", [-1, 3])
def test_an_embedding_refuses_an_index_outside_its_table(prepare, index):
    with pytest.raises(IndexError, match=f"Index {index} .* 0 to 2"):
        prepare(nn.Embedding(3, 2))(np.array([0, index]))


def test_an_embedding_refuses_floats(prepare):
    with pytest.raises(TypeError, match="integers, not float64"):
        prepare(nn.Embedding(3, 2))(np.array([1.0]))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.uint64])
def test_indices_may_be_of_a_type_narrower_than_the_table(prepare, dtype):
    layer = nn.Embedding(300, 2, padding_idx=299)
    assert_array_equal(prepare(layer)(np.array([127, 0], dtype)).numpy(), layer.weight.numpy()[[127, 0]])


def test_the_padding_vector_starts_at_zero():
    assert_array_equal(nn.Embedding(3, 2, padding_idx=1).weight.numpy().any(axis=1), [True, False, True])


def test_dropout_keeps_the_mean_and_is_off_in_evaluation(prepare):
    layer, x = nn.Dropout(0.2), np.ones(20_000, np.float32)
    call = prepare(layer)
    dropped = call(x).numpy()
    assert set(dropped) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.01)
    layer.eval()
    assert_array_equal(call(x).numpy(), x)


@pytest.mark.parametrize(("p", "expected"), [(0, {np.inf}), (0.5, {0, np.inf}), (1, {0})])
def test_a_dropped_infinity_is_zero(prepare, p, expected):
    x = tl.Tensor(np.full(50, np.inf), requires_grad=True)
    assert set(prepare(nn.Dropout(p))(x.detach()).numpy()) == expected
    nn.Dropout(p)(x).sum().backward()
    assert np.isfinite(x.grad.numpy()).all()


@pytest.mark.parametrize("activation", [tl.silu, tl.gelu, tl.softplus, tl.relu])
def test_rectifiers_take_infinities_quietly(activation):
    x = tl.Tensor([-np.inf, np.inf], requires_grad=True)
    y = activation(x)
    y.backward(np.ones(2))
    assert (y.numpy().tolist(), x.grad.numpy().tolist()) == ([0, np.inf], [0, 1])


@pytest.mark.parametrize(("kind", "shape"), [(nn.LayerNorm, (1, 4)), (nn.BatchNorm, (4, 1))])
def test_normalisation_does_not_cancel_far_from_zero(prepare, kind, shape):
    x = np.float32([-3, -1, 1, 3])
    normalised = prepare(kind(shape[1]))((x + 1e6).reshape(shape))
    assert_allclose(normalised.numpy().ravel(), x / np.sqrt(5), rtol=1e-5)


@pytest.mark.parametrize(
    ("name", "variance"),
    [("glorot_uniform", 2 / 400), ("glorot_normal", 2 / 400), ("he_uniform", 2 / 100), ("he_normal", 2 / 100)],
)
def test_initialisers_have_their_variance(name, variance):
    weight = nn.Dense(100, 300, initializer=getattr(nn.init, name)).weight.numpy()
    assert (weight**2).mean() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize(("activation", "variance"), [("relu", 2 / 100), (tl.gelu, 2 / 100), ("tanh", 2 / 400)])
def test_initial_weights_suit_the_activation(activation, variance):
    assert nn.Dense(100, 300, activation).weight.numpy().var() == pytest.approx(variance, rel=0.03)


@pytest.mark.parametrize("shape", [(3, 5), (5, 3)])
def test_orthogonal_weights_are_orthonormal(shape):
    assert_allclose(np.linalg.svdvals(nn.init.orthogonal(shape).numpy()), np.ones(3), rtol=1e-6)


@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda: nn.Dense(0, 2), "positive whole sizes"),
        (lambda: nn.Dense(2, 2, "rleu"), "Unknown activation 'rleu'.*relu"),
        (lambda: nn.Dense(2, 2, nn.Dropout), "not the class Dropout"),
        (lambda: nn.Dense(2, 3, initializer=lambda shape: np.ones(2)), r"\(3, 2\)"),
        (lambda: nn.Dense(1, 2)(np.ones(5)), "add an axis"),
        (lambda: nn.MLP([3]), "input size and an output size"),
        (lambda: nn.Sequential([nn.Dense(1, 1)]), "Steps are Modules or functions"),
        (lambda: nn.Dropout(1.5), "from 0 to 1"),
        (lambda: nn.Embedding(3, 2, padding_idx=3), "one of the 3 indices"),
        (lambda: nn.LayerNorm(0), "positive whole sizes"),
        (lambda: nn.LayerNorm(3, eps=-1), "eps"),
        (lambda: nn.BatchNorm(3, momentum=9), "momentum"),
        (lambda: nn.LayerNorm(3)(np.ones((3, 2))), r"\(3,\) on the last axes.*\(3, 2\)"),
        (lambda: nn.BatchNorm(3)(np.ones((2, 4, 3))), r"\(3,\) on axis 1.*\(2, 4, 3\)"),
    ],
)
def test_mistakes_are_named(attempt, message):
    with pytest.raises((ValueError, TypeError), match=message):
        attempt()
