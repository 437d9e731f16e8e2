"""Revenue per region, kept current from the changes to two PostgreSQL tables, which Debezium sends to Kafka.

    CREATE TABLE customers (customer_id int PRIMARY KEY, region text NOT NULL);
    CREATE TABLE orders (id int PRIMARY KEY, customer_id int, amount numeric(12, 2) NOT NULL);
    CREATE TABLE revenue (region text PRIMARY KEY, orders bigint, revenue numeric);

    export KAFKA_SERVERS=localhost:9092 DATABASE_URL=postgresql://shop@localhost/shop
    python examples/local_debezium.py customers orders &  # Unless Debezium already runs in Kafka Connect.
    python examples/debezium_to_postgres.py

The job runs until it is stopped.
"""

import tidegate as tg

servers = tg.Env("KAFKA_SERVERS")

job = tg.Job("regional-revenue", parallelism=2, checkpoint_every="1s")
orders = job.read(tg.KafkaSource("shop.public.orders", servers=servers, format=tg.Debezium(key="id")))
customers = job.read(tg.KafkaSource("shop.public.customers", servers=servers, format=tg.Debezium(key="customer_id")))
(
    orders.join(customers, on="customer_id")
    .key_by("region")
    .aggregate(orders=tg.Count(), revenue=tg.Sum("amount"))
    .write(tg.PostgresSink("revenue", url=tg.Env("DATABASE_URL"), key="region"))
)
job.run()
