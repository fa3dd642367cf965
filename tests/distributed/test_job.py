"""Messages, files, output and failure in a job of two ranks."""

import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PRELUDE = f"""
import os, sys
sys.path.append({str(Path(__file__).parent)!r})
import numpy as np
import tinygrad_lite as tl
from runs import CLASSES, X, call_of, outcome, with_layer
from tinygrad_lite import distributed, nn
from tinygrad_lite.distributed import fit, rank

def eager(name="plain", **changes):
    return call_of(name) | {{"compile": False}} | changes

def around(layer, **changes):
    model = with_layer(layer)["model"]
    return eager(model=model, optimizer=tl.optim.SGD(model.parameters()), **changes)

def say(*words):  # In one write, so that the lines of two ranks do not mix.
    sys.stdout.write(" ".join(map(str, words)) + "\\n")
"""


@pytest.fixture
def job(mpiexec, tmp_path):
    return lambda script: mpiexec("-c", PRELUDE + textwrap.dedent(script), folder=tmp_path)


def lines(result):
    assert result.returncode == 0, result.stderr
    return sorted(result.stdout.splitlines())


def test_a_compiled_step_has_one_all_reduce_in_the_models_dtype(job):
    script = """
        from types import SimpleNamespace
        from tinygrad_lite.distributed import job, shard
        sent = []
        def all_reduce(part, total):
            sent.append(part.dtype)
            job.world.Allreduce(part, total)
        shard.world = SimpleNamespace(Allreduce=all_reduce)
        history = fit(**around(nn.Dropout(), compile=None, metrics=["accuracy"], validation_data=(X, CLASSES)))
        say(history.compiled, len(sent), *set(sent))
    """
    assert lines(job(script)) == ["True 16 float32"] * 2  # Four epochs of four batches.


def test_ranks_on_one_machine_share_its_cores(job, monkeypatch):
    for name in "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    script = """
        from threadpoolctl import threadpool_info
        say(tl.get_num_threads(), *[each["num_threads"] for each in threadpool_info()])
    """
    alone = subprocess.check_output([sys.executable, "-c", PRELUDE + textwrap.dedent(script)]).split()
    share = max(1, int(alone[0]) // 2)
    assert lines(job(script)) == [" ".join(str(min(share, int(count))) for count in alone)] * 2


def test_only_the_first_rank_prints_and_saves_and_all_resume_from_its_file(job, tmp_path):
    script = """
        os.mkdir(f"disk{rank}")
        os.chdir(f"disk{rank}")
        def call(**changes):
            callbacks = [tl.callbacks.EarlyStopping(min_delta=9), lambda *_: print("hi")]
            return eager("dropout", callbacks=callbacks, **changes)
        unbroken = outcome(fit, call(verbose=True))
        fit(**call(epochs=2, checkpoint="run.safetensors"))
        np.testing.assert_equal(outcome(fit, call(checkpoint="run.safetensors", resume=True)), unbroken)
    """
    assert [line.split("  ")[0] for line in lines(job(script))] == [f"epoch {n}/4" for n in (1, 2, 3, 4)] + ["hi"] * 8
    assert [path.relative_to(tmp_path).as_posix() for path in tmp_path.glob("*/*")] == ["disk0/run.safetensors"]


def test_the_first_ranks_callbacks_and_source_decide(job):
    script = """
        def steered(is_steering):
            call = eager()
            def steer(epoch, logs):
                if is_steering:
                    call["optimizer"].lr = tl.random.uniform(0, 0.1).item()
                    return epoch == 1
            batches = [(X[:15], CLASSES[:15])] * (2 if is_steering else 3)
            return call | {"callbacks": [steer], "x": batches, "y": None, "batch_size": None}
        together, alone = outcome(fit, steered(rank == 0)), outcome(tl.fit, steered(True))
        say(len(together["loss"]), all(np.allclose(together[key], alone[key], rtol=1e-9, atol=0) for key in alone))
    """
    assert lines(job(script)) == ["2 True"] * 2


def test_a_models_own_noise_differs_between_ranks(job):
    script = """
        draws = []
        def noisy(x):
            if x.requires_grad:
                draws.extend(tl.random.random(len(x), np.float64).numpy())
            return x
        fit(**around(noisy, x=X[:45], y=CLASSES[:45]))
        say(*draws)
    """
    first, second = (set(line.split()) for line in lines(job(script)))
    assert len(first | second) == 4 * 45


def test_a_layer_that_only_one_rank_runs_is_trained_on_both(job):
    script = """
        class Choice(nn.Module):
            def __init__(self, routed):
                self.layers, self.routed = [nn.Dense(6, 6), nn.Dense(6, 6)], routed
            def forward(self, x):
                if self.routed:
                    return self.layers[rank](x)
                return tl.vstack([self.layers[0](x[:8]), self.layers[1](x[8:])])
        results = []
        for train, routed in ((fit, True), (tl.fit, False)):
            tl.seed(0)
            results.append(outcome(train, around(Choice(routed), x=X[:45], y=CLASSES[:45])))
        say(all(np.allclose(results[0][key], value, atol=1e-6) for key, value in results[1].items()))
    """
    assert lines(job(script)) == ["True"] * 2


def test_a_model_that_mixes_rows_trains_as_in_one_process(job):
    script = """
        import warnings
        def trained(train, layer):
            tl.seed(0)
            return outcome(train, around(layer))
        for layer in (lambda x: x - x.mean(axis=0), lambda x: x.cumsum(axis=0), lambda x: x + x[::-1]):
            with warnings.catch_warnings(record=True, action="always") as caught:
                together, alone = trained(fit, layer), trained(tl.fit, layer)
            say(len(caught), all(np.allclose(together[key], alone[key], atol=1e-6) for key in alone))
    """
    assert lines(job(script)) == ["1 True"] * 6


def test_errors_that_all_ranks_have_can_be_caught(job):
    script = """
        diverging = call_of("dropout") | {"y": 1e200 * X[:, :3], "loss": "mse"}
        for call in (eager(x=X + rank), eager(epochs=1 + rank), eager(y=CLASSES + 1), diverging):
            try:
                fit(**call)
            except (ValueError, FloatingPointError) as error:
                say(" ".join(str(error).split()[:8]))
        say("then", fit(**eager()).epochs)
    """
    found = lines(job(script))
    assert found[::2] == found[1::2]
    expected = ["Label 3", "differ in epochs", "differ in the data", "diverged in epoch 1", "then 4"]
    assert [line for words, line in zip(expected, found[::2], strict=True) if words not in line] == []


@pytest.mark.parametrize(
    ("script", "message"),
    [
        ("1 / rank; fit(**eager())", "ZeroDivisionError"),
        ("rank and sys.exit('no data'); fit(**eager())", "rank 0 has called fit, and rank 1 has exited"),
        ("try: fit(**around(lambda x: x * (1 // rank)))\nexcept ZeroDivisionError: pass", "ZeroDivisionError"),
    ],
    ids=["before fit", "by exiting", "within a step, and caught"],
)
def test_a_failure_on_one_rank_ends_the_job(job, script, message):
    result = job(script)
    assert result.returncode != 0 and message in result.stderr and "Ending the job" in result.stderr


@pytest.mark.long
def test_the_example(mpiexec, tmp_path):
    result = mpiexec(ROOT / "examples" / "distributed.py", folder=tmp_path)
    assert result.returncode == 0, result.stderr
    (accuracy,) = re.findall(r"2 ranks.*: ([\d.]+)% \(compiled: True\)", result.stdout)
    assert float(accuracy) > 95


def test_without_mpi4py_the_error_says_how_to_install_it():
    script = "import sys; sys.modules['mpi4py'] = None; import tinygrad_lite.distributed"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install" in result.stderr and "[distributed]" in result.stderr
