// Fusion beside full prefill and a baseline.

import { $, count, element, ms } from "./dom.js";

const MEANINGS = {
  full: "reads every token",
  reuse: "cached KV as it is",
  qcfuse: "fusion",
  "qcfuse-paper": "fusion, as published",
  qclast: "attention at the last layer",
  qcall: "attention at every layer",
  prophetkv: "probes all cached KV",
  fusionrag: "probes with no context",
  cacheblend: "what drifts most",
  epic: "each chunk's start",
  random: "the control",
};

const words = (text) => text.toLowerCase().match(/[\p{L}\p{N}]+/gu) ?? [];

/** `runs` are the chosen method's, full prefill's and the baseline's, each filled in as it streams. */
export function drawRace(runs) {
  const [chosen, full] = runs;
  const longest = Math.max(...runs.map((run) => run.prefill?.ttft_ms ?? 0));
  $("race").replaceChildren(...runs.map((run) => lane(run, run === chosen, full, longest)));
  const text = verdict(chosen, full);
  if ($("verdict").textContent !== text) $("verdict").textContent = text;
}

function verdict(chosen, full) {
  if (!chosen.prefill || !full.prefill) return "";
  const gain = full.prefill.ttft_ms / chosen.prefill.ttft_ms;
  const times = Math.max(gain, 1 / gain).toFixed(1);
  const speed = times === "1.0" ? "about as soon as" : `${times}× ${gain > 1 ? "sooner" : "later"} than`;
  const missed = chosen.prefill.found.includes(null) ? " That includes encoding the misses: ask again." : "";
  return `${chosen.method} began its answer ${speed} full prefill.${missed}`;
}

function lane(run, isChosen, full, longest) {
  const bar = element("div", { className: `bar ${isChosen ? "chosen" : ""}` });
  bar.style.width = `${run.prefill ? (100 * run.prefill.ttft_ms) / longest : 0}%`;
  const time = run.prefill ? ms(run.prefill.ttft_ms) : run.state;
  return element(
    "div",
    { className: "lane" },
    element("h3", {}, run.method, element("small", {}, MEANINGS[run.method] ?? "")),
    element("div", { className: "track" }, bar),
    element("div", { className: run.prefill ? "time" : "time hint" }, time),
    element("p", { className: "answer" }, run.text, run.finish_reason === "length" ? "…" : ""),
    element("p", { className: "hint" }, details(run, full)),
  );
}

function details(run, full) {
  if (!run.stats) return "";
  const work = `Computed ${count(run.stats.recomputed_tokens)} of ${count(run.stats.context_tokens)} tokens.`;
  if (run === full || !full.stats) return work;
  const [ours, theirs] = [words(run.text), words(full.text)];
  if (ours.join() === theirs.join()) return `${work} ✓ The same words as full prefill.`;
  const shared = [...ours, null].findIndex((word, place) => word !== theirs[place]);
  const start = ["from the first word", "after the first word"][shared] ?? `after the first ${shared} words`;
  return `${work} ≠ Differs from full prefill ${start}.`;
}
