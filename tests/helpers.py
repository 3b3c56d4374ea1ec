import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from packaging.requirements import Requirement
from transformers import AutoModelForCausalLM, DynamicCache

from qcfuse.calibration.fit import CALIBRATION_METHOD, fit
from qcfuse.fusion.correction import correction_file_name, correction_identity, serialise
from qcfuse.fusion.interface import KV
from qcfuse.model_profile import FittedCorrection, save_profile
from qcfuse.prompt.messages import passage_id_of
from qcfuse.query import Query
from qcfuse.types import Passage
from qcfuse.utils.trace import Trace

ROOT = Path(__file__).parent.parent
SOURCE_FOLDERS = (".", "kernels", "eval", "demo", "tests")
PLUGIN = ROOT / "tests" / "fixtures" / "plugin.py"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

A = "The Marigold Tern is a ferry with a yellow funnel. It sails to Gull Hollow twice on each weekday."
B = "Ysolde Brackwater has been captain of the Marigold Tern for nine years. She trained as a pilot."
C = "Refunds are paid within ten days, at the harbour office, to the person who bought the ticket."
QUESTION = "Who is the captain of the ferry that sails to Gull Hollow?"


def requirements(name):
    """Those in a file of the folder `requirements`."""
    lines = (ROOT / "requirements" / f"{name}.txt").read_text().splitlines()
    return [Requirement(line) for line in lines if not line.startswith("#")]


def stock_model(folder, dtype=torch.float32):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval().requires_grad_(False)


def stock_tokens(model, prompt, count, **options):
    ids = torch.tensor([prompt], device=model.device)
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=count, do_sample=False, **options
    )
    return output[0, len(prompt) :].tolist()


def stock_pass(model, tokens, cache, positions=None):
    """The logits. The cache goes by position, since its name differs by release."""
    return model(tokens, None, positions, cache).logits


def stock_prefill(model, tokens):
    """The last token's logits, and the stacked KV."""
    logits = stock_pass(model, tokens[None], cache := DynamicCache())  # It keeps KV beyond a window.
    keys = torch.stack([layer.keys[0].transpose(0, 1) for layer in cache.layers])
    values = torch.stack([layer.values[0].transpose(0, 1) for layer in cache.layers])
    return logits[0, -1], KV(keys, values)


def assert_same_distribution(answer, other, tolerance=1e-3):
    assert answer.token_ids == other.token_ids
    assert answer.top_logprobs, "ask with top_logprobs"
    for ours, theirs in zip(answer.top_logprobs, other.top_logprobs, strict=True):
        assert ours == pytest.approx(theirs, abs=tolerance)


def counts(answer):
    return answer.stats.chunk_hits, answer.stats.chunk_misses


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


def kv_files(store):
    return sorted(Path(store).glob("kv/*/*.safetensors"))


def kv_files_of(store, texts, tenant):
    """For the store of a shared worker, to which an earlier test's misses may be written at any time."""
    passage_ids = tuple(passage_id_of(Passage(text), tenant) for text in texts)
    return [path for path in kv_files(store) if path.name.startswith(passage_ids)]


def flip_last_byte(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def python(code, *args, **options):
    """Start Python on `code`, in which the tests' helpers can be imported."""
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(str(ROOT / part) for part in SOURCE_FOLDERS)}
    env.pop("TRITON_INTERPRET", None)
    command = [sys.executable, "-c", code, *map(str, args)]
    return subprocess.Popen(command, env=env, text=True, stdout=subprocess.PIPE, **options)


def output_of(process, timeout=240):
    try:
        output, _ = process.communicate(timeout=timeout)
    finally:
        process.kill()
    assert process.returncode == 0
    return output


class GivenSource:
    """A `KVSource` over stacked KV that already stands at its positions."""

    def __init__(self, kv, positions):
        self._whole = kv
        self.kv, self.positions, self.shifts = kv.rows(positions), positions, torch.zeros_like(positions)

    def load_stage(self, layer):
        return range(layer, layer + 1), [self.kv.layer(slice(layer, layer + 1))]

    def keys(self, layer):
        pass

    def anchors(self, depth):
        return torch.arange(len(self.positions)), [self.kv.layer(slice(depth))]

    def read_ahead(self):
        pass

    def restricted_to(self, window):
        inside = (self.positions >= window.start) & (self.positions < window.stop)
        return GivenSource(self._whole, self.positions[inside])


def fit_correction(runtime, orders, ratio):
    """Fit one on these lists of passages, and make it the store's, however little it helps."""
    options = {"tenant": "fit", "scored": (5, 6, 7), "method": CALIBRATION_METHOD, "ratio": 1}
    groups = [[runtime.request(Query.of(QUESTION, passages=own, **options), Trace())[0]] for own in orders]
    identity = correction_identity(runtime.engine.chunks.fingerprint, runtime.prompts.primer(None))
    content = serialise(fit(runtime.engine, groups), identity)
    runtime.folder.write(runtime.folder.path / correction_file_name("test"), content)
    save_profile(
        runtime.folder, runtime.spec, replace(runtime.profile, correction=FittedCorrection("test", ratio)), {}
    )
