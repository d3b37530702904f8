"""The cores and memory that this process may use."""

import contextvars
import functools
import math
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_SURELY_FITS = 1 << 26
# Set inside a task of a scheduler that already keeps the cores busy.
task_threads: contextvars.ContextVar[int | None] = contextvars.ContextVar("threads", default=None)


def _container_limit(*files: str) -> list[int]:
    """The positive numbers in those of the control group's files that exist."""
    paths = (_CGROUP / name for name in files)
    words = [word for path in paths if path.exists() for word in path.read_text().split()]
    return [int(word) for word in words if word.isdigit()]


@functools.cache
def _core_quota() -> float:
    limit = _container_limit("cpu.max", "cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")
    return math.ceil(limit[0] / limit[1]) if len(limit) == 2 else math.inf


def default_threads() -> int:
    if (allowed := task_threads.get()) is not None:
        return allowed
    chosen = os.environ.get("MANYFIT_NUM_THREADS")
    if chosen:
        if not chosen.strip().isdigit() or int(chosen) < 1:
            raise ValueError(f"MANYFIT_NUM_THREADS is {chosen!r}; set it to a positive integer.")
        return int(chosen)
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    openmp = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    cap = int(openmp) if openmp.isdigit() and int(openmp) else math.inf
    return int(min(cores or 1, _core_quota(), cap))


@functools.cache
def _memory() -> float:
    if not hasattr(os, "sysconf"):  # Windows commits memory, so there the allocation itself fails
        return math.inf
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *_container_limit("memory.max", "memory/memory.limit_in_bytes")])


def check_memory(size: int, what: str) -> None:
    """Refuse now what would get the process killed once its pages were touched."""
    if size > _SURELY_FITS and size > _memory():
        raise MemoryError(
            f"{what} would take {size / 1e9:,.1f} GB, and this machine has {_memory() / 1e9:,.1f} "
            "GB. Work on a slice of the problems at a time."
        )
