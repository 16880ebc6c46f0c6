"""The output directory of a study: the settings of its runs, and a file for each run."""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from numbers import Integral
from pathlib import Path
from typing import TypedDict, cast

import pymc as pm
import xarray as xr

import gpppl
from gpppl.posterior.storage import load, replace_atomically, save
from gpppl.presets.migration import FORMAT_1_LIKELIHOODS
from gpppl.presets.specification import get_specification
from gpppl.studies.fingerprint import compute_fingerprint
from gpppl.studies.saved_names import build_with_original_priors
from gpppl.utils.errors import log

type Key = tuple[str | int, ...]
"""Identifies one run."""

_VERSION_KEY = "gpppl's version"


class Record(TypedDict, total=False):
    """A run's result. The keys are part of the saved format, and all but "idata" are JSON."""

    failure: str
    """The exception, if the run raised one."""
    stage: str
    seconds: float
    # A replication of `calibrate`, with a list entry per quantity.
    ranks: list[float]
    draws: list[float]
    dispersion_rank: float
    # A run of `study`. `means` and `sds` have a row per entry of `counts`.
    setup_seconds: float
    ess: float
    r_hat: float
    divergences: int
    counts: list[int]
    means: list[list[float]]
    sds: list[list[float]]
    verdict: str
    note: str
    idata: xr.DataTree
    # A model's reference posterior in `study`.
    mean: list[float]
    sd: list[float]
    error: float
    source: str


class RunStore:
    """A directory with `settings.json`, and `runs/` with a JSON file for each completed run."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        if self.path.exists() and not self.path.is_dir():
            raise NotADirectoryError(f"folder must be a directory, but {self.path} is a file.")
        self._runs_directory = self.path / "runs"
        self._settings_path = self.path / "settings.json"
        self.settings: dict[str, object] = {}
        if self._settings_path.exists() or any(self._runs_directory.glob("*.json")):
            settings = _read_json(self._settings_path)
            if not settings or _VERSION_KEY not in settings:
                raise ValueError(
                    f"{self._settings_path} is missing, damaged or not gpppl's, so the saved runs "
                    "can't be matched to their settings. Use another folder."
                )
            self.settings = settings

    def restore_model(self, setting_name: str, model: pm.Model) -> pm.Model:
        """Return `model`, with the default priors of gpppl 0.1.0 if the saved runs used those.

        `record_settings` rejects the result unless it is exactly the model of the saved runs.
        """
        saved_digest = self.settings.get(setting_name)
        specification = get_specification(model)
        if (
            saved_digest is None
            or specification is None
            or specification.likelihood not in FORMAT_1_LIKELIHOODS
            or compute_fingerprint(model) == saved_digest
        ):
            return model
        original_model = build_with_original_priors(specification)
        if compute_fingerprint(original_model) != saved_digest:
            return model
        log.warning(
            f"{self.path} was started with the default priors of gpppl 0.1.0, so all runs of "
            f"{setting_name} use those. Use another folder for the current default priors."
        )
        return original_model

    def record_settings(self, settings: Mapping[str, object]) -> None:
        """Record the settings. New ones may be added, but none may differ from its saved value."""
        encoded = {name: _encode_setting(x) for name, x in settings.items()}
        if changed := [name for name, x in encoded.items() if self.settings.get(name, x) != x]:
            raise ValueError(
                f"{self.path} holds runs made with other settings. Changed: {', '.join(changed)}. "
                "Restore them to resume, or use another folder."
            )
        self.settings |= encoded
        version = self.settings.setdefault(_VERSION_KEY, gpppl.__version__)
        if version != gpppl.__version__:
            log.warning(
                f"{self.path} was started with gpppl {version}. Its saved runs are reused, "
                f"and any others are made with gpppl {gpppl.__version__}."
            )
        self._runs_directory.mkdir(parents=True, exist_ok=True)
        _write_json(self._settings_path, self.settings)

    def read_record(self, key: Key) -> Record | None:
        """Return the saved record of `key`, or None if it is missing or damaged."""
        if not (path := self._get_run_path(key, "json")).exists():
            return None
        if (record := _read_json(path)) is None or record.pop("key", None) != list(key):
            log.warning(f"{path} is damaged, so that run is repeated.")
            return None
        return cast(Record, record)

    def write_record(self, key: Key, record: Record) -> Record:
        """Save a run, and return it without its draws, which `draws` reads on demand."""
        record = record.copy()
        # The JSON file comes last, since it is what marks the run as finished.
        if (idata := record.pop("idata", None)) is not None:
            save(idata, self._get_run_path(key, "nc"))
        _write_json(self._get_run_path(key, "json"), {"key": key, **record})
        return record

    def load_draws(self, key: Key) -> xr.DataTree:
        return load(self._get_run_path(key, "nc"))

    def _get_run_path(self, key: Key, suffix: str) -> Path:
        readable = "-".join(re.sub(r"[^A-Za-z0-9]+", "_", str(part))[:40] for part in key)
        digest = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:10]
        return self._runs_directory / f"{readable}-{digest}.{suffix}"


def _encode_setting(value: object) -> int | str | None:
    if isinstance(value, Integral):
        return int(value)
    return value if value is None or isinstance(value, str) else compute_fingerprint(value)


def _read_json(path: Path) -> dict[str, object] | None:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError, ValueError:
        return None
    return content if isinstance(content, dict) else None


def _write_json(path: Path, content: Mapping[str, object]) -> None:
    with replace_atomically(path) as temporary:
        temporary.write_text(json.dumps(content))
