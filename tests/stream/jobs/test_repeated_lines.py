"""Tests that ingest files whose prefix is a previously read file into an on-disk state."""

import shutil

import pytest

from ripplewalk.engine.errors import RipplewalkError
from ripplewalk.engine.store.reader import StateReader
from ripplewalk.stream.config.settings import Settings
from ripplewalk.stream.jobs import file_run
from tests.support.states import MEMORY_LIMIT, get_edge_map

FOLLOW, UNFOLLOW, ERASE = "ann,bob,add,", "ann,bob,remove,", "ann,,erase,"
OTHER = "cat,dan,add,"


@pytest.fixture
def run_file(tmp_path, monkeypatch):
    """Writes `rows`, if any, to the file `name`, reads it, and returns the weight of FOLLOW."""
    monkeypatch.setattr(file_run, "StopSignal", bool)

    def run_file(name, *rows, repeated_lines=None, **overrides):
        if rows:
            (tmp_path / name).write_text("\n".join(["src,dst,op,time", *rows, ""]))
        overrides |= {
            "state": tmp_path / "state",
            "threads": 1,
            "memory": {"limit": 16 * MEMORY_LIMIT},
        }
        settings = Settings(**overrides, input={"repeated_lines": repeated_lines})
        file_run.run_file(settings, str(tmp_path / name), None, None, None)
        with StateReader.open_state(tmp_path / "state") as stored:
            return get_edge_map(stored).get(("ann", "bob"), [0])[0]

    return run_file


@pytest.mark.parametrize(
    ("names", "first_row", "second_row", "third_rows", "option", "expected_weight"),
    [
        ("abc", FOLLOW, UNFOLLOW, [FOLLOW], "apply", 1),
        ("abc", FOLLOW, UNFOLLOW, [FOLLOW], "skip", 0),
        ("aaa", FOLLOW, UNFOLLOW, [FOLLOW, OTHER], "apply", 1),
        ("aaa", FOLLOW, UNFOLLOW, [FOLLOW, OTHER], "skip", 0),
        ("aba", FOLLOW, ERASE, [FOLLOW], "apply", 1),
        ("abc", UNFOLLOW, FOLLOW, [UNFOLLOW], "apply", 0),
    ],
)
def test_ambiguous_file_is_refused_until_the_option_is_set(
    run_file, names, first_row, second_row, third_rows, option, expected_weight
):
    run_file(names[0], first_row)
    run_file(names[1], second_row)
    with pytest.raises(RipplewalkError, match=r"input\.repeated_lines=apply"):
        run_file(names[2], *third_rows)
    assert run_file(names[2], repeated_lines=option) == expected_weight
    assert run_file(names[2], repeated_lines=option) == expected_weight
    assert run_file(names[2]) == expected_weight


def test_expiry_is_ambiguous_only_after_later_events(run_file):
    graph, first_row = {"expire_after": 100}, FOLLOW + "1700000000"
    later_rows = [f"cat,dan,add,{1_700_001_000 + index}" for index in range(20)]
    run_file("a", first_row, graph=graph)
    assert run_file("b", first_row, *later_rows, graph=graph) == 0
    assert run_file("c", first_row, *later_rows, OTHER, graph=graph) == 0
    with pytest.raises(RipplewalkError, match="repeated_lines"):
        run_file("d", first_row, graph=graph)


def test_copies_renames_and_appends_resume(run_file, tmp_path):
    run_file("log", UNFOLLOW, FOLLOW)
    shutil.copy(tmp_path / "log", tmp_path / "copy")
    assert run_file("copy") == 1
    assert run_file("removals", UNFOLLOW, OTHER) == 0
    assert run_file("copy") == 0
    (tmp_path / "log").rename(tmp_path / "log.1")
    assert run_file("log.1") == 0
    with (tmp_path / "log.1").open("a") as file:
        file.write(f"{FOLLOW}\n{FOLLOW}\n")
    assert run_file("log.1") == 2


def test_removal_earlier_in_the_same_run_is_ambiguous(run_file, tmp_path):
    run_file("day-1", FOLLOW)
    (tmp_path / "parts").mkdir()
    for name, row in (("day-2", UNFOLLOW), ("day-3", FOLLOW)):
        (tmp_path / "parts" / name).write_text(f"src,dst,op,time\n{row}\n")
    with pytest.raises(RipplewalkError, match="repeated_lines"):
        run_file("parts")
    assert run_file("parts", repeated_lines="apply") == 1
