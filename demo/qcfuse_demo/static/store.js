// What the store holds.

import { call } from "./api.js";
import { removeChunks } from "./chunks.js";
import { $, bytes, clearErrors, count, element, fileName, removeButton, showError } from "./dom.js";

const MOST_LISTED = 1000;

export async function refreshStore() {
  const [state, listing] = await Promise.all([call("/demo/state"), call(`/v1/documents?limit=${MOST_LISTED}`)]);
  const { documents, chunks, disk_bytes, anchor_bytes, hits, misses } = state.store;
  const facts = {
    Documents: count(documents),
    Chunks: count(chunks),
    "KV on disk": bytes(disk_bytes),
    "Anchors in memory": bytes(anchor_bytes),
    "Hit rate": hits + misses ? `${count((100 * hits) / (hits + misses))}% of ${count(hits + misses)}` : "no lookups yet",
  };
  $("store").replaceChildren(
    ...Object.entries(facts).flatMap(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]),
  );
  $("model").textContent = `${state.model} on ${state.device}`;
  $("empty").hidden = chunks > 0;
  if (!chunks) $("add").open = true;
  // The last samples need two documents.
  const samples = new Set([...state.samples.slice(0, 3), ...state.samples.slice(-1)]);
  if ($("samples").textContent !== [...samples].join("")) {
    $("samples").replaceChildren(...[...samples].map((question) => element("button", { type: "button" }, question)));
  }
  drawDocuments(listing);
  return state;
}

/** What was added on this page has no path, and comes first. */
function drawDocuments({ data, has_more }) {
  const named = data.map(({ id, path }) => ({ id, path, name: fileName(id, path) }));
  named.sort((a, b) => Boolean(a.path) - Boolean(b.path) || a.name.localeCompare(b.name));
  const items = named.map(({ id, name }) => {
    const button = removeButton(name, () => remove(id, name));
    return element("li", {}, element("span", { title: id }, name), button);
  });
  if (has_more) items.push(element("li", { className: "hint" }, `Only ${count(MOST_LISTED)} are listed.`));
  $("documents").replaceChildren(...items);
}

async function remove(id, name) {
  clearErrors();
  $("remove-status").textContent = `Removing ${name}…`;
  try {
    await call("/demo/remove", { id });
    removeChunks(id);
    await refreshStore();
    $("remove-status").textContent = `Removed ${name}.`;
    $("documents").focus({ preventScroll: true });
  } catch (error) {
    $("remove-status").textContent = "";
    showError("remove-error", error.message);
  }
}
