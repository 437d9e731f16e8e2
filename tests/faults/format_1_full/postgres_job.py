"""The job behind `stored/postgres_job/`. Later releases must restore it unchanged."""

import tidegate as tg

if __name__ == "__main__":
    job, url = tg.Job("postgres_job"), tg.Env("POSTGRES_URL")
    events = job.read(tg.CsvSource("input/events.csv"))
    events.select("id", "key", "value").write(tg.PostgresSink("appended", url=url))
    events.select("id", "value").write(tg.PostgresSink("upserted", url=url, key="id"))
    job.run()
