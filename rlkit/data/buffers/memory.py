"""Refuse a buffer that cannot fit, since the OS would grant it and kill the run hours later."""

import os
from pathlib import Path

from rlkit.process.control_groups import group_folders

# Anything smaller is not worth reading the system's limits for.
_ALWAYS_FITS = 2**20


class BufferSizeError(MemoryError, ValueError):
    """A buffer needs more memory than this process may use."""


def check_fits(needed: int, slots: int) -> None:
    limit = memory_limit() if needed > _ALWAYS_FITS else None
    if limit is not None and needed > limit:
        raise BufferSizeError(
            f"A buffer of {slots:,} slots needs {_readable(needed)}, but this process may use "
            f"{_readable(limit)} of memory. Use fewer than {slots * limit // needed:,} slots, or "
            "store less per slot: ignore_obs_next=True, save_only_last_obs=True, uint8 images."
        )


def memory_limit() -> int | None:
    """Bytes of physical memory, or the tightest cgroup limit above this process if smaller."""
    limits = []
    if hasattr(os, "sysconf"):
        limits.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
    for folder in group_folders("memory"):
        texts = [_read(folder / name).strip() for name in ("memory.max", "memory.limit_in_bytes")]
        limits += [int(text) for text in texts if text.isdigit()]
    return min((limit for limit in limits if limit > 0), default=None)


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def _readable(size: int) -> str:
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.1f} MiB"
