"""The convolutional, recurrent and transformer examples reach their figures.

Runs that take long or download are made only if TINYGRAD_LITE_FULL is set.
"""

import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tinygrad_lite as tl

ROOT = Path(__file__).parents[2]
DATA = os.environ.get("TINYGRAD_LITE_DATA")
needs_data = pytest.mark.skipif(not DATA, reason="TINYGRAD_LITE_DATA does not name the folder with mnist/ and text/")
full = pytest.mark.skipif(not os.environ.get("TINYGRAD_LITE_FULL"), reason="TINYGRAD_LITE_FULL is not set")


def run(name, *arguments):
    command = [sys.executable, ROOT / "examples" / name, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUTF8": "1"}
    return subprocess.run(command, capture_output=True, encoding="utf-8", env=environment)


def output(name, *arguments):
    result = run(name, *arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def imported(name):
    return runpy.run_path(str(ROOT / "examples" / name))


def validation_loss(text):
    return float(re.search(r"Validation loss: ([\d.]+) \(compiled: True\)", text)[1])


@needs_data
@pytest.mark.parametrize(("epochs", "accuracy"), [(1, 97), pytest.param(10, 98.7, marks=full)])
@pytest.mark.long
def test_lenet(epochs, accuracy):
    text = output("mnist.py", "--data", Path(DATA, "mnist"), "--model", "lenet", "--epochs", epochs)
    assert "compiled: True" in text
    assert float(re.search(r"Test accuracy: ([\d.]+)%", text)[1]) >= accuracy


@needs_data
# The frequencies of the characters alone give 3.35.
@pytest.mark.parametrize(("steps", "loss"), [(150, 2.7), pytest.param(2000, 1.92, marks=full)])
@pytest.mark.long
def test_shakespeare(steps, loss):
    text = output("shakespeare.py", Path(DATA, "text/tinyshakespeare.txt"), "--steps", steps, "--length", 200)
    assert validation_loss(text) <= loss
    assert len(text.partition("True)\n\n")[2].removesuffix("\n")) == 200


def test_shakespeare_learns_any_text(tmp_path):
    verse = "Ξέρω ένα 🌲\n"
    (tmp_path / "verses.txt").write_text(verse * 100, encoding="utf-8-sig", newline="\r\n")
    text = output("shakespeare.py", tmp_path / "verses.txt", "--steps", 100, "--length", 100)
    assert f"1,100 characters, {len(set(verse))} distinct" in text
    assert verse in text


def test_names_reads_untidy_lists(tmp_path):
    names = [first + last for first in ("Zoë", "Al", "Jo ") for last in ("a", "na", "la", "lo")]
    (tmp_path / "names.txt").write_text(" \n\n".join(names * 2), encoding="utf-8-sig", newline="\r\n")
    assert f"12 names, {len(set(''.join(names)))} distinct letters" in output("names.py", tmp_path / "names.txt")


@pytest.mark.parametrize("example", ["shakespeare.py", "names.py"])
@pytest.mark.parametrize(
    ("contents", "message"), [(None, "No such file"), (b"caf\xe9", "saved as UTF-8"), (b"emma\n", r"has \d+ .* Pass")]
)
def test_unusable_files_are_named(example, contents, message, tmp_path):
    if contents:
        (tmp_path / "input.txt").write_bytes(contents)
    result = run(example, tmp_path / "input.txt")
    assert result.returncode == 1
    assert re.fullmatch(rf".*input\.txt.*{message}.*\n", result.stderr)


def loss_of_names_in_pytorch(path, epochs):
    """The example's model, data and optimizer, from PyTorch's own initial weights."""
    torch, example = pytest.importorskip("torch"), imported("names.py")
    alphabet, x, y = example["encode"](example["read"](path))
    x, y, cut = torch.tensor(x), torch.tensor(y), len(x) * 9 // 10
    torch.manual_seed(0)
    layers = [torch.nn.Embedding(len(alphabet), 32), torch.nn.LSTM(32, 128, batch_first=True)]
    embedding, lstm, head = model = torch.nn.ModuleList([*layers, torch.nn.Linear(128, len(alphabet))])
    optimizer = torch.optim.Adam(model.parameters(), lr=example["RATE"])

    def loss(rows):
        return torch.nn.functional.cross_entropy(head(lstm(embedding(x[rows]))[0]).mT, y[rows])

    for _ in range(epochs):
        for rows in torch.randperm(cut).split(example["BATCH"]):
            optimizer.zero_grad()
            loss(rows).backward()
            optimizer.step()
    return loss(slice(cut, None)).item()


@needs_data
@pytest.mark.parametrize("epochs", [1, pytest.param(8, marks=full)])
@pytest.mark.long
def test_names_does_as_well_as_pytorch(epochs):
    path = Path(DATA, "text/names.txt")
    expected, text = loss_of_names_in_pytorch(path, epochs), output("names.py", path, "--epochs", epochs)
    assert validation_loss(text) == pytest.approx(expected, rel=0.02)
    invented = re.search(r"New names: (.*)", text)[1].split(", ")
    assert len(invented) >= 10
    assert not set(invented) & set(path.read_text().split())


@pytest.fixture
def transformers():
    return pytest.importorskip("transformers")


def assert_same_logits(ours, theirs, tokens):
    expected = theirs.eval()(pytest.importorskip("torch").tensor([tokens])).logits[0].detach().numpy()
    for model in (ours, tl.jit(ours)):
        assert_allclose(model(np.array(tokens)).numpy(), expected, rtol=0, atol=1e-3)


def test_gpt2_loads_a_small_checkpoint(transformers, tmp_path):
    pytest.importorskip("torch").manual_seed(0)
    sizes = {"vocab_size": 11, "n_positions": 6, "n_embd": 8, "n_head": 2, "n_layer": 2}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0))
    for parameter in theirs.parameters():
        parameter.data.normal_()
    theirs.save_pretrained(tmp_path)
    example = imported("gpt2.py")
    ours = example["load"](tmp_path)
    assert_same_logits(ours, theirs, [3, 1, 4, 1, 5])
    assert len(example["continued"](ours, [3, 1], length=8, temperature=1)) == 10  # Longer than its context.


@full
def test_distilgpt2_gives_the_logits_and_the_text_of_transformers(transformers):
    name, prompt, example = "distilbert/distilgpt2", "The best way to learn a language is", imported("gpt2.py")
    theirs, tokenizer = (
        transformers.GPT2LMHeadModel.from_pretrained(name),
        transformers.AutoTokenizer.from_pretrained(name),
    )
    assert_same_logits(example["load"](example["folder_of"](name)), theirs, tokenizer.encode(prompt))
    tokens = theirs.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=10, do_sample=False)
    assert output("gpt2.py", prompt, "--length", 10, "--temperature", 0) == tokenizer.decode(tokens[0]) + "\n"
