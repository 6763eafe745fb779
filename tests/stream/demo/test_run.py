import json
import re
from pathlib import Path


def test_demo_prints_communities_and_keeps_serving_page(ripplewalk, tmp_path):
    (tmp_path / "config.yaml").write_text("state: real\nsnapshots: {folder: real-snapshots}\n")
    demo = ripplewalk.start("demo", "--rate", 20_000, "--stay", env={"TMPDIR": str(tmp_path)})
    demo.wait_until(lambda: "Ctrl-C" in demo.log, "the end of the stream")
    assert f"Watch at {demo.url}/" in demo.log
    assert demo.get("/")[0] == 200
    assert demo.stop() == 0

    assert "ripplewalk_graph_edges 15000" in demo.log
    lines = re.findall(r"(?m)^  ([a-z]+)-\d+: (.*)$", demo.log)
    same_community_counts = [neighbours.count(f"{community}-") for community, neighbours in lines]
    assert len(same_community_counts) == 4
    assert sum(same_community_counts) >= 18
    snapshot = Path(re.search(r"A snapshot, in (.*):", demo.log)[1])
    assert len(json.loads((snapshot / "ids.json").read_text())) == 1500
    assert not list(tmp_path.glob("real*"))


def test_demo_streams_file_larger_than_broker_retention(ripplewalk, tmp_path):
    vertex_ids = [f"{n:0500}" for n in range(50)]
    lines = [f"{vertex_ids[n % 50]},{vertex_ids[n % 47]},1\n" for n in range(8000)]
    (tmp_path / "edges.csv").write_text("".join(["src,dst,weight\n", *lines, "a,b,-1\n"]))
    result = ripplewalk(
        "demo", "edges.csv", "--state", "state",
        settings={"http.port": 0}, env={"TMPDIR": str(tmp_path)}, status=3,
    )  # fmt: skip
    assert "line 8002" in result.stderr
    assert ripplewalk.inspect_state()["total_weight"] == 8000
