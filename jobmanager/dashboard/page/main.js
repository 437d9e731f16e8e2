// Polls the job manager's status every second, and renders the view that the URL fragment selects.

import { drawCharts } from "./charts.js";
import { createClusterView } from "./cluster.js";
import { buildLink, createElement, createPanel, updateChildren } from "./dom.js";
import { drawGraph, setZoom } from "./graph.js";
import { createJobDetails, createJobSummary } from "./job.js";

const token = new URLSearchParams(location.search).get("token");
const getElement = (id) => document.getElementById(id);
const getRoute = (url = location) => new URLSearchParams(url.hash.slice(1));
let latestRequestId = 0; // The response to an earlier request must not replace that to a later one.

async function fetchJson(path) {
  const options = { headers: { Authorization: `Bearer ${token}` }, signal: AbortSignal.timeout(10_000) };
  const response = await fetch(path, options);
  if (response.status === 401) location.reload(); // The secret has changed. The server's page says what to do.
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

function createUnknownJobView(name) {
  return createPanel(
    "Unknown job",
    createElement("p", "This cluster has no job named ", createElement("b", name), "."),
    createElement(
      "p",
      ["Choose one from ", createElement("a", { href: "#" }, "the job list"), ", or start it with "],
      [createElement("code", "tidegate submit job.py"), ". For a job that a script ran, or that ended long ago, use "],
      [createElement("code", "tidegate status JOB"), "."],
    ),
  );
}

async function refreshPage() {
  const requestId = ++latestRequestId;
  const route = getRoute();
  let cluster, job, history;
  try {
    cluster = await fetchJson("api/cluster");
    job = cluster.jobs.find(({ name }) => name === route.get("job"));
    history = job && (await fetchJson(`api/history?${new URLSearchParams({ job: job.name })}`));
  } catch {
    document.body.classList.add("offline");
    getElement("connection").textContent = "The job manager does not respond. Retrying…";
    return;
  }
  if (requestId !== latestRequestId) return;
  document.body.classList.remove("offline");
  document.title = job ? `${job.name} · Tidegate` : "Tidegate";
  getElement("connection").textContent = cluster.address;
  const createTab = (each) => createElement(each === job ? "a.current" : "a", { href: buildLink({ job: each.name }) }, each.name);
  updateChildren(getElement("jobs"), cluster.jobs.filter((each) => each === job || each.workers.length).map(createTab));
  getElement("graph").hidden = !job;
  getElement("charts").hidden = !history?.length;
  const summary = job ? createJobSummary(job) : route.has("job") ? createUnknownJobView(route.get("job")) : createClusterView(cluster);
  updateChildren(getElement("top"), summary);
  updateChildren(getElement("bottom"), job && createJobDetails(job, route.get("step")));
  if (job) {
    drawGraph(job, route.get("step"));
    drawCharts(getElement("charts"), job, history);
  }
}

async function refreshPeriodically() {
  try {
    if (!document.hidden) await refreshPage();
  } finally {
    setTimeout(refreshPeriodically, 1000);
  }
}

addEventListener("hashchange", async ({ oldURL }) => {
  if (getRoute().get("job") !== getRoute(new URL(oldURL)).get("job")) {
    scrollTo(0, 0);
    setZoom(null);
  }
  await refreshPage();
  document.querySelector(".fold[aria-expanded=true]")?.scrollIntoView({ block: "center", behavior: "smooth" });
});
refreshPeriodically();
