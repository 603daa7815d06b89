"""Partitions a join into blocks whose groups fit in memory, and preferably in the CPU cache.

Entities have dense integer indexes, so a block is a range of left entities against a range of right
entities. `plan_pair_blocks` may spread one entity's pairs over several blocks, because top-k lists
can be merged. `plan_row_blocks` keeps all the pairs of a left entity in one block.
"""

import math
import random
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, batched, groupby, takewhile
from typing import NamedTuple

import sqlalchemy as sa

from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.engines.writing import Grouping
from sqlsim.functions import Expression

# A tile is this many consecutive entities. With a slot for NULL, its indexes fill six bits exactly.
TILE_SIZE = 62
TILE_SLOTS = 64
MAX_ENTITY_INDEX = 2**31 - 1

MIN_SPARSE_GROUPS = 400_000  # in a smaller sparse block, DuckDB's planning outweighs the work
MIN_ROW_BLOCK_DENSITY = 0.25  # joined rows per slot of a dense row block, which reads groups twice
MIN_PARALLEL_BLOCKS = 8
MIN_PARALLEL_BLOCK_ROWS = 2_000_000  # joined rows
MAX_BUILD_SIDE_ROWS = 400_000  # a join's hash table stays in the cache up to about this size
MAX_SORTED_ROWS = 2_000_000  # joined rows in a block that sorts them for a window
UNSHUFFLED_BLOCKS = 2  # the most popular entities pair with nearly all others, and set thresholds
LANE_UNPACKING_WORDS = 4  # words that are summed in the time of extracting one sum from its lane
LANE_STARTUP_ROWS = 150_000  # wide rows that are summed in the time of planning one lanes block
LANE_WORD_BYTES = 32  # memory for each word of a tile's wide rows, which DuckDB cannot spill
ARRAY_BLOCK_TILES = (8, 32)  # left and right tiles of an array block, which has a million pairs


class Tile(NamedTuple):
    """The statistics of the `TILE_SIZE` entities from index `first`."""

    first: int
    row_count: int  # of their vectors
    join_cardinality: int  # the rows of joining them with all entities


class BlockCosts(NamedTuple):
    """The properties of the metric and the data that decide a block's size and grouping."""

    sum_count: int  # aggregates in each group
    lane_word_count: int  # words in a tile's wide row, or 0 if lanes do not apply
    lane_sum_count: int  # sums that each pair extracts from those words
    needs_sort: bool  # whether a window sorts the joined rows
    feature_count: int  # an upper bound on a tile's wide rows
    memory_bytes: float  # available to one worker


class Block(NamedTuple):
    """Left entities `first` to `last` against right entities `start` to `end`, all inclusive."""

    first: int
    last: int
    start: int
    end: int
    grouping: Grouping
    cost: float  # the estimated number of joined rows

    @property
    def range_parameters(self) -> dict[str, int]:
        """The values for the parameters of `is_in_block` and `is_in_right_range`."""
        return {"first": self.first, "last": self.last, "start": self.start, "end": self.end}


class CostEstimate(NamedTuple):
    """Upper bounds on the rows that a block holds in memory, and joins, for one left entity."""

    entity_index: int
    resident_rows: float
    joined_rows: float


def bind_block_bound(name: str) -> Expression:
    """Build the bound parameter for one key of `Block.range_parameters`."""
    return sa.bindparam(name, type_=sa.Integer)


def is_in_block(entity: Expression) -> sa.ColumnElement[bool]:
    """Test whether the index `entity` is in the block's left range."""
    return entity.between(bind_block_bound("first"), bind_block_bound("last"))


def is_in_right_range(entity: Expression) -> sa.ColumnElement[bool]:
    """Test whether the index `entity` is in the block's right range."""
    return entity.between(bind_block_bound("start"), bind_block_bound("end"))


def round_up_to_tile(index: int) -> int:
    """Round `index` up to a multiple of `TILE_SIZE`."""
    return -(-index // TILE_SIZE) * TILE_SIZE


def plan_row_blocks(
    estimates: Iterable[CostEstimate], right_count: int, capacity: int, config: PlannerConfig
) -> list[Block]:
    """Plan blocks of at most `capacity` resident rows, each against all `right_count` entities."""
    ordered = sorted(estimates)
    cumulative_rows = [0, *accumulate(estimate.resident_rows for estimate in ordered)]
    blocks = []
    for low, high in _split_range(cumulative_rows, 0, len(ordered), capacity):
        first, last = ordered[low].entity_index, ordered[high - 1].entity_index
        slot_count = (last - first + 1) * right_count
        cost = sum(estimate.joined_rows for estimate in ordered[low:high])
        is_dense = (
            MIN_ROW_BLOCK_DENSITY * slot_count <= cost and slot_count <= config.max_dense_slots
        )
        blocks.append(Block(first, last, 0, right_count, "dense" if is_dense else "sparse", cost))
    return blocks


def plan_parallel_row_blocks(
    estimates: Iterable[CostEstimate], right_count: int, config: PlannerConfig
) -> list[Block]:
    """Plan row blocks that fit in memory, and split a large join further to occupy all workers."""
    estimates = list(estimates)
    total_rows = sum(estimate.joined_rows for estimate in estimates)
    rows_per_block = max(total_rows / MIN_PARALLEL_BLOCKS, MIN_PARALLEL_BLOCK_ROWS)
    scale = config.max_sparse_groups / rows_per_block
    scaled_estimates = (
        CostEstimate(index, max(resident_rows, joined_rows * scale), joined_rows)
        for index, resident_rows, joined_rows in estimates
    )
    return plan_row_blocks(scaled_estimates, right_count, config.max_sparse_groups, config)


def plan_square_blocks(
    left: Sequence[CostEstimate], right: Sequence[CostEstimate], config: PlannerConfig
) -> list[Block]:
    """Plan roughly square blocks that pair each left entity with the right ones of higher index.

    A wide, flat block would scan many rows of `right` for each row that it joins.
    """
    total_rows = sum(estimate.joined_rows for estimate in left)
    capacity = int(math.sqrt(total_rows * config.max_sparse_groups))
    row_ranges = plan_row_blocks(left, MAX_ENTITY_INDEX, capacity, config)
    column_ranges = plan_row_blocks(right, MAX_ENTITY_INDEX, capacity, config)
    blocks = []
    for rows in row_ranges:
        for columns in column_ranges:
            if columns.last > rows.first:
                is_on_diagonal = columns.first <= rows.last
                cost = rows.cost * columns.cost / total_rows / (2 if is_on_diagonal else 1)
                blocks.append(
                    Block(rows.first, rows.last, columns.first, columns.last, "sparse", cost)
                )
    return blocks


def plan_array_blocks(
    left: Sequence[Tile], right: Sequence[Tile], *, bidirectional: bool
) -> list[Block]:
    """Plan equal blocks for dense vectors, whose pairs all cost the same."""
    height, width = ARRAY_BLOCK_TILES
    blocks = []
    for offset in range(0, len(left), height):
        left_tiles = left[offset : offset + height]
        for right_tiles in batched(right[offset if bidirectional else 0 :], width, strict=False):
            cost = left_tiles[0].row_count * len(left_tiles) * len(right_tiles) * TILE_SIZE
            blocks.append(_create_block(left_tiles, right_tiles, "sparse", cost))
    return _shuffle_blocks(blocks)


def plan_unsorted_blocks(
    left: Sequence[Tile],
    right_row_count: int,
    right_count: int,
    costs: BlockCosts,
    config: PlannerConfig,
) -> list[Block]:
    """Plan blocks of `left` tiles that each scan all the vectors of `right_count` entities."""
    group_count = TILE_SIZE * right_count
    capacity = max(config.max_sparse_groups, right_row_count)

    def should_use_lanes(tile: Tile) -> bool:
        joined_rows = tile.join_cardinality
        return _should_use_lanes(tile, joined_rows, right_row_count, group_count, costs, config)

    blocks = []
    for uses_lanes, run in groupby(left, should_use_lanes):
        tiles = list(run)
        cumulative_groups = [0, *accumulate(min(t.join_cardinality, group_count) for t in tiles)]
        max_length = 1 if uses_lanes else len(tiles)
        grouping: Grouping = "lanes" if uses_lanes else "sparse"
        for low, high in _split_range(cumulative_groups, 0, max_length, capacity):
            cost = sum(tile.join_cardinality for tile in tiles[low:high])
            blocks.append(Block(*_get_index_range(tiles[low:high]), 0, right_count, grouping, cost))
    return blocks


def plan_pair_blocks(
    left: Sequence[Tile],
    right: Sequence[Tile],
    costs: BlockCosts,
    config: PlannerConfig,
    *,
    bidirectional: bool,
) -> list[Block]:
    """Plan blocks that cover each pair of a `left` and a `right` tile exactly once.

    With `bidirectional`, `left` is a prefix of `right`, and each unordered pair is covered once.
    """
    if not right:
        return []
    total_rows = sum(tile.join_cardinality for tile in right)
    blocks = _generate_pair_blocks(left, right, total_rows, costs, config, bidirectional)
    if not (bidirectional and len(left) == len(right)):
        return _shuffle_blocks(list(blocks))
    # A block cuts only its left entities to their top k. A right entity relies on its threshold,
    # which a rare entity gets late. So in a full self-join, the rarer entity of a sparse pair is
    # on the left.
    head = list(takewhile(lambda block: block.grouping != "sparse", blocks))
    tail = [tile for tile in reversed(left) if not head or tile.first > head[-1].last]
    tail_blocks = _generate_pair_blocks(tail, tail, total_rows, costs, config, bidirectional)
    return [*_shuffle_blocks(head), *tail_blocks]


def _generate_pair_blocks(
    left: Sequence[Tile],
    right: Sequence[Tile],
    total_rows: int,
    costs: BlockCosts,
    config: PlannerConfig,
    bidirectional: bool,
) -> Iterator[Block]:
    """Yield blocks in the order of `left`. With `bidirectional`, each skips the earlier tiles.

    `total_rows` is the join cardinality of all tiles, which may be more than those of `right`.
    """
    cumulative_joined = [0, *accumulate(tile.join_cardinality for tile in right)]
    cumulative_rows = [0, *accumulate(tile.row_count for tile in right)]
    dense_capacity = config.max_dense_slots >> (costs.sum_count - 1).bit_length()
    # Each sparse block probes with all the right rows. If those are few, small blocks save memory.
    sparse_capacity = min(config.max_sparse_groups, max(MIN_SPARSE_GROUPS, cumulative_rows[-1]))
    offset = 0
    while offset < len(left):
        start = offset if bidirectional else 0
        width = len(right) - start
        fraction = (cumulative_joined[-1] - cumulative_joined[start]) / total_rows
        joined_rows = left[offset].join_cardinality * fraction
        right_row_count = cumulative_rows[-1] - cumulative_rows[start]
        group_count = TILE_SIZE * TILE_SIZE * width

        grouping: Grouping = "sparse"
        if _should_use_lanes(
            left[offset], joined_rows, right_row_count, group_count, costs, config
        ):
            grouping = "lanes"
        elif joined_rows >= config.min_dense_rows_per_slot * group_count:
            grouping = "dense"

        height = 1
        capacity = dense_capacity if grouping == "dense" else sparse_capacity
        while offset + height < len(left) and _can_share_block(
            left[offset : offset + 2 * height], fraction, width, grouping, capacity
        ):
            height *= 2
        tiles = left[offset : offset + height]
        join_cardinality = sum(tile.join_cardinality for tile in tiles)

        max_groups = 2 * config.max_sparse_groups
        if grouping == "dense":
            # A range of 2ⁿ − 2 indexes fills n bits.
            max_width = (dense_capacity // (TILE_SLOTS * height) - 2) // TILE_SIZE
        elif grouping == "lanes" or join_cardinality * fraction > max_groups:
            # A single sparse tile exceeds the capacity if, say, one user has rated every item.
            max_width = max_groups // (TILE_SIZE * TILE_SIZE * height)
        else:
            max_width = width
        max_joined = total_rows * (MAX_SORTED_ROWS / join_cardinality if costs.needs_sort else 1)
        for low, high in _split_range(cumulative_joined, start, max_width, max_joined):
            right_fraction = (cumulative_joined[high] - cumulative_joined[low]) / total_rows
            yield _create_block(tiles, right[low:high], grouping, join_cardinality * right_fraction)
        offset += height


def _should_use_lanes(
    tile: Tile,
    joined_rows: float,
    right_row_count: int,
    group_count: int,
    costs: BlockCosts,
    config: PlannerConfig,
) -> bool:
    """Test whether the wide rows of `tile` fit in memory and cost less than `joined_rows`."""
    wide_row_count = min(tile.row_count, costs.feature_count)
    wide_bytes = wide_row_count * costs.lane_word_count * LANE_WORD_BYTES
    summed_words = (costs.lane_word_count + 2) * (right_row_count + LANE_STARTUP_ROWS)
    unpacking_words = LANE_UNPACKING_WORDS * costs.lane_sum_count * group_count
    plain_words = config.lane_words_per_row * costs.sum_count * joined_rows
    return 0 < wide_bytes < costs.memory_bytes and summed_words + unpacking_words < plain_words


def _can_share_block(
    tiles: Sequence[Tile], fraction: float, width: int, grouping: Grouping, capacity: float
) -> bool:
    """Test whether `tiles` fit in one block against `width` tiles, a `fraction` of the join."""
    if grouping == "lanes" or sum(tile.row_count for tile in tiles) > MAX_BUILD_SIDE_ROWS:
        return False
    if grouping == "dense":
        # A wide right side is split anyway, and a taller block then scans it less often.
        is_wide = len(tiles) <= 4 and width >= 40 * len(tiles)
        return is_wide or len(tiles) * TILE_SLOTS * (width * TILE_SIZE + 2) <= capacity
    return sum(tile.join_cardinality for tile in tiles) * fraction <= capacity


def _shuffle_blocks(blocks: list[Block]) -> list[Block]:
    """Shuffle all but the first blocks, with a fixed seed.

    In popularity order each block would beat the previous one's candidates, so that the thresholds
    would prune little.
    """
    tail = blocks[UNSHUFFLED_BLOCKS:]
    return blocks[:UNSHUFFLED_BLOCKS] + random.Random(0).sample(tail, len(tail))


def _create_block(
    left: Sequence[Tile], right: Sequence[Tile], grouping: Grouping, cost: float
) -> Block:
    return Block(*_get_index_range(left), *_get_index_range(right), grouping, cost)


def _get_index_range(tiles: Sequence[Tile]) -> tuple[int, int]:
    """Return the lowest and the highest entity index of `tiles`."""
    return min(tiles).first, max(tiles).first + TILE_SIZE - 1


def _split_range(
    cumulative_sizes: Sequence[float], low: int, max_length: int, max_size: float
) -> Iterator[tuple[int, int]]:
    """Yield consecutive half-open ranges from `low`, within `max_length` and `max_size`.

    Each range has at least one element, even if that alone exceeds `max_size`.
    """
    element_count = len(cumulative_sizes) - 1
    while low < element_count:
        size_limit = bisect_right(cumulative_sizes, cumulative_sizes[low] + max_size) - 1
        high = max(low + 1, min(low + max_length, size_limit))
        yield low, high
        low = high
