// What the store has learned from pasted prompts.

import { call } from "./api.js";
import { $, clearErrors, count, element, removeButton, showError } from "./dom.js";
import { refreshStore } from "./store.js";

const MOST_LISTED = 200;
const SHOWN_CHARACTERS = 60;

export async function refreshLearned() {
  if (!$("learned-list").open) return;
  const { learned } = await call("/demo/learned");
  const items = learned.slice(0, MOST_LISTED).map(({ id, text, expires }) => {
    const button = removeButton(`“${text.slice(0, 40)}”`, () => remove([id]));
    const start = element("summary", {}, text.slice(0, SHOWN_CHARACTERS), "…");
    const shown = text.length > SHOWN_CHARACTERS ? element("details", {}, start, text) : text;
    const when = element("small", {}, `Expires ${new Date(expires).toLocaleString()} unless it is used.`);
    return element("li", {}, element("div", {}, shown, when), button);
  });
  const hint = (text) => items.push(element("li", { className: "hint" }, text));
  if (!learned.length) hint("Nothing has been learned.");
  if (learned.length > MOST_LISTED) hint(`Only ${count(MOST_LISTED)} of ${count(learned.length)} are listed.`);
  $("learned").replaceChildren(...items);
  $("unlearn-all").hidden = !learned.length;
  $("unlearn-all").onclick = () => {
    if (confirm(`Remove all learned text? Passages: ${count(learned.length)}.`)) remove(learned.map(({ id }) => id));
  };
}

async function remove(ids) {
  clearErrors();
  $("learned-status").textContent = "Removing…";
  try {
    await call("/demo/unlearn", { ids });
    await Promise.all([refreshLearned(), refreshStore()]);
    $("learned-status").textContent = "Removed.";
    $("learned").focus({ preventScroll: true });
  } catch (error) {
    $("learned-status").textContent = "";
    showError("learned-error", error.message);
  }
}

export function watchLearned() {
  $("learned-list").ontoggle = () => refreshLearned().catch((error) => showError("learned-error", error.message));
}
