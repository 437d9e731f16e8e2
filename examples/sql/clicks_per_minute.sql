-- Counts each page's views and visitors by minute, from JSON files with epoch milliseconds to Parquet files.
SET 'parallelism.default' = '2';
SET 'execution.checkpointing.interval' = '10 s';

CREATE TABLE clicks (
    visitor STRING,
    url STRING,
    epoch_ms BIGINT,
    page AS PARSE_URL(url, 'PATH'),
    clicked_at AS TO_TIMESTAMP_LTZ(epoch_ms, 3),
    WATERMARK FOR clicked_at AS clicked_at - INTERVAL '5' SECOND
) WITH ('connector' = 'filesystem', 'path' = 'clicks.jsonl', 'format' = 'json');

CREATE TABLE page_views (
    `minute` TIMESTAMP_LTZ(3),
    page STRING,
    views BIGINT,
    visitors BIGINT,
    `day` STRING
) PARTITIONED BY (`day`) WITH ('connector' = 'filesystem', 'path' = 'page_views', 'format' = 'parquet');

INSERT INTO page_views
SELECT window_start, page, COUNT(*), COUNT(DISTINCT visitor), DATE_FORMAT(window_start, 'yyyy-MM-dd')
FROM TABLE(TUMBLE(TABLE clicks, DESCRIPTOR(clicked_at), INTERVAL '1' MINUTE))
GROUP BY window_start, window_end, page;
