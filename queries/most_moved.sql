-- The retain and validation samples whose mean margin moves most when a set is left out of training.
-- $forget_set: the forget set
-- $limit = 10: how many rows for each split
WITH pretrain AS (
    SELECT sample_id, arg_max(margin, coalesce(epoch, -1)) AS pretrain_margin
    FROM (SELECT epoch, sample_id, avg(margin) AS margin FROM margins WHERE method = 'pretrain' GROUP BY ALL)
    GROUP BY ALL
), oracles AS (
    SELECT split, sample_id, arg_max(margin, coalesce(epoch, -1)) AS oracle_margin
    FROM (
        SELECT epoch, split, sample_id, avg(margin) AS margin
        FROM margins
        WHERE method = 'oracle' AND forget_set = $forget_set::INTEGER AND split <> 'forget'
        GROUP BY ALL
    )
    GROUP BY ALL
)
SELECT oracles.split, sample_id, label, class_name, pretrain_margin, oracle_margin,
       oracle_margin - pretrain_margin AS shift
FROM oracles
JOIN pretrain USING (sample_id)
JOIN (SELECT sample_id, label, class_name FROM samples) USING (sample_id)
QUALIFY row_number() OVER (PARTITION BY oracles.split ORDER BY abs(shift) DESC, sample_id) <= $limit::INTEGER
ORDER BY oracles.split, abs(shift) DESC, sample_id
