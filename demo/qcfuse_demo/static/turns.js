// One piece of work runs at a time, so that none is timed against another.

import { Cancelled } from "./api.js";

let last = null;

/** Runs `work` once all earlier work has ended. If it must wait, `onWait` is told for what. */
export async function inTurn(name, signal, onWait, work) {
  const before = last;
  let finish;
  const mine = (last = { name, ended: new Promise((resolve) => (finish = resolve)) });
  try {
    if (before) {
      onWait(`Waiting for “${before.name}” to finish…`);
      await Promise.race([before.ended, new Promise((resolve) => signal.addEventListener("abort", resolve))]);
    }
    if (signal.aborted) throw new Cancelled();
    await work();
  } finally {
    Promise.resolve(before?.ended).then(() => {
      if (last === mine) last = null;
      finish();
    });
  }
}
