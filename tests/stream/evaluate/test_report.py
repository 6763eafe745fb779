import csv
import json

import numpy as np
import pytest
from matplotlib.image import imread

from ripplewalk.engine.errors import RipplewalkError, UsageError
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.evaluate.report import EvaluationRequest, build_report
from ripplewalk.stream.evaluate.tables import format_report
from ripplewalk.stream.evaluate.target import EvaluationTarget
from tests.support.purchases import generate_purchases
from tests.support.states import write_trained_state

GRAPH = generate_block_model(240, 2400, 6, mixing=0.03)
MODELS = ["deepwalk", "line1", "line2", "line"]


def run_evaluation(directory, edges=None, **overrides):
    defaults = dict.fromkeys(("labels", "split", "test", "save_training", "plots"))
    request = EvaluationRequest(
        **defaults | {"shares": [0.5], "test_share": 0.2, "vectors": []} | overrides
    )
    settings = Settings(state=directory / "state", threads=1, memory={"limit": 1 << 28})
    with EvaluationTarget(settings, edges, None) as subject:
        return build_report(subject, request)


def get_metric_by_name(section, key):
    return {result["vectors"]: result[key] for result in section["results"]}


def create_state_from_graph(directory, edges, **settings):
    events = edges.to_events()
    write_trained_state(
        directory / "state", list(zip(events.src, events.dst, strict=True)), **settings
    )


def test_command_scores_state_and_external_vectors_and_writes_plots(ripplewalk, tmp_path):
    create_state_from_graph(tmp_path, GRAPH)
    labels = "".join(f"{index}\t$_{label}^$\n" for index, label in enumerate(GRAPH.labels))
    (tmp_path / "labels.tsv").write_text(labels)
    noise = np.random.default_rng(0).normal(size=(230, 8))
    np.savetxt(tmp_path / "noise.txt", np.column_stack([np.arange(230), noise]), "%g")
    arguments = (
        "--labels labels.tsv --shares 0.5 --links held-out --vectors noise.txt --plots plots"
    )
    report = json.loads(ripplewalk("evaluate", *arguments.split(), "--json").stdout)

    micro = get_metric_by_name(report["classification"], "micro_f1")
    assert micro.pop("noise.txt") < 35 and list(micro) == MODELS and min(micro.values()) > 90
    assert get_metric_by_name(report["classification"], "missing")["noise.txt"] == 10
    auc = get_metric_by_name(report["link_prediction"], "auc")
    assert (
        min(auc[model] for model in MODELS) > 0.8 > 0.6 > max(auc["noise.txt"], auc["popularity"])
    )
    assert "noise.txt *" in format_report(report) and f"{auc['line']:.3f}" in format_report(report)
    for name in ("f1", "links", "map", "visits"):
        assert imread(tmp_path / "plots" / f"{name}.png").std() > 0.02


@pytest.mark.parametrize("split", ["held-out", "later"])
def test_held_out_links_do_not_leak_into_training(tmp_path, split):
    """On a random graph, AUC exceeds chance only if the test links leak into training."""
    graph = generate_block_model(400, 1600, 1)
    graph[np.arange(3200) // 2].write_tsv(tmp_path / "edges.tsv")
    report = run_evaluation(
        tmp_path, tmp_path / "edges.tsv", split=split, save_training=tmp_path / "out"
    )
    assert max(get_metric_by_name(report["link_prediction"], "auc").values()) < 0.58
    with (tmp_path / "out").open() as file:
        assert len({(row["src"], row["dst"]) for row in csv.DictReader(file)}) == 1280


def test_saved_training_keeps_repeated_edges_when_another_edge_is_removed(tmp_path):
    events = GRAPH[:600].to_events()
    lines = [f"{src},{dst},add\n" for src, dst in zip(events.src, events.dst, strict=True)]
    first_lines = "src,dst,op\na,b,add\nc,d,add\nb,a,add\nc,d,remove\n"
    (tmp_path / "edges.csv").write_text(first_lines + "".join(lines))
    run_evaluation(tmp_path, tmp_path / "edges.csv", split="later", save_training=tmp_path / "out")
    saved = (tmp_path / "out").read_text().splitlines()
    assert [line for line in saved[1:] if line[0].isalpha()] == ["a,b,1.0", "b,a,1.0"]


def test_vertex_type_vectors_score_at_chance_on_undirected_state(tmp_path):
    pairs = np.random.default_rng(0).integers(200, size=(3000, 2))
    write_trained_state(
        tmp_path / "state", [(f"u{a}", f"i{b}") for a, b in pairs], models=["line2"]
    )
    type_vectors = [
        f"{prefix}{index} {sign}" for prefix, sign in (("u", 1), ("i", -1)) for index in range(200)
    ]
    (tmp_path / "kinds.txt").write_text("\n".join(type_vectors))
    report = run_evaluation(tmp_path, split="held-out", vectors=[tmp_path / "kinds.txt"])
    auc = get_metric_by_name(report["link_prediction"], "auc")
    assert auc[str(tmp_path / "kinds.txt")] == 0.5 and abs(auc["line2"] - 0.5) < 0.06


@pytest.mark.parametrize("directed", [False, True])
def test_stored_vectors_are_evaluated_on_new_edges_of_test_file(tmp_path, directed):
    create_state_from_graph(tmp_path, GRAPH[:2000], graph={"directed": directed})
    GRAPH[1500:].write_tsv(tmp_path / "since.tsv")
    section = run_evaluation(tmp_path, test=tmp_path / "since.tsv")["link_prediction"]
    assert section["links"] == 400 and get_metric_by_name(section, "auc")["line2"] > 0.8


def test_state_is_retrained_with_stored_settings(tmp_path):
    create_state_from_graph(tmp_path, GRAPH[:600], models=["line2"], dimensions=16)
    section = run_evaluation(tmp_path, split="held-out")["link_prediction"]
    assert list(get_metric_by_name(section, "auc")) == [
        "line2",
        "recommend",
        "popularity",
        "adamic-adar",
        "item-knn",
    ]


def test_bipartite_graph_ranks_only_items_and_ranker_has_highest_recall(tmp_path):
    events = generate_purchases(8000)
    lines = map("{}\t{}\n".format, events.src, events.dst, strict=True)
    (tmp_path / "edges.tsv").write_text("".join(lines))
    type_vectors = {f"{id} {1 if id.startswith('user') else -1}" for id in events.src + events.dst}
    (tmp_path / "kinds.txt").write_text("\n".join(type_vectors))
    overrides = {"split": "later", "test_share": 0.05, "vectors": [tmp_path / "kinds.txt"]}
    section = run_evaluation(tmp_path, tmp_path / "edges.tsv", **overrides)["link_prediction"]
    recall = get_metric_by_name(section, "recall_at_20")
    # These vectors rank every user above every item, so recall is 0 unless users are excluded.
    assert recall[str(tmp_path / "kinds.txt")] == pytest.approx(20 / 385, abs=0.005)
    assert recall["recent-popularity"] > 2 * recall["popularity"]
    assert recall.pop("recommend") > 1.2 * max(recall.values())


def test_invalid_evaluation_request_reports_cause(tmp_path):
    create_state_from_graph(tmp_path, GRAPH[:300])
    GRAPH[:100].write_tsv(tmp_path / "old.tsv")
    (tmp_path / "labels.tsv").write_text("ann\ta\nbob\tb\n")
    with pytest.raises(UsageError, match="have no time"):
        run_evaluation(tmp_path, split="later")
    with pytest.raises(RipplewalkError, match="of 100 test events, 0 are new links"):
        run_evaluation(tmp_path, test=tmp_path / "old.tsv")
    with pytest.raises(UsageError, match="none of the labelled vertices, such as 'ann'"):
        run_evaluation(tmp_path, labels=tmp_path / "labels.tsv")


@pytest.mark.parametrize(
    "arguments",
    [
        "--shares 10,50",
        "--test-share 1",
        "--links later --test x",
        "--save-training no/x",
        "--columns src,dst",
    ],
)
def test_usage_error_names_invalid_flag(ripplewalk, arguments):
    assert arguments.split()[0] in ripplewalk("evaluate", *arguments.split(), status=2).stderr


def test_rejected_line_is_reported_with_file_name_and_counted(ripplewalk, tmp_path):
    (tmp_path / "parts").mkdir()
    GRAPH[:600].write_tsv(tmp_path / "parts/1.tsv")
    (tmp_path / "parts/2.tsv").write_text("1\t2\t1\n3\t4\t-1\n")
    stderr = ripplewalk("evaluate", "--input", "parts", status=3).stderr
    assert "2.tsv, line 2: weight" in stderr and "1 lines were rejected" in stderr
