"""The job manager's HTTP endpoints, on a local cluster."""

import json
import os
import re
import signal
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.parse import quote
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from support.cluster import ROOT, run_tidegate, wait_for_job, wait_until
from tidegate.jobmanager.dashboard.prometheus import PrometheusExporter
from tidegate.runtime.wire.status import ClusterStatus, JobStatus

JOB_NAME = '<img src=x> "bids"/1'
STEP_NAME = "<script>document.title = 'run'</script>"
JOB_SOURCE = f"""
    seen, last = tg.Counter("seen"), tg.Gauge('last "t"')

    def check_bid(bid):
        if os.path.exists("fail") and bid[1] % 2:
            os.remove("fail")
            raise ValueError("<b>bad</b> bid")
        seen.inc()
        last.set(bid[1])
        return bid

    job = tg.Job({JOB_NAME!r}, parallelism=2, checkpoint_every="300ms")
    bids = job.read([(n % 5, n * 100) for n in range(1, 100_000)], time=1, max_delay="0s", rate=100)
    bids = bids.map(lambda bid: (bid[0], bid[1] + 1)).map(check_bid).name({STEP_NAME!r})
    bids.key_by(0).window(tg.Tumbling("1s")).sum(1).name("constructor").write(tg.JsonSink("out"))
    job.run()
"""


def http_get(url, token=None):
    request = Request(url, headers={"Authorization": f"Bearer {token}"} if token else {})
    try:
        with build_opener(ProxyHandler({})).open(request, timeout=60) as response:
            return response.status, response.read().decode()
    except HTTPError as error:
        with error:
            return error.code, error.read().decode()


def start_dashboard(cluster):
    return re.search(r"Dashboard: (http://127\.0\.0\.1:\d+/\?token=\w+)", cluster.start(2).stdout)[1]


def test_page_updates_after_worker_kill_and_job_error(write_job_script, cluster, page):
    from playwright.sync_api import expect

    address, errors, requested = start_dashboard(cluster), [], set()
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: message.type == "error" and errors.append(message.text))
    page.on("request", lambda request: requested.add(request.url))
    page.goto(address)
    expect(page.locator("main")).to_contain_text("None yet")

    run_tidegate("submit", "--detach", write_job_script(JOB_SOURCE))
    page.locator("main").get_by_role("link", name=JOB_NAME).first.click()
    expect(page.locator("h1")).to_have_text(JOB_NAME)
    expect(page.locator(".title .badge")).to_have_text("running")
    expect(page.locator(".box")).to_have_count(2)
    expect(page.locator("#edges text")).to_have_text("by key")
    expect(page.locator(".step", has_text=STEP_NAME).locator(".rate")).to_have_text(re.compile(r"^[1-9][\d.]*/s"))
    expect(page.locator(".u-legend").first).to_contain_text(re.compile(r"read[1-9]"))
    expect(page.locator(".badge.complete").first).to_be_visible()
    expect(page.locator(".explanations")).to_contain_text("'constructor'")

    page.locator(".step", has_text="constructor").click()
    pid = wait_for_job(JOB_NAME, lambda job: job.state == "running").workers[1].pid
    expect(page.locator(".subtask").nth(1)).to_contain_text(f"pid {pid} ")
    os.kill(pid, signal.SIGKILL)
    expect(page.locator(".failure")).to_contain_text(re.compile(f"pid {pid} .*SIGKILL"))
    expect(page.locator(".explanations")).to_contain_text("restarted once")
    expect(page.locator(".subtask").nth(1)).not_to_contain_text(f"pid {pid} ")

    Path("fail").touch()
    expect(page.locator(".failure").first).to_contain_text(re.compile(r"in check_bid[\s\S]*ValueError: <b>bad</b> bid"))
    expect(page.locator(".explanations")).to_contain_text("(ValueError: <b>bad</b> bid)")
    assert page.locator("main img, main script, pre b").count() == 0
    assert errors == []
    assert all(url.startswith(address.partition("?")[0]) for url in requested)

    run_tidegate("cluster", "stop")
    expect(page.locator("#connection")).to_contain_text("does not respond")


def test_json_health_and_prometheus(write_job_script, cluster):
    root, token = (address := start_dashboard(cluster)).split("?token=")
    run_tidegate("submit", "--detach", write_job_script(JOB_SOURCE))

    assert http_get(f"{root}health") == (200, '{"status":"ok"}')
    for path in ("", "metrics", "api/cluster", f"api/jobs/{quote(JOB_NAME)}", "api/history"):
        assert [http_get(root + path, invalid_token)[0] for invalid_token in (None, token[:-1], "é")] == [401] * 3
    assert http_get(f"{root}api/jobs/nothing", token)[0] == 404

    def get_job_status():
        code, text = http_get(f"{root}api/jobs/{quote(JOB_NAME, safe='')}", token)
        return code == 200 and (status := json.loads(text))["counters"] and status["last_checkpoint"] and status

    status = wait_until(get_job_status)
    assert status["name"] == JOB_NAME
    assert status["steps"][status["chains"][0]["steps"][0]["name"]]["watermark"] is None  # One worker has no split.
    samples = []

    def get_sample_value(metric, **labels):
        [sample_value] = [
            s.value for s in samples if s.name == f"tidegate_{metric}" and labels.items() <= s.labels.items()
        ]
        return sample_value

    def scrape_consistent_samples():
        """Job counters can come from a checkpoint that is more recent than the last metrics report."""
        families = text_string_to_metric_families(http_get(f"{root}metrics?token={token}")[1])
        samples[:] = [sample for family in families for sample in family.samples]
        step_input_count = get_sample_value("step_records_in_total", step=STEP_NAME, subtask="0")
        return get_sample_value("user_counter_total", job_name=JOB_NAME, name="seen") == step_input_count

    wait_until(scrape_consistent_samples)
    assert (get_sample_value("workers"), get_sample_value("job_running", job_name=JOB_NAME)) == (2, 1)
    seen = get_sample_value("user_counter_total", job_name=JOB_NAME, name="seen")
    assert 0 < seen <= get_sample_value("job_records_read_total")
    assert get_sample_value("user_gauge", name='last "t"', step=STEP_NAME) == seen * 100 + 1
    assert get_sample_value("checkpoint_size_bytes") > 0

    def is_served_by_new_process():
        with suppress(URLError, ConnectionError):
            return json.loads(http_get(f"{root}api/cluster", token)[1])["pid"] != pid

    os.kill(pid := cluster.get_status().pid, signal.SIGKILL)
    wait_until(is_served_by_new_process, "the same address to work again")
    assert cluster.get_status().dashboard == address


def scrape_metrics(exporter, run, records_read):
    totals = {"records_read": records_read, "counters": {"seen": records_read}}
    job = JobStatus(name="job", state="running", run=run, parallelism=1, started=0, updated=0, **totals)
    return exporter.render_metrics(ClusterStatus("", 0, [], [], [job])).decode()


@pytest.mark.parametrize("metric", ["job_records_read_total", "user_counter_total"])
def test_counter_is_monotonic_across_restart_and_resets_with_new_run(metric):
    exporter = PrometheusExporter()
    texts = [scrape_metrics(exporter, *arguments) for arguments in [("a", 100), ("a", 80), ("a", 120), ("b", 5)]]

    assert [float(re.search(rf"{metric}{{.*}} (.*)", text)[1]) for text in texts] == [100, 100, 120, 5]


def test_documented_metrics_match_exported_metrics():
    names = re.findall(r"# TYPE (\w+)", scrape_metrics(PrometheusExporter(), "a", 0))

    assert set(names) == set(re.findall(r"`(tidegate_\w+)`", (ROOT / "docs/observability.md").read_text()))
