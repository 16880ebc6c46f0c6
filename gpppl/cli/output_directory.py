"""The output directory that `gpppl fit` writes and `gpppl predict` reads.

Its file names and JSON keys are a saved format.
"""

import json
import os
import re
import tempfile
from itertools import count
from pathlib import Path

import xarray as xr

import gpppl
from gpppl.cli.defaults import DEFAULT_OUTPUT_DIRECTORY
from gpppl.posterior.storage import replace_atomically

INDEX_FILENAME = "fits.json"
REPORT_FILENAME = "report.html"
PLOT_FILENAME = "fit.png"
COMPARISON_FILENAME = "comparison.csv"
_FIXED_FILENAMES = (INDEX_FILENAME, REPORT_FILENAME, PLOT_FILENAME, COMPARISON_FILENAME)


def _list_result_files(directory: Path) -> list[Path]:
    """Return the files whose names `gpppl fit` writes. No other file is ever modified."""
    return sorted(
        path
        for path in (directory.iterdir() if directory.exists() else ())
        if path.name in _FIXED_FILENAMES or re.fullmatch(r"fit-\d+\.nc", path.name)
    )


def choose_output_directory(requested_path: str | None, overwrite: bool) -> Path:
    """Return a writable directory with no results, unless `overwrite`. Do not create it."""
    if requested_path is None and not overwrite:
        names = (DEFAULT_OUTPUT_DIRECTORY + f"-{number}" * (number > 1) for number in count(1))
        requested_path = next(name for name in names if not os.path.lexists(name))
    directory = Path(requested_path or DEFAULT_OUTPUT_DIRECTORY).expanduser()
    existing_ancestor = next(
        path for path in (directory.absolute(), *directory.absolute().parents) if path.exists()
    )
    if not existing_ancestor.is_dir():
        raise ValueError(f"{existing_ancestor} is a file. Give --out a directory.")
    if not os.access(existing_ancestor, os.W_OK | os.X_OK):
        raise ValueError(f"{existing_ancestor} is not writable. Give --out another directory.")
    if not overwrite and (result_files := _list_result_files(directory)):
        raise ValueError(
            f"{directory} already holds results, such as {result_files[0].name}. "
            "Give --out another directory, or add --overwrite."
        )
    return directory


class FitWriter:
    """Save each fit as it finishes, and keep earlier results until all the new fits are saved.

    If the output directory already holds results, the fits go to an `incomplete-*` subdirectory,
    which `gpppl predict` can read like any other output directory.
    """

    def __init__(self, output_directory: Path, overwrite: bool) -> None:
        self._output_directory = self._current_directory = output_directory
        self._overwrite = overwrite
        self._names: list[str] = []

    def save_fit(self, name: str, idata: xr.DataTree) -> Path:
        """Save `idata` as the next numbered fit, update the index, and return the fit's path."""
        if not self._names:
            self._output_directory.mkdir(parents=True, exist_ok=True)
            if _list_result_files(self._output_directory):
                staging = tempfile.mkdtemp(dir=self._output_directory, prefix="incomplete-")
                self._current_directory = Path(staging)
        path = self._current_directory / f"fit-{len(self._names) + 1}.nc"
        gpppl.save(idata, path)
        self._names.append(name)
        write_index(self._current_directory, self._names, best=None)
        return path

    def commit_fits(self) -> Path:
        """Replace any earlier results, and return the directory that holds the new fits."""
        # Without `overwrite`, any other results are those of a concurrent run.
        if self._current_directory == self._output_directory or not self._overwrite:
            return self._current_directory
        for old_path in _list_result_files(self._output_directory):
            old_path.unlink()
        for new_path in _list_result_files(self._current_directory):
            new_path.replace(self._output_directory / new_path.name)
        self._current_directory.rmdir()
        return self._output_directory


def write_index(directory: Path, names: list[str], best: str | None) -> None:
    """Atomically write the model names, in file order, and the best model's name."""
    index = json.dumps({"models": names, "best": best}, indent=2, ensure_ascii=False)
    with replace_atomically(directory / INDEX_FILENAME) as temporary_path:
        temporary_path.write_text(index + "\n", "utf-8")


def read_fit(path: Path, choice: str | None) -> tuple[str, xr.DataTree]:
    """Return the name and fit that `choice` (a number or kernel) selects. None selects the best."""
    if path.is_file():
        if choice is not None:
            raise ValueError(f"{path} is one fit, and --model chooses among those of a directory.")
        return path.name, gpppl.load(path)
    if not (path / INDEX_FILENAME).is_file():
        raise ValueError(
            f"{path} is not a directory that gpppl fit wrote: there is no {path / INDEX_FILENAME}."
        )
    try:
        index = json.loads((path / INDEX_FILENAME).read_text("utf-8"))
        names = [str(name) for name in index["models"]]
        best = index["best"] if len(names) > 1 else names[0]
    except ValueError, LookupError, TypeError:
        raise ValueError(
            f"{path / INDEX_FILENAME} is damaged. Name one fit, such as {path / 'fit-1.nc'}."
        ) from None
    numbers = {"".join(name.lower().split()): n for n, name in enumerate(names, 1)}
    numbers |= {str(n): n for n in range(1, len(names) + 1)}
    if (number := numbers.get("".join(str(choice or best).lower().split()))) is None:
        choices = "; ".join(f"{n} for {name}" for n, name in enumerate(names, 1))
        problem = f"There is no model {choice!r}" if choice else "These fits were not compared"
        raise ValueError(f"{problem}. Give --model {choices}.")
    return names[number - 1], gpppl.load(path / f"fit-{number}.nc")
