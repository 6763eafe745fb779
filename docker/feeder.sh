#!/bin/sh
# Streams a generated graph with eight communities, for about 17 minutes.
set -eu
edges=$(mktemp -d)/edges.tsv
python - "$edges" <<'END'
import sys
from pathlib import Path

from ripplewalk.stream.demo.block_model import generate_block_model

graph = generate_block_model(20_000, 300_000, 8, exponent=2.5)
graph.reorder_edges("arrival").write_tsv(Path(sys.argv[1]))
END
exec ripplewalk feed "$edges" --rate 300 "$@"
