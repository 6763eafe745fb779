from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from ripplewalk.engine.graph.compact_ids import CompactIdTable
from ripplewalk.engine.graph.ids import IdTable

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("table_class", "collide"), [(IdTable, False), (CompactIdTable, False), (CompactIdTable, True)]
)
def test_lookups_match_reference_dict_after_inserts_and_removals(table_class, collide):
    rng, ids, expected_rows = np.random.default_rng(0), table_class(1000), {}
    if collide:
        ids._index = ids._index._replace(key=np.frombuffer(bytes(8), np.uint64))
    unusual_ids = ["", "v1\0", "\0v1", "é", "\ud800", *("x" * length for length in range(60, 68))]
    all_ids = [f"v{n}" for n in range(300)] + [f"{'y' * 62}{n}" for n in range(30)] + unusual_ids
    for _ in range(300):
        vertex_ids = [all_ids[index] for index in rng.integers(len(all_ids), size=30)]
        create_mask = rng.random(30) < 0.7
        rows, assignments = ids.intern_ids(vertex_ids, create_mask)
        assert {vertex_id for _, _, vertex_id in assignments} == {
            *np.array(vertex_ids, object)[create_mask]
        } - set(expected_rows)
        expected_rows |= {vertex_id: row for row, _, vertex_id in assignments}
        assert rows.tolist() == [expected_rows.get(vertex_id, -1) for vertex_id in vertex_ids]

        removed_rows = [expected_rows.pop(vertex_id) for vertex_id in list(expected_rows)[::9]]
        ids.assign_new_generations(removed_rows, [None] * len(removed_rows))
        ids.free_rows += removed_rows
        assert ids.get_rows(all_ids).tolist() == [
            expected_rows.get(vertex_id, -1) for vertex_id in all_ids
        ]
        assert {
            vertex_id: row for row, vertex_id in enumerate(ids.vertex_ids) if vertex_id is not None
        } == expected_rows
        assert len(ids) == len(expected_rows)


def test_churn_uses_bounded_memory_and_overwrites_removed_ids():
    ids, rows = CompactIdTable(100), list(range(100))
    for iteration in range(300):
        ids.assign_new_generations(
            rows[iteration % 3 :: 3],
            [f"<{iteration}>{'x' * iteration}{row}" for row in rows[iteration % 3 :: 3]],
        )
        data = ids.vertex_ids.encoded.data
        assert b"<%d>" % iteration in data and b"<%d>" % (iteration - 3) not in data
        assert len(data) < 2 * sum(len(vertex_id) + 1 for vertex_id in ids.vertex_ids if vertex_id)
    assert len(ids._index.slots) == 256


def test_id_array_copy_is_unaffected_by_later_writes():
    ids = IdTable(3)
    ids.assign_new_generations([0, 2], ["a", "张三"])
    copy = ids.vertex_ids.copy()
    ids.assign_new_generations([0, 1, 2], [None, "b", "c"])
    assert list(copy) == copy[:].tolist() == [copy[0], copy[1], copy[-1]] == ["a", None, "张三"]


def test_concurrent_reads_are_correct_during_growth_and_compaction():
    capacity, ids = 3000, CompactIdTable(3000)
    stable_ids = [f"{row}:" for row in range(0, 100, 2)]
    ids.assign_new_generations(list(range(0, 100, 2)), stable_ids)

    def reassign_rows():
        for iteration in range(150):
            rows = list(range(1, min(100 + 30 * iteration, capacity), 2))
            ids.assign_new_generations(rows, [f"{row}:{'x' * (iteration % 40)}" for row in rows])

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(reassign_rows)
        while not writer.done():
            assert ids.get_rows(stable_ids).tolist() == list(range(0, 100, 2))
            assert all(n is None or n.rstrip("x") == f"{r}:" for r, n in enumerate(ids.vertex_ids))
        writer.result()


def test_linear_scan_finds_row_of_id():
    ids = IdTable(4)
    ids.assign_new_generations([0, 1, 3], ["ab", "a\0", "a"])
    assert [ids.vertex_ids.find_row(vertex_id) for vertex_id in ("a", "ab", "a\0", "b", "")] == [
        3,
        0,
        1,
        None,
        None,
    ]
