import pytest

TESTS = """
import subprocess
import pytest

@pytest.fixture(scope="module")
def shared():
    subprocess.run(["sh", "-c", "true"])

def test_undeclared_in_a_fixture(shared):
    pass

@pytest.mark.needs("sh")
def test_declared():
    assert subprocess.run(["sh", "-c", "ls && exit 7"]).returncode == 7

def test_undeclared():
    subprocess.run(["sh", "-c", "true"])

@pytest.mark.needs("sh", "no-such-program")
def test_missing():
    pass
"""


@pytest.mark.parametrize(
    ("flags", "missing"), [([], "SKIPPED"), (["--require-programs"], "ERROR")], ids=["local", "CI"]
)
def test_path_contains_only_declared_programs(pytester, flags, missing):
    pytester.makepyfile(TESTS)
    result = pytester.runpytest_inprocess("-p", "tests.support.programs", "-v", *flags)
    result.stdout.fnmatch_lines(
        [
            "*::test_undeclared_in_a_fixture ERROR*",
            "*::test_declared PASSED*",
            "*::test_undeclared FAILED*",
            f"*::test_missing {missing}*",
        ]
    )
