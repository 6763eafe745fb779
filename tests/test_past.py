"""Runs the replay and the two joins of docs/past.md."""

import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from datetime import UTC, datetime, timedelta
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.processes import TIMEOUT_SECONDS, Ripplewalk
from tests.support.programs import SYSTEM_PATH

PAGE = (Path(__file__).parents[1] / "docs" / "past.md").read_text()
BLOCKS = dict(re.findall(r"```(\w+)\n(.*?)```", PAGE, re.DOTALL))


def get_datetime(day_offset):
    return datetime(2024, 2, 27, tzinfo=UTC) + timedelta(day_offset)


@pytest.fixture(scope="module")
def replay_directory(tmp_path_factory):
    """Replay three of five days. The vertex "hub" gains one neighbour at noon on each day."""
    replay_directory = tmp_path_factory.mktemp("past")
    rows = (f"hub,v{number},{get_datetime(number + 0.5).isoformat()}\n" for number in range(5))
    (replay_directory / "events.csv").write_text("src,dst,time\n" + "".join(rows))
    Ripplewalk(replay_directory)(*shlex.split(BLOCKS["sh"].replace("\\\n", ""))[1:])
    labels = [("hub", 0.4), ("hub", 1.4), ("hub", 1.6), ("v2", 2.4), ("v2", 2.6), ("hub", 9)]
    rows = [
        {"id": vertex_id, "event_timestamp": get_datetime(days), "label": n}
        for n, (vertex_id, days) in enumerate(labels)
    ]
    pq.write_table(pa.Table.from_pylist(rows), replay_directory / "labels.parquet")
    return replay_directory


def verify_join_result(replay_directory):
    def read_vectors_by_key(path, key):
        table = pq.read_table(path).to_pydict()
        return {
            row_key: vector
            for row_key, vector in zip(table[key], table["deepwalk"], strict=True)
            if vector
        }

    snapshots = sorted(replay_directory.glob("snapshots/until-*/vectors.parquet"))
    first, second, third = (read_vectors_by_key(path, "id") for path in snapshots)
    assert first["hub"] != second["hub"] != third["hub"]
    expected = {1: first["hub"], 2: second["hub"], 4: third["v2"], 5: third["hub"]}
    assert read_vectors_by_key(replay_directory / "training.parquet", "label") == expected
    (replay_directory / "training.parquet").unlink()


def test_sql_join_selects_latest_vector_before_each_label(replay_directory):
    with chdir(replay_directory):
        duckdb.connect(config={"autoinstall_known_extensions": False}).execute(BLOCKS["sql"])
    verify_join_result(replay_directory)


@pytest.mark.needs("feast")
def test_feast_join_selects_latest_vector_before_each_label(replay_directory):
    # Feast pins libraries that ripplewalk also uses, so it has a separate virtual environment.
    python = Path(shutil.which("feast", path=SYSTEM_PATH)).resolve().with_name("python")
    subprocess.run(
        [python, "-c", BLOCKS["python"]], cwd=replay_directory, check=True, timeout=TIMEOUT_SECONDS
    )
    verify_join_result(replay_directory)
