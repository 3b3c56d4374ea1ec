// A whole prompt, pasted as an application would send it, and the known passages that were found in it.

import { Cancelled, call, events } from "./api.js";
import { $, clearErrors, count, element, reveal, say, showError } from "./dom.js";
import { refreshLearned } from "./learned.js";
import { refreshStore } from "./store.js";
import { inTurn } from "./turns.js";
import { ratio } from "./view.js";

/** The work that is running, which can be aborted. */
let running;
/** What the reader had typed each time that the sample took its place. The last comes back first. */
const replaced = [];
let sample;

async function act(status, work) {
  if (running) return;
  const { signal } = (running = new AbortController());
  const show = (text) => say($("find-status"), text);
  clearErrors();
  $("find").ariaDisabled = "true";
  $("find-cancel").hidden = false;
  $("found").hidden = true; // The old marks must not pass for those of the new prompt.
  await inTurn("Find passages", signal, show, () => (show(status), work(signal))).catch(
    (error) => error instanceof Cancelled || showError("find-error", error.message),
  );
  show(signal.aborted ? "Cancelled." : "");
  $("find").ariaDisabled = "false";
  $("find-cancel").hidden = true;
  running = null;
}

/** Passages of the store, in wording that QCFuse has never seen. */
async function fillSample(signal) {
  const question = $("samples").firstChild?.textContent ?? "What are these documents about?";
  const { sources } = await call("/demo/retrieve", { question, top_k: 3 }, { signal });
  const documents = sources.map(({ text }, index) => `<document number="${index + 1}">\n${text}\n</document>`);
  if ($("prompt").value.trim() && $("prompt").value !== sample) replaced.push($("prompt").value);
  $("prompt").value = ["Answer briefly, from these documents.", ...documents, `Question: ${question}`].join("\n\n");
  sample = $("prompt").value;
  $("find-undo").hidden = !replaced.length;
}

function undoSample() {
  $("prompt").value = replaced.pop();
  $("find-undo").hidden = !replaced.length;
  $("prompt").focus();
}

async function run(signal) {
  const request = { prompt: $("prompt").value, method: $("method").value, ratio: ratio() };
  for await (const { prefill, text, lesson } of events("/demo/find", request, signal)) {
    if (prefill) draw(prefill);
    else if (lesson) say($("found-lesson"), lesson);
    else $("found-answer").append(text);
  }
  await Promise.all([refreshStore(), refreshLearned()]);
}

function draw({ runs, tokens, found, picked, prefix, misses }) {
  const share = `${count(found)} of ${count(tokens)} tokens (${count((100 * found) / tokens)}%)`;
  const served = prefix > tokens / 2;
  const none = served
    ? `The prefix cache already held ${count(prefix)} of ${count(tokens)} tokens, so they needed no fusion.`
    : "No known passage was found.";
  $("found-share").textContent = found ? `Found ${share} in known passages.` : none;
  const notes = [
    found && `The engine recomputed ${count(picked)} of them.`,
    misses && `It first had to encode the KV of ${count(misses)} of the runs that it found.`,
    prefix && `The first ${count(prefix)} tokens had exact KV from the prefix cache, which comes before fusion.`,
    "Unmarked text was computed as usual.",
  ];
  $("found-note").textContent = notes.filter(Boolean).join(" ");
  $("found-none").hidden = found > 0 || served;
  say($("found-lesson"), "");
  $("found-answer").replaceChildren();
  $("found-text").replaceChildren(
    ...runs.map(({ text, marks }) => element("span", { className: ["token", ...marks].join(" ") }, text)),
  );
  $("found").hidden = false;
  reveal($("found-head"));
}

export function watchPrompt() {
  $("find-sample").onclick = () => act("Retrieving…", fillSample);
  $("find-undo").onclick = undoSample;
  $("find-cancel").onclick = () => running?.abort();
  $("find-form").onsubmit = (event) => {
    event.preventDefault();
    act("Running…", run);
  };
}
