"""Seeded properties of the chunker and the store."""

import json
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from helpers import kv_files
from qcfuse import Passage, QCFuse
from qcfuse.errors import DocumentError
from qcfuse.prompt.messages import passage_id_of, render_passage
from qcfuse.rag.catalogue_check import Audit, audit
from qcfuse.rag.chunker import split
from qcfuse.store.kv_ledger import Ledger

SEEDED = settings(derandomize=True, database=None, deadline=None)

PIECES = st.text(max_size=30) | st.sampled_from(
    [" ", "\n", "\n\n", ". ", "渡轮", "。", "e\u0301", "\u0301", "👩‍✈️"]
)
TEXTS = st.lists(st.tuples(PIECES, st.sampled_from([1, 1, 2, 9, 150])), max_size=25).map(
    lambda runs: "".join(piece * times for piece, times in runs)
)
COUNTERS = [len, lambda text: len(text.split()), lambda text: len(text.encode())]


def ink(text):
    return "".join(text.split())


@settings(SEEDED, max_examples=300)
@given(TEXTS, st.none() | st.text(max_size=60), st.sampled_from(COUNTERS), st.integers(16, 80))
def test_the_chunker_loses_no_text_and_keeps_to_its_limit(text, title, count, limit):
    chunks = split(Passage(text, title, metadata={"page": 2}), count, limit)
    moved = title if chunks and chunks[0].title != title else ""
    assert ink("".join(chunk.text for chunk in chunks)) == ink(moved + text)
    assert all(count(render_passage(chunk)) <= limit and chunk.metadata == {"page": 2} for chunk in chunks)


@pytest.mark.parametrize(
    "text",
    ["渡轮每天早上从港口出发" * 300, "ab1/" * 2000, "x" * 9000, "word " * 2000],
    ids=lambda text: text[:4],
)
def test_the_embedder_sees_the_whole_of_every_chunk(rag, text):
    corpus = rag._runtime.corpus
    chunks, model = corpus.chunks([Passage(text, "A title")]), corpus.embedder()._model
    assert len(chunks) > 3
    assert ink("".join(chunk.text for chunk in chunks)) == ink(text)
    for chunk in chunks:
        assert (
            len(model.tokenizer(render_passage(chunk), truncation=False)["input_ids"]) <= model.max_seq_length
        )


@pytest.mark.parametrize("unit", ["渡轮出发", "word "])
def test_one_huge_line_is_chunked_in_linear_time(unit):
    def seconds(times):
        started = time.process_time()
        split(Passage(unit * times), len, 50)
        return time.process_time() - started

    assert seconds(30_000) < 30 * seconds(3_000)


ROWS = [f"The {thing} is at the quay." for thing in ("ferry", "dog", "captain", "bakery", "storm", "ticket")]
NAMES = st.sampled_from(["a.jsonl", "b.jsonl", "sub/c.jsonl"])
TENANTS = st.sampled_from(["one", "two"])


class StoreMachine(RuleBasedStateMachine):
    """The model is a dict for the files and one for each tenant's documents."""

    def __init__(self, model, scratch):
        super().__init__()
        self.root = Path(tempfile.mkdtemp(dir=scratch))
        self.docs, self.store = self.root / "docs", self.root / "store"
        (self.docs / "sub").mkdir(parents=True)
        self.rag = QCFuse(model, self.store, device="cpu", dtype="float32")
        self.files, self.indexed = {}, {"one": {}, "two": {}}

    @rule(name=NAMES, rows=st.lists(st.sampled_from(ROWS), min_size=1, max_size=4), tenant=TENANTS)
    def add_or_change(self, name, rows, tenant):
        (self.docs / name).write_text("\n".join(map(json.dumps, rows)))
        self.rag.add(self.docs / name, tenant=tenant)
        self.files[name] = self.indexed[tenant][name] = rows

    @rule(name=NAMES)
    def delete_file(self, name):
        (self.docs / name).unlink(missing_ok=True)
        self.files.pop(name, None)

    @rule(tenant=TENANTS)
    def add_folder(self, tenant):
        before = self.indexed[tenant].keys()
        try:
            report = self.rag.add(self.docs, tenant=tenant)
        except DocumentError as error:  # The invariant then finds that nothing was changed.
            assert "empty or nearly so" in str(error) and before - self.files.keys()
            return
        assert (report.added, report.removed) == (
            len(self.files.keys() - before),
            len(before - self.files.keys()),
        )
        self.indexed[tenant] = dict(self.files)

    @rule(name=NAMES, tenant=TENANTS)
    def remove(self, name, tenant):
        assert self.rag.remove(self.docs / name, tenant=tenant) == bool(self.indexed[tenant].pop(name, None))

    @rule(move=st.booleans())
    def reopen(self, move):
        self.rag.close()
        if move:
            self.store = shutil.move(self.store, self.store.with_name(self.store.name + "+"))
        self.rag = QCFuse(store=self.store, device="cpu")

    @invariant()
    def matches_the_model(self):
        corpus, passage_ids = self.rag._runtime.corpus, []
        for tenant, documents in self.indexed.items():
            rows = {row for own in documents.values() for row in own}
            found = self.rag.search("quay", top_k=99, tenant=tenant)
            assert sorted(source.text for source in found) == sorted(rows)
            for source in found:
                name = str(Path(source.path).relative_to(self.docs))
                assert documents[name][source.metadata["row"] - 1] == source.text
            assert corpus.catalogue.totals(tenant).documents == len(documents)
            passage_ids += [passage_id_of(Passage(row), tenant) for row in rows]
        files = kv_files(self.store)
        assert {path.name[:32] for path in files} == set(
            passage_ids
        )  # One that was cached before its look-alikes has two.
        assert Ledger(self.store / "kv").usage() == (len(files), sum(path.stat().st_size for path in files))
        assert corpus.catalogue.database.read(audit) == Audit()

    def teardown(self):
        self.rag.close()


@pytest.mark.slow
def test_any_sequence_of_add_change_remove_and_reopen_matches_a_simple_model(tiny, tmp_path):
    run_state_machine_as_test(
        lambda: StoreMachine(tiny(), tmp_path),
        settings=settings(SEEDED, max_examples=8, stateful_step_count=20),
    )
