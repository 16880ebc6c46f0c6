import base64
import html
import json
import os
import re
import shutil
import subprocess
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import gpppl
from gpppl.reporting.findings import Findings
from gpppl.reporting.numbers import format_estimate
from gpppl.reporting.terminal import format_findings

INPUT = "<b>dose</b> & $x$"
TARGET = "温度 <i>"
X = pd.Series(np.linspace(-3, 8, 30), name=INPUT)
Y = (np.sin(X) + np.random.default_rng(0).normal(0, 0.1, 30)).rename(TARGET)


def sample_model(model):
    plt.switch_backend("Agg")
    return gpppl.sample(600, chains=2, cores=1, model=model, random_seed=7, progressbar=False)


def extract_text(page):
    body = page.split("</head>")[1]
    return " ".join(html.unescape(re.sub(r"<[^>]*>", " ", body)).split())


@pytest.fixture(scope="module")
def fits():
    kernels = {
        "five <em>bumps": gpppl.Bumps([-2, -1, 0, 1, 2], 1),
        "smooth": gpppl.Hilbert(gpppl.ExpQuad(ls=1.5), X, 30),
    }
    return {name: sample_model(gpppl.regression(X, Y, kernel)) for name, kernel in kernels.items()}


@pytest.fixture(scope="module")
def report_path(fits, tmp_path_factory):
    study = SimpleNamespace(
        title="A <u>study",
        summary=lambda: pd.DataFrame({"speed": [1234.6]}, index=["NUTS"]),
        plot=plt.figure,
    )
    return gpppl.report(fits, tmp_path_factory.mktemp("report") / "r.html", studies=[study])


def test_report_starts_with_conclusion_and_escapes_names(report_path):
    page = report_path.read_text("utf-8")
    text = extract_text(page)
    assert text.startswith(
        f"Gaussian-process models of {TARGET} Summary Of 2 models of {TARGET}, “smooth” is the "
        "best. With each row left out in turn, its root mean square error is 0."
    )
    assert "“five <em>bumps” is clearly worse." in text
    visible, folded = map(extract_text, (page.split("<details>")[0], page))
    assert "Computed correctly: yes" in visible
    assert "Suits the data: yes" in visible
    assert "R-hat" not in visible and "R-hat" in folded
    assert f"f({INPUT}) ~ GP" in text
    assert "Basis error: pass" in text
    assert "this finite basis is the model" in text
    assert "A <u>study speed NUTS 1,235" in text
    assert re.search(r"smooth gpppl \S+ 2 600 \S+ 7 ", text)
    assert "There is no plot" not in text
    assert not re.search(r"<(b|i|u|em|script|link)\b", page)
    assert all(x.startswith(("data:", "#")) for x in re.findall(r'(?:src|href)="([^"]*)"', page))
    first_plot = base64.b64decode(re.search(r'base64,([^"]*)', page)[1]).decode()
    assert f">{html.escape(INPUT)}</text>" in first_plot
    assert f">{html.escape(TARGET)}</text>" in first_plot


@pytest.mark.skipif(not shutil.which("chromium"), reason="Chromium is not on the PATH")
def test_browser_renders_all_plots_in_narrow_viewport(report_path, tmp_path):
    # The page allows no scripts, so an outer page measures it through an iframe.
    uri = report_path.as_uri()
    frame = f'<iframe src="{uri}" width="400" onload="measure(contentDocument)"></iframe>'
    (tmp_path / "outer.html").write_text(
        "<script>function measure(page) { document.title = JSON.stringify([[...page.images].map("
        "image => image.naturalWidth), page.documentElement.scrollWidth]) }</script>" + frame
    )
    flags = (
        "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
        "--disable-component-update --disable-sync --allow-file-access-from-files --dump-dom"
    ) + " --no-sandbox" * (hasattr(os, "geteuid") and os.geteuid() == 0)
    command = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.check_output(
        [*command, (tmp_path / "outer.html").as_uri()], text=True, timeout=120
    )
    widths, page_width = json.loads(re.search("<title>(.*)</title>", dom)[1])
    assert len(widths) == 4 + 1
    assert min(widths) > 400 >= page_width


def test_conclusion_starts_with_failed_verdict(fits):
    corrupted = fits["smooth"].copy(deep=True)
    corrupted["posterior"]["sigma"] = 1.5 * corrupted["posterior"]["sigma"]
    assert Findings({"wrong": corrupted}).conclusion[0].startswith("Don't rely on “wrong”")


def test_report_shows_priors_and_plot_errors_of_custom_model(tmp_path):
    with pm.Model(coords={"group": ["a", "b"]}) as model:
        sigma = pm.HalfNormal("sigma", [0.5, 2.0], dims="group")
        f = gpppl.GP("f", X, 4 * gpppl.Matern32(ls=2), mean=np.linspace(0, 0.1, 30))
        pm.Normal("y", f, sigma[np.arange(30) % 2], observed=Y)
    text = extract_text(
        gpppl.report(sample_model(model), tmp_path / "r.html", model=model).read_text("utf-8")
    )
    assert "k = 4 * Matern32(ls=2)" in text
    assert re.search(r"sigma\[b\] 0.1\d to 3.\d .* HalfNormal\((0, )?2\)", text)
    assert "There is no plot: f's mean has no value at new inputs" in text


def test_terminal_separates_misfit_from_computation_and_gives_effects():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"dose": rng.uniform(0, 10, 90), "site": np.resize(["a", "b"], 90)})
    table["noise"] = rng.normal(size=90)
    y = 3 * table["dose"] + 10 * (table["site"] == "b") + rng.normal(0, 0.01, 90)
    y[0] += 0.3
    kernel = 100.0 * gpppl.Linear()
    idata = sample_model(gpppl.regression(table, y.rename("yield"), kernel, sigma=0.03, mean=20))
    text = format_findings(Findings({"linear": idata}))
    assert "Computed correctly: yes." in text
    assert "Suits the data: no." in text
    assert "It hardly varies with noise." in text
    assert float(re.search(r"site .* a to b +\+([\d.]+)", text)[1]) == pytest.approx(10, abs=0.1)
    start, end, change = re.search(r"\ndose .*\) +(\S+) to (\S+) +\+([\d.]+)", text).groups()
    assert float(change) == pytest.approx(3 * (float(end) - float(start)), abs=0.1)
    assert re.search(r"linear_coefficient\[dose\] +(3|2\.99)", text)


@pytest.mark.parametrize(
    ("numbers", "expected"),
    [
        ((929.4, 761.0, 1104.0), "930 (760 to 1,100)"),
        ((1871.234, 1871.2011, 1871.2666), "1,871.234 (1,871.201 to 1,871.267)"),
        ((0.0001, -0.52, 0.48), "0 (-0.5 to 0.5)"),
        ((3.0, 0.01234, 456.0), "3 (0.012 to 460)"),
    ],
)
def test_estimate_is_rounded_to_its_uncertainty(numbers, expected):
    assert format_estimate(*numbers) == expected


def test_report_rejects_empty_input(tmp_path):
    with pytest.raises(ValueError, match="nothing to report"):
        gpppl.report({}, tmp_path / "r.html")
