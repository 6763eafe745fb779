# Each target installs what it needs into VENV, which uses the Python of .python-version.
VENV ?= .venv
# Some shells do not expand a tilde in an argument such as VENV=~/env.
override VENV := $(patsubst ~/%,$(HOME)/%,$(VENV))
BIN := $(VENV)/bin
# A version or a path. uv selects an installed interpreter, or downloads one if none matches.
PYTHON ?= $(shell cat .python-version)
UV := $(or $(shell command -v uv),.uv/bin/uv)
# A separate project, so that removing its volumes does not affect those of `docker compose up`.
TEST_COMPOSE := docker compose -f docker/compose.yaml -p ripplewalk-test
# Precedes a command that deletes the content of VENV.
REQUIRE_ENVIRONMENT = @test -f $(VENV)/pyvenv.cfg || test -z "$$(ls -A $(VENV) 2>/dev/null)" || \
	{ echo "VENV=$(VENV) is neither empty nor a virtual environment" >&2; exit 1; }

.PHONY: venv demo test test-fast test-kafka lint settings feast peers clean

venv: $(VENV)/.python-version

demo: $(VENV)/.has-demo
	$(BIN)/ripplewalk demo $(ARGS)

# Many tests wait for a server, so three workers are faster than two even on two cores.
test: $(VENV)/.has-test
	$(BIN)/pytest -n 3 --dist worksteal $(ARGS)

test-fast: $(VENV)/.has-test
	$(BIN)/pytest -m fast -n 2 --dist worksteal $(ARGS)

# The tests that can use a real cluster, against the compose file's Apache Kafka on port 9092.
test-kafka: $(VENV)/.has-test
	trap '$(TEST_COMPOSE) down --volumes' EXIT; trap 'exit 130' INT TERM; \
	$(TEST_COMPOSE) up --wait kafka && \
	TEST_KAFKA_BROKERS=127.0.0.1:9092 $(BIN)/pytest -m cluster -n auto --maxprocesses 4 $(ARGS)

lint: $(VENV)/.has-test $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Rewrites config.yaml and docs/settings.md from the declared settings.
settings: $(VENV)/.has-demo
	$(BIN)/python -m tests.support.settings_reference

# Feast pins versions of libraries that ripplewalk also uses, so it has a separate environment.
feast: $(VENV)/.python-version | $(UV)
	$(UV) venv --quiet --allow-existing --python $(BIN)/python $(VENV)/feast
	$(UV) pip install --quiet --python $(VENV)/feast/bin/python 'feast==0.69.*'

# The benchmarks' peers. gensim does not compile on Python 3.14, and pycleora crashes there.
peers: $(VENV)/.has-test $(VENV)/.has-benchmarks | $(UV)
	$(UV) venv --quiet --allow-existing --python 3.11 .peers
	$(UV) pip install --quiet --python .peers/bin/python --requirements benchmarks/peers.txt

clean:
	$(REQUIRE_ENVIRONMENT)
	rm -rf $(VENV) .peers .uv dist .hypothesis .mypy_cache .pytest_cache .ruff_cache

# Runs outside the checkout: pyenv also reads .python-version, and fails if it lacks that version.
.uv/bin/uv:
	cd / && python3 -m venv '$(CURDIR)/.uv'
	.uv/bin/pip install --quiet --disable-pip-version-check uv

# --clear replaces an environment that another Python version created.
$(VENV)/.python-version: .python-version | $(UV)
	$(REQUIRE_ENVIRONMENT)
	$(UV) venv --quiet --clear --seed --python '$(PYTHON)' $(VENV)
	@$(BIN)/python --version | grep -qF " $$(cat $<)." || \
		{ echo "PYTHON=$(PYTHON) is not Python $$(cat $<)" >&2; exit 1; }
	@cp $< $@

$(VENV)/.has-%: pyproject.toml $(VENV)/.python-version | $(UV)
	@echo 'Installing the $* dependencies into $(VENV)'
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --editable '.[$*]'
	@touch $@
