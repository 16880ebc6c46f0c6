"""Compile loops with Numba. Importing Numba takes a third of a second, so do it lazily."""

from collections.abc import Callable
from contextlib import suppress

from numba import njit
from numba.core.dispatcher import Dispatcher


def compile_cached(loop: Callable[..., object], allows_reordering: bool = False) -> Dispatcher:
    """Compile `loop` on first use, and cache it on disk. It releases the GIL.

    `allows_reordering` lets sums be reassociated, which is required to vectorize them.
    """
    flags = {"contract", "reassoc"} if allows_reordering else {"contract"}
    dispatcher = njit(nogil=True, error_model="numpy", fastmath=flags)(loop)
    with suppress(RuntimeError):  # Numba found no writable cache directory.
        dispatcher.enable_caching()
    return dispatcher
