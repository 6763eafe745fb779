"""The names of a graph's relations, and the numbers that encode them in edges."""

from collections.abc import Iterable

import msgspec
import numpy as np

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.events import ERASE, UNNAMED, Events

# A relation's number and a row together fill 32 bits.
RELATION_BITS = 5
MAX_NAMED_RELATIONS = 2**RELATION_BITS - 1


class Relations(msgspec.Struct):
    """The relation names of a graph, which are stored in the state's `Head`."""

    # Relation names, indexed by number in order of first use. Relation 0 needs no extra memory.
    names: list[str] = []
    # Each name that a mapping has declared, and whether the graph had unnamed edges by then. Those
    # may belong to this relation, so a removal falls back to the unnamed edge if it has no match.
    declared: dict[str, bool] = {}

    @property
    def has_named_relations(self) -> bool:
        return any(self.names)

    def declare_relations(self, relation_names: Iterable[str], inherit: bool = True) -> None:
        """Register relation names before their first edges. See `declared` for `inherit`."""
        for name in filter(None, relation_names):
            if name not in self.declared and len(self.declared) == MAX_NAMED_RELATIONS:
                raise UsageError(
                    f"cannot add relation {name!r}: a state supports at most {MAX_NAMED_RELATIONS} "
                    f"named relations, and this state has {', '.join(self.declared)}"
                )
            self.declared.setdefault(name, inherit and UNNAMED in self.names)

    def assign_relation_numbers(self, events: Events) -> np.ndarray:
        """Return each event's relation number, assigning the next number to each new name.
        An ERASE event has relation number 0."""
        numbers, has_relation = np.zeros(len(events), np.uint8), events.op != ERASE
        relation_names = events.relation[has_relation].tolist()
        if self.names and relation_names.count(self.names[0]) == len(relation_names):
            return numbers
        distinct = dict.fromkeys(relation_names)
        self.declare_relations(distinct, inherit=False)
        self.names += [name for name in distinct if name not in self.names]
        numbers_by_name = {name: number for number, name in enumerate(self.names)}
        numbers[has_relation] = np.fromiter(
            map(numbers_by_name.__getitem__, relation_names), np.uint8
        )
        return numbers

    def get_fallback_relations(self) -> np.ndarray:
        """Return, per relation number, the fallback relation to remove if an edge has no match."""
        numbers = np.arange(MAX_NAMED_RELATIONS + 1, dtype=np.uint8)
        for number, name in enumerate(self.names):
            if self.declared.get(name):
                numbers[number] = self.names.index(UNNAMED)
        return numbers

    def get_relation_mask(self, relation_names: Iterable[str]) -> int:
        """Return a bit mask of `relation_names`. An undeclared name raises UsageError."""
        bits = 0
        for name in relation_names:
            if name in self.names:
                bits |= 1 << self.names.index(name)
            elif name != UNNAMED and name not in self.declared:
                declared_names = ", ".join(self.declared) or "none"
                raise UsageError(f"the state has no relation {name!r}: it has {declared_names}")
        return bits


def find_pair_starts(edges: np.ndarray) -> np.ndarray:
    """Find each pair's first record in `edges`, where a pair's relations are contiguous."""
    pairs = edges["src"].astype(np.int64) << 32 | edges["dst"]
    return np.flatnonzero(np.diff(pairs, prepend=-1))


def merge_relations(edges: np.ndarray) -> np.ndarray:
    """Merge each pair's contiguous records into one, with the total weight and the latest time."""
    if not edges["relation"].any():
        return edges
    starts = find_pair_starts(edges)
    pairs = edges[starts]
    pairs["weight"] = np.add.reduceat(edges["weight"], starts)
    pairs["time"], pairs["relation"] = np.fmax.reduceat(edges["time"], starts), 0
    return pairs
