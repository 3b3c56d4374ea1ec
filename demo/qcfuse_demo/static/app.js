// The page's main path: retrieve, run the chosen method, then run the two that it is compared with.

import { call, events } from "./api.js";
import { drawChunks, keptSources } from "./chunks.js";
import { $, element, say } from "./dom.js";
import { drawRace } from "./race.js";
import { refreshStore, watchUploads } from "./store.js";
import { drawTimeline } from "./timeline.js";
import { View, ratio } from "./view.js";

let state;
let view;
let busy = false;

const fail = (error) => say($("error"), error.message);

/** Lets the browser finish painting, which would otherwise take a core from the run being timed. */
const settle = () => new Promise((resolve) => setTimeout(resolve, 400));

function drawView() {
  $("ratio-value").textContent = `${$("ratio").value}%`;
  view?.draw().catch(fail);
}

function setBusy(text) {
  busy = Boolean(text);
  $("status").textContent = text;
  $("status").classList.toggle("working", busy);
  // Not `disabled`, which would take the keyboard's focus away.
  for (const id of ["ask", "again"]) $(id).ariaDisabled = String(busy);
}

async function ask(findSources) {
  if (busy) return;
  say($("error"), "");
  setBusy("Retrieving…");
  let finish;
  const idle = new Promise((resolve) => (finish = resolve));
  try {
    const question = $("question").value;
    await compare(question, await findSources(question), idle);
    await refreshStore();
  } catch (error) {
    fail(error);
  }
  setBusy("");
  finish();
}

async function compare(question, sources, idle) {
  if (!sources.length) throw new Error("Keep at least one passage.");
  const passages = sources.map(({ text, title }) => ({ text, title }));
  const request = { question, passages, method: $("method").value, ratio: ratio() };
  const runs = [request.method, "full", $("baseline").value].map((method) => ({ method, text: "", state: "waiting" }));
  $("intro").hidden = true;
  $("race-card").hidden = false;
  $("again").classList.remove("primary");
  try {
    for (const run of runs) {
      run.state = "running…";
      drawRace(runs);
      if (run === runs[2]) {
        setBusy(`Caching the KV that ${run.method} needs, untimed…`);
        await call("/v1/precompute", { documents: passages, method: run.method });
      }
      setBusy(`Running ${run.method}…`);
      await settle();
      for await (const { text = "", ...rest } of events("/demo/run", { ...request, method: run.method })) {
        Object.assign(run, rest).text += text;
        if (rest.prefill && run === runs[0]) show(request, sources, rest.prefill, idle);
        drawRace(runs);
      }
    }
  } finally {
    for (const run of runs) run.state = "did not run";
    drawRace(runs);
  }
}

function show(request, sources, prefill, idle) {
  drawChunks(sources, prefill, () => $("again").classList.add("primary"));
  drawTimeline(prefill);
  view?.retire();
  view = new View(request, prefill, state, idle);
  drawView();
  $("chunks-card").hidden = $("timeline-card").hidden = false;
}

const retrieve = async (question) =>
  (await call("/demo/retrieve", { question, top_k: Number($("top-k").value) })).sources;

function sampleButton(question) {
  const onclick = () => {
    if (busy) return;
    $("question").value = question;
    $("ask-form").requestSubmit();
  };
  return element("button", { type: "button", onclick }, question);
}

async function start() {
  state = await refreshStore();
  const cached = Object.keys(state.methods).filter((name) => name !== "full");
  const fill = (id, names, value) => $(id).append(...names.map((n) => new Option(n, n, false, n === value)));
  fill("method", cached, state.defaults.method);
  fill("baseline", cached, "reuse");
  fill("view-method", Object.keys(state.methods));
  $("ratio").value = 100 * state.defaults.ratio;
  $("top-k").value = state.defaults.top_k;
  $("layer").max = state.layers - 1;
  // The last samples need two documents.
  const samples = new Set([...state.samples.slice(0, 3), ...state.samples.slice(-1)]);
  $("samples").append(...[...samples].map(sampleButton));

  $("ask-form").onsubmit = (event) => {
    event.preventDefault();
    ask(retrieve);
  };
  $("again").onclick = () => ask(keptSources);
  for (const id of ["ratio", "layer", "view-method"]) $(id).oninput = drawView;
  watchUploads(state.uploads);
  drawView();
}

setBusy("Loading…");
start().then(
  () => setBusy(""),
  (error) => {
    setBusy("");
    fail(error);
  },
);
