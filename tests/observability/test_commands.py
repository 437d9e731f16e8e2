import json
from dataclasses import dataclass
from pathlib import Path

import pytest
from click.testing import CliRunner

import tidegate as tg
from support.cluster import TIDEGATE, run_in_background, run_tidegate, wait_for_job, wait_until
from tidegate.cli.main import main


def parse_json_lines(output):
    return [json.loads(line) for line in output.splitlines()]


def invoke_cli(*arguments):
    """Run a CLI command in this process, which is faster. The command must not load a job's code."""
    return CliRunner().invoke(main, arguments, catch_exceptions=False)


@dataclass
class Order:
    number: int


def test_dead_letters_are_listed_with_their_cause():
    job = tg.Job("orders", on_error="dead_letters")
    job.read([Order(n) for n in range(26)]).map(lambda order: 1 // (order.number // 25)).name("divide").print()
    job.run(inline=True)

    letters = parse_json_lines(invoke_cli("dead-letters", "orders", "--json").stdout)
    assert [letter["record"] for letter in letters] == [{"number": n} for n in range(25)]
    assert all(letter["step"] == "divide" and "ZeroDivisionError" in letter["detail"] for letter in letters)
    result = invoke_cli("dead-letters", "orders")
    assert result.stdout.count('{"number"') == 20 and result.stdout.count("error at 'divide'") == 1
    assert "--limit 0" in result.stderr
    assert invoke_cli("dead-letters", "orders", "--limit", "0").stdout.count('{"number"') == 25
    assert "Known jobs: orders" in invoke_cli("dead-letters", "order").stderr


def test_submitted_job_output_reaches_terminal_and_log(write_job_script, cluster):
    path = write_job_script("""
        def print_number(n):
            print(f"<{n}>" + "é" * 50, "!")
            if n == 0:
                print("to stderr", file=sys.stderr)
            return n
        job = tg.Job(parallelism=2)
        numbers = job.read(range(3000)).rebalance().map(print_number).key_by(lambda n: 0).count_window(3000).sum()
        numbers.map(lambda total: print("waiting", flush=True) or wait_for("go") or total).print("total: ")
        job.run()
    """)
    expected = sorted([*(f"<{n}>{'é' * 50} !" for n in range(3000)), "waiting", "total: 4498500"])
    cluster.start(2)
    with open("attached", "w") as attached, open("followed", "w") as followed:  # noqa: SIM117
        with run_in_background([*TIDEGATE, "submit", path], stdout=attached) as submit:
            wait_until(lambda: "waiting" in Path("attached").read_text(), "the output of a running job")
            with run_in_background([*TIDEGATE, "logs", "job", "--follow", "--json"], stdout=followed) as follow:
                wait_until(lambda: "waiting" in Path("followed").read_text(), "the log of a running job")
                Path("go").touch()
                assert "to stderr" in submit.communicate()[1]
                assert (submit.returncode, follow.wait()) == (0, 0)
    assert sorted(Path("attached").read_text().splitlines()) == expected
    log = parse_json_lines(Path("followed").read_text())
    assert sorted("".join(line["text"] for line in log if line["stream"] == "stdout").splitlines()) == expected
    assert "total: 4498500" in invoke_cli("logs", "job").stdout


def test_state_shows_each_step_type_of_running_job(write_job_script):
    path = write_job_script("""
        from dataclasses import dataclass

        @dataclass
        class Visit:
            page: str

        class StoreLastVisit(tg.ProcessFunction):
            last = tg.ValueState()
            def process_element(self, record, ctx):
                self.last.update(Visit(record["page"]))
                ctx.register_event_time_timer(99_000)
            def on_timer(self, time, ctx):
                pass

        job = tg.Job(parallelism=2, checkpoint_every="200ms")
        records = [{"user": n % 30, "page": f"p{n}", "t": n} for n in range(60)]
        visits = job.read(Live(p0=records), time="t", max_delay="1s").name("visits")
        visits.key_by("user").process(StoreLastVisit()).name("remember").print()
        visits.key_by("user").window(tg.Tumbling("1m")).reduce(lambda a, b: b).name("latest").print()
        table = visits.select("user", "t").with_columns(side=tg.lit("x"))
        table.key_by("user", "side").window(tg.Tumbling("1m")).aggregate(n=tg.Count()).name("counts").print()
        table.upsert("user").name("rows").print()
        table.key_by("user", "side").rolling("1m").aggregate(n=tg.Count()).name("recent").print()
        job.run()
    """)

    def query_state(*arguments):
        return parse_json_lines(run_tidegate("state", "job", *arguments, "--json").stdout)

    with run_in_background([*TIDEGATE, "run", path]):
        status = wait_for_job("job", lambda job: job.records_read == 60 and job.last_checkpoint)
        wait_for_job("job", lambda job: job.last_checkpoint > status.last_checkpoint + 1)
        step_names = {line["step"] for line in parse_json_lines(invoke_cli("state", "job", "--json").stdout)}
        assert step_names == {"visits", "remember", "latest", "counts", "rows", "recent"}
        assert sorted(query_state("remember"), key=lambda line: line["key"]) == [
            {"key": n, "state": {"last": {"page": f"p{n + 30}"}, "timers": [{"clock": "event", "time": 99_000}]}}
            for n in range(30)
        ]
        assert query_state("counts", "--key", '[7, "x"]') == [
            {"key": [7, "x"], "state": {"window_start": 0, "window_end": 60_000, "n": 2}}
        ]
        assert run_tidegate("state", "job", "latest", "--key", "7").stdout == (
            '7: windows=[{"start": 0, "end": 60000, "contents": {"user": 7, "page": "p37", "t": 37}, "firings": 0}]\n'
        )
        assert query_state("rows", "--key", "7") == [{"key": 7, "state": {"latest": {"user": 7, "t": 37, "side": "x"}}}]
        buffered = query_state("recent", "--key", '[7, "x"]')
        assert [line["state"]["buffered input"]["t"] for line in buffered] == [7, 37]
        assert "time of visits" in status.steps
        assert query_state("visits") == [{"key": "p0", "state": {"position": 60, "ended": False, "watermark": -942}}]
        assert "no state for the key 31" in run_tidegate("state", "job", "remember", "--key", "31", check=False).stderr
        assert "'remember'" in invoke_cli("state", "job", "remembr").stderr


@pytest.mark.parametrize("end", ["sums.print(); job.run()", "sums.collect()"])
def test_explain_shows_the_plan_and_runs_nothing(write_job_script, home, end):
    path = write_job_script(f"""
        import polars as pl
        print("script output")
        job = tg.Job(sys.argv[1], parallelism=3)
        big = job.read(pl.DataFrame({{"n": [1, 2]}})).filter(tg.col("n") > 1).name("big")
        sums = big.map(lambda row: row.n).name("unpack").key_by(lambda n: n).sum().name("sums")
        {end}
        open("ran", "w")
    """)
    if "collect" in end:
        plan = json.loads(run_tidegate("explain", "--json", path, "plan").stdout)
        assert [chain["steps"][0]["name"] for chain in plan["chains"]] == ["read a DataFrame", "sums"]
    else:
        text = run_tidegate("explain", path, "plan").stdout
        assert text.startswith("Job 'plan': 2 chains on 3 workers.")
        assert "columns  big\n  Python   unpack" in text and "shuffled by key\n  Python   sums" in text
    assert not Path("ran").exists() and not list(home.glob("jobs/*"))
