-- Prices each order at the exchange rate of its time, and adds the customer's name from a lookup table.
CREATE TABLE orders (
    id INT,
    customer_id INT,
    amount DECIMAL(10, 2),
    currency STRING,
    ordered_at TIMESTAMP(3),
    processed_at AS PROCTIME(),
    WATERMARK FOR ordered_at AS ordered_at - INTERVAL '1' MINUTE
) WITH ('connector' = 'filesystem', 'path' = 'orders.csv', 'format' = 'csv');

CREATE TABLE rates (
    currency STRING,
    euros DECIMAL(8, 4),
    valid_from TIMESTAMP(3),
    WATERMARK FOR valid_from AS valid_from,
    PRIMARY KEY (currency) NOT ENFORCED
) WITH ('connector' = 'filesystem', 'path' = 'rates.csv', 'format' = 'csv');

CREATE TABLE customers (id INT, name STRING)
WITH ('connector' = 'filesystem', 'path' = 'customers.csv', 'format' = 'csv', 'csv.field-delimiter' = ';');

CREATE TABLE priced_orders (id INT, customer STRING, euros DECIMAL(10, 2)) WITH ('connector' = 'print');

INSERT INTO priced_orders
SELECT o.id, COALESCE(c.name, 'unknown'), o.amount * r.euros
FROM orders AS o
LEFT JOIN customers FOR SYSTEM_TIME AS OF o.processed_at AS c ON o.customer_id = c.id
JOIN rates FOR SYSTEM_TIME AS OF o.ordered_at AS r ON o.currency = r.currency;
