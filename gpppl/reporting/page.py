"""Render sections of text, tables and figures as one self-contained HTML page."""

import base64
import io
import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files

import jinja2
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from gpppl.posterior.storage import replace_atomically

_NUMBER = r"-?\d[-+\d.,e% ±]*"


@dataclass
class Part:
    """A subsection. Empty fields are not rendered, and `image` is a data URI.

    `status` is "pass", "fail" or "inconclusive", and colors the title.
    """

    title: str = ""
    text: Sequence[str] = ()
    status: str = ""
    formula: str = ""
    table: pd.DataFrame | None = None
    image: str = ""
    caption: str = ""


@dataclass
class Section:
    """A titled sequence of parts. `kind` is its CSS class."""

    title: str
    parts: list[Part]
    kind: str = ""
    is_folded: bool = False


def fix_layout(figure: Figure) -> Figure:
    """Lay out `figure` once, and return it. Otherwise each `savefig` does so, and draws twice."""
    if engine := figure.get_layout_engine():
        engine.execute(figure)
        # With None, Matplotlib would take an engine from the user's rcParams.
        with plt.rc_context({"figure.autolayout": False, "figure.constrained_layout.use": False}):
            figure.set_layout_engine(None)
    return figure


def encode_figure(figure: Figure) -> str:
    """Close `figure` and return it as an SVG data URI.

    Text stays text, so that the browser's fonts render any script.
    """
    file = io.BytesIO()
    with (
        plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": "gpppl"}),
        warnings.catch_warnings(),
    ):
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        fix_layout(figure)
        figure.savefig(file, format="svg", dpi=150, metadata={"Date": None})
    plt.close(figure)
    return "data:image/svg+xml;base64," + base64.b64encode(file.getvalue()).decode()


def format_cell(value: object) -> str:
    """Format a table cell for display."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "–"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1000 <= abs(float(value)) < 1e12 else f"{value:.4g}"
    return str(value)


def _choose_alignments(table: pd.DataFrame) -> list[str]:
    has_numbers = (column.astype(str).str.fullmatch(_NUMBER).any() for _, column in table.items())
    return ["number" if is_numeric else "text" for is_numeric in has_numbers]


def write_page(path: str | os.PathLike[str], title: str, sections: list[Section]) -> None:
    """Render the template with HTML escaping, and write it atomically to `path`."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"cell": format_cell, "alignments": _choose_alignments}
    template = environment.from_string(
        (files("gpppl.reporting") / "report.html").read_text("utf-8")
    )
    page = template.render(title=title, sections=sections)
    with replace_atomically(path) as temporary:
        temporary.write_text(page.lstrip(), "utf-8")
