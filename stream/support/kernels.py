"""Loads or compiles the Numba kernels at startup, so that the first edge has no JIT latency."""

import fcntl
import math
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import BinaryIO

from numba.core import event

from ripplewalk.engine.events import Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.monitor.surprises import score_new_edges
from ripplewalk.engine.ranker.query import Query, get_unit_vectors
from ripplewalk.engine.runtime.jit import CACHE_DIRECTORY
from ripplewalk.engine.settings import EngineSettings


def load_kernels(settings: EngineSettings, train: bool = True) -> None:
    """Load the kernels by training a tiny graph. The warm start runs only once, so its kernels
    load on demand. A coordinator passes `train=False`, because only its shards train."""
    with closing(Engine(settings.model_copy(update={"threads": 1}), 64 << 20)) as engine:
        for events in (
            Events.from_columns(["a", "b"], ["b", "c"], time=0),
            Events.from_columns(["a"], ["c"]),
        ):
            score_new_edges(engine.view, "", engine.apply_events(events))
            while train and engine.train_next_round():
                pass
        get_vectors = partial(get_unit_vectors, engine.view)
        Query(engine.ranker.view, get_vectors, 0).score_rows(engine.ids.get_rows(["b"]))
        engine.view.get_edges_in_range(0, 1)  # loads the kernel that checkpoints use
        engine.expire_edges(math.inf)


class _CompileLockListener(event.Listener):
    """Locks the cache on `numba:compile`, which fires only on a miss, so hits take no lock."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file

    def on_start(self, _: event.Event) -> None:
        fcntl.flock(self._file, fcntl.LOCK_EX)

    def on_end(self, _: event.Event) -> None:
        pass  # the lock is held until the file is closed


def load_kernels_with_lock(settings: EngineSettings) -> None:
    """Load the kernels under a file lock, so that only one concurrent process compiles them."""
    if not CACHE_DIRECTORY:
        return load_kernels(settings)
    with (
        Path(CACHE_DIRECTORY, "lock").open("ab") as file,
        event.install_listener("numba:compile", _CompileLockListener(file)),
    ):
        load_kernels(settings)
