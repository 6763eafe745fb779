"""Reads edge files as the daemon does, and collects the events and positions."""

import json
from typing import NamedTuple

from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import read_edges


class ReadResult(NamedTuple):
    edges: list  # (src, dst, weight)
    times: list
    lines: list
    rejects: list

    @property
    def pairs(self):
        return [f"{src} {dst}" for src, dst, _ in self.edges]


def read_edge_file(path, columns=None, positions=None, stop_after=None, graph=None, **settings):
    """Read `path`, updating `positions` in place. Stop after `stop_after` batches, like a crash."""
    result = ReadResult([], [], [], [])
    graph = GraphSettings(**graph or {})
    batches = read_edges(path, InputSettings(**settings), graph, columns, dict(positions or {}))
    for count, batch in enumerate(batches, 1):
        events = batch.events
        result.edges.extend(zip(events.src, events.dst, events.weight.tolist(), strict=True))
        result.times.extend(events.time.tolist())
        result.lines.extend(events.offset.tolist())
        result.rejects.extend(batch.rejects)
        if positions is not None and batch.position is not None:
            positions[batch.source] = json.loads(json.dumps(batch.position))
        if count == stop_after:
            break
    return result


def write_file(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path
