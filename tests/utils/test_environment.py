"""Thread limits, CPU quotas, unwritable home directories and declared dependencies."""

import ast
import io
import os
import re
import subprocess
import sys
import threading
import tomllib
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import packages_distributions
from pathlib import Path

import numpy as np
import pytest
from loky.backend import context as loky_context
from threadpoolctl import threadpool_info, threadpool_limits

import gpppl
from gpppl.utils.threads import count_usable_cores, limit_blas_threads

PACKAGE_DIRECTORY = Path(gpppl.__file__).parent


def get_blas_thread_counts():
    return {
        library["num_threads"] for library in threadpool_info() if library["user_api"] == "blas"
    }


@pytest.fixture
def two_blas_threads():
    with ThreadPoolExecutor(1) as pool:
        # The thread that sets a limit owns it until it exits, so the main thread must not.
        limiter = pool.submit(threadpool_limits, 2, "blas").result()
    yield
    with ThreadPoolExecutor(1) as pool:
        pool.submit(limiter.restore_original_limits).result()


def test_blas_limit_applies_in_worker_threads(two_blas_threads):
    def get_limits(_):
        with limit_blas_threads():
            return get_blas_thread_counts(), np.geterr()["over"]

    with limit_blas_threads():
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(get_limits, range(8))) == [({1}, "ignore")] * 8
        assert get_blas_thread_counts() == {1}
    assert get_blas_thread_counts() == {2}


def test_overlapping_limits_restore_the_original_thread_count(two_blas_threads):
    entered = threading.Event()
    first_exited = threading.Event()

    def hold_limit():
        with limit_blas_threads():
            entered.set()
            first_exited.wait(60)

    thread = threading.Thread(target=hold_limit)
    with limit_blas_threads():
        thread.start()
        assert entered.wait(60)
    first_exited.set()
    thread.join()
    assert get_blas_thread_counts() == {2}


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups exist only on Linux")
@pytest.mark.parametrize(("quota", "expected"), [("50000", 1), ("250000", 3), ("max", 64)])
def test_usable_cores_respects_the_cgroup_quota(monkeypatch, quota, expected):
    path_exists = os.path.exists
    monkeypatch.delenv("LOKY_MAX_CPU_COUNT", raising=False)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)))
    monkeypatch.setattr(
        os.path, "exists", lambda path: path == "/sys/fs/cgroup/cpu.max" or path_exists(path)
    )
    monkeypatch.setattr(
        loky_context, "open", lambda path: io.StringIO(f"{quota} 100000"), raising=False
    )
    assert count_usable_cores() == expected


def run_without_writable_home(tmp_path, script, **variables):
    """HOME is below a regular file, so that not even root can create directories in it."""
    (tmp_path / "file").touch()
    environment = {
        "HOME": str(tmp_path / "file" / "home"),
        "PATH": os.environ["PATH"],
        "PYTHONPATH": str(PACKAGE_DIRECTORY.parent),
        **variables,
    }
    return subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


@pytest.mark.skipif(sys.platform == "win32", reason="PyTensor uses LOCALAPPDATA on Windows")
def test_pytensor_imports_without_a_writable_home(tmp_path):
    script = "import gpppl; from pytensor import config as c; print(c.floatX, c.base_compiledir)"
    output = run_without_writable_home(tmp_path, script, PYTENSOR_FLAGS="floatX=float32")
    float_type, compile_directory = output.split()
    assert float_type == "float32"
    assert not Path(compile_directory).exists()


def test_import_preserves_configured_compile_directory(tmp_path):
    (tmp_path / "rc").write_text(f"[global]\nbase_compiledir = {tmp_path}\n")
    script = "import gpppl, os; print(os.environ.get('PYTENSOR_FLAGS'))"
    assert run_without_writable_home(tmp_path, script, PYTENSORRC=str(tmp_path / "rc")) == "None\n"


def test_every_imported_package_is_declared():
    project = tomllib.loads((PACKAGE_DIRECTORY.parent / "pyproject.toml").read_text())["project"]
    groups = [project["dependencies"], *project["optional-dependencies"].values()]
    declared = {
        re.match(r"[\w-]+", item)[0].replace("-", "_") for group in groups for item in group
    }
    modules = set()
    for path in PACKAGE_DIRECTORY.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import):
                modules.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                modules.add(node.module.partition(".")[0])
    distributions = packages_distributions()
    undeclared = [
        module
        for module in modules - sys.stdlib_module_names - {"gpppl"}
        if not declared
        & {name.lower().replace("-", "_") for name in distributions.get(module, [module])}
    ]
    assert not undeclared
