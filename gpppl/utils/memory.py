"""Check a memory requirement before the allocation."""

from pathlib import Path

import psutil

_CONTAINER_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def get_memory_limit() -> int:
    """Return the machine's memory in bytes, or the container's if that is less."""
    texts = (path.read_text().strip() for path in map(Path, _CONTAINER_LIMITS) if path.exists())
    return min([psutil.virtual_memory().total, *(int(text) for text in texts if text.isdigit())])


def require_memory(nbytes: float, job: str, advice: str) -> None:
    """Raise MemoryError, naming `job` and `advice`, if `nbytes` exceeds the memory limit."""
    if nbytes > 2**27 and nbytes > (limit := get_memory_limit()):
        raise MemoryError(
            f"{job} would need about {nbytes / 1e9:,.1f} GB of memory, "
            f"and this machine has {limit / 1e9:,.1f} GB. {advice}"
        )
