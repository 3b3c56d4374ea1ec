"""Stores that earlier versions wrote. Every later version must open them, so they are never rewritten."""

import json
import shutil
from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from safetensors import safe_open

from finding.test_finding import TEXTS, found, numbered
from helpers import QUESTION, ROOT, SMALL_MODEL, A, B, C, kv_files
from qcfuse import Passage
from qcfuse.cache.entry import EntrySpec, as_bytes
from qcfuse.cache.kv_cache import KVCache
from qcfuse.config import Settings
from qcfuse.engines.chunk_store import ChunkStore
from qcfuse.fusion.correction import read_correction
from qcfuse.fusion.interface import KVSpec
from qcfuse.models.spec import ModelSpec
from qcfuse.prompt.builder import PromptBuilder
from qcfuse.prompt.messages import passage_id_of
from qcfuse.request import EncodeParams
from qcfuse.store.folder import FORMAT, StoreFolder
from qcfuse.utils.hashing import digest

FIXTURES = ROOT / "tests" / "fixtures"


@pytest.fixture(params=range(1, FORMAT + 1))
def expected(request, store):
    """Puts a copy of a format's store at `store`, and gives what it was known to hold when it was written."""
    shutil.copytree(FIXTURES / f"store-format-{request.param}", store)
    return json.loads((FIXTURES / f"store-format-{request.param}.json").read_text())


def test_it_is_sound_and_keeps_its_settings(expected, cli, store):
    status, verdict, _ = cli("store", "verify", "--store", store, "--json")
    assert (status, verdict["chunks"], verdict["kv_entries"]) == (
        0,
        len(expected["chunks"]),
        len(expected["kv"]),
    )
    assert expected["settings"].items() <= asdict(StoreFolder(store).settings).items()


def test_its_text_sources_and_vectors_read(expected, rag):
    for chunk in expected["chunks"]:
        (source,) = rag.ask(chunk["question"], tenant=chunk["tenant"], top_k=1, max_tokens=1).sources
        assert asdict(source) == {
            **chunk["source"],
            "score": pytest.approx(chunk["source"]["score"], abs=1e-3),
        }


def test_its_kv_reads(expected, store):
    cache = KVCache.on_disk(store / "kv", Settings(), torch.device("cpu"))
    kv_spec = KVSpec(*expected["geometry"], torch.float16)
    for name, held in expected["kv"].items():
        entry = cache.open(EntrySpec(name, kv_spec, held["tokens"], len(held["anchor_rows"])))
        kv = kv_spec.empty(held["tokens"], torch.device("cpu"))
        for layer in range(kv_spec.layers):
            entry.read(layer, [as_bytes(half) for half in kv.layer(layer)])
        anchors = entry.read_anchors(kv_spec.layers)
        assert [half[-1, -1].flatten().tolist() for half in kv] == held["last_key_and_value"]
        assert anchors.rows.tolist() == held["anchor_rows"]
        assert all(map(torch.equal, anchors.kv, kv.rows(anchors.rows)))


def test_it_can_be_added_to_and_removed_from(expected, rag, cli, docs, store):
    source = rag.ask("Who steers?", tenant="crew", max_tokens=1, method="full").sources[0]
    assert any(path.name.startswith(passage_id_of(source, "crew")) for path in kv_files(store))
    assert cli("store", "remove", source.metadata["document"], "--tenant", "crew", "--store", store)[0] == 0
    assert len(kv_files(store)) == len(expected["kv"]) - 1
    assert rag.add(docs).added == 3
    assert cli("store", "verify", "--store", store)[0] == 0


def test_entries_keep_their_names_so_that_stored_kv_stays_a_hit():
    """A change to the primer, the tokens, the fingerprint or the hash would leave every store's KV unused."""
    spec = ModelSpec.find(SMALL_MODEL)
    prompts, model = (
        PromptBuilder(spec),
        SimpleNamespace(
            kv_spec=spec.kv_spec(torch.float32),
            device=torch.device("cpu"),
            rank=0,
            ranks=1,
            quant_scales=None,
        ),
    )
    encode_params = EncodeParams(prompts.primer(None), "high-norm", 0.1, digest("default", ""))
    chunk = prompts.chunk(Passage(A, "Tern"), "default")
    name = ChunkStore(model, None, spec.fingerprint(), torch.float16).spec(chunk, encode_params).name
    assert name == "48399071385630d9e131526921c14702-1df5ec5119cb554d2191b49a66593dc9"


def test_all_that_commit_514b615_stored_is_still_used(open_rag, cli, store):
    """It indexed A and precomputed B. It learned C and two other texts, and forgot the second of those."""
    shutil.copytree(FIXTURES / "store-format-1-shared", store)
    status, verdict, _ = cli("store", "verify", "--store", store, "--json")
    assert (status, verdict["chunks"], verdict["kv_entries"]) == (0, 1, 4)
    rag = open_rag()
    assert [source.text for source in rag.search(QUESTION)] == [A]
    assert [bool(found(rag, numbered([text]))) for text in (A, B, C, *TEXTS[1:3])] == [1, 1, 1, 0, 1]
    assert rag.forget([A, B, C]) >= 3
    assert [bool(found(rag, numbered([text], "Why?"))) for text in (A, B, C)] == [1, 0, 0]


def test_learned_text_and_a_correction_of_commit_6c3ba4a_are_still_used(open_rag, store, caplog):
    """These parts were made on the tiny Llama. Its ranker has lists of tokens that none has today."""
    for fixture in ("store-format-1", "store-format-1-learned"):
        shutil.copytree(FIXTURES / fixture, store, dirs_exist_ok=True)
    (path,) = store.glob("correction-*")
    with safe_open(path, "pt") as file:
        assert read_correction("test", store, file.metadata()["for"]).ranker.output.shape == (128,)
    path.unlink()  # It suits only the weights that one version of PyTorch draws.
    asked = "".join(f"[{n}] {text}\n\n" for n, text in enumerate([B, C, A], 1)) + QUESTION
    stats = open_rag().ask(asked, context="find", max_tokens=1).stats
    assert stats.found_tokens > 0.65 * stats.prompt_tokens
