"""The closed sets of values that options accept.

This module imports no other, so that `sqlsim --help` can list the values without an engine.
"""

from typing import Literal

type ComputeMode = Literal["auto", "in-place"]
type DuplicatePolicy = Literal["last", "mean", "sum", "max", "error", "none"]
type FieldType = Literal["text", "name", "code", "date", "number", "category"]
type Layout = Literal["long", "wide", "baskets", "documents"]
type Method = Literal["average", "centered", "baseline", "sum"]
type Scale = Literal["standard", "range"]
type SideName = Literal["users", "items"]
type Tokens = Literal["trigrams", "words"]
type Unknown = Literal["error", "skip"]
type Weighting = Literal["binary", "log", "tfidf", "bm25"]
