"""Whole models pass the checker, and agree with their files at batch sizes other than the example's."""

import numpy as np
import pytest
from onnx import numpy_helper

import tinygrad_lite as tl
from tests.export.drawing import Function, floats, operators, symbols
from tests.export.running import run
from tinygrad_lite import nn


class Recurrent(nn.Module):
    def __init__(self, layer, **options):
        self.embedding, self.layer = nn.Embedding(65, 128), layer(128, 128, **options)
        self.head = nn.Dense(128 * (1 + self.layer.bidirectional), 65)

    def forward(self, tokens):
        outputs, state = self.layer(self.embedding(tokens))
        return self.head(outputs), state


class GPT(nn.Module):
    def __init__(self):
        self.tokens, self.positions = nn.Embedding(65, 128), nn.Embedding(64, 128)
        self.blocks = [nn.TransformerEncoderLayer(128, 4, 512, activation="gelu", norm_first=True) for _ in range(4)]
        self.norm, self.head = nn.LayerNorm(128), nn.Dense(128, 65)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(np.arange(tokens.shape[1]))
        for block in self.blocks:
            x = block(x, is_causal=True)
        return self.head(self.norm(x))


class Gated(nn.Module):
    def __init__(self):
        self.left, self.right = nn.Dense(3, 4), nn.Embedding(7, 4)
        self.output, self.mixing = nn.Parameter(0.5), np.arange(16, dtype=np.float32).reshape(4, 4)

    def forward(self, x, extra):
        hidden = self.left(x) * tl.sigmoid(self.right(extra["kind"])) * self.output
        return {"scores": tl.softmax(hidden @ self.mixing), "parts": (hidden, None, x), "count": len(x)}


def test_perceptron(check):
    model = nn.MLP([784, 128, 10])
    file = check(model, floats(784), example_size=1, sizes=(2, 64, 5000))
    stored = {each.name: numpy_helper.to_array(each) for each in file.graph.initializer}
    np.testing.assert_equal({name: stored[name] for name in model.state_dict()}, model.state_dict())
    assert (file.ir_version, [each.version for each in file.opset_import]) == (8, [18])
    for end, name, width in [(file.graph.input[0], "input", 784), (file.graph.output[0], "output", 10)]:
        assert end.name == name
        assert [axis.dim_param or axis.dim_value for axis in end.type.tensor_type.shape.dim] == ["batch", width]


def test_lenet(check):
    features = [nn.Conv2d(1, 6, 5, padding=2), tl.relu, nn.MaxPool2d(2), nn.Conv2d(6, 16, 5), tl.relu, nn.MaxPool2d(2)]
    file = check(nn.Sequential(*features, nn.Flatten(), nn.MLP([400, 120, 84, 10])), floats(1, 28, 28))
    assert [node.input[1] for node in file.graph.node if node.op_type == "Conv"] == ["0.weight", "3.weight"]


@pytest.mark.parametrize(
    ("layer", "options", "loops"),
    [(nn.LSTM, {}, 1), (nn.LSTM, {"num_layers": 2, "bidirectional": True}, 4), (nn.GRU, {}, 1), (nn.RNN, {}, 1)],
)
def test_recurrent_layers_stay_loops(check, layer, options, loops):
    names = operators(check(Recurrent(layer, **options), symbols(65, 64)).graph)
    assert names.count("Scan") == loops
    assert "Tanh" not in names


def test_gpt(check):
    assert operators(check(GPT(), symbols(65, 64)).graph).count("Erf") == 4


LAYERS = {
    "transposed": lambda: nn.ConvTranspose2d(4, 6, 4, stride=2, padding=1),
    "transposed and cropped": lambda: nn.ConvTranspose2d(4, 2, 2, padding=2, groups=2),
    "transposed and dilated": lambda: nn.ConvTranspose2d(4, 2, 3, stride=(3, 2), output_padding=1, dilation=2),
    "grouped": lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2),
    "uneven padding": lambda: nn.Conv2d(4, 2, 4, padding="same"),
    "reflected": lambda: nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
    "one axis": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, stride=2)),
    "max pool": lambda: nn.Sequential(nn.Conv2d(4, 2, 1), nn.MaxPool2d(3, 2, 1, ceil_mode=True)),
    "average pool": lambda: nn.Sequential(nn.Conv2d(4, 2, 1), nn.AvgPool2d(3, 2, 1), nn.GlobalAvgPool()),
}


@pytest.mark.parametrize("name", LAYERS)
def test_convolutions_are_conv_nodes(check, name):
    assert operators(check(LAYERS[name](), floats(4, 7, 8)).graph).count("Conv") == 1


def test_batch_norm_uses_its_running_statistics(check):
    model = nn.Sequential(nn.BatchNorm(3), nn.Dropout(0.5), nn.RMSNorm(5))
    model(3 * floats(3, 5)(16) + 2)
    assert "0.running_var" in [each.name for each in check(model, floats(3, 5)).graph.initializer]


def test_several_inputs_and_outputs_are_named_by_their_places(check):
    graph = check(Gated(), lambda size: (floats(3)(size), {"kind": symbols(7)(size)})).graph
    assert [each.name for each in graph.input] == ["input.0", "input.1.kind"]
    assert [each.name for each in graph.output] == ["output.scores", "output.parts.0", "output.parts.2", "output.count"]


def test_a_weight_may_have_the_name_of_the_output(check):
    model = Function(lambda x: x * model.output)
    model.output = nn.Parameter(2.0)
    assert [each.name for each in check(model, floats(3)).graph.initializer].count("output/weight") == 1


def test_a_tied_weight_is_stored_once(check):
    model = nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Dense(4, 9))
    model[1].weight = model[0].weight
    names = [each.name for each in check(model, symbols(9, 3)).graph.initializer]
    assert [name for name in names if "weight" in name] == ["0.weight"]


@pytest.mark.parametrize("index", [-1, 9])
@pytest.mark.parametrize("in_a_loop", [False, True])
def test_the_file_refuses_the_indices_that_an_embedding_refuses(check, path, index, in_a_loop):
    embedding = nn.Embedding(9, 4)
    looped = Function(lambda x: tl.scan(lambda _, column: (None, embedding(column)), None, x.T)[1])
    check(looped if in_a_loop else embedding, symbols(9, 3))
    with pytest.raises(Exception, match="reshape"):
        run(path, np.array([[0, index, 8]]))


def test_attention_with_a_padding_mask(check):
    layer = nn.MultiheadAttention(8, 2)
    model = Function(lambda x, hidden: layer(x, x, x, key_padding_mask=hidden))
    check(model, lambda size: (floats(3, 8)(size), symbols(2, 3)(size) == 1))


def test_float64(check):
    check(nn.MLP([3, 5, 2], "gelu", "sigmoid").astype(np.float64), floats(3, dtype=np.float64))
    check(nn.Dense(3, 2), floats(3, dtype=np.float64))


def test_a_deep_model_needs_no_recursion(check):
    check(nn.Sequential(*[np.negative] * 1100), floats(2), sizes=[3])
