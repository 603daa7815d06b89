-- For each product, the five that are most often in the same order, by Jaccard's measure.
-- A product may be on two lines of one order, so repeats are merged.
WITH lines AS (FROM {{ ref('order_lines') }})

SELECT n.id AS sku, n.neighbor_id AS other_sku, p.title AS other_title, n.rank, n.score, n.overlap
FROM sqlsim_all_neighbors_jaccard('lines', sku, order_id, 1, k := 5, duplicates := 'max') AS n
JOIN {{ ref('products') }} AS p ON p.sku = n.neighbor_id
