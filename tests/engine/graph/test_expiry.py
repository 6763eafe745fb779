import time

import numpy as np
import pytest

from ripplewalk.engine.events import ADD, REMOVE, Batch, Events
from tests.support.engines import create_test_engine
from tests.support.states import build_test_batch, get_edge_map, open_test_pipeline

DAY = 86400.0
START = 1.2e9
EXPIRY_SETTINGS = {"graph": {"expire_after": "30d"}}


def build_daily_batch(first, stop, source="edges:0"):
    """Build a batch with one edge between two new vertices for each day in the range."""
    edges = [
        (f"{source}/{day}a", f"{source}/{day}b", 1.0, START + day * DAY)
        for day in range(first, stop)
    ]
    return build_test_batch(*edges, source=source)


def get_remaining_days(pipeline):
    pipeline.expire_edges()
    times = [
        edge_time
        for _, edge_time in get_edge_map(pipeline).values()
        if edge_time and edge_time < START + 999 * DAY
    ]
    return sorted({round((edge_time - START) / DAY) for edge_time in times})


@pytest.fixture
def pipeline(tmp_path):
    pipeline = open_test_pipeline(tmp_path, **EXPIRY_SETTINGS)
    pipeline.store.expiry_clock.update_lags({})
    yield pipeline
    pipeline.close()


def test_expiry_removes_old_edges_and_isolated_vertices(pipeline):
    pipeline.apply_batch(build_test_batch(("edges:0/0a", "kept", 1.0, START), ("timeless", "edge")))
    pipeline.apply_batch(build_daily_batch(0, 50))
    pipeline.apply_batch(build_test_batch(("edges:0/0a", "kept", 1.0, START + 49 * DAY)))
    assert get_remaining_days(pipeline) == list(range(19, 50))
    assert (pipeline.store.counters.expired_edges, pipeline.store.counters.expired_vertices) == (
        19,
        37,
    )
    assert (
        pipeline.engine.ids.get_rows(["edges:0/0a", "timeless", "edges:0/0b"]) >= 0
    ).tolist() == [
        True,
        True,
        False,
    ]


@pytest.mark.parametrize("source", ["edges:0", "edges:1"])
@pytest.mark.parametrize(
    "event_time", [time.time(), 4e9, START * 1000], ids=["today", "2096", "ms"]
)
def test_single_future_record_does_not_advance_clock(pipeline, event_time, source):
    pipeline.apply_batch(build_daily_batch(0, 20))
    packed = Events.from_columns(
        [f"x{index}" for index in range(100)], ["y"] * 100, time=event_time
    )
    packed.offset[:] = 20
    pipeline.apply_batch(Batch(source, packed, None))
    assert get_remaining_days(pipeline) == list(range(20))


def test_future_timestamps_are_logged_and_do_not_advance_clock(pipeline, caplog):
    pipeline.apply_batch(build_daily_batch(0, 20))
    pipeline.apply_batch(
        build_test_batch(*[("x", str(index), 1.0, 4e9 + index) for index in range(100)])
    )
    assert get_remaining_days(pipeline) == list(range(20))
    assert "in the future" in caplog.text


def test_untimed_edges_neither_advance_clock_nor_expire(pipeline):
    pipeline.apply_batch(build_daily_batch(0, 20))
    pipeline.apply_batch(
        build_test_batch(*[("x", str(index)) for index in range(100)], source="file")
    )
    assert get_remaining_days(pipeline) == list(range(20))
    pipeline.apply_batch(build_daily_batch(100, 120))
    assert get_remaining_days(pipeline) == list(range(100, 120))
    assert pipeline.engine.graph.edge_count == 120


def test_clock_follows_slowest_active_or_lagging_partition(pipeline, monkeypatch):
    pipeline.store.expiry_clock.update_lags({"edges:0": 100, "edges:1": 40, "edges:2": 5})
    pipeline.apply_batch(build_daily_batch(0, 100))
    pipeline.apply_batch(build_daily_batch(0, 40, "edges:1"))
    pipeline.store.expiry_clock.update_lags({"edges:0": 0, "edges:1": 0, "edges:2": 5})
    # edges:2 has unread records, whose times are unknown.
    assert get_remaining_days(pipeline)[0] == 0
    pipeline.store.expiry_clock.update_lags({"edges:0": 0, "edges:1": 0, "edges:2": 0})
    assert get_remaining_days(pipeline)[0] == 9
    monkeypatch.setattr("ripplewalk.engine.graph.event_clock._ACTIVE_SECONDS", 0)
    pipeline.store.expiry_clock.update_lags({"edges:0": 0, "edges:1": 60})
    assert get_remaining_days(pipeline)[0] == 9
    pipeline.store.expiry_clock.update_lags({"edges:0": 0, "edges:1": 0})
    assert get_remaining_days(pipeline)[0] == 69


def test_clock_does_not_advance_before_partitions_are_discovered(pipeline):
    pipeline.store.expiry_clock.update_lags({}, is_caught_up=False)
    pipeline.apply_batch(build_daily_batch(0, 100))
    assert get_remaining_days(pipeline)[0] == 0
    pipeline.store.expiry_clock.update_lags({})
    assert get_remaining_days(pipeline)[0] == 69


def test_expiry_enabled_on_restart_runs_without_new_events(tmp_path):
    with open_test_pipeline(tmp_path) as pipeline:
        pipeline.apply_batch(build_daily_batch(0, 600))
        assert len(get_remaining_days(pipeline)) == 600
    with open_test_pipeline(tmp_path, **EXPIRY_SETTINGS) as pipeline:
        while pipeline.run_maintenance():
            pass
        assert (pipeline.engine.graph.edge_count, len(pipeline.engine.ids)) == (31, 62)


def test_hub_edges_expire_incrementally(pipeline):
    leaves = [str(index) for index in range(6000)]
    pipeline.apply_batch(
        Batch("edges:0", Events.from_columns(["hub"] * 6000, leaves, time=START), None)
    )
    pipeline.apply_batch(build_daily_batch(100, 120))
    assert pipeline.expire_edges(max_seconds=0)
    assert 20 < pipeline.engine.graph.edge_count < 6020
    assert get_remaining_days(pipeline) == list(range(100, 120))


def test_row_count_and_disk_usage_are_bounded_under_vertex_churn(pipeline):
    sizes = []
    for window in range(24):
        pipeline.apply_batch(build_daily_batch(30 * window, 30 * window + 30))
        pipeline.expire_edges()
        pipeline.store.flush()
        sizes.append(sum(file["size"] for file in pipeline.store._rocks._database.live_files()))
    assert pipeline.engine.ids.row_count <= 2 * 61
    assert np.median(sizes[16:]) <= 1.5 * np.median(sizes[4:12])


@pytest.mark.parametrize("directed", [False, True])
def test_hub_edges_expire_exactly_with_few_scans(directed, monkeypatch):
    edge_count, step_count, rng = 40_000, 1500, np.random.default_rng(0)
    engine = create_test_engine(
        dimensions=2, graph={"directed": directed, "expire_after": edge_count}
    )
    scans, edges_of = [], engine.graph.get_edges_in_range
    monkeypatch.setattr(
        engine.graph, "get_edges_in_range", lambda *a: scans.append(a) or edges_of(*a)
    )

    def apply_hub_events(leaves, times, op=ADD):
        events = Events.from_columns(
            ["hub"] * len(leaves), list(map(str, leaves)), time=times, op=op
        )
        engine.apply_events(events)

    edge_times = dict(enumerate(range(edge_count))) | {"hub": 50}
    apply_hub_events(list(edge_times), list(edge_times.values()))
    for now in range(edge_count, edge_count + step_count):
        cutoff = now - edge_count
        repeated, removed = (cutoff + rng.integers(1, 900, 2)).tolist()
        # Add a new edge, an out-of-order edge, and an existing edge with a later timestamp.
        for leaf, event_time in (
            (now, now),
            (-now, cutoff + int(rng.integers(-5, 50))),
            (repeated, repeated + 9),
        ):
            apply_hub_events([leaf], [event_time])
            edge_times[leaf] = event_time
        apply_hub_events([removed], [now], REMOVE)
        edge_times.pop(removed, None)
        while engine.expire_edges(now) is not None:
            pass
        if now % 100 == 99:
            remaining_times = edges_of(0, engine.ids.row_count)["time"]
            assert sorted(remaining_times) == sorted(
                event_time for event_time in edge_times.values() if event_time >= cutoff
            )
    assert scans.count((0, 256)) <= 10
