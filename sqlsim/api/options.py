"""The declaration of each keyword option: its type, its description and its command-line flag.

Values are validated by the configuration class that uses them. None selects an option's default,
unless its description says otherwise. `sqlsim --help` imports this module, so it must not import
SQLAlchemy.
"""

from collections.abc import Iterable, Mapping, Sequence
from datetime import date, timedelta
from typing import Annotated, Any, Literal, TypedDict

from sqlsim.api.declarations import Option
from sqlsim.choices import (
    ComputeMode,
    DuplicatePolicy,
    FieldType,
    Layout,
    Method,
    Scale,
    SideName,
    Tokens,
    Weighting,
)
lazy from sqlsim.query import attributes
lazy from sqlsim.results import result
lazy from sqlsim.sources import columns, inspection
lazy from sqlsim.tables import definition

# A TypedDict evaluates its annotations when it is defined. These aliases defer the imports.
type Attribute = attributes.Attribute
type ColumnChoice = columns.ColumnChoice
type FilePath = result.FilePath
type IdSet = attributes.IdSet
type TableReference = inspection.TableReference
type VersionQuery = definition.VersionQuery

type ColumnNames = str | Iterable[str] | None
type WeightedColumns = ColumnNames | Mapping[str, float]
type TypedColumns = ColumnNames | Mapping[str, FieldType | None]
type TimeBound = str | date | timedelta | float | None

# Options that unrelated TypedDicts share.
_ID_COLUMN = Option(
    "The id column of records or of labels. By default it is detected. `None` numbers records "
    "from 1.",
    "NAME",
    none_word="none",
    python_help="The default for records is the primary key, a conventional name or a pandas "
    "index.",
)
_INCLUDE_RATED = Option(
    "Also return items that the user has rated. Each such item counts as its own neighbour.",
    default=False,
)
_MIN_SCORE = Option("Return only pairs whose similarity is at least this value.")
_MAX_DISTANCE = Option(
    "Return only pairs whose distance is at most this value. Under gower, it is 1 - score."
)
_ID_SET_HELP = "It takes an iterable of ids, or a select() or text() of ids."


class ResourceOptions(TypedDict, total=False):
    memory_limit: Annotated[str | None, Option("DuckDB's memory limit, such as 4GB.", "SIZE")]
    threads: Annotated[int | None, Option("The number of threads that DuckDB uses.")]
    lock_timeout: Annotated[
        float, Option("Seconds to wait for a locked database.", "SECONDS", default=30)
    ]
    any_source: Annotated[
        bool,
        Option(
            "Allow using, replacing and dropping materialized tables that were defined on another "
            "source.",
            default=False,
        ),
    ]


class ColumnOptions[Column](TypedDict, total=False):
    user_column: Annotated[
        Column,
        Option(
            "The column of user ids. Conventional column names are detected.",
            "NAME",
            python_help="To `load` a file without a header, pass each column as a position from 1.",
        ),
    ]
    item_column: Annotated[Column, Option("The column of item ids.", "NAME")]
    rating_column: Annotated[
        Column,
        Option(
            "The column of ratings. `None` gives every row the rating 1.", "NAME", none_word="none"
        ),
    ]
    time_column: Annotated[
        Column,
        Option("The column of timestamps. `None` ignores timestamps.", "NAME", none_word="none"),
    ]
    duplicates: Annotated[
        DuplicatePolicy | None,
        Option(
            'How rows with the same user and item are merged. "none" asserts that there are no '
            "duplicates, as a unique key does.",
            "POLICY",
            default="last",
            python_help="`load` defaults to the policy passed to `connect`.",
        ),
    ]
    values: Annotated[
        Mapping[Any, float | None] | None,
        Option(
            "Map a word in the rating column to a number. `None` skips that word's rows.",
            "WORD=NUMBER",
            flag="--value",
            is_repeatable=True,
            none_word="none",
        ),
    ]


class ConnectOptions(ColumnOptions[ColumnChoice], ResourceOptions, total=False):
    table: Annotated[
        TableReference | None,
        Option(
            "An existing table or view to read in place. It is never written.",
            "NAME",
            accepts_query=True,
            python_help="It also takes a select() or text(). The default is the ratings that "
            "`load` has stored.",
        ),
    ]
    read_only: Annotated[bool, Option("Reject every write.", default=False)]


class ReaderOptions(TypedDict, total=False):
    encoding: Annotated[
        str | None, Option("The encoding of a text file that is not UTF-8.", "NAME")
    ]
    separator: Annotated[
        str | None,
        Option('The field separator, if it is not detected. The flag also takes "tab".', "TEXT"),
    ]
    header: Annotated[
        bool | None, Option("Whether the first row contains the column names.", "[BOOL]")
    ]
    sheet: Annotated[str | None, Option("The sheet to read from a workbook.", "NAME")]


class CellOptions(TypedDict, total=False):
    missing: Annotated[
        str | float | Iterable[str | float] | None,
        Option(
            "A cell value that marks a missing rating or value.",
            "VALUE",
            is_repeatable=True,
            python_help='It also takes a list. In records, NULL and markers such as "N/A" are '
            'missing by default; with "", only NULL and blank cells are.',
        ),
    ]
    decimal: Annotated[
        Literal[".", ","] | None,
        Option("The decimal separator, for a file in which 1,234 is ambiguous.", "MARK"),
    ]


class FileOptions(ReaderOptions, total=False):
    replace: Annotated[
        bool,
        Option(
            "First delete the stored ratings or, when loading labels, that side's labels.",
            default=False,
        ),
    ]


class LoadOptions(ColumnOptions[ColumnChoice | int], FileOptions, CellOptions, total=False):
    layout: Annotated[
        Layout | None,
        Option(
            'The layout of the data: "long" has one rating in each row, and "wide" is a matrix.',
            "NAME",
            default="long",
        ),
    ]
    time_format: Annotated[
        str | None, Option("The strptime pattern of the timestamps, such as %d/%m/%Y.", "PATTERN")
    ]
    rows: Annotated[SideName | None, Option("What the rows of a matrix represent.", "SIDE")]
    ignore: Annotated[
        str | int | Iterable[str | int] | None,
        Option(
            "A column of a matrix that contains no ratings.",
            "NAME",
            is_repeatable=True,
            python_help="It also takes a list.",
        ),
    ]


class LabelOptions(FileOptions, total=False):
    id_column: Annotated[ColumnChoice | int, _ID_COLUMN]
    label_column: Annotated[
        ColumnChoice | int,
        Option("The column of labels, by name or position. By default it is detected.", "NAME"),
    ]


class RemoveOptions(TypedDict, total=False):
    user: Annotated[
        object,
        Option(
            "Delete this user's ratings.",
            "ID",
            is_repeatable=True,
            python_help="It takes an id or a list of ids, as `item` does.",
        ),
    ]
    item: Annotated[
        object,
        Option(
            "Delete this item's ratings. With `user`, delete only that user's ratings of it.",
            "ID",
            is_repeatable=True,
        ),
    ]


class ScoringOptions(TypedDict, total=False):
    min_overlap: Annotated[
        int | None,
        Option("The minimum number of shared features for a pair to have a score.", default=1),
    ]
    shrinkage: Annotated[
        float | None,
        Option(
            "Multiply each similarity by overlap / (overlap + shrinkage). The default is 0, "
            "except for pearson_baseline and the default recommender."
        ),
    ]
    weighting: Annotated[
        Weighting | None, Option("Transform the values before comparing them.", "NAME")
    ]
    half_life: Annotated[
        float | str | timedelta | None,
        Option(
            "The half-life of a rating, such as 30d or 8w. Age counts from the newest rating.",
            "TIME",
            python_help="It also takes a number of days or a timedelta.",
        ),
    ]
    since: Annotated[
        TimeBound,
        Option(
            "Use only ratings at or after this time. A duration such as 90d counts back from now.",
            "DATE",
        ),
    ]
    until: Annotated[TimeBound, Option("Use only ratings before this time or duration.", "DATE")]
    max_frequency: Annotated[
        int | None,
        Option(
            "Ignore features that occur in more than this number of entities, such as items with "
            "more raters when comparing users.",
            "N",
        ),
    ]
    p: Annotated[float | None, Option("The exponent of minkowski_distance.")]
    alpha: Annotated[
        float | None, Option("The alpha parameter of asymmetric_cosine, rp3beta and tversky.")
    ]
    beta: Annotated[float | None, Option("The beta parameter of rp3beta and tversky.")]
    parameters: Annotated[
        Mapping[str, float] | None,
        Option(
            "Set a parameter of a custom metric by name.",
            "NAME=NUMBER",
            flag="--parameter",
            is_repeatable=True,
        ),
    ]


class FilterOptions(TypedDict, total=False):
    among: Annotated[
        IdSet | None,
        Option(
            "Return only these ids.",
            "ID",
            python_help=_ID_SET_HELP,
            is_repeatable=True,
            accepts_query=True,
        ),
    ]
    exclude: Annotated[
        IdSet | None,
        Option(
            "Never return these ids.",
            "ID",
            python_help=_ID_SET_HELP,
            is_repeatable=True,
            accepts_query=True,
        ),
    ]
    limit_per: Annotated[
        tuple[Attribute, int] | None,
        Option(
            "Return at most N results for each value of an attribute.",
            "TABLE.COLUMN N",
            python_help='It takes (attribute, N). An attribute is "table.column", a dict, or a '
            "select() or text() of (id, value).",
        ),
    ]


class RuleOptions(FilterOptions, total=False):
    same: Annotated[
        Attribute | None,
        Option("Return only neighbours whose attribute equals the query entity's.", "TABLE.COLUMN"),
    ]
    different: Annotated[
        Attribute | None,
        Option(
            "Return only neighbours whose attribute differs from the query entity's.",
            "TABLE.COLUMN",
        ),
    ]
    min_score: Annotated[float | None, _MIN_SCORE]
    max_distance: Annotated[float | None, _MAX_DISTANCE]


class NeighborOptions(ScoringOptions, RuleOptions, total=False):
    pass


class MatchResultOptions(TypedDict, total=False):
    within: Annotated[
        ColumnNames,
        Option(
            "Compare only records that have equal values in these columns.",
            "NAME",
            is_repeatable=True,
        ),
    ]
    unmatched: Annotated[bool, Option("Also return the rows that have no match.", default=False)]
    into: Annotated[str | None, Option("Write the result to a new table of this name.", "NAME")]


class LinkOptions(MatchResultOptions, total=False):
    min_score: Annotated[float | None, _MIN_SCORE]
    max_distance: Annotated[float | None, _MAX_DISTANCE]


class GroupOptions(ScoringOptions, LinkOptions, total=False):
    pass


class RightTableOptions(TypedDict, total=False):
    right_within: Annotated[
        ColumnNames,
        Option(
            "The right table's names for the `within` columns, if they differ.",
            "NAME",
            is_repeatable=True,
        ),
    ]


class ReviewOptions(TypedDict, total=False):
    columns: Annotated[
        ColumnNames,
        Option(
            "Show both rows of each pair: these columns, the compared ones and their similarities.",
            "NAME",
            flag="--keep",
            is_repeatable=True,
            python_help="They appear in tables, frames, `into` and `export`, not in the tuples.",
        ),
    ]


class MatchOptions(GroupOptions, RightTableOptions, ReviewOptions, total=False):
    pass


class RecordGroupOptions(GroupOptions, ReviewOptions, total=False):
    pass


class DeduplicateOptions(MatchResultOptions, ReviewOptions, total=False):
    min_probability: Annotated[
        float, Option("The least probability at which two rows match.", "NUMBER", default=0.5)
    ]
    labels: Annotated[
        Any,
        Option(
            "Pairs with the verdict yes or no, such as a reviewed export. They are always obeyed.",
            "FILE",
            python_help="It also takes a frame, a table, or tuples of (id, match_id, verdict).",
        ),
    ]
    model: Annotated[
        Any,
        Option(
            "A saved match model, to use in place of fitting one.",
            "FILE",
            python_help="It also takes a result's `model`.",
        ),
    ]


class LinkageOptions(DeduplicateOptions, RightTableOptions, total=False):
    one_to_one: Annotated[bool, Option("Use each row of either table at most once.")]


class FeatureOptions(TypedDict, total=False):
    text: Annotated[
        WeightedColumns,
        Option(
            "Compare records by these text columns.",
            "NAME[=WEIGHT]",
            flag="--text-column",
            is_repeatable=True,
            python_help="Like `categories` and `numbers`, it also takes `{column: weight}`.",
        ),
    ]
    categories: Annotated[
        WeightedColumns,
        Option(
            "Compare records by these categorical columns. A cell is a value or a list of values.",
            "NAME[=WEIGHT]",
            flag="--category-column",
            is_repeatable=True,
        ),
    ]
    numbers: Annotated[
        WeightedColumns,
        Option(
            "Compare records by these numeric columns.",
            "NAME[=WEIGHT]",
            flag="--number-column",
            is_repeatable=True,
        ),
    ]
    vector: Annotated[
        ColumnNames,
        Option(
            "Compare records by an array column, or by one column for each dimension. It is not "
            "scaled.",
            "NAME",
            flag="--vector-column",
            is_repeatable=True,
        ),
    ]
    fields: Annotated[
        TypedColumns,
        Option(
            "Compare records field by field, by these columns. A type is text, name, code, date, "
            "number or category, and is inferred if omitted. If no option names a column, every "
            "useful column except the id is a field.",
            "NAME[:TYPE]",
            flag="--field",
            is_repeatable=True,
            python_help="It takes a list of columns, or `{column: type or None}`.",
        ),
    ]
    weights: Annotated[
        Mapping[str, float] | None,
        Option(
            "Set the weight of a compared column.",
            "NAME=NUMBER",
            flag="--weight",
            is_repeatable=True,
        ),
    ]
    tokens: Annotated[Tokens | None, Option("How text is tokenized.", "NAME", default="trigrams")]
    scale: Annotated[
        Scale | None,
        Option(
            "How numeric columns are scaled. `None` disables scaling.",
            "NAME",
            default="standard",
            none_word="none",
        ),
    ]
    list_separator: Annotated[
        str | None,
        Option(
            'The separator that splits a category or vector cell into a list. "" disables '
            "splitting.",
            "TEXT",
        ),
    ]


class RecordOptions(FeatureOptions, ReaderOptions, CellOptions, total=False):
    id_column: Annotated[ColumnChoice | int, _ID_COLUMN]


class RefreshOptions(TypedDict, total=False):
    schedule: Annotated[
        str | None,
        Option(
            "When to refresh: a cron expression such as '0 3 * * *', or an alias such as @hourly.",
            "CRON",
        ),
    ]
    timezone: Annotated[
        str, Option("The time zone of `schedule`, such as Europe/Paris.", "ZONE", default="UTC")
    ]
    export: Annotated[
        FilePath | None,
        Option("A .parquet, .csv or .sqlite file to write after each refresh.", "FILE"),
    ]
    export_labels: Annotated[
        bool, Option("Include label columns in the `export` file.", default=False)
    ]
    compute: Annotated[
        ComputeMode,
        Option(
            'Where to compute: "auto" uses a private DuckDB database, and "in-place" the source '
            "database.",
            "WHERE",
            default="auto",
        ),
    ]
    version: Annotated[
        VersionQuery | None,
        Option(
            "A cheap query whose result changes whenever an input does. While it is unchanged, a "
            "refresh scans nothing.",
            "QUERY",
            flag="--version-sql",
        ),
    ]


class FitOptions(TypedDict, total=False):
    fit: Annotated[
        Literal["ridge"] | None,
        Option(
            "Replace the item similarities by regression weights. Each item is regressed on its "
            "nearest items by the metric, and the positive coefficients are kept.",
            "METHOD",
        ),
    ]
    candidate_count: Annotated[
        int | None,
        Option("The number of nearest items on which `fit` regresses each item.", default=50),
    ]
    regularization: Annotated[
        float | None, Option("The ridge penalty of `fit`, in numbers of users.", default=100)
    ]
    trend: Annotated[
        str | float | timedelta | None,
        Option(
            "Multiply each recommended item's score by the fraction of its users that are recent. "
            "The value is the half-life of a user's weight, such as 14d.",
            "TIME",
            python_help="It also takes a number of days or a timedelta.",
        ),
    ]
    trend_power: Annotated[
        float | None, Option("The exponent of the factor of `trend`.", default=1)
    ]


class MaterializeOptions(NeighborOptions, FitOptions, RefreshOptions, total=False):
    ids: Annotated[
        IdSet | None,
        Option(
            "Store the neighbours of only these ids, instead of all.",
            "ID",
            python_help=_ID_SET_HELP,
            flag="--id",
            is_repeatable=True,
        ),
    ]


class VotingOptions(ScoringOptions, total=False):
    method: Annotated[
        Method | None,
        Option(
            'How the contributions of the neighbours are aggregated. The default is "baseline" to '
            'predict and "sum" to recommend.',
            "NAME",
        ),
    ]
    neighbors: Annotated[
        int | None,
        Option(
            "The number of nearest neighbours that contribute. `None` sets no limit. The default "
            "is 40 to predict, and no limit to recommend.",
            "N|all",
            none_word="all",
        ),
    ]
    damping: Annotated[
        float | None,
        Option(
            "A constant added to the sum of the similarities in the denominator. To predict, the "
            "default is 0.1 unless `metric` or `method` is set."
        ),
    ]
    using: Annotated[
        str | Sequence[str] | None,
        Option(
            "A materialized table of neighbours, which determines `by` and `metric`. To "
            "recommend, pass several: each fills the lists that the previous ones leave short.",
            "NAME",
            is_repeatable=True,
        ),
    ]


class PredictOptions(VotingOptions, total=False):
    clip: Annotated[
        bool, Option("Clip predictions to the range of the stored ratings.", default=True)
    ]


class RecommendOptions(VotingOptions, FitOptions, FilterOptions, total=False):
    fill: Annotated[
        bool,
        Option("Fill a short list with the most rated items, which have no score.", default=True),
    ]
    include_rated: Annotated[bool, _INCLUDE_RATED]


class MaterializeRecommendationsOptions(RecommendOptions, RefreshOptions, total=False):
    pass


class EvaluateOptions(VotingOptions, FilterOptions, total=False):
    by: Annotated[
        SideName | None, Option("Whether the neighbours are users or items.", default="items")
    ]
    metric: Annotated[
        str | None, Option("The metric's name. `sqlsim metrics` lists the metrics.", "METRIC")
    ]
    split: Annotated[
        Literal["random", "kfold", "time", "user_time"] | None,
        Option(
            'How the test ratings are held out. The default is "random", but tune prefers "time" '
            "for recommendations if the ratings have times.",
            "KIND",
        ),
    ]
    cutoff: Annotated[
        TimeBound, Option("Hold out the ratings from this time on, such as 2024-03-31.", "TIME")
    ]
    test_size: Annotated[
        float | None,
        Option(
            'The fraction of ratings to hold out. For "user_time" it may be a count for each user.',
            "SHARE",
            default=0.2,
        ),
    ]
    folds: Annotated[int | None, Option('The number of folds of the "kfold" split.', default=5)]
    seed: Annotated[int | None, Option('The seed of the "random" and "kfold" splits.', default=0)]
    test: Annotated[
        object,
        Option(
            "Test ratings to use instead of a split.",
            "FILE",
            python_help="It takes anything that `load` takes, or another Database.",
        ),
    ]
    lists: Annotated[
        Mapping[str, object] | None,
        Option(
            "Another model's recommendations as (user, item, rank), to measure under a name. "
            "Train that model without the test ratings.",
            "NAME=FILE",
            python_help="It maps each name to anything that `load` takes.",
            is_repeatable=True,
        ),
    ]
    min_rating: Annotated[
        float | None,
        Option(
            "The lowest test rating that makes an item relevant. By default all test items are "
            "relevant."
        ),
    ]
    include_rated: Annotated[bool, _INCLUDE_RATED]
    only: Annotated[Literal["predict", "recommend"] | None, Option("Evaluate only this task.")]
