"""Execute many independent runs on an executor, and save each when it ends."""

import logging
import os
import secrets
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Executor, Future, wait
from contextlib import closing, contextmanager
from functools import partial
from typing import Protocol, runtime_checkable

import cloudpickle

from gpppl.studies.run_store import Key, Record, RunStore
from gpppl.utils.progress import show_progress
from gpppl.utils.threads import count_usable_cores, limit_blas_threads
from gpppl.utils.validation import read_count

type Job = Callable[[Key], Record]
"""Executes one run. Each process has its own copy, which may cache compiled functions."""
type CompletedRuns = Generator[tuple[Key, Record]]
type ExecutorLike = Executor | DaskClient

_MAX_PENDING = 512
_MAX_PENDING_BYTES = 2**28
_SINGLE_THREAD_ENVIRONMENT = dict.fromkeys(
    ["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1"
)
_WORKER_DEATH_MESSAGE = "The run killed its worker process, possibly by running out of memory."

_run_lock = threading.RLock()
"""PyTensor is not thread-safe and CPU time is per process, so runs in a process are serial."""
_loaded_jobs: dict[str, Job] = {}


@runtime_checkable
class DaskClient(Protocol):
    """The part of `distributed.Client` that is used."""

    def get_executor(self, *, pure: bool) -> Executor: ...


def read_executor(executor: ExecutorLike | None, workers: int | None) -> Executor | int:
    """Validate the arguments, and return the user's executor or the number of local processes."""
    if executor is None:
        return count_usable_cores() if workers is None else read_count(workers, "workers")
    if workers is not None:
        raise ValueError("workers= counts local processes, so it can't be given with executor=.")
    is_supported = isinstance(executor, DaskClient) or hasattr(executor, "submit")
    if isinstance(executor, type) or not is_supported:
        raise TypeError(
            f"executor must be a concurrent.futures executor or a Dask Client, not {executor!r}."
        )
    return executor.get_executor(pure=False) if isinstance(executor, DaskClient) else executor


def execute_runs(
    job: Job,
    keys: Sequence[Key],
    executor: Executor | int,
    store: RunStore | None,
    progressbar: bool,
) -> dict[Key, Record]:
    """Return a record for each key, in order. A run that raised has its error as "failure"."""
    saved_records = ((key, store.read_record(key)) for key in keys) if store else ()
    records = {key: record for key, record in saved_records if record is not None}
    if queue := deque(key for key in keys if key not in records):
        token = secrets.token_hex(8)
        payload = _serialize_job(job)
        task = partial(_run_job, token, payload)
        if isinstance(executor, int):
            completed_runs = _run_locally(task, queue, min(executor, len(queue)), executor == 1)
        else:
            max_pending = min(max(_MAX_PENDING_BYTES // len(payload), 16), _MAX_PENDING)
            completed_runs = _run_on_executor(executor, task, queue, max_pending)
        failure_count = sum("failure" in record for record in records.values())
        progress = show_progress(
            _format_progress(failure_count),
            len(keys),
            enabled=progressbar,
            completed=len(records),
            last_column="count",
        )
        try:
            with closing(completed_runs), progress as update_progress:
                for key, record in completed_runs:
                    records[key] = store.write_record(key, record) if store else record
                    failure_count += "failure" in record
                    update_progress(_format_progress(failure_count), len(records))
        finally:
            _loaded_jobs.pop(token, None)
    return {key: records[key] for key in keys}


def describe_error(error: BaseException) -> str:
    """Return the exception's type and the first line of its message."""
    return f"{type(error).__name__}: {str(error).strip().partition('\n')[0][:300]}"


def _serialize_job(job: Job) -> bytes:
    try:
        return cloudpickle.dumps(job)
    except Exception as error:
        raise TypeError(
            "The models and samplers must be picklable, to be sent to the workers "
            f"({describe_error(error)})."
        ) from error


def _run_job(token: str, payload: bytes, key: Key) -> Record:
    with _run_lock:
        if token not in _loaded_jobs:
            _loaded_jobs.clear()
            _loaded_jobs[token] = cloudpickle.loads(payload)
        with limit_blas_threads(), _suppress_messages():
            try:
                return _loaded_jobs[token](key)
            except Exception as error:  # A sampler may fail in any way, and that is a result.
                return {"failure": describe_error(error)}


@contextmanager
def _suppress_messages() -> Iterator[None]:
    """Silence logs and warnings, which every run would repeat. Records hold the diagnostics."""
    original_levels = {logger: logger.level for logger in map(logging.getLogger, ("gpppl", "pymc"))}
    try:
        for logger in original_levels:
            logger.setLevel(logging.CRITICAL)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in original_levels.items():
            logger.setLevel(level)


def _run_on_executor(
    executor: Executor, task: Job, queue: deque[Key], max_pending: int
) -> CompletedRuns:
    """Keep at most `max_pending` runs submitted, to bound memory. Requeue any unfinished ones."""
    pending: dict[Future[Record], Key] = {}
    retry_queue: deque[Key] = deque()
    try:
        while queue or pending:
            while queue and len(pending) < max_pending:
                pending[executor.submit(task, queue[0])] = queue[0]
                queue.popleft()
            done = wait(pending, timeout=1.0, return_when=FIRST_COMPLETED).done
            for future in sorted(done, key=lambda x: x.cancelled() or x.exception() is not None):
                if type(future.exception()).__name__ != "KilledWorker":
                    record = future.result()
                    yield pending.pop(future), record
                elif max_pending == 1:
                    yield pending.pop(future), {"failure": _WORKER_DEATH_MESSAGE}
                else:
                    retry_queue.append(pending.pop(future))
    finally:
        queue.extendleft(reversed(pending.values()))
        for future in pending:
            future.cancel()
    if retry_queue:
        # Dask fails every task that was assigned to a dead worker, so each is retried alone.
        yield from _run_on_executor(executor, task, retry_queue, max_pending=1)


def _run_locally(task: Job, queue: deque[Key], workers: int, in_process: bool) -> CompletedRuns:
    if in_process:
        yield from ((key, task(key)) for key in queue)
        return
    max_pending = 2 * workers
    while queue:
        try:
            with _open_pool(workers) as pool:
                yield from _run_on_executor(pool, task, queue, max_pending)
        except BrokenExecutor:
            # Any of the pending runs may have killed the pool, so each is tried alone.
            retry_queue = deque(queue.popleft() for _ in range(min(max_pending, len(queue))))
            yield from _run_in_isolation(task, retry_queue)


def _run_in_isolation(task: Job, queue: deque[Key]) -> CompletedRuns:
    while queue:
        with _open_pool(1) as pool:
            # If a worker can't start, no run caused the failure.
            pool.submit(os.getpid).result()
            try:
                yield from _run_on_executor(pool, task, queue, 1)
            except BrokenExecutor:
                yield queue.popleft(), {"failure": _WORKER_DEATH_MESSAGE}


@contextmanager
def _open_pool(workers: int) -> Iterator[Executor]:
    """Unlike the standard library's pool, loky's needs no `if __name__ == "__main__"`."""
    from loky import ProcessPoolExecutor

    pool = ProcessPoolExecutor(
        workers,
        initializer=_exit_with_parent,
        initargs=(os.getpid(),),
        env=_SINGLE_THREAD_ENVIRONMENT,
    )
    try:
        yield pool
    except BaseException:
        pool.shutdown(kill_workers=True)
        raise
    pool.shutdown()


def _exit_with_parent(parent_pid: int) -> None:
    """Start a thread that exits this worker when its parent process dies."""
    import psutil

    def watch_parent() -> None:
        while os.getppid() == parent_pid and psutil.pid_exists(parent_pid):
            time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch_parent, daemon=True).start()


def _format_progress(failure_count: int) -> str:
    return f"Runs ({failure_count} failed)" if failure_count else "Runs"
