"""The code in the README, the docs and the notebooks runs, and the manual is complete."""

import re
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import nbformat
import pytest
from run_notebooks import execute_notebook, list_case_studies
from write_api_page import format_summary

import gpppl

ROOT = Path(__file__).parents[1]
PAGES = {path.name: path for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
CODE = {
    name: re.findall(r"```python\n(.*?)```", path.read_text("utf-8"), re.DOTALL)
    for name, path in PAGES.items()
}


@pytest.mark.parametrize("page", [name for name in PAGES if CODE[name]])
def test_page_code_runs_without_failed_verdict(page, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    exec(compile("\n".join(CODE[page]), page, "exec"), {"__name__": "__main__"})
    plt.close("all")
    assert not re.search("Verdict: (fail|inconclusive)", capsys.readouterr().out)


@pytest.mark.parametrize("page", PAGES)
def test_relative_links_resolve(page):
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", PAGES[page].read_text("utf-8"))
    assert not [target for target in targets if not (PAGES[page].parent / target).exists()]


def test_api_page_matches_the_docstrings():
    page = PAGES["api.md"].read_text("utf-8")
    assert page == format_summary(), "Run `bash scripts/docs`."
    assert not [name for name in gpppl.__all__ if not re.search(rf"^\| `{name}\b", page, re.M)]


def count_figures(notebook):
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return sum("image/png" in output.get("data", ()) for output in outputs)


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/[0-9]*.ipynb")), ids=lambda x: x.name)
def test_notebook_reproduces_saved_figure_count(path, monkeypatch):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    notebook = nbformat.read(path, as_version=4)
    saved_figure_count = count_figures(notebook)
    execute_notebook(notebook)
    assert count_figures(notebook) == saved_figure_count > 0


@pytest.mark.parametrize("path", list_case_studies(), ids=lambda x: x.name)
def test_case_study_has_the_cells_of_its_script(path):
    """`test_gallery.py` runs the script."""
    notebook = nbformat.read(path, as_version=4)
    script = jupytext.read(list_case_studies()[path])
    assert [cell.source for cell in notebook.cells] == [cell.source for cell in script.cells]
    assert count_figures(notebook) > 0


@pytest.mark.parametrize("path", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda x: x.name)
def test_notebook_has_no_saved_warnings(path):
    assert "Warning: " not in path.read_text("utf-8")
