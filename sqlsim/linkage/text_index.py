"""Tf-idf vectors of trigrams and words, their cosine, and a search for similar records.

A vector is a list of integers. Each holds a token's hash in its high bits and its squared weight
in its low `WEIGHT_BITS`. A token has the same weight in every vector, so the dot product of two
vectors is the low bits of the sum of their intersection: exact, and independent of any order.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import sqlalchemy as sa

from sqlsim.execution.workspace import Workspace
from sqlsim.functions import Expression, double, ln, ratio, sqrt
from sqlsim.query.cte import CTEBuilder, Query
from sqlsim.records import tokens

WEIGHT_BITS = 24
WEIGHT_SCALE = 4  # of a squared idf, before it is rounded
NEIGHBOR_COUNT = 10
# A search reads about TARGET_POSTING_COUNT postings in all, within these limits for each record.
TARGET_POSTING_COUNT, MIN_POSTINGS_PER_RECORD, MAX_POSTINGS_PER_RECORD = 10_000_000, 60, 1000


def store_postings(
    workspace: Workspace, records: sa.Table, field_indexes: Iterable[int]
) -> sa.Table:
    """Store the distinct (record, field, token) of the given fields. A token is a 39-bit hash.

    The tokeniser gives the trigrams of a model number an `amount` above 1. Each whole unit of it
    becomes a token, so that "FS105" still shares the first unit with "FS 105".
    """
    ctes = CTEBuilder()
    field_pieces = (
        sa.select(
            records.c.record,
            sa.cast(index, sa.SmallInteger).label("field"),
            tokens.split_on_spaces(records.c[f"value_{index}"]).label("piece"),
        )
        for index in field_indexes
    )
    pieces = ctes.add_cte("pieces", sa.union_all(*field_pieces), materialized=True)
    distinct = ctes.add_cte(
        "distinct_pieces", sa.select(pieces.c.piece).distinct(), materialized=True
    )
    cut = tokens.build_tokens(ctes, distinct, "trigrams", is_ascii=False)
    unit = sa.func.unnest(sa.func.range(sa.cast(cut.c.amount, sa.Integer)))
    token = sa.cast(sa.func.hash(cut.c.token, unit).op(">>")(WEIGHT_BITS + 1), sa.BigInteger)
    hashed = ctes.add_cte(
        "hashed_tokens", sa.select(cut.c.piece, token.label("token")), materialized=True
    )
    postings = sa.select(pieces.c.record, pieces.c.field, hashed.c.token).distinct()
    return workspace.create_table_as(
        "postings", ctes.build_query(postings.where(pieces.c.piece == hashed.c.piece))
    )


@dataclass(frozen=True)
class TextIndex:
    """The inverted index of a reference table."""

    postings: sa.Table
    vocabulary: sa.Table  # (token, frequency), the number of records that have the token
    record_count: int

    def build_squared_idf(self) -> Expression:
        """An integer multiple of the square of scikit-learn's smoothed idf."""
        frequency = sa.func.coalesce(self.vocabulary.c.frequency, 0)
        idf = ln(ratio(double(1 + self.record_count), 1 + frequency)) + 1
        return sa.cast(idf * idf * WEIGHT_SCALE, sa.BigInteger)

    def select_vectors(self, postings: sa.Table, field_index: int) -> Query:
        """Select (record, vector, norm) for one field of `postings`."""
        weight = self.build_squared_idf()
        vector = sa.func.list(postings.c.token * 2**WEIGHT_BITS + weight).label("vector")
        return (
            sa.select(postings.c.record, vector, sqrt(sa.func.sum(weight)).label("norm"))
            .outerjoin_from(postings, self.vocabulary, self.vocabulary.c.token == postings.c.token)
            .where(postings.c.field == field_index)
            .group_by(postings.c.record)
        )

    def select_neighbors(self, ctes: CTEBuilder, postings: sa.Table) -> sa.FromClause:
        """Add a CTE of (left_record, right_record, weight) for records that share rare tokens.

        Each record of `postings` probes the index with its rarest tokens, until their posting
        lists reach a limit. The work is therefore linear in the number of records.
        """
        limit = TARGET_POSTING_COUNT // max(self.record_count, 1)
        limit = min(max(limit, MIN_POSTINGS_PER_RECORD), MAX_POSTINGS_PER_RECORD)
        vocabulary, frequency = self.vocabulary, self.vocabulary.c.frequency
        rare = sa.select(postings.c.record, vocabulary, self.build_squared_idf().label("weight"))
        rare = rare.where(postings.c.token == vocabulary.c.token, frequency <= limit)
        if postings is self.postings:
            rare = rare.where(frequency > 1)
        rare_tokens = ctes.add_cte("rare_tokens", rare.distinct()).c
        cost = sa.func.sum(rare_tokens.frequency).over(
            partition_by=rare_tokens.record, order_by=(rare_tokens.frequency, rare_tokens.token)
        )
        probes = ctes.add_cte("probes", sa.select(*rare_tokens, cost.label("cost"))).c
        pair = probes.record.label("left_record"), self.postings.c.record.label("right_record")
        return ctes.add_cte(
            "token_overlaps",
            sa.select(*pair, sa.cast(sa.func.sum(probes.weight), sa.BigInteger).label("weight"))
            .where(probes.token == self.postings.c.token, probes.cost <= limit)
            .group_by(probes.record, self.postings.c.record),
        )


def store_text_index(workspace: Workspace, postings: sa.Table, record_count: int) -> TextIndex:
    frequency = sa.func.count(postings.c.record.distinct()).label("frequency")
    vocabulary = sa.select(postings.c.token, frequency).group_by(postings.c.token)
    return TextIndex(postings, workspace.create_table_as("vocabulary", vocabulary), record_count)


def build_cosine(left: sa.FromClause, right: sa.FromClause, field_index: int) -> Expression:
    """The cosine of two rows that have `vector_i` and `norm_i`; 0 if either has no token."""
    vector, norm = f"vector_{field_index}", f"norm_{field_index}"
    total = sa.func.list_sum(sa.func.list_intersect(left.c[vector], right.c[vector]))
    dot_product = double(total.op("&")(2**WEIGHT_BITS - 1))
    return sa.func.coalesce(ratio(dot_product, left.c[norm] * right.c[norm]), 0.0)
