-- How many samples of each class each forget set has.
SELECT forget_set, label, class_name, count(*) AS n_samples
FROM forget_sets
JOIN (SELECT sample_id, label, class_name FROM samples) USING (sample_id)
GROUP BY ALL
ORDER BY forget_set, n_samples DESC, label
