// What the store holds, and adding to it.

import { call, events } from "./api.js";
import { $, bytes, count, element, say } from "./dom.js";

export async function refreshStore() {
  const state = await call("/demo/state");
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
  return state;
}

const toBase64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").pop());
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

async function addFile(file, limit) {
  if (file.size > limit) throw new Error(`${file.name} is over ${bytes(limit)}. Add it with \`qcfuse index\`.`);
  $("progress").removeAttribute("value");
  $("add-status").textContent = `Reading ${file.name}…`;
  for await (const { done, total } of events("/demo/documents", { name: file.name, content: await toBase64(file) })) {
    Object.assign($("progress"), { max: total, value: done });
    $("add-status").textContent = `${file.name}: KV for ${done} of ${total} chunks`;
  }
}

export function watchUploads({ types, bytes: limit }) {
  $("files").accept = types.join(",");
  $("add-form").onsubmit = async (event) => {
    event.preventDefault();
    if (!$("progress").hidden) return;
    const files = [...$("files").files];
    const pasted = $("pasted").value;
    if (pasted.trim()) files.push(new File([pasted], `pasted-${Date.now()}.md`));
    const problems = files.length ? [] : ["Choose a file or paste some text first."];
    let added = 0;
    say($("add-error"), "");
    $("progress").hidden = false;
    for (const file of files) {
      await addFile(file, limit).then(() => added++, (error) => problems.push(error.message));
    }
    await refreshStore().catch((error) => problems.push(error.message));
    $("progress").hidden = true;
    $("add-status").textContent = added ? `Added ${added} of ${files.length}. Ask away.` : "";
    say($("add-error"), problems.join(" "));
    if (!problems.length) $("add-form").reset();
  };
}
