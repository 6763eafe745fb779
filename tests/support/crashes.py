"""SIGKILL the process at random times, and verify that no event is lost or duplicated."""

import csv
import json
import random
import time
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np

from ripplewalk.stream.demo.block_model import generate_block_model
from ripplewalk.stream.evaluate.classify import compute_f1
from tests.support.brokers import Broker, MockBroker
from tests.support.processes import Process, Ripplewalk

KILL_PHASES = ("reading", "writing", "exporting", "starting", "training", "stopping")
MODELS = ("deepwalk", "line")
_VERTEX_COUNT, _EDGE_COUNT, _COMMUNITY_COUNT = 800, 6000, 5

Record = dict[str, Any]


@dataclass(frozen=True)
class CrashTestResult:
    errors: list[str]
    scores: dict[str, float]  # Micro-F1 score by model name
    phase_counts: Counter[str]


class CrashTestStream:
    """A block model stream with repeats and removals. `seed` also selects the delivery mode."""

    def __init__(self, seed: int) -> None:
        self.uses_kafka, self.directed = seed % 2 == 0, seed % 5 == 4
        self.edges_per_record, self.partitions = (1, 25)[seed // 2 % 2], 1 + seed % 3
        self.repeats = "replace" if seed % 4 == 3 else "sum"
        graph = generate_block_model(
            _VERTEX_COUNT, _EDGE_COUNT, _COMMUNITY_COUNT, mixing=0.35, seed=seed
        )
        self.labels = graph.labels
        rng = random.Random(seed)
        self.records: list[Record] = []
        for src, dst in zip(graph.src.tolist(), graph.dst.tolist(), strict=True):
            self.records.append({"src": src, "dst": dst, "weight": rng.choice([0.5, 1, 2])})
            if rng.random() < 0.25:
                overrides = (
                    {"op": "remove"} if rng.random() < 0.1 else {"op": "add", "weight": 0.25}
                )
                self.records.append(rng.choice(self.records) | overrides)

    def compute_expected_weights(self) -> dict[tuple[int, int], float]:
        """Compute the expected final edge weights, independently of the engine's code."""
        weights: dict[tuple[int, int], float] = {}
        for record in self.records:
            pair = self.normalize_pair(record["src"], record["dst"])
            previous = weights.pop(pair, 0) * (self.repeats == "sum")
            if record.get("op") != "remove":
                weights[pair] = previous + record["weight"]
        return weights

    def normalize_pair(self, src: int, dst: int) -> tuple[int, int]:
        return (src, dst) if self.directed or src < dst else (dst, src)


class CrashTestRun:
    """Delivers one stream to one state, in `chunk_count` chunks."""

    def __init__(
        self,
        stream: CrashTestStream,
        directory: Path,
        chunk_count: int,
        stack: ExitStack,
        broker: Broker | None = None,
    ) -> None:
        self._stream, self._directory = stream, directory
        chunk_size = -(-len(stream.records) // chunk_count)
        self.chunks = [
            stream.records[offset : offset + chunk_size]
            for offset in range(0, len(stream.records), chunk_size)
        ]
        self.command = stack.enter_context(closing(Ripplewalk(directory)))
        self.command.settings |= {
            "graph.directed": stream.directed,
            "graph.repeats": stream.repeats,
            "snapshots.every": "300ms",
        }
        self._broker = None
        self._arguments = ["run", "--input", "edges.jsonl", "--step", "100"]
        if stream.uses_kafka:
            self._broker = broker or stack.enter_context(closing(MockBroker()))
            self._broker.create_topic(partitions=stream.partitions)
            self.command.settings |= self._broker.get_cli_settings()
            self._arguments = ["run"]
        self._start_seconds = 1.0

    def deliver_records(self, records: list[Record]) -> None:
        if not self._broker:
            with (self._directory / "edges.jsonl").open("a") as file:
                file.writelines(json.dumps(record) + "\n" for record in records)
            return
        stream = self._stream
        for partition in range(stream.partitions):
            partition_records = [
                r for r in records if (r["src"] + r["dst"]) % stream.partitions == partition
            ]
            batches = [
                partition_records[offset : offset + stream.edges_per_record]
                for offset in range(0, len(partition_records), stream.edges_per_record)
            ]
            self._broker.send_records(batches, partition=partition)

    def run_without_kills(self) -> None:
        if self._broker:
            process, sent_count = self.command.start(*self._arguments), 0
            for chunk in self.chunks:
                self.deliver_records(chunk)
                process.wait_until_trained(sent_count := sent_count + len(chunk))
            process.stop()
        else:
            self.deliver_records(self._stream.records)

    def kill_in_phase(self, chunk: list[Record], phase: str, rng: random.Random) -> bool:
        """Deliver `chunk` and kill the process in `phase`. Return False if it exited first."""
        if phase == "starting" or not self._broker:
            self.deliver_records(chunk)
        start_time, process = time.monotonic(), self.command.start(*self._arguments)
        if phase == "starting":
            time.sleep(rng.uniform(0, self._start_seconds))
        else:
            if self._broker:
                process.wait_until_ready()
            else:
                _poll_until(process, lambda: "opened" in process.log)
            self._start_seconds = min(time.monotonic() - start_time, 3)
            if self._broker:
                self.deliver_records(chunk)
            self._wait_for_phase(process, phase, rng)
        process.kill()
        assert process.popen.returncode in (0, -9) or phase == "stopping", process.log
        return process.popen.returncode == -9

    def _wait_for_phase(self, process: Process, phase: str, rng: random.Random) -> None:
        if phase == "writing":
            for _ in range(rng.randint(1, 2)):
                _poll_until(process, _create_change_detector(self._directory / "state"), 2)
        elif phase == "exporting":
            _poll_until(process, _create_change_detector(self._directory / "snapshots"), 2)
        else:
            time.sleep(rng.uniform(0, 0.05 if phase == "reading" else 0.4))
        if phase == "stopping":
            process.popen.terminate()
            _poll_until(process, _create_change_detector(self._directory / "state"), 2)
        time.sleep(rng.uniform(0, 0.003))

    def verify_snapshots(self) -> list[str]:
        errors = []
        for snapshot in self._directory.glob("snapshots/[!.]*"):
            checksums = json.loads((snapshot / "manifest.json").read_text())["checksums"]
            for name, checksum in checksums.items():
                if checksum != "sha256:" + sha256((snapshot / name).read_bytes()).hexdigest():
                    errors.append(f"{snapshot / name} does not match its manifest")
        return errors

    def finish_and_verify(self) -> tuple[list[str], dict[str, float]]:
        """Process the remaining input, and return the verification errors and the scores."""
        self.command(*self._arguments, "--until-idle", settings={"http.port": 0})
        return self.verify_state()

    def verify_state(self) -> tuple[list[str], dict[str, float]]:
        self.command("export", "final", "--edges")
        export_directory, stream = self._directory / "final", self._stream
        with (export_directory / "edges.csv").open() as file:
            rows = list(csv.reader(file))[1:]
        stored = {
            stream.normalize_pair(int(src), int(dst)): float(weight) for src, dst, weight in rows
        }
        manifest = json.loads((export_directory / "manifest.json").read_text())
        checks = {
            "the stored graph differs from the expected graph": stored
            == stream.compute_expected_weights(),
            "an edge is stored twice": len(rows) == len(stored),
            "events were lost or duplicated": manifest["events_applied"] == len(stream.records),
            "pending_vertices is not 0": manifest["pending_vertices"] == 0,
            "untrained_vertices is not 0": manifest["untrained_vertices"] == 0,
        }
        ids = np.array(json.loads((export_directory / "ids.json").read_text()), int)
        order = np.argsort(ids)  # sort by id so that every run is scored on the same splits
        truth = np.eye(_COMMUNITY_COUNT, dtype=bool)[stream.labels[ids[order]]]
        scores = {
            name: compute_f1(np.load(export_directory / f"{name}.npy")[order], truth, 0.5)[0]
            for name in MODELS
        }
        return [message for message, passed in checks.items() if not passed], scores


def _create_change_detector(directory: Path) -> Callable[[], bool]:
    def get_file_sizes() -> object:
        with suppress(OSError):
            return {path.name: path.stat().st_size for path in directory.iterdir()}
        return None

    previous = get_file_sizes()
    return lambda: get_file_sizes() != previous


def _poll_until(process: Process, condition: Callable[[], bool], timeout: float = 240) -> None:
    deadline = time.monotonic() + timeout
    while not condition() and process.popen.poll() is None and time.monotonic() < deadline:
        time.sleep(0.001)


def run_crash_test(
    seed: int, kill_count: int, directory: Path, with_kills: bool = True
) -> CrashTestResult:
    """Deliver one stream with `kill_count` kills, or in the same chunks without `with_kills`."""
    rng, phase_counts, errors = random.Random(seed), Counter[str](), []
    with ExitStack() as stack:
        run = CrashTestRun(CrashTestStream(seed), directory, kill_count, stack)
        if not with_kills:
            run.run_without_kills()
        for index, chunk in enumerate(run.chunks if with_kills else []):
            phase = KILL_PHASES[(seed + index) % len(KILL_PHASES)]
            # A file run can exit before it reaches `phase`. Then kill the next run at start-up.
            while not run.kill_in_phase(chunk, phase, rng):
                chunk, phase = [], "starting"
            phase_counts[phase] += 1
            errors += run.verify_snapshots()
        final_errors, scores = run.finish_and_verify()
    return CrashTestResult(errors + final_errors, scores, phase_counts)
