"""The graph: vertices are rows, and an edge is an entry in a list at each of its endpoints.

Only the entry at src stores the edge's time. An edge that has only relation 0 needs nothing else.
Any other edge is split: src has an additional list with one entry per relation of such an edge,
which holds that relation's weight and time. The two endpoint entries then hold the total weight.
"""

from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

import numpy as np

from ripplewalk.engine.events import ADD, ERASE, MAX_WEIGHT
from ripplewalk.engine.graph import adjacency
from ripplewalk.engine.graph.adjacency import (
    NeighbourLists,
    find_neighbour,
    get_entries,
    get_list_weight,
    get_weight_and_time,
    load_entry,
    prefetch_list,
    put_entry,
)
from ripplewalk.engine.graph.alias_tables import AliasTables
from ripplewalk.engine.graph.allocator import BlockPool
from ripplewalk.engine.graph.relations import RELATION_BITS, Relations
from ripplewalk.engine.runtime.arrays import reserve_array
from ripplewalk.engine.runtime.jit import inlined, kernel, routine
from ripplewalk.engine.runtime.simd import prefetch
from ripplewalk.engine.settings import GraphSettings
from ripplewalk.engine.times import get_max_valid_time

# One relation of an edge. A removed relation has weight 0. If undirected, src <= dst.
EDGE = np.dtype(
    [("src", "i4"), ("dst", "i4"), ("weight", "f8"), ("time", "f8"), ("relation", "u1")]
)
_ROW_BITS = 32 - RELATION_BITS
_ALL_RELATIONS = -1  # a relation mask with all bits set
_SET = 255  # the op of a replayed change, whose weight and time are final
_PREFETCH_COUNT = 32  # edges whose lists are prefetched together
# The result codes of an event.
CHANGED, CREATED, MISSING, OVERFLOWED = range(4)


class Adjacency(NamedTuple):
    """The samplers' input. On a directed graph, list 2 * row has a row's out-neighbours and list
    2 * row + 1 its in-neighbours. On an undirected graph, list `row` has all neighbours."""

    lists: NeighbourLists
    directed: int


class _GraphArrays(NamedTuple):
    adjacency: Adjacency
    pool: BlockPool
    loops: np.ndarray  # weight and time. Self-loops are not in the lists, so they are not trained.
    present: np.ndarray
    sums: np.ndarray  # edge count, total weight, and the rounding error of that total
    relation_list_offset: int  # this offset plus a row is the index of the row's per-relation list
    max_relation: np.ndarray  # the highest relation number, in one element; 0 if no edge is split


class GraphDelta(NamedTuple):
    results: np.ndarray  # one result code per event
    edges: np.ndarray  # one EDGE record per change
    old_weights: np.ndarray  # per change, the edge's previous weight, summed over relations
    new_weights: np.ndarray  # per change, the edge's new weight, summed over relations
    change_fractions: (
        np.ndarray
    )  # per change, its size relative to the weight of src, dst and the edge

    @classmethod
    def allocate_delta(cls, event_count: int, change_count: int) -> GraphDelta:
        return cls(
            np.empty(event_count, np.uint8),
            np.empty(change_count, EDGE),
            np.empty(change_count),
            np.empty(change_count),
            np.empty((change_count, 3), np.float32),
        )

    def get_removed_endpoints(self) -> np.ndarray:
        removed = self.edges[self.edges["weight"] == 0]
        return np.union1d(removed["src"], removed["dst"]) if len(removed) else removed["src"]

    def get_link_changes(self) -> np.ndarray:
        """List (src, dst, 1) for each new edge, and -1 for each removed one, without self-loops."""
        src, dst = self.edges["src"], self.edges["dst"]
        signs = (self.new_weights > 0).astype(np.int32) - (self.old_weights > 0)
        return np.stack((src, dst, signs), axis=1)[(signs != 0) & (src != dst)]


@inlined
def get_degree(graph: Adjacency, row: int) -> int:
    heads, out = graph.lists.heads, row << graph.directed
    return heads[out].degree + (heads[out + 1].degree if graph.directed else 0)


@inlined
def get_strength(graph: Adjacency, row: int) -> float:
    lists, out = graph.lists, row << graph.directed
    return get_list_weight(lists, out) + (
        get_list_weight(lists, out + 1) if graph.directed else 0.0
    )


@inlined
def _order_endpoints(graph: Adjacency, src: int, dst: int) -> tuple[int, int]:
    """Return a pair's endpoints in canonical order: src <= dst on an undirected graph."""
    return (src, dst) if graph.directed else (min(src, dst), max(src, dst))


@inlined
def _get_edge(arrays: _GraphArrays, src: int, dst: int) -> tuple[float, float]:
    """Return an edge's total weight, and its time unless it is split."""
    if src < 0 or dst < 0:
        return 0.0, np.nan
    if src == dst:
        return arrays.loops[src, 0], arrays.loops[src, 1]
    lists, directed = arrays.adjacency
    return get_weight_and_time(lists, src << directed, find_neighbour(lists, src << directed, dst))


@inlined
def _pack_relation_key(dst: int, relation: int) -> np.int64:
    """Pack `relation` and `dst` into the neighbour key of a per-relation list."""
    return np.int64(np.int32(relation << _ROW_BITS | dst))


@inlined
def _get_relation_entry(
    arrays: _GraphArrays, src: int, dst: int, relation: int
) -> tuple[float, float]:
    lists, list_index = arrays.adjacency.lists, arrays.relation_list_offset + src
    return get_weight_and_time(
        lists, list_index, find_neighbour(lists, list_index, _pack_relation_key(dst, relation))
    )


@routine
def _sum_relation_weights(arrays: _GraphArrays, src: int, dst: int) -> float:
    total = 0.0
    for relation in range(arrays.max_relation[0] + 1):
        total += _get_relation_entry(arrays, src, dst, relation)[0]
    return total


@inlined
def _is_split(arrays: _GraphArrays, src: int, dst: int) -> bool:
    return (
        arrays.max_relation[0] > 0
        and min(src, dst) >= 0
        and _sum_relation_weights(arrays, src, dst) > 0
    )


@inlined
def _get_relation(arrays: _GraphArrays, src: int, dst: int, relation: int) -> tuple[float, float]:
    if _is_split(arrays, src, dst):
        return _get_relation_entry(arrays, src, dst, relation)
    return (0.0, np.nan) if relation else _get_edge(arrays, src, dst)


@inlined
def _add_weight(sums: np.ndarray, weight: float) -> None:
    total = sums[1] + weight
    larger, smaller = (sums[1], weight) if abs(sums[1]) >= abs(weight) else (weight, sums[1])
    sums[2] += (larger - total) + smaller
    sums[1] = total


@routine
def _apply_change(arrays: _GraphArrays, out: GraphDelta, index: int) -> None:
    """Apply the change in out.edges[index], and fill in the other fields of `out` for it."""
    (lists, directed), pool, edge = arrays.adjacency, arrays.pool, out.edges[index]
    src, dst, weight, time = np.int64(edge.src), np.int64(edge.dst), edge.weight, edge.time
    old_weight, stored_time = _get_edge(arrays, src, dst)
    was_split = _is_split(arrays, src, dst)
    if was_split or edge.relation:
        relation_list, relation = arrays.relation_list_offset + src, np.int64(edge.relation)
        arrays.max_relation[0] = max(arrays.max_relation[0], relation)
        if not was_split:
            put_entry(
                lists,
                pool,
                relation_list,
                _pack_relation_key(dst, np.int64(0)),
                old_weight,
                stored_time,
            )
        put_entry(lists, pool, relation_list, _pack_relation_key(dst, relation), weight, time)
        weight, time = _sum_relation_weights(arrays, src, dst), np.nan

    weight_change = abs(weight - old_weight) if src != dst else 0.0
    for endpoint, row in enumerate((src, dst)):
        max_strength = get_strength(arrays.adjacency, row) + max(weight - old_weight, 0.0)
        out.change_fractions[index, endpoint] = (
            weight_change / max_strength if weight_change else 0.0
        )
    out.change_fractions[index, 2] = weight_change / max(weight, old_weight)
    out.old_weights[index], out.new_weights[index] = old_weight, weight

    if src == dst:
        arrays.loops[src, 0], arrays.loops[src, 1] = weight, time
    else:
        put_entry(lists, pool, src << directed, dst, weight, time)
        put_entry(lists, pool, (dst << directed) + directed, src, weight, np.nan)
    arrays.sums[0] += int(weight > 0) - int(old_weight > 0)
    _add_weight(arrays.sums, weight)
    _add_weight(arrays.sums, -old_weight)
    if arrays.sums[0] == 0:
        arrays.sums[1] = arrays.sums[2] = 0.0


@inlined
def _write_edge(
    edge: np.record, src: int, dst: int, relation: int, weight: float, time: float
) -> None:
    edge.src, edge.dst, edge.relation, edge.weight, edge.time = src, dst, relation, weight, time


@inlined
def _find_any_edge(arrays: _GraphArrays, row: int) -> tuple[int, int]:
    """Return the endpoints of any edge of `row`, or (-1, -1) if it has none."""
    lists, directed = arrays.adjacency
    if arrays.loops[row, 0]:
        return row, row
    for side in range(1 + directed):
        neighbours = get_entries(lists, (row << directed) + side)[0]
        if len(neighbours):
            neighbour = neighbours[-1] + 0
            return (neighbour, row) if side else _order_endpoints(arrays.adjacency, row, neighbour)
    return -1, -1


@inlined
def _prefetch_edges(graph: Adjacency, sources: np.ndarray, targets: np.ndarray, index: int) -> None:
    """Prefetch the lists of the next _PREFETCH_COUNT edges, so that their cache misses overlap."""
    if index % _PREFETCH_COUNT:
        return
    upcoming_edges, directed = (
        range(index, min(index + _PREFETCH_COUNT, len(sources))),
        graph.directed,
    )
    for edge in upcoming_edges:
        prefetch(graph.lists.heads, max(sources[edge], 0) << directed)
        prefetch(graph.lists.heads, max(targets[edge], 0) << directed)
    for edge in upcoming_edges:
        src, dst = max(sources[edge], 0), max(targets[edge], 0)
        prefetch_list(graph.lists, src << directed, dst)
        prefetch_list(graph.lists, (dst << directed) + directed, src)


@inlined
def _is_live(arrays: _GraphArrays, src: int, dst: int, relation: int, cutoff: float) -> bool:
    """Whether a relation of a pair exists, and has no time or one of at least `cutoff`."""
    weight, time = _get_relation(arrays, src, dst, relation)
    return weight > 0 and not time < cutoff


@kernel
def _apply_events(
    arrays: _GraphArrays,
    columns: tuple[np.ndarray, ...],
    sums_repeats: bool,
    window: float,
    max_valid_time: float,
    fallbacks: np.ndarray,
    out: GraphDelta,
) -> int:
    sources, targets, weights, times, ops, relations, clocks = columns
    count = np.int64(0)
    for event in range(len(ops)):
        _prefetch_edges(arrays.adjacency, sources, targets, event)
        if ops[event] == ERASE:
            row = np.int64(sources[event])
            is_present = row >= 0 and arrays.present[row]
            out.results[event] = CHANGED if is_present else MISSING
            while is_present:
                src, dst = _find_any_edge(arrays, row)
                arrays.present[row] = is_present = src >= 0
                for erased_relation in range(arrays.max_relation[0] + 1):
                    if _get_relation(arrays, src, dst, erased_relation)[0]:
                        _write_edge(out.edges[count], src, dst, erased_relation, 0.0, np.nan)
                        _apply_change(arrays, out, count)
                        count += 1
            continue
        src, dst = _order_endpoints(
            arrays.adjacency, np.int64(sources[event]), np.int64(targets[event])
        )
        relation, weight, time = np.int64(relations[event]), weights[event], times[event]
        old_weight, stored_time = _get_relation(arrays, src, dst, relation)
        result, cutoff = CHANGED, clocks[event] - window
        if ops[event] == ADD:
            for known_time in (time, stored_time):
                if known_time <= max_valid_time:
                    cutoff = max(cutoff, known_time - window)
            if stored_time < cutoff:  # the edge has expired, although it has not been removed yet
                old_weight = 0.0
            if (
                old_weight and time < cutoff <= stored_time
            ):  # the event has expired, and the edge has not
                weight = old_weight
            elif sums_repeats:
                weight += old_weight
            arrays.present[src] = arrays.present[dst] = True
            if weight > MAX_WEIGHT:
                result = OVERFLOWED
            elif old_weight and (stored_time > time or np.isnan(time)):
                time = stored_time
        elif ops[event] != _SET:
            weight, fallback = 0.0, np.int64(fallbacks[relation])
            if (not old_weight or stored_time < cutoff) and _is_live(
                arrays, src, dst, fallback, cutoff
            ):
                relation = fallback
            elif not old_weight:
                result = MISSING
        if result == CHANGED:
            _write_edge(out.edges[count], src, dst, relation, weight, time)
            _apply_change(arrays, out, count)
            result = CHANGED if out.old_weights[count] else CREATED
            count += 1
        out.results[event] = result
    return int(count)


@kernel
def _load_edges(
    arrays: _GraphArrays, edges: np.ndarray, plans: np.ndarray, is_write_pass: bool
) -> None:
    """Count the entries of `edges` into `plans`, or, in the write pass, write them to the lists."""
    (lists, directed), last, weight = arrays.adjacency, len(edges) - 1, 0.0
    for index, edge in enumerate(edges):
        far_list = edges[min(index + 2 * _PREFETCH_COUNT, last)].dst << directed
        if is_write_pass:
            prefetch(lists.heads, far_list)
            near_row = edges[min(index + _PREFETCH_COUNT, last)].dst
            adjacency.prefetch_load_position(lists, (near_row << directed) + directed)
        else:
            prefetch(plans, far_list)
        src, dst, time = np.int64(edge.src), np.int64(edge.dst), edge.time
        weight += edge.weight
        has_next_relation = (
            index < last and edges[index + 1].dst == dst and edges[index + 1].src == src
        )
        if has_next_relation or edge.relation:
            arrays.max_relation[0] = max(arrays.max_relation[0], edge.relation)
            relation_list, key = (
                arrays.relation_list_offset + src,
                _pack_relation_key(dst, np.int64(edge.relation)),
            )
            load_entry(lists, plans, is_write_pass, relation_list, key, edge.weight, time)
            time = np.nan
        if has_next_relation:
            continue
        if src == dst:
            arrays.loops[src, 0], arrays.loops[src, 1] = weight, time
        else:
            load_entry(lists, plans, is_write_pass, src << directed, dst, weight, time)
            load_entry(
                lists, plans, is_write_pass, (dst << directed) + directed, src, weight, np.nan
            )
        if is_write_pass:
            arrays.sums[0] += 1
            _add_weight(arrays.sums, weight)
        weight = 0.0


@kernel
def _gather_weights(
    arrays: _GraphArrays, sources: np.ndarray, targets: np.ndarray, mask: int, out: np.ndarray
) -> None:
    for index in range(len(out)):
        src, dst = _order_endpoints(arrays.adjacency, sources[index], targets[index])
        if mask == _ALL_RELATIONS:
            out[index] = _get_edge(arrays, src, dst)[0]
            continue
        for relation in range(arrays.max_relation[0] + 1):
            if mask >> relation & 1:
                out[index] += _get_relation(arrays, src, dst, relation)[0]


@kernel
def _locate_edges(arrays: _GraphArrays, edges: np.ndarray, positions: np.ndarray) -> None:
    lists, directed = arrays.adjacency
    for index, edge in enumerate(edges):
        src, dst = np.int64(edge.src), np.int64(edge.dst)
        edge.weight, edge.time = _get_relation(arrays, src, dst, np.int64(edge.relation))
        positions[index] = find_neighbour(lists, src << directed, dst)


@kernel
def _gather_strengths(graph: Adjacency, rows: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        upcoming_list = rows[min(index + 8, len(out) - 1)] << graph.directed
        adjacency.prefetch_header(graph.lists, upcoming_list)
        out[index] = get_strength(graph, rows[index])


@kernel
def _collect_edges(
    arrays: _GraphArrays, rows: np.ndarray, rank: np.ndarray, out: np.ndarray
) -> int:
    lists, directed = arrays.adjacency
    count = 0
    for row in rows:
        neighbours = get_entries(lists, row << directed)[0]
        for position in range(-1 if arrays.loops[row, 0] else 0, len(neighbours)):
            neighbour = row if position < 0 else neighbours[position] + 0
            if not directed and (rank[neighbour] < rank[row] if len(rank) else neighbour < row):
                continue
            src, dst = _order_endpoints(arrays.adjacency, row, neighbour)
            if _is_split(arrays, src, dst):
                for relation in range(arrays.max_relation[0] + 1):
                    weight, time = _get_relation_entry(arrays, src, dst, relation)
                    if weight:
                        _write_edge(out[count], src, dst, relation, weight, time)
                        count += 1
                continue
            if position < 0 or src != row:
                weight, time = _get_edge(arrays, src, dst)
            else:
                weight, time = get_weight_and_time(lists, src << directed, position)
            _write_edge(out[count], src, dst, np.int64(0), weight, time)
            count += 1
    return count


class Graph:
    def __init__(self, settings: GraphSettings, capacity: int, memory_limit: int) -> None:
        self.directed = settings.directed
        self._sums_repeats = settings.repeats == "sum"
        self._window = float(settings.expire_after or np.inf)
        assert capacity <= 1 << _ROW_BITS
        self.relations = Relations()
        relation_list_offset = capacity << self.directed
        lists, pool = adjacency.create_lists(relation_list_offset + capacity, memory_limit)
        self.adjacency = Adjacency(lists, int(self.directed))
        self.present = reserve_array(capacity, np.bool_)
        loops = reserve_array((capacity, 2), np.float64)
        self._arrays = _GraphArrays(
            self.adjacency,
            pool,
            loops,
            self.present,
            np.zeros(3),
            relation_list_offset,
            np.zeros(1, np.int64),
        )
        self._alias_tables = AliasTables(*self.adjacency)
        self._degrees = lists.heads[:relation_list_offset].reshape(capacity, -1)["degree"]
        self._relation_entry_counts = lists.heads[relation_list_offset:]["degree"]

    @property
    def edge_count(self) -> int:
        return int(self._arrays.sums[0])

    @property
    def total_weight(self) -> float:
        return float(self._arrays.sums[1] + self._arrays.sums[2])

    def apply_events(
        self,
        src: np.ndarray,
        dst: np.ndarray,
        weight: np.ndarray,
        time: np.ndarray,
        op: np.ndarray,
        relation: np.ndarray | None = None,
        clock: np.ndarray | None = None,
    ) -> GraphDelta:
        """Apply events in order. Endpoints are rows, or -1 if unknown, and relations are numbers.

        `clock` is the expiry clock at each event. The result for an edge that is more than
        graph.expire_after behind it is the same whether or not expiry has removed that edge.
        """
        capacity = len(src)
        erased = np.unique(src[(op == ERASE) & (src >= 0)])
        if len(erased):
            relation_count = int(self._arrays.max_relation[0]) + 1
            capacity += capacity + relation_count * int((self.get_degrees(erased) + 1).sum())
        out = GraphDelta.allocate_delta(len(src), capacity)
        relation_numbers = np.zeros(len(src), np.uint8) if relation is None else relation
        clock = np.full(len(src), -np.inf) if clock is None else clock
        # Numba would recompile the kernel for each read-only or strided column type.
        columns = tuple(
            np.require(column, requirements=["C", "W", "A"])
            for column in (src, dst, weight, time, op, relation_numbers, clock)
        )
        rules = (
            self._sums_repeats,
            self._window,
            get_max_valid_time(),
            self.relations.get_fallback_relations(),
        )
        count = _apply_events(self._arrays, columns, *rules, out)
        self._alias_tables.invalidate_tables(out.edges[:count])
        return GraphDelta(out.results, *(column[:count] for column in out[1:]))

    def replay_changes(self, edges: np.ndarray) -> None:
        """Reapply changes that `apply_events` returned."""
        ops = np.full(len(edges), _SET, np.uint8)
        self.apply_events(
            edges["src"], edges["dst"], edges["weight"], edges["time"], ops, edges["relation"]
        )

    def load_edges(self, row_count: int, read_edges: Callable[[], Iterable[np.ndarray]]) -> None:
        """Fill an empty graph, building each list at its final size. `read_edges` is called twice,
        and must yield the same arrays both times, in the format of `get_edges_in_range`."""
        arrays, lists = self._arrays, self.adjacency.lists
        plans = reserve_array(len(lists.heads), adjacency.LOAD_PLAN)
        ranges = (
            (0, row_count << self.directed),
            (arrays.relation_list_offset, arrays.relation_list_offset + row_count),
        )
        for edges in read_edges():
            _load_edges(arrays, edges, plans, False)
        for start, stop in ranges:
            adjacency.allocate_lists(lists, arrays.pool, plans, start, stop)
        for edges in read_edges():
            _load_edges(arrays, edges, plans, True)
            self._alias_tables.invalidate_tables(edges)
        for start, stop in ranges:
            adjacency.finalize_lists(lists, plans, start, stop)

    def prepare_draws(self, row_count: int) -> None:
        """Rebuild the alias tables for weighted draws, if due. Call before each training round."""
        self._alias_tables.rebuild_tables_if_due(row_count, self.edge_count)

    def get_degrees(self, rows: np.ndarray) -> np.ndarray:
        """Count each row's edges, in and out, without its self-loop."""
        return self._degrees[rows].sum(-1)

    def get_strengths(self, rows: np.ndarray) -> np.ndarray:
        """Sum the weights of each row's edges, in and out, without its self-loop."""
        out = np.empty(len(rows))
        _gather_strengths(self.adjacency, np.array(rows, np.int64), out)
        return out

    def get_weights(
        self, src: np.ndarray, dst: np.ndarray, relations: Iterable[str] | None = None
    ) -> np.ndarray:
        """Sum each pair's weights over `relations` (all if None). A missing edge has weight 0."""
        mask = _ALL_RELATIONS if relations is None else self.relations.get_relation_mask(relations)
        out = np.zeros(len(src))
        _gather_weights(self._arrays, np.array(src, np.int64), np.array(dst, np.int64), mask, out)
        return out

    def get_neighbours(self, row: int, relations: Collection[str] | None = None) -> np.ndarray:
        """List the in- and out-neighbours of `row` under `relations` (all if None)."""
        lists, directed = self.adjacency
        sides = []
        for side in range(1 + directed):
            neighbour_rows = adjacency.get_neighbour_view(lists, (row << directed) + side)
            if relations is not None:
                repeated_row = np.full(len(neighbour_rows), row)
                src, dst = (
                    (neighbour_rows, repeated_row) if side else (repeated_row, neighbour_rows)
                )
                neighbour_rows = neighbour_rows[self.get_weights(src, dst, relations) > 0]
            sides.append(neighbour_rows)
        return np.union1d(*sides) if directed else sides[0].copy()

    def find_edges(self, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
        """List the existing edges among the (src, dst) pairs, deduplicated and in storage order."""
        relations = np.arange(self._arrays.max_relation[0] + 1)
        table = np.empty((len(relations), len(src)), EDGE)
        table["src"], table["dst"], table["relation"] = src, dst, relations[:, None]
        edges, positions = table.ravel(), np.empty(table.size, np.int64)
        _locate_edges(self._arrays, edges, positions)
        exists = edges["weight"] > 0
        sort_keys = (
            edges["src"].astype(np.int64) << 28
        ) + positions  # a self-loop's position is -1
        sort_keys = (sort_keys << RELATION_BITS) + edges["relation"]
        return edges[exists][np.unique(sort_keys[exists], return_index=True)[1]]

    def get_edges_in_range(self, start: int, stop: int) -> np.ndarray:
        """List the edges with start <= src < stop. The relations of a pair are contiguous."""
        return self.get_edges_for_rows(
            np.arange(start, min(stop, len(self._degrees))), np.empty(0, np.int32)
        )

    def get_edges_for_rows(self, rows: np.ndarray, rank: np.ndarray) -> np.ndarray:
        """List the edges of `rows`. An undirected edge is listed at the endpoint with the lower
        `rank`, which has one value per row. If `rank` is empty, row indices are compared."""
        capacity = self._degrees[rows, 0] + 1
        if len(rank):  # an edge's per-relation entries may then be stored at its other endpoint
            capacity = capacity * (self._arrays.max_relation[0] + 1)
        out = np.empty((capacity + self._relation_entry_counts[rows]).sum(), EDGE)
        return out[: _collect_edges(self._arrays, np.array(rows, np.int64), rank, out)]
