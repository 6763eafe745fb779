import json
import os
import pty
import resource
import subprocess
from contextlib import suppress

import pytest

from ripplewalk.stream.demo.block_model import generate_block_model


@pytest.fixture
def edge_file(tmp_path):
    generate_block_model(200, 1000).write_tsv(tmp_path / "edges.tsv")
    return "edges.tsv"


@pytest.mark.parametrize("step", [(), ("--step", 7)])
def test_one_thread_and_one_seed_give_identical_exports(ripplewalk, edge_file, tmp_path, step):
    for name in ("a", "b"):
        ripplewalk("run", "--input", edge_file, *step, "--state", name)
        ripplewalk("export", f"{name}-out", "--state", name)
    first, second = (json.loads((tmp_path / f"{n}-out/manifest.json").read_text()) for n in "ab")
    assert first["checksums"] == second["checksums"]
    assert (first["edges"], first["pending_vertices"], first["untrained_vertices"]) == (1000, 0, 0)


def test_training_runs_only_after_each_step(ripplewalk, tmp_path):
    # An edge gets a score only if both of its endpoints were trained before it was applied.
    (tmp_path / "edges.txt").write_text("a b\nc d\na c\nb d\ne a\ne b\ne c\n")

    def get_scored_pairs(name, *step):
        ripplewalk(
            "run", "--input", "edges.txt", "--state", name, *step,
            settings={"surprises.file": f"{name}.jsonl"},
        )  # fmt: skip
        lines = (tmp_path / f"{name}.jsonl").read_text().splitlines()
        return {edge["src"] + edge["dst"] for edge in map(json.loads, lines)}

    assert get_scored_pairs("threes", "--step", 3) == {"bd", "ec"}
    assert get_scored_pairs("whole") == set()


def test_rejected_lines_are_logged_and_exit_3_once(ripplewalk, tmp_path):
    (tmp_path / "edges.csv").write_text("src,dst,weight\na,b,1\n" + "b,c,-1\nc,a,2\n" * 50)
    log = ripplewalk("run", "--input", "edges.csv", status=3).stderr
    assert "edges.csv, line 3:" in log
    assert "50 rejected" in log
    assert len(log.splitlines()) < 30
    ripplewalk("run", "--input", "edges.csv")
    summary = ripplewalk.inspect_state()
    assert (summary["total_weight"], summary["events_rejected"]) == (101, 50)


def test_idle_pipe_is_trained_and_stored_on_sigterm(ripplewalk, tmp_path):
    process = ripplewalk.start(
        "run", "--input", "-", "--columns", "src,dst",
        settings={"snapshots.every": "100ms"}, stdin=subprocess.PIPE,
    )  # fmt: skip
    process.popen.stdin.write(b"a b\nb c\n")
    process.popen.stdin.flush()

    def has_trained_snapshot():
        with suppress(FileNotFoundError):
            manifest = json.loads((tmp_path / "snapshots/latest/manifest.json").read_text())
            return (manifest["edges"], manifest["untrained_vertices"]) == (2, 0)

    process.wait_until(has_trained_snapshot, "a trained snapshot")
    assert process.get("/healthz")[0] == 0
    assert process.stop() == 1
    assert "stopped before the end" in process.log
    assert ripplewalk.inspect_state()["edges"] == 2


def test_resume_after_sigterm_duplicates_no_event(ripplewalk, tmp_path):
    generate_block_model(500, 30_000).write_tsv(tmp_path / "edges.tsv")
    settings = {"surprises.file": "scores"}
    process = ripplewalk.start("run", "--input", "edges.tsv", "--step", 1, settings=settings)
    scores = tmp_path / "scores"
    process.wait_until(lambda: scores.exists() and scores.stat().st_size, "the replay")
    assert process.stop() == 1
    ripplewalk("run", "--input", "edges.tsv")
    summary = ripplewalk.inspect_state()
    assert (summary["total_weight"], summary["pending_vertices"]) == (30_000, 0)


def test_dry_run_prints_edges_and_stores_nothing(ripplewalk, tmp_path):
    (tmp_path / "edges.txt").write_text("007 张三 5\nx\x1b[2J y 6\nc d 7\n", encoding="utf-8")
    printed = ripplewalk(
        "run", "--input", "edges.txt", "--dry-run", 2, "--columns", "src,dst,weight"
    ).stdout
    assert [json.loads(line) for line in printed.splitlines()] == [
        {"src": "007", "dst": "张三", "weight": 5, "op": "add"},
        {"src": "x\x1b[2J", "dst": "y", "weight": 6, "op": "add"},
    ]
    assert "\x1b" not in printed
    assert not (tmp_path / "state").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--step", 5], "--step applies to a file"),
        (["--input", "absent.tsv"], "absent.tsv"),
        (["--input", "-", "--set", "dimensons=8"], "Did you mean dimensions?"),
        (["--config", "absent.yaml"], "absent.yaml"),
        (["--set", "changes.topic=edges"], "must be a separate topic"),
    ],
)
def test_usage_error_exits_2(ripplewalk, tmp_path, arguments, message):
    assert message in ripplewalk("run", *arguments, status=2).stderr
    assert not (tmp_path / "state").exists()


def test_memory_limit_stops_file_run_without_data_loss(ripplewalk, tmp_path):
    (tmp_path / "edges.tsv").write_text("".join(f"a{n}\tb{n}\n" for n in range(200_000)))
    result = ripplewalk(
        "run", "--input", "edges.tsv", settings={"memory.limit": "500MiB"}, status=1
    )
    assert "near the memory limit" in result.stderr
    summary = ripplewalk.inspect_state()
    assert (
        summary["edges"]
        == sum(position["lines"] for position in summary["positions"].values())
        < 200_000
    )


def test_failed_write_stops_file_run_without_data_loss(ripplewalk, edge_file):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))

    ripplewalk("run", "--input", edge_file, "--state", "warm")  # populate the kernel cache first
    assert (
        "too large"
        in ripplewalk("run", "--input", edge_file, status=1, preexec_fn=limit_file_size).stderr
    )
    ripplewalk("run", "--input", edge_file)
    summary = ripplewalk.inspect_state()
    assert (summary["total_weight"], summary["pending_vertices"]) == (1000, 0)


def test_progress_bar_is_shown_only_on_terminal(ripplewalk, edge_file, tmp_path):
    controller, terminal = pty.openpty()
    command = [*ripplewalk.program, "run", "--input", edge_file, "--state", "shown"]
    process = subprocess.Popen(
        command, cwd=tmp_path, stderr=terminal, env=os.environ | {"TERM": "xterm"}
    )
    os.close(terminal)
    terminal_output = b""
    with suppress(OSError), open(controller, "rb", buffering=0) as output:  # noqa: PTH123
        while chunk := output.read(4096):
            terminal_output += chunk
    assert process.wait() == 0
    assert b"200 of 200 vertices" in terminal_output
    assert "\x1b" not in ripplewalk("run", "--input", edge_file).stderr


def test_backtest_uses_default_step_and_warns_without_scores(ripplewalk):
    generate_block_model(200, 3000).write_tsv(ripplewalk.directory / "edges.tsv")
    ripplewalk.settings["surprises.file"] = scores = ripplewalk.directory / "scores.jsonl"
    short = ripplewalk("run", "--input", "edges.tsv", "--step", 5000, "--state", "short")
    assert "nothing was written to surprises.file" in short.stderr
    assert "nothing was written" not in ripplewalk("run", "--input", "edges.tsv").stderr
    assert len(scores.read_text().splitlines()) > 1900
