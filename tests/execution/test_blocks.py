"""Planned blocks cover every pair of tiles once, and fit in memory."""

import math
from collections import Counter
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from sqlsim.engines.planner_config import PlannerConfig
from sqlsim.execution.blocks import (
    TILE_SIZE,
    BlockCosts,
    Tile,
    plan_pair_blocks,
    plan_unsorted_blocks,
)

CONFIG = PlannerConfig()
JOIN_CARDINALITIES = st.lists(
    st.floats(2, 9).map(lambda exponent: int(10**exponent)), min_size=1, max_size=60
)


def create_tiles(join_cardinalities):
    return [
        Tile(index * TILE_SIZE, TILE_SIZE + cardinality // 100, cardinality)
        for index, cardinality in enumerate(join_cardinalities)
    ]


def get_tile_indexes(first_entity, last_entity):
    return range(first_entity // TILE_SIZE, last_entity // TILE_SIZE + 1)


@given(
    join_cardinalities=JOIN_CARDINALITIES,
    left_count=st.integers(1, 120),
    lane_word_count=st.sampled_from([0, 40]),
    needs_sort=st.booleans(),
    bidirectional=st.booleans(),
)
def test_pair_blocks_cover_each_pair_of_tiles_once(
    join_cardinalities, left_count, lane_word_count, needs_sort, bidirectional
):
    tiles = create_tiles(sorted(join_cardinalities, reverse=True))
    costs = BlockCosts(2, lane_word_count, 2, needs_sort, feature_count=1000, memory_bytes=math.inf)
    blocks = plan_pair_blocks(tiles[:left_count], tiles, costs, CONFIG, bidirectional=bidirectional)
    coverage = Counter()
    for block in blocks:
        left_indexes = get_tile_indexes(block.first, block.last)
        for x, y in product(left_indexes, get_tile_indexes(block.start, block.end)):
            is_mirrored = bidirectional and y not in left_indexes
            coverage.update([(x, y), (y, x)] if is_mirrored else [(x, y)])
    assert coverage == {
        (x, y): 1
        for x, y in product(range(len(tiles)), repeat=2)
        if x < left_count or (bidirectional and y < left_count)
    }


@given(join_cardinalities=JOIN_CARDINALITIES)
def test_unsorted_blocks_cover_each_left_tile_once(join_cardinalities):
    tiles = create_tiles(join_cardinalities)
    costs = BlockCosts(2, 40, 2, False, feature_count=1000, memory_bytes=math.inf)
    blocks = plan_unsorted_blocks(tiles, 1_000_000, 5000, costs, CONFIG)
    indexes = [index for block in blocks for index in get_tile_indexes(block.first, block.last)]
    assert indexes == list(range(len(tiles)))
    assert all(b.last - b.first + 1 == TILE_SIZE for b in blocks if b.grouping == "lanes")


def test_lanes_are_not_used_if_the_wide_rows_exceed_memory():
    tiles = [Tile(index * TILE_SIZE, 2_000_000, 10**9) for index in range(4)]

    def plan_groupings(memory_bytes):
        costs = BlockCosts(1, 50, 2, False, feature_count=150_000, memory_bytes=memory_bytes)
        blocks = plan_pair_blocks(tiles, tiles, costs, CONFIG, bidirectional=True)
        return {block.grouping for block in blocks}

    assert (plan_groupings(1e9), plan_groupings(1e8)) == ({"lanes"}, {"dense"})
