import { now } from "./api.js";

export const count = (value) => value.toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share, digits = 1) => (share == null ? "–" : `${(100 * share).toFixed(digits)}%`);

export const certainty = ({ images, low, high }) => `of ${count(images)} (${Math.round(100 * low)} to ${Math.round(100 * high)})`;

export const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function bytes(value) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log10(value) / 3)));
  return `${figure(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const units = [["d", 86_400], ["h", 3600], ["min", 60]];
  const [unit, size] = units.find(([, size]) => seconds >= 2 * size) ?? ["s", 1];
  return `${Math.max(0, Math.round(seconds / size))} ${unit}`;
}

export const ago = (time) => `${duration(now() - time)} ago`;

export const rounds = (federation) =>
  count(federation.rounds_completed) + (federation.rounds ? ` of ${count(federation.rounds)}` : "");

export const state = (federation) =>
  ["finished", "paused", "resting"].find((state) => federation[state]) ?? "running";

export const size = (ladder, rung) =>
  rung === 0 ? "Full size" : `${figure(+((100 * ladder[rung].macs) / ladder[0].macs).toPrecision(2))}% size`;
