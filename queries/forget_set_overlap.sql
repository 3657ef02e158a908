-- Each pair of forget sets that share samples, and whether one lies inside the other.
WITH sized AS (
    SELECT forget_set, sample_id, count(*) OVER (PARTITION BY forget_set) AS size FROM forget_sets
)
SELECT a.forget_set AS set_a, b.forget_set AS set_b, a.size AS size_a, b.size AS size_b,
       count(*) AS n_shared, count(*) = least(a.size, b.size) AS is_nested
FROM sized AS a
JOIN sized AS b USING (sample_id)
WHERE a.forget_set < b.forget_set
GROUP BY set_a, set_b, size_a, size_b
ORDER BY set_a, set_b
