-- The p95 of KLOM for every method on every forget set, ranked by the forget split among equal model counts.
WITH scores AS (
    SELECT method, forget_set, epoch,
           quantile_cont(klom, 0.95) FILTER (split = 'retain') AS retain_p95,
           quantile_cont(klom, 0.95) FILTER (split = 'forget') AS forget_p95,
           quantile_cont(klom, 0.95) FILTER (split = 'val') AS val_p95
    FROM klom
    GROUP BY ALL
), oracles AS (
    SELECT forget_set, arg_max(n_models, coalesce(epoch, -1)) AS n_oracles
    FROM ensembles
    WHERE method = 'oracle'
    GROUP BY ALL
), counted AS (
    SELECT scores.*, least(ensembles.n_models, n_oracles) AS n_models
    FROM scores
    JOIN oracles USING (forget_set)
    JOIN ensembles ON ensembles.method = scores.method
                  AND ensembles.epoch IS NOT DISTINCT FROM scores.epoch
                  AND coalesce(ensembles.forget_set, scores.forget_set) = scores.forget_set
)
SELECT forget_set, n_models, rank() OVER (PARTITION BY forget_set, n_models ORDER BY forget_p95) AS rank,
       method, epoch, retain_p95, forget_p95, val_p95
FROM counted
ORDER BY forget_set, n_models DESC, rank, method, epoch
