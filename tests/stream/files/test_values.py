import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.files import blocks
from tests.stream.files.file_io import read_edge_file, write_file

pytestmark = pytest.mark.fast

MARCH_15, APRIL_2 = 1710460800, 1712016000


def write_dated_edges(tmp_path, *dates):
    return write_file(
        tmp_path / "edges", "src;dst;time\n" + "".join(f"a;b;{date}\n" for date in dates)
    )


@pytest.mark.parametrize(
    "dates",
    [
        ("2024/04/02", "2024/03/15"),
        ("2 Apr 2024", "15 Mar 2024"),
        ("April 2, 2024", "15-Mar-24"),
        ("02.04.2024", "15.03.2024 00:00"),
        ("4/2/2024", "3/15/2024 12:00 AM"),
        ("4/2/24", "3/15/24"),
        ("Tue, 02 Apr 2024 00:00:00 GMT", "Fri Mar 15 2024 01:00:00 GMT+0100"),
    ],
)
def test_parses_unambiguous_dates(tmp_path, dates):
    assert read_edge_file(write_dated_edges(tmp_path, *dates)).times == [APRIL_2, MARCH_15]


def test_day_month_order_is_inferred_from_later_block(tmp_path):
    early = ["02/04/2024"] * (blocks.BLOCK_BYTES // 10)
    assert read_edge_file(write_dated_edges(tmp_path, *early, "15/03/2024")).times == [
        APRIL_2
    ] * len(early) + [MARCH_15]


@pytest.mark.parametrize("dates", [["01/02/2024"], ["15/03/24"], ["15/03/2024", "03/15/2024"]])
def test_ambiguous_day_month_order_raises_usage_error(tmp_path, dates):
    with pytest.raises(UsageError, match="ambiguous day/month order"):
        read_edge_file(write_dated_edges(tmp_path, *dates))
    assert len(read_edge_file(write_dated_edges(tmp_path, *dates), time=None).edges) == len(dates)


@pytest.mark.parametrize("bad", ["03/15/2024", "31/02/2024", "March 2024", "15/03/2024 9:00 CST"])
def test_rejects_only_line_with_invalid_date(tmp_path, bad):
    result = read_edge_file(write_dated_edges(tmp_path, *["15/03/2024"] * 200, bad))
    assert (result.times, [reject.offset for reject in result.rejects]) == ([MARCH_15] * 200, [202])


def test_float_id_with_precision_loss_is_rejected(tmp_path):
    result = read_edge_file(write_file(tmp_path / "edges", "1,0.0\n2,1.2345678901234568e+17\n"))
    assert result.pairs == ["1 0"]
    assert "too large" in result.rejects[0].reason
