"""Hybrid search, its filters, and how its indexes follow the catalogue."""

import json
import random
from dataclasses import asdict

import httpx
import pytest

from helpers import A, B, C, output_of, python
from qcfuse import Passage, RequestError
from qcfuse.prompt.messages import render_passage
from qcfuse.query import Query
from qcfuse.rag import catalogue
from qcfuse.rag.catalogue import Catalogue, Document, chunk_id
from qcfuse.rag.catalogue_check import repair_catalogue
from qcfuse.rag.corpus import Corpus
from qcfuse.rag.retriever import WordIndex
from servers import service_with_keys

DRAW = random.Random(1)
CODES = [f"E-{number}" for number in DRAW.sample(range(1000, 9999), 141)]
CODES += ["A-17-B", "B-17-A", "v1.2.3", "v1.3.2", "0x8007A", "0x800A7", "ERR_NO_DISK", "ERR_DISK", "73114"]


def open_corpus(folder):
    return Corpus(Catalogue(folder), device="cpu")


def put(corpus, name, *texts, tenant="default", **metadata):
    corpus.put(tenant, [(Document(name, None, ""), [Passage(text, metadata=metadata) for text in texts])])


def search(corpus, question, **options):
    return corpus.search(Query.of(question, **options))


def texts(corpus, question="ferry", **options):
    return [source.text for source in search(corpus, question, **options)]


def chat(*turns):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(turns)]


@pytest.fixture
def corpus(tmp_path):
    return open_corpus(tmp_path)


@pytest.fixture(scope="module")
def manual(tmp_path_factory):
    corpus = open_corpus(tmp_path_factory.mktemp("manual"))
    parts = ["pump", "valve", "fan", "sensor", "heater"]
    put(corpus, "codes", *(f"Error {code}: the {DRAW.choice(parts)} has failed." for code in CODES))
    put(corpus, "ferry", A, B, C, "Dogs ride free on a lead.", "渡轮每天两班。", "Le café ouvre à midi.")
    return corpus


@pytest.mark.parametrize("wording", ["{}", "What does error {} mean?", "My pump stopped and shows {}. Why?"])
def test_one_code_among_look_alikes_comes_first(manual, wording):
    for code in CODES[-14:]:
        assert texts(manual, wording.format(code))[0].startswith(f"Error {code}:")


@pytest.mark.parametrize("typed", ["e{}", "E {}", "\uff25{}", "(E\u2013{})"])
def test_a_code_is_found_however_it_is_typed(manual, typed):
    assert CODES[0] in texts(manual, "error " + typed.format(CODES[0][2:]))[0]


@pytest.mark.parametrize(
    ("question", "start"), [("May I bring my puppy?", "Dogs"), ("两班", "渡轮"), ("CAFE", "Le")]
)
def test_meaning_and_other_scripts_are_found(manual, question, start):
    assert texts(manual, question)[0].startswith(start)


@pytest.mark.parametrize(
    "syntax", ['"', "text:", "-Refunds", "NOT (", "labels:[1 TO *]", "/.*/ ^9 ~2 \\", "\0"]
)
def test_a_question_is_never_read_as_query_syntax(manual, syntax):
    assert texts(manual, f"{syntax} refunds")[0] == C
    assert len(texts(manual, syntax)) == 5


def test_the_score_is_the_cosine_similarity_and_min_score_cuts_by_it(manual):
    question, embedder = f"Who is the captain? {CODES[3]}", manual.embedder()
    found = search(manual, question, top_k=10**9)
    assert len(found) == 156
    cosines = (
        embedder.documents([render_passage(source) for source in found[:5]]) @ embedder.query([question])[0]
    )
    assert [source.score for source in found[:5]] == pytest.approx(cosines.tolist(), abs=1e-4)
    least = sorted(source.score for source in found)[-3]
    assert search(manual, question, min_score=least) == [source for source in found if source.score >= least]
    assert search(manual, question, min_score=0.99) == []


def test_a_follow_up_retrieves_with_its_conversation(manual):
    before = [f"What is error {CODES[7]}?", "A part has failed."]
    assert CODES[7] not in "".join(texts(manual, "How do I mend it?"))
    assert CODES[7] in texts(manual, chat(*before, "How do I mend it?"))[0]
    assert CODES[7] in "".join(texts(manual, chat(*before, "Is that bad?", "Yes.", "How do I mend it?")))
    assert CODES[9] in texts(manual, chat(*before, f"And {CODES[9]}?"))[0]
    assert texts(manual, chat(*before, "Why?"), query="refunds") == texts(manual, "refunds")


def test_a_new_subject_is_not_crowded_out_by_the_old(manual):
    before = [
        "Which errors say that the pump has failed?",
        "Several errors say that the pump has failed.",
    ] * 2
    assert "Dogs ride free on a lead." in texts(manual, chat(*before, "And my puppy?"), top_k=2)


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        ({}, [A, B, C]),
        ({"year": 2024}, [A]),
        ({"year": ["2024", 2025.0]}, [A, B]),
        ({"year": [2024, 2025], "tags": "crew"}, [B]),
        ({"tags": "sea"}, [A, B]),
        ({"document": "c"}, [C]),
        ({"open": True}, [C]),
        ({"open": 1}, []),
        ({"a.b: *": '" OR *'}, [C]),
        ({"year": []}, []),
        ({"absent": None}, []),
    ],
)
def test_a_filter_keeps_the_chunks_with_its_values(corpus, wanted, expected):
    put(corpus, "a", A, year=2024, tags=["sea"])
    put(corpus, "b", B, year=2025, tags=["sea", "crew"], nested={"year": 2024})
    put(corpus, "c", C, open=True, **{"a.b: *": '" OR *'})
    assert sorted(texts(corpus, filter=wanted)) == sorted(expected)


def test_a_filter_reaches_chunks_that_rank_far_down(manual):
    assert len(texts(manual, "Error: the pump has failed.", filter={"document": "ferry"})) == 5


def test_a_shared_chunk_is_filtered_and_named_by_each_of_its_documents(corpus):
    put(corpus, "one", A, team="deck")
    assert texts(corpus, filter={"team": "office"}) == []
    put(corpus, "two", A, team="office")
    for name, team in (("one", "deck"), ("two", "office")):
        assert [s.metadata["document"] for s in search(corpus, "ferry", filter={"team": team})] == [name]
    assert texts(corpus, filter={"document": "one", "team": "office"}) == []
    put(corpus, "two", A, team="galley")
    assert [texts(corpus, filter={"team": team}) for team in ("office", "galley")] == [[], [A]]


@pytest.mark.parametrize(
    "options",
    [
        *({"filter": bad} for bad in ("page=1", {1: 1}, {"a": {"$gt": 1}}, {"a": [[1]]}, {"a": [0] * 1025})),
        *({"min_score": bad} for bad in (2, "0.5", float("nan"))),
    ],
)
def test_a_bad_option_is_named(options):
    with pytest.raises(RequestError, match=next(iter(options))):
        Query.of("ferry", **options)


def test_a_tenant_neither_sees_nor_sways_anothers_search(corpus):
    put(corpus, "a", A, B, C, tenant="one")
    before = search(corpus, "Marigold Tern", tenant="one")
    put(corpus, "a", *(f"Marigold Tern {n}" for n in range(9)), tenant="two")
    assert search(corpus, "Marigold Tern", tenant="one") == before
    assert search(corpus, "Marigold Tern") == []


@pytest.fixture
def indexed(monkeypatch):
    """The texts that BM25 is given."""
    seen, update = [], WordIndex.update

    def spy(self, stale, chunks):
        seen.extend(chunk.passage.text for chunk in chunks)
        update(self, stale, chunks)

    monkeypatch.setattr(WordIndex, "update", spy)
    return seen


def test_only_what_another_writer_changed_is_indexed_again(corpus, tmp_path, indexed, monkeypatch):
    monkeypatch.setattr(catalogue, "_PAGE", 2)
    monkeypatch.setattr("qcfuse.rag.retriever._BLOCK", 2)
    writer = open_corpus(tmp_path)
    put(writer, "kept", A, B, "Old news.")
    put(writer, "gone", C, "Dogs ride free.")
    assert len(texts(corpus)) == 5
    indexed.clear()
    writer.remove("default", ["gone"])
    put(writer, "kept", A, B, "New news.")
    assert sorted(texts(corpus, "Old refunds", top_k=3)) == sorted([A, B, "New news."])
    assert indexed == ["New news."]


@pytest.mark.parametrize("gap", ["log too short", "log not written", "log damaged"])
def test_changes_that_the_log_does_not_tell_rebuild_the_indexes(corpus, tmp_path, monkeypatch, gap):
    writer = open_corpus(tmp_path)
    for name, text in enumerate([A, B, C]):
        put(writer, str(name), text)
    assert texts(corpus, top_k=1) == [A]
    monkeypatch.setattr(catalogue, "_LOG_LENGTH", 1 if gap == "log too short" else 9)
    if gap == "log not written":
        monkeypatch.setattr("qcfuse.rag.catalogue.record", lambda *_: None)
    for name in "01":
        writer.remove("default", [name])
    if gap == "log damaged":
        with (tmp_path / "data.mdb").open("r+b") as file:
            data = file.read().replace(b"\0[1]", b"\0[7]").replace(b"\1[1]", b"\1[7]")
            file.seek(0)
            file.write(data)
        assert len(corpus.catalogue.database.write(repair_catalogue).fixes) == 1
    assert texts(corpus, top_k=1) == [C]
    assert len(corpus._retrievers["default"]._vectors) == 1


def test_an_interrupted_update_leaves_no_half_index(corpus, tmp_path, monkeypatch):
    put(corpus, "a", A)
    assert texts(corpus) == [A]
    put(open_corpus(tmp_path), "b", B, team="deck")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(WordIndex, "commit", lambda _: 1 / 0)
        texts(corpus)
    assert texts(corpus, filter={"team": "deck"}) == [B]


def test_searching_writes_nothing(corpus, tmp_path):
    put(corpus, "a", A, B)
    before = (tmp_path / "data.mdb").read_bytes()
    assert texts(corpus)[0] == A
    assert (tmp_path / "data.mdb").read_bytes() == before
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data.mdb", "lock.mdb"]


def test_python_and_the_command_search_as_ask_retrieves(rag, cli, docs, store, monkeypatch):
    rag.add(docs, precompute=False)
    wanted = {"document": [str(docs / "pets.md"), str(docs / "refunds.txt")]}
    found = rag.search("Dogs?", filter=wanted)
    assert [source.text[:4] for source in found] == ["Dogs", "Refu"]
    assert rag.ask("Dogs?", filter=wanted, max_tokens=1).sources == found
    assert rag.ask("Dogs?", min_score=0.99, max_tokens=1).sources == []

    monkeypatch.chdir(docs)
    flags = ["--store", store, "--filter", "document=pets.md", "--filter", "document=refunds.txt"]
    assert cli("search", "Dogs?", *flags, "--json")[1] == [asdict(source) for source in found]
    assert "pets.md\n         Dogs travel" in cli("search", "Dogs?", *flags)[1]
    asked = cli("ask", "Dogs?", *flags, "--min-score", 0.4, "--max-tokens", 1, "--json")[1]
    assert asked["sources"] == [asdict(found[0])]
    assert "No chunk passes" in cli("ask", "Dogs?", *flags, "--min-score", 1, "--max-tokens", 1)[1]
    assert "FIELD=VALUE" in cli("search", "Dogs?", "--store", store, "--filter", "page")[2]


@pytest.mark.slow
def test_the_service_searches_and_filters_for_the_keys_tenant(tiny, tmp_path):
    with service_with_keys(tmp_path, "--model", tiny()) as url:

        def post(route, key="key-one", **body):
            return httpx.post(
                f"{url}/v1/{route}", json=body, headers={"Authorization": f"Bearer {key}"}, timeout=60
            )

        post(
            "documents", documents=[{"text": text, "metadata": {"n": n}} for n, text in enumerate([A, B, C])]
        )
        found = post("search", query="captain", filter={"n": [1, 2]}, top_k=1, min_score=0).json()["data"]
        assert [source["id"] for source in found] == [chunk_id(Passage(B))]
        reply = post("chat/completions", messages=chat("captain"), filter={"n": 1}, min_score=0, max_tokens=1)
        assert reply.json()["qcfuse"]["sources"] == found
        assert post("search", "key-two", query="ferry").json()["data"] == []
        for bad in ({"query": " "}, {"query": "a", "filter": {"n": {}}}, {"query": "a", "min_score": 2}):
            assert post("search", **bad).status_code == 400


ONLY_PASSAGES = """
import json, sys
from qcfuse import QCFuse
with QCFuse(sys.argv[1], sys.argv[2], device="cpu") as rag:
    rag.ask("Who?", passages=["The captain."], max_tokens=1)
print(json.dumps(sorted({"faiss", "tantivy", "semantic_text_splitter"} & sys.modules.keys())))
"""


@pytest.mark.slow
def test_given_passages_need_no_retrieval_library(tiny, store):
    assert json.loads(output_of(python(ONLY_PASSAGES, tiny(), store))) == []


def test_the_search_benchmark_times_each_case(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, result, _ = cli("bench", "search", "--chunks", 500, "--limit", 1, "--json")
    assert (status, result["chunks"], len(result["median_ms"])) == (0, 500, 6)
    assert list(tmp_path.iterdir()) == []


def test_the_recall_benchmark_pools_passages_in_either_layout(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    context = [["Tern", [A]], ["Captain", [B]], ["Refunds", [C]]]
    hotpot = [
        {"question": "Who is captain?", "context": context, "supporting_facts": [["Tern", 0], ["Captain", 0]]}
    ]
    paragraphs = [{"context": text, "qas": [{"question": "When are refunds paid?"}]} for text in (A, B, C)]
    for data, recall in ((hotpot, 1 / 2), ({"data": [{"title": "Ferry", "paragraphs": paragraphs}]}, 1 / 3)):
        (tmp_path / "data.json").write_text(json.dumps(data))
        result = cli("bench", "recall", "data.json", "--top-k", 1, "--json")[1]
        assert (result["passages"], result["recall"]) == (
            3,
            pytest.approx({"dense": recall, "hybrid": recall}),
        )
    (tmp_path / "data.json").write_text("[]")
    assert "no question has" in cli("bench", "recall", "data.json")[2]
