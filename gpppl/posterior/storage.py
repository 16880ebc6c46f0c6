"""A sampler's result as one netCDF file. Nothing is pickled."""

import io
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import xarray as xr
from xarray.backends import H5NetCDFStore
from xarray.backends.locks import HDF5_LOCK

from gpppl.posterior.netcdf import decode_dataset, encode_dataset

FORMAT_VERSION = 2
_VERSION = "gpppl_format_version"


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a temporary path, which replaces `path` if the block exits without an exception."""
    path = Path(path).expanduser().resolve()
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a directory. path must name a file.")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"There is no directory {path.parent} to write {path.name} in.")
    temporary = path.with_name(f".{path.name[:50]}.{secrets.token_hex(4)}.part")
    try:
        yield temporary
        with temporary.open("rb+") as file:
            os.fsync(file.fileno())
        if path.exists():
            shutil.copymode(path, temporary)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


def save(idata: xr.DataTree, path: str | os.PathLike[str]) -> None:
    """Write a result as one netCDF file, which `load` and ArviZ open.

    Parameters
    ----------
    idata : xarray.DataTree
        The result of any sampler.
    path : str or path-like
        The file to write. It is replaced atomically, so a failure leaves any earlier file intact.

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2], [0, 1, 0], 1 * gpppl.ExpQuad(ls=1), sigma=0.1, mean=0)
    >>> idata = gpppl.sample(20, chains=2, model=model, random_seed=0, progressbar=False)
    >>> gpppl.save(idata, "fit.nc")
    >>> gpppl.load("fit.nc")["posterior"]["f"].equals(idata["posterior"]["f"])
    True
    """
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata.children:
        raise TypeError("Call save(idata, path), with a sampler's result as idata.")
    groups = {node.path: encode_dataset(node.to_dataset(inherit=False)) for node in idata.subtree}
    groups["/"].attrs[_VERSION] = FORMAT_VERSION
    with replace_atomically(path) as temporary:
        # HDF5 crashes the process after a failed write, so it only ever writes to memory.
        temporary.write_bytes(_serialize_tree(xr.DataTree.from_dict(groups)))


def _serialize_tree(tree: xr.DataTree) -> memoryview:
    """Return the bytes of a netCDF file, taking only this process's HDF5 lock.

    `DataTree.to_netcdf` takes a distributed lock while a Dask client is active, and fails to
    release it for an in-memory target.
    """
    buffer = io.BytesIO()
    with H5NetCDFStore.open(buffer, mode="w", lock=HDF5_LOCK) as store:
        for node in tree.subtree:
            node_store = store if node is tree else store.get_child_store(node.path)
            node.to_dataset(inherit=False).dump_to_store(node_store)
    return buffer.getbuffer()


def load(path: str | os.PathLike[str]) -> xr.DataTree:
    """Read a saved result into memory.

    Parameters
    ----------
    path : str or path-like
        A file that `save` or ArviZ wrote.

    Returns
    -------
    xarray.DataTree
        The result. That of a ready-made model needs no `model=` in other functions.

    Examples
    --------
    >>> model = gpppl.regression([0, 1, 2], [0, 1, 0], 1 * gpppl.ExpQuad(ls=1), sigma=0.1, mean=0)
    >>> idata = gpppl.sample(20, chains=2, model=model, random_seed=0, progressbar=False)
    >>> gpppl.save(idata, "fit.nc")
    >>> len(gpppl.predict(gpppl.load("fit.nc"), [0.5, 1.5]))
    2
    """
    with Path(path).expanduser().open("rb") as file:
        try:
            with xr.open_datatree(
                file, engine="h5netcdf", decode_times=False, decode_timedelta=False
            ) as tree:
                version = int(tree.attrs.get(_VERSION, 1))
                nodes = tree.subtree if version <= FORMAT_VERSION else ()
                groups = {
                    n.path: decode_dataset(n.to_dataset(inherit=False), version) for n in nodes
                }
        except MemoryError:
            raise
        except Exception as error:  # HDF5 reports damage with exceptions of many kinds.
            raise ValueError(f"{path} is damaged, or is not a netCDF file ({error}).") from error
    if version > FORMAT_VERSION:
        raise ValueError(
            f"{path} has format version {version}, and this gpppl reads up to {FORMAT_VERSION}. "
            "Install a newer gpppl."
        )
    if "/posterior" not in groups:
        raise ValueError(f"{path} is not a saved fit: it has no posterior group.")
    groups["/"].attrs.pop(_VERSION, None)
    return xr.DataTree.from_dict(groups)
