-- Returns (id, neighbor_id, rank, score, overlap). Its variables, with their defaults:
--   id           whose neighbours to list [every entity's]
--   source       a table, view or Parquet file with user_id, item_id, rating [sqlsim_ratings]
--   side         'users' or 'items' ['users']
--   k            how many to keep [10]
--   min_overlap  the fewest shared features for a score [1]
--   duplicates   'last', 'mean', 'sum', 'max', 'error' or 'none' [by rated_at]
-- duckdb -readonly films.duckdb -c "SET VARIABLE id = 'Toby'" -f queries/neighbors/manhattan_distance.sql

-- manhattan_distance = Σ|d|
CREATE OR REPLACE TEMP MACRO _sqlsim_manhattan_distance(sum_gap) AS sum_gap;

-- Give a text id the binary collation, and leave an id of any other type unchanged.
CREATE OR REPLACE TEMP MACRO _sqlsim_to_exact_id(value) AS
  cast_to_type(
    value,
    replace_type(
      replace_type(cast_to_type(NULL, value), NULL::VARCHAR, NULL::BIT), NULL::BIT,
      NULL::VARCHAR COLLATE "binary"));
CREATE OR REPLACE TEMP MACRO _sqlsim_is_id(value) AS
  CASE
    WHEN typeof(value) = 'VARCHAR' THEN (value::TEXT COLLATE "binary") != ''
    ELSE value IS NOT NULL END;

-- The rows that have two ids and a finite rating.
CREATE OR REPLACE TEMP MACRO _sqlsim_select_valid_rows(
  source, entities, features, ratings, times) AS TABLE
FROM (
  SELECT _sqlsim_to_exact_id(entities) AS entity, _sqlsim_to_exact_id(features) AS feature,
    TRY_CAST(ratings AS DOUBLE) AS rating, times AS rated_at
  FROM query_table(source))
WHERE _sqlsim_is_id(entity) AND _sqlsim_is_id(feature) AND rating BETWEEN -1e150 AND 1e150;
CREATE OR REPLACE TEMP MACRO _sqlsim_net_sum(term) AS
  CASE
    WHEN abs(sum(term)) < sum(abs(term)) * CAST(count(*) + 8 AS DOUBLE) * 2.220446049250313e-16
      THEN 0.0
    ELSE sum(term) END;

-- One row for each pair. Under 'last', rows that share the latest time are averaged.
CREATE OR REPLACE TEMP MACRO _sqlsim_merge_duplicates(valid_rows, duplicates) AS TABLE
SELECT entity, feature, arg_max_nulls_last(rating, rated_at) AS rating, max(rated_at) AS rated_at
FROM (
  SELECT entity, feature,
    CASE duplicates
      WHEN 'sum' THEN _sqlsim_net_sum(rating)
      WHEN 'max' THEN max(rating)
      ELSE avg(rating) END AS rating, max(rated_at) AS rated_at
  FROM query_table(valid_rows)
  GROUP BY entity, feature, CASE WHEN duplicates = 'last' THEN rated_at END)
GROUP BY entity, feature;

-- The stored form of `id`, or all ids. Every query reads it, so it raises `error_message`.
CREATE OR REPLACE TEMP MACRO _sqlsim_resolve_ids(valid_rows, id, all_ids, error_message) AS TABLE
SELECT unnest(
  IF(
    message IS NULL AND (query_id IS NULL OR ids IS NOT NULL), ids,
    error(coalesce(message, format('Unknown id ''{}''. Check it, and the source.', query_id))))
) AS entity
FROM (SELECT id AS query_id, error_message AS message),
  LATERAL (
    SELECT list(DISTINCT entity) AS ids
    FROM query_table(valid_rows)
    WHERE all_ids
      OR entity = TRY(cast_to_type(query_id, entity))
        AND IF(
          typeof(query_id) = 'VARCHAR', lower(entity::TEXT) = lower(query_id::TEXT),
          TRY_CAST(entity AS DOUBLE) IS NOT DISTINCT FROM TRY_CAST(query_id AS DOUBLE)));

-- The error message for an invalid option or for duplicate rows, or NULL.
CREATE OR REPLACE TEMP MACRO _sqlsim_check_arguments(
  valid_rows, duplicates, k, min_overlap := 1, shrinkage := 0) AS
  CASE
    WHEN (k >= 1 AND k % 1 = 0) IS NOT true THEN 'Set k to a whole number, 1 or more.'
    WHEN (min_overlap >= 0 AND min_overlap % 1 = 0) IS NOT true
      THEN 'Set min_overlap to a whole number, 0 or more.'
    WHEN (shrinkage BETWEEN 0 AND 1e308) IS NOT true THEN 'Set shrinkage to 0 or more.'
    WHEN coalesce(duplicates, '') NOT IN ('last', 'mean', 'sum', 'max', 'error', 'none')
      THEN 'Set duplicates to one of: last, mean, sum, max, error, none.'
    WHEN EXISTS (
      SELECT entity
      FROM query_table(valid_rows)
      WHERE duplicates = 'error' OR duplicates = 'last' AND typeof(rated_at) = 'VARCHAR'
      GROUP BY entity, feature HAVING count(*) > 1)
      THEN IF(
        duplicates = 'last', 'rated_at is text, which cannot order repeats. Make it a TIMESTAMP.',
        'A pair of ids is repeated. Set duplicates to sum, mean, max, or last with rated_at.') END;

-- A formula's value within its range and after shrinkage, or NULL where there is none.
CREATE OR REPLACE TEMP MACRO _sqlsim_adjust_score(
  raw, n, min_overlap := 1, shrinkage := 0, low := '-inf', high := 'inf', noise := 0, lost := 0) AS
  CASE
    WHEN raw BETWEEN -1e308 AND 1e308 AND n >= min_overlap
      THEN least(
        greatest(CASE WHEN abs(raw) < noise THEN 0.0 ELSE raw END, low::DOUBLE), high::DOUBLE)
        * (CAST(n - lost AS DOUBLE) / nullif(CAST(n - lost AS DOUBLE) + shrinkage, 0)) END;

-- A score as it is compared, so that rounding errors never decide the order.
CREATE OR REPLACE TEMP MACRO _sqlsim_round_digits(score) AS
  floor(score * power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) + 0.5)
    / power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10));

-- The self-join: a row for each feature that two entities share. `is_triangular` halves it.
CREATE OR REPLACE TEMP MACRO _sqlsim_join_features(vectors, query_ids, is_triangular) AS TABLE
SELECT a.entity AS id, b.entity AS neighbor_id, a.feature, a.value AS x, b.value AS y
FROM query_table(vectors) AS b JOIN query_table(vectors) AS a ON a.feature = b.feature
WHERE a.entity IN (SELECT entity FROM query_table(query_ids))
  AND IF(is_triangular, coalesce(a.entity < b.entity, false), true);

-- The formula for each pair that shares a feature.
CREATE OR REPLACE TEMP MACRO _sqlsim_manhattan_distance_pairs(
  ratings, query_ids, is_triangular) AS TABLE
WITH _sqlsim_vectors AS NOT MATERIALIZED (
  SELECT entity, feature, rating AS value FROM query_table(ratings)),
_sqlsim_pair_sums AS (
  SELECT id, neighbor_id, count(*) AS overlap, sum(abs(x - y)) AS sum_gap
  FROM _sqlsim_join_features('_sqlsim_vectors', query_ids, is_triangular) GROUP BY neighbor_id, id)
SELECT id, neighbor_id, _sqlsim_manhattan_distance(sum_gap) AS raw, overlap FROM _sqlsim_pair_sums;

-- Each entity's top k: by sort_score, then larger overlap, then smaller id.
CREATE OR REPLACE TEMP MACRO _sqlsim_select_top_k(
  scores, query_ids, is_triangular, k, min_sort_score) AS TABLE
FROM (
  SELECT IF(is_reversed, neighbor_id, id) AS id, IF(is_reversed, id, neighbor_id) AS neighbor_id,
    row_number() OVER (
      PARTITION BY IF(is_reversed, neighbor_id, id)
      ORDER BY row(-sort_score, -overlap, IF(is_reversed, id, neighbor_id)) ASC) AS rank, score,
    overlap
  FROM unnest(IF(is_triangular, range(2), range(1))) AS directions(is_reversed), query_table(scores)
  WHERE id != neighbor_id AND sort_score >= coalesce(min_sort_score, -1e308))
WHERE rank <= k
UNION ALL SELECT entity AS id, entity AS neighbor_id, NULL, NULL, NULL
FROM query_table(query_ids) WHERE entity IS NULL ORDER BY id ASC, rank ASC;

SET VARIABLE _source = coalesce(getvariable('source'), 'sqlsim_ratings');
SET VARIABLE _side = coalesce(getvariable('side'), 'users');
SET VARIABLE _k = coalesce(getvariable('k'), 10);
SET VARIABLE _min_overlap = coalesce(getvariable('min_overlap'), 1);
SET VARIABLE _shrinkage = coalesce(getvariable('shrinkage'), 0);
SET VARIABLE _duplicates = coalesce(
  getvariable('duplicates'), IF(getvariable('_source') = 'sqlsim_ratings', 'none', 'last'));
WITH _sqlsim_source AS NOT MATERIALIZED (
  FROM query_table(getvariable('_source')) UNION ALL BY NAME SELECT NULL rated_at WHERE false),
_sqlsim_rows AS NOT MATERIALIZED (
  FROM _sqlsim_select_valid_rows(
    '_sqlsim_source', COLUMNS(IF(getvariable('_side') = 'items', 'item_id', 'user_id')),
    COLUMNS(IF(getvariable('_side') = 'items', 'user_id', 'item_id')), rating, rated_at)),
_sqlsim_merged AS MATERIALIZED (
  FROM _sqlsim_merge_duplicates('_sqlsim_rows', getvariable('_duplicates'))),
_sqlsim_ids AS (
  FROM _sqlsim_resolve_ids(
    '_sqlsim_rows', getvariable('id'), getvariable('id') IS NULL,
    CASE
      WHEN coalesce(getvariable('_side'), '') NOT IN ('users', 'items')
        THEN concat('Unknown side ''', getvariable('_side'), '''. Use users or items.')
      WHEN concat(
        getvariable('weighting'), getvariable('half_life'), getvariable('since'),
        getvariable('until'), getvariable('among'), getvariable('exclude')) != ''
        THEN 'Apply weights, times and filters in a view. They are no variables.'
      WHEN EXISTS (
        SELECT entity
        FROM _sqlsim_rows
        WHERE getvariable('duplicates') IS NULL AND getvariable('_duplicates') = 'last'
        GROUP BY entity, feature HAVING count(*) > greatest(count(DISTINCT rated_at), 1))
        AND EXISTS (
          FROM _sqlsim_rows
          WHERE rating != 1 AND getvariable('duplicates') IS NULL
            AND getvariable('_duplicates') = 'last')
        THEN 'No rated_at says which repeated row counts. Set duplicates to sum, mean or max.'
      WHEN getvariable('_source') = 'sqlsim_ratings'
        AND NOT EXISTS (FROM _sqlsim_rows WHERE rating != 1)
        THEN 'There are no ratings to compare. Use jaccard or cosine.'
      ELSE CASE
        WHEN getvariable('_shrinkage') != 0 THEN 'A distance takes no shrinkage. Use min_overlap.'
        ELSE _sqlsim_check_arguments(
          '_sqlsim_rows', getvariable('_duplicates'), getvariable('_k'),
          getvariable('_min_overlap'), getvariable('_shrinkage')) END END)),
_sqlsim_scores AS (
  SELECT *,
    _sqlsim_adjust_score(
      raw, overlap, getvariable('_min_overlap'), getvariable('_shrinkage'), low := 0) AS score,
    -_sqlsim_round_digits(score) AS sort_score
  FROM _sqlsim_manhattan_distance_pairs(
    CASE
      WHEN getvariable('_duplicates') IN ('none', 'error') THEN '_sqlsim_rows'
      ELSE '_sqlsim_merged' END, '_sqlsim_ids', getvariable('id') IS NULL))
FROM _sqlsim_select_top_k(
  '_sqlsim_scores', '_sqlsim_ids', getvariable('id') IS NULL, getvariable('_k'), NULL);
