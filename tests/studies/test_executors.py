"""Results depend on the seed alone: not on the executor, a crashed worker, or an interruption."""

import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pymc as pm
import pytest

import gpppl
from gpppl.studies.execution import _run_on_executor
from gpppl.studies.fingerprint import compute_fingerprint
from gpppl.studies.study import TIMINGS

X = np.linspace(0, 5, 6)
SEEDS = 6


def build_model(noise=0.5, x=X, kernel=gpppl.Matern32):
    with pm.Model() as model:
        pm.Normal("y", gpppl.GP("f", x, kernel(ls=1.0)), noise, observed=np.sin(X))
    return model


def run_study(sampler="gpppl", **options):
    models = {"fixed": build_model(), "classes": gpppl.classification(X, X > 2)}
    settings = {"seeds": SEEDS, "draws": 30, "chains": 2, "reference_draws": 400}
    settings |= {"keep_draws": True, "progressbar": False}
    return gpppl.study(models, {"ours": sampler}, **settings | options)


def run_calibration(model=None, sampler="gpppl", **options):
    settings = {"replications": 4, "draws": 20, "random_seed": 0, "progressbar": False}
    return gpppl.calibrate(model or build_model(), sampler, **settings | {"workers": 1} | options)


def assert_studies_equal(result, expected):
    tables = (x.table.drop(columns=TIMINGS) for x in (result, expected))
    pd.testing.assert_frame_equal(*tables, check_exact=True)
    pd.testing.assert_frame_equal(result.errors, expected.errors, check_exact=True)
    for key in expected.table[["model", "sampler", "seed"]].itertuples(index=False):
        np.testing.assert_array_equal(*(x.draws(*key).posterior["f"] for x in (result, expected)))


def get_run_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in Path(directory).glob("runs/*.json")}


def wait_until(condition, timeout=300):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture(scope="module")
def local_study():
    result = run_study(workers=1)
    assert "error" not in set(result.table["verdict"])
    return result


@pytest.fixture(scope="module")
def client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", scheduler_port=0, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


def test_thread_pool_reproduces_ranks():
    with ThreadPoolExecutor(3) as pool:
        result = run_calibration(executor=pool, workers=None)
    pd.testing.assert_frame_equal(result.ranks, run_calibration().ranks, check_exact=True)
    assert not result.ranks.equals(run_calibration(random_seed=1).ranks)


def test_dask_reproduces_draws_and_ranks(client, local_study):
    assert_studies_equal(run_study(executor=client), local_study)
    result = run_calibration(executor=client.get_executor(), workers=None)
    pd.testing.assert_frame_equal(result.ranks, run_calibration().ranks, check_exact=True)


def test_study_recovers_from_killed_dask_worker(client, local_study, tmp_path):
    worker_pid = next(iter(client.run(os.getpid).values()))
    marker = tmp_path / "killed"

    def sample_or_kill_worker(model, random_seed, draws, chains):
        if os.getpid() == worker_pid:
            marker.touch()
            os.kill(worker_pid, signal.SIGKILL)
        return gpppl.sample(draws, chains=chains, random_seed=random_seed, progressbar=False)

    assert_studies_equal(run_study(sample_or_kill_worker, executor=client), local_study)
    assert marker.exists()


def test_executor_isolates_crash_on_multithreaded_dask_worker():
    dask = pytest.importorskip("dask")
    distributed = pytest.importorskip("distributed")

    def run_task(key):
        # Run 0 exits while another run is in progress on the worker's second thread.
        time.sleep(0.1 if key == (0,) else 0.3)
        if key == (0,):
            os._exit(1)
        return {"value": key[0]}

    options = {"n_workers": 1, "threads_per_worker": 2, "dashboard_address": None}
    with (
        dask.config.set({"distributed.scheduler.allowed-failures": 0}),
        distributed.LocalCluster(host="127.0.0.1", scheduler_port=0, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        keys = deque((index,) for index in range(4))
        records = dict(
            _run_on_executor(client.get_executor(pure=False), run_task, keys, max_pending=16)
        )
    assert "killed its worker" in records.pop((0,))["failure"]
    assert records == {(index,): {"value": index} for index in (1, 2, 3)}


def test_study_resumes_after_process_is_killed(local_study, tmp_path):
    script = f"import test_executors; test_executors.run_study(workers=2, folder={str(tmp_path)!r})"
    child = psutil.Popen(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, env=build_environment()
    )
    try:
        wait_until(lambda: len(get_run_mtimes(tmp_path)) >= SEEDS or child.poll() is not None)
        workers = child.children(recursive=True)
    finally:
        child.kill()
        child.wait()
    before = get_run_mtimes(tmp_path)
    assert SEEDS <= len(before) < 2 * SEEDS + 2
    assert_studies_equal(run_study(workers=1, folder=tmp_path), local_study)
    assert before.items() <= get_run_mtimes(tmp_path).items()
    wait_until(lambda: not any(map(is_alive, workers)), timeout=30)


def build_environment():
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(
            [str(Path(gpppl.__file__).parents[1]), str(Path(__file__).parents[1])]
        )
    }


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_study_records_worker_crash_and_continues():
    def sample_or_exit(model, random_seed):
        if random_seed == 1:
            os._exit(1)
        return gpppl.sample(20, random_seed=random_seed, progressbar=False)

    table = gpppl.study(build_model(), sample_or_exit, seeds=3, workers=2, progressbar=False).table
    assert (table["verdict"] == "error").tolist() == [False, True, False]
    assert "killed its worker" in table["note"][1]


def test_calibrate_extends_directory_with_saved_seed(tmp_path):
    first = run_calibration(folder=tmp_path, random_seed=None)
    before = get_run_mtimes(tmp_path)
    extended = run_calibration(folder=tmp_path, random_seed=None, replications=6)
    assert before.items() < get_run_mtimes(tmp_path).items()
    expected = run_calibration(random_seed=first.random_seed, replications=6)
    pd.testing.assert_frame_equal(extended.ranks, expected.ranks, check_exact=True)


@pytest.mark.parametrize(
    ("change", "name"),
    [
        (lambda: {"model": build_model(noise=0.6)}, "model"),
        (lambda: {"model": build_model(x=X + 1e-3 * X**2)}, "model"),
        (lambda: {"model": build_model(kernel=gpppl.Matern52)}, "model"),
        (lambda: {"sampler": "ep"}, "sampler"),
        (lambda: {"draws": 21}, "draws"),
        (lambda: {"random_seed": 1}, "random_seed"),
    ],
)
def test_calibrate_rejects_changed_settings(change, name, tmp_path):
    run_calibration(folder=tmp_path, replications=1)
    before = get_run_mtimes(tmp_path)
    with pytest.raises(ValueError, match=f"Changed: {name}\\."):
        run_calibration(folder=tmp_path, **change())
    assert get_run_mtimes(tmp_path) == before


def test_study_accepts_new_sampler_and_rejects_changed_sampler(tmp_path):
    study = partial(gpppl.study, build_model(), seeds=1, draws=20, workers=1, folder=tmp_path)
    study({"a": "gpppl"})
    before = get_run_mtimes(tmp_path)
    assert study({"a": "gpppl", "b": "ep"}).table["sampler"].tolist() == ["a", "b"]
    assert before.items() < get_run_mtimes(tmp_path).items()
    with pytest.raises(ValueError, match="Changed: the sampler 'b'"):
        study({"b": "laplace"})
    with pytest.raises(ValueError, match="Changed: kind"):
        run_calibration(folder=tmp_path, chains=4)


def test_function_fingerprint_depends_on_code_closure_and_globals():
    def make_closure(scale):
        return lambda model, seed: scale * seed

    def define_function(source, **scope):
        return eval(source, scope)

    functions = [
        make_closure(1),
        make_closure(2),
        partial(make_closure(1), seed=1),
        partial(make_closure(1), seed=2),
    ]
    functions += [define_function("lambda seed: seed + step", step=step) for step in (1, 2)]
    functions += [define_function("lambda seed: seed - step", step=1), gpppl.sample, pm.sample]
    assert len(set(map(compute_fingerprint, functions))) == len(functions)
    assert compute_fingerprint(make_closure(np.arange(3))) == compute_fingerprint(
        make_closure(np.arange(3))
    )


def test_model_fingerprint_is_stable_across_processes_and_sampling():
    code = (
        "import gpppl, numpy as np; from gpppl.studies.fingerprint import compute_fingerprint\n"
        "x = np.linspace(0, 5, 20); kernel = gpppl.Matern52() + gpppl.Periodic(period=1)\n"
        "model = gpppl.regression(x, np.sin(x), kernel + gpppl.Bumps([1, 2], 1.0))\n"
    )
    command = [sys.executable, "-c", code + "print(compute_fingerprint(model))"]
    other = subprocess.check_output(command, env=build_environment(), text=True).strip()
    exec(code, scope := {})
    gpppl.sample(10, model=scope["model"], progressbar=False, compute_convergence_checks=False)
    assert compute_fingerprint(scope["model"]) == other


def test_calibrate_repeats_damaged_run_and_rejects_missing_settings(tmp_path):
    expected = run_calibration(folder=tmp_path)
    next(iter(get_run_mtimes(tmp_path))).write_text('{"ranks": [0.')
    pd.testing.assert_frame_equal(run_calibration(folder=tmp_path).ranks, expected.ranks)
    (tmp_path / "settings.json").unlink()
    with pytest.raises(ValueError, match="another folder"):
        run_calibration(folder=tmp_path)


def test_calibrate_saves_no_failures_on_executor_error(tmp_path):
    pool = ThreadPoolExecutor(1)
    pool.shutdown()
    with pytest.raises(RuntimeError, match="shutdown"):
        run_calibration(folder=tmp_path, executor=pool, workers=None)
    assert run_calibration(folder=tmp_path).failures.empty


def test_calibrate_rejects_unpicklable_sampler():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="picklable"):
        run_calibration(sampler=lambda model, seed: lock)


def test_calibrate_shows_progress(capsys):
    run_calibration(progressbar=True)
    assert "4/4" in capsys.readouterr().err
