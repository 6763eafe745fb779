import json
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support.processes import Ripplewalk

ROOT = Path(__file__).parents[1]


@pytest.mark.needs("git")
def test_git_install_runs_daemon_outside_checkout(broker, tmp_path):
    repository, environment = tmp_path / "repository", tmp_path / "environment"
    for package in ("engine", "stream", "src"):
        shutil.copytree(ROOT / package, repository / package, symlinks=True)
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, repository)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "Copy", "--no-gpg-sign"]):
        subprocess.run([*git, *arguments], check=True)

    # pip builds a wheel from the URL. A .pth file supplies the dependencies, so no index is needed.
    venv.create(environment)
    [packages] = environment.glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    pip = [sys.executable, "-m", "pip", "--python", environment / "bin/python", "install", "-q"]
    pip += ["--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"]
    subprocess.run([*pip, f"git+{repository.as_uri()}"], check=True)
    shutil.rmtree(repository)
    assert [path.parent.name for path in packages.glob("*/__init__.py")] == ["ripplewalk"]
    assert (packages / "ripplewalk/stream/cli.py").exists()

    installed = Ripplewalk(tmp_path, [environment / "bin/ripplewalk"])
    installed.settings |= broker.get_cli_settings()
    broker.create_topic()
    (tmp_path / "edges.tsv").write_text("a\tb\nb\tc\n")
    try:
        installed("feed", "edges.tsv")
        cache = {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
        daemon = installed.start("run", env=cache).wait_until_trained(2)
        assert daemon.get("/")[0] == 200
        assert daemon.stop() == 0
    finally:
        installed.close()
    installed("export", "out")
    assert json.loads((tmp_path / "out/ids.json").read_text()) == ["a", "b", "c"]
