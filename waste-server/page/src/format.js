// Writes numbers for people, in the units that the command line uses.

/** @param {number} value */
export function formatCount(value) {
  return value.toLocaleString("en");
}

/**
 * @param {number} value
 * @param {string} noun
 */
export function plural(value, noun) {
  return `${formatCount(value)} ${noun}${value === 1 ? "" : "s"}`;
}

/** @param {number} bytes */
export function formatSize(bytes) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  const unit = ["B", "KiB", "MiB", "GiB", "TiB"][power] ?? "";
  return `${(bytes / 1024 ** power).toFixed(power === 0 ? 0 : power < 3 ? 1 : 2)} ${unit}`;
}

/** @param {number} rate */
export function formatRate(rate) {
  return rate.toFixed(rate === 0 || rate >= 100 ? 0 : rate >= 1 ? 1 : 2);
}

/** @param {number} bytesPerSecond */
export function formatDiskRate(bytesPerSecond) {
  const [scale, unit] = bytesPerSecond >= 1e9 ? [1e9, "GB/s"] : [1e6, "MB/s"];
  return `${formatRate(bytesPerSecond / scale)} ${unit}`;
}

/** @param {number} seconds */
export function formatDuration(seconds) {
  if (seconds <= 90) return `${Math.ceil(seconds)} s`;
  const minutes = Math.round(seconds / 60);
  return minutes < 60 ? `${minutes} min` : `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
