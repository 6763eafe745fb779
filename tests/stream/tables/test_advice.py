import pytest

from ripplewalk.stream.tables.advice import to_python_advice

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Use --set input.src=user.id.", 'Use input={"src": "user.id"}.'),
        ("--set input.time=null, or", 'input={"time": None}, or'),
        ("or input.time=null to ignore", 'or input={"time": None} to ignore'),
        ("--set graph.directed=true", 'graph={"directed": True}'),
        ("--set threads=2", "threads=2"),
        ("as in --columns src,dst,-. If", 'as in columns="src,dst,-". If'),
        ("Choose with --columns.", "Choose with columns=."),
        ("--columns names src twice", "columns= names src twice"),
        ("--columns -,src,dst --set input.header=1.", 'columns="-,src,dst", input={"header": 1}.'),
        (
            "--set input.src_prefix=user: --set input.dst_prefix=item: to",
            'input={"src_prefix": "user:", "dst_prefix": "item:"} to',
        ),
        ("--set input.src_prefix=''.", 'input={"src_prefix": ""}.'),
        ("""--set 'input.add=[false,"a b"]'.""", 'input={"add": ["false", "a b"]}.'),
        ("value 'input.x=1': set input.separator.", "value 'input.x=1': set input.separator."),
    ],
)
def test_options_become_keyword_arguments(message, expected):
    assert to_python_advice(message) == expected
