"""The scripts in examples/sql run, and a mistake in a script is reported with its position."""

import json
from datetime import UTC, datetime
from pathlib import Path

import polars as pl
import pytest
from click.testing import CliRunner
from connectors.conftest import kafka, postgres, postgres_server, topic  # noqa: F401 - These are fixtures.

import tidegate as tg
from support.kafka import read_topic
from tidegate.api.sql.script import build_script_job
from tidegate.cli.main import main

EXAMPLES = Path(__file__).parents[2] / "examples" / "sql"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_example(name, replacements=()):
    text = (EXAMPLES / f"{name}.sql").read_text()
    for old, new in dict(replacements).items():
        text = text.replace(old, new)
    build_script_job(text, name).run(inline=True)


def write_json_lines(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def test_clicks_per_minute():
    clicks = [("ann", 1000), ("ann", 2000), ("bo", 61_000)]
    write_json_lines("clicks.jsonl", ({"visitor": v, "url": "http://a.test/p?x=1", "epoch_ms": ms} for v, ms in clicks))

    run_example("clicks_per_minute")

    rows = pl.read_parquet("page_views/day=1970-01-01/*.parquet").select("minute", "page", "views", "visitors").rows()
    assert sorted(rows) == [(datetime(1970, 1, 1, 0, minute, tzinfo=UTC), "/p", 2 - minute, 1) for minute in (0, 1)]


def test_route_logs():
    Path("access.log").write_text('"GET /a" 200 1250ms\n"PUT /b" 503 20ms\nnoise\n')

    run_example("route_logs")

    assert pl.read_ndjson("errors/*.jsonl").rows() == [("/b", 503)]
    assert pl.read_csv("slow_requests/*.csv").rows() == [("/a", 1.3)]


def test_convert_currency_reads_files_with_and_without_a_header(capsys):
    Path("orders.csv").write_text("1,7,10.00,USD,2024-01-01 10:00:00\n2,8,10.00,USD,2024-01-02 10:00:00\n")
    Path("rates.csv").write_text(
        "currency,euros,valid_from\nUSD,0.9005,2024-01-01 00:00:00\nUSD,0.8,2024-01-02 00:00:00\n"
    )
    Path("customers.csv").write_text("7;Ann\n")

    run_example("convert_currency")

    lines = sorted(capsys.readouterr().out.splitlines())
    assert lines == ["id=1, customer=Ann, euros=9.01", "id=2, customer=unknown, euros=8.00"]


def test_top_products(postgres):  # noqa: F811
    items = [{"product": name, "category": "tea", "quantity": n} for name, n in zip("abcc", (5, 4, 3, 3))]
    write_json_lines("orders.jsonl", [{"id": 1, "items": items[:3]}, {"id": 2, "items": items[3:]}])
    columns = "category text, ranking bigint, product text, sold bigint, PRIMARY KEY (category, ranking)"
    postgres.execute_sql(f"CREATE TABLE top_products ({columns})")

    run_example("top_products", {"postgresql://localhost:5432/shop": postgres.url})

    rows = postgres.execute_sql("SELECT ranking, product, sold FROM top_products ORDER BY ranking")
    assert rows == [(1, "c", 6), (2, "a", 5)]


def test_account_balances_and_reading_them_back(kafka, topic, capsys):  # noqa: F811
    transfers = [("t1", 5), ("t1", 5), ("t2", -2)]
    kafka.send_messages(topic, [json.dumps({"id": id_, "account": "ann", "amount": n}) for id_, n in transfers])
    addresses = {"localhost:9092": kafka.servers, "'transfers'": f"'{topic}'", "'balances'": f"'{topic}-out'"}
    addresses["'value.format'"] = "'sink.delivery-guarantee' = 'at-least-once', 'value.format'"

    run_example("account_balances", addresses)
    reader = f"""CREATE TABLE b (account STRING PRIMARY KEY NOT ENFORCED, balance INT) WITH (
        'connector' = 'upsert-kafka', 'topic' = '{topic}-out', 'properties.bootstrap.servers' = '{kafka.servers}',
        'key.format' = 'json', 'value.format' = 'json', 'scan.bounded.mode' = 'latest-offset'); SELECT * FROM b"""
    build_script_job(reader, "reader").run(inline=True)

    assert read_topic(kafka.servers, f"{topic}-out")
    assert capsys.readouterr().out.splitlines()[-1] == "account=ann, balance=3, op=insert"


TABLE = "CREATE TABLE t (n INT) WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'csv');\n"


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (TABLE.replace("'path'", "'pth'"), r"no option 'pth'\. Did you mean 'path'\?(?s:.*)line 1, column 58"),
        (TABLE.replace("filesystem", "file-system"), "Did you mean 'filesystem'"),
        (TABLE + "SET 'parallelism' = '2'", r"Did you mean 'parallelism.default'(?s:.*)line 2"),
        (TABLE + "SET 'table.local-time-zone' = 'Asia/Tokyo'", "cannot be 'asia/tokyo'"),
        (TABLE + "INSERT INTO t VALUES ('a')", "The column 'n' is INT, but"),
        (TABLE + "INSERT INTO t VALUES (1, 2)", "must have these: n"),
        (TABLE + "INSERT INTO t SELECT COUNT(*) FROM (VALUES (1))", "can only append"),
        (TABLE + "INSERT OVERWRITE t VALUES (1)", "Expected INTO"),
        (TABLE + TABLE, "already exists"),
        (TABLE + "ALTER TABLE t", "Expected CREATE TABLE"),
        (TABLE + "DROP TABLE t; SELECT * FROM t", "no table 't'"),
        (TABLE + "SET 'table.exec.mini-batch.size' = '5'", "sized automatically"),
        (TABLE, "nothing to run"),
    ],
)
def test_mistake_in_a_script_is_refused(script, message):
    with pytest.raises(tg.PlanError, match=message):
        build_script_job(script, "job")


def test_tables_are_created_from_other_tables_and_queries(capsys):
    write_json_lines("in.json", [{"n": 1}])
    script = """
        DROP TABLE IF EXISTS base;
        CREATE TABLE base (n INT, m AS n + 1) WITH ('connector' = 'filesystem', 'path' = 'none', 'format' = 'json');
        CREATE TABLE source WITH ('path' = 'in.json') LIKE base;
        CREATE TABLE copy WITH ('connector' = 'print') AS SELECT m FROM source;
        CREATE TABLE sink (part STRING) PARTITIONED BY (part) WITH ('path' = 'out') LIKE base (EXCLUDING GENERATED);
        INSERT INTO sink PARTITION (part = 'a') SELECT m FROM source;
    """

    build_script_job(script, "job").run(inline=True)

    assert capsys.readouterr().out == "m=2\n"
    assert pl.read_ndjson("out/part=a/*.jsonl").rows() == [(2, "a")]


def test_json_has_flinks_notation_of_timestamps_and_decimals():
    script = """
        CREATE TABLE t (times ARRAY<TIMESTAMP(3)>, item ROW<price DECIMAL(5, 2)>)
        WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'json');
        INSERT INTO t SELECT ARRAY[TIMESTAMP '2024-01-02 03:04:05.678'], ROW(1.15)
    """

    build_script_job(script, "job").run(inline=True)

    (path,) = Path("out").glob("*.jsonl")
    assert json.loads(path.read_text()) == {"times": ["2024-01-02 03:04:05.678"], "item": {"price": 1.15}}


def test_avro_files_are_written_and_read(capsys):
    table = """CREATE TABLE t (price DECIMAL(5, 2), tags MAP<STRING, INT>)
        WITH ('connector' = 'filesystem', 'path' = 'out', 'format' = 'avro');"""

    build_script_job(f"{table} INSERT INTO t VALUES (1.5, MAP['a', 1])", "writer").run(inline=True)
    build_script_job(f"{table} SELECT price, tags['a'] AS a FROM t", "reader").run(inline=True)

    assert capsys.readouterr().out == "price=1.50, a=1\n"
    with pytest.raises(tg.PlanError, match=r"no column 'prise'\. Did you mean 'price'"):
        build_script_job(f"{table.replace('price', 'prise')} SELECT * FROM t", "reader")


@pytest.mark.parametrize("has_envelope", [False, True])
def test_debezium_file_is_a_changelog(has_envelope, capsys):
    def build_event(operation, *rows):
        before, after = (row and {"id": row[0], "n": row[1]} for row in rows)
        event = {"before": before, "after": after, "op": operation}
        return {"schema": {}, "payload": event} if has_envelope else event

    changes = [("c", None, (1, 1)), ("r", None, (2, 2)), ("c", None, (3, 4)), ("u", None, (1, 8))]
    changes += [("u", (2, 2), (4, 16)), ("d", (3, None), None)]
    write_json_lines("changes.json", (build_event(*change) for change in changes))
    script = f"""
        CREATE TABLE t (id INT PRIMARY KEY NOT ENFORCED, n INT) WITH ('connector' = 'filesystem',
            'path' = 'changes.json', 'format' = 'debezium-json', 'debezium-json.schema-include' = '{has_envelope}');
        SELECT SUM(n) AS total FROM t
    """

    build_script_job(script, "job").run(inline=True)

    assert capsys.readouterr().out.splitlines()[-1] == "total=24, op=insert"
    with pytest.raises(tg.JobFailed, match="not a Debezium event"):
        build_script_job(script.replace(f"'{has_envelope}'", f"'{not has_envelope}'"), "other").run(inline=True)


def test_commands_run_and_explain_a_script():
    Path("job.sql").write_text(f"\ufeff{TABLE}INSERT INTO t VALUES (1);\r\nINSERT INTO t (n) VALUES (2); -- Done.")

    assert "write CsvSink(out)" in CliRunner().invoke(main, ["explain", "job.sql"]).output
    assert CliRunner().invoke(main, ["run", "job.sql"]).exit_code == 0
    assert sorted(pl.read_csv("out/*.csv")["n"]) == [1, 2]


def test_sql_command_prints_the_sorted_table():
    Path("trips.csv").write_text("zone,fare\nb,1\na,2\nb,30\n,4\n")

    result = CliRunner().invoke(
        main, ["sql", "SELECT zone, SUM(fare) AS total FROM 'trips.csv' GROUP BY zone ORDER BY MAX(fare) DESC"]
    )

    assert result.output.splitlines() == ["zone  total", "b        31", "NULL      4", "a         2"]


@pytest.mark.parametrize(
    ("arguments", "expected_lines"),
    [
        (["SELECT zone FROM 'trips' LIMIT 1"], ["zone", "Zürich"]),
        (["SELECT HOUR(ts) AS h FROM 'trips/a.txt' ORDER BY -h"], [" h", "11", "10"]),
        (
            ["SELECT 1 FROM 'trips'", "--time=tss"],
            ["Error: No file has the --time column 'tss'. Did you mean 'ts'?"],
        ),
    ],
)
def test_sql_command_reads_a_file_from_a_spreadsheet(arguments, expected_lines):
    Path("trips").mkdir()
    Path("trips/a.txt").write_text("zone\tts\r\nZürich\t2024-01-01 10:00\r\nBern\t2024-01-01 11:00\r\n", "cp1252")

    result = CliRunner().invoke(main, ["sql", "--encoding", "cp1252", *arguments])

    assert result.output.splitlines() == expected_lines
