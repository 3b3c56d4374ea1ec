// Talking to the service. Every failure becomes an Error with a message for the reader.

const LOST = "The demo's server does not answer. Is `qcfuse demo` still running?";

async function send(path, body) {
  const post = { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const reply = await fetch(path, body ? post : {}).catch(() => Promise.reject(new Error(LOST)));
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  return reply;
}

export const call = async (path, body) => (await send(path, body)).json();

/** The lines of a streamed reply, each parsed. */
export async function* events(path, body) {
  const reader = (await send(path, body)).body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => Promise.reject(new Error(LOST)));
    if (done) return;
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const event of lines.map((line) => JSON.parse(line))) {
      if (event.error) throw new Error(event.error.message);
      yield event;
    }
  }
}
