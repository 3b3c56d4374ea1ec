// A whole prompt, pasted as an application would send it, and the known passages that were found in it.

import { call, events } from "./api.js";
import { $, clearErrors, count, element, say, showError } from "./dom.js";
import { refreshStore } from "./store.js";
import { ratio } from "./view.js";

let busy = false;

async function act(status, work) {
  if (busy) return;
  clearErrors();
  $("find").ariaDisabled = String((busy = true));
  say($("find-status"), status);
  $("found").hidden = true; // The old marks must not pass for those of the new prompt.
  await work().catch((error) => showError("find-error", error.message));
  say($("find-status"), "");
  $("find").ariaDisabled = String((busy = false));
}

/** Passages of the store, in wording that QCFuse has never seen. */
async function fillSample() {
  const question = $("samples").firstChild?.textContent ?? "What are these documents about?";
  const { sources } = await call("/demo/retrieve", { question, top_k: 3 });
  const documents = sources.map(({ text }, index) => `<document number="${index + 1}">\n${text}\n</document>`);
  $("prompt").value = ["Answer briefly, from these documents.", ...documents, `Question: ${question}`].join("\n\n");
}

async function run() {
  const request = { prompt: $("prompt").value, method: $("method").value, ratio: ratio() };
  for await (const { prefill, text } of events("/demo/find", request)) {
    if (prefill) draw(prefill);
    else $("found-answer").append(text);
  }
  await refreshStore();
}

function draw({ runs, tokens, found, picked, prefix, misses }) {
  const share = `${count(found)} of ${count(tokens)} tokens (${count((100 * found) / tokens)}%)`;
  $("found-share").textContent = found ? `Found ${share} in known passages.` : "No known passage was found.";
  const notes = [
    found && `The engine recomputed ${count(picked)} of them.`,
    misses && `It first had to encode the KV of ${count(misses)} of the runs that it found.`,
    prefix && `The first ${count(prefix)} tokens had exact KV from the prefix cache, which comes before fusion.`,
    "Unmarked text was computed as usual.",
  ];
  $("found-note").textContent = notes.filter(Boolean).join(" ");
  $("found-none").hidden = found > 0;
  $("found-answer").replaceChildren();
  $("found-text").replaceChildren(
    ...runs.map(({ text, marks }) => element("span", { className: ["token", ...marks].join(" ") }, text)),
  );
  $("found").hidden = false;
}

export function watchPrompt() {
  $("find-sample").onclick = () => act("Retrieving…", fillSample);
  $("find-form").onsubmit = (event) => {
    event.preventDefault();
    act("Running…", run);
  };
}
