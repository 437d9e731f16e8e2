-- Drops repeated transfers from a topic, and keeps each account's balance in a compacted topic.
CREATE TABLE transfers (
    id STRING,
    account STRING,
    amount BIGINT,
    sent_at TIMESTAMP_LTZ(3) METADATA FROM 'timestamp',
    `offset` BIGINT METADATA VIRTUAL,
    WATERMARK FOR sent_at AS sent_at - INTERVAL '10' SECOND
) WITH (
    'connector' = 'kafka',
    'topic' = 'transfers',
    'properties.bootstrap.servers' = 'localhost:9092',
    'scan.startup.mode' = 'earliest-offset',
    'scan.bounded.mode' = 'latest-offset',
    'format' = 'json'
);

CREATE TABLE balances (account STRING PRIMARY KEY NOT ENFORCED, balance BIGINT) WITH (
    'connector' = 'upsert-kafka',
    'topic' = 'balances',
    'properties.bootstrap.servers' = 'localhost:9092',
    'key.format' = 'json',
    'value.format' = 'json'
);

INSERT INTO balances
SELECT account, SUM(amount)
FROM (SELECT *, ROW_NUMBER() OVER (PARTITION BY id ORDER BY sent_at) AS occurrence FROM transfers)
WHERE occurrence = 1
GROUP BY account;
