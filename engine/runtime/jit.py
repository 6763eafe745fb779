"""Numba decorators for kernels, and the compilation cache."""

import hashlib
import logging
import os
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
from numba.core import event

log = logging.getLogger(__name__)
_config: Any = numba.config


def hash_sources(package_directory: Path) -> str:
    """Return a hash of the path and content of every Python file in `package_directory`."""
    digest = hashlib.sha256()
    for path in sorted(package_directory.rglob("*.py")):
        digest.update(bytes(path.relative_to(package_directory)) + b"\0")
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:16]


def _create_cache_directory() -> str:
    """Create a cache directory named after the hash of all engine files. Numba's own check
    misses a change to a function or constant that a kernel imports from another file. Return an
    empty string if the directory is not writable."""
    source_hash = hash_sources(Path(__file__).parents[1])
    cache_home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    directory = Path(_config.CACHE_DIR or Path(cache_home, "ripplewalk"), source_hash)
    try:
        directory.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=directory).close()
    except OSError:
        return ""
    return str(directory)


class _CompileListener(event.Listener):
    """Logs the first compilation. Numba raises this event only on a cache miss."""

    has_logged = False

    def on_start(self, compile_event: event.Event) -> None:
        module_name = compile_event.data["dispatcher"].py_func.__module__ or ""
        if module_name.startswith("ripplewalk.") and not self.has_logged:
            self.has_logged = True
            cache_status = (
                "once: the compiled code is then cached"
                if CACHE_DIRECTORY
                else "at each start: no cache directory is writable"
            )
            log.info("compiling the kernels, which can take half a minute, %s", cache_status)

    def on_end(self, _: event.Event) -> None:
        pass


event.register("numba:compile", _CompileListener())
CACHE_DIRECTORY = _create_cache_directory()
# Kernels allocate nothing, so they run without Numba's reference counts. The only fast-math flag
# is fused multiply-add: the graph's sums must stay exact, and NaN is a valid time.
_OPTIONS: dict[str, Any] = {
    "_nrt": False,
    "error_model": "numpy",
    "fastmath": {"contract"},
    "no_cfunc_wrapper": True,
}
_INTERNAL_OPTIONS = {"no_cpython_wrapper": True, **_OPTIONS}

Compiler = Callable[[Callable[..., Any]], Any]
inlined: Compiler = numba.njit(forceinline=True, **_INTERNAL_OPTIONS)
"""Decorates a function that only compiled code calls, and that is always inlined."""
routine: Compiler = numba.njit(**_INTERNAL_OPTIONS)
"""Decorates a function that only compiled code calls, and that is too large or cold to inline."""


def kernel(function: Callable[..., Any]) -> Any:
    """Decorate a function that is called from Python and runs without the GIL."""
    # Numba reads its global CACHE_DIR only here, so the program's own functions keep their cache.
    previous_directory, _config.CACHE_DIR = _config.CACHE_DIR, CACHE_DIRECTORY
    try:
        return numba.njit(nogil=True, cache=bool(CACHE_DIRECTORY), **_OPTIONS)(function)
    finally:
        _config.CACHE_DIR = previous_directory
