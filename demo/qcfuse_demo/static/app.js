// The page's main path: retrieve, run the chosen method, then run the two that it is compared with.

import { Cancelled, call, events } from "./api.js";
import { drawChunks, keptSources } from "./chunks.js";
import { $, clearErrors, reveal, showError } from "./dom.js";
import { watchPrompt } from "./finding.js";
import { drawRace } from "./race.js";
import { watchLearned } from "./learned.js";
import { refreshStore } from "./store.js";
import { drawTimeline } from "./timeline.js";
import { inTurn } from "./turns.js";
import { watchUploads } from "./uploads.js";
import { View, ratio } from "./view.js";

let state;
let view;
/** The question that is running, which can be aborted. */
let running;

/** Lets the browser finish painting, which would otherwise take a core from the run being timed. */
const settle = () => new Promise((resolve) => setTimeout(resolve, 400));

function drawView(errorId) {
  $("ratio-value").textContent = `${$("ratio").value}%`;
  view?.draw().catch((error) => showError(errorId, error.message));
}

/** It shows under both buttons that ask. */
function setStatus(text, busy = true) {
  for (const status of document.querySelectorAll(".status")) {
    status.firstElementChild.textContent = text;
    status.lastElementChild.hidden = !(busy && running);
    status.classList.toggle("working", busy);
  }
  // Not `disabled`, which would take the keyboard's focus away.
  for (const id of ["ask", "again"]) $(id).ariaDisabled = String(busy);
}

async function ask(findSources, errorId) {
  if (running) return;
  if (!$("question").value.trim()) return showError(errorId, "Type a question first.");
  const { signal } = (running = new AbortController());
  let finish;
  const idle = new Promise((resolve) => (finish = resolve));
  clearErrors();
  try {
    const question = $("question").value;
    await inTurn("Ask", signal, setStatus, async () => {
      setStatus("Retrieving…");
      await compare(question, await findSources(question, signal), idle, signal);
    });
    await refreshStore();
  } catch (error) {
    if (!(error instanceof Cancelled)) showError(errorId, error.message);
  }
  running = null;
  setStatus(signal.aborted ? "Cancelled." : "", false);
  finish();
}

async function compare(question, sources, idle, signal) {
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
        setStatus(`Caching the KV that ${run.method} needs, untimed…`);
        await call("/demo/precompute", { ...request, method: run.method }, { signal });
      }
      setStatus(`Running ${run.method}…`);
      await settle();
      for await (const { text = "", ...rest } of events("/demo/run", { ...request, method: run.method }, signal)) {
        Object.assign(run, rest).text += text;
        if (rest.prefill && run === runs[0]) show(request, sources, rest.prefill, idle);
        drawRace(runs);
        if (rest.prefill && run === runs[0]) reveal($("race-card"));
      }
    }
  } finally {
    for (const run of runs) run.state = "did not run";
    drawRace(runs);
  }
}

function show(request, sources, prefill, idle) {
  drawChunks(sources, prefill, () => {
    $("again").classList.add("primary");
    clearErrors();
  });
  drawTimeline(prefill);
  view?.retire();
  view = new View(request, prefill, state, idle);
  drawView("view-error");
  $("chunks-card").hidden = $("timeline-card").hidden = false;
}

const retrieve = async (question, signal) =>
  (await call("/demo/retrieve", { question, top_k: Number($("top-k").value) }, { signal })).sources;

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

  $("ask-form").onsubmit = (event) => {
    event.preventDefault();
    ask(retrieve, "error");
  };
  $("samples").onclick = ({ target }) => {
    if (running || !target.matches("button")) return;
    $("question").value = target.textContent;
    $("ask-form").requestSubmit();
  };
  $("again").onclick = () => ask(keptSources, "view-error");
  for (const cancel of document.querySelectorAll(".status button")) cancel.onclick = () => running?.abort();
  document.addEventListener("input", clearErrors);
  $("ratio").oninput = () => drawView("error");
  for (const id of ["layer", "view-method"]) $(id).oninput = () => drawView("view-error");
  watchPrompt();
  watchLearned();
  watchUploads(state.uploads);
  drawView("error");
}

setStatus("Loading…");
start()
  .catch((error) => showError("error", error.message))
  .finally(() => setStatus("", false));
