// The dataflow graph, which fits its panel until the user zooms.

import { buildLink, createBar, createElement, updateChildren } from "./dom.js";
import { formatRate } from "./format.js";
import { getStepMetrics } from "./job.js";
import { computeLayout } from "./layout.js";

const ZOOM_FACTOR = 1.5;
const MIN_HORIZONTAL_ZOOM = 0.8; // A graph that would have to be smaller flows downward instead.
const MAX_ZOOM = 2;
const [viewport, canvas, boxes, curves] = ["viewport", "canvas", "boxes", "edges"].map((id) => document.getElementById(id));
let userZoom = null;

export function drawGraph(job, selectedStep) {
  const { columns, edges } = computeLayout(job);
  const createNode = (node) => (node.steps ? createBox(job, node.steps, selectedStep) : createElement("div.waypoint"));
  updateChildren(boxes, columns.map((column) => createElement("div.column", column.map(createNode))));
  canvas.classList.remove("vertical");
  const isVertical = canvas.classList.toggle("vertical", getFittingZoom() < MIN_HORIZONTAL_ZOOM);

  // `start` and `end` are along the flow, and `center` across it. Offsets are independent of the canvas's scale.
  const measureNode = ({ depth, index }) => {
    const { offsetLeft: x, offsetTop: y, offsetWidth: width, offsetHeight: height } = boxes.children[depth].children[index];
    const layer = boxes.children[depth];
    return isVertical
      ? { start: y, end: y + height, center: x + width / 2, layerEnd: layer.offsetTop + layer.offsetHeight }
      : { start: x, end: x + width, center: y + height / 2, layerEnd: layer.offsetLeft + layer.offsetWidth };
  };
  const toPoint = (along, across) => (isVertical ? [across, along] : [along, across]);
  const createEdge = ({ source, target, port, routing, nodes }) => {
    const extents = nodes.map(measureNode);
    const segments = extents.slice(1).map((to, index) => {
      const { layerEnd, center } = extents[index];
      const curve = [toPoint(layerEnd + 24, center), toPoint(layerEnd + 12, to.center), toPoint(layerEnd + 36, to.center)];
      return `L${toPoint(layerEnd, center)}C${curve.join(" ")}L${toPoint(to.start, to.center)}`;
    });
    const arrowhead = `m${toPoint(-7, -5)}l${toPoint(7, 5)}l${toPoint(-7, 5)}`;
    const path = `M${toPoint(extents[0].end, extents[0].center)}${segments.join("")}${arrowhead}`;
    const [x, y] = toPoint(extents.at(-1).start - 8, extents.at(-1).center - 9);
    const isBlocked = getStepMetrics(job.steps, source)?.back_pressure > 0.5;
    const label = [port && "side output", { hash: "by key", forward: "" }[routing] ?? routing].filter(Boolean).join(", ");
    const attributes = { d: path, "data-source": source, "data-target": target };
    return [
      createElement(`path${isBlocked ? ".blocked" : ""}${port ? ".side" : ""}`, attributes),
      label && createElement("text", { x, y }, label),
    ].filter(Boolean);
  };
  updateChildren(curves, edges.map(createEdge));
  applyZoom();
}

function createBox(job, steps, selectedStep) {
  const stepsWithWarnings = new Set(job.explanations.filter(({ warning }) => warning).map(({ step }) => step));
  const createRow = ({ name, kind, columnar, inputs }) => {
    const metrics = getStepMetrics(job.steps, name);
    const tags = inputs.filter(({ port }) => port).map(({ port }) => ` · ${port}`);
    return createElement(
      `a.step${name === selectedStep ? ".selected" : ""}${stepsWithWarnings.has(name) ? ".warning" : ""}`,
      { href: buildLink({ job: job.name, step: name }), "data-step": name },
      createElement("b", name),
      createElement("span.rate", metrics && formatRate(kind === "sink" ? metrics.rate_in : metrics.rate_out)),
      createElement("small", columnar ? "columns" : "Python", tags),
      createBar(metrics?.load ?? 0, "load"),
    );
  };
  const backPressure = getStepMetrics(job.steps, steps[0].name)?.back_pressure ?? 0;
  const footer = createElement("footer", createElement("small", "back-pressure"), createBar(backPressure, "pressure"));
  return createElement("div.box", steps.map(createRow), footer);
}

const getFittingZoom = () => Math.min(1, viewport.clientWidth / canvas.offsetWidth);

function applyZoom() {
  const zoom = userZoom ?? getFittingZoom();
  canvas.style.scale = zoom;
  // A scaled element keeps its layout size, so its parent is given the scaled size.
  canvas.parentElement.style.width = `${Math.floor(canvas.offsetWidth * zoom)}px`;
  canvas.parentElement.style.height = `${Math.ceil(canvas.offsetHeight * zoom)}px`;
}

/** `null` fits the graph to its panel. */
export function setZoom(zoom) {
  userZoom = zoom && Math.min(MAX_ZOOM, Math.max(getFittingZoom() / 2, zoom));
  applyZoom();
}

const multiplyZoom = (factor) => setZoom((userZoom ?? getFittingZoom()) * factor);
document.getElementById("zoom-in").addEventListener("click", () => multiplyZoom(ZOOM_FACTOR));
document.getElementById("zoom-out").addEventListener("click", () => multiplyZoom(1 / ZOOM_FACTOR));
document.getElementById("zoom-fit").addEventListener("click", () => setZoom(null));
addEventListener("resize", applyZoom);
