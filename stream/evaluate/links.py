"""Link prediction: one set of test links and non-edges, on which any vectors can be scored."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

from ripplewalk.engine.monitor.link_auc import NegativeSampler, compute_auc
from ripplewalk.engine.monitor.live_recall import TOP_K, compute_hit_probability
from ripplewalk.engine.vectors.scoring import LinkFactors
from ripplewalk.stream.evaluate.history import History, compute_pair_keys, is_in_sorted_keys

_MAX_SCORE_CELLS = 1 << 24  # bounds the size of a score matrix
# The graph counts as bipartite if at most this fraction of its smaller side is in both sides.
_MAX_BIPARTITE_OVERLAP = 0.05
_PAIRS_PER_CHUNK = 1 << 13  # the number of pairs whose vectors are gathered at once


@dataclass(frozen=True)
class LinkTestResult:
    """One scorer's per-link results, which can be concatenated across tests."""

    positive_scores: np.ndarray
    negative_scores: np.ndarray
    hits: np.ndarray

    def compute_metrics(self) -> dict[str, float]:
        return {
            "auc": compute_auc(self.positive_scores, self.negative_scores),
            f"recall_at_{TOP_K}": float(self.hits.mean()),
        }


class LinkTest:
    """Tests the links that are in `future` but not in `past`, between vertices known in `past`.

    At most `max_links` links are sampled. For AUC, each is compared with one non-edge from its
    source to a vertex with a degree similar to its target's. For recall, the first `ranked_count`
    links are also compared with every candidate target that is not a neighbour of their source.
    `vertex_mask` selects the eligible vertices.
    """

    def __init__(
        self,
        past: History,
        future: History,
        seed: int,
        *,
        ranked_count: int = 2000,
        max_links: int | None = None,
        vertex_mask: np.ndarray | bool = True,
    ) -> None:
        rng = np.random.default_rng(seed)
        directed, vertex_count = past.directed, len(future.vertex_ids)
        edges = past.select_final_links().events
        graph = csr_array(
            (np.ones(len(edges), bool), (edges["src"], edges["dst"])), (vertex_count, vertex_count)
        )
        self._graph = graph if directed else graph + graph.T
        self._popularity = np.bincount(self._graph.indices, minlength=vertex_count)
        self._is_known = (self._popularity + np.diff(self._graph.indptr) > 0) & vertex_mask

        past_keys, future_keys = (
            np.sort(past.get_pair_keys(directed)),
            np.sort(future.get_pair_keys(directed)),
        )
        new_links = future.select_final_links()
        new_links = new_links[~is_in_sorted_keys(new_links.get_pair_keys(directed), past_keys)]
        src, dst = new_links.events["src"], new_links.events["dst"]
        usable = rng.permutation(np.flatnonzero(self._is_known[src] & self._is_known[dst]))
        self.src, self.dst = src[usable[:max_links]], dst[usable[:max_links]]
        # The number of new links with an endpoint that has no training edge.
        self.cold_start_count = len(new_links) - len(usable)
        self._ranked_count = ranked_count

        def is_linked(src: np.ndarray, dst: np.ndarray) -> np.ndarray:
            keys = compute_pair_keys(src, dst, directed)
            return is_in_sorted_keys(keys, past_keys) | is_in_sorted_keys(keys, future_keys)

        # A non-edge must end at the target of some edge: an item, in a user-item graph.
        targets = np.union1d(edges["dst"], self.dst)
        targets = targets[self._is_known[targets]]
        # In a bipartite graph, only the target side is ranked.
        sources = np.unique(edges["src"])
        overlap_count = len(np.intersect1d(sources, targets, assume_unique=True))
        self._candidates = self._is_known.copy()
        if overlap_count <= _MAX_BIPARTITE_OVERLAP * min(len(sources), len(targets)):
            self._candidates[np.setdiff1d(sources, targets, assume_unique=True)] = False
        sampler = NegativeSampler(targets, self._popularity[targets])
        self.negative_dst = sampler.sample_negatives(
            self.src, self._popularity[self.dst], is_linked, rng
        )
        self.matched_indices = np.flatnonzero(self.negative_dst >= 0)

    def get_popularity_factors(self) -> LinkFactors:
        """Return the factors of the baseline that ranks targets by degree."""
        degrees = self._popularity.astype(np.float32)[:, None]
        return np.ones_like(degrees), degrees

    def evaluate_factors(self, factors: LinkFactors) -> LinkTestResult:
        src, dst, negative_dst = (
            endpoints[self.matched_indices] for endpoints in (self.src, self.dst, self.negative_dst)
        )
        hits = self.evaluate_ranking(lambda chunk: factors[0][self.src[chunk]] @ factors[1].T).hits
        return LinkTestResult(
            _compute_dot_products(factors, src, dst),
            _compute_dot_products(factors, src, negative_dst),
            hits,
        )

    def evaluate_ranking(self, score_sources: Callable[[slice], np.ndarray]) -> LinkTestResult:
        """Test only the ranked links. `score_sources` maps a slice of links to a matrix with the
        score of every vertex for each link's source."""
        count, step = (
            min(self._ranked_count, len(self.src)),
            max(_MAX_SCORE_CELLS // len(self._candidates), 1),
        )
        positive, negative, hits = np.empty((3, count))
        for start in range(0, count, step):
            chunk = slice(start, min(start + step, count))
            src, row_indices, scores = (
                self.src[chunk],
                np.arange(chunk.stop - start),
                score_sources(chunk),
            )
            positive[chunk], negative[chunk] = (
                scores[row_indices, targets[chunk]] for targets in (self.dst, self.negative_dst)
            )
            scores += np.where(self._candidates, 0, -np.inf).astype(scores.dtype)
            scores[row_indices, src] = scores[self._graph[src].nonzero()] = -np.inf
            target_scores = scores[row_indices, self.dst[chunk]][:, None]
            higher_count, tie_count = (
                np.count_nonzero(mask, 1)
                for mask in (scores > target_scores, scores == target_scores)
            )
            hits[chunk] = compute_hit_probability(higher_count, tie_count)
        matched = self.negative_dst[:count] >= 0
        return LinkTestResult(positive[matched], negative[matched], hits)


def _compute_dot_products(factors: LinkFactors, src: np.ndarray, dst: np.ndarray) -> np.ndarray:
    dots = np.empty(len(src))
    for start in range(0, len(src), _PAIRS_PER_CHUNK):
        chunk = slice(start, start + _PAIRS_PER_CHUNK)
        dots[chunk] = np.einsum("ij,ij->i", factors[0][src[chunk]], factors[1][dst[chunk]])
    return dots
