"""Configuration that must precede or surround the import of PyTensor and other large libraries."""

import atexit
import gc
import os
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the cycle collector during imports, and exempt their objects from later passes."""
    was_enabled = gc.isenabled()
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
        if was_enabled:
            gc.enable()


def ensure_compile_directory() -> None:
    """Give PyTensor a temporary compile directory if its default one is not writable.

    PyTensor fails on import in that case, whereas Matplotlib has a fallback of its own. A
    directory that the user has configured is left unchanged.
    """
    if "pytensor" in sys.modules or sys.platform == "win32":
        return
    if os.path.expanduser("~") == "~":
        # A user ID with no passwd entry: `Path.home()` raises in PyTensor and in ArviZ.
        os.environ["HOME"] = _create_temporary_directory()
    if _is_compile_directory_configured() or _is_writable(Path.home() / ".pytensor"):
        return
    flag = f"base_compiledir={shlex.quote(_create_temporary_directory())}"
    os.environ["PYTENSOR_FLAGS"] = f"{flag},{os.environ.get('PYTENSOR_FLAGS', '')}"


def _is_compile_directory_configured() -> bool:
    if "base_compiledir" in os.environ.get("PYTENSOR_FLAGS", ""):
        return True
    names = os.environ.get("PYTENSORRC", "~/.pytensorrc").split(os.pathsep)
    paths = [Path(os.path.expanduser(name)) for name in names]
    readable = [path for path in paths if os.path.isfile(path) and os.access(path, os.R_OK)]
    return any(b"base_compiledir" in path.read_bytes() for path in readable)


def _is_writable(directory: Path) -> bool:
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return os.access(directory, os.W_OK | os.X_OK)


def _create_temporary_directory() -> str:
    directory = tempfile.mkdtemp(prefix="gpppl-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    return directory
