import json

import numpy as np

from ripplewalk.engine.events import REMOVE, Batch, Events
from ripplewalk.engine.snapshot.sources import export_snapshot
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.query.service import QueryService
from ripplewalk.stream.query.stored import create_stored_space
from tests.stream.web.spaces import find_exact_nearest
from tests.support.states import (
    build_ring_edges,
    build_test_batch,
    open_test_pipeline,
    train_until_idle,
)


def test_similar_is_exact_applies_filters_and_reports_errors(ripplewalk, tmp_path):
    graph = generate_block_model(1100, 4000)  # 1,100 rows span multiple stored chunks
    graph.write_tsv(edges := tmp_path / "edges.tsv")
    with edges.open("a") as file:
        file.write("clear\x1b[2J\t5\nloner\tloner\n")
    ripplewalk("run", "--input", edges, settings={"deepwalk.walks": 5, "line.samples": 50})
    ripplewalk("export", "snapshot")
    ids = json.loads((tmp_path / "snapshot/ids.json").read_text())
    matrix = np.load(tmp_path / "snapshot/line.npy")
    vertex = ids[1050]
    rows = [row for row, id in enumerate(ids) if id not in (vertex, "loner")]
    ranked = [ids[row] for row in find_exact_nearest(matrix, matrix[1050], rows, 2000)]

    imports = ripplewalk("similar", vertex, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "numpy" in imports and "numba" not in imports

    def run_similar(*flags):
        output = json.loads(ripplewalk("similar", vertex, "--model=line", "--json", *flags).stdout)
        return [result["id"] for result in output["similar"]]

    assert run_similar() == ranked[:10]
    neighbours = {*graph.dst[graph.src == int(vertex)], *graph.src[graph.dst == int(vertex)]}
    assert set(run_similar("--exclude-neighbours", "-k", 2000)) == set(ranked) - set(
        map(str, neighbours)
    )
    [line] = ripplewalk("similar", "5", "--prefix", "clear").stdout.splitlines()
    assert line.split("\t")[0] == r"clear\x1b[2J"

    assert "unknown id 'nobody'" in ripplewalk("similar", "nobody", status=1).stderr
    assert "no trained vector" in ripplewalk("similar", "loner", status=1).stderr
    assert "models: deepwalk" in ripplewalk("similar", "5", "--model", "x", status=2).stderr


def test_isolated_vertex_is_exported_but_excluded_from_results(tmp_path):
    with open_test_pipeline(tmp_path / "state") as state:
        state.apply_batch(build_test_batch(*build_ring_edges(6), ("left", "v0")))
        train_until_idle(state)
        state.apply_batch(Batch("edges:0", Events.from_columns(["left"], ["v0"], op=REMOVE), None))
    with StateReader.open_state(tmp_path / "state") as stored:
        matches = QueryService(create_stored_space(stored)).find_similar("v0").similar
    assert sorted(match.id for match in matches) == ["v1", "v2", "v3", "v4", "v5"]
    assert export_snapshot(tmp_path / "state", tmp_path / "out")["vertices"] == 7
    assert json.loads((tmp_path / "out/isolated.json").read_text()) == ["left"]
    assert json.loads((tmp_path / "out/untrained.json").read_text()) == []
