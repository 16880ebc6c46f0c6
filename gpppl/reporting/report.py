"""`gpppl.report`: a self-contained HTML report on one or more fits."""

import os
import platform
from collections.abc import Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

import pandas as pd
import pymc as pm
import xarray as xr
from matplotlib.figure import Figure

from gpppl.plots.variables import get_target_name
from gpppl.reporting.findings import Findings
from gpppl.reporting.page import Part, Section, encode_figure, write_page
from gpppl.reporting.sections import build_summary, iterate_sections

_PACKAGES = ("gpppl", "pymc", "pytensor", "arviz", "numpy", "scipy")


class Study(Protocol):
    """The interface of the results of `calibrate` and `study` that the report uses."""

    @property
    def title(self) -> str:
        """The section title."""

    def summary(self) -> pd.DataFrame:
        """Return the results table."""

    def plot(self) -> Figure:
        """Return the results figure."""


def report(
    fits: Mapping[str, xr.DataTree] | xr.DataTree,
    path: str | os.PathLike[str] = "report.html",
    *,
    model: pm.Model | Mapping[str, pm.Model] | None = None,
    title: str | None = None,
    notes: Sequence[str] = (),
    studies: Sequence[Study] = (),
) -> Path:
    """Write a self-contained HTML page about one fit, or about named fits of the same data.

    Parameters
    ----------
    fits
        A sampler's result, or a dict of results by name. It may be empty if `studies` is not.
    path
        The output file, which is replaced atomically.
    model
        For hand-written models, the model or a dict of models by name.
    title
        The page title. The default names the target.
    notes
        Paragraphs about the data.
    studies
        Results of `calibrate` or `study`, each of which gets a section.

    Returns
    -------
    Path
        The output file.

    Examples
    --------
    >>> x = np.linspace(0, 5, 8)
    >>> model = gpppl.regression(x, np.sin(x), 1.0 * gpppl.ExpQuad(ls=1), sigma=0.5)
    >>> options = dict(chains=2, cores=1, progressbar=False, compute_convergence_checks=False)
    >>> idata = gpppl.sample(300, model=model, random_seed=0, **options)
    >>> gpppl.report(idata, "fit.html").name
    'fit.html'
    """
    if not isinstance(fits, Mapping):
        raise TypeError("fits must be a sampler's result, or a dict of them by name.")
    if not (len(fits) or studies):
        raise ValueError("There is nothing to report: give at least one fit or study.")
    named_fits = {"GP": fits} if isinstance(fits, xr.DataTree) else fits
    notes = [notes] if isinstance(notes, str) else notes
    return write_report(
        Findings(named_fits, model) if named_fits else None, path, title, notes, studies
    )


def write_report(
    findings: Findings | None,
    path: str | os.PathLike[str],
    title: str | None = None,
    notes: Sequence[str] = (),
    studies: Sequence[Study] = (),
) -> Path:
    """Write the report from precomputed `findings`, or on `studies` alone if it is None."""
    sections = []
    if findings:
        plural = "s" * (len(findings.assessments) > 1)
        title = title or f"Gaussian-process model{plural} of {get_target_name(findings.leader.fit)}"
        sections += [build_summary(findings, notes), *iterate_sections(findings)]
    for study in studies:
        parts = [Part(table=study.summary()), Part(image=encode_figure(study.plot()))]
        sections.append(Section(study.title, parts))
    sections.append(_build_provenance_section(findings))
    write_page(path, title or "Sampler studies", sections)
    return Path(path)


def _build_provenance_section(findings: Findings | None) -> Section:
    versions = ", ".join(f"{name} {version(name)}" for name in _PACKAGES)
    runs = {}
    for name, assessment in findings.assessments.items() if findings else ():
        attrs = assessment.fit.posterior.attrs
        sampler = attrs.get("inference_library", "unknown")
        runs[name] = {
            "Sampler": f"{sampler} {attrs.get('inference_library_version', '')}",
            "Chains": assessment.fit.shape[0],
            "Draws in each": assessment.fit.shape[1],
            "Seconds": round(attrs.get("sampling_time", float("nan")), 1),
            "Seed": str(attrs.get("random_seed", "not recorded")),
        }
    table = pd.DataFrame.from_dict(runs, orient="index").rename_axis("Model") if runs else None
    text = f"Written with Python {platform.python_version()}, {versions}."
    return Section("Versions and seed", [Part(table=table, caption=text)], is_folded=True)
