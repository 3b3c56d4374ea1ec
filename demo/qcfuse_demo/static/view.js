// Which method, layer and ratio the heat map shows: the request as it ran, or what would have been picked.

import { call } from "./api.js";
import { paint, pick } from "./chunks.js";
import { $, count } from "./dom.js";

export const ratio = () => Number($("ratio").value) / 100;

function describeLayers(layers) {
  if (layers.length === 1) return `${layers[0]} (the critical layer)`;
  return layers.length > 4 ? `the mean of ${layers.length} layers` : `${layers.join(", ")} (the critical layers)`;
}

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

    if (method === "full" || method === "reuse") {
      const all = method === "full";
      paint({ picked: all ? Array(this.size).keys() : [] });
      return this.note(`${method} has no probe: it recomputes ${all ? "every token" : "nothing"}.`);
    }
    let seen = prefill;
    const ownLayer = (run) => !probes || layer === run.critical_layers?.[0];
    if (method !== request.method || !prefill.scores || !ownLayer(prefill)) {
      this.note(`Scoring the same prompt as ${method} would…`);
      seen = await this.probe(method);
      if (turn !== this.turn) return;
    }
    // A method that was just chosen shows its own choice, until the layer is moved.
    if (probes && method !== this.shown && !ownLayer(seen)) {
      this.shown = method;
      $("layer").value = seen.critical_layers[0];
      return this.draw();
    }
    this.shown = method;
    const critical = ownLayer(seen);
    const heat = critical ? (seen.attention ?? seen.scores) : seen.layers[layer];
    const scores = critical ? seen.scores : seen.layer_scores[layer];
    const asRun = seen === prefill && ratio() === request.ratio;
    const picked = asRun ? prefill.recomputed : pick(scores, ratio());
    if (probes && critical) $("layer-value").textContent = describeLayers(seen.critical_layers);
    paint({ scores: heat, anchors: seen.anchors, picked });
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
