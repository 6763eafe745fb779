"""A fake shard for the tests of the Ray transport."""

import os
import sys
import time
from pathlib import Path

from ripplewalk.engine.errors import UsageError
from ripplewalk.engine.store.opening import StateLockedError


class FakeShard:
    def __init__(self):
        self.items = []

    def execute_request(self, request):
        return request.method(self, *request.args)

    def load_shard(self, lock=None):
        if lock and Path(lock).exists():
            raise StateLockedError("in use")
        self.items = []

    def add_items(self, *items):
        self.items += items

    def get_items(self):
        return self.items

    def echo_parts(self, parts):
        return parts

    def wait_for_file(self, path):
        while not Path(path).exists():
            time.sleep(0.02)

    def echo_parts_after(self, path, parts):
        self.wait_for_file(path)
        return parts

    def raise_usage_error(self):
        raise UsageError("model not found")

    def get_process_info(self):
        return {"pid": os.getpid(), "switch": sys.getswitchinterval(), "path": sys.path}

    def close(self):
        pass
