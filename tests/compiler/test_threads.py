import math
import os
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tinygrad_lite as tl
from tinygrad_lite import losses, nn, optim
from tinygrad_lite.compiler import cores
from tinygrad_lite.compiler.cores import shard_count, sharding
from tinygrad_lite.compiler.runtime.autotuning import ThreadTuner
from tinygrad_lite.compiler.runtime.threads import ThreadCount

SET_UP = """
import multiprocessing, os, threading, time, warnings
import numpy as np
import tinygrad_lite as tl
tl.set_num_threads(2)
x = np.ones((256, 256), np.float32)
square = tl.jit(lambda x: (x @ x).sum())
def work(*_):
    return float(square(x))
"""


@pytest.fixture(autouse=True)
def restore_the_count():
    count = tl.get_num_threads()
    yield
    tl.set_num_threads(count)


def output_of(source, tmp_path, **environment):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(source))
    options = {"capture_output": True, "text": True, "timeout": 120, "env": os.environ | environment}
    result = subprocess.run([sys.executable, script], **options)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.split()


def trained(count):
    tl.set_num_threads(count)
    tl.seed(0)
    rng = np.random.default_rng(0)
    model = nn.Sequential(nn.Conv2d(1, 8, 3), tl.relu, nn.MaxPool2d(2), nn.Flatten(), nn.MLP([200, 300, 10]))
    x, y = rng.normal(size=(600, 1, 12, 12)), rng.integers(10, size=600)
    options = {"batch_size": 128, "epochs": 2, "verbose": False, "compile": True}
    tl.fit(model, x, y, loss=losses.cross_entropy, optimizer=optim.Adam(model.parameters(), clip_norm=1), **options)
    return np.concatenate(list(model.state_dict().values()), axis=None)


def test_training_gives_the_same_bits_with_any_number_of_threads():
    alone = trained(1)
    for count in (2, 3, 7):
        np.testing.assert_array_equal(trained(count), alone)


def test_sharding_gives_the_bits_of_another_machine(tmp_path):
    source = """
import numpy as np
import tinygrad_lite as tl
x = np.random.default_rng(0).normal(size=(20_000, 32)).astype(np.float32)
print(tl.jit(lambda x: x.T @ x)(x).tobytes().hex())
"""
    x = np.random.default_rng(0).normal(size=(20_000, 32)).astype(np.float32)
    gram, usual, results = tl.jit(lambda x: x.T @ x), shard_count(), {}
    for count in (1, 4):
        with sharding(count):
            results[count] = gram(x).tobytes().hex()
        assert [results[count]] == output_of(source, tmp_path, PYTHON_CPU_COUNT=str(count))
    assert results[1] != results[4]
    assert shard_count() == usual


def test_only_large_kernels_are_shared():
    square = tl.jit(lambda x: x @ x)
    assert "shared" in square.plan(np.ones((200, 200)))
    assert "shared" not in square.plan(np.ones((8, 8)))


def test_several_callers_take_turns_at_the_workers():
    tl.set_num_threads(3)

    def work(number):
        square, x = tl.jit(lambda x: x @ x), np.full((150, 150), number, np.float32)
        return {float(value) for _ in range(300) for value in np.unique(square(x))}

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(4))) == [{150.0 * number**2} for number in range(4)]


@pytest.mark.parametrize("count", [0, -1, 1000])
def test_a_senseless_count_is_refused(count):
    with pytest.raises(ValueError, match="from 1 to"):
        tl.set_num_threads(count)


def test_the_default_follows_the_environment(tmp_path):
    source = "import tinygrad_lite as tl; print(tl.get_num_threads())"
    assert output_of(source, tmp_path, OMP_NUM_THREADS="1") == ["1"]
    if hasattr(os, "sched_setaffinity"):
        pinned = f"import os; os.sched_setaffinity(0, [{min(os.sched_getaffinity(0))}]); {source}"
        assert output_of(pinned, tmp_path, OMP_NUM_THREADS="8") == ["1"]


V1, V2 = "4:memory:/other\n2:cpu,cpuacct:/pod/box\n0::/", "0::/pod/box"


@pytest.mark.parametrize(
    ("groups", "files", "expected"),
    [
        (V2, {"pod/box/cpu.max": "150000 100000"}, 2),
        (V2, {"pod/box/cpu.max": "max 100000", "pod/cpu.max": "300000 100000"}, 3),
        (V2, {"pod/box/cpu.max": "max 100000"}, math.inf),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        (V1, {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": "-1", "cpu/pod/box/cpu.cfs_period_us": "100000"}, math.inf),
        ("", {}, math.inf),
    ],
)
def test_the_quota_of_a_container_is_found(groups, files, expected, tmp_path):
    files = {"proc/self/cgroup": groups} | {f"sys/fs/cgroup/{name}": text + "\n" for name, text in files.items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cores.cpu_quota(tmp_path) == expected


def test_the_default_keeps_within_the_limit_of_the_system(monkeypatch):
    monkeypatch.setattr(ThreadCount, "requested", None)
    monkeypatch.setattr(cores, "_system_limit", lambda: 1)
    assert tl.get_num_threads() == 1


@pytest.mark.skipif(sys.platform != "darwin", reason="Only macOS has this sysctl.")
def test_a_mac_counts_its_performance_cores():
    reported = subprocess.run(["sysctl", "-in", "hw.perflevel0.logicalcpu"], capture_output=True, text=True).stdout
    assert cores.performance_cores() == float(reported.strip() or "inf")


@pytest.mark.parametrize("method", ["spawn"] if sys.platform == "win32" else ["spawn", "fork"])
def test_children_work_after_the_parent_has(method, tmp_path):
    source = f"""{SET_UP}
if __name__ == "__main__":
    warnings.simplefilter("ignore", DeprecationWarning)
    work()
    with multiprocessing.get_context({method!r}).Pool(2) as pool:
        print(*set(pool.map(work, range(50))), work())
"""
    assert output_of(source, tmp_path) == [str(256.0**3)] * 2


def test_the_interpreter_exits_while_native_code_is_running(tmp_path):
    source = f"""{SET_UP}
print(work())
threading.Thread(target=lambda: [work() for _ in iter(int, 1)], daemon=True).start()
time.sleep(0.05)
"""
    assert output_of(source, tmp_path) == [str(256.0**3)]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads the states of threads from /proc.")
def test_idle_workers_go_to_sleep(tmp_path):
    source = f"""{SET_UP}
before = set(os.listdir("/proc/self/task"))
work()
(worker,) = set(os.listdir("/proc/self/task")) - before
while "sleeping" not in open(f"/proc/self/task/{{worker}}/status").read():
    time.sleep(0.01)
print(work())
"""
    assert output_of(source, tmp_path) == [str(256.0**3)]


def test_the_tuner_keeps_whichever_way_is_quicker_and_follows_a_change():
    tuner = ThreadTuner()
    for alone_seconds in (2e-4, 0.7e-4, 2e-4):
        alone = 0
        for _ in range(20_000):
            alone += tuner.phase.is_serial
            tuner.record(1, alone_seconds if tuner.phase.is_serial else 1e-4)
        assert alone > 18_000 if alone_seconds < 1e-4 else alone < 2_000


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("batch", [8, 128])
def test_a_recurrent_loop_runs_in_shards_with_the_results_of_eager_code(layer, batch):
    model = layer(5, 37, num_layers=2, bidirectional=True).astype(np.float64)
    x = np.random.default_rng(0).normal(size=(batch, 120 if batch < 100 else 12, 5))

    def gradients(x):
        model.zero_grad()
        np.sin(model(x)[0]).sum().backward()
        return np.concatenate([parameter.grad for parameter in model.parameters()], axis=None)

    compiled, expected = tl.jit(gradients), gradients(x).numpy()
    assert len(re.findall(r"parallel in .*\n +repeat", compiled.plan(x))) == 8
    for count in (1, 2, 3):
        tl.set_num_threads(count)
        np.testing.assert_allclose(compiled(x).numpy(), expected, rtol=1e-9, atol=1e-9)
