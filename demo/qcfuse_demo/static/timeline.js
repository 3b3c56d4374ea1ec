// One request's spans, on three lanes that share a time axis.

import { $, element, ms } from "./dom.js";

const total = (spans) => spans.reduce((sum, span) => sum + span.end_ms - span.start_ms, 0);

export function drawTimeline({ spans, ttft_ms }) {
  const phases = spans.filter((span) => span.layer === null);
  const layers = spans.filter((span) => span.name === "layer");
  const reads = spans.filter((span) => span.name.startsWith("read"));
  const axis_ms = Math.max(ttft_ms, ...spans.map((span) => span.end_ms));
  const phaseOf = (span) => phases.find((phase) => phase.end_ms >= span.end_ms).name;

  const block = (span, kind, text, title) => {
    const share = (100 * (span.end_ms - span.start_ms)) / axis_ms;
    const node = element("span", { className: `span ${kind}`, title: `${title}: ${ms(total([span]))}` });
    node.append(element("span", {}, text));
    node.style.left = `${(100 * span.start_ms) / axis_ms}%`;
    node.style.width = `${share}%`;
    return node;
  };
  const row = (name, blocks, className = "strip") => [element("span", {}, name), element("div", { className }, ...blocks)];
  const ticks = [0, 0.5, 1].map((share) => element("span", {}, share ? ms(share * axis_ms) : "0"));
  $("timeline").replaceChildren(
    ...row("Phase", phases.map((s) => block(s, `phase ${s.name}`, s.name, s.name))),
    ...row("Layers", layers.map((s) => block(s, `layer ${phaseOf(s)}`, s.layer, `${phaseOf(s)}, layer ${s.layer}`))),
    ...row("Disk", reads.map((s) => block(s, "read", "", `${s.name}, layer ${s.layer}`))),
    ...row("", ticks, "axis"),
  );

  const overlap = (a, b) => Math.max(0, Math.min(a.end_ms, b.end_ms) - Math.max(a.start_ms, b.start_ms));
  const hidden = reads.flatMap((read) => layers.filter((l) => l.layer < read.layer).map((l) => overlap(read, l)));
  const parts = ["encode", "probe", "select", "recompute", "prefill"]
    .map((name) => [name, total(phases.filter((phase) => phase.name === name))])
    .filter(([, time]) => time > 0)
    .map(([name, time]) => `${name} ${ms(time)}`);
  const reading = reads.length
    ? ` ${reads.length} disk reads took ${ms(total(reads))}, of which ` +
      `${ms(hidden.reduce((a, b) => a + b, 0))} ran while an earlier layer was computing.`
    : " Nothing was read from disk.";
  $("timeline").ariaLabel = `A timeline of ${ms(ttft_ms)}, which the next paragraph sums up.`;
  $("timeline-note").textContent = `In all: ${parts.join(", ")}.${reading}`;
}
