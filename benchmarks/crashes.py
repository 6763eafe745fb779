"""Kill the `ripplewalk` process repeatedly, over many streams, and verify each final state.

python -m benchmarks.crashes --streams 10 --kills 200
"""

import argparse
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np

from tests.support.crashes import MODELS, CrashTestResult, run_crash_test


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2)
    parser.add_argument("--kills", type=int, default=12, help="total over all streams")
    arguments = parser.parse_args()
    outcomes: dict[bool, list[CrashTestResult]] = {True: [], False: []}
    for seed in range(arguments.streams):
        for with_kills, results in outcomes.items():
            with tempfile.TemporaryDirectory() as directory:
                results.append(
                    run_crash_test(
                        seed, arguments.kills // arguments.streams, Path(directory), with_kills
                    )
                )
            scores = ", ".join(f"{name} {score:.1f}" for name, score in results[-1].scores.items())
            summary = "; ".join(results[-1].errors) or "exact"
            print(
                f"stream {seed}, {results[-1].phase_counts.total()} kills: {summary}; {scores}",
                flush=True,
            )
    phase_counts = sum((outcome.phase_counts for outcome in outcomes[True]), Counter[str]())
    print(f"{phase_counts.total()} kills, by phase: {dict(phase_counts)}")
    exact_count = sum(not outcome.errors for outcome in outcomes[True])
    print(f"exact graphs with every vertex trained: {exact_count} of {arguments.streams}")
    for name in MODELS:
        score_with_kills, score_without_kills = (
            np.mean([result.scores[name] for result in results]) for results in outcomes.values()
        )
        print(
            f"{name} Micro-F1: {score_with_kills:.1f} with kills, {score_without_kills:.1f} without"
        )
    raise SystemExit(any(result.errors for results in outcomes.values() for result in results))


if __name__ == "__main__":
    main()
