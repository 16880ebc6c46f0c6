"""Execute the notebooks in place. A case study's cells come from its script in models/."""

import os
import re
import sys
import tempfile
from pathlib import Path

import jupytext
import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]


def list_case_studies() -> dict[Path, Path]:
    """Return the notebook and the script of each case study: the scripts that have cells."""
    return {
        ROOT / "notebooks" / f"case-{script.stem.replace('_', '-')}.ipynb": script
        for script in sorted(ROOT.glob("models/*.py"))
        if script.read_text("utf-8").startswith("# %%")
    }


def execute_notebook(notebook: nbformat.NotebookNode) -> None:
    """Replace the outputs of `notebook`, by running it in a temporary directory."""
    os.environ["JUPYTER_PATH"] = str(Path(sys.prefix, "share", "jupyter"))
    with tempfile.TemporaryDirectory() as directory:
        resources = {"metadata": {"path": directory}}
        options = {"kernel_name": "python3", "record_timing": False, "coalesce_streams": True}
        NotebookClient(notebook, timeout=900, resources=resources, **options).execute()


def remove_progress_lines(notebook: nbformat.NotebookNode) -> None:
    """Remove the lines that only a slow machine prints, such as "Refitting (10 s)"."""
    for cell in notebook.cells:
        for output in list(cell.get("outputs", ())):
            if output.get("name") == "stderr":
                output.text = re.sub(r".* \(\d+ s\)\n", "", output.text)
                if not output.text:
                    cell.outputs.remove(output)


def update_notebooks(prefixes: tuple[str, ...]) -> None:
    """Execute and save each notebook whose name starts with one of `prefixes`."""
    scripts = list_case_studies()
    for path in sorted({*ROOT.glob("notebooks/*.ipynb"), *scripts}):
        if path.name.startswith(prefixes):
            notebook = jupytext.read(scripts.get(path, path))
            notebook.metadata.pop("jupytext", None)
            execute_notebook(notebook)
            remove_progress_lines(notebook)
            nbformat.write(notebook, path)


if __name__ == "__main__":
    update_notebooks(tuple(sys.argv[1:]) or ("",))
