"""Run the compose file's services as processes, with its scripts, settings and monitoring."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from tests.support.processes import Process, fetch_url, find_free_port

DOCKER = Path(__file__).parents[2] / "docker"
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]


def test_ports_are_on_loopback_and_mounted_files_exist():
    for service in SERVICES.values():
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        mounted = [volume.split(":")[0] for volume in service.get("volumes", [])]
        assert all((DOCKER / path).exists() for path in mounted if path.startswith("."))


@pytest.mark.needs("docker-compose")
def test_compose_file_is_valid():
    # Debian 12 has Compose 1, which takes the project's name only as a flag.
    text = re.sub(r"(?m)^name: \w+$", "", (DOCKER / "compose.yaml").read_text())
    command = ["docker-compose", "--project-directory", DOCKER, "-f", "-", "--profile", "scale"]
    resolved = subprocess.check_output([*command, "config"], input=text, text=True)
    assert yaml.safe_load(resolved)["services"].keys() == SERVICES.keys()


@pytest.fixture
def start_service(request, tmp_path, admin_broker):
    """Return a function that starts a command in its own directory, in place of a container."""

    def start_service(name, *command):
        (directory := tmp_path / name).mkdir()
        shutil.copy(DOCKER / "ripplewalk.yaml", directory / "config.yaml")
        port = find_free_port()
        overrides = {
            "http.port": port,
            "threads": 1,
            "snapshots.every": "1s",
            "snapshots.backups": "backups",
            "changes.topic": f"{admin_broker.topic}-vectors",
        }
        env = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "TMPDIR": str(directory),
        }
        for key, value in (admin_broker.get_cli_settings() | overrides).items():
            text = value if isinstance(value, str) else json.dumps(value)
            env[f"RIPPLEWALK_{key.upper().replace('.', '__')}"] = text
        arguments = [str(argument).replace("PORT", str(port)) for argument in command]
        process = Process(arguments, tmp_path / f"{name}.log", port, cwd=directory, env=env)
        request.addfinalizer(process.kill)
        return process

    return start_service


@pytest.mark.needs("prometheus", "promtool", "sh")
def test_services_run_and_every_dashboard_query_has_data(start_service, admin_broker, tmp_path):
    admin_broker.create_topic()
    daemon = start_service(
        "daemon", "ripplewalk", *SERVICES["daemon"]["command"]
    ).wait_until_ready()
    feeder = start_service("feeder", "sh", DOCKER / "feeder.sh")
    replica = start_service("replica", "ripplewalk", *SERVICES["replica"]["command"])
    standby = start_service(
        "standby", "sh", DOCKER / "standby.sh", tmp_path / "daemon/backups/latest"
    )

    subprocess.run(["promtool", "check", "config", DOCKER / "prometheus.yml"], check=True)
    config = yaml.safe_load((DOCKER / "prometheus.yml").read_text())
    config["global"]["scrape_interval"] = "500ms"
    config["rule_files"] = [str(DOCKER / file) for file in config["rule_files"]]
    [job] = config["scrape_configs"]
    del job["dns_sd_configs"]
    job["static_configs"] = [{"targets": [f"127.0.0.1:{p.port}" for p in (daemon, replica)]}]
    (tmp_path / "prometheus.yml").write_text(yaml.safe_dump(config))
    flags = "--config.file=../prometheus.yml", "--web.listen-address=127.0.0.1:PORT"
    prometheus = start_service("prometheus", "prometheus", *flags, "--storage.tsdb.path=data")

    def has_data(query):
        query_string = urlencode({"query": query.replace("$__rate_interval", "1m")})
        status, text = fetch_url(f"{prometheus.url}/api/v1/query?{query_string}")
        results = json.loads(text)["data"]["result"] if status == 200 else []
        return any(result["value"][1] != "NaN" for result in results)

    dashboard = json.loads((DOCKER / "grafana/dashboards/ripplewalk.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    # An alert on a metric that is not exported would never fire.
    # Shard metrics are checked in tests/stream/cluster/.
    alert_metrics = set(
        re.findall(r"ripplewalk_(?!shard_)\w+", (DOCKER / "alerts.yml").read_text())
    )
    for query in [*queries, *alert_metrics]:
        daemon.wait_until(lambda query=query: has_data(query), query)
    assert feeder.popen.poll() is None, feeder.log

    def get_space_id(process):
        return json.loads(process.get("/v1/status")[1])["space_id"]

    standby.wait_until(lambda: standby.get_metrics().get("ripplewalk_standby"), "standing by")
    assert get_space_id(standby) == get_space_id(replica.wait_until_ready()) == get_space_id(daemon)
