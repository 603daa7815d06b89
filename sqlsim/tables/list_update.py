"""The incremental refresh of a table of neighbours, which reads only what the changes affect.

A pair of unchanged entities keeps its score, so only the changed entities are joined with all. That
yields their own lists, and their new scores in the other lists. Another list is *affected* if it
holds a changed entity, or if one now reaches its runner-up. Only those are read and merged.

A merged list is *incomplete* if it now ends at or below its runner-up, because a pair that it used
to omit may belong in it. Only those lists are computed again from the ratings.
"""

from functools import partial
from typing import Any, NamedTuple

import sqlalchemy as sa

from sqlsim.execution.scores import compute_entity_scores
from sqlsim.execution.snapshot import (
    SnapshotTables,
    build_ratings_query,
    build_snapshot_source,
)
from sqlsim.execution.top_k import prepare_vectors
from sqlsim.functions import bytewise
from sqlsim.query.cte import CTEBuilder, Query, select_with_columns
from sqlsim.query.ranking import (
    RankingConfig,
    build_score_predicate,
    filter_by_kth_score,
    select_top_k_per_entity,
)
from sqlsim.query.source import ITEMS, collate_id
from sqlsim.tables import entity_state
from sqlsim.tables.entity_state import RUNNER_UP_COLUMNS, build_sort_score
from sqlsim.tables.inputs import InputReader, fetch_listable_ids, is_listed, select_listed_ids
from sqlsim.tables.item_writer import select_sort_keys_by_count
from sqlsim.tables.jobs import RATINGS_INPUT, JobResult, NeighborsJob
from sqlsim.tables.writer import TableWrite, select_differing_ids

PAIR_COLUMNS = ("id", "neighbor_id", "score", "overlap")


class EntitySet(NamedTuple):
    """Some entities, with the share of all ratings that is theirs."""

    query: Query
    ids: list[Any]
    rating_share: float


class ListUpdate:
    """Compares the `fingerprints` of a scan with the stored states of the table `name`."""

    def __init__(
        self,
        reader: InputReader,
        job: NeighborsJob,
        name: str,
        table: sa.Table,
        fingerprints: sa.FromClause,
    ) -> None:
        self._reader, self._workspace = reader, reader.workspace
        self._job, self._table = job, table
        self._config = reader.workspace.planner_config
        stored_states = reader.copy_rows("entity_states", entity_state.select_stored_states(name))
        self._entities = self._workspace.store_stage(
            "Compare fingerprints",
            "entities",
            entity_state.compare_states(fingerprints, stored_states, job.scoring.metric),
        )
        self.changed = self._fetch_entity_set(self._entities.c.is_changed)

    @property
    def can_read_selectively(self) -> bool:
        """Whether reading only the features of the changed entities beats copying all ratings."""
        if self.changed is None or self._job.needs_all_ratings:
            return False
        return self.changed.rating_share <= self._config.max_selective_read_share

    def compute_write(self, copies: SnapshotTables) -> TableWrite | None:
        """Compute the lists and states that differ, or return None if a rebuild is cheaper.

        If `copies` lacks the ratings, they are read selectively, which needs the reader's snapshot.
        None then means only that too many are needed for that.
        """
        changed, workspace, entities = self.changed, self._workspace, self._entities
        assert changed is not None
        ratings, vectors = self._read_vectors(changed, copies)
        summaries = self._compute_summaries(ratings, vectors, changed)
        totals_query = entity_state.select_parsed_totals(summaries, self._job.scoring)
        totals = workspace.create_table_as("totals", totals_query)
        candidates = self._compute_candidates(vectors, totals, changed, copies)
        old_lists = self._copy_affected_lists(candidates, changed)
        if old_lists is None:
            return None
        unchanged_pairs = sa.select(*old_lists.c[PAIR_COLUMNS]).where(
            old_lists.c.id.not_in(changed.query), old_lists.c.neighbor_id.not_in(changed.query)
        )
        merged_pairs = sa.union_all(sa.select(candidates), unchanged_pairs).subquery()
        ranked = workspace.store_stage("Merge lists", "ranked", self._rank_pairs(merged_pairs))

        incomplete_ids = workspace.create_table_as(
            "incomplete_ids", self._select_incomplete_ids(old_lists, ranked)
        )
        incomplete = self._fetch_entity_set(entities.c.id.in_(sa.select(incomplete_ids)))
        if incomplete is None:
            return None
        if incomplete.ids:
            is_selective = RATINGS_INPUT not in copies
            if is_selective and incomplete.rating_share > self._config.max_selective_read_share:
                return None
            _, vectors = self._read_vectors(incomplete, copies, vectors)
            self._recompute_lists(ranked, vectors, totals, incomplete, copies)
        return self._build_write(old_lists, ranked, summaries, incomplete, copies)

    def _fetch_entity_set(self, condition: sa.ColumnElement[bool]) -> EntitySet | None:
        """Fetch the entities that meet `condition`, or None if a rebuild is cheaper."""
        workspace, entities = self._workspace, self._entities
        size = sa.func.coalesce(entities.c.row_count, entities.c.rating_count)
        sizes = sa.select(sa.func.sum(size).filter(condition), sa.func.sum(entities.c.row_count))
        selected_size, total_size = workspace.fetch_first_row(sizes)
        if not total_size or (selected_size or 0) > self._config.max_incremental_share * total_size:
            return None
        query = sa.select(entities.c.id).where(condition).correlate(None)
        ids = fetch_listable_ids(workspace, query)
        return None if ids is None else EntitySet(query, ids, (selected_size or 0) / total_size)

    def _read_vectors(
        self, selected: EntitySet, copies: SnapshotTables, vectors: sa.FromClause | None = None
    ) -> tuple[sa.FromClause, sa.FromClause]:
        """Return ratings and vectors that include every feature of the `selected` entities.

        `vectors` is the result of an earlier call, which is reused if `copies` has all ratings.
        """
        job, workspace = self._job, self._workspace
        if (ratings := copies.get(RATINGS_INPUT)) is None:
            entity, feature = job.axis.get_columns(job.select_raw_ratings().subquery())
            features = sa.select(feature).where(is_listed(entity, selected.ids))
            rows = job.select_raw_ratings().subquery()
            query = sa.select(rows).where(rows.c[job.axis.feature].in_(features))
            source = build_snapshot_source(job.source, self._reader.copy_rows("ratings", query))
            ratings, vectors = source.relation, None
            if source.duplicates not in ("none", "error"):
                query = build_ratings_query(source, job.scoring)
                ratings = workspace.create_table_as("ratings", query)
        if vectors is None:
            vectors = prepare_vectors(workspace, ratings, job.axis, job.scoring)
        return ratings, vectors

    def _compute_summaries(
        self, ratings: sa.FromClause, vectors: sa.FromClause, changed: EntitySet
    ) -> sa.Table:
        """Store (id, rating_count, totals) for all entities, computing only the changed ones."""
        job, entities = self._job, self._entities
        computed = entity_state.select_vector_summaries(
            ratings, vectors, job.axis, job.scoring, changed.query
        )
        stored = sa.select(*entities.c["id", "rating_count", "totals"]).where(
            ~entities.c.is_changed
        )
        query = sa.select(sa.union_all(stored, computed).subquery())
        return self._workspace.create_table_as("summaries", query)

    def _compute_candidates(
        self,
        vectors: sa.FromClause,
        totals: sa.FromClause,
        changed: EntitySet,
        copies: SnapshotTables,
    ) -> sa.Table:
        """Store the pairs with a changed entity that can enter a list or become its runner-up."""
        entities, metric = self._entities, self._job.scoring.metric

        def select_candidates(ctes: CTEBuilder, scores: sa.FromClause) -> Query:
            sort_score = -scores.c.score if metric.distance else scores.c.score
            can_enter = sort_score >= entities.c.threshold
            query = sa.select(scores).join_from(scores, entities, entities.c.id == scores.c.id)
            entering = ctes.add_cte("entering_pairs", query.where(can_enter), materialized=False)
            return self._prune_pairs(ctes, entering, copies)

        return compute_entity_scores(
            self._workspace,
            vectors,
            self._job.scoring,
            changed.query,
            totals,
            bidirectional=True,
            select_rows=select_candidates,
        )

    def _prune_pairs(
        self, ctes: CTEBuilder, scores: sa.FromClause, copies: SnapshotTables
    ) -> Query:
        """Select the `scores` that pass the filters and may be among their list's best k + 1."""
        ranking, metric = self._job.bind_filters(copies), self._job.scoring.metric
        query = sa.select(*scores.c[PAIR_COLUMNS]).where(
            ranking.build_candidate_predicate(ctes, scores.c.neighbor_id),
            build_score_predicate(metric, scores.c.score, ranking.min_score),
        )
        allowed = ctes.add_cte("allowed_pairs", query, materialized=True)
        sort_score = -allowed.c.score if metric.distance else allowed.c.score
        return filter_by_kth_score(ctes, allowed, ["id"], sort_score, ranking.k + 1, metric.angular)

    def _rank_pairs(self, scores: sa.FromClause) -> Query:
        """Select each list of `scores`, down to its runner-up."""
        ctes, ranking = CTEBuilder(), RankingConfig(self._job.ranking.k + 1)
        query = select_top_k_per_entity(ctes, scores, self._job.scoring.metric, ranking)
        return ctes.build_query(query)

    def _copy_affected_lists(self, candidates: sa.Table, changed: EntitySet) -> sa.Table | None:
        """Copy the stored lists that hold a changed entity, belong to one, or have `candidates`."""
        table, holders = self._table, self._table.alias()
        query = sa.select(sa.union(sa.select(candidates.c.id), changed.query).subquery())
        if (ids := fetch_listable_ids(self._workspace, query)) is None:
            return None
        affected_ids = sa.union_all(
            sa.select(select_listed_ids(ids, table.c.id.type).subquery()),
            sa.select(holders.c.id).where(is_listed(holders.c.neighbor_id, changed.ids)),
        )
        query = sa.select(table).where(collate_id(table.c.id).in_(affected_ids))
        return self._reader.copy_rows("affected_lists", query)

    def _select_incomplete_ids(self, old_lists: sa.Table, ranked: sa.Table) -> Query:
        """Select the ids whose k-th row is now below the old one, and not above the runner-up."""
        entities, metric, k = self._entities, self._job.scoring.metric, self._job.ranking.k
        old_key, new_key = (
            (build_sort_score(rows.c.score, metric), rows.c.overlap) for rows in (old_lists, ranked)
        )
        wins_tie = bytewise(ranked.c.neighbor_id) <= bytewise(old_lists.c.neighbor_id)
        is_complete = (
            _is_greater(new_key, old_key)
            | (~_is_greater(old_key, new_key) & wins_tie)
            | _is_greater(new_key, entities.c[RUNNER_UP_COLUMNS])
        )
        return (
            sa.select(old_lists.c.id)
            .join_from(old_lists, entities, entities.c.id == old_lists.c.id)
            .outerjoin(ranked, (ranked.c.id == old_lists.c.id) & (ranked.c.rank == k))
            .where(old_lists.c.rank == k, ~entities.c.is_changed, entities.c.runner_up.is_not(None))
            .where(ranked.c.id.is_(None) | ~is_complete)
        )

    def _recompute_lists(
        self,
        ranked: sa.Table,
        vectors: sa.FromClause,
        totals: sa.FromClause,
        incomplete: EntitySet,
        copies: SnapshotTables,
    ) -> None:
        """Rank all the pairs of the `incomplete` entities, and replace their lists in `ranked`."""
        workspace, prune_pairs = self._workspace, partial(self._prune_pairs, copies=copies)
        scores = compute_entity_scores(
            workspace, vectors, self._job.scoring, incomplete.query, totals, select_rows=prune_pairs
        )
        workspace.connection.execute(sa.delete(ranked).where(ranked.c.id.in_(incomplete.query)))
        workspace.insert_from(ranked, self._rank_pairs(scores))

    def _build_write(
        self,
        old_lists: sa.Table,
        ranked: sa.Table,
        summaries: sa.Table,
        incomplete: EntitySet,
        copies: SnapshotTables,
    ) -> TableWrite | None:
        """Compare the `ranked` lists with `old_lists`, and collect all that must be written."""
        job, workspace, entities = self._job, self._workspace, self._entities
        new_lists = sa.select(ranked).where(ranked.c.rank <= job.ranking.k).subquery()
        list_ids = fetch_listable_ids(workspace, select_differing_ids(old_lists, new_lists))

        # A merged list keeps its old runner-up, unless it now omits a better pair.
        runners_up = entity_state.select_runners_up(
            ranked, job.scoring.metric, job.ranking.k
        ).subquery()
        is_recomputed = entities.c.is_changed | entities.c.id.in_(incomplete.query)
        is_raised = _is_greater(runners_up.c[RUNNER_UP_COLUMNS], entities.c[RUNNER_UP_COLUMNS])
        is_updated = runners_up.c.id.is_not(None) & sa.func.coalesce(is_raised, sa.true())
        updated_states = workspace.create_table_as(
            "updated_states",
            sa.select(entities.c.id, entities.c.fingerprint, *runners_up.c[RUNNER_UP_COLUMNS])
            .outerjoin_from(entities, runners_up, runners_up.c.id == entities.c.id)
            .where(is_recomputed | is_updated),
        )
        states = entity_state.join_states(updated_states, summaries, updated_states.alias())
        state_ids = workspace.fetch_rows(sa.select(sa.cast(updated_states.c.id, sa.Text)))
        if list_ids is None:
            return None

        is_recounted = summaries.c.rating_count.is_distinct_from(entities.c.rating_count)
        counts = sa.select(
            sa.func.count(summaries.c.totals),
            sa.func.count(summaries.c.totals).filter(entities.c.is_changed),
            sa.func.bool_or(is_recounted | entities.c.is_refiltered),
        ).outerjoin_from(entities, summaries, summaries.c.id == entities.c.id)
        entity_count, changed_count, has_new_order = workspace.fetch_first_row(counts)
        keeps_items = job.axis is ITEMS and not (has_new_order or job.needs_all_ratings)
        item_statistics, rating_scale = (
            (None, None) if keeps_items else self._compute_item_statistics(summaries, copies)
        )
        result = JobResult(
            new_lists,
            entity_count,
            fingerprints=states.subquery(),
            item_statistics=item_statistics,
            rating_scale=rating_scale,
        )
        recomputed_count = changed_count + len(incomplete.ids)
        return TableWrite(
            result, list_ids, [id for (id,) in state_ids], recomputed_count, keeps_items
        )

    def _compute_item_statistics(
        self, summaries: sa.Table, copies: SnapshotTables
    ) -> tuple[Query, list[float] | None]:
        """Like the job's method, but from counts where the statistics are only the popularity."""
        job, entities = self._job, self._entities
        if job.needs_all_ratings or (RATINGS_INPUT in copies and job.axis is not ITEMS):
            return job.compute_item_statistics(self._workspace, copies)
        if job.axis is ITEMS:
            is_allowed = (entities.c.fingerprint >= 0).label("is_allowed")
            query = sa.select(summaries.c.id, summaries.c.rating_count, is_allowed)
            counts = query.join_from(summaries, entities, entities.c.id == summaries.c.id)
            return select_sort_keys_by_count(counts.subquery()), None
        # A changed user's former ratings are not stored, so the database counts all items again.
        item_id = job.build_inputs()[RATINGS_INPUT].subquery().c.item_id
        count_query = sa.select(item_id.label("id"), sa.func.count().label("rating_count"))
        item_counts = self._reader.copy_rows("item_counts", count_query.group_by(item_id))
        allowed_items = select_with_columns(item_counts, is_allowed=sa.true())
        return select_sort_keys_by_count(allowed_items.subquery()), None


def _is_greater(left: Any, right: Any) -> sa.ColumnElement[bool]:
    """Compare two (sort score, overlap) keys. The result is NULL if either key is."""
    (left_score, left_overlap), (right_score, right_overlap) = left, right
    is_tie_won = (left_score == right_score) & (left_overlap > right_overlap)
    return sa.or_(left_score > right_score, is_tie_won)
