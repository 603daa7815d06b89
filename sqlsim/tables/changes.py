"""Decides whether the inputs of a table have changed. A refresh and `status` share this check."""

import json
from contextlib import suppress
from hashlib import sha256
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.engines import Backend, fingerprints
from sqlsim.errors import SqlsimError
from sqlsim.execution.stages import log_stage
from sqlsim.metrics import SimilarityConfig
from sqlsim.metrics.scoring import TIME_WINDOW_OPTIONS
from sqlsim.query.cte import Query
from sqlsim.tables import catalog
from sqlsim.tables.definition import TableDefinition
from sqlsim.tables.inputs import InputReader
from sqlsim.tables.jobs import RATINGS_INPUT, Job, NeighborsJob


class InputScan(NamedTuple):
    """The digest of each input by its name, and each entity's fingerprint if the job has any."""

    digests: dict[str, str]
    fingerprints: sa.Table | None = None


def scan_inputs(reader: InputReader, job: Job, inputs: dict[str, Query]) -> InputScan:
    """Hash the `inputs` of `job` in the user's database, with one aggregate scan for each."""
    digests, entity_fingerprints = {}, None
    for name, query in inputs.items():
        if name == RATINGS_INPUT and isinstance(job, NeighborsJob):
            rows = job.select_fingerprinted_rows()
            entity_fingerprints = reader.copy_fingerprints(rows)
            digest = fingerprints.compute_digest(
                reader.workspace.connection, sa.select(entity_fingerprints)
            )
            digests[name] = f"{digest} {fingerprints.describe_types(rows)} {job.source.duplicates}"
        else:
            digests[name] = reader.compute_digest(name, query)
    return InputScan(digests, entity_fingerprints)


def are_inputs_compatible(digests: dict[str, str], old_digests: dict[str, str]) -> bool:
    """Test whether two scans hashed the same inputs, with the same types and duplicate policy."""
    return digests.keys() == old_digests.keys() and all(
        digest.partition(" ")[2] == old_digests[name].partition(" ")[2]
        for name, digest in digests.items()
    )


def fetch_version_digest(backend: Backend, definition: TableDefinition) -> str | None:
    """Run the version query, and hash its rows with all else that the query cannot reflect.

    Return None if there is no such query, or if the time window moves with the clock.
    """
    options = definition.options.get("recipe", definition.options)
    has_moving_window = any(isinstance(options.get(name), str) for name in TIME_WINDOW_OPTIONS)
    if definition.version_query is None or has_moving_window:
        return None
    with log_stage("Check version"), backend.read() as connection:
        parts: list[object] = [repr(connection.execute(definition.version_query).all())]
    with suppress(SqlsimError):  # the metrics of records are not all in the registry
        scoring = SimilarityConfig.parse({"metric": options.get("metric")})
        if not scoring.metric.is_built_in:
            parts.append(scoring.canonical_definition)
    for entry in catalog.list_entries(backend) if definition.dependencies else ():
        if entry.name in definition.dependencies:
            has_digests = entry.state is not None and entry.state.table_digest is not None
            parts.append(entry.digest if has_digests else str(entry.refreshed_at))
    return sha256(json.dumps(parts).encode()).hexdigest()
