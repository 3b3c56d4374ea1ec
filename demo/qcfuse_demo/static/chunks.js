// The passages: their tokens as a heat map, and the controls that reorder them.

import { $, count, element, fileName } from "./dom.js";

/** The tokens that the engine keeps at this ratio: Python's `round`, and ties to the earlier token. */
export function pick(scores, ratio) {
  const exact = ratio * scores.length;
  const size = exact % 1 === 0.5 ? 2 * Math.round(exact / 2) : Math.round(exact);
  return [...scores.keys()].sort((a, b) => scores[b] - scores[a] || a - b).slice(0, size);
}

/** One item for each source, in the order asked. `onChange` hears of every move and drop. */
export function drawChunks(sources, prefill, onChange) {
  let next = 0;
  const items = sources.map((source, index) => {
    const tokens = prefill.tokens[index].map((text) => {
      const token = element("span", { className: text.includes("\n") ? "token newline" : "token" }, text);
      token.dataset.index = next++;
      return token;
    });
    const name = nameAmong(source, sources);
    const item = element("li", { source }, heading(name, source, prefill.found[index]));
    item.firstChild.append(controls(item, name, onChange));
    item.append(element("p", { className: "passage" }, ...tokens));
    return item;
  });
  $("chunks").replaceChildren(...items);
}

/** The sources that are still there, in the order shown. */
export const keptSources = () =>
  [...$("chunks").children].filter((item) => !item.classList.contains("dropped")).map((item) => item.source);

/** Takes a document's passages off the page, so that asking again goes on without them. */
export function removeChunks(id) {
  for (const item of [...$("chunks").children]) if (item.source.metadata.document === id) item.remove();
}

/** `scores` are shares of the attention or, if `ranked`, count down from the number of tokens to 1. */
export function paint({ scores, ranked, anchors = [], picked = [] }) {
  const [anchored, chosen] = [new Set(anchors), new Set(picked)];
  // Attention is very uneven, so shade on a log scale, from the median to near the top.
  const sorted = [...(scores ?? [])].sort((a, b) => a - b);
  const [low, high] = [0.5, 0.99].map((share) => Math.log(sorted[Math.floor(share * sorted.length)] + 1e-12));
  for (const token of $("chunks").querySelectorAll(".token")) {
    const index = Number(token.dataset.index);
    const heat = scores && high > low ? (Math.log(scores[index] + 1e-12) - low) / (high - low) : 0;
    token.style.setProperty("--heat", Math.min(1, Math.max(0, heat)).toFixed(2));
    token.classList.toggle("picked", chosen.has(index));
    token.classList.toggle("anchor", anchored.has(index));
    if (!scores) token.title = "";
    else if (ranked) token.title = `Rank ${count(scores.length + 1 - scores[index])} of ${count(scores.length)}`;
    else token.title = `${(100 * scores[index]).toFixed(3)}% of the attention`;
  }
}

function placeOf({ metadata, path }) {
  const within = ["page", "slide", "sheet", "row"].filter((key) => key in metadata);
  return [fileName(metadata.document, path), ...within.map((key) => `${key} ${metadata[key]}`)].join(", ");
}

/** Chunks from the same place are told apart by how they begin. */
function nameAmong(source, sources) {
  const place = placeOf(source);
  if (sources.every((other) => other === source || placeOf(other) !== place)) return place;
  return `${place}: “${source.text.split(/\s+/, 4).join(" ").slice(0, 40)}…”`;
}

function heading(name, source, hit) {
  const [kind, origin] =
    hit === undefined ? ["", "cache not used"] : hit ? ["hit", `hit: KV from ${hit === "disk" ? hit : `${hit} memory`}`] : ["miss", "miss: KV encoded now"];
  return element(
    "div",
    { className: "chunk-head" },
    element("h3", {}, name),
    element("span", { className: `badge ${kind}` }, origin),
    element("span", { className: "hint" }, `similarity ${source.score.toFixed(2)}`),
  );
}

function controls(item, name, onChange) {
  const button = (text, label, act) => {
    const control = element("button", { type: "button", ariaLabel: label }, text);
    control.onclick = () => {
      act(control);
      control.focus();
      onChange();
    };
    return control;
  };
  const toggle = (control) => {
    control.textContent = item.classList.toggle("dropped") ? "Keep" : "Drop";
    control.ariaLabel = `${control.textContent} ${name}`;
  };
  return element(
    "span",
    { className: "moves" },
    button("↑", `Move ${name} up`, () => item.previousElementSibling?.before(item)),
    button("↓", `Move ${name} down`, () => item.nextElementSibling?.after(item)),
    button("Drop", `Drop ${name}`, toggle),
  );
}
