-- Σ s·r by items, where s is stored
-- Returns (user_id, item_id, rank, score, support) for items that the user has not rated. A short
-- list is made up with the most rated items, which have no score and support 0. Its variables, with
-- their defaults:
--   id           the user
--   source       a table, view or Parquet file with user_id, item_id, rating [sqlsim_ratings]
--   k            how many to keep [10]
--   duplicates   'last', 'mean', 'sum', 'max', 'error' or 'none' [by rated_at]
--   lists        a materialized table of items' neighbours, or its Parquet file [similar_items]
--   distance     whether its scores are distances, where it has no stored definition
--   neighbors    how many neighbours of each rated item are scored [all]
-- duckdb -readonly films.duckdb -c "SET VARIABLE id = 'Toby'" -f queries/recommend/stored.sql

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

SET VARIABLE _source = coalesce(getvariable('source'), 'sqlsim_ratings');
SET VARIABLE _k = coalesce(getvariable('k'), 10);
SET VARIABLE _lists = coalesce(getvariable('lists'), 'similar_items');
SET VARIABLE _neighbors = coalesce(getvariable('neighbors'), 2147483647);
SET VARIABLE _sqlsim_tables = CASE
  WHEN EXISTS (
    FROM duckdb_columns()
    WHERE database_name = current_database() AND table_name = 'sqlsim_tables'
      AND column_name = 'definition')
    THEN 'sqlsim_tables'
  ELSE '_sqlsim_no_tables' END;
SET VARIABLE _sqlsim_trends = CASE
  WHEN EXISTS (
    FROM duckdb_columns()
    WHERE database_name = current_database() AND table_name = 'sqlsim_items'
      AND column_name = 'trend')
    THEN 'sqlsim_items'
  ELSE '_sqlsim_no_trends' END;
SET VARIABLE _sqlsim_items = CASE
  WHEN EXISTS (
    FROM duckdb_columns()
    WHERE database_name = current_database() AND table_name = 'sqlsim_items'
      AND column_name = 'place')
    THEN 'sqlsim_items'
  ELSE '_sqlsim_no_items' END;
SET VARIABLE _duplicates = coalesce(
  getvariable('duplicates'), IF(getvariable('_source') = 'sqlsim_ratings', 'none', 'last'));
WITH _sqlsim_lists AS NOT MATERIALIZED (
  SELECT id, neighbor_id, rank, score, overlap FROM query_table(getvariable('_lists'))),
_sqlsim_no_tables AS (SELECT NULL::TEXT AS name, NULL::TEXT AS definition),
_sqlsim_stored_tables AS (
  SELECT definition
  FROM query_table(getvariable('_sqlsim_tables')) AS metadata
  WHERE lower(name) = lower(getvariable('_lists'))),
_sqlsim_slope AS (
  SELECT later.score - first.score > 0 AS rises
  FROM _sqlsim_lists AS later, _sqlsim_lists AS first
  WHERE first.rank = 1 AND later.id = first.id
    AND abs(later.score - first.score) > abs(first.score) * 1e-07 + 1e-08
    AND coalesce(
      CAST((SELECT definition ->> '$.distance' AS anon_2 FROM _sqlsim_stored_tables) AS BOOLEAN),
      getvariable('distance')::BOOLEAN) IS NULL
  LIMIT 1),
_sqlsim_direction AS MATERIALIZED (
  SELECT coalesce(
    coalesce(
      CAST((SELECT definition ->> '$.distance' AS anon_2 FROM _sqlsim_stored_tables) AS BOOLEAN),
      getvariable('distance')::BOOLEAN), (FROM _sqlsim_slope),
    (SELECT definition ->> '$.options.metric' AS anon_3 FROM _sqlsim_stored_tables) IN (
      'euclidean_distance', 'manhattan_distance', 'chebyshev_distance', 'minkowski_distance')
  ) AS is_distance),
_sqlsim_similarities AS NOT MATERIALIZED (
  SELECT _sqlsim_to_exact_id(id) AS id, _sqlsim_to_exact_id(neighbor_id) AS neighbor_id, rank,
    CASE WHEN (FROM _sqlsim_direction) THEN 1 / nullif(1 + score, 0) ELSE score END AS score,
    overlap
  FROM _sqlsim_lists),
_sqlsim_no_trends AS (
  SELECT NULL::TEXT AS name, NULL::TEXT AS id, NULL::BIGINT AS place, NULL::DOUBLE AS trend),
_sqlsim_stored_trends AS (
  SELECT id, place, trend
  FROM query_table(getvariable('_sqlsim_trends')) AS metadata
  WHERE lower(name) = lower(getvariable('_lists'))),
_sqlsim_trend_items AS (FROM _sqlsim_stored_trends WHERE trend IS NOT NULL),
_sqlsim_no_items AS (SELECT NULL::TEXT AS name, NULL::TEXT AS id, NULL::BIGINT AS place),
_sqlsim_stored_items AS (
  SELECT id, place
  FROM query_table(getvariable('_sqlsim_items')) AS metadata
  WHERE lower(name) = lower(getvariable('_lists'))),
_sqlsim_source AS NOT MATERIALIZED (
  FROM query_table(getvariable('_source')) UNION ALL BY NAME SELECT NULL rated_at WHERE false),
_sqlsim_rows AS NOT MATERIALIZED (
  FROM _sqlsim_select_valid_rows('_sqlsim_source', user_id, item_id, rating, rated_at)),
_sqlsim_merged AS MATERIALIZED (
  FROM _sqlsim_merge_duplicates('_sqlsim_rows', getvariable('_duplicates'))),
_sqlsim_ids AS (
  FROM _sqlsim_resolve_ids(
    '_sqlsim_rows', getvariable('id'), false,
    CASE
      WHEN getvariable('id') IS NULL THEN 'Set the variable id.'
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
      WHEN (getvariable('_neighbors') >= 1 AND getvariable('_neighbors') % 1 = 0) IS NOT true
        THEN 'Set neighbors to a whole number, 1 or more.'
      WHEN (SELECT definition ->> '$.options.of' AS anon_7 FROM _sqlsim_stored_tables) = 'users'
        THEN 'Set lists to a table of items'' neighbours.'
      WHEN EXISTS (FROM _sqlsim_direction, _sqlsim_lists WHERE is_distance IS NULL AND rank = 1)
        THEN 'Nothing shows whether these scores are distances. Set distance to true or false.'
      WHEN coalesce(
        CAST(
          (
            SELECT definition ->> '$.options.trend_power' AS anon_8 FROM _sqlsim_stored_tables
          ) AS DOUBLE), 0) > 0
        AND (SELECT definition ->> '$.has_items' AS anon_9 FROM _sqlsim_stored_tables) = 'false'
        THEN 'The trend of this table is not stored for its type of ids. Use sqlsim recommend.'
      WHEN coalesce(
        CAST(
          (
            SELECT definition ->> '$.options.half_life' AS anon_10 FROM _sqlsim_stored_tables
          ) AS DOUBLE), 1e300) < 1e300
        AND EXISTS (
          FROM (
            SELECT *, count(*) / sum(count(*)) OVER () AS fraction
            FROM (
              SELECT CASE
                WHEN number % 1 = 0
                  AND regexp_full_match(
                    printf('%.0f', number),
                    '(19|20)\d\d((0[1-9]|1[0-2])(([0-2]\d|3[01])(([01]\d|2[0-3])([0-5]\d([0-5]\d(\d{3})?)?)?)?)?)?'
                  )
                  THEN 'a date or a year'
                WHEN number >= 10000 AND number < 70000
                  THEN 'a day number of a spreadsheet, or since 1970'
                WHEN number >= 350000 AND number < 620000 THEN 'a count of hours since 1970'
                WHEN number >= 2415020.5 AND number < 2488069.5 THEN 'a Julian day'
                WHEN number >= 21000000 AND number < 37000000 THEN 'a count of minutes since 1970'
                WHEN number >= 1.2e16 AND number < 1.45e16 THEN 'a count of microseconds since 1601'
                WHEN number >= 1.2e17 AND number < 1.45e17 THEN 'a Windows FILETIME'
                WHEN number >= 6.25e17 AND number < 6.5e17 THEN 'a count of .NET ticks'
              END AS encoding
              FROM (
                SELECT TRY_CAST(rated_at::TEXT AS DOUBLE) AS number
                FROM _sqlsim_rows WHERE rated_at IS NOT NULL LIMIT 1000)
              WHERE number > 0)
            GROUP BY encoding)
          WHERE encoding IS NOT NULL AND fraction >= 0.9)
        THEN 'rated_at holds numbers that are not Unix times. Make it a TIMESTAMP.'
      ELSE _sqlsim_check_arguments('_sqlsim_rows', getvariable('_duplicates'), getvariable('_k'))
    END)),
_sqlsim_ratings AS NOT MATERIALIZED (
  SELECT entity AS user_id, feature AS item_id, rating,
    coalesce(
      CASE
        WHEN abs(TRY_CAST(rated_at::VARCHAR AS DOUBLE)) < 1e11
          THEN TRY_CAST(rated_at::VARCHAR AS DOUBLE)
        WHEN abs(TRY_CAST(rated_at::VARCHAR AS DOUBLE)) >= 1e17
          THEN TRY_CAST(rated_at::VARCHAR AS DOUBLE) / 1e9
        WHEN abs(TRY_CAST(rated_at::VARCHAR AS DOUBLE)) >= 1e14
          THEN TRY_CAST(rated_at::VARCHAR AS DOUBLE) / 1e6
        WHEN abs(TRY_CAST(rated_at::VARCHAR AS DOUBLE)) >= 1e11
          THEN TRY_CAST(rated_at::VARCHAR AS DOUBLE) / 1000.0 END,
      TRY(
        CAST(
          CASE
            WHEN regexp_matches(rated_at::VARCHAR, ':\d\d[\d.:]* ?[-+A-Za-z]')
              THEN epoch(
                regexp_replace(nullif(trim(rated_at::VARCHAR), ''), ' ([-+]\d)', '\1')::TIMESTAMPTZ)
            ELSE epoch(
              regexp_replace(nullif(trim(rated_at::VARCHAR), ''), ' ([-+]\d)', '\1')::TIMESTAMP)
          END AS DOUBLE))) AS rated_at
  FROM query_table(
    CASE
      WHEN getvariable('_duplicates') IN ('none', 'error') THEN '_sqlsim_rows'
      ELSE '_sqlsim_merged' END)),
_sqlsim_own_ratings AS MATERIALIZED (FROM _sqlsim_ratings WHERE user_id IN (FROM _sqlsim_ids)),
_sqlsim_popular AS (
  SELECT item_id, row_number() OVER (ORDER BY count(*) DESC, item_id ASC) AS place
  FROM _sqlsim_ratings GROUP BY item_id),
_sqlsim_eligible AS (
  FROM _sqlsim_popular
  WHERE item_id IN (SELECT neighbor_id FROM _sqlsim_similarities)
    OR (SELECT definition ->> '$.kind' AS anon_15 FROM _sqlsim_stored_tables) IS NOT NULL
      AND (SELECT definition ->> '$.options.among' AS anon_16 FROM _sqlsim_stored_tables) IS NULL
      AND (SELECT definition ->> '$.options.exclude' AS anon_17 FROM _sqlsim_stored_tables) IS NULL
    OR item_id::TEXT IN (SELECT id FROM _sqlsim_stored_items WHERE place > 0)),
_sqlsim_item_statistics AS (
  SELECT item_id, CASE WHEN item_id IS NOT NULL THEN _sqlsim_trend_items.place END AS place, trend,
    id AS key
  FROM _sqlsim_trend_items LEFT OUTER JOIN _sqlsim_eligible ON id = item_id::TEXT
  UNION ALL SELECT *, NULL, NULL
  FROM _sqlsim_eligible WHERE NOT EXISTS (SELECT id FROM _sqlsim_trend_items)),
_sqlsim_popular_items AS (
  SELECT item_id, place
  FROM _sqlsim_item_statistics
  WHERE place > 0 AND (item_id NOT IN (SELECT item_id FROM _sqlsim_own_ratings))),
_sqlsim_active_user AS (SELECT DISTINCT user_id FROM _sqlsim_own_ratings),
_sqlsim_deviations AS NOT MATERIALIZED (SELECT *, rating AS deviation FROM _sqlsim_own_ratings),
_sqlsim_time_span AS MATERIALIZED (
  SELECT user_id,
    max(
      CASE WHEN rated_at <= CAST(EXTRACT(epoch FROM now()) AS DOUBLE) THEN rated_at END) AS newest,
    min(rated_at) AS oldest
  FROM _sqlsim_deviations GROUP BY user_id),
_sqlsim_deviation_ages AS NOT MATERIALIZED (
  SELECT _sqlsim_deviations.user_id, item_id, rating, rated_at, deviation,
    CAST(
      CASE
        WHEN newest - coalesce(rated_at, oldest) > 0 THEN newest - coalesce(rated_at, oldest)
        ELSE 0.0 END AS DOUBLE) AS age
  FROM _sqlsim_deviations
  JOIN _sqlsim_time_span ON _sqlsim_deviations.user_id = _sqlsim_time_span.user_id),
_sqlsim_decayed_deviations AS NOT MATERIALIZED (
  SELECT *,
    CASE
      WHEN (
        age
          / nullif(
            coalesce(
              CAST(
                (
                  SELECT definition ->> '$.options.half_life' AS anon_10 FROM _sqlsim_stored_tables
                ) AS DOUBLE), 1e300) * 86400.0, 0)) < 498.28921423310436
        THEN power(
          0.5,
          age
            / nullif(
              coalesce(
                CAST(
                  (
                    SELECT definition ->> '$.options.half_life' AS anon_10
                    FROM _sqlsim_stored_tables) AS DOUBLE), 1e300) * 86400.0, 0))
      ELSE 0.0 END AS recency
  FROM _sqlsim_deviation_ages),
_sqlsim_positive_similarities AS NOT MATERIALIZED (
  SELECT neighbor_id AS target_id, id AS contributor_id, score AS similarity, overlap
  FROM _sqlsim_similarities WHERE score > 0 AND rank <= getvariable('_neighbors')),
_sqlsim_contributions AS (
  SELECT user_id, target_id AS item_id, contributor_id, similarity, overlap, deviation,
    similarity * recency AS weight
  FROM _sqlsim_decayed_deviations JOIN _sqlsim_positive_similarities ON contributor_id = item_id
  WHERE similarity > (1e-290 / nullif(recency, 0))),
_sqlsim_aggregates AS (
  SELECT user_id, item_id,
    CASE
      WHEN abs(sum(weight * deviation))
        < sum(abs(weight * deviation)) * CAST(count(*) + 8 AS DOUBLE) * 2.220446049250313e-16
        THEN 0.0
      ELSE sum(weight * deviation) END AS score, count(*) AS support
  FROM _sqlsim_contributions WHERE item_id NOT IN (SELECT item_id FROM _sqlsim_own_ratings)
  GROUP BY user_id, item_id),
_sqlsim_candidates AS (SELECT user_id, item_id, score, support FROM _sqlsim_aggregates),
_sqlsim_trended AS (
  SELECT user_id, _sqlsim_candidates.item_id,
    score
      * coalesce(
        trend::DOUBLE,
        power(
          (0 + 0.5) / nullif(0 + 5.0, 0),
          coalesce(
            CAST(
              (
                SELECT definition ->> '$.options.trend_power' AS anon_8 FROM _sqlsim_stored_tables
              ) AS DOUBLE), 0)::DOUBLE)) AS score, support
  FROM _sqlsim_candidates
  LEFT OUTER JOIN _sqlsim_item_statistics ON key = _sqlsim_candidates.item_id::TEXT),
_sqlsim_ranked AS (
  SELECT user_id, item_id,
    row_number() OVER (
      PARTITION BY user_id
      ORDER BY floor(
        score * power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) + 0.5)
        / power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) DESC, support DESC,
        item_id ASC) AS rank, score, support
  FROM _sqlsim_trended WHERE score IS NOT NULL),
_sqlsim_lists_2 AS MATERIALIZED (FROM _sqlsim_ranked WHERE rank <= getvariable('_k')),
_sqlsim_short_lists AS (
  SELECT *, 0 AS rated_count
  FROM _sqlsim_active_user
  WHERE (
    SELECT count(*) FROM _sqlsim_lists_2 WHERE _sqlsim_lists_2.user_id = _sqlsim_active_user.user_id
  ) < getvariable('_k')),
_sqlsim_depths AS MATERIALIZED (
  SELECT *, row_number() OVER (ORDER BY place ASC) AS depth FROM _sqlsim_popular_items),
_sqlsim_popular_candidates AS (
  SELECT user_id, item_id, place, NULL::DOUBLE AS score, CAST(0 AS BIGINT) AS support
  FROM _sqlsim_short_lists JOIN _sqlsim_depths ON depth <= rated_count + getvariable('_k')),
_sqlsim_merged_2 AS (
  SELECT user_id, item_id, score, support, CAST(0 AS BIGINT) AS tier FROM _sqlsim_lists_2
  UNION ALL SELECT user_id, item_id, score, support, place + 0 AS tier
  FROM _sqlsim_popular_candidates
  WHERE NOT EXISTS (
    FROM _sqlsim_lists_2
    WHERE _sqlsim_lists_2.user_id = _sqlsim_popular_candidates.user_id
      AND _sqlsim_lists_2.item_id = _sqlsim_popular_candidates.item_id)),
_sqlsim_ranked_2 AS (
  SELECT user_id, item_id,
    row_number() OVER (
      PARTITION BY user_id
      ORDER BY tier ASC,
        floor(score * power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) + 0.5)
          / power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) DESC, support DESC,
        item_id ASC) AS rank, score, support, tier
  FROM _sqlsim_merged_2),
_sqlsim_lists_3 AS MATERIALIZED (FROM _sqlsim_ranked_2 WHERE rank <= getvariable('_k'))
FROM (
  SELECT user_id, item_id, rank, score, support FROM _sqlsim_lists_3
  UNION ALL SELECT entity AS user_id, NULL, NULL, NULL, NULL FROM _sqlsim_ids WHERE entity IS NULL)
ORDER BY rank ASC;
