import pytest

from tests.support.processes import Ripplewalk

pytest_plugins = ["pytester", "tests.support.brokers", "tests.support.programs"]


@pytest.fixture
def ripplewalk(tmp_path):
    """Run the CLI in `tmp_path`. Its background processes are killed when the test ends."""
    command = Ripplewalk(tmp_path)
    yield command
    command.close()
