"""Debezium's change events: an envelope over JSON or Avro, which yields the upserts and deletions of a table."""
