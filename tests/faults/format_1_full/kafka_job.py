"""The job behind `stored/kafka_job/`. Later releases must restore it unchanged."""

import tidegate as tg

if __name__ == "__main__":
    job, servers = tg.Job("kafka_job"), tg.Env("KAFKA_SERVERS")
    messages = job.read(tg.KafkaSource("input", servers=servers, end="latest", metadata=["partition", "offset"]))
    # With the default `offsets_retention`, the stored transaction would be refused after 7 days.
    messages.write(
        tg.KafkaSink("output", servers=servers, key="key", headers={"origin": "key"}, offsets_retention="36500d")
    )
    job.run()
