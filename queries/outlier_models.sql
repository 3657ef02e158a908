-- The models whose mean validation margin is furthest from the rest of their ensemble, in standard deviations.
-- $limit = 20: how many rows
WITH means AS (
    SELECT method, forget_set, epoch, model_id, avg(margin) AS mean_margin
    FROM margins
    WHERE split = 'val'
    GROUP BY ALL
)
SELECT *, (mean_margin - avg(mean_margin) OVER ensemble) / nullif(stddev(mean_margin) OVER ensemble, 0) AS z
FROM means
WINDOW ensemble AS (PARTITION BY method, forget_set, epoch)
ORDER BY abs(z) DESC NULLS LAST, method, forget_set, epoch, model_id
LIMIT $limit::INTEGER
