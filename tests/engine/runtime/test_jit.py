from pathlib import Path

import pytest

from ripplewalk import engine
from ripplewalk.engine.runtime.jit import CACHE_DIRECTORY, hash_sources

pytestmark = pytest.mark.fast


def test_source_hash_changes_with_any_python_file(tmp_path):
    (tmp_path / "package").mkdir()
    (path := tmp_path / "package/constants.py").write_text("SIZE = 1\n")
    hashes = [hash_sources(tmp_path)]
    path.write_text("SIZE = 2\n")
    hashes.append(hash_sources(tmp_path))
    path.rename(path.with_name("limits.py"))
    hashes.append(hash_sources(tmp_path))
    assert len(set(hashes)) == 3


def test_cache_directory_is_named_after_all_engine_files():
    assert Path(CACHE_DIRECTORY).name == hash_sources(Path(engine.__file__).parent)
