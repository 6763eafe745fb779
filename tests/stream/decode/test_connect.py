"""Runs the recipes for Kafka Connect in docs/input.md on records and on a JSON Lines file."""

import json
import re
from pathlib import Path

import pytest

from ripplewalk.engine.events import ADD, REMOVE
from ripplewalk.stream.config.loader import load_settings
from ripplewalk.stream.decode.decoder import Decoder
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import read_edges

INPUT_PAGE = Path(__file__).parents[3] / "docs" / "input.md"
ENVELOPE = {
    "schema": {"type": "struct", "fields": [{"type": "string", "field": "src"}]},
    "payload": {"src": "a", "dst": "b", "weight": 2},
}
RECIPES = {
    "Flattened Debezium": (
        [{"src": "a", "dst": "b", "__deleted": flag} for flag in ("false", "true")],
        [("a", "b", 1, ADD), ("a", "b", 1, REMOVE)],
    ),
    "Kafka Connect's envelope": ([ENVELOPE], [("a", "b", 2, ADD)]),
}


def decode_records(settings, records):
    values = [json.dumps(record).encode() for record in records]
    return Decoder(settings).decode_records(values, range(len(values)), [0] * len(values))


@pytest.mark.parametrize("heading", RECIPES)
def test_documented_recipe_produces_expected_events(tmp_path, heading):
    records, expected = RECIPES[heading]
    recipe = re.search(rf"(?s)### {heading}\n.*?```yaml\n(.*?)```", INPUT_PAGE.read_text())[1]
    (config := tmp_path / "config.yaml").write_text(recipe)
    (path := tmp_path / "edges.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    settings = load_settings(config, environment={})
    (batch,) = read_edges(path, settings.input, settings.graph)
    for events in (batch.events, decode_records(settings.input, records).events):
        assert list(zip(events.src, events.dst, events.weight, events.op, strict=True)) == expected


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (
            {"source": "a", "dst": "b"},
            "src is missing: the fields are 'source', 'dst'. Set input.src to one of them",
        ),
        (
            ENVELOPE,
            "src is missing: the fields are 'payload.src', 'payload.dst', 'payload.weight'. For a "
            "Kafka Connect envelope, set input.src and the other fields to payload.src, "
            "payload.dst, payload.weight",
        ),
        ({"src": None, "dst": "b"}, "src is missing"),
    ],
)
def test_reject_for_missing_id_names_existing_fields(record, reason):
    assert [reject.reason for reject in decode_records(InputSettings(), [record]).rejects] == [
        reason
    ]
