"""The cache of machine code on disk."""

import collections
import errno
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import platformdirs
import pytest

import tinygrad_lite as tl
from tests.compiler import stress
from tinygrad_lite.compiler import pipeline
from tinygrad_lite.compiler.codegen import cache, native
from tinygrad_lite.compiler.ir import target
from tinygrad_lite.compiler.runtime import plans
from tinygrad_lite.ops.primitive import Primitive

X = np.arange(12.0).reshape(3, 4)
has_permissions = pytest.mark.skipif(os.name != "posix", reason="Windows has no permission bits.")


def sums(x):
    return x.sum(axis=0)


def sums_and_maxima(x):
    return x.sum(axis=0), x.max(axis=1)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    native.driver(target.host())  # It is made once in a process, and stays out of these counts.
    monkeypatch.setenv("TINYGRAD_LITE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiled_anew(folder, monkeypatch):
    """Checks a function with no machine code in memory, and returns the number of kernels that LLVM was given."""
    sources, original = [], native._object_code
    monkeypatch.setattr(native, "_object_code", lambda source, to: sources.append(source) or original(source, to))

    def run(function):
        monkeypatch.setattr(pipeline, "_programs", collections.OrderedDict())
        monkeypatch.setattr(native, "_functions", weakref.WeakValueDictionary())
        sources.clear()
        for result, expected in zip(tl.jit(function)(X), function(X), strict=True):
            np.testing.assert_array_equal(result, expected)
        return "".join(sources).count("define")

    return run


def entry(name, size=1):
    return cache.Entry([cache.key_of(name)], bytes(size))


def test_a_second_process_needs_neither_passes_nor_llvm_and_computes_the_same_bits(folder):
    script = """import sys, llvmlite.binding, numpy as np, tinygrad_lite as tl
if sys.argv[1] == "warm":
    from tinygrad_lite.compiler import pipeline
    del llvmlite.binding.TargetMachine.emit_object, pipeline.lower
print(tl.jit(lambda x: np.arctan(x @ x.T))(np.arange(6.0).reshape(2, 3)).tolist())"""
    root = Path(tl.__file__).parents[1]
    cold, warm = (subprocess.check_output([sys.executable, "-c", script, each], cwd=root) for each in ("cold", "warm"))
    assert cold == warm
    assert cold.startswith(b"[[1.37")


def test_kernels_are_found_in_the_entries_of_other_programs(compiled_anew):
    assert compiled_anew(sums_and_maxima) == 2
    assert compiled_anew(lambda x: x.max(axis=1)) == 0
    assert compiled_anew(lambda x: (x.min(axis=1), x.sum(axis=0))) == 1
    assert compiled_anew(lambda x: (x.min(axis=1), x.max(axis=1))) == 0


@pytest.mark.parametrize(
    "damaged",
    [lambda old: b"", lambda old: old[:-1], lambda old: old[:-99] + bytes([old[-99] ^ 1]) + old[-98:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_entry_is_replaced(compiled_anew, folder, damaged):
    compiled_anew(sums_and_maxima)
    path = next(folder.iterdir())
    path.write_bytes(damaged(path.read_bytes()))
    assert [compiled_anew(sums_and_maxima) for _ in range(2)] == [2, 0]


def test_code_for_another_processor_is_not_used_even_under_our_name(compiled_anew, folder):
    compiled_anew(sums)
    (ours,) = folder.iterdir()
    kernels = next(iter(pipeline._programs.values())).steps
    native.compile_kernels(kernels, target.host()._replace(cpu="generic"))
    (theirs,) = set(folder.iterdir()) - {ours}
    theirs.replace(ours)
    assert compiled_anew(sums) == 1


@has_permissions
@pytest.mark.parametrize("mode", [0o720, 0o702])
def test_what_others_can_write_is_not_trusted(compiled_anew, folder, mode):
    compiled_anew(sums)
    next(folder.iterdir()).chmod(mode)
    assert [compiled_anew(sums) for _ in range(2)] == [1, 0]
    folder.chmod(mode)
    assert compiled_anew(sums_and_maxima) == 2
    assert len(list(folder.iterdir())) == 1


@has_permissions
def test_the_folder_of_another_user_is_not_trusted(compiled_anew, folder, monkeypatch):
    compiled_anew(sums)
    monkeypatch.setattr(os, "geteuid", lambda: folder.stat().st_uid + 1)
    assert compiled_anew(sums) == 1


@has_permissions
def test_the_cache_is_private_whatever_the_umask(compiled_anew):
    before = os.umask(0)
    try:
        assert [compiled_anew(sums) for _ in range(2)] == [1, 0]
    finally:
        os.umask(before)


def failing(number):
    def fail(*_):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_full_disk_is_left_as_it_was(compiled_anew, folder, monkeypatch):
    monkeypatch.setattr(Path, "replace", failing(errno.ENOSPC))
    assert [compiled_anew(sums) for _ in range(2)] == [1, 1]
    assert not list(folder.iterdir())


def test_without_hard_links_the_same_program_is_still_found(compiled_anew, monkeypatch):
    monkeypatch.setattr(Path, "hardlink_to", failing(errno.EPERM))
    assert [compiled_anew(sums_and_maxima) for _ in range(2)] == [2, 0]


@pytest.mark.parametrize("name", ["", "a file", "a file/within", "~no such user/cache"])
def test_with_no_usable_folder_nothing_is_written(compiled_anew, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("a file").touch()
    monkeypatch.setenv("TINYGRAD_LITE_CACHE", name)
    if name.startswith("~") and os.name != "posix":
        pytest.skip("Windows makes up a home for any name.")
    assert [compiled_anew(sums) for _ in range(2)] == [1, 1]
    assert os.listdir() == ["a file"]


def test_the_default_is_the_users_cache_folder(compiled_anew, tmp_path, monkeypatch):
    monkeypatch.delenv("TINYGRAD_LITE_CACHE")
    monkeypatch.setattr(platformdirs, "user_cache_dir", lambda name, **_: str(tmp_path / "home" / name))
    compiled_anew(sums)
    assert len(os.listdir(tmp_path / "home" / "tinygrad_lite")) == 1


def test_eviction_takes_our_least_recently_used_entries_and_nothing_else(folder, monkeypatch):
    stress.tune(monkeypatch, disk_cache_bytes=35_000, bytes_between_evictions=1)
    folder.mkdir(0o700)
    (folder / "notes.code").write_bytes(bytes(100_000))
    (folder / f"{cache.key_of('abandoned')}.partial").write_bytes(bytes(4000))
    for name in "abc":
        cache.store(entry(name, 10_000))
    for path in folder.iterdir():
        os.utime(path, (1, 1))
    assert len(cache.load([cache.key_of("a"), cache.key_of("c")])) == 2
    cache.store(entry("d", 12_000))
    assert set(os.listdir(folder)) == {"notes.code", *[f"{cache.key_of(name)}.code" for name in "acd"]}


def test_concurrent_writers_and_evictions_leave_only_whole_entries(folder, monkeypatch):
    stress.tune(monkeypatch, disk_cache_bytes=150_000, bytes_between_evictions=1)
    keys = [cache.key_of(name) for name in "abcd"]
    entries = [cache.Entry(keys[n:] + keys[: n // 2], bytes([n]) * 60_000) for n in range(4)]

    def store_and_load(each):
        cache.store(each)
        return cache.load(keys)

    with ThreadPoolExecutor(4) as pool:
        loaded = [each for some in pool.map(store_and_load, entries * 20) for each in some]
    assert loaded
    assert all(each in entries for each in loaded)
    assert {path.suffix for path in folder.iterdir()} == {".code"}


@pytest.fixture
def planned_anew(compiled_anew, monkeypatch):
    """Checks a function with no program in memory, and returns whether the passes ran."""
    runs, original = [], pipeline.run_passes
    monkeypatch.setattr(pipeline, "observers", [])
    monkeypatch.setattr(pipeline, "run_passes", lambda *given: runs.append(1) or original(*given))

    def run(function):
        runs.clear()
        compiled_anew(function)
        return bool(runs)

    return run


def test_a_plan_is_kept_until_the_graph_the_tuning_or_the_library_changes(planned_anew, monkeypatch):
    assert [planned_anew(each) for each in (sums, sums, sums_and_maxima, sums)] == [True, False, True, False]
    stress.tune(monkeypatch, longest_sum=64)
    assert [planned_anew(sums) for _ in range(2)] == [True, False]
    assert any(stamp.startswith(pipeline.__file__) for stamp in plans._SOURCES)
    monkeypatch.setattr(plans, "_SOURCES", plans._SOURCES[1:])
    assert planned_anew(sums)


def test_a_kept_plan_calls_the_primitives_of_the_new_graph(planned_anew):
    def scaling(factor):
        return Primitive("negative", lambda x: factor * x, listed=False)

    assert [planned_anew(each) for each in (np.negative, scaling(2), scaling(3))] == [True, True, False]
