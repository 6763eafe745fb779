"""Give each test a PATH that contains only the external programs that it declares.

    @pytest.mark.needs("prometheus", "promtool")

A test that runs a program without declaring it therefore fails on every machine, and not only on
those that lack the program. A test whose declared program is missing is skipped, or fails under
--require-programs, which CI passes.
"""

import os
import shlex
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

SYSTEM_PATH = os.environ.get("PATH", os.defpath)


def pytest_addoption(parser):
    parser.addoption(
        "--require-programs",
        action="store_true",
        help="fail a test whose external program is missing, instead of skipping it",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(*programs): the external programs that a test runs")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Restrict PATH in a hook, not a fixture, so that it also applies to wider-scoped fixtures."""
    with TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        for name, program in _find_declared_programs(item).items():
            if program:
                _write_launcher(Path(directory, name), program)
        patch.setenv("PATH", directory)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    if missing := [name for name, program in _find_declared_programs(item).items() if not program]:
        abort_test = pytest.fail if item.config.getoption("--require-programs") else pytest.skip
        abort_test(f"not installed: {', '.join(missing)}")


def _find_declared_programs(item):
    """Map each program that the test declares to its path, or to None if it is not installed."""
    names = [name for marker in item.iter_markers("needs") for name in marker.args]
    return {name: shutil.which(name, path=SYSTEM_PATH) for name in names}


def _write_launcher(launcher, program):
    """Write a wrapper that restores the system PATH, since programs like Chromium run others."""
    path, program = shlex.quote(SYSTEM_PATH), shlex.quote(program)
    launcher.write_text(f'#!/bin/sh\nexport PATH="$PATH":{path}\nexec {program} "$@"\n')
    launcher.chmod(0o755)
