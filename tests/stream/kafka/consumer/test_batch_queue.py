import math
from concurrent.futures import ThreadPoolExecutor

import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.events import ADD, ERASE, REMOVE, Batch, Events, Reject
from ripplewalk.stream.kafka.consumer.batch_queue import BatchQueue


def test_queue_coalesces_partition_batches_in_order_before_raising_error():
    inbox, reject = BatchQueue(), Reject(1, "bad", b"")
    inbox.put_batch(
        Batch("t:0", Events.from_columns(["a"], ["b"], 2, 5, ADD), {"offset": 1}, [], 1, 10.0)
    )
    inbox.put_batch(Batch("t:1", Events.from_columns(["c"], ["d"]), {"offset": 9}))
    inbox.put_batch(
        Batch(
            "t:0", Events.from_columns(["b"], ["a"], 3, 6, REMOVE), {"offset": 3}, [reject], 2, 11.0
        )
    )
    inbox.error = RipplewalkError("offset gap detected")
    batch = inbox.get_batch(0)
    events = batch.events
    assert (events.src, events.dst, events.op.tolist()) == (["a", "b"], ["b", "a"], [ADD, REMOVE])
    assert (events.weight.tolist(), events.time.tolist()) == ([2, 3], [5, 6])
    assert (batch.position, batch.rejects) == ({"offset": 3}, [reject])
    assert (batch.ignored_count, batch.read_at) == (3, 10.0)
    assert inbox.get_batch(0).source == "t:1"
    with pytest.raises(RipplewalkError, match="offset gap detected"):
        inbox.get_batch(0)


def test_busy_partition_does_not_starve_others():
    inbox, events = BatchQueue(), Events.from_columns(["a"] * 40_000, ["b"] * 40_000)
    for source in ("t:0", "t:1", "t:0"):
        inbox.put_batch(Batch(source, events, None))
    assert inbox.is_full
    assert [inbox.get_batch(0).source for _ in range(3)] == ["t:0", "t:1", "t:0"]
    assert not inbox.is_full
    assert inbox.get_batch(0) is None


def test_batches_are_not_reordered_across_erase():
    inbox = BatchQueue()
    for source, op in (("t:0", ADD), ("t:1", ADD), ("t:0", ERASE), ("t:0", ADD), ("t:1", ADD)):
        inbox.put_batch(Batch(source, Events.from_columns(["a"], ["a"], op=op), None))
    received = [
        (batch.source, batch.events.op.tolist()) for batch in iter(lambda: inbox.get_batch(0), None)
    ]
    assert received == [("t:0", [ADD]), ("t:1", [ADD]), ("t:0", [ERASE, ADD]), ("t:1", [ADD])]


def test_get_filters_by_topic():
    inbox = BatchQueue()
    for source in ("t:0", "t-erasures:0"):
        inbox.put_batch(Batch(source, Events.from_columns(["a"], ["b"]), None))
    assert (inbox.get_batch(0, "t-erasures").source, inbox.get_batch(0, "t-erasures")) == (
        "t-erasures:0",
        None,
    )
    assert inbox.get_batch(0).source == "t:0"


def test_reader_blocks_until_queue_is_empty():
    inbox = BatchQueue()
    assert inbox.next_batch_read_at == math.inf
    for source, read_at in (("t:0", 1.0), ("t:1", 2.0), ("t:0", 3.0)):
        inbox.put_batch(Batch(source, Events.from_columns(["a"], ["b"]), None, read_at=read_at))
    with ThreadPoolExecutor(1) as reader:
        future = reader.submit(inbox.wait_until_empty, 600)
        for read_at in (1.0, 2.0):
            assert (inbox.next_batch_read_at, future.done()) == (read_at, False)
            inbox.get_batch(0)
        future.result(60)
