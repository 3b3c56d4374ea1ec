// Which method, layer and ratio the heat map shows: the request as it ran, or what would have been picked.

import { Cancelled, call } from "./api.js";
import { paint, pick } from "./chunks.js";
import { $, count } from "./dom.js";

export const ratio = () => Number($("ratio").value) / 100;

/** A method that reads several layers has a stop of its own on the slider, to the left of layer 0. */
const SEVERAL = -1;
const ownStop = ({ critical_layers: layers }) => (layers.length > 1 ? SEVERAL : layers[0]);

function describeLayers(layers) {
  if (layers.length === 1) return `${layers[0]} (the critical layer)`;
  return layers.length > 4 ? `(the mean of ${layers.length})` : `${layers.join(", ")} (the critical layers)`;
}

export class View {
  /** `request` is what was sent, `prefill` what the engine reported, and `idle` resolves when timing ends. */
  constructor(request, prefill, state, idle) {
    Object.assign(this, { request, prefill, state, idle, probes: {}, probing: new AbortController() });
    this.size = prefill.tokens.flat().length;
    $("view-method").value = request.method;
  }

  async draw() {
    const turn = (this.turn = {});
    const { request, prefill } = this;
    const method = $("view-method").value;
    const { probes } = this.state.methods[method];
    $("layer").disabled = !probes;
    $("layer-value").textContent = probes && method === this.shown ? Math.max(0, $("layer").value) : "";
    $("heat-name").textContent = probes ? "attention" : "rank";

    if (method === "full" || method === "reuse") {
      const all = method === "full";
      paint({ picked: all ? Array(this.size).keys() : [] });
      return this.note(`${method} has no probe: it recomputes ${all ? "every token" : "nothing"}.`);
    }
    // A method that was just chosen shows its own choice, until the layer is moved.
    const isOwn = (run) => !probes || method !== this.shown || Number($("layer").value) === ownStop(run);
    const ran = method === request.method;
    let seen = prefill;
    if (!ran || !prefill.scores || !isOwn(prefill)) {
      paint({}); // The old marks must not pass for those of the new settings.
      this.note(`Scoring the same prompt as ${method} would…`);
      seen = await this.probe(method);
      if (turn !== this.turn) return;
    }
    const own = isOwn(seen);
    if (probes && own) {
      Object.assign($("layer"), { min: Math.min(0, ownStop(seen)), value: ownStop(seen) });
      $("layer-value").textContent = describeLayers(seen.critical_layers);
    }
    this.shown = method;
    const layer = Number($("layer").value);
    const asRun = ran && own && ratio() === request.ratio;
    const picked = asRun ? prefill.recomputed : pick(own ? seen.scores : seen.layer_scores[layer], ratio());
    const heat = own ? (seen.attention ?? seen.scores) : seen.layers[layer];
    paint({ scores: heat, ranked: !probes, anchors: seen.anchors, picked });
    const share = `${count(picked.length)} of ${count(this.size)} tokens`;
    this.note(asRun ? `The engine recomputed ${share}.` : `With these settings it would recompute ${share}.`);
  }

  probe(method) {
    this.probes[method] ??= this.idle
      .then(() => call("/demo/attention", { ...this.request, method }, { signal: this.probing.signal }))
      .catch((error) => {
        delete this.probes[method];
        if (error instanceof Cancelled) return null;
        this.note("");
        throw error;
      });
    return this.probes[method];
  }

  note(text) {
    $("view-note").textContent = text;
  }

  /** A probe that is still on its way must neither delay the next request nor paint over it. */
  retire() {
    this.turn = null;
    this.probing.abort();
  }
}
