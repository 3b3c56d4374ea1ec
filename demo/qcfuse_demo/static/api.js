// Talking to the service. Every failure becomes an Error with a message for the reader.

const LOST = "The demo's server does not answer. Is `qcfuse demo` still running?";

/** What a request throws once its `signal` is aborted. */
export class Cancelled extends Error {}

const failure = (signal) => () => Promise.reject(signal?.aborted ? new Cancelled() : new Error(LOST));

async function send(path, body, options) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(path, { ...(body && post), ...options }).catch(failure(options.signal));
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

export const call = async (path, body, options = {}) =>
  (await send(path, body, options)).json().catch(failure(options.signal));

/** The lines of a streamed reply, each parsed. */
export async function* events(path, body, signal) {
  const reader = (await send(path, body, { signal })).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(failure(signal));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
