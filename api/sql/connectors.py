"""Creates the source or sink that a CREATE TABLE describes with Flink's connector options."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

import polars as pl

import tidegate as tg  # Its names load on first use, so a script imports only its own connectors.
from tidegate.api.sql.formats import build_event_types
from tidegate.api.sql.options import Options
from tidegate.connectors.console import PrintSink
from tidegate.connectors.discard import DiscardSink
from tidegate.planner.sql.errors import SqlError
from tidegate.runtime.column_names import find_column

_KAFKA_OPTIONS = (
    "topic",
    "properties.*",
    "key.format",
    "value.format",
    "value.fields-include",
    "sink.delivery-guarantee",
    "sink.transactional-id-prefix",
    "scan.bounded.mode",
    "scan.bounded.timestamp-millis",
)
_SCAN_OPTIONS = "scan.startup.mode", "scan.startup.timestamp-millis", "scan.startup.specific-offsets"
_FILE_SIZE_OPTION = "sink.rolling-policy.file-size"
_CONNECTOR_OPTIONS = {
    "filesystem": (
        "path",
        "format",
        "source.monitor-interval",
        "sink.rolling-policy.rollover-interval",
        _FILE_SIZE_OPTION,
    ),
    "kafka": (*_KAFKA_OPTIONS, *_SCAN_OPTIONS, "format", "key.fields"),
    "upsert-kafka": _KAFKA_OPTIONS,
    "jdbc": ("url", "table-name", "username", "password", "driver"),
    "print": ("print-identifier",),
    "blackhole": (),
}
_JSON_OPTIONS = "ignore-parse-errors", "timestamp-format.standard"
_FORMAT_OPTIONS = {
    "csv": ("field-delimiter", "null-literal", "disable-quote-character", "ignore-parse-errors"),
    "json": (*_JSON_OPTIONS, "fail-on-missing-field"),
    "debezium-json": (*_JSON_OPTIONS, "schema-include"),
    **dict.fromkeys(("avro-confluent", "debezium-avro-confluent"), ("url",)),
    **dict.fromkeys(("parquet", "raw", "avro"), ()),
}
_FILE_FORMATS = "csv", "json", "parquet", "avro", "raw", "debezium-json"
_MESSAGE_FORMATS = "json", "raw", "avro-confluent", "debezium-json", "debezium-avro-confluent"


@dataclass
class Connector:
    options: Options
    columns: Mapping[str, pl.DataType]  # The physical columns.
    primary_key: list[str]
    partition_columns: list[str]

    def __post_init__(self) -> None:
        """Validate the options, so that a mistake is reported even if the table is not used."""
        options, self.name = self.options, self.options.get_choice("connector", _CONNECTOR_OPTIONS)
        keys = ["connector", *_CONNECTOR_OPTIONS[self.name]]
        self.format = self._format_prefix = ""
        if self.name == "filesystem" or self.is_kafka:
            key = "value.format" if options.get("value.format") or self.name == "upsert-kafka" else "format"
            self.format = options.get_choice(key, _MESSAGE_FORMATS if self.is_kafka else _FILE_FORMATS)
            self._format_prefix = f"{key.removesuffix('format')}{self.format}."
            keys += ["scan.watermark.idle-timeout", *(self._format_prefix + s for s in _FORMAT_OPTIONS[self.format])]
            keys = [each for each in keys if each != "format" or key == "format"]
        if self.is_kafka and options.get("key.format") == "avro-confluent":
            keys.append("key.avro-confluent.url")
        options.check_keys(keys, f"The connector {self.name!r}")
        options.get_choice(f"{self._format_prefix}fail-on-missing-field", ["false"], "false")
        options.get_flag(f"{self._format_prefix}ignore-parse-errors")
        standard = options.get_choice(f"{self._format_prefix}timestamp-format.standard", ("sql", "iso-8601"), "sql")
        self.has_sql_timestamps = standard == "sql"  # For writing. Both standards are read.
        if self.partition_columns and self.name != "filesystem":
            raise SqlError("Only the filesystem connector supports PARTITIONED BY.")
        if (self.name == "upsert-kafka" or self.format.startswith("debezium")) and not self.primary_key:
            raise SqlError("This table is a changelog, so it needs a PRIMARY KEY (...) NOT ENFORCED.")
        raw_types: list[Any] = [[pl.String()], [pl.Binary()]] if self.is_kafka else [[pl.String()]]
        if self.format == "raw" and list(self.columns.values()) not in raw_types:
            raise SqlError("The raw format needs exactly one physical column, of the type STRING or, in Kafka, BYTES.")
        if self.value_excludes_key and (self.format not in ("json", "avro-confluent") or not self.message_key):
            raise SqlError("EXCEPT_KEY needs 'key.fields', and values in the format json or avro-confluent.")

    @property
    def is_kafka(self) -> bool:
        return self.name.endswith("kafka")

    @property
    def has_envelope(self) -> bool:
        """Whether a Debezium event is the `payload` of an object that also has its schema."""
        return self.options.get_flag(f"{self._format_prefix}schema-include")

    @property
    def message_key(self) -> list[str]:
        """The columns in the key of a Kafka message."""
        return self.primary_key if self.name == "upsert-kafka" else self.options.get_names("key.fields")

    @property
    def value_excludes_key(self) -> bool:
        return self.options.get_choice("value.fields-include", ("all", "except_key"), "all") == "except_key"

    @property
    def reads_message_key(self) -> bool:
        return self.name == "upsert-kafka" or self.value_excludes_key

    def create_source(self, metadata: list[str]) -> tg.Source[Any]:
        if self.is_kafka:
            return self._create_kafka_source(metadata)
        if self.name != "filesystem":
            raise SqlError(f"The connector {self.name!r} can only be written to.")
        path, watch = self._get_path(), self.options.get_duration("source.monitor-interval") is not None
        match self.format:
            case "csv":
                return self._create_csv_source(path, watch)
            case "json":
                return tg.JsonSource(path, watch=watch, types=self.columns)
            case "debezium-json":
                types = build_event_types(self.columns, has_envelope=self.has_envelope)
                return tg.JsonSource(path, watch=watch, types=types)
        create = getattr(tg, {"raw": "TextSource", "avro": "AvroSource", "parquet": "ParquetSource"}[self.format])
        return create(path, watch=watch)  # type: ignore[no-any-return]

    def create_sink(self, metadata: Mapping[str, str]) -> tg.Sink[Any]:
        """`metadata` has the column of each metadata key."""
        if metadata or self.format.startswith("debezium"):
            raise SqlError("Metadata columns and Debezium formats can only be read. Declare such a column VIRTUAL.")
        match self.name:
            case "blackhole":
                return DiscardSink()
            case "print":
                return PrintSink(f"{prefix}> " if (prefix := self.options.get("print-identifier")) else "")
            case "jdbc":
                return self._create_postgres_sink()
            case "filesystem":
                return self._create_file_sink()
        return self._create_kafka_sink()

    def _get_path(self) -> str:
        return re.sub("^file:(//)?", "", self.options.get_required("path"))

    def _get_separator(self) -> str:
        return (self.options.get("csv.field-delimiter") or ",").replace("\\t", "\t")

    def _create_csv_source(self, path: str, watch: bool) -> tg.Source[Any]:
        """Flink's CSV files have no header. A first line that names every column is one all the same."""
        is_quoted = not self.options.get_flag("csv.disable-quote-character")
        options: dict[str, Any] = {"watch": watch, "quoted": is_quoted, "nulls": self.options.get("csv.null-literal")}
        options["separator"] = self._get_separator()
        names = [name for name in self.columns if name not in self.partition_columns]
        header: list[str] = []
        with suppress(tg.TidegateError):
            header = list(tg.CsvSource(path, **options).schema() or ())
        has_header = all(find_column(name, header) for name in names)
        return tg.CsvSource(path, types=self.columns, columns=None if has_header else names, **options)

    def _create_file_sink(self) -> tg.Sink[Any]:
        options: dict[str, Any] = {"partition_by": self.partition_columns}
        options["roll_every"] = self.options.get_duration("sink.rolling-policy.rollover-interval")
        if self.options.get(_FILE_SIZE_OPTION):
            options["roll_bytes"] = self.options.get_byte_count(_FILE_SIZE_OPTION)
        if self.format == "csv":
            options["separator"] = self._get_separator()
            for key in "csv.null-literal", "csv.disable-quote-character":
                if self.options.get(key):
                    raise self.options.build_error(key, f"{key!r} is supported only for reading.")
        create = getattr(tg, f"{'Text' if self.format == 'raw' else self.format.title()}Sink")
        return create(self._get_path(), **options)  # type: ignore[no-any-return]

    def _create_postgres_sink(self) -> tg.Sink[Any]:
        options = self.options
        options.get_choice("driver", ["org.postgresql.driver"], "org.postgresql.driver")
        if not (url := options.get_required("url")).startswith("jdbc:postgresql://"):
            raise options.build_error("url", "Only PostgreSQL is supported: 'jdbc:postgresql://host:5432/database'.")
        url = url.removeprefix("jdbc:")
        if username := options.get("username"):
            url += f"{'&' if '?' in url else '?'}user={quote(username, safe='')}"
        password = options.get_secret("password") if options.get("password") else None
        return tg.PostgresSink(options.get_required("table-name"), url=url, password=password, key=self.primary_key)

    def _get_client_options(self) -> dict[str, Any]:
        names = set(self.options.list_suffixes("properties.")) - {"bootstrap.servers", "group.id", "auto.offset.reset"}
        settings = {name: self.options.get_secret(f"properties.{name}") for name in sorted(names)}
        return {"servers": self.options.get_secret("properties.bootstrap.servers"), "settings": settings}

    def _create_format(self, name: str, prefix: str) -> Any:
        if name.endswith("avro-confluent"):
            avro = tg.Avro(registry=self.options.get_required(f"{prefix}url"))
            return avro if name == "avro-confluent" else tg.Debezium(key=self.primary_key, format=avro)
        if name == "raw":
            return "text" if pl.String in self.columns.values() else "bytes"
        return tg.Debezium(key=self.primary_key) if name == "debezium-json" else name

    def _get_key_format(self) -> Any:
        name, key = self.options.get_choice("key.format", ("json", "raw", "avro-confluent")), self.message_key
        if not key or not self.columns.keys() >= set(key) or (name == "raw" and len(key) > 1):
            raise self.options.build_error("key.format", "The key must be physical columns, and only one if it is raw.")
        return "text" if name == "raw" else self._create_format(name, f"key.{name}.")

    def _create_kafka_source(self, metadata: list[str]) -> tg.Source[Any]:
        options, group = self.options, self.options.get("properties.group.id")
        modes = {"earliest-offset": "earliest", "latest-offset": "latest", "group-offsets": "committed"}
        default_mode = "group-offsets" if group and self.name == "kafka" else "earliest-offset"
        mode = options.get_choice("scan.startup.mode", [*modes, "timestamp", "specific-offsets"], default_mode)
        options.get_choice("properties.auto.offset.reset", ["earliest"], "earliest")
        start: Any = self._get_time("scan.startup.timestamp-millis") if mode == "timestamp" else modes.get(mode)
        if mode == "specific-offsets":
            pairs = [
                re.fullmatch(r"partition:(\d+),offset:(\d+)", part) for part in options.get_names(_SCAN_OPTIONS[2])
            ]
            if not pairs or not all(pairs):
                raise options.build_error(
                    _SCAN_OPTIONS[2], "Write the offsets like 'partition:0,offset:42;partition:1,offset:7'."
                )
            start = {int(pair[1]): int(pair[2]) for pair in pairs if pair}
        end_mode = options.get_choice("scan.bounded.mode", ("unbounded", "latest-offset", "timestamp"), "unbounded")
        end: Any = self._get_time("scan.bounded.timestamp-millis") if end_mode == "timestamp" else modes.get(end_mode)
        if self.format == "raw" and metadata:
            raise SqlError("A table in the raw format cannot have metadata columns.")
        key_format = self._get_key_format() if self.reads_message_key else None
        types = dict(self.columns) if self.format.endswith("json") else {}
        if key_format == "json":
            types |= {f"kafka_key.{name}": self.columns[name] for name in self.message_key}
        return tg.KafkaSource(
            options.get_required("topic").split(";"),
            format=self._create_format(self.format, self._format_prefix),
            key_format=key_format,
            types=types,
            metadata=[*metadata, "tombstone"] if self.name == "upsert-kafka" else metadata,
            start=start,
            end=end,
            group=group,
            **self._get_client_options(),
        )

    def _get_time(self, key: str) -> datetime:
        return datetime.fromtimestamp(min(self.options.get_integer(key), 2**47) / 1000, UTC)

    def _create_kafka_sink(self) -> tg.Sink[Any]:
        options: dict[str, Any] = self._get_client_options()
        if key := self.message_key:
            key_format = self._get_key_format()
            options |= {"key": key[0]} if key_format == "text" else {"key": key, "key_format": key_format}
        if prefix := self.options.get("sink.transactional-id-prefix"):
            options["prefix"] = prefix
        guarantee = self.options.get_choice(
            "sink.delivery-guarantee", ("exactly-once", "at-least-once"), "exactly-once"
        )
        message_format = self._create_format(self.format, self._format_prefix)
        if self.value_excludes_key:
            from tidegate.connectors.formats.column_exclusion import ExcludingFormat

            message_format = ExcludingFormat(message_format, key)
        topic = self.options.get_required("topic")
        return tg.KafkaSink(topic, format=message_format, exactly_once=guarantee == "exactly-once", **options)
