"""Threads, forks, caches and interrupts, mostly in new processes."""

import concurrent.futures
import multiprocessing
import os
import shutil
import sys
from pathlib import Path

import pandas as pd
import pytest
from support import problem, run_python, same_bits

import manyfit as mf
from manyfit._engine import machine
from manyfit._jit import target

TEXTBOOK = """
import manyfit as mf
slope = mf.ols([5, 15, 25, 35, 45, 55], [5, 20, 14, 32, 22, 38]).coef[1]
assert abs(slope - 0.54) < 1e-12
"""
# Permissions do not stop root, so the folder refuses in the one call that tries it.
UNWRITABLE = """
import tempfile
from manyfit._jit import compiler

def refuse(*arguments, **keywords):
    raise PermissionError

tempfile.TemporaryFile, compiler._compile = refuse, None
"""


def test_eight_threads_at_once():
    problems = [problem(k, 5000, 20, 1 + k % 4, gaps=0.1 * (k % 2)) for k in range(8)]
    expected = [mf.ols(*data) for data in problems]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for k, fit in enumerate(pool.map(lambda data: mf.ols(*data), problems * 5)):
            same_bits(fit, expected[k % 8], ("coef", "pvalue"))


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("method", multiprocessing.get_all_start_methods()[:2])
def test_workers_after_use_in_the_parent(method):
    X, y = problem(0, 30_000, 20, 3)
    expected = mf.ols(X, y, threads=2)
    with multiprocessing.get_context(method).Pool(2) as pool:
        for fit in pool.starmap_async(mf.ols, [(X, y)] * 2).get(200):
            same_bits(fit, expected)


def test_a_cold_cache_shared_by_processes_then_read_only_and_then_damaged(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: run_python(TEXTBOOK, NUMBA_CACHE_DIR=str(tmp_path)), range(2)))
    run_python(UNWRITABLE + TEXTBOOK, NUMBA_CACHE_DIR=str(tmp_path))
    for path in tmp_path.rglob("*.nbi"):
        path.write_bytes(path.read_bytes()[:40])
    run_python(TEXTBOOK, NUMBA_CACHE_DIR=str(tmp_path))


def test_no_writable_cache_directory(tmp_path):
    package, blocked = tmp_path / "manyfit", tmp_path / "blocked"
    shutil.copytree(Path(mf.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for path in blocked, package / "_jit" / "__pycache__":  # a file in the way stops root too
        path.touch()
    places = dict.fromkeys(("NUMBA_CACHE_DIR", "HOME", "XDG_CACHE_HOME"), str(blocked))
    assert str(package) in run_python(
        TEXTBOOK + "print(mf.__file__)", PYTHONPATH=str(tmp_path), **places
    )
    assert not list(tmp_path.rglob("*.nbi"))


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_ctrl_c_stops_a_long_call():
    run_python("""
        import os, signal, sys, threading, time, warnings
        import numpy as np, manyfit as mf
        signal.signal(signal.SIGINT, signal.default_int_handler)
        warnings.simplefilter("ignore")
        rng = np.random.default_rng(0)
        X, y = rng.normal(size=(4000, 2)), rng.normal(size=4000)
        mf.ols(X, y), mf.ols(X * 0, y), mf.ols(np.ones((200_000, 1)), np.ones(200_000))
        many = np.lib.stride_tricks.sliding_window_view(rng.normal(size=2_004_000), 4000)
        calls = (
            lambda: mf.ols(many[..., None], y),
            lambda: mf.ols(np.broadcast_to(1.0, (10**11, 3)), np.broadcast_to(1.0, 10**11)),
        )
        for call in calls:
            threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
            start = time.monotonic()
            try:
                call()
            except KeyboardInterrupt:
                assert time.monotonic() - start < 1.3
            else:
                raise AssertionError("the call was too short to interrupt")
        time.sleep(0.5)
        assert len(sys._current_frames()) == 1
    """)


def test_thread_count_follows_the_environment(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16), raising=False)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_core_quota", machine._core_quota.__wrapped__)
    for name in "MANYFIT_NUM_THREADS", "OMP_NUM_THREADS":
        monkeypatch.delenv(name, raising=False)
    (tmp_path / "cpu.max").write_text("max 100000")
    assert machine.default_threads() == 16
    (tmp_path / "cpu.max").write_text("350000 100000")
    assert machine.default_threads() == 4
    monkeypatch.setenv("OMP_NUM_THREADS", "3,1")
    assert machine.default_threads() == 3
    monkeypatch.setenv("MANYFIT_NUM_THREADS", "7")
    assert machine.default_threads() == 7


def test_limits_of_nested_control_groups(monkeypatch, tmp_path):
    own = tmp_path / "jobs" / "this"
    own.mkdir(parents=True)
    (tmp_path / "membership").write_text("0::/jobs/this\n")
    for folder, cpu, memory in (own, "max 100000", "8000000"), (own.parent, "150000 100000", "max"):
        (folder / "cpu.max").write_text(cpu)
        (folder / "memory.max").write_text(memory)
    monkeypatch.setattr(machine, "_CGROUP", tmp_path)
    monkeypatch.setattr(machine, "_MEMBERSHIP", tmp_path / "membership")
    assert (machine._core_quota.__wrapped__(), machine._memory.__wrapped__()) == (2, 8000000)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_compiles():
    run_python("""
        import os, signal, threading, time
        import manyfit as mf
        from numba.core.compiler_lock import global_compiler_lock

        def compile_slowly():
            with global_compiler_lock:
                begun.set()
                time.sleep(0.5)

        begun = threading.Event()
        threading.Thread(target=compile_slowly).start()
        begun.wait()
        if not (child := os.fork()):
            signal.alarm(200)
            os._exit(int(abs(mf.ols([0, 1, 2], [0, 2, 3]).coef[1] - 1.5) > 1e-12))
        assert os.waitpid(child, 0)[1] == 0
    """)


def test_the_main_job_imports_no_optional_package():
    loaded = run_python(TEXTBOOK + "import sys; print(*sys.modules)").split()
    assert not {"pandas", "narwhals", "formulaic", "xarray", "matplotlib", "scipy.special"} & set(
        loaded
    )


def test_warmup_leaves_nothing_to_compile():
    mf.warmup()
    log = run_python("import manyfit; manyfit.warmup()", NUMBA_DEBUG_CACHE="1")
    assert "data loaded" in log and "data saved" not in log


@pytest.mark.skipif(not target.processor()[0].startswith("x86_64"), reason="needs x86-64")
def test_a_cache_for_other_machines_is_read_only_by_their_level(tmp_path):
    own = target.processor()[1]
    other = "x86-64-v4" if own != "x86-64-v4" else "x86-64-v3"
    counts, place = [], {"NUMBA_CACHE_DIR": str(tmp_path)}
    solve = "import manyfit as mf; assert mf.lstsq([[1.0], [2.0]], [2.0, 4.0])[0].round(9) == 2"
    for code in f"import manyfit as mf; mf.warmup('lstsq', cpus=['{other}'])", solve:
        run_python(code, **place)
        counts.append(len(list(tmp_path.rglob("*.nbi"))))
    assert 0 < counts[0] < counts[1] < 8
    with pytest.raises(ValueError, match="x86-64-v3"):
        mf.warmup(cpus=["zen"])
    with pytest.raises(ValueError, match="not an estimator"):
        mf.warmup("least squares")


def test_a_level_needs_every_one_of_its_features():
    features = [f"+{name}" for needs, _ in target.LEVELS.values() for name in needs.split()]
    assert target.highest_level(",".join(features)) == "x86-64-v4"
    assert target.highest_level(",".join(features).replace("+movbe", "-movbe")) == "x86-64-v2"


def test_progress_is_shown_only_when_asked_for(capsys):
    X, y = problem(0, 50_000, 20, 3)
    for progress in None, False, True:
        mf.ols(X, y, progress=progress)
        assert ("manyfit" in capsys.readouterr().err) == bool(progress)


@pytest.mark.parametrize(
    ("package", "extra"), [("formulaic", "frames"), ("xarray", "xarray"), ("tqdm", "progress")]
)
def test_a_missing_extra_gives_the_install_command(monkeypatch, package, extra):
    for name in [package, *(name for name in sys.modules if name.startswith(f"{package}."))]:
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(sys, "path", [])
    calls = {
        "frames": lambda: mf.ols("unparsed ~ x", pd.DataFrame({"unparsed": [1], "x": [1]})),
        "xarray": lambda: mf.ols([1, 2, 3], [1, 3, 2]).to_xarray(),
        "progress": lambda: mf.ols(*problem(0, 9, 9, 1), progress=True),
    }
    with pytest.raises(ModuleNotFoundError, match=rf'pip install "\.\[{extra}\]"'):
        calls[extra]()
