-- A method's KLOM for each class and split.
-- $forget_set: the forget set
-- $method = pretrain: the method
SELECT epoch, scores.split, label, class_name,
       count(*) AS n_samples, avg(klom) AS mean, quantile_cont(klom, 0.95) AS p95
FROM klom_of($method, $forget_set) AS scores
JOIN samples USING (sample_id)
GROUP BY ALL
ORDER BY epoch, scores.split, label
