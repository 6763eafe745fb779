"""Runs the Python blocks of README.md and docs/tutorial.md, with only the addresses changed."""

import re
import shlex
from pathlib import Path

import matplotlib.pyplot as plt

ROOT = Path(__file__).parents[1]


def extract_blocks(text, language):
    blocks = re.findall(r"```(\w*)\n(.*?)```", text, re.DOTALL)
    return [code for block_language, code in blocks if block_language == language]


def test_readme_block_prints_vectors_and_similar_vertices(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    [code] = extract_blocks((ROOT / "README.md").read_text(), "python")

    exec(code, {})

    embeddings_line, similar_line = capsys.readouterr().out.splitlines()
    assert f"# {embeddings_line}\n" in code
    assert sorted(re.findall(r"id='(\w+)'", similar_line)) == ["bob", "carol"]


def test_tutorial_plots_classifies_and_hands_state_to_daemon(
    ripplewalk, broker, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    text = (ROOT / "docs" / "tutorial.md").read_text()
    *embedder_blocks, client_block = extract_blocks(text, "python")
    namespace = {}

    for code in embedder_blocks:
        exec(code, namespace)
    plt.close("all")

    assert f"```\n{namespace['embeddings']}\n```" in text
    assert plt.imread(tmp_path / "communities.png").std() > 0
    assert namespace["accuracy"] > 0.9  # chance is 0.2
    assert namespace["predicted_community"] == 3
    assert [vertex_id // 200 for vertex_id in namespace["similar_ids"]] == [3] * 5

    command = extract_blocks(text, "sh")[-1].replace("localhost:9092", broker.brokers[0])
    command = command.replace("[edges]", f"[{broker.topic}]").replace("\\\n", "")
    arguments = shlex.split(command)[1:]
    broker.create_topic()
    broker.send_records([{"src": 1000, "dst": 605}])
    daemon = ripplewalk.start(*arguments, settings={"kafka.group": broker.group})
    daemon.wait_until_trained(1)
    exec(client_block.replace("localhost:9464", f"127.0.0.1:{daemon.port}"), namespace)

    assert namespace["served_embeddings"].space_id == namespace["embeddings"].space_id
    assert namespace["served_accuracy"] > 0.9
