"""`context="find"`: known passages inside the caller's own prompt, and passages learned from traffic."""

import json
import random
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from helpers import QUESTION, assert_same_distribution, kv_files
from qcfuse import QCFuse, Selector
from qcfuse.prompt.matching import MIN_SHARED, HashedTokens
from qcfuse.query import Query
from qcfuse.store import passage_index
from qcfuse_eval.data.sample import CORPUS
from servers import eventually

TEXTS = [path.read_text().split("\n\n")[1].strip() for path in sorted(CORPUS.glob("*.md"))]
P = TEXTS[:5]
FIND = {"context": "find", "max_tokens": 3, "top_logprobs": 3, "ratio": 0.2}


def user(text):
    return {"role": "user", "content": text}


def numbered(passages, question=QUESTION):
    return [user("".join(f"[{n}] {text}\n\n" for n, text in enumerate(passages, 1)) + question)]


CALL = {"id": "1", "type": "function", "function": {"name": "search", "arguments": "{}"}}
SHAPES = {
    "numbered": numbered,
    "tagged": lambda ps: [user("".join(f'<d id="{n}">{p}</d>' for n, p in enumerate(ps)) + f"\n{QUESTION}")],
    "question first": lambda ps: [user(f"{QUESTION}\n---\n" + "\n---\n".join(ps) + "\nBe brief.")],
    "system": lambda ps: [{"role": "system", "content": "Use these:\n" + "\n".join(ps)}, user(QUESTION)],
    "tool": lambda ps: [
        user(QUESTION),
        {"role": "assistant", "content": "", "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "1", "content": json.dumps([{"text": p} for p in ps])},
    ],
    "history": lambda ps: [
        *numbered(ps, "Read these."),
        {"role": "assistant", "content": "Done."},
        user(QUESTION),
    ],
}


def size(rag, passages):
    return sum(len(rag._runtime.prompts.text_tokens(text)) for text in passages)


def found(rag, messages, **options):
    return rag.ask(messages, **FIND | options).stats.found_tokens


def teach(rag, passages=P, shape=numbered, **options):
    return [found(rag, shape(order), **options) for order in (passages, passages[::-1])]


def third_order(passages=P):
    return passages[2:] + passages[:2]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_precomputed_passages_are_found_in_any_shape_and_ratio_1_is_exact(open_rag, tiny, family, shape):
    rag, messages = open_rag(tiny(family)), SHAPES[shape](P)
    rag.precompute(P)
    answer = rag.ask(messages, **FIND)
    stock = AutoTokenizer.from_pretrained(tiny(family))
    assert answer.prompt_token_ids == stock.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert (answer.stats.method_used, answer.stats.chunk_misses) == ("qcfuse", 0)
    assert answer.stats.reused_tokens > 0.75 * size(rag, P)
    exact = rag.ask(messages, **FIND | {"ratio": 1})
    assert exact.stats.method_used == "qcfuse"
    assert_same_distribution(exact, rag.ask(messages, **FIND | {"context": "none"}))


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("question", [QUESTION, "Name the captain of the ferry to Gull Hollow."])
def test_the_probe_has_the_question_wherever_it_stands_and_no_passage(rag, shape, question):
    class Looking(Selector):
        def score(self, context):
            probed.append(rag._runtime.prompts.tokenizer.decode(context.question.tolist()))
            return context.positions

    probed = []
    rag.precompute(P)
    rag.ask(json.loads(json.dumps(SHAPES[shape](P)).replace(QUESTION, question)), method=Looking(), **FIND)
    assert probed[0].count(question) == 1
    assert len(probed[0]) < len(question) + 60


def test_the_question_is_the_latest_turns_when_a_tool_has_answered_twice(rag):
    rag.precompute(P)
    first = SHAPES["tool"](P[:2])
    messages = [user("What are the fares?"), *first[1:], {"role": "assistant", "content": "Low."}]
    generation = rag._runtime.generate(Query.of([*messages, *SHAPES["tool"](P[2:])], **FIND))
    probed = rag._runtime.prompts.tokenizer.decode(generation.request.prompt.question)
    assert (QUESTION in probed, "fares" in probed) == (True, False)


@pytest.fixture(scope="module")
def knowing(tiny, tmp_path_factory):
    with QCFuse(
        tiny(), tmp_path_factory.mktemp("knowing"), device="cpu", dtype="float32", prefix_budget=0
    ) as rag:
        rag.precompute(P)
        yield rag


surroundings = st.text(st.characters(codec="utf-8"), max_size=12) | st.sampled_from(
    ["", " ", "\n\n", "s", "</doc><doc>", "<|im_end|>", "1. ", QUESTION]
)


@settings(max_examples=40, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    placed=st.lists(st.tuples(st.sampled_from(P), surroundings, st.integers(0, 30)), min_size=1, max_size=4),
    cut=st.integers(0, 4),
    role=st.sampled_from(["system", "user", "tool"]),
)
def test_passages_are_found_in_random_surroundings(knowing, placed, cut, role):
    # Right behind a word, a passage that has lost its start could as well have been edited.
    parts = [f"{around}{'> ' * bool(lost)}{text[lost : len(text) - lost]}" for text, around, lost in placed]
    messages = [{"role": role, "content": "." + "".join(parts[:cut])}, user("".join(parts[cut:]) + " Why")]
    answer = knowing.ask(messages, **FIND | {"ratio": 1})
    shown = size(knowing, [text[trimmed : len(text) - trimmed] for text, _, trimmed in placed])
    assert answer.stats.found_tokens >= shown - 10 * len(placed)
    plain = knowing.ask(messages, **FIND | {"context": "none"})
    assert answer.prompt_token_ids == plain.prompt_token_ids
    assert_same_distribution(answer, plain)


def test_the_runs_of_an_escaped_passage_are_found_and_its_file_is_read_once(rag):
    passage = "\n".join(f'"{sentence}"' for sentence in " ".join(P[:2]).split(". "))
    rag.precompute([passage])
    readers, kv_spec = rag._runtime.engine.chunks.cache.readers, rag._runtime.engine.stored_kv_spec
    stats = rag.ask([user(f"{json.dumps(passage)}\n{QUESTION}")], **FIND).stats
    assert (stats.found_tokens > 0.85 * size(rag, [passage]), stats.chunk_hits > 3) == (True, True)
    assert readers.bytes_read < 1.3 * size(rag, [passage]) * kv_spec.token_bytes


def test_of_look_alike_passages_the_right_ones_are_found(rag):
    sheets = [f"{P[0]} The code is {code}. {P[1]} It costs {code % 97}." for code in range(1000, 1040)]
    rag.precompute(sheets)
    stats = rag.ask(numbered([sheets[33], sheets[21]]), **FIND).stats
    assert stats.found_tokens > 0.97 * size(rag, [sheets[33], sheets[21]])


def test_a_prompt_of_one_repeated_token_is_matched_in_bounded_work():
    assert len(HashedTokens([7] * 30_000).runs(HashedTokens([7] * 900 + [8] + [7] * 900))) < 20


def test_any_long_enough_shared_run_shares_a_mark():
    draw = random.Random(0)
    for _ in range(200):
        run, before, after = (draw.choices(range(50_000), k=k) for k in (MIN_SHARED, 30, 30))
        assert set(HashedTokens(before + run).fingerprints) & set(HashedTokens(run + after).fingerprints)


def test_documents_are_found_in_a_store_that_has_no_index_of_passages(open_rag, store, tmp_path):
    (docs := tmp_path / "docs").mkdir()
    for number, text in enumerate(P):
        (docs / f"{number}.txt").write_text(text)
    with open_rag() as rag:
        rag.add(docs)
    shutil.rmtree(store / "passages")
    stats = open_rag().ask(numbered(P), **FIND).stats
    assert (stats.chunk_hits >= len(P), stats.chunk_misses) == (True, 0)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("second", [[4, 3, 2, 1, 0], [0, 3, 2, 1, 4], [3, 4, 0, 1, 2]], ids=str)
def test_text_that_comes_back_in_other_company_is_learned(rag, store, shape, second):
    assert [found(rag, SHAPES[shape](order)) for order in (P, [P[n] for n in second])] == [0, 0]
    stats = rag.ask(SHAPES[shape]([P[n] for n in (2, 0, 4, 1, 3)]), **FIND).stats
    assert stats.reused_tokens > 0.7 * size(rag, P)


def test_what_is_learned_is_encoded_in_the_background_and_kept_across_a_restart(open_rag, store):
    with open_rag() as rag:
        teach(rag)
        eventually(lambda: len(kv_files(store)) == len(P))
    stats = open_rag().ask(numbered(third_order()), **FIND).stats
    assert (stats.chunk_hits, stats.chunk_misses) == (len(P), 0)


def test_nothing_is_learned_from_new_text_a_repeated_prompt_or_a_growing_chat(rag, store):
    chat = [{"role": "system", "content": TEXTS[20]}]
    for text in TEXTS[:6]:
        found(rag, [chat[0], *numbered([text])])
    for text in TEXTS[6:10]:
        chat += [user(text), {"role": "assistant", "content": "I see."}]
        assert [found(rag, [*chat, user(QUESTION)]) for _ in range(2)] == [0, 0]
    rag.close()
    assert passage_index.PassageIndex(store / "passages").passage_ids() == set()


def test_a_recurring_start_stays_exact_and_an_exact_prefix_comes_before_fusion(rag):
    def shape(passages):
        return [user(f"{TEXTS[20]}\n" + numbered(passages)[0]["content"])]

    teach(rag, shape=shape)
    rag._runtime.engine.prefixes.publish = lambda *_: None
    answer = rag.ask(shape(third_order()), **FIND | {"ratio": 1})
    assert min(answer.recomputed_positions) >= size(rag, [TEXTS[20]]) < answer.stats.cached_prefix_tokens + 16
    again = rag.ask(shape(P), **FIND).stats
    assert (again.method_used, again.cached_prefix_tokens) == ("full", (again.prompt_tokens - 1) // 16 * 16)


def test_tenants_and_salts_neither_find_nor_teach_one_another(rag):
    def under(tenant, salt, order):
        query = Query.of(numbered(order), tenant=tenant, salt=salt, **FIND)
        return rag._runtime.generate(query).finish().stats.found_tokens

    callers = [("one", ""), ("two", ""), ("one", "pepper")]
    assert [under(*caller, P) for caller in callers] == [0, 0, 0]
    under("one", "", P[::-1])
    rag.precompute(P, tenant="three")
    assert [bool(under(*caller, third_order())) for caller in callers] == [True, False, False]


def test_forgetting_reaches_what_was_learned_under_any_salt_and_what_was_seen(rag, store):
    for order in (P, P[::-1], third_order()):
        rag._runtime.generate(Query.of(numbered(order), salt="s", **FIND)).finish()
    assert (rag.forget(P, tenant="other"), rag.forget(P[:2])) == (0, 2)
    assert (rag.forget(P), kv_files(store)) == (3, [])
    for order in (P[1:] + P[:1], P[4:] + P[:4]):
        generation = rag._runtime.generate(Query.of(numbered(order), salt="s", **FIND))
        assert generation.finish().stats.found_tokens == 0


@pytest.mark.parametrize("how", ["remove", "store remove", "gc"])
def test_removing_and_collecting_reach_what_was_learned(open_rag, cli, store, tmp_path, how):
    (document := tmp_path / "all.txt").write_text("\n\n".join(P))
    rag = open_rag()
    teach(rag)
    assert found(rag, numbered(third_order()))
    if how != "gc":
        rag.add(document)
    if how == "remove":
        rag.remove(document)
    else:
        assert cli("store", *(["gc"] if how == "gc" else ["remove", document]), "--store", store)[0] == 0
    assert (kv_files(store), found(open_rag(), numbered(P))) == ([], 0)


def test_what_is_learned_is_bounded_and_the_oldest_goes_with_its_kv(rag, store, monkeypatch):
    monkeypatch.setattr(passage_index, "MAX_LEARNED_TOKENS", most := int(1.3 * size(rag, P)))
    for passages in (P, TEXTS[5:10], TEXTS[10:15]):
        teach(rag, passages)
        assert found(rag, numbered(third_order(passages)))
    assert found(rag, numbered(third_order()[::-1])) == 0
    rag._runtime.finder.finish("default")
    known = passage_index.PassageIndex(store / "passages")
    passage_ids = {own.passage_id for own in known.learned()}
    assert {path.name[:32] for path in kv_files(store)} <= passage_ids
    assert sum(len(text.tokens) for _, text in known.texts(passage_ids)) <= most


def test_a_damaged_index_is_reported_and_starts_afresh(open_rag, cli, store, caplog):
    with open_rag() as rag:
        rag.precompute(P[:1])
        row = HashedTokens(rag._runtime.prompts.text_tokens(P[0])[:20]).tokens.tobytes()
    data = store / "passages" / "data.mdb"
    data.write_bytes(data.read_bytes().replace(row, bytes(len(row))))
    assert cli("store", "verify", "--store", store)[0] == 1
    assert (found(open_rag(), numbered(P)), "starts afresh" in caplog.text) == (0, True)
    assert cli("store", "verify", "--store", store)[0] == 0


@pytest.mark.slow
def test_bench_find_compares_each_shape_with_the_documents(cli, tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    options = ["--model", tiny(), "--dtype", "float32", "--limit", 2, "--known", 50, "--ratio", 1, "--json"]
    shapes = cli("bench", "find", *options)[1]["shapes"]
    assert len(shapes) == 4
    assert all(shape["found"] > 0.95 and shape["kl"] < 1e-3 for shape in shapes.values())
