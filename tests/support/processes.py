"""Run the `ripplewalk` command in subprocesses."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

# The timeout is long because the first run compiles the kernels, possibly on a loaded machine.
TIMEOUT_SECONDS = 240


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, description="a condition", timeout=TIMEOUT_SECONDS):
    """Poll until `condition()` is truthy, and return that value."""
    end_time = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < end_time, f"timed out waiting for {description}"
        time.sleep(0.05)
    return value


def fetch_url(url, body=None, headers=None):
    """GET `url`, or POST `body` as JSON. Return (status, text); status 0 is a connection error."""
    data = None if body is None else json.dumps(body).encode()
    headers = {"Content-Type": "application/json", **(headers or {})}
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    try:
        with opener.open(urllib.request.Request(url, data, headers), timeout=60) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError:
        return 0, ""


def parse_metrics(text):
    """Return sample values by series, such as 'ripplewalk_events_total{result="applied"}'."""
    samples = {}
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            labels = ",".join(f'{name}="{value}"' for name, value in sorted(sample.labels.items()))
            samples[f"{sample.name}{{{labels}}}" if labels else sample.name] = sample.value
    return samples


class Process:
    """A background process whose stdout and stderr go to one log file."""

    def __init__(self, command, log, port, **popen_options):
        self.url = f"http://127.0.0.1:{port}"
        self.port = port
        self._log_path = log
        with log.open("wb") as output:
            self.popen = subprocess.Popen(command, stdout=output, stderr=output, **popen_options)

    @property
    def log(self):
        return self._log_path.read_text(errors="replace")

    def get(self, path, headers=None):
        return fetch_url(self.url + path, headers=headers)

    def post(self, path, body, headers=None):
        return fetch_url(self.url + path, body, headers)

    def get_metrics(self):
        return parse_metrics(self.get("/metrics")[1])

    def wait_until(self, condition, description="a condition"):
        """Poll until `condition()` is truthy. If the process exits first, fail with its log."""

        def check_condition():
            has_exited = self.popen.poll() is not None
            value = condition()
            assert value or not has_exited, (
                f"exited with status {self.popen.returncode} before {description}"
            )
            return value

        try:
            return wait_until(check_condition, description)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{self.log}") from None

    def wait_until_ready(self):
        self.wait_until(lambda: self.get("/readyz")[0] == 200, "/readyz")
        return self

    def wait_until_trained(self, event_count):
        """Wait until `event_count` events are applied and no training is pending."""

        def is_trained():
            samples = self.get_metrics()
            applied = samples.get('ripplewalk_events_total{result="applied"}', -1)
            return applied >= event_count and samples["ripplewalk_pending_vertices"] == 0

        self.wait_until(is_trained, f"{event_count} events to be trained")
        return self

    def wait(self):
        """Wait for the process to exit, and return its exit status."""
        return self.popen.wait(TIMEOUT_SECONDS)

    def stop(self):
        """Send SIGTERM, and return the exit status."""
        self.popen.send_signal(signal.SIGTERM)
        return self.wait()

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Ripplewalk:
    """Runs the CLI in `directory` on one thread. The default state is `directory / "state"`."""

    def __init__(self, directory: Path, program=(sys.executable, "-m", "ripplewalk")):
        self.directory = directory
        self.program = program
        # Defaults for every call. A call's `settings` argument overrides them.
        self.settings: dict[str, object] = {"threads": 1, "http.port": 0}
        self._processes = []

    def __call__(self, *args, settings=None, status=0, input=None, env=None, **popen_options):
        """Run to completion, and assert the exit status unless `status` is None."""
        result = subprocess.run(
            self._build_command(args, settings),
            input=input,
            capture_output=True,
            encoding="utf-8",
            timeout=TIMEOUT_SECONDS,
            **self._build_popen_options(env),
            **popen_options,
        )
        assert status in (None, result.returncode), f"status {result.returncode}\n{result.stderr}"
        return result

    def start(self, *args, settings=None, env=None, **popen_options):
        """Run in the background, with HTTP on a free port."""
        settings = {"http.port": find_free_port(), **(settings or {})}
        log = self.directory / f"process-{len(self._processes)}.log"
        command = self._build_command(args, settings)
        process = Process(
            command, log, settings["http.port"], **self._build_popen_options(env), **popen_options
        )
        self._processes.append(process)
        return process

    def inspect_state(self, *args):
        return json.loads(self("inspect", "--json", *args).stdout)

    def close(self):
        for process in self._processes:
            process.kill()

    def _build_command(self, args, settings):
        command = [*self.program, *map(str, args)]
        for key, value in {**self.settings, **(settings or {})}.items():
            text = str(value) if isinstance(value, str | Path) else json.dumps(value)
            command += ["--set", f"{key}={text}"]
        return command

    def _build_popen_options(self, env):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith("RIPPLEWALK_")}
        return {"cwd": self.directory, "env": {**inherited, **(env or {})}}
