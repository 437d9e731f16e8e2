-- Keeps the two best-selling products of each category current in PostgreSQL, from orders with nested items.
-- The PostgreSQL table must exist, with the same columns and primary key.
CREATE TABLE orders (
    id BIGINT,
    items ARRAY<ROW<product STRING, category STRING, quantity INT>>
) WITH ('connector' = 'filesystem', 'path' = 'orders.jsonl', 'format' = 'json');

CREATE TABLE top_products (
    category STRING,
    ranking BIGINT,
    product STRING,
    sold BIGINT,
    PRIMARY KEY (category, ranking) NOT ENFORCED
) WITH (
    'connector' = 'jdbc',
    'url' = 'jdbc:postgresql://localhost:5432/shop',
    'table-name' = 'top_products'
);

INSERT INTO top_products
SELECT category, ranking, product, sold
FROM (
    SELECT *, ROW_NUMBER() OVER (PARTITION BY category ORDER BY sold DESC, product) AS ranking
    FROM (
        SELECT category, product, SUM(quantity) AS sold
        FROM orders CROSS JOIN UNNEST(items) AS item (product, category, quantity)
        GROUP BY category, product
    )
)
WHERE ranking <= 2;
