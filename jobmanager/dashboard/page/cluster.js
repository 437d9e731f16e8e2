// The cluster view: jobs and workers.

import { buildLink, createBadge, createElement, createPanel, createTable, createTile } from "./dom.js";
import { formatCount, formatDuration, formatEventTime, formatRate } from "./format.js";
import { getReadRate } from "./job.js";

export function createClusterView({ jobs, workers, task_managers: managers }) {
  const countWarnings = (job) => job.explanations.filter((each) => each.warning).length;
  const createJobLink = (name) => createElement("a", { href: buildLink({ job: name }) }, name);
  const failed = jobs.filter((job) => job.state === "failed").length;
  const jobRows = jobs
    .toSorted((a, b) => Math.sign(b.workers.length) - Math.sign(a.workers.length) || b.started - a.started)
    .map((job) => [
      createJobLink(job.name),
      [createBadge(job.state), countWarnings(job) > 0 && createElement("span.badge.warning", `${countWarnings(job)} ${countWarnings(job) === 1 ? "warning" : "warnings"}`)],
      formatDuration(job.updated - job.started),
      formatRate(getReadRate(job)),
      formatCount(job.records_read),
      formatCount(job.records_written),
      formatEventTime(job.watermark),
      job.last_checkpoint ?? "–",
      job.restarts,
    ]);
  const workerRows = workers.map(({ name, host, pid, job }) => [name, host, pid, job ? createJobLink(job) : "free"]);
  return [
    createElement("div.title", createElement("h1", "Cluster")),
    createElement(
      "div.tiles",
      createTile("Jobs running", jobs.filter((job) => job.workers.length).length),
      createTile("Jobs failed", failed, failed ? "bad" : "plain"),
      createTile("Reading", formatRate(jobs.reduce((sum, job) => sum + getReadRate(job), 0))),
      createTile("Workers in use", `${workers.filter((worker) => worker.job).length} of ${workers.length}`),
      createTile("Task managers", managers.length),
    ),
    createPanel(
      "Jobs",
      createTable(
        ["Job", "State", ">Time", ">Reading", ">Read", ">Written", ">Watermark", ">Checkpoint", ">Restarts"],
        jobRows,
        ["None yet. Start one with ", createElement("code", "tidegate submit job.py"), "."],
      ),
    ),
    createPanel("Workers", createTable(["Worker", "Host", "Process", "Job"], workerRows)),
  ];
}
