"""Indexing documents and retrieving them."""

import json
import shutil
import socket
from pathlib import Path

import pytest

from helpers import SMALL_MODEL, A, counts, kv_files, output_of, python
from qcfuse import DocumentError, Passage, RequestError, StoreError
from qcfuse.models.embedder import Embedder
from qcfuse.models.spec import ModelSpec
from qcfuse.rag.chunker import split
from qcfuse_demo import CORPUS, QUESTIONS


def found(rag, question="Who is the captain?", **options):
    return rag.ask(question, max_tokens=1, **options).sources


def summary(report):
    return report.added, report.changed, report.unchanged, report.removed, report.encoded


def test_an_answer_names_its_sources(rag, docs):
    assert summary(rag.add([docs])) == (3, 0, 0, 0, 3)
    answer = rag.ask("Who is the captain?", top_k=2, max_tokens=1)
    best, other = answer.sources
    assert (best.path, best.title) == (str(docs / "fleet" / "tern.md"), "Marigold Tern")
    assert best.text == "The ferry's captain is Ysolde Brackwater."
    assert best.score > other.score
    assert counts(answer) == (2, 0)
    assert "Dogs" in found(rag, query="May I bring my puppy?")[0].text


def test_indexing_again_does_only_what_changed(rag, docs, store, monkeypatch):
    rag.add(docs)
    embedded, embed = [], Embedder.documents
    monkeypatch.setattr(
        Embedder, "documents", lambda self, texts: embedded.extend(texts) or embed(self, texts)
    )
    assert summary(rag.add(docs)) == (0, 0, 3, 0, 0)
    (docs / "pets.md").write_text("Cats ride in a basket.")
    (docs / "refunds.txt").unlink()
    assert summary(rag.add(docs)) == (0, 1, 1, 1, 1)
    assert embedded == ["Cats ride in a basket.\n\n"]
    assert [source.text[:4] for source in found(rag)] == ["The ", "Cats"]
    assert len(kv_files(store)) == 2


def test_kv_can_be_left_for_later(rag, docs):
    assert rag.add(docs, precompute=False).encoded == 0
    assert counts(rag.ask("Who is the captain?", top_k=1, max_tokens=1)) == (0, 1)
    assert rag.add(docs).encoded == 2


def test_a_shared_chunk_is_stored_once_and_stays_until_its_last_document_goes(rag, docs, store):
    copy = shutil.copy(docs / "pets.md", docs / "copy.md")
    assert (rag.add(docs).chunks, len(kv_files(store))) == (3, 3)
    assert rag.remove(docs / "pets.md") == 1
    assert found(rag, "Dogs?")[0].path == str(copy)
    assert rag.remove([copy, docs / "fleet"]) == 2
    assert [source.path for source in found(rag, "Dogs?")] == [str(docs / "refunds.txt")]
    assert len(kv_files(store)) == 1


def test_tenants_are_separate(rag, docs):
    rag.add(docs / "fleet", tenant="one")
    rag.add(docs / "pets.md", tenant="two")
    assert [source.text[:4] for source in found(rag, tenant="two")] == ["Dogs"]
    assert rag.remove(docs / "fleet", tenant="two") == 0
    with pytest.raises(RequestError, match="no documents"):
        found(rag)


def test_given_passages_are_never_retrieved(rag, docs):
    rag.add(docs)
    rag.precompute([A])
    assert A not in [source.text for source in found(rag, A)]


def test_an_open_store_sees_what_another_adds(open_rag, docs):
    reader, writer = open_rag(), open_rag()
    writer.add(docs / "pets.md")
    assert len(found(reader)) == 1
    writer.add(docs)
    assert len(found(reader)) == 3


def test_a_file_that_cannot_be_read_is_named_and_the_others_go_on(rag, docs, caplog):
    (docs / "photo.png").write_bytes(b"\x89PNG")
    (docs / "blob.txt").write_bytes(b"\0\1\2\3" * 9)
    (docs / "blank.md").write_text(" \n")
    report = rag.add(docs)
    assert report.added == 3
    assert {Path(name).name for name in report.skipped} == {"photo.png", "blob.txt", "blank.md"}
    assert "blob.txt: it is binary" in caplog.text


def test_a_missing_path_stops_everything_before_it_starts(rag, docs):
    with pytest.raises(DocumentError, match="nowhere does not exist"):
        rag.add([docs, docs / "nowhere"])
    assert rag.add(docs).added == 3


def test_a_store_keeps_its_embedder(open_rag, docs):
    open_rag().add(docs)
    with pytest.raises(StoreError, match="embedded with"):
        open_rag(embedder="sentence-transformers/all-MiniLM-L12-v2")


def words(text):
    return len(text.split())


def test_chunks_end_at_paragraphs_then_at_sentences():
    text = "One two three. Four five.\n\nSix seven.\n\nA b c d. E f g h. I j k l."
    assert [chunk.text for chunk in split(Passage(text), words, 8)] == [
        "One two three. Four five.\n\nSix seven.",
        "A b c d. E f g h.",
        "I j k l.",
    ]


def test_the_sample_questions_retrieve_their_answers(rag):
    report = rag.add(CORPUS, precompute=False)
    assert (report.added, report.skipped) == (30, {})
    missed = []
    for sample in json.loads(QUESTIONS.read_text()):
        sources = found(rag, sample["question"], method="full")
        if not set(sample["documents"]) <= {Path(source.path).name for source in sources}:
            missed.append(sample["question"])
    assert missed == []


@pytest.mark.slow
def test_downloaded_models_load_with_no_network():
    Embedder("sentence-transformers/all-MiniLM-L6-v2", "cpu")
    ModelSpec.find(SMALL_MODEL).weight_files()
    with socket.socket() as closed:  # Bound but not listening, so every connection is refused.
        closed.bind(("127.0.0.1", 0))
        code = (
            f"import os; os.environ['HF_ENDPOINT'] = 'http://127.0.0.1:{closed.getsockname()[1]}'\n"
            "from qcfuse.models.spec import ModelSpec; from qcfuse.models.embedder import *\n"
            f"files = ModelSpec.find({SMALL_MODEL!r}).weight_files()\n"
            "import sys; sys.addaudithook(lambda event, _: event == 'socket.connect' and print(event))\n"
            "print(len(files), Embedder(DEFAULT_EMBEDDER, 'cpu').max_tokens)"
        )
        assert output_of(python(code), timeout=120).split() == ["1", "254"]


@pytest.mark.parametrize(
    "left", [[], ["NOT-MOUNTED.txt"], ["0.txt"]], ids=["empty", "a placeholder", "one left"]
)
@pytest.mark.parametrize("named", ["share", "."])
def test_a_folder_that_is_suddenly_empty_keeps_its_documents_until_they_are_removed(
    rag, cli, docs, store, left, named
):
    (share := docs / "share").mkdir()
    for number in range(8):
        (share / f"{number}.txt").write_text(f"Note {number}.")
    rag.add(docs)
    for path in share.iterdir():
        path.unlink()
    for name in left:
        (share / name).write_text("Note 0.")
    with pytest.raises(DocumentError, match=f"`qcfuse store remove {share}`"):
        rag.add(docs / named)
    assert (len(rag.search("note", top_k=20)), len(kv_files(store))) == (11, 11)
    assert cli("store", "remove", share, "--store", store)[0] == 0
    assert rag.add(docs).chunks == 3 + len(left)


def test_files_that_were_moved_renamed_or_tidied_away_are_not_taken_for_an_empty_share(rag, docs):
    for folder in ("old", "gone"):
        (docs / folder).mkdir()
        for number in range(3):
            (docs / folder / f"{folder}{number}.txt").write_text(f"Note {number} of {folder}.")
    rag.add(docs)
    (docs / "new").mkdir()
    for path in list((docs / "old").iterdir()):
        path.rename(docs / "new" / path.name)
    shutil.rmtree(docs / "gone")
    (docs / "fleet" / "tern.md").unlink()
    assert rag.add(docs).removed == 7
    for path in list((docs / "new").iterdir()):
        path.rename(path.with_suffix(".md"))
    assert rag.add(docs / "new").removed == 3


def test_an_answer_from_a_file_that_was_edited_says_so_until_it_is_added_again(rag, docs, caplog):
    def warnings():
        caplog.clear()
        rag.ask("When are refunds paid?", max_tokens=1)
        rag.search("When are refunds paid?")
        return caplog.text.count("refunds.txt has changed since it was indexed")

    rag.add(docs)
    (docs / "refunds.txt").touch()
    assert warnings() == 0
    (docs / "refunds.txt").write_text("Refunds are paid within six days at the harbour office.\n")
    assert warnings() == 2
    rag.add(docs)
    assert warnings() == 0
