"""What an operator sees in a browser: history, samples, the graph, navigation, messages and contrast."""

import os
import re
import signal

import pytest
from observability.test_dashboard import start_dashboard

from support.cluster import run_tidegate, wait_for_job

LONG_NAME = "orders_enriched_with_customer_lifetime_value_" * 3
ORDERS_JOB = f"""
    def parse_order(order):
        if order[0] == "<b>x</b>":
            raise ValueError("<i>bad</i> order")
        return order

    job = tg.Job("orders", on_error="dead_letters", checkpoint_every="200ms")
    records = [("a", 10), ("<b>x</b>", 20), ("a", 70_000), ("too late", 30)]
    orders = job.read(Live(p0=records), time=1, max_delay="0s").map(parse_order).name("parse")
    late = tg.SideOutput("stale")
    sums = orders.key_by(0).window(tg.Tumbling("1m")).side_output_late_data(late).sum(1).name("sums")
    sums.get_side_output(late).write(tg.JsonSink("late"), name="late sink")
    for index in range(5):
        sums = sums.key_by(0).sum(1).name(f"{LONG_NAME}{{index}}")
    sums.union(orders).write(tg.JsonSink("out"), name="main sink")
    job.run()
"""
FAILING_JOB = """
    job = tg.Job("failing")
    job.read([0]).map(lambda divisor: 1 / divisor).print()
    job.run()
"""
LIST_CONTRAST_RATIOS = """() => {
  const context = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
  const getLuminance = (colors) => {
    for (const color of colors) { context.fillStyle = color; context.fillRect(0, 0, 1, 1); }
    const channels = [...context.getImageData(0, 0, 1, 1).data].map((value) => value / 255);
    const [r, g, b] = channels.map((value) => (value <= 0.04045 ? value / 12.92 : ((value + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  const listBackgrounds = (node) =>
    node ? [...listBackgrounds(node.parentElement), getComputedStyle(node).backgroundColor] : [];
  const hasText = (node) => [...node.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
  return [...document.querySelectorAll("body *")].filter(hasText).map((node) => {
    const style = getComputedStyle(node);
    const color = node.tagName === "text" ? style.fill : style.color;
    const ratio = getLuminance(listBackgrounds(node)) / getLuminance([color]);
    return [Math.max(ratio, 1 / ratio), node.textContent];
  });
}"""


@pytest.fixture
def expect(page):
    from playwright.sync_api import expect

    return expect


def assert_samples_are_text(page, expect):
    expect(page.locator(".sample", has_text="too late")).to_contain_text(re.compile("late.*sums.*side output"))
    traceback_pattern = re.compile(r"<b>x</b>[\s\S]*in parse_order[\s\S]*ValueError: <i>bad</i> order")
    expect(page.locator(".sample", has_text="parse_order")).to_contain_text(traceback_pattern)
    assert page.locator(".sample pre *").count() == 0


def assert_edges_connect_their_steps(page, expect):
    expect(page.locator("#edges path.side")).to_have_attribute("data-source", "sums")
    expect(page.locator("#edges path.side")).to_have_attribute("data-target", "late sink")
    expect(page.locator('#edges path[data-target="main sink"]')).to_have_count(2)
    edges_behind_boxes = page.evaluate("""() => [...document.querySelectorAll("#edges path")].filter((path) => {
      const points = [...Array(80).keys()].map((n) => path.getPointAtLength(((n + 10) / 100) * path.getTotalLength()));
      return [...document.querySelectorAll(".box")].some((box) => points.some(({ x, y }) =>
        x > box.offsetLeft + 2 && x < box.offsetLeft + box.offsetWidth - 2
        && y > box.offsetTop + 2 && y < box.offsetTop + box.offsetHeight - 2));
    }).length""")
    assert edges_behind_boxes == 0


def assert_graph_fits_and_zooms(page):
    def has_overflow(selector):
        return page.eval_on_selector_all(selector, "nodes => nodes.some((node) => node.scrollWidth > node.clientWidth)")

    for width in (1360, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.get_by_role("button", name="Fit").click()
        assert not has_overflow("html, #viewport, .step, .step b")
        fitted_box = (sink := page.locator('.step[data-step="main sink"]')).bounding_box()
        assert fitted_box["x"] + fitted_box["width"] < width and fitted_box["width"] > 140
        page.get_by_role("button", name="Zoom in").click()
        assert sink.bounding_box()["width"] > 1.4 * fitted_box["width"] and not has_overflow("html")


def test_job_view(write_job_script, cluster, page, expect):
    url = start_dashboard(cluster)
    run_tidegate("submit", "--detach", write_job_script(ORDERS_JOB))

    page.goto(f"{url}#job=orders")

    assert_samples_are_text(page, expect)
    assert_edges_connect_their_steps(page, expect)
    assert_graph_fits_and_zooms(page)
    for color_scheme in ("light", "dark"):
        page.emulate_media(color_scheme=color_scheme)
        assert min(page.evaluate(LIST_CONTRAST_RATIOS))[0] >= 4.5


def test_history_survives_takeover_and_cluster_restart(write_job_script, cluster, page, expect):
    url = start_dashboard(cluster)
    assert run_tidegate("submit", write_job_script(FAILING_JOB), check=False).returncode
    run_tidegate("submit", "--detach", write_job_script(ORDERS_JOB))
    worker_pid = wait_for_job("orders", lambda job: job.last_checkpoint and len(job.samples) > 1).workers[0].pid
    os.kill(worker_pid, signal.SIGKILL)
    wait_for_job("orders", lambda job: job.restarts and job.state == "running")

    os.kill(cluster.get_status().pid, signal.SIGKILL)
    wait_for_job("orders", lambda job: job.taken_over_at)
    page.goto(f"{url}#job=orders")

    expect(page.locator(".failure")).to_contain_text(f"pid {worker_pid} ")
    expect(page.locator(".explanations")).to_contain_text("took it over")
    assert_samples_are_text(page, expect)

    run_tidegate("cluster", "stop")
    page.goto(start_dashboard(cluster))
    page.locator("main").get_by_role("link", name="failing").click()

    expect(page.locator(".title .badge")).to_have_text("failed")
    expect(page.locator(".failure").first).to_contain_text("ZeroDivisionError")


def test_navigation_and_messages(write_job_script, cluster, page, expect):
    url = start_dashboard(cluster)
    run_tidegate("submit", "--detach", write_job_script(ORDERS_JOB))
    page.set_viewport_size({"width": 390, "height": 250})
    page.goto(url)
    (job_link := page.locator("main").get_by_role("link", name="orders").last).scroll_into_view_if_needed()
    assert page.evaluate("scrollY") > 0

    job_link.click()

    expect(page.locator("h1")).to_have_text("orders")
    assert page.evaluate("scrollY") == 0

    page.goto(f"{url}#job=absent")
    expect(page.locator("main")).to_contain_text("no job named absent.Choose one from the job list")
    assert page.goto(url.partition("?")[0]).status == 401
    expect(page.locator("main")).to_contain_text("Run tidegate cluster status")
