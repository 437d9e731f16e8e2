import random
import re
import threading
import traceback
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from uuid import UUID
from zoneinfo import ZoneInfo

import polars as pl
import pytest

import tidegate as tg
from support.connectors import open_writer, prepare_transaction


@pytest.fixture
def writer(postgres):
    opened = []

    def create_writer(table="t", **options):
        opened.append(open_writer(tg.PostgresSink(table, **{"url": postgres.url, **options})))
        return opened[-1]

    yield create_writer
    for opened_writer in opened:
        opened_writer.close(False)


def write_and_commit(writer, *batches):
    writer.commit(prepare_transaction(writer, *batches))


def test_rows_become_visible_exactly_once_at_commit(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n int)")
    first = writer()
    transaction = prepare_transaction(first, [{"n": 1}], pl.DataFrame({"n": [2]}))
    assert postgres.execute_sql("TABLE t") == []

    for committer in (writer(), first, first, writer()):
        committer.commit(transaction)
        assert postgres.execute_sql("TABLE t") == [(1,), (2,)]
    assert prepare_transaction(first) is None


def test_committers_that_race_write_each_row_once(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n int)")
    first = writer()
    transactions = [prepare_transaction(first, [(n,)]) for n in range(20)]

    def commit_all(committer):
        while True:
            try:
                return [committer.commit(transaction) for transaction in transactions]
            except tg.Outage:  # The other committer terminated this session.
                committer = writer()

    threads = [threading.Thread(target=commit_all, args=[initial_committer]) for initial_committer in (first, writer())]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert postgres.execute_sql("TABLE t") == [(n,) for n in range(20)]


def test_worker_frozen_during_commit_does_not_block_recovery_and_is_fenced(postgres, writer, monkeypatch):
    postgres.execute_sql("CREATE TABLE t (n int)")
    frozen = writer()
    transaction = prepare_transaction(frozen, [(1,)])
    load = frozen._table.apply_change
    monkeypatch.setattr(frozen._table, "apply_change", lambda block: (load(block), writer().commit(transaction)))

    with pytest.raises(tg.Outage):
        frozen.commit(transaction)
    assert postgres.execute_sql("TABLE t") == [(1,)]


@pytest.mark.parametrize("seed", range(3))
def test_upserts_keep_latest_fields_per_key_despite_repeated_commits(postgres, writer, seed):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, a int DEFAULT -1, b int DEFAULT -1)")
    rng, expected, transactions = random.Random(seed), {}, []
    current = writer(key="k")
    for _ in range(6):
        fields = [rng.sample("ab", rng.randrange(3)) for _ in range(20)]
        records = [{"k": rng.randrange(5)} | {name: rng.randrange(1000) for name in names} for names in fields]
        for record in records:
            expected[record["k"]] = expected.get(record["k"], {"k": 0, "a": -1, "b": -1}) | record
        transactions.append(prepare_transaction(current, records[:7], records[7:]))
        if rng.random() < 0.5:
            current = writer(key="k")
        current.commit(transactions[-1])
        current.commit(rng.choice(transactions))
        assert postgres.execute_sql("TABLE t ORDER BY k") == sorted(tuple(row.values()) for row in expected.values())


def test_the_last_of_many_rows_for_a_key_wins_as_the_server_compares_keys(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, v int)")
    write_and_commit(writer(key="k"), pl.DataFrame({"k": ["1", "01"] * 20_000, "v": range(40_000)}))
    assert postgres.execute_sql("TABLE t") == [(1, 39_999)]


VALUES = [
    ("text", ["", None, "\\.", 'a,"b"\r\nc', "\\N", "'); DROP TABLE t; --", "żółw 🐢"]),
    ("bigint", [2**63 - 1, None, -1]),
    ("bigint", [3.0, 1e15, None]),
    ("float8", [0.1, float("inf"), 1e-300, None]),
    ("numeric", [Decimal("12345678901234567890.12"), None]),
    ("bool", [True, False, None]),
    ("bytea", [b"\0\xff", b"", None]),
    ("date", [date(2026, 3, 4), None]),
    ("time", [time(1, 2, 3, 456), None]),
    ("timestamp", [datetime(2026, 3, 4, 5, 6, 7, 890123), None]),
    ("timestamptz", [datetime(2026, 7, 4, 5, tzinfo=ZoneInfo("America/New_York")), None]),
    ("interval", [timedelta(days=2, microseconds=5), -timedelta(seconds=1), None]),
    ("jsonb", [{"a": [1, None], "b": {"c": '"'}}, None]),
    ("text[]", [["a,b", None, 'q"\\', "NULL", ""], [], None]),
    ("int[]", [[[1, 2], [3, 4]], None]),
    ("int", [None]),
    ("bigint", [1e16, -0.0]),
    ("int[]", [[3.0, None]]),
    ("interval[]", [[-timedelta(seconds=1)]]),
    ("bytea[]", [[b'"\\']]),
    ("jsonb[]", [[{"a": '"'}]]),
]


@pytest.mark.parametrize("convert_batch", [list, tg.to_frame])
def test_values_round_trip(postgres, writer, convert_batch):
    for number, (column_type, values) in enumerate(VALUES):
        postgres.execute_sql(f"CREATE TABLE t{number} (v {column_type})")
        write_and_commit(writer(f"t{number}"), convert_batch([{"v": value} for value in values]))
        assert [value for (value,) in postgres.execute_sql(f"TABLE t{number}")] == values, column_type


def test_values_without_column_type_round_trip(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (id uuid, body jsonb)")
    rows = [(UUID(int=1), {"a": 1}), (UUID(int=2), {"a": "x", "b": 2}), (None, [1, "x"])]
    write_and_commit(writer(), rows)
    assert postgres.execute_sql("TABLE t") == rows


def test_timestamps_are_utc_regardless_of_session_time_zone(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (zoned timestamptz, plain timestamp)")
    tokyo = writer(url=postgres.url + "&options=-cTimeZone%3DAsia/Tokyo")
    write_and_commit(tokyo, [(datetime(2026, 1, 1), datetime(2026, 1, 1, tzinfo=ZoneInfo("Europe/Paris")))])
    assert postgres.execute_sql("TABLE t") == [(datetime(2026, 1, 1, tzinfo=UTC), datetime(2025, 12, 31, 23))]


@pytest.mark.parametrize("key", [(), 'k"; --'])
def test_identifiers_are_quoted(postgres, writer, key):
    postgres.execute_sql('CREATE TABLE "a.b""; %s {}" ("k""; --" int UNIQUE, "100% {x}" int, price int)')
    write_and_commit(writer(("public", 'a.b"; %s {}'), key=key), [{'k"; --': 1, "100% {x}": 2, "Price": 3}])
    assert postgres.execute_sql('TABLE "a.b""; %s {}"') == [(1, 2, 3)]


@pytest.mark.parametrize("key", [(), "k"])
def test_server_supplies_defaults_for_missing_fields(postgres, writer, key):
    postgres.execute_sql(
        "CREATE TABLE t (id int GENERATED ALWAYS AS IDENTITY, k int UNIQUE, v int NOT NULL DEFAULT 7 CHECK (v > k), "
        "total int NOT NULL GENERATED ALWAYS AS (k + v) STORED, twice int NOT NULL GENERATED ALWAYS AS (2 * k) STORED)"
    )
    write_and_commit(writer("T", key=key), [{"k": 1}, {"k": 2, "v": 3}])
    assert postgres.execute_sql("TABLE t") == [(1, 1, 7, 8, 2), (2, 2, 3, 5, 4)]


def test_a_trigger_may_fill_in_a_required_column(postgres, writer):
    postgres.execute_sql(
        "CREATE TABLE t (a int NOT NULL, b int NOT NULL); CREATE FUNCTION fill() RETURNS trigger LANGUAGE plpgsql AS "
        "'BEGIN new.a = 1; new.b = 2; RETURN new; END'; "
        "CREATE TRIGGER fill BEFORE INSERT ON t FOR EACH ROW EXECUTE FUNCTION fill()"
    )
    write_and_commit(writer(), [{"a": None}])
    assert postgres.execute_sql("TABLE t") == [(1, 2)]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"k": 1, "v": "x"}, r'invalid input syntax for type integer: "x"\n.*COPY t, line 1, column v'),
        ({"k": 1, "v": 1.5}, "column 'v' has the value 1.5"),
        ({"k": 1, "v": None}, "not-null"),
        ({"k": None, "v": 1}, 'null value in column "k"'),
        ({"k": 1, "v": -1}, "check constraint"),
        ({"k": 1, "v": 1, "s": "long"}, "too long"),
        ({"k": 1, "v": 1, "s": "\0"}, "0x00"),
        ({"k": 1}, "needs a value for v"),
        ({"v": 1}, "needs a value for k"),
        ({"k": 1, "v": 1, "w": 1}, "no column 'w' to write to. It has: k, v, s"),
    ],
)
def test_invalid_record_is_rejected_before_checkpoint(postgres, writer, record, message):
    postgres.execute_sql("CREATE TABLE t (k int UNIQUE, v int NOT NULL CHECK (v > 0), s varchar(2))")
    with pytest.raises(tg.DataError, match=message):
        prepare_transaction(writer(key="k"), [record])


def test_missing_table_or_index_is_rejected_on_open(postgres, writer):
    with pytest.raises(tg.DataError, match="has no table t"):
        writer()
    postgres.execute_sql("CREATE TABLE t (k int)")
    with pytest.raises(tg.DataError, match="CREATE UNIQUE INDEX") as raised:
        writer(key="k")
    postgres.execute_sql(re.search("CREATE.*", str(raised.value))[0])
    write_and_commit(writer(key="k"), [(1,), (1,)])
    assert postgres.execute_sql("TABLE t") == [(1,)]


def test_lost_commits_raise_error_with_repair_statement(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n int)")
    first = writer()
    write_and_commit(first, [(1,)])
    postgres.execute_sql("TRUNCATE t, tidegate_commits")
    transaction = prepare_transaction(first, [(2,)])
    with pytest.raises(tg.DataError, match="has lost rows") as raised:
        first.commit(transaction)

    postgres.execute_sql(re.search("INSERT.*", str(raised.value))[0])
    writer().commit(transaction)
    assert postgres.execute_sql("TABLE t") == [(2,)]


def test_a_crashed_server_is_an_outage_and_loses_nothing(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n int)")
    first = writer(url=postgres.url + "&options=-csynchronous_commit%3Doff")
    transactions = [prepare_transaction(first, [(1,)]), prepare_transaction(first, [(2,)])]
    first.commit(transactions[0])
    postgres.stop_immediately()
    with pytest.raises(tg.Outage):
        first.commit(transactions[1])
    with pytest.raises(tg.Outage, match="Cannot connect"):
        writer()

    postgres.start()
    writer().commit(transactions[1])
    assert postgres.execute_sql("TABLE t") == [(1,), (2,)]


def test_a_role_needs_few_privileges_and_its_password_is_never_shown(postgres, writer, monkeypatch):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY); DROP ROLE IF EXISTS guarded")
    writer()  # Creates tidegate_commits, which the role may not.
    postgres.execute_sql(
        "CREATE ROLE guarded LOGIN PASSWORD 'right'; GRANT USAGE ON SCHEMA public TO guarded; "
        "GRANT SELECT, INSERT, UPDATE ON t, tidegate_commits TO guarded"
    )
    monkeypatch.setenv("DB_PASSWORD", "right")
    options = {"url": postgres.url.replace("tester", "guarded"), "password": tg.Env("DB_PASSWORD"), "key": "k"}
    writer(**options).commit(prepare_transaction(writer(**options), [(1,)]))
    assert postgres.execute_sql("TABLE t") == [(1,)]

    for password in ("sesame", "sesame%zz", "sesame/x", "x@sesame"):
        url = postgres.url.replace("tester@", f"guarded:{password}@").partition("&")[0]
        sink = tg.PostgresSink("t", url=url)
        with pytest.raises(tg.TidegateError) as raised:
            open_writer(sink)
        assert "sesame" not in "".join([*traceback.format_exception(raised.value), repr(sink), sink.describe()])


def test_csv_header_matches_normalized_column_name(postgres, tmp_path):
    postgres.execute_sql("CREATE TABLE t (unit_price numeric)")
    (tmp_path / "a.csv").write_text("Unit Price\n1.5\n")
    job = tg.Job()
    job.read(tg.CsvSource(tmp_path / "a.csv")).write(tg.PostgresSink("t", url=postgres.url))
    job.run(inline=True)
    assert postgres.execute_sql("SELECT * FROM t") == [(1.5,)]


def test_python_values_that_share_no_polars_type_are_exact(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n bigint, d numeric, zoned timetz, plain timestamp, many timestamp[])")
    zone, utc_time = timezone(timedelta(hours=2)), datetime(2026, 1, 1, 10)
    noon = datetime(2026, 1, 1, 12, tzinfo=zone)
    rows = [(2**53 + 3, Decimal("1." + "1" * 42), noon.timetz(), noon.isoformat(), [noon]), (4.0, Decimal("NaN"))]
    write_and_commit(writer(), [rows[0], (*rows[1], None, noon, [noon.isoformat()])])
    first, second = postgres.execute_sql("TABLE t")
    assert first == (*rows[0][:3], utc_time, [utc_time]) and first[2].utcoffset() == timedelta(hours=2)
    assert second[0] == 4 and second[1].is_nan() and second[3:] == (utc_time, [utc_time])


@pytest.mark.parametrize("key", [(), "id"])
def test_rows_with_different_fields_are_applied_in_order(postgres, writer, key):
    postgres.execute_sql('CREATE TABLE t (position serial, id int PRIMARY KEY, "$$ %s" int REFERENCES t)')
    records = [{"id": n, "$$ %s": n + 1} if n % 3 else {"id": n} for n in range(30, 0, -1)]
    write_and_commit(writer(key=key), records[:11], records[11:])
    assert postgres.execute_sql("SELECT id FROM t ORDER BY position") == [(record["id"],) for record in records]


def test_upserts_can_swap_values_of_second_unique_index(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, v text UNIQUE); INSERT INTO t VALUES (1, 'a'), (2, 'b')")
    write_and_commit(writer(key="k"), [(2, "spare"), (1, "b"), (2, "a")])
    assert postgres.execute_sql("TABLE t ORDER BY k") == [(1, "b"), (2, "a")]


def test_upsert_after_rebalance_keeps_latest_record(postgres):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, v int)")
    job = tg.Job(parallelism=3, batch_size=4)
    updates = job.read([{"k": k, "v": v} for v in range(5) for k in range(7)]).rebalance().map(dict)
    updates.write(tg.PostgresSink("t", url=postgres.url, key="k"))
    job.run(inline=True)
    assert postgres.execute_sql("SELECT DISTINCT v FROM t") == [(4,)]


@pytest.mark.parametrize(
    "transform",
    [
        lambda rows: rows,
        lambda rows: rows.filter(lambda row: len(row) == 3),
        lambda rows: rows.assign_time("k").select("k", "a", b=tg.col("b") * 1),
        lambda rows: rows.map(lambda row: dict(zip("kab", row, strict=True))).map(lambda row: {**row}),
        lambda rows: rows.flat_map(lambda row: [row]).select("k", "a", "b"),
        lambda rows: rows.key_by("k", "b").distinct(),
    ],
    ids=["direct", "filter", "select", "map", "flat_map", "distinct"],
)
@pytest.mark.parametrize("batch_size", [1, None])
def test_upsert_writes_json_null_but_not_absent_field(postgres, tmp_path, transform, batch_size):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, a int, b int); INSERT INTO t VALUES (2, 8, 9)")
    (tmp_path / "a.jsonl").write_text('{"k":1,"a":2,"b":3}\n{"k":1,"b":4}\n{"k":2,"a":null}\n')
    job = tg.Job(batch_size=batch_size)
    transform(job.read(tg.JsonSource(tmp_path / "a.jsonl"))).write(tg.PostgresSink("t", url=postgres.url, key="k"))

    job.run(inline=True)

    assert postgres.execute_sql("SELECT * FROM t ORDER BY k") == [(1, 2, 4), (2, None, 9)]


def test_upsert_keeps_field_that_kafka_message_lacks(postgres, kafka, topic):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, a int, b int)")
    kafka.send_messages(topic, ['{"k":1,"a":2,"b":3}', '{"k":1,"b":null}'], partition=0)
    job = tg.Job()
    job.read(tg.KafkaSource(topic, servers=kafka.servers, end="latest")).write(
        tg.PostgresSink("t", url=postgres.url, key="k")
    )

    job.run(inline=True)

    assert postgres.execute_sql("TABLE t") == [(1, 2, None)]


def test_skip_nulls_keeps_stored_values(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY, a int, b int)")
    write_and_commit(writer(key="k", skip_nulls=True), tg.to_frame([{"k": 1, "a": 2}, {"k": 1, "b": 3}]))
    assert postgres.execute_sql("TABLE t") == [(1, 2, 3)]


def test_only_invalid_rows_are_rejected(postgres):
    postgres.execute_sql("CREATE TABLE t (n smallint, s text)")
    records = [{"n": n, "s": "ok"} for n in range(9)]
    records[1]["s"], records[4]["n"], records[7]["extra"] = "\0", 70_000, 1
    reasons = {}
    context = tg.WriteContext(
        *("job", "step", "run", 1, 0, 1, False, False, float), reject=lambda r, text: reasons.update({r["n"]: text})
    )
    sink_writer = tg.PostgresSink("t", url=postgres.url).open(context)
    write_and_commit(sink_writer, records)
    sink_writer.close(True)
    assert postgres.execute_sql("SELECT n FROM t") == [(0,), (2,), (3,), (5,), (6,), (8,)]
    assert len(reasons) == 3 and "'s'" in reasons[1] and "column n" in reasons[70_000] and "'extra'" in reasons[7]


def test_view_and_row_level_security_accept_appends(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (n int); CREATE VIEW v AS TABLE t; DROP ROLE IF EXISTS tenant")
    write_and_commit(writer("v"), [(2,), (1,)])
    postgres.execute_sql(
        "CREATE ROLE tenant LOGIN; GRANT USAGE ON SCHEMA public TO tenant; GRANT SELECT, INSERT ON t TO tenant; "
        "ALTER TABLE t ENABLE ROW LEVEL SECURITY; CREATE POLICY positive ON t USING (n > 0)"
    )
    url = postgres.url.replace("tester", "tenant")
    with pytest.raises(tg.DataError, match="cannot record its commits") as raised:
        writer(url=url)
    postgres.execute_sql(re.search("GRANT.*", str(raised.value))[0])
    write_and_commit(writer(url=url), [(4,), (3,)])
    assert postgres.execute_sql("TABLE t") == [(2,), (1,), (4,), (3,)]


def test_deferrable_key_and_read_only_view_are_rejected_on_open(postgres, writer):
    postgres.execute_sql("CREATE TABLE t (k int PRIMARY KEY DEFERRABLE); CREATE VIEW v AS SELECT max(k) FROM t")
    with pytest.raises(tg.DataError, match="t_pkey of t is DEFERRABLE"):
        writer(key="k")
    with pytest.raises(tg.DataError, match="cannot insert into view"):
        writer("v")
