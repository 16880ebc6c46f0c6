import errno
import subprocess
import sys
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pytest
import xarray as xr

import gpppl
from gpppl.posterior import storage


@pytest.fixture
def tree():
    rng = np.random.default_rng(0)
    coords = {
        "input": ["größe / m", "$x$", ""],
        "day": pd.date_range("2020-03-28 01:02:03.5", periods=4, tz="Europe/Berlin"),
    }
    posterior = xr.Dataset(
        {
            "ls": (("chain", "draw", "input"), rng.normal(size=(2, 500, 3))),
            "f": (("chain", "draw", "day"), rng.normal(size=(2, 500, 4))),
        },
        coords,
        {"time": 1.5, "flag": True, "nothing": None, "settings": {"a": [1]}, "dims": ["draw"]},
    )
    levels = pd.MultiIndex.from_product([["a", "b"], [1, 2]], names=["site", "visit"])
    observed = xr.Dataset(
        {"y": ("row", [True, False, True, True]), "label": ("row", ["=a", "b", "b", "b"])},
        xr.Coordinates.from_pandas_multiindex(levels, "row"),
    )
    return xr.DataTree.from_dict({"posterior": posterior, "observed_data": observed})


@pytest.fixture
def path(tree, tmp_path):
    gpppl.save(tree, tmp_path / "fit.nc")
    return tmp_path / "fit.nc"


def test_result_round_trips(tree, path):
    xr.testing.assert_identical(gpppl.load(path), tree)
    gpppl.save(gpppl.load(path), path)
    xr.testing.assert_identical(gpppl.load(path), tree)


def test_save_takes_no_distributed_lock(tree, tmp_path, monkeypatch):
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 0, "protocol": "tcp", "dashboard_address": None}
    with (
        distributed.LocalCluster(host="127.0.0.1", scheduler_port=0, **options) as cluster,
        distributed.Client(cluster),
    ):
        monkeypatch.setattr(distributed.Lock, "__init__", None)
        gpppl.save(tree, tmp_path / "fit.nc")
        xr.testing.assert_identical(gpppl.load(tmp_path / "fit.nc"), tree)


def test_arviz_opens_the_file(tree, path):
    np.testing.assert_array_equal(az.from_netcdf(path).posterior["f"], tree.posterior["f"])


def test_failed_write_raises_one_error_and_keeps_the_earlier_file(tree, path):
    pytest.importorskip("resource")
    script = (
        "import resource, sys, gpppl\n"
        "idata = gpppl.load(sys.argv[1])\n"
        "limits = resource.getrlimit(resource.RLIMIT_FSIZE)\n"
        "for size in (0, 500, 20_000):\n"
        "    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))\n"
        "    try:\n"
        "        gpppl.save(idata, sys.argv[1])\n"
        "    except OSError as error:\n"
        "        print(error.errno)\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, limits)\n"
        "gpppl.save(idata, sys.argv[2])\n"
    )
    before, retry_path = path.read_bytes(), path.with_name("retry.nc")
    command = [sys.executable, "-c", script, path, retry_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert (result.stdout.split(), result.stderr) == ([str(errno.EFBIG)] * 3, "")
    xr.testing.assert_identical(gpppl.load(retry_path), tree)
    retry_path.unlink()
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("damage", ["empty", "cut short", "one bit of a draw"])
def test_load_reports_corrupted_file(tree, path, damage):
    content = bytearray(path.read_bytes())
    if damage == "one bit of a draw":
        content[content.index(tree.posterior["f"].values[1, 7, 2].tobytes())] ^= 1
    else:
        del content[0 if damage == "empty" else len(content) // 2 :]
    path.write_bytes(content)
    with pytest.raises(ValueError, match=r"fit\.nc is damaged"):
        gpppl.load(path)


def test_load_rejects_newer_format(tree, path, monkeypatch):
    with monkeypatch.context() as future:
        future.setattr(storage, "FORMAT_VERSION", 99)
        gpppl.save(tree, path)
    with pytest.raises(ValueError, match=r"format version 99.*newer gpppl"):
        gpppl.load(path)


def test_save_and_load_report_invalid_arguments(tree, tmp_path):
    with pytest.raises(TypeError, match=r"save\(idata, path\)"):
        gpppl.save(tmp_path / "fit.nc", tree)
    with pytest.raises(FileNotFoundError, match="no directory"):
        gpppl.save(tree, tmp_path / "absent" / "fit.nc")
    xr.Dataset({"a": 1}).to_netcdf(tmp_path / "other.nc", engine="h5netcdf")
    with pytest.raises(ValueError, match="not a saved fit"):
        gpppl.load(tmp_path / "other.nc")


def test_saved_fit_predicts_identically_in_subprocess(tmp_path):
    dates = pd.date_range("2024-01-01", periods=25, freq="36h")
    X = pd.DataFrame({"day / $": dates, "größe": np.random.default_rng(0).normal(size=25)})
    model = gpppl.classification(X, np.where(X["größe"] > 0, "=big", "small"), positive="=big")
    options = {"random_seed": 0, "progressbar": False, "compute_convergence_checks": False}
    idata = gpppl.sample(50, chains=2, cores=1, model=model, **options)
    gpppl.save(idata, tmp_path / "fit.nc")
    X[::-3].to_parquet(tmp_path / "new.parquet")
    script = (
        "import gpppl, pandas as pd\n"
        "gpppl.predict(gpppl.load('fit.nc'), pd.read_parquet('new.parquet')).to_parquet('out')"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    here = gpppl.predict(idata, X[::-3], model=model)
    pd.testing.assert_frame_equal(pd.read_parquet(tmp_path / "out"), here, check_exact=True)


def test_format_1_file_predicts_exact_mean():
    """The file holds a fit of the Nile's first 12 years with ExpQuad and a mean of 1000."""
    idata = gpppl.load(Path(__file__).parents[1] / "fixtures" / "nile-version-1.nc")
    years, volume = gpppl.load_dataset("nile")[:12].to_numpy().T
    means = []
    draws = [idata.posterior[name].values.ravel() for name in ("ls", "eta", "sigma")]
    for ls, eta, sigma in zip(*draws, strict=True):
        gram = eta**2 * np.exp(-0.5 * (np.append(years, 1884)[:, None] - years) ** 2 / ls**2)
        alpha = np.linalg.solve(gram[:-1] + sigma**2 * np.eye(12), volume - 1000)
        means.append(1000 + gram[-1] @ alpha)
    assert gpppl.predict(idata, [1884]).f_mean[0] == pytest.approx(np.mean(means), rel=1e-6)
