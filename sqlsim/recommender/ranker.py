"""The recommender cascade: a `Ranker` fills each user's list from one `Scorer` after another.

The same cascade serves one user in a live statement and many users in a workspace.
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.query.ranking import RankingConfig, build_sort_keys, select_top_k_per_entity
from sqlsim.recommender.aggregation import DOT_PRODUCT_METRIC, PAIR_COLUMNS, is_pair_absent


class Scorer(ABC):
    """A source of candidate items for some users."""

    @abstractmethod
    def select_candidates(
        self, ctes: CTEBuilder, ranking: RankingConfig, lists: sa.FromClause | None
    ) -> sa.FromClause:
        """Select (user_id, item_id, score, support) for items that the users may be offered.

        The candidates satisfy `among` and `exclude`, and are unrated unless `include_rated` is
        set. A scorer may omit those that cannot reach the top k, given the `lists` that earlier
        scorers produced. A scorer without scores adds a column `place` that orders its
        candidates from 1, and must be the last of its cascade.
        """

    def select_user_candidates(self, ctes: CTEBuilder, ranking: RankingConfig) -> Query:
        """Select (id, score, support), best first, where the scorer has a single user."""
        rows = self.select_candidates(ctes, ranking, None)
        query = sa.select(rows.c.item_id.label("id"), rows.c.score, rows.c.support)
        return query.order_by(
            *build_sort_keys(DOT_PRODUCT_METRIC, rows.c.score, rows.c.support, rows.c.item_id)
        )


@dataclass(frozen=True)
class Ranker:
    """Takes each scorer's candidates in turn, applies the rules of `ranking`, and cuts to k.

    `scorers` maps tiers to scorers in ascending order. A lower tier ranks first whatever its
    scores. With a `workspace`, the lists that a later scorer extends are stored there, indexed.
    """

    scorers: Mapping[int, Scorer]
    ranking: RankingConfig
    workspace: Workspace | None = None

    def select_lists(self, ctes: CTEBuilder) -> sa.FromClause:
        """Select (user_id, item_id, rank, score, support) for all users, in no order."""
        lists: sa.FromClause | None = None
        for tier in self.scorers:
            if self.workspace is None or tier == max(self.scorers):
                lists = ctes.add_cte(
                    "lists", self._extend_lists(ctes, lists, tier), materialized=True
                )
            else:
                tier_ctes = CTEBuilder()
                query = tier_ctes.build_query(self._extend_lists(tier_ctes, lists, tier))
                lists = self.workspace.create_table_as("lists", query, PAIR_COLUMNS)
        assert lists is not None
        return lists

    def select_user_list(self, ctes: CTEBuilder) -> Query:
        """Select (id, score, support, tier), best first, where the scorers have a single user."""
        (tier, scorer), *fallback_scorers = self.scorers.items()
        if not (fallback_scorers or self.ranking.has_rules):  # LIMIT is cheaper than a window
            query = scorer.select_user_candidates(ctes, self.ranking).limit(self.ranking.k)
            return query.add_columns(sa.literal(tier).label("tier"))
        lists = self.select_lists(ctes)
        columns = lists.c.item_id.label("id"), lists.c.score, lists.c.support
        return sa.select(*columns, _build_tier(lists, tier)).order_by(lists.c.rank)

    def _extend_lists(self, ctes: CTEBuilder, lists: sa.FromClause | None, tier: int) -> Query:
        """Select each user's top k of `lists` and the new candidates of the scorer at `tier`."""
        candidates = self.scorers[tier].select_candidates(ctes, self.ranking, lists)
        if lists is not None:
            new_rows = _select_with_tier(candidates, tier).where(is_pair_absent(candidates, lists))
            old_rows = _select_with_tier(lists, min(self.scorers))
            candidates = ctes.add_cte("merged", sa.union_all(old_rows, new_rows))
        elif "place" in candidates.c:
            candidates = ctes.add_cte("tiered", _select_with_tier(candidates, tier))
        return select_top_items(ctes, candidates, self.ranking)


def select_top_items(ctes: CTEBuilder, candidates: sa.FromClause, ranking: RankingConfig) -> Query:
    """Select (user_id, item_id, rank, score, support): each user's top k, in no order."""
    return select_top_k_per_entity(
        ctes, candidates, DOT_PRODUCT_METRIC, ranking, column_names=(*PAIR_COLUMNS, "support")
    )


def _select_with_tier(rows: sa.FromClause, tier: int) -> Query:
    """Select (user_id, item_id, score, support, tier). Rows that have a tier keep it."""
    return sa.select(*rows.c[*PAIR_COLUMNS, "score", "support"], _build_tier(rows, tier))


def _build_tier(rows: sa.FromClause, tier: int) -> Expression:
    """Build the tier column. Each `place` gets a tier of its own, since it has no score."""
    if "tier" in rows.c:
        return rows.c.tier
    if "place" in rows.c:
        return (rows.c.place + (tier - 1)).label("tier")
    return sa.cast(tier, sa.BigInteger).label("tier")
