# What needs a Docker engine. .ci/run has the lint and the rest of the tests.
name: Apache Kafka

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-24.04
    timeout-minutes: 40
    steps:
      - uses: actions/checkout@v7
      - uses: actions/setup-python@v7
        with: {python-version-file: .python-version}
      - name: Install Prometheus, which some of these tests run
        run: sudo apt-get update -qq && sudo apt-get install -qq --no-install-recommends prometheus
      - run: make test-kafka ARGS=--require-programs

  compose:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    env:
      COMPOSE_FILE: docker/compose.yaml
      COMPOSE_PROFILES: scale
    steps:
      - uses: actions/checkout@v7
      - name: Start every service
        run: |
          RIPPLEWALK_HTTP_TOKEN=$(openssl rand -hex 16)
          export RIPPLEWALK_HTTP_TOKEN
          docker compose up --build --detach
      - name: Check the services, and a takeover
        shell: bash
        run: |
          # Waits up to ten minutes for the page at $1 to match the pattern $2.
          expect() {
            for _ in {1..120}; do
              page=$(curl --silent --max-time 5 "$1" || true)
              if grep -Eq "$2" <<<"$page"; then return; fi
              sleep 5
            done
            echo "$1 never matched $2. It last gave: $page"
            return 1
          }
          expect 127.0.0.1:9464/metrics '^ripplewalk_graph_edges [1-9]'
          expect 127.0.0.1:9465/metrics '^ripplewalk_replica_connected 1'
          expect 127.0.0.1:9466/metrics '^ripplewalk_standby 1'
          expect '127.0.0.1:9090/api/v1/query?query=sum(up)' ',"3"\]'
          expect 127.0.0.1:3000/api/search '/d/'
          docker compose kill daemon
          expect 127.0.0.1:9466/metrics '^ripplewalk_standby 0'
          curl --fail --retry 24 --retry-delay 5 127.0.0.1:9466/readyz
      - if: failure()
        run: docker compose logs --tail 200
