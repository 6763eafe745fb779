import doctest
import importlib

import pytest

import ripplewalk


@pytest.mark.parametrize("module_name", ["embed", "embedder", "embeddings", "snapshots"])
def test_docstring_examples(module_name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(f"ripplewalk.stream.api.{module_name}")
    results = doctest.testmod(module, extraglobs={"ripplewalk": ripplewalk})
    assert results.attempted and not results.failed
