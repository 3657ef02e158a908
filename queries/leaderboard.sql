-- The p95 of KLOM for every method on every forget set, ranked by the forget split and by the mean of the splits.
-- Only equal model counts compete. Scores that agree to nine places differ only in the order of a sum, and tie.
WITH store AS (
    SELECT 2 + count(*) AS n_splits FROM (SELECT sample_id FROM samples WHERE split = 'val' LIMIT 1)
), scores AS (
    SELECT method, forget_set, epoch, n_models,
           max(p95) FILTER (split = 'retain') AS retain_p95,
           max(p95) FILTER (split = 'forget') AS forget_p95,
           max(p95) FILTER (split = 'val') AS val_p95,
           CASE WHEN count(*) = (FROM store) THEN avg(p95) END AS average_p95
    FROM klom_summary
    GROUP BY method, forget_set, epoch, n_models
)
SELECT forget_set, n_models, rank() OVER (rivals ORDER BY round(forget_p95, 9)) AS rank,
       method, epoch, retain_p95, forget_p95, val_p95, average_p95,
       CASE WHEN average_p95 IS NOT NULL THEN rank() OVER (rivals ORDER BY round(average_p95, 9)) END AS average_rank
FROM scores
WINDOW rivals AS (PARTITION BY forget_set, n_models)
ORDER BY forget_set, n_models DESC, rank, method, epoch
