"""Runs the code blocks of docs/guide.md, with only the addresses changed."""

import re
import subprocess
import sys
from pathlib import Path

from tests.support.processes import TIMEOUT_SECONDS, find_free_port

GUIDE = Path(__file__).parents[1] / "docs" / "guide.md"


def test_guide_code_blocks_produce_recommendations(ripplewalk, admin_broker, tmp_path):
    port = find_free_port()
    text = GUIDE.read_text().replace("localhost:9092", admin_broker.brokers[0])
    text = text.replace("localhost:9464", f"127.0.0.1:{port}")
    text = re.sub(r'(?<=["\[])purchases(?=["\]])', admin_broker.topic, text)
    produce, config, command, recommend = re.findall(r"```\w+\n(.*?)```", text, re.DOTALL)

    def run_python(code):
        return subprocess.check_output(
            [sys.executable, "-c", code], text=True, timeout=TIMEOUT_SECONDS, cwd=tmp_path
        )

    run_python(produce)
    (tmp_path / "config.yaml").write_text(config)
    settings = {"http.port": port, "kafka.group": admin_broker.group}
    daemon = ripplewalk.start(*command.split()[1:], settings=settings).wait_until_trained(20_000)

    output = run_python(recommend)
    user, visitor, scores = output.splitlines()
    neighbours = daemon.get("/v1/neighbours?id=user:7")[1]
    assert len(items := user.split()[2:]) == 5
    assert not any(f'"item:{item}"' in neighbours for item in items)
    assert sum(item.startswith("3-") for item in visitor.split()[1:]) >= 4
    ranker, popularity = map(int, re.findall(r"(\d+)%", scores))
    assert ranker > 2.5 * popularity > 0
