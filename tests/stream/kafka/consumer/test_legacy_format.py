"""Tests of records in a message format older than Kafka 0.11, served by a scripted broker."""

import pytest

from ripplewalk.engine.errors import RipplewalkError
from tests.stream.kafka.readers import InMemoryState, count_pairs, make_edges
from tests.stream.kafka.scripted import ScriptedBroker


@pytest.mark.parametrize("on_gap", ["stop", "skip"])
def test_legacy_record_stops_source_without_skipping(on_gap):
    stored = InMemoryState()
    with ScriptedBroker(1) as broker:
        broker.log, broker.legacy_offsets = make_edges(0, 6), {3}
        for _ in range(2):  # a restart fails at the same offset
            with pytest.raises(RipplewalkError, match=r"edges:0: .* offset 3 .* Kafka 0\.11"):
                stored.read_all(broker.make_settings(on_gap=on_gap), dry_run=True)
            assert (stored.offsets, stored.pairs) == ([3], count_pairs(0, 3))
