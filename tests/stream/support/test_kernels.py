import fcntl

import numba
import pytest

from ripplewalk.stream.support import kernels

pytestmark = pytest.mark.fast


def test_cache_lock_is_acquired_on_first_compilation(tmp_path, monkeypatch):
    def acquire_lock():
        with (tmp_path / "lock").open("ab") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def load_stub_kernel(_):
        acquire_lock()
        numba.njit(lambda: 1)()
        with pytest.raises(BlockingIOError):
            acquire_lock()

    monkeypatch.setattr("ripplewalk.stream.support.kernels.CACHE_DIRECTORY", str(tmp_path))
    monkeypatch.setattr(kernels, "load_kernels", load_stub_kernel)
    for _ in range(2):  # a reinstall invalidates Numba's cache, so later starts must lock too
        kernels.load_kernels_with_lock(None)
        acquire_lock()
