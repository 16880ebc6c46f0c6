"""The usable CPU count, limits on BLAS threads, and a parallel map."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
from loky import cpu_count
from threadpoolctl import get_cached_controller


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread, and suppress NumPy's floating-point warnings.

    Enter it in the thread that starts a pool and again in each worker thread: the limit is
    process-wide for pthreads builds of OpenBLAS, but thread-local for OpenMP builds, as is
    `np.errstate`.
    """
    controller = get_cached_controller()
    # Libraries that are already limited are skipped. Otherwise a thread would save another
    # thread's process-wide limit as the original value, and restore it permanently on exit.
    unlimited_paths = [
        library.filepath
        for library in controller.lib_controllers
        if library.user_api == "blas" and library.num_threads != 1
    ]
    with controller.select(filepath=unlimited_paths).limit(limits=1), np.errstate(all="ignore"):
        yield


def count_usable_cores() -> int:
    """Return the CPU count, limited by the affinity mask and by a container's cgroup quota."""
    return cpu_count()


def map_in_threads[T, R](
    function: Callable[[T], R],
    items: Iterable[T],
    is_parallel: bool = True,
    cores: int | None = None,
) -> Iterator[R]:
    """Yield `function(item)` for each item in order, computed concurrently if `is_parallel`.

    `cores` defaults to all of them. `items` is consumed in the calling thread, and only a few items
    ahead of the results. That thread must be within `limit_blas_threads`.
    """
    thread_count = (cores or count_usable_cores()) if is_parallel else 1
    if thread_count == 1:
        yield from map(function, items)
        return

    def call_with_limit(item: T) -> R:
        with limit_blas_threads():
            return function(item)

    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(call_with_limit, items, buffersize=4 * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)
