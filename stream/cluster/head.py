"""The private cluster's process: `python -m ripplewalk.stream.cluster.head DIRECTORY CPU_COUNT`.

It writes the cluster's address to DIRECTORY/address. When its stdin closes, which happens on any
exit of the coordinator, it kills the cluster and removes DIRECTORY.
"""

import os
import select
import shutil
import signal
import sys
from contextlib import suppress
from pathlib import Path

import psutil

from ripplewalk.stream.cluster.private import ADDRESS_FILE, disable_cloud_detection


def main(directory: Path, cpu_count: int) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    try:
        worker_environment = {"HOME": os.path.expanduser("~")}  # noqa: PTH111
        os.environ.update(disable_cloud_detection(directory))
        from ripplewalk.stream.cluster.compat import start_head

        node = start_head(
            directory, cpu_count, worker_environment
        )  # shards find the cached kernels under HOME
        (directory / "address.new").write_text(node.gcs_address)
        (directory / "address.new").rename(directory / ADDRESS_FILE)
        while not select.select([sys.stdin], [], [], 1)[0] and not node.dead_processes():
            pass
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        processes = psutil.Process().children(recursive=True)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(psutil.Process().children(), timeout=5)
        shutil.rmtree(directory, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
    os._exit(0)  # Ray's client threads would otherwise block on the terminated servers
