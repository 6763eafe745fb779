"""Converts an xlsx workbook to CSV, so that its header and columns are detected like a CSV's."""

import csv
import io

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.decode.values import format_value
from ripplewalk.stream.tables.graph_files import require_extra, translate_library_errors


def convert_workbook(stream: io.BufferedIOBase, name: str) -> io.BytesIO:
    """Return the only non-empty sheet as UTF-8 CSV."""
    require_extra("python_calamine", "xlsx", name, "xlsx")
    from python_calamine import CalamineWorkbook, SheetTypeEnum

    with translate_library_errors(name, "xlsx"), CalamineWorkbook.from_filelike(stream) as workbook:
        sheets = {
            sheet.name: workbook.get_sheet_by_name(sheet.name, load_merged_cells=False).to_python(
                skip_empty_area=False, preserve_errors=True
            )
            for sheet in workbook.sheets_metadata
            if sheet.typ == SheetTypeEnum.WorkSheet
        }
    sheets = {
        sheet_name: rows
        for sheet_name, rows in sheets.items()
        if any(cell != "" for row in rows for cell in row)
    }
    if len(sheets) > 1:
        raise UsageError(
            f"{name} has {len(sheets)} non-empty sheets, expected 1: "
            f"{', '.join(map(format_value, sheets))}. Save the edge sheet as its own file."
        )
    writer = csv.writer(text := io.StringIO())
    for rows in sheets.values():
        writer.writerows(map(_format_cell, row) for row in rows)
    return io.BytesIO(text.getvalue().encode())


def _format_cell(value: object) -> str:
    value = getattr(value, "value", value)  # the text of a CellError, such as #DIV/0!
    if isinstance(value, bool):
        return str(value).upper()
    # A workbook stores every number as a float, including the id 1.
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
