"""Shows the tests what SGLang puts in each batch, through its own `--forward-hooks`."""

import json
import time
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace


def watch(config):
    """Runs in SGLang's scheduler."""
    batches = Batches(Path(config["log"]))

    def hook(_module, inputs, _output):
        tokens, hidden, _, batch = inputs[:4]
        if batch.forward_mode.is_extend():
            # Only fusion computes fewer rows than the batch has tokens.
            seen = {
                "mode": batch.forward_mode.name,
                "requests": batch.batch_size,
                "fused": len(hidden) < len(tokens),
            }
            with batches.log.open("a") as log:
                log.write(json.dumps(seen) + "\n")
            if batches.brakes.exists() and len(tokens) > 1:
                time.sleep(json.loads(batches.brakes.read_text())["fused" if seen["fused"] else "ordinary"])
        while batches.latch.exists():
            time.sleep(0.01)

    return hook


@dataclass
class Batches:
    log: Path

    @property
    def latch(self):
        return self.log.with_suffix(".held")

    @property
    def brakes(self):
        return self.log.with_suffix(".brakes")

    def slow_down(self, *, fused, ordinary):
        """Each prefill takes so many more seconds."""
        self.brakes.write_text(json.dumps({"fused": fused, "ordinary": ordinary}))

    def arguments(self):
        hook = {"name": "batches", "target_modules": ["logits_processor"], "hook_factory": "batches:watch"}
        return ["--forward-hooks", json.dumps([{**hook, "config": {"log": str(self.log)}}])]

    def clear(self):
        self.log.write_text("")

    def prefills(self):
        """The batches since `clear` that held more than decoding."""
        return [SimpleNamespace(**json.loads(line)) for line in self.log.read_text().split("\n")[:-1]]

    @contextmanager
    def held(self):
        """The scheduler stays in its next batch, so that requests queue behind it."""
        self.latch.touch()
        try:
            yield
        finally:
            self.latch.unlink()
