"""xlsx edge files."""

import sys
import zipfile
from datetime import datetime, timedelta

import pytest

from ripplewalk.engine.errors import UsageError
from tests.stream.files.file_io import read_edge_file, write_file

RELATIONSHIPS = "http://schemas.openxmlformats.org/officeDocument/2006/relationships"


def format_cell(value):
    if value == "#DIV/0!":
        return f'<c t="e"><v>{value}</v></c>'
    if isinstance(value, str):
        return f'<c t="inlineStr"><is><t>{value}</t></is></c>'
    if isinstance(value, datetime):
        return f'<c s="1"><v>{(value - datetime(1899, 12, 30)) / timedelta(days=1)}</v></c>'
    return f"<c><v>{value}</v></c>"


def write_workbook(path, **sheets):
    relationship = f'<Relationship Id="{{0}}" Type="{RELATIONSHIPS}/{{1}}" Target="{{2}}"/>'.format
    entries = "".join(f'<sheet name="{name}" r:id="{name}"/>' for name in sheets)
    targets = "".join(relationship(name, "worksheet", f"worksheets/{name}.xml") for name in sheets)
    root = relationship("root", "officeDocument", "xl/workbook.xml")
    members = {
        "_rels/.rels": f"<Relationships>{root}</Relationships>",
        "xl/workbook.xml": (
            f'<workbook xmlns:r="{RELATIONSHIPS}"><sheets>{entries}</sheets></workbook>'
        ),
        "xl/_rels/workbook.xml.rels": f"<Relationships>{targets}</Relationships>",
        "xl/styles.xml": (
            '<styleSheet><cellXfs><xf numFmtId="0"/><xf numFmtId="22"/></cellXfs></styleSheet>'
        ),
    }
    for name, rows in sheets.items():
        data = "".join(f"<row>{''.join(map(format_cell, row))}</row>" for row in rows)
        members[f"xl/worksheets/{name}.xml"] = (
            f"<worksheet><sheetData>{data}</sheetData></worksheet>"
        )
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


@pytest.mark.parametrize("header", [[], [["Source", "Target", "Weight", "Date"]]])
def test_sheet_gives_same_edges_as_csv(tmp_path, header):
    rows = [[1.0, "007", 2.5, datetime(2024, 3, 1)], [2, "Zoë, B", 1, datetime(2024, 3, 2, 12)]]
    text = '1,007,2.5,2024-03-01\n2,"Zoë, B",1,2024-03-02 12:00:00\n'
    csv_path = write_file(tmp_path / "e.csv", "".join(",".join(r) + "\n" for r in header) + text)
    result = read_edge_file(write_workbook(tmp_path / "e.xlsx", empty=[], edges=header + rows))
    assert result == read_edge_file(csv_path)
    assert result.edges == [("1", "007", 2.5), ("2", "Zoë, B", 1)]


def test_second_run_reads_only_appended_rows(tmp_path):
    rows, positions = [["src", "dst"], ["a", "b"]], {}
    path = write_workbook(tmp_path / "e.xlsx", edges=rows)
    assert read_edge_file(path, positions=positions).pairs == ["a b"]
    assert read_edge_file(path, positions=positions).pairs == []
    write_workbook(path, edges=[*rows, ["b", "c"]])
    assert read_edge_file(path, positions=positions).pairs == ["b c"]


def test_rejects_row_with_error_cell_as_weight(tmp_path):
    rows = [["src", "dst", "weight"], ["a", "b", 2], ["b", "c", "#DIV/0!"]]
    result = read_edge_file(write_workbook(tmp_path / "e.xlsx", edges=rows))
    assert result.pairs == ["a b"]
    assert [(reject.offset, reject.raw) for reject in result.rejects] == [(3, b"b,c,#DIV/0!")]


def test_refuses_several_non_empty_sheets(tmp_path):
    with pytest.raises(UsageError, match=r"2 non-empty sheets.*edges.*nodes"):
        read_edge_file(write_workbook(tmp_path / "e.xlsx", edges=[[1, 2]], nodes=[[1]]))


def test_parse_error_names_file(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "e.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "<workbook")
    with pytest.raises(UsageError, match=r"e\.xlsx as xlsx"):
        read_edge_file(path)


def test_missing_library_names_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UsageError, match=r"ripplewalk\[xlsx\]"):
        read_edge_file(write_workbook(tmp_path / "e.xlsx", edges=[[1, 2]]))
