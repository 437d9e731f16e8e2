// A job's view, apart from its graph and charts.

import { buildLink, createBadge, createBar, createElement, createPanel, createTable, createTile } from "./dom.js";
import { formatByteSize, formatClockTime, formatCount, formatDuration, formatEventTime, formatRate } from "./format.js";

const MAX_CHECKPOINT_ROWS = 10;

export const listSteps = (job) => job.chains.flatMap((chain) => chain.steps);

/** Ignore inherited properties, because a step may be named "constructor". */
export const getStepMetrics = (steps, name) => (steps && Object.hasOwn(steps, name) ? steps[name] : null);

export const getReadRate = (job) =>
  listSteps(job)
    .filter((step) => step.kind === "source")
    .reduce((sum, step) => sum + (getStepMetrics(job.steps, step.name)?.rate_out ?? 0), 0);

export function createJobSummary(job) {
  const progress = job.progress != null && job.workers.length ? ` · ${Math.floor(job.progress * 100)}% read` : "";
  const createExplanation = ({ topic, text, warning }) => createElement(warning ? "li.warning" : "li", createElement("b", topic), createElement("span", text));
  return [
    createElement(
      "div.title",
      createElement("h1", job.name),
      createBadge(job.state),
      createElement("span.secondary", `${formatDuration(job.updated - job.started)} · parallelism ${job.parallelism}${progress}`),
    ),
    createElement(
      "div.tiles",
      createTile("Reading", formatRate(getReadRate(job))),
      createTile("Read", formatCount(job.records_read)),
      createTile("Written", formatCount(job.records_written)),
      createTile("Late", formatCount(job.late_records), job.late_records ? "warning" : "plain"),
      createTile("Rejected", formatCount(job.rejected_records), job.rejected_records ? "warning" : "plain"),
      createTile("Watermark", formatEventTime(job.watermark), "wide"),
      createTile("Checkpoint", job.last_checkpoint ?? "–"),
      createTile("Restarts", job.restarts, job.restarts ? "warning" : "plain"),
    ),
    job.error && createPanel("Error", createElement("pre.error", job.error)),
    job.explanations.length > 0 && createPanel("Diagnostics", createElement("ul.explanations", job.explanations.map(createExplanation))),
  ];
}

export function createJobDetails(job, selectedStep) {
  const createFailure = ({ time, message }) => createElement("div.failure", createElement("time", formatClockTime(time)), createElement("pre", message));
  const failures = job.failures.toReversed().map(createFailure);
  const userMetricRows = listUserMetrics(job);
  return [
    job.samples.length > 0 && createPanel("Latest late and rejected records", job.samples.toReversed().map(createSample)),
    createPanel(
      "Steps",
      createStepTable(job, selectedStep),
      job.restored_from != null && createElement("p.secondary", `In and Out count from checkpoint ${job.restored_from}, where this attempt began.`),
    ),
    createElement(
      "div.pair",
      createPanel("Checkpoints", createCheckpointTable(job)),
      createElement(
        "div",
        createPanel("Failures", failures.length ? failures : createElement("p.empty", "None.")),
        userMetricRows.length > 0 && createPanel("Your metrics", createTable(["Name", "Where", ">Value"], userMetricRows)),
      ),
    ),
  ];
}

function createSample({ time, step, reason, detail, record }) {
  return createElement(
    "div.sample",
    createElement("time", formatClockTime(time)),
    createElement(
      "div",
      createElement("p", createElement("span.badge.warning", reason), createElement("b", step)),
      createElement("pre.record", record),
      createElement("pre", detail),
    ),
  );
}

function createCompilationNote(description) {
  if (!description) return null;
  return createElement("div.subtask", description === "compiled" ? description : `not compiled: ${description}`);
}

function createStepTable(job, selectedStep) {
  const createRow = (title, kind, step) => [
    title,
    kind === "source" ? "–" : formatCount(step.records_in),
    kind === "sink" ? "–" : formatCount(step.records_out),
    kind === "source" ? "–" : formatRate(step.rate_in),
    kind === "sink" ? "–" : formatRate(step.rate_out),
    createBar(step.load, "load"),
    createBar(step.back_pressure, "pressure"),
    formatEventTime(step.watermark),
  ];
  const createSubtaskRows = (name, kind) =>
    job.workers.flatMap(({ metrics, pid, host }, number) =>
      metrics ? [createRow(createElement("span.subtask", `worker ${number} · pid ${pid} on ${host}`), kind, metrics.steps[name])] : [],
    );
  const rows = listSteps(job)
    .filter(({ name }) => getStepMetrics(job.steps, name))
    .flatMap(({ name, kind }) => {
      const open = name === selectedStep;
      const href = buildLink(open ? { job: job.name } : { job: job.name, step: name });
      const link = createElement("a.fold", { href, "aria-expanded": open }, name);
      const title = [link, createCompilationNote(job.steps[name].compilation)];
      return [createRow(title, kind, job.steps[name]), ...(open ? createSubtaskRows(name, kind) : [])];
    });
  const headings = ["Step", ">In", ">Out", ">Rate in", ">Rate out", "Load", "Back-pressure", ">Watermark"];
  return createTable(headings, rows, "No worker has reported yet.");
}

function createCheckpointTable({ checkpoints, pending_checkpoint: pending, updated }) {
  const rows = checkpoints.toReversed().map(({ checkpoint, started, seconds, size, new_size: written, failure }) => [
    checkpoint,
    failure ? [createBadge("failed"), failure] : createBadge("complete"),
    formatClockTime(started),
    formatDuration(seconds),
    ...[size, written].map((each) => (failure ? "–" : formatByteSize(each))),
  ]);
  if (pending) {
    const { checkpoint, started } = pending;
    rows.unshift([checkpoint, createBadge("waiting"), formatClockTime(started), formatDuration(updated - started), "–", "–"]);
  }
  return createTable(["Number", "State", ">Started", ">Duration", ">Size", ">Written"], rows.slice(0, MAX_CHECKPOINT_ROWS), "None yet.");
}

function listUserMetrics(job) {
  const gauges = job.workers.flatMap(({ metrics }, number) =>
    Object.entries(metrics?.steps ?? {}).flatMap(([step, { gauges }]) =>
      Object.entries(gauges).map(([name, value]) => [name, `${step}, worker ${number}`, value == null ? "–" : formatCount(value)]),
    ),
  );
  return [...Object.entries(job.counters).map(([name, value]) => [name, "all steps", formatCount(value)]), ...gauges];
}
