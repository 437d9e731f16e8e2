// Charts over time, drawn by uPlot.

import { createElement, createPanel } from "./dom.js";
import { END_OF_TIME, formatClockTime, formatCompact, formatDuration, formatEventTime } from "./format.js";

const HEIGHT = 130;
const getColumn = (rows, read) => rows.map(read);
const getRangeFromZero = (_, __, maximum) => [0, maximum * 1.15 || 1];

const CHARTS = [
  {
    title: "Records per second",
    series: { read: "--accent", written: "--good" },
    format: formatCompact,
    range: getRangeFromZero,
    data: (_, points) => ["time", "read_rate", "write_rate"].map((name) => getColumn(points, (point) => point[name])),
  },
  {
    title: "Busiest worker",
    series: { load: "--accent", "back-pressure": "--warning" },
    format: (ratio) => `${Math.round(ratio * 100)}%`,
    range: [0, 1],
    data: (_, points) => ["time", "load", "back_pressure"].map((name) => getColumn(points, (point) => point[name])),
  },
  {
    title: "Watermark",
    series: { "event time": "--accent" },
    format: formatEventTime,
    ticks: formatTimeTicks,
    range: (_, minimum, maximum) => [minimum - 1, maximum + 1],
    data: (_, points) => [
      getColumn(points, ({ time }) => time),
      getColumn(points, ({ watermark }) => (watermark < END_OF_TIME ? watermark : null)),
    ],
  },
  {
    title: "Checkpoints",
    series: { duration: "--accent" },
    format: formatDuration,
    range: getRangeFromZero,
    bars: true,
    data: ({ checkpoints }) => ["started", "seconds"].map((name) => getColumn(checkpoints, (each) => each[name])),
  },
];

/** A complete timestamp is too wide for an axis, so keep only its date or its time. */
function formatTimeTicks(times) {
  const days = (times.at(-1) - times[0]) / 86_400_000;
  return times.map(formatEventTime).map((text) => (text.includes(":") ? (days > 2 ? text.slice(0, 10) : text.slice(11)) : text));
}

let plots;

export function drawCharts(parent, job, points) {
  plots ??= CHARTS.map((chart) => createChart(parent, chart));
  CHARTS.forEach((chart, index) => plots[index].setData(chart.data(job, points)));
}

function createChart(parent, { title, series, format, range, bars, ticks = (values) => values.map((value) => format(value)) }) {
  const container = createElement("div.plot");
  parent.append(createPanel(title, container));
  const getColor = (name, alpha = "") => () => getComputedStyle(parent).getPropertyValue(name) + alpha;
  const axis = { stroke: getColor("--secondary"), font: "11px system-ui, sans-serif", ticks: { show: false } };
  const createSeries = ([label, name]) => ({
    label,
    stroke: getColor(name),
    fill: getColor(name, bars ? "99" : "1c"),
    width: bars ? 0 : 1.75,
    points: { show: false },
    ...(bars && { paths: uPlot.paths.bars({ size: [0.6, 12] }) }),
    // Without a cursor position, the legend shows the latest value.
    value: (plot, value, number, index) => {
      const displayedValue = index == null ? plot.data[number]?.at(-1) : value;
      return displayedValue == null ? "–" : format(displayedValue);
    },
  });
  const options = {
    width: 200,
    height: HEIGHT,
    padding: [8, 26, 0, 0],
    cursor: { y: false, drag: { x: false } },
    scales: { x: { range: (_, first, last) => (last == null ? [0, 1] : [first - 0.5, Math.max(last + 0.5, first + 10)]) }, y: { range } },
    series: [{}, ...Object.entries(series).map(createSeries)],
    axes: [
      { ...axis, size: 24, space: 80, grid: { show: false }, values: (_, times) => times.map((time) => (time > 1 ? formatClockTime(time) : "")) },
      { ...axis, size: ticks === formatTimeTicks ? 74 : 52, grid: { stroke: getColor("--line"), width: 1 }, values: (_, values) => ticks(values) },
    ],
  };
  const plot = new uPlot(options, [], container);
  new ResizeObserver(() => container.clientWidth && plot.setSize({ width: container.clientWidth, height: HEIGHT })).observe(container);
  return plot;
}
