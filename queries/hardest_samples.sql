-- The samples on which the pretrain models have the lowest mean margin: the likeliest to be mislabelled.
-- $split = val: train or val
-- $limit = 20: how many rows
WITH means AS (
    SELECT epoch, sample_id, avg(margin) AS mean_margin
    FROM margins
    WHERE method = 'pretrain' AND split = $split::VARCHAR
    GROUP BY ALL
)
SELECT sample_id, label, class_name, arg_max(mean_margin, coalesce(epoch, -1)) AS margin
FROM means
JOIN (SELECT sample_id, label, class_name FROM samples) USING (sample_id)
GROUP BY ALL
ORDER BY margin, sample_id
LIMIT $limit::INTEGER
