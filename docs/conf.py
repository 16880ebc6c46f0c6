"""Sphinx's settings. The sources are the repository's own pages, so their links work in both."""

import re
import shutil
import sys
from pathlib import Path

from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parent / "tools"))

from write_api_page import format_full_reference

project = "gpppl"
copyright = "the gpppl authors"
root_doc = "README"
include_patterns = ["*.md", "docs/*.md", "notebooks/*.ipynb", "**/README.md"]
exclude_patterns = [".*", "tests", "gpppl-results*", "site"]
extensions = ["myst_nb", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = "gpppl"
html_show_sourcelink = False
default_role = "code"
autodoc_typehints = "none"
myst_heading_anchors = 3
nb_execution_mode = "off"
napoleon_use_ivar = True
napoleon_use_rtype = False

_PAGE_LINK = re.compile(r"^\| \[([^]]+)\]\(([^)]+)\.(?:md|ipynb)\)", re.MULTILINE)


def complete_source(app: Sphinx, name: str, source: list[str]) -> None:
    """Expand the API's summary, and take the navigation from each README's table of pages."""
    if name == "docs/api":
        source[0] = format_full_reference()
    elif name.endswith("README") and (links := _PAGE_LINK.findall(source[0])):
        entries = "\n".join(f"{title} <{path}>" for title, path in links)
        source[0] += f"\n```{{toctree}}\n:hidden:\n{entries}\n```\n"


def write_index_page(app: Sphinx, error: Exception | None) -> None:
    """Make the README the page that a server shows by default."""
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    """Register the hooks above."""
    app.connect("source-read", complete_source)
    app.connect("build-finished", write_index_page)
