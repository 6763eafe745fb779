"""A graph's events as arrays, which can be split into training and test events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ripplewalk.engine.events import ADD, ERASE, REMOVE, UNNAMED, Events
from ripplewalk.engine.graph.bipartition import find_bipartition
from ripplewalk.engine.graph.relations import RELATION_BITS, Relations

# Columns that are copied unchanged to and from `Events`. Vertex ids are converted to indices.
_COPIED_COLUMNS = {"weight": "f8", "time": "f8", "op": "u1"}
EVENT = np.dtype([("src", "i4"), ("dst", "i4"), *_COPIED_COLUMNS.items(), ("relation", "u1")])
_BATCH_SIZE = 1 << 16


@dataclass(frozen=True)
class History:
    vertex_ids: list[str]  # indexed by the `src` and `dst` columns
    events: np.ndarray  # dtype EVENT
    directed: bool
    relations: Sequence[str] = (UNNAMED,)  # indexed by the `relation` column

    @classmethod
    def from_events(
        cls, chunks: Iterable[Events], directed: bool, known_ids: Sequence[str] = ()
    ) -> History:
        """Build a history. New vertices are indexed in order of appearance, after `known_ids`."""
        index_by_id: dict[str, int] = defaultdict(count(len(known_ids)).__next__)
        index_by_id.update(zip(known_ids, count()))
        arrays, relations = [np.empty(0, EVENT)], Relations([UNNAMED])
        for chunk in chunks:
            events = np.empty(len(chunk), EVENT)
            events["relation"] = relations.assign_relation_numbers(chunk)
            events["src"] = list(map(index_by_id.__getitem__, chunk.src))
            events["dst"] = list(map(index_by_id.__getitem__, chunk.dst))
            for name in _COPIED_COLUMNS:
                events[name] = getattr(chunk, name)
            arrays.append(events)
        return cls(list(index_by_id), np.concatenate(arrays), directed, relations.names)

    @classmethod
    def from_edges(
        cls, vertex_ids: Sequence[str | None], chunks: Iterable[np.ndarray], directed: bool
    ) -> History:
        """Build a history from a state's vertex ids, indexed by row, and its EDGE records."""
        index_by_row = np.cumsum([vertex_id is not None for vertex_id in vertex_ids]) - 1
        arrays = [np.empty(0, EVENT)]
        for chunk in chunks:
            events = np.zeros(len(chunk), EVENT)
            events["op"] = ADD
            events["src"], events["dst"] = index_by_row[chunk["src"]], index_by_row[chunk["dst"]]
            events["weight"], events["time"] = chunk["weight"], chunk["time"]
            arrays.append(events)
        events, present_ids = (
            np.concatenate(arrays),
            [vertex_id for vertex_id in vertex_ids if vertex_id is not None],
        )
        if not directed:
            _orient_bipartite_edges(events, len(present_ids))
        return cls(present_ids, events, directed)

    def __len__(self) -> int:
        return len(self.events)

    def __getitem__(self, selection: slice | np.ndarray) -> History:
        return replace(self, events=self.events[selection])

    def iterate_batches(self) -> Iterator[Events]:
        vertex_ids, relations = np.array(self.vertex_ids, object), np.array(self.relations, object)
        for start in range(0, len(self), _BATCH_SIZE):
            chunk = self.events[start : start + _BATCH_SIZE]
            src, dst = vertex_ids[chunk["src"]].tolist(), vertex_ids[chunk["dst"]].tolist()
            copied = {name: chunk[name] for name in _COPIED_COLUMNS}
            yield Events.from_columns(src, dst, **copied, relation=relations[chunk["relation"]])

    def get_pair_keys(self, ordered: bool) -> np.ndarray:
        """Return an integer key for each event's pair. It is symmetric unless `ordered` is set."""
        return compute_pair_keys(self.events["src"], self.events["dst"], ordered)

    def select_surviving_adds(self) -> History:
        """Return the add events that no later remove or erase cancels. The graph is unchanged."""
        src, dst, op = self.events["src"], self.events["dst"], self.events["op"]
        if (op == ADD).all():
            return self
        keys = self.get_pair_keys(self.directed) << RELATION_BITS | self.events["relation"]
        pairs, pair = np.unique(keys, return_inverse=True)
        last_remove_index, last_erase_index = (
            np.full(len(pairs), -1),
            np.full(len(self.vertex_ids), -1),
        )
        np.maximum.at(last_remove_index, pair[op == REMOVE], np.flatnonzero(op == REMOVE))
        np.maximum.at(last_erase_index, src[op == ERASE], np.flatnonzero(op == ERASE))
        last_cancel_index = np.maximum(
            last_remove_index[pair], np.maximum(last_erase_index[src], last_erase_index[dst])
        )
        return self[np.arange(len(self)) > last_cancel_index]

    def select_final_links(self) -> History:
        """Return the last event of each edge in the final graph, excluding self-loops."""
        adds = self.select_surviving_adds()
        last = (
            len(adds) - 1 - np.unique(adds.get_pair_keys(self.directed)[::-1], return_index=True)[1]
        )
        return adds[last[adds.events["src"][last] != adds.events["dst"][last]]]


def _orient_bipartite_edges(events: np.ndarray, vertex_count: int) -> None:
    """Orient each bipartite component, such as users and items, with one side in `src`.

    An undirected state does not record which endpoint was the target. The link test needs the
    target, because it compares a link to an item with a non-edge to another item.
    """
    src, dst = events["src"], events["dst"]
    sides = find_bipartition([events], vertex_count)
    # The check cannot fail, because any number of edges within one side is allowed.
    assert sides
    is_within_side = (sides.opposite[src] == sides.opposite[dst]) & (src != dst)
    should_swap = sides.opposite[src] & ~np.isin(sides.root[src], sides.root[src[is_within_side]])
    src[should_swap], dst[should_swap] = dst[should_swap], src[should_swap]


def compute_pair_keys(src: np.ndarray, dst: np.ndarray, ordered: bool) -> np.ndarray:
    if not ordered:
        src, dst = np.minimum(src, dst), np.maximum(src, dst)
    return src.astype(np.int64) << 32 | dst


def is_in_sorted_keys(keys: np.ndarray, sorted_keys: np.ndarray) -> np.ndarray:
    """Return a mask of the `keys` that occur in `sorted_keys`."""
    return np.searchsorted(sorted_keys, keys, "right") > np.searchsorted(sorted_keys, keys, "left")


def split_random_pairs(
    history: History, test_fraction: float, seed: int
) -> tuple[History, History]:
    """Hold out a random `test_fraction` of the pairs, with their repeated and reverse edges."""
    links = history.select_final_links()
    pairs = np.unique(links.get_pair_keys(ordered=False))
    held_out_keys = np.sort(
        np.random.default_rng(seed).permutation(pairs)[: round(test_fraction * len(pairs))]
    )
    past = history[~is_in_sorted_keys(history.get_pair_keys(ordered=False), held_out_keys)]
    return past, links[is_in_sorted_keys(links.get_pair_keys(ordered=False), held_out_keys)]


def split_latest_events(history: History, test_fraction: float) -> tuple[History, History]:
    """Split off the last `test_fraction` of the events: by time if all have one, else by order."""
    times = history.events["time"]
    if not np.isnan(times).any():
        history = history[np.argsort(times, kind="stable")]
    split_index = round((1 - test_fraction) * len(history))
    return history[:split_index], history[split_index:]
