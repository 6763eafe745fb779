"""The limit on open files, commonly 1,024. A store keeps each of its SST files open."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_MAX_OPEN_FILES = 1 << 20


def raise_open_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE of this process to the hard limit."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    new_limit = _MAX_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else hard_limit
    if soft_limit != resource.RLIM_INFINITY and soft_limit < new_limit:
        with suppress(ValueError, OSError):  # the kernel may have a lower maximum
            resource.setrlimit(resource.RLIMIT_NOFILE, (new_limit, hard_limit))


def reserve_descriptors(directory: Path) -> None:
    """Raise the limit only if opening every file in `directory` would use over half of it."""
    with suppress(OSError):  # the caller creates a missing directory, or reports it
        descriptor_count = sum(len(os.listdir(path)) for path in ("/dev/fd", directory))  # noqa: PTH208
        if 2 * descriptor_count > resource.getrlimit(resource.RLIMIT_NOFILE)[0]:
            raise_open_file_limit()
