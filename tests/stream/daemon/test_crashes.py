import pytest

from tests.support.crashes import KILL_PHASES, run_crash_test


@pytest.mark.parametrize("seed", [2, 3], ids=["kafka", "file"])
def test_kill_in_every_phase_loses_no_data(seed, tmp_path):
    result = run_crash_test(seed, len(KILL_PHASES), tmp_path)
    assert result.errors == []
    assert set(result.phase_counts) == set(KILL_PHASES)
    assert min(result.scores.values()) > 90
