// Adding files and pasted text to the store.

import { Cancelled, events } from "./api.js";
import { $, bytes, clearErrors, say, showError } from "./dom.js";
import { refreshStore } from "./store.js";

const PASTED = "The pasted text";

const toBase64 = (file) =>
  new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result.split(",").pop());
    reader.onerror = () => reject(new Error(`${file.name} cannot be read.`));
    reader.readAsDataURL(file);
  });

/** `onStored` gets the server's notes as soon as the text is in the store. Its KV follows. */
async function upload(file, limit, signal, onStored) {
  if (file.size > limit) throw new Error(`${file.name} is over ${bytes(limit)}. Add it with \`qcfuse index\`.`);
  $("progress").removeAttribute("value");
  $("add-status").textContent = `${file.name}: reading…`;
  const body = { name: file.pasted ? null : file.name, content: await toBase64(file) };
  for await (const { notes, done, total } of events("/demo/documents", body, signal)) {
    if (notes) {
      onStored(notes);
    } else {
      Object.assign($("progress"), { max: total, value: done });
      $("add-status").textContent = `${file.name}: KV for ${done} of ${total} chunks`;
    }
  }
}

/** What has been stored leaves the form, so that trying again sends only the rest. */
function takeFromForm(file) {
  if (file.pasted) {
    $("pasted").value = "";
  } else {
    const rest = new DataTransfer();
    for (const other of $("files").files) if (other !== file) rest.items.add(other);
    $("files").files = rest.files;
  }
}

async function addAll(limit, signal) {
  const files = [...$("files").files];
  if ($("pasted").value.trim()) files.push(Object.assign(new File([$("pasted").value], PASTED), { pasted: true }));
  const problems = files.length ? [] : ["Choose a file or paste some text first."];
  const notes = [];
  let added = 0;
  for (const file of files) {
    try {
      await upload(file, limit, signal, (more) => {
        added++;
        notes.push(...more);
        say($("add-notes"), notes.join("\n"));
        takeFromForm(file);
      });
    } catch (error) {
      if (error instanceof Cancelled) break;
      problems.push(error.message);
    }
  }
  await refreshStore().catch((error) => problems.push(error.message));
  const done = added ? `Added ${added} of ${files.length}. Ask away.` : "";
  const cancelled = "Cancelled. A file that was already waiting for its KV stays in the store.";
  $("add-status").textContent = signal.aborted ? cancelled : done;
  if (problems.length) showError("add-error", [...new Set(problems)].join("\n"));
}

export function watchUploads({ types, bytes: limit }) {
  $("files").accept = types.join(",");
  $("add-form").onsubmit = async (event) => {
    event.preventDefault();
    if (!$("adding").hidden) return;
    const adding = new AbortController();
    $("add-cancel").onclick = () => adding.abort();
    clearErrors();
    say($("add-notes"), "");
    $("adding").hidden = false;
    await addAll(limit, adding.signal);
    $("adding").hidden = true;
  };
}
