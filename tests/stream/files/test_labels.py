import gzip

import pytest

from ripplewalk.engine.errors import UsageError
from ripplewalk.stream.files.labels import read_labels
from tests.stream.files.file_io import write_file

pytestmark = pytest.mark.fast


@pytest.mark.parametrize(
    "content",
    [
        "007\tred,blue\nNA\tblue\n",
        gzip.compress(b"007\tred,blue\nNA\tblue\n", mtime=0),
        "007 red blue\nNA blue",
        "007 red,blue\nNA blue\n",
        "# a note\n007,red\nNA,blue\n007,blue\n007,red\n",
        '\ufeffID,Label\r\n007,"red, blue"\r\n,\r\nNA,blue\r\nunlabelled,\r\n',
        "Our classes\n\nClass;Age;Node\nred,blue;3;007\nblue;4;NA\n",
        "id,target\r007,red,blue\rNA,blue\r",
    ],
)
def test_format_variants_produce_identical_labels(tmp_path, content):
    labels = read_labels(write_file(tmp_path / "labels", content))
    assert list(labels.items()) == [("007", ["red", "blue"]), ("NA", ["blue"])]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "no labels"),
        ("id,label\n", "no labels"),
        ("id,label\na,x\nb\n", "line 3"),
        ("id,label\n,x\n", "line 2.*empty"),
        ("id,label,class\na,A,x\n", "both 'label' and 'class'"),
        ("who,what\n1,x\n2,y\n3,x\n", "looks like a header"),
        ("a\tRed\nb\tred\n", "'Red' and 'red'"),
        ("a\tx\n".encode("utf-16"), "UTF-16"),
        (b"a\tx\nZo\xeb\tx\n", "line 2.*UTF-8"),
    ],
)
def test_invalid_label_file_error_names_cause(tmp_path, content, message):
    with pytest.raises(UsageError, match=message):
        read_labels(write_file(tmp_path / "labels", content))
