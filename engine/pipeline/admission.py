"""Admits batches from the source, and buffers one that cannot be applied yet: because memory is
short, or because an erase in it requires records to be read again."""

import logging
from concurrent.futures import Future, wait
from typing import Protocol

import numpy as np

from ripplewalk.engine.errors import RipplewalkError, ShutdownError
from ripplewalk.engine.events import Batch, Events
from ripplewalk.engine.pipeline.source import Source
from ripplewalk.engine.store.base import Store

log = logging.getLogger(__name__)


class MemoryLimiter(Protocol):
    limit: int  # memory limit in bytes
    error_message: str | None  # the reason for the most recent refusal of events

    @property
    def headroom(self) -> int: ...

    def try_admit_events(self, events: Events) -> bool: ...


class AdmissionController:
    def __init__(self, source: Source, store: Store, limiter: MemoryLimiter | None) -> None:
        self.refused_batch: Batch | None = None  # the batch that the memory limiter refused
        self._pending_reread: tuple[Batch, Future[list[Batch]]] | None = None
        self._source, self._store, self._limiter = source, store, limiter

    @property
    def buffered_batches(self) -> list[Batch]:
        """The batches that are read but not yet applied. Thread-safe."""
        pending = self._pending_reread
        return [batch for batch in (self.refused_batch, pending and pending[0]) if batch]

    @property
    def lags(self) -> dict[str, int | None]:
        """The source's lag by partition, plus the buffered records. Thread-safe."""
        lags = self._source.lags
        for batch in self.buffered_batches:
            lags[batch.source] = (lags.get(batch.source) or 0) + count_records(batch.events)
        return lags

    def take_batch(self, timeout: float) -> tuple[Batch, list[Batch]] | None:
        """Return a batch that the caller must apply now, and the events reread for its erases."""
        try:
            if not self._pending_reread and (batch := self._read_admitted_batch(timeout)):
                if not (request := self._store.plan_reread(batch)):
                    return batch, []
                self._store.commit_changes()  # stored positions must include every applied batch
                self._pending_reread = (
                    batch,
                    self._source.reread_events(request, self._store.positions),
                )
            if not self._pending_reread or not wait([self._pending_reread[1]], timeout).done:
                return None
            (batch, reread), self._pending_reread = self._pending_reread, None
            return batch, reread.result()
        except RipplewalkError as error:
            raise ShutdownError(error) from None

    def _read_admitted_batch(self, timeout: float) -> Batch | None:
        if (
            not (batch := self.refused_batch or self._source.read_batch(timeout))
            or not self._limiter
        ):
            return batch
        if self._limiter.try_admit_events(batch.events):
            if self.refused_batch:
                log.info("memory is available again, and reading resumes")
                self.refused_batch = None
                self._source.set_paused(False)
            return batch
        if not self._source.is_live:
            raise ShutdownError(str(self._limiter.error_message))
        if not self.refused_batch:
            log.error("%s", self._limiter.error_message)
        self.refused_batch = batch
        self._source.set_paused(True)
        return self._source.read_batch(timeout)  # a paused source returns only erases


def count_records(events: Events) -> int:
    return int(np.count_nonzero(np.diff(events.offset, prepend=-1)))
