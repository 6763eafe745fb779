"""`ripplewalk inspect`: prints a summary of the stored state."""

import json
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ripplewalk.stream.commands.options import CommonOptions
from ripplewalk.stream.support.terminal import escape_control_characters, format_count

if TYPE_CHECKING:
    from ripplewalk.engine.store.reader import StateReader

_TOP_VERTEX_COUNT = 10


def inspect_state(
    common: CommonOptions,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    rejects: Annotated[
        bool, typer.Option("--rejects", help="List the newest rejected records, with reasons.")
    ] = False,
) -> None:
    """Print a summary of the stored state, whether or not a daemon is running."""
    from ripplewalk.engine.store.reader import StateReader

    with StateReader.open_state(common.load_settings().state) as reader:
        summary = _build_summary(reader) if as_json or not rejects else {}
        if rejects:
            summary["rejects"] = _list_rejects(reader)
    if as_json:
        print(json.dumps(summary, indent=2))
        return
    lines = (
        _format_rejects(summary["rejects"], reader.counters.rejected)
        if rejects
        else _format_summary(summary)
    )
    print("\n".join(map(escape_control_characters, lines)))


def _build_summary(reader: StateReader) -> dict[str, Any]:
    from ripplewalk.engine.store.rocks import get_disk_bytes
    from ripplewalk.engine.times import format_time

    head, counters = reader.head, reader.counters
    degree, strength = reader.compute_degrees()
    top_rows = (-strength).argsort(kind="stable")[:_TOP_VERTEX_COUNT].tolist()
    stored_at = datetime.fromtimestamp(head.checkpoint.finished_at, UTC).isoformat("T", "seconds")
    return {
        "format_version": reader.origin.format_version,
        "space_id": reader.space_id,
        "vertices": head.vertices,
        "edges": head.edges,
        "total_weight": head.total_weight,
        "pending_vertices": reader.count_pending_vertices(),
        "events_applied": counters.applied,
        "events_rejected": counters.rejected,
        "events_ignored": counters.ignored,
        "events_missing": counters.missing,
        "events_outdated": counters.outdated,
        "expired_edges": counters.expired_edges,
        "expired_vertices": counters.expired_vertices,
        "event_time": None if reader.event_time is None else format_time(reader.event_time),
        "vectors_stored_at": stored_at if head.checkpoint.number else None,
        "disk_bytes": get_disk_bytes(reader.directory),
        "settings": reader.origin.settings,
        "positions": reader.positions,
        **(
            {"relations": reader.compute_relation_totals()}
            if head.relations.has_named_relations
            else {}
        ),
        **({"shards": reader.compute_shard_totals()} if reader.is_sharded else {}),
        "heaviest_vertices": [
            {
                "id": reader.vertex_ids[row],
                "weight": float(strength[row]),
                "degree": int(degree[row]),
            }
            for row in top_rows
            if degree[row]
        ],
    }


def _list_rejects(reader: StateReader) -> list[dict[str, Any]]:
    return [
        {
            "source": reject.source,
            "position": reject.offset,
            "reason": reject.reason,
            "record": reject.raw.decode(errors="backslashreplace"),
        }
        for reject in reader.read_rejects().values()
    ]


def _format_summary(summary: dict[str, Any]) -> list[str]:
    lines = []
    for name, value in summary.items():
        label = name.replace("_", " ")
        if name == "shards":
            lines += ["", "shard" + "".join(f"{key.replace('_', ' '):>18}" for key in value[0])]
            for shard, totals in enumerate(value):
                lines.append(f"{shard:>5}" + "".join(f"{total:>18,}" for total in totals.values()))
        elif isinstance(value, dict):
            lines += ["", label]
            lines += [f"  {key or '(unnamed)'}: {json.dumps(item)}" for key, item in value.items()]
        elif isinstance(value, list):
            lines += ["", label, f"  {'weight':>14}  {'degree':>10}  id"]
            lines += [
                f"  {vertex['weight']:>14,.10g}  {vertex['degree']:>10,}  {vertex['id']}"
                for vertex in value
            ]
        elif isinstance(value, int | float):
            lines.append(f"{label:<19}{value:,.15g}")
        else:
            lines.append(f"{label:<19}{value or 'never'}")
    return lines


def _format_rejects(rejects: list[dict[str, Any]], total: int) -> list[str]:
    lines = [
        f"{reject['source']} at {reject['position']}: {reject['reason']}: {reject['record']}"
        for reject in rejects
    ]
    return [
        *lines,
        f"{total:,} rejected in total, of which {format_count(len(rejects), 'is', 'are')} stored",
    ]
