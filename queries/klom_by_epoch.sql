-- How a method's KLOM changes from epoch to epoch.
-- $forget_set: the forget set
-- $method = pretrain: the method
SELECT split, epoch, avg(klom) AS mean, quantile_cont(klom, 0.95) AS p95
FROM klom_of($method, $forget_set)
GROUP BY ALL
ORDER BY split, epoch
