"""The private cluster: one Ray node on loopback, with the same lifetime as the coordinator."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from ripplewalk.engine.errors import RipplewalkError

ADDRESS_FILE = "address"
_MAX_TEMP_PATH_BYTES = (
    55  # the directory prefixes Ray's Unix socket paths, which are limited to about 100 bytes
)


def create_temp_directory() -> Path:
    """Create a temporary directory for Ray's sockets and logs, accessible only to this user."""
    is_short_enough = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    return Path(tempfile.mkdtemp(prefix="ripplewalk-", dir=None if is_short_enough else "/tmp"))


def disable_cloud_detection(directory: Path) -> dict[str, str]:
    """Return an environment in which a head node uses `directory` and the `local` provider.
    Otherwise Ray queries cloud metadata addresses, even with usage statistics off."""
    (directory / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    return {"HOME": str(directory), "RAY_TMPDIR": str(directory)}


class PrivateCluster:
    """Starts a Ray head node in a subprocess. Call `apply_private_settings` first."""

    def __init__(self, shard_count: int) -> None:
        self._directory = create_temp_directory()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        import_path = os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)
        self._head = subprocess.Popen(
            [
                sys.executable,
                "-P",
                "-m",
                "ripplewalk.stream.cluster.head",
                self._directory,
                str(shard_count),
            ],
            stdin=subprocess.PIPE,
            stdout=self._output,
            stderr=self._output,
            env={**os.environ, "PYTHONPATH": import_path, "OPENBLAS_NUM_THREADS": "1"},
            start_new_session=True,  # Ctrl-C must not reach the shards before the final checkpoint
        )

    @property
    def address(self) -> str | None:
        """The cluster's address, or None until the cluster has started."""
        path = self._directory / ADDRESS_FILE
        return path.read_text() if path.exists() else None

    def check_process_running(self) -> None:
        if self._head.poll() is not None:
            self._output.seek(0)
            lines = self._output.read().decode(errors="replace").strip().splitlines()
            cause = lines[-1] if lines else "one of its processes was killed"
            raise RipplewalkError(f"the private Ray cluster has exited: {cause}")

    def close(self) -> None:
        self._head.communicate()
        self._output.close()
