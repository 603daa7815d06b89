PYTHON ?= python$(shell cat .python-version)
PEERS_PYTHON ?= python$(shell cat benchmarks/peers/.python-version)
BIN := .venv/bin
PEERS := benchmarks/peers/.venv
DBT := examples/dbt/.venv
PIP := -m pip install --quiet --upgrade --only-binary :all:

# Many tests start a new process, which would otherwise compile the whole package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all lint queries bench quality answers peers

demo: .venv/installed
	@$(BIN)/sqlsim neighbors examples/critics.csv --user Toby --metric pearson -k 3

test: lint $(DBT)/installed
	$(BIN)/pytest -n auto

# PostgreSQL and Spark. Run `make test` for the rest.
test-all: .venv/installed-servers
	tests/servers/install.sh
	$(BIN)/pytest tests/servers

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# Rewrites every generated file.
queries: .venv/installed-dev
	$(BIN)/python -m tools.generate

bench: .venv/installed-dev peers
	$(BIN)/python -m benchmarks $(ARGS)

quality: .venv/installed-dev peers
	$(BIN)/python -m benchmarks.quality $(ARGS)

# Rewrites the answers of Surprise and implicit that the tests compare with.
answers: peers
	$(PEERS)/bin/python -m benchmarks.peers.answers

peers: $(PEERS)/installed

.venv/pyvenv.cfg: .python-version
	$(PYTHON) -m venv --clear .venv

.venv/installed: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python $(PIP) --editable .
	@touch $@

.venv/installed-dev: pyproject.toml .venv/pyvenv.cfg
	$(BIN)/python $(PIP) --editable '.[dev]'
	@touch $@ .venv/installed

# PySpark is published as source only, but has nothing to compile.
.venv/installed-servers: .venv/installed-dev
	$(BIN)/python $(PIP) --no-binary pyspark --editable '.[postgres,spark]'
	@touch $@

$(PEERS)/installed: benchmarks/peers/requirements.txt benchmarks/peers/.python-version
	$(PEERS_PYTHON) -m venv --clear $(PEERS)
	$(PEERS)/bin/python $(PIP) --requirement $<
	@touch $@

# dbt pins old libraries, so it has an environment of its own. dbt 1.11, the latest that comes as
# wheels alone, starts on this Python only with a later mashumaro than it asks for.
$(DBT)/installed: examples/dbt/requirements.txt .python-version
	$(PYTHON) -m venv --clear $(DBT)
	$(DBT)/bin/python $(PIP) --requirement $<
	$(DBT)/bin/python $(PIP) --no-deps mashumaro
	@touch $@
