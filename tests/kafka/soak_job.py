"""The job of the Kafka soak. It numbers each key's records, and counts them in windows."""

import sys

import tidegate as tg


class NumberRecords(tg.ProcessFunction):
    record_count = tg.ValueState()

    def process_element(self, record, ctx):
        self.record_count.update((self.record_count.value() or 0) + 1)
        yield {"id": record.id, "key": ctx.key, "number": self.record_count.value()}


def main(servers):
    job = tg.Job("live", parallelism=2, checkpoint_every="500ms")
    source = tg.KafkaSource("input", servers=servers, group="soak")
    keyed = job.read(source, time="at", time_unit="ms", max_delay="0s").key_by("key")
    keyed.process(NumberRecords()).write(tg.KafkaSink("numbers", servers=servers, key="key"))
    keyed.window(tg.Tumbling("2s")).aggregate(n=tg.Count()).write(tg.KafkaSink("windows", servers=servers))
    job.run()


if __name__ == "__main__":
    main(*sys.argv[1:])
