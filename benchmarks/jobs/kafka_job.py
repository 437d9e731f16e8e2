"""Kafka to Kafka. Usage: kafka_job.py window|pass-through|latency SERVERS INPUT OUTPUT [AVRO_SCHEMA]"""

import sys

import tidegate as tg

query, servers, input_topic, output_topic, *schema = sys.argv[1:]
job = tg.Job("kafka", parallelism=2, checkpoint_every="1s")
end = None if query == "latency" else "latest"
source = tg.KafkaSource(input_topic, servers=servers, format=tg.Avro(*schema) if schema else "json", end=end)
if query == "window":
    (
        job.read(source, time="ts", max_delay="2s")
        .key_by("auction")
        .window(tg.Tumbling("10s"))
        .aggregate(count=tg.Count(), price=tg.Sum("price"), max=tg.Max("price"))
        .write(tg.KafkaSink(output_topic, servers=servers))
    )
elif query == "pass-through":
    job.read(source).write(tg.KafkaSink(output_topic, servers=servers))
else:
    job.read(source).write(tg.KafkaSink(output_topic, servers=servers, timestamp="ts", exactly_once=False))
job.run()
