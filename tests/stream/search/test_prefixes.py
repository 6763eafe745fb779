import numpy as np
import pytest

from ripplewalk.engine.graph.ids import IdTable
from ripplewalk.stream.search.prefixes import PrefixMaskCache

pytestmark = pytest.mark.fast


def create_id_table(vertex_ids):
    ids = IdTable(len(vertex_ids))
    ids.intern_ids(vertex_ids, np.ones(len(vertex_ids), bool))
    return ids


def test_prefix_mask_matches_str_startswith():
    vertex_ids = [
        "a",
        "a\0",
        "a\0b",
        "\0",
        "0",
        "x" * 16,
        "x" * 20,
        "x" * 16 + "y",
        "张三李四王五赵六",
    ]
    prefixes = PrefixMaskCache(create_id_table(vertex_ids))
    for prefix in {name[:end] for name in vertex_ids for end in range(1, 21)} | {"\ud800"}:
        expected = [name.startswith(prefix) for name in vertex_ids]
        assert prefixes.get_mask(prefix, len(vertex_ids)).tolist() == expected


def test_cached_mask_updates_for_reassigned_rows():
    ids = create_id_table(["a1", "b1", "a2", "b2"])
    prefixes = PrefixMaskCache(ids)
    assert prefixes.get_mask("a", 3).tolist() == [True, False, True]
    ids.assign_new_generations([0, 1, 3], [None, "a3", "a4"])
    assert prefixes.get_mask("a", 4).tolist() == [False, True, True, True]
