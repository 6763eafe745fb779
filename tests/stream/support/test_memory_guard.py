import resource
from contextlib import closing

import psutil
import pytest

from ripplewalk.engine.events import ERASE, Events
from ripplewalk.engine.execution.local import Engine
from ripplewalk.engine.settings import EngineSettings
from ripplewalk.stream.config.settings import MemorySettings
from ripplewalk.stream.support.memory_guard import MemoryGuard, get_memory_limit

pytestmark = pytest.mark.fast


def test_memory_limit_is_capped_at_physical_memory():
    assert get_memory_limit(MemorySettings(limit="128MiB")) == 128 << 20
    assert get_memory_limit(MemorySettings(limit="10TiB")) <= psutil.virtual_memory().total


def test_guard_at_limit_admits_events_that_reuse_freed_rows(monkeypatch):
    def make_events(prefix):
        return Events.from_columns([f"{prefix}{n}" for n in range(1000)], ["hub"] * 1000)

    with closing(Engine(EngineSettings(threads=1), 1 << 28)) as engine:
        guard = MemoryGuard(1 << 28, engine)
        monkeypatch.setattr(MemoryGuard, "headroom", 1 << 20)
        engine.apply_events(old_events := make_events("old"))
        assert guard.try_admit_events(old_events)
        assert not guard.try_admit_events(make_events("new"))
        assert "memory.limit" in guard.error_message

        monkeypatch.setattr(MemoryGuard, "headroom", 0)
        engine.apply_events(Events.from_columns(old_events.src, old_events.src, op=ERASE))
        assert guard.try_admit_events(make_events("new"))
        assert guard.error_message is None


def test_headroom_excludes_memory_for_first_training_round(monkeypatch):
    monkeypatch.setattr(MemoryGuard, "used_bytes", 0)
    with closing(Engine(EngineSettings(threads=1), 1 << 28)) as engine:
        guard = MemoryGuard(1 << 28, engine)
        initial_headroom = guard.headroom
        engine.apply_events(
            events := Events.from_columns([str(n) for n in range(1000)], ["hub"] * 1000)
        )
        assert guard.headroom < initial_headroom - 150 * 1000
        engine.train_next_round()
        engine.apply_events(events)
        assert guard.headroom == initial_headroom


@pytest.mark.parametrize("rlimit", [resource.RLIMIT_AS, resource.RLIMIT_DATA])
def test_an_address_space_rlimit_lowers_the_memory_limit(monkeypatch, rlimit):
    limits = {rlimit: 1 << 30}
    monkeypatch.setattr(
        resource, "getrlimit", lambda name: (limits.get(name, resource.RLIM_INFINITY),) * 2
    )
    assert get_memory_limit(MemorySettings()) == 128 << 20
