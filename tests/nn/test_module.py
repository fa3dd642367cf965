"""What every Module can do."""

import copy
import pickle

import numpy as np
import pytest
from numpy.testing import assert_array_equal, assert_equal

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim

X = np.random.default_rng(0).standard_normal((6, 2)).astype(np.float32)


class Holder(nn.Module):
    def __init__(self, **members):
        vars(self).update(members)


def network():
    return nn.Sequential(nn.Dense(2, 3, "relu"), nn.BatchNorm(3), tl.tanh, nn.Dropout(0.5), nn.Dense(3, 1))


def tied():
    model = nn.Sequential(nn.Dense(2, 2, bias=False), nn.Dense(2, 2, bias=False))
    model[1].weight = model[0].weight
    return model


def names(model):
    return [name for name, _ in model.named_parameters()]


def test_parameters_are_found_in_nested_containers():
    model = Holder(scale=nn.Parameter(1.0), parts={"a": [nn.Dense(1, 1, bias=False), (nn.Parameter([1.0]),)]}, size=3)
    assert names(model) == ["scale", "parts.a.0.weight", "parts.a.1.0"]
    model.parts["b"] = nn.Dense(1, 1)
    assert names(model)[3:] == ["parts.b.weight", "parts.b.bias"]


def test_a_reference_to_the_parent_is_not_followed():
    model = Holder(child=nn.Dense(1, 1))
    model.child.parent = model
    assert names(model) == ["child.weight", "child.bias"]


def test_layers_in_a_set_are_refused():
    with pytest.raises(TypeError, match="layers is a set"):
        Holder(layers={nn.Dense(1, 1)})


def test_constants_are_saved_but_activations_are_not():
    class Projection(nn.Module):
        def __init__(self):
            self.directions, self.layer = 2 * tl.random.normal(size=(2, 2)), nn.Dense(2, 1, bias=False)

        def forward(self, x):
            self.latest = self.layer(x @ self.directions)
            return self.latest

    model = Projection()
    model(X)
    with tl.no_grad():
        model(X)
    assert list(model.state_dict()) == ["directions", "layer.weight"]
    assert names(model) == ["layer.weight"]


def test_tied_weights_count_once_and_are_written_under_every_name():
    model = tied()
    assert names(model) == ["0.weight"]
    assert list(model.state_dict()) == ["0.weight", "1.weight"]


@pytest.mark.parametrize("name", ["0.weight", "1.weight"])
def test_tied_weights_are_read_from_any_name(name):
    model = tied()
    model.load_state_dict({name: np.eye(2)})
    assert_array_equal(model(X).numpy(), X)


def test_untied_weights_do_not_load_into_tied_ones():
    with pytest.raises(ValueError, match="differs from the weight that it is tied to"):
        tied().load_state_dict({"0.weight": np.eye(2), "1.weight": np.ones((2, 2))})


def test_a_state_dict_shares_nothing_with_the_model():
    model = nn.Dense(2, 1)
    state = model.state_dict()
    model.load_state_dict(state)
    expected = state["weight"].copy()
    state["weight"][...] = 7
    assert_array_equal(model.weight.numpy(), expected)


def test_loading_lists_every_mismatch_and_changes_nothing():
    model = nn.MLP([2, 3, 1])
    before = model.state_dict()
    state = {"0.weight": np.ones((3, 2)), "0.bias": np.ones(4), "1.weight": np.ones((1, 3), complex), "other": 1}
    with pytest.raises(ValueError) as caught:
        model.load_state_dict(state)
    for problem in ("other is not in", "0.bias has shape (4,)", "1.weight is complex128", "1.bias is missing"):
        assert problem in str(caught.value)
    assert_equal(model.state_dict(), before)


def test_loading_and_astype_keep_the_optimizer_attached():
    model = network()
    optimizer = optim.Adam(model.parameters())
    model.load_state_dict(network().state_dict())
    before = model.astype(np.float64).state_dict()
    losses.mse(model(X), 1.0).backward()
    optimizer.step()
    assert {str(value.dtype) for value in model.state_dict().values()} == {"float64", "int64"}
    assert (model[0].weight.numpy() != before["0.weight"]).any()


def test_astype_refuses_types_that_do_not_differentiate():
    with pytest.raises(TypeError, match="float32 or float64"):
        network().astype(np.float16)


def test_modes_reach_every_layer():
    model = network()
    assert not any(module.training for module in model.eval().modules())
    assert all(module.training for module in model.train().modules())


def test_a_frozen_module_gets_no_gradients_and_keeps_its_statistics():
    model = network()
    before = model[1].freeze().state_dict()
    model(X).sum().backward()
    assert [parameter.grad for parameter in model[1].parameters()] == [None, None]
    assert model[0].weight.grad is not None
    assert_equal(model[1].state_dict(), before)
    model.unfreeze()(X).sum().backward()
    assert model[1].weight.grad is not None
    assert model[1].num_batches_tracked.item() == 1


def test_a_plain_tensor_that_needs_a_gradient_survives_freezing():
    model = Holder(weight=tl.Tensor([1.0], requires_grad=True))
    assert [parameter.requires_grad for parameter in model.freeze().unfreeze().parameters()] == [True]


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent_and_keep_ties_modes_and_freezing(duplicate):
    model = nn.Sequential(tied(), network().freeze()).eval()
    expected, twin = model(X).numpy(), duplicate(model)
    model[0][0].weight.assign(np.zeros((2, 2)))
    assert_array_equal(twin(X).numpy(), expected)
    assert twin[0][0].weight is twin[0][1].weight
    assert [p.requires_grad for p in twin.parameters()] == [p.requires_grad for p in model.parameters()]


@pytest.mark.parametrize("activation", nn.dense.ACTIVATIONS)
def test_every_named_activation_pickles(activation):
    layer = nn.Dense(2, 3, activation)
    assert_array_equal(pickle.loads(pickle.dumps(layer))(X).numpy(), layer(X).numpy())


def test_the_summary_has_shapes_and_counts_and_changes_nothing():
    model = network()
    model[0].freeze()
    before = model.state_dict()
    lines = model.summary(X).splitlines()
    assert lines[2].split() == ["0", "Dense", "(6,", "3)", "9"]
    assert lines[-1] == "19 parameters, 10 trainable"
    assert model.training
    assert_equal(model.state_dict(), before)


def test_repr_shows_the_structure():
    expected = "Sequential(1: relu\n  0: Dense(2, 3, activation='linear')\n)"
    assert repr(nn.Sequential(nn.Dense(2, 3), tl.relu)) == expected


def test_a_shape_error_names_the_layer():
    model = nn.Sequential(nn.Dense(2, 3), nn.Sequential(nn.Dense(4, 1)))
    with pytest.raises(tl.ShapeError, match=r"In layer 1\.0 \(Dense\).*needs 4 features.*\(6, 3\)"):
        model(X)


def test_sequential_is_indexed_sliced_and_extended():
    model = nn.MLP([2, 3, 4, 1])
    assert_array_equal(model[-1](model[:2](X)).numpy(), model(X).numpy())
    model[2] = nn.Dense(4, 5)
    model.append(tl.softmax)
    assert (len(model), model(X).shape) == (4, (6, 5))


def test_loading_refuses_a_weight_that_would_become_infinite():
    model = nn.Dense(1, 1)
    with pytest.raises(ValueError, match="weight has values beyond the model's float32"):
        model.load_state_dict({"weight": np.array([[1e39]]), "bias": np.zeros(1)})
    model.load_state_dict({"weight": np.array([[1e38]]), "bias": np.array([-np.inf])})
    assert model.bias.item() == -np.inf
