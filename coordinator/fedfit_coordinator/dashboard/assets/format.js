import { now } from "./api.js";

export const count = (value) => value.toLocaleString("en");

export const plural = (value, noun) => `${count(value)} ${noun}${value === 1 ? "" : "s"}`;

export const percent = (share, digits = 1) => (share == null ? "–" : `${(100 * share).toFixed(digits)}%`);

export const certainty = ({ images, low, high }) => `of ${count(images)} (${Math.round(100 * low)} to ${Math.round(100 * high)})`;

export const figure = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

export function bytes(value) {
  const power = Math.max(0, Math.min(4, Math.floor(Math.log2(value) / 10)));
  const scaled = value / 1024 ** power;
  return `${scaled < 100 ? figure(scaled) : count(Math.round(scaled))} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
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
  federation.finishing_round
    ? "finishing round"
    : (["finished", "paused", "resting"].find((state) => federation[state]) ?? "running");

export const shareOfSize = (share) =>
  share > 1 ? "Teacher" : share === 1 ? "Full size" : `${figure(+(100 * share).toPrecision(2))}% size`;
export const size = (ladder, rung) =>
  ladder[rung].is_teacher ? `Teacher, ${ladder[rung].pixels} px` : shareOfSize(ladder[rung].macs_fraction);

// Double quotes are the only ones that every shell takes.
export const command = (...words) => words.map((word) => (/^[\w@%+=:,./-]+$/.test(word) ? word : `"${word}"`)).join(" ");
