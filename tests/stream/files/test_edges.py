from ripplewalk.engine.settings import GraphSettings
from ripplewalk.stream.decode.settings import InputSettings
from ripplewalk.stream.files.edges import read_edges
from tests.stream.files.file_io import write_file


def test_progress_covers_all_parts(tmp_path):
    write_file(tmp_path / "0.tsv", "a\tb\n")
    write_file(tmp_path / "1.tsv", "c\td\ne\tf\n")
    reports = []
    settings = InputSettings(), GraphSettings()
    list(read_edges(tmp_path, *settings, progress=lambda *report: reports.append(report)))
    assert reports == [(4, 12), (12, 12)]


def test_run_command_reports_rejected_line_and_adds_each_edge_once(ripplewalk, tmp_path):
    text = "Source,Target,Weight\na,b,2\nb,c,-1\nc,a,3"
    ripplewalk("run", "--input", write_file(tmp_path / "edges.csv", text), status=3)
    ripplewalk("run", "--input", write_file(tmp_path / "renamed.csv", text + "\na,b,4\n"))
    state = ripplewalk.inspect_state()
    assert (state["edges"], state["total_weight"], state["events_rejected"]) == (2, 9, 1)
