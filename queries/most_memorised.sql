-- The forget samples whose mean margin falls most when the set is left out of training.
-- $forget_set: the forget set
-- $limit = 20: how many rows
WITH means AS (
    SELECT method, epoch, sample_id, avg(margin) AS margin
    FROM margins_of((SELECT list(sample_id) FROM forget_sets WHERE forget_set = $forget_set::INTEGER))
    WHERE method = 'pretrain' OR (method = 'oracle' AND forget_set = $forget_set::INTEGER)
    GROUP BY ALL
), last_epoch AS (
    SELECT sample_id,
           arg_max(margin, coalesce(epoch, -1)) FILTER (method = 'pretrain') AS pretrain_margin,
           arg_max(margin, coalesce(epoch, -1)) FILTER (method = 'oracle') AS oracle_margin
    FROM means
    GROUP BY ALL
)
SELECT sample_id, label, class_name, pretrain_margin, oracle_margin, pretrain_margin - oracle_margin AS margin_gap
FROM last_epoch
JOIN (SELECT sample_id, label, class_name FROM samples) USING (sample_id)
ORDER BY margin_gap DESC, sample_id
LIMIT $limit::INTEGER
