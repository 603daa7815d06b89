-- average = Σ s·r / Σ s by users, where s is pearson
-- Returns (user_id, item_id, rank, score, support) for items that the user has not rated. A short
-- list is made up with the most rated items, which have no score and support 0. Its variables, with
-- their defaults:
--   id           the user
--   source       a table, view or Parquet file with user_id, item_id, rating [sqlsim_ratings]
--   k            how many to keep [10]
--   duplicates   'last', 'mean', 'sum', 'max', 'error' or 'none' [by rated_at]
--   neighbors    how many of the most similar neighbours contribute [all]
--   damping      added to Σ s [0]
--   min_overlap  the fewest shared features for a score [1]
--   shrinkage    s, which discounts a small overlap n [0]
-- duckdb -readonly films.duckdb -c "SET VARIABLE id = 'Toby'" -f queries/recommend/average.sql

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
SET VARIABLE _min_overlap = coalesce(getvariable('min_overlap'), 1);
SET VARIABLE _shrinkage = coalesce(getvariable('shrinkage'), 0);
SET VARIABLE _neighbors = coalesce(getvariable('neighbors'), 2147483647);
SET VARIABLE _damping = coalesce(getvariable('damping'), 0);
SET VARIABLE _duplicates = coalesce(
  getvariable('duplicates'), IF(getvariable('_source') = 'sqlsim_ratings', 'none', 'last'));
WITH _sqlsim_source AS NOT MATERIALIZED (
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
      WHEN (getvariable('_min_overlap') >= 0 AND getvariable('_min_overlap') % 1 = 0) IS NOT true
        THEN 'Set min_overlap to a whole number, 0 or more.'
      WHEN (getvariable('_shrinkage') BETWEEN 0 AND 1e308) IS NOT true
        THEN 'Set shrinkage to 0 or more.'
      WHEN (getvariable('_neighbors') >= 1 AND getvariable('_neighbors') % 1 = 0) IS NOT true
        THEN 'Set neighbors to a whole number, 1 or more.'
      WHEN (getvariable('_damping') BETWEEN 0 AND 1e308) IS NOT true
        THEN 'Set damping to 0 or more.'
      ELSE _sqlsim_check_arguments('_sqlsim_rows', getvariable('_duplicates'), getvariable('_k'))
    END)),
_sqlsim_ratings AS NOT MATERIALIZED (
  SELECT entity AS user_id, feature AS item_id, rating
  FROM query_table(
    CASE
      WHEN getvariable('_duplicates') IN ('none', 'error') THEN '_sqlsim_rows'
      ELSE '_sqlsim_merged' END)),
_sqlsim_own_ratings AS MATERIALIZED (FROM _sqlsim_ratings WHERE user_id IN (FROM _sqlsim_ids)),
_sqlsim_popular AS (
  SELECT item_id, row_number() OVER (ORDER BY count(*) DESC, item_id ASC) AS place
  FROM _sqlsim_ratings GROUP BY item_id),
_sqlsim_popular_items AS (
  FROM _sqlsim_popular
  WHERE place > 0 AND (item_id NOT IN (SELECT item_id FROM _sqlsim_own_ratings))),
_sqlsim_active_user AS (SELECT DISTINCT user_id FROM _sqlsim_own_ratings),
_sqlsim_vectors AS NOT MATERIALIZED (
  SELECT user_id AS entity, item_id AS feature, rating AS value FROM _sqlsim_ratings),
_sqlsim_deviations AS NOT MATERIALIZED (SELECT *, rating AS deviation FROM _sqlsim_ratings),
_sqlsim_query_vectors AS NOT MATERIALIZED (FROM _sqlsim_vectors WHERE entity IN (FROM _sqlsim_ids)),
_sqlsim_shared AS NOT MATERIALIZED (
  SELECT a.entity AS id, b.entity AS neighbor_id, a.feature, a.value AS x, b.value AS y
  FROM _sqlsim_vectors AS b JOIN _sqlsim_query_vectors AS a ON a.feature = b.feature),
_sqlsim_first_sums AS MATERIALIZED (
  SELECT id, neighbor_id, count(*) AS overlap, sum(x) AS sum_x, sum(x * x) AS sum_xx,
    sum(y) AS sum_y, sum(y * y) AS sum_yy, sum(x * y) AS sum_xy
  FROM _sqlsim_shared GROUP BY neighbor_id, id),
_sqlsim_unstable_pairs AS MATERIALIZED (
  SELECT id, neighbor_id, sum_x / nullif(overlap::DOUBLE, 0) AS mean_x,
    sum_y / nullif(overlap::DOUBLE, 0) AS mean_y
  FROM _sqlsim_first_sums
  WHERE overlap > 1
    AND (
      overlap::DOUBLE * sum_xx - sum_x * sum_x <= overlap::DOUBLE * sum_xx * 0.0001
        OR overlap::DOUBLE * sum_yy - sum_y * sum_y <= overlap::DOUBLE * sum_yy * 0.0001)),
_sqlsim_unstable_rows AS MATERIALIZED (
  FROM _sqlsim_shared WHERE neighbor_id IN (SELECT neighbor_id FROM _sqlsim_unstable_pairs)),
_sqlsim_shifted AS (
  SELECT _sqlsim_unstable_rows.id, _sqlsim_unstable_rows.neighbor_id, feature, x - mean_x AS x,
    y - mean_y AS y
  FROM _sqlsim_unstable_rows
  JOIN _sqlsim_unstable_pairs
    ON _sqlsim_unstable_pairs.neighbor_id = _sqlsim_unstable_rows.neighbor_id
      AND _sqlsim_unstable_pairs.id = _sqlsim_unstable_rows.id),
_sqlsim_pair_sums AS (
  FROM _sqlsim_first_sums
  WHERE NOT (
    overlap > 1
      AND (
        overlap::DOUBLE * sum_xx - sum_x * sum_x <= overlap::DOUBLE * sum_xx * 0.0001
          OR overlap::DOUBLE * sum_yy - sum_y * sum_y <= overlap::DOUBLE * sum_yy * 0.0001))
  UNION ALL SELECT id, neighbor_id, count(*) AS overlap, sum(x) AS sum_x, sum(x * x) AS sum_xx,
    sum(y) AS sum_y, sum(y * y) AS sum_yy, sum(x * y) AS sum_xy
  FROM _sqlsim_shifted GROUP BY neighbor_id, id),
_sqlsim_formula AS (
  SELECT id, neighbor_id, overlap,
    (overlap::DOUBLE * sum_xy - sum_x * sum_y)
      / nullif(
        sqrt(greatest(overlap::DOUBLE * sum_xx - sum_x * sum_x, 0))
          * sqrt(greatest(overlap::DOUBLE * sum_yy - sum_y * sum_y, 0)), 0) AS raw_score
  FROM _sqlsim_pair_sums),
_sqlsim_scores AS (
  SELECT id, neighbor_id,
    CASE
      WHEN raw_score BETWEEN -1e308 AND 1e308 AND overlap >= getvariable('_min_overlap')
        AND overlap >= 2
        THEN least(greatest(CASE WHEN abs(raw_score) < 1e-14 THEN 0.0 ELSE raw_score END, -1), 1)
          * (overlap::DOUBLE / nullif(overlap::DOUBLE + getvariable('_shrinkage'), 0)) END AS score,
    overlap
  FROM _sqlsim_formula),
_sqlsim_candidate_scores AS (FROM _sqlsim_scores WHERE id != neighbor_id),
_sqlsim_positive_similarities AS NOT MATERIALIZED (
  SELECT id AS target_id, neighbor_id AS contributor_id, score AS similarity, overlap
  FROM _sqlsim_candidate_scores WHERE score >= 5e-10),
_sqlsim_all_contributions AS MATERIALIZED (
  SELECT target_id AS user_id, item_id, contributor_id, similarity, overlap, deviation
  FROM _sqlsim_deviations JOIN _sqlsim_positive_similarities ON contributor_id = user_id),
_sqlsim_candidate_contributions AS MATERIALIZED (FROM _sqlsim_all_contributions),
_sqlsim_tied_pairs AS MATERIALIZED (
  SELECT user_id, item_id
  FROM _sqlsim_candidate_contributions GROUP BY user_id, item_id
  HAVING count(*) > getvariable('_neighbors')),
_sqlsim_ranked_contributions AS (
  SELECT _sqlsim_candidate_contributions.user_id, _sqlsim_candidate_contributions.item_id,
    contributor_id, similarity, overlap, deviation,
    row_number() OVER (
      PARTITION BY _sqlsim_candidate_contributions.user_id, _sqlsim_candidate_contributions.item_id
      ORDER BY floor(similarity * 1e9 + 0.5) / 1e9 DESC, overlap DESC, contributor_id ASC) AS rank
  FROM _sqlsim_candidate_contributions
  JOIN _sqlsim_tied_pairs
    ON _sqlsim_candidate_contributions.user_id = _sqlsim_tied_pairs.user_id
      AND _sqlsim_candidate_contributions.item_id = _sqlsim_tied_pairs.item_id),
_sqlsim_contributions AS (
  FROM _sqlsim_candidate_contributions
  WHERE NOT EXISTS (
    FROM _sqlsim_tied_pairs
    WHERE _sqlsim_tied_pairs.user_id = _sqlsim_candidate_contributions.user_id
      AND _sqlsim_tied_pairs.item_id = _sqlsim_candidate_contributions.item_id)
  UNION ALL SELECT user_id, item_id, contributor_id, similarity, overlap, deviation
  FROM _sqlsim_ranked_contributions WHERE rank <= getvariable('_neighbors')),
_sqlsim_aggregates AS (
  SELECT user_id, item_id,
    CASE
      WHEN abs(sum(similarity * deviation))
        < sum(abs(similarity * deviation)) * CAST(count(*) + 8 AS DOUBLE) * 2.220446049250313e-16
        THEN 0.0
      ELSE sum(similarity * deviation) END
      / nullif(sum(similarity) + getvariable('_damping'), 0) AS score, count(*) AS support
  FROM _sqlsim_contributions WHERE item_id NOT IN (SELECT item_id FROM _sqlsim_own_ratings)
  GROUP BY item_id, user_id),
_sqlsim_candidates AS (SELECT user_id, item_id, score, support FROM _sqlsim_aggregates),
_sqlsim_ranked AS (
  SELECT user_id, item_id,
    row_number() OVER (
      PARTITION BY user_id
      ORDER BY floor(
        score * power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) + 0.5)
        / power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) DESC, support DESC,
        item_id ASC) AS rank, score, support
  FROM _sqlsim_candidates WHERE score IS NOT NULL),
_sqlsim_lists AS MATERIALIZED (FROM _sqlsim_ranked WHERE rank <= getvariable('_k')),
_sqlsim_short_lists AS (
  SELECT *, 0 AS rated_count
  FROM _sqlsim_active_user
  WHERE (
    SELECT count(*) FROM _sqlsim_lists WHERE _sqlsim_lists.user_id = _sqlsim_active_user.user_id)
    < getvariable('_k')),
_sqlsim_depths AS MATERIALIZED (
  SELECT *, row_number() OVER (ORDER BY place ASC) AS depth FROM _sqlsim_popular_items),
_sqlsim_popular_candidates AS (
  SELECT user_id, item_id, place, NULL::DOUBLE AS score, CAST(0 AS BIGINT) AS support
  FROM _sqlsim_short_lists JOIN _sqlsim_depths ON depth <= rated_count + getvariable('_k')),
_sqlsim_merged_2 AS (
  SELECT user_id, item_id, score, support, CAST(0 AS BIGINT) AS tier FROM _sqlsim_lists
  UNION ALL SELECT user_id, item_id, score, support, place + 0 AS tier
  FROM _sqlsim_popular_candidates
  WHERE NOT EXISTS (
    FROM _sqlsim_lists
    WHERE _sqlsim_lists.user_id = _sqlsim_popular_candidates.user_id
      AND _sqlsim_lists.item_id = _sqlsim_popular_candidates.item_id)),
_sqlsim_ranked_2 AS (
  SELECT user_id, item_id,
    row_number() OVER (
      PARTITION BY user_id
      ORDER BY tier ASC,
        floor(score * power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) + 0.5)
          / power(10, 8 - floor(log10(greatest(abs(score), 1e-290)) + 2.18e-10)) DESC, support DESC,
        item_id ASC) AS rank, score, support, tier
  FROM _sqlsim_merged_2),
_sqlsim_lists_2 AS MATERIALIZED (FROM _sqlsim_ranked_2 WHERE rank <= getvariable('_k'))
FROM (
  SELECT user_id, item_id, rank, score, support FROM _sqlsim_lists_2
  UNION ALL SELECT entity AS user_id, NULL, NULL, NULL, NULL FROM _sqlsim_ids WHERE entity IS NULL)
ORDER BY rank ASC;
