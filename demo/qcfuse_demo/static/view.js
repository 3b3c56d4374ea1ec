// Which method, layer and ratio the heat map shows: the request as it ran, or what would have been picked.

import { call } from "./api.js";
import { paint, pick } from "./chunks.js";
import { $, count } from "./dom.js";

export const ratio = () => Number($("ratio").value) / 100;

export class View {
  /** `request` is what was sent, `prefill` what the engine reported, and `idle` resolves when timing ends. */
  constructor(request, prefill, state, idle) {
    Object.assign(this, { request, prefill, state, idle, probes: {} });
    this.size = prefill.tokens.flat().length;
    $("view-method").value = request.method;
    $("layer").value = prefill.critical_layers?.[0] ?? Math.floor(state.layers / 2);
  }

  async draw() {
    const turn = (this.turn = {});
    const { request, prefill } = this;
    const [method, layer] = [$("view-method").value, Number($("layer").value)];
    const { probes } = this.state.methods[method];
    $("layer").disabled = !probes;
    $("layer-value").textContent = probes ? layer : "";

    if (!probes) {
      const all = method === "full";
      paint({ picked: all ? Array(this.size).keys() : [] });
      return this.note(`${method} has no probe: it recomputes ${all ? "every token" : "nothing"}.`);
    }
    let seen = prefill;
    if (method !== request.method || layer !== prefill.critical_layers?.[0]) {
      this.note(`Probing the same prompt as ${method} would…`);
      seen = await this.probe(method);
      if (turn !== this.turn) return;
    }
    const critical = seen.critical_layers.join() === String(layer);
    const scores = critical ? seen.scores : seen.layers[layer];
    const asRun = seen === prefill && ratio() === request.ratio;
    const picked = asRun ? prefill.recomputed : pick(scores, ratio());
    if (critical) $("layer-value").textContent += " (the critical layer)";
    paint({ scores, anchors: seen.anchors, picked });
    const share = `${count(picked.length)} of ${count(this.size)} tokens`;
    this.note(asRun ? `The engine recomputed these ${share}.` : `With these settings it would recompute ${share}.`);
  }

  probe(method) {
    this.probes[method] ??= this.idle
      .then(() => call("/demo/attention", { ...this.request, method }))
      .catch((error) => {
        delete this.probes[method];
        this.note("");
        throw error;
      });
    return this.probes[method];
  }

  note(text) {
    $("view-note").textContent = text;
  }

  /** A probe that is still on its way must not paint over the next request. */
  retire() {
    this.turn = null;
  }
}
