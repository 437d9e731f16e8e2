// Formats numbers and times for display.

const compact = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });

export const formatCount = (number) => number.toLocaleString("en");

export const formatCompact = (number) => compact.format(number);

export const formatRate = (number) => `${formatCompact(number)}/s`;

export const formatClockTime = (seconds) => new Date(seconds * 1000).toLocaleTimeString("en-GB");

export function formatByteSize(size) {
  const power = Math.min(4, Math.floor(Math.log10(Math.max(1, size)) / 3));
  return `${Number((size / 1000 ** power).toPrecision(3))} ${["B", "kB", "MB", "GB", "TB"][power]}`;
}

export function formatDuration(seconds) {
  if (seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  if (seconds < 60) return `${Number(seconds.toFixed(seconds < 10 ? 1 : 0))} s`;
  const minutes = Math.floor(seconds / 60);
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  const hours = Math.floor(minutes / 60);
  return hours < 24 ? `${hours} h ${minutes % 60} min` : `${Math.floor(hours / 24)} d ${hours % 24} h`;
}

export const END_OF_TIME = 2 ** 62;

/** Event time is in UTC. Small numbers are not dates, and stay numbers. */
export function formatEventTime(time) {
  if (time == null) return "–";
  if (time > END_OF_TIME) return "end of input";
  return time > 1e11 && time < 1e14 ? new Date(time).toISOString().slice(0, 19).replace("T", " ") : formatCount(time);
}
