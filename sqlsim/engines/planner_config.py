"""The cost constants by which the executor, the planner and the recommender choose their plans."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class PlannerConfig:
    """Cost constants, none of which changes a result.

    They are not options of `connect`. A test overrides them to reach a plan with a small input.
    Costs are in joined rows, which are the rows of the self-join on feature.
    """

    # The executor.
    snapshot_startup_rows: int = 50_000  # starting a private DuckDB, in rows that SQLite joins
    max_live_ids: int = 300  # up to this many ids, one live statement beats a snapshot

    # The choice of a plan.
    max_single_statement_rows: int = 400_000  # up to this join size, encoding ids does not pay
    min_optimized_join_rows: int = 1_000_000  # from which packing, lanes and arrays pay
    min_warning_join_rows: float = 1e9  # these take ten seconds at best, and often minutes

    # The size and grouping of blocks.
    max_dense_slots: int = 2**20  # groups times sums, in a block that addresses groups directly
    max_sparse_groups: int = 1_000_000  # in a block that hashes its groups
    min_dense_rows_per_slot: float = 1  # from which direct addressing beats hashing
    lane_words_per_row: float = 6  # words of a wide row that are summed per joined row's time

    # The prefix filter.
    prefix_min_join_rows: int = 5_000_000  # below which computing the prefixes does not pay
    prefix_min_cosine: float = 0.3  # below which a prefix is nearly the whole vector
    prefix_row_cost: float = 10  # of one row of the prefix join

    # An incremental refresh, by the changed entities' share of all ratings.
    max_incremental_share: float = 0.25  # beyond which a rebuild is cheaper
    max_selective_read_share: float = 0.02  # beyond which their features cover most ratings

    # One-to-one matching.
    matching_min_refetch_k: int = 16  # candidates for each left class after the first round
    matching_max_round_pairs: int = 500_000  # beyond which k grows only after a fruitless round

    # The upper bound of a live recommendation.
    upper_bound_min_history_length: int = 10  # with fewer ratings, scoring all items is cheap
    upper_bound_min_join_rows: int = 400_000  # below which a second statement does not pay
    upper_bound_candidates_per_rank: int = 10  # enough for nine users in ten

    # Threshold pruning of recommendations for many users.
    pruning_min_contributions: int = 30_000_000  # below which its statements do not pay
    pruning_head_items_per_rank: int = 25  # items that are scored first, for each rank

    # Tuning.
    max_shared_pairs: int = 100_000_000  # whose sums are worth storing for several formulas
