"""Random streams of all event types, and a dictionary-based reference graph to compare with."""

import math

from ripplewalk.engine.events import ADD, ERASE, REMOVE


class ReferenceGraph:
    def __init__(self, directed, repeats, window=math.inf):
        self.window = window
        self.order, self.summed = tuple if directed else sorted, repeats == "sum"
        self.edges, self.vertices, self.event_count, self.clock = {}, set(), 0, 0

    def apply_event(self, src, dst, weight, time, op, relation):
        pair = (*self.order((src, dst)), *([relation] if relation else []))
        self.event_count += 1
        if op == ADD:
            old_weight, old_time = self.edges.get(pair, (0, time))
            is_summed = self.summed and old_time >= time - self.window
            self.edges[pair] = weight + is_summed * old_weight, time
            self.vertices |= {src, dst}
            self.clock = time
        elif op == REMOVE:
            self.edges.pop(pair, None)
        else:
            self.edges = {pair: edge for pair, edge in self.edges.items() if src not in pair}
        self.vertices &= set().union(*(pair[:2] for pair in self.edges))

    def expire_edges(self, cutoff):
        self.edges = {pair: edge for pair, edge in self.edges.items() if edge[1] >= cutoff}
        self.vertices &= set().union(*(pair[:2] for pair in self.edges))


def generate_random_events(rng, reference, relations):
    for _ in range(rng.randint(3, 60)):
        # The id range shifts, so old vertices are deleted and their rows are reused.
        src, dst = (
            str(reference.event_count // 8 + int(rng.random() ** 2 * 250)) for _ in range(2)
        )
        op = rng.choices([ADD, REMOVE, ERASE], [20, 4, 1])[0]
        if reference.edges and rng.random() < (0.8 if op == REMOVE else 0.4):
            src, dst, *_ = rng.choice(sorted(reference.edges))
        if op == ERASE or rng.random() < 0.03:
            dst = src
        event = (
            src,
            dst,
            rng.randint(1, 8) / 4,
            float(reference.event_count),
            op,
            rng.choice(relations),
        )
        reference.apply_event(*event)
        yield event
