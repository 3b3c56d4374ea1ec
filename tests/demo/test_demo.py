"""The demo's page in real Chromium, on the real pipeline."""

import base64
import json
import os
import re
import shutil
from contextlib import closing

import httpx
import pytest

from documents import SCAN, pdf
from qcfuse import QCFuse, QueryAttention
from qcfuse.config import Settings
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse_demo import CORPUS
from qcfuse_demo.app import create_demo, start_service
from qcfuse_eval.bench.servers import local_service
from servers import serving

pytestmark = pytest.mark.slow

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
QUESTION = "Who approves travel?"
HOSTILE = (
    "Zorblax law: <b id=bold>no</b> <script>window.ran=1</script> <img src=x onerror='window.ran=1'> 渡轮"
)


@pytest.fixture(scope="module")
def browser():
    if CHROMIUM is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=["--disable-quic"])


@pytest.fixture(scope="module")
def demo(tiny, tmp_path_factory):
    """The demo's URL, and the same store opened in this process, to ask the engine directly."""
    store = tmp_path_factory.mktemp("demo") / "store"
    arguments = ["--store", store, "--model", tiny(), "--device", "cpu", "--no-browser"]
    with local_service(arguments, "demo") as url, QCFuse(store=store, device="cpu") as rag:
        yield url, rag


@pytest.fixture
def page(browser, demo):
    page, problems, requests = browser.new_page(), [], []
    page.on("pageerror", problems.append)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(demo[0])
    settle(page)
    yield page
    page.close()
    for document in httpx.get(f"{demo[0]}/v1/documents").json()["data"]:
        if not document["path"]:
            httpx.delete(f"{demo[0]}/v1/documents/{document['id']}").raise_for_status()
    assert problems == []
    assert all(url.startswith((demo[0], "data:")) for url in requests), "the page must need no network"


def expect(locator):
    from playwright.sync_api import expect

    return expect(locator)


def settle(page):
    expect(page.locator("#ask")).to_have_attribute("aria-disabled", "false")


def ask(page, question=QUESTION):
    page.fill("#question", question)
    page.press("#question", "Enter")
    settle(page)


def marked(page, kind="picked"):
    return page.eval_on_selector_all(
        f"#chunks .{kind}", "all => all.map(token => Number(token.dataset.index))"
    )


def names(page):
    return page.locator("#chunks h3").all_inner_texts()


def add(page, *files, pasted=None):
    page.locator("#add").evaluate("details => details.open = true")
    if files:
        page.set_input_files("#files", [{"name": n, "mimeType": "text/plain", "buffer": b} for n, b in files])
    if pasted:
        page.fill("#pasted", pasted)
    page.click("#add-button")
    expect(page.locator("#adding")).to_be_hidden()


def listed(page):
    return page.locator("#documents span").all_text_contents()


def call(page, module, function, *arguments):
    code = "async ([module, name, values]) => (await import(module))[name](...values)"
    page.evaluate(code, [f"/static/{module}.js", function, arguments])


def recomputed(rag, **options):
    """What the engine recomputes, counted from the first passage token."""
    first = rag.ask(QUESTION, max_tokens=1, **options | {"method": "full"}).recomputed_positions[0]
    return [position - first for position in rag.ask(QUESTION, max_tokens=1, **options).recomputed_positions]


def test_the_marks_are_the_engines_at_every_ratio_layer_and_method(page, demo):
    rag = demo[1]
    page.get_by_role("button", name=QUESTION).click()
    settle(page)
    assert marked(page) == recomputed(rag, ratio=0.3) != []
    assert 0.1 <= len(marked(page, "anchor")) / len(marked(page, "token")) < 0.12
    assert page.locator("#chunks .badge").all_inner_texts() == ["hit: KV from disk"] * 5

    for percent in (50, 7):
        page.locator("#ratio").fill(str(percent))
        assert marked(page) == recomputed(rag, ratio=percent / 100)
    page.locator("#layer").fill("1")
    expect(page.locator("#view-note")).to_contain_text("would recompute")
    assert marked(page) == recomputed(rag, ratio=0.07, method=QueryAttention(critical_layers=(1,)))
    page.locator("#layer").fill("2")
    page.select_option("#view-method", "qcfuse-paper")
    expect(page.locator("#view-note")).to_contain_text("would recompute")
    assert marked(page) == recomputed(rag, ratio=0.07, method="qcfuse-paper")
    for method in ("cacheblend", "qcall", "epic"):
        page.select_option("#view-method", method)
        expect(page.locator("#view-note")).to_contain_text("would recompute")
        assert marked(page) == recomputed(rag, ratio=0.07, method=method)
    page.select_option("#view-method", "reuse")
    assert marked(page) == []


def test_the_race_the_timeline_and_the_store_show_the_request(page, demo):
    ask(page)
    answers = [
        demo[1].ask(QUESTION, method=m, ratio=0.3, max_tokens=48).text for m in ("qcfuse", "full", "reuse")
    ]
    assert [text.removesuffix("…") for text in page.locator(".answer").all_text_contents()] == answers
    expect(page.locator("#verdict")).to_contain_text("full prefill")
    assert page.locator(".lane .time").all_inner_texts()[0].endswith(" ms")
    spans = [
        page.locator(f"#timeline .{kind}").count() for kind in ("layer.probe", "layer.recompute", "read")
    ]
    assert spans == [2, 4, 5]  # The probe stops at the queries of layer 2.
    expect(page.locator("#store")).to_contain_text("100% of")


def test_reordered_and_dropped_chunks_are_asked_again_by_keyboard_and_stay_hits(page, demo):
    ask(page)
    before, sources = names(page), demo[1].ask(QUESTION, max_tokens=1).sources
    page.locator("#chunks li").first.get_by_role("button", name="down").focus()
    for key in ("Enter", "Enter"):  # The focus moves with the chunk.
        page.keyboard.press(key)
    page.locator("#chunks li").last.get_by_role("button", name="Drop").press("Space")
    page.locator("#again").press("Enter")
    settle(page)
    order = [1, 2, 0, 3]
    assert [name.split(":")[0] for name in names(page)] == [before[index].split(":")[0] for index in order]
    assert page.locator("#chunks .badge.hit").count() == 4
    assert marked(page) == recomputed(demo[1], ratio=0.3, passages=[sources[index] for index in order])


def test_an_added_document_is_retrieved_and_its_markup_shows_as_text(page):
    add(page, ("<i>law.txt", HOSTILE.encode()), ("photo.png", b"\x89PNG"))
    expect(page.locator("#add-status")).to_contain_text("Added 1 of 2")
    expect(page.locator("#add-error")).to_contain_text("photo.png was not added")
    ask(page, "What is Zorblax law?")
    assert names(page)[0] == "<i>law.txt"
    assert page.locator(".passage").first.text_content() == HOSTILE + "\n\n"
    assert (page.evaluate("window.ran"), page.locator("#bold, #chunks img, #chunks i").count()) == (None, 0)


def test_an_error_names_its_cause_and_goes_with_the_next_action(page):
    ask(page, "   ")
    expect(page.locator("#error")).to_contain_text("Type a question first")
    page.fill("#question", "Who")
    expect(page.locator("#error")).to_be_hidden()
    ask(page, "Who approves travel? " * 3000)
    expect(page.locator("#error")).to_contain_text("The question is too long")
    add(page)
    assert page.locator(".error:visible").all_inner_texts() == ["Choose a file or paste some text first."]
    page.click("#samples button")
    assert page.locator(".error:visible").count() == 0


def test_on_a_phone_it_fits_and_an_error_stands_by_the_control_used(page):
    page.set_viewport_size({"width": 360, "height": 740})
    ask(page)
    too_wide = (
        "all => all.filter(e => e.getBoundingClientRect().right > 360).map(e => e.outerHTML.slice(0, 80))"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360, page.locator("body *").evaluate_all(
        too_wide
    )

    def says(text):
        expect(page.locator(".error:visible")).to_contain_text(text)
        expect(page.locator(".error:visible")).to_be_in_viewport(ratio=0.99)
        expect(page.locator("#again")).to_be_in_viewport()

    page.context.set_offline(True)
    page.click("#again")
    says("does not answer")
    page.locator("#layer").fill("0")
    says("does not answer")
    assert marked(page) == []
    for drop in page.get_by_role("button", name="Drop").element_handles():
        drop.click()
    page.click("#again")
    says("Keep at least one passage")


def test_a_wait_for_an_upload_is_no_part_of_a_methods_time(page, demo):
    text = " ".join(f"Notice {number} is on the board." for number in range(150))
    upload = {"name": "long.txt", "content": base64.b64encode(text.encode()).decode()}
    passages = [vars(source) for source in demo[1].search(QUESTION, top_k=1)]
    body = {"question": QUESTION, "passages": passages, "method": "qcfuse", "ratio": 0.5}
    with httpx.stream("POST", f"{demo[0]}/demo/documents", json=upload, timeout=60) as uploading:
        lines = httpx.post(f"{demo[0]}/demo/run", json=body, timeout=60).text.splitlines()
        uploading.read()
    prefill, stats = json.loads(lines[0])["prefill"], json.loads(lines[-1])["stats"]
    assert prefill["wait_ms"] == stats["phases_ms"]["queue"] > 0
    assert prefill["ttft_ms"] == pytest.approx(stats["ttft_ms"] - prefill["wait_ms"])
    assert min(span["start_ms"] for span in prefill["spans"]) == pytest.approx(0, abs=1e-6)


def test_documents_are_listed_replaced_aloud_and_removed(page):
    name = "50% #1?.txt"
    add(page, (name, b"Zorblax law is old."))
    expect(page.locator("#add-notes")).to_be_hidden()
    add(page, (name, b"Zorblax law is new."))
    expect(page.locator("#add-notes")).to_have_text(f"{name} replaced the document of that name.")
    assert (listed(page)[0], len(listed(page))) == (name, 31)
    page.click("#list summary")
    page.get_by_role("button", name=f"Remove {name}").click()
    expect(page.locator("#remove-status")).to_have_text(f"Removed {name}.")
    assert len(listed(page)) == 30


def test_a_pdfs_warning_is_shown_and_its_chunks_have_their_own_headings(page):
    long = " ".join(f"Zorblax rule {number} holds." for number in range(50))
    add(page, ("law.pdf", pdf("Zorblax law.", SCAN, "Zorblax court.")), ("rules.txt", long.encode()))
    expect(page.locator("#add-notes")).to_contain_text(re.compile(r"law\.pdf: .*page 2"))
    ask(page, "Zorblax")
    assert {"law.pdf, page 1", "law.pdf, page 3", "rules.txt: “Zorblax rule 0 holds.…”"} < set(names(page))
    assert len(set(names(page))) == 5


def test_pasted_text_is_stored_once(page):
    add(page, ("photo.png", b"\x89PNG"), pasted="Zorblax law.")
    expect(page.locator("#pasted")).to_be_empty()
    add(page)
    expect(page.locator("#add-error")).to_contain_text("photo.png was not added")
    add(page, pasted="Zorblax law.")
    expect(page.locator("#add-notes")).to_contain_text("was already there")
    assert len(listed(page)) == 31


def test_the_view_says_what_it_shows(page, demo):
    page.locator("#ratio").fill("0")
    ask(page)
    expect(page.locator("#view-note")).to_contain_text("The engine recomputed 0 of")
    assert page.locator("#chunks .token").first.get_attribute("title").endswith("% of the attention")
    page.select_option("#view-method", "epic")
    expect(page.locator("#chunks .token").first).to_have_attribute(
        "title", re.compile(r"^Rank \d+ of [\d,]+$")
    )

    page.locator("#ratio").fill("30")
    page.select_option("#view-method", "qcall")
    expect(page.locator("#layer-value")).to_contain_text("0, 1, 2, 3")
    mean = marked(page)
    page.locator("#layer").fill("0")
    expect(page.locator("#layer-value")).to_have_text("0")
    assert marked(page) == recomputed(demo[1], method="qcall:critical_layers=0") != mean
    page.locator("#layer").fill("-1")
    expect(page.locator("#layer-value")).to_contain_text("0, 1, 2, 3")
    assert marked(page) == mean


@pytest.mark.parametrize(
    ("ms", "text", "verdict", "comparison"),
    [
        (103, "the ferry, sails at noon", "about as soon as full", "The same words"),
        (50, "The ferry sails", "2.0\xd7 sooner than full", "after the first 3 words"),
        (150, "At noon.", "1.5\xd7 later than full", "from the first word"),
    ],
)
def test_the_comparison_is_plain_and_true(page, ms, text, verdict, comparison):
    stats = {"recomputed_tokens": 1, "context_tokens": 2}
    runs = [
        {"method": method, "text": answer, "stats": stats, "prefill": {"ttft_ms": time, "found": []}}
        for method, answer, time in [("qcfuse", text, ms), ("full", "The ferry sails at noon.", 100)]
    ]
    call(page, "race", "drawRace", runs)
    expect(page.locator("#verdict")).to_contain_text(verdict)
    expect(page.locator(".lane").first).to_contain_text(comparison)


def find(page, prompt=None):
    """The text that bears each mark."""
    if prompt is not None:
        page.fill("#prompt", prompt)
    page.click("#find")
    expect(page.locator("#find")).to_have_attribute("aria-disabled", "false")
    marks = ("found", "picked", "prefix")
    return {mark: "".join(page.locator(f"#found-text .{mark}").all_text_contents()) for mark in marks}


def test_a_pasted_prompt_shows_what_the_engine_found_and_recomputed(page, demo):
    page.set_viewport_size({"width": 390, "height": 740})
    page.click("#find-sample")
    expect(page.locator("#prompt")).to_have_value(re.compile(QUESTION))
    prompt, marks = page.input_value("#prompt"), find(page)
    stats = demo[1].ask(prompt, context="find", ratio=0.3, max_tokens=1).stats
    assert prompt in page.text_content("#found-text")
    assert "Emeric Saltonby, the finance officer, approves travel" in marks["found"]
    assert "document number" not in marks["found"]
    assert 0 < len(marks["picked"]) < len(marks["found"])
    assert page.locator("#found-text .picked:not(.found)").count() == 0
    expect(page.locator("#found-share")).to_contain_text(f"{stats.found_tokens} of {stats.prompt_tokens} ")
    expect(page.locator("#found-note")).to_contain_text(f"recomputed {stats.recomputed_tokens} of them")
    expect(page.locator("#found-none")).to_be_hidden()
    assert page.evaluate("document.documentElement.scrollWidth") <= 390


def test_unknown_text_stays_text_and_is_served_by_the_prefix_cache_or_learned(page):
    text = HOSTILE + "".join(f"\n  Quillon gate {number} shuts at dusk." for number in range(12))
    first = f"{text}\n\nWhen does it shut?"
    assert find(page, first)["found"] == ""
    expect(page.locator("#found-share")).to_have_text("No known passage was found.")
    expect(page.locator("#found-none")).to_be_visible()
    assert first in page.text_content("#found-text")
    assert (page.evaluate("window.ran"), page.locator("#bold, #found img").count()) == (None, 0)

    again = find(page)
    assert (again["found"], first in again["prefix"]) == ("", True)
    expect(page.locator("#found-note")).to_contain_text("from the prefix cache")

    assert find(page, f"Which gate is first?\n\n{text}")["found"] == ""
    assert "Quillon gate 5 shuts" in find(page, f"How many are there?\n\n{text}")["found"]

    for bad, cause in ((" ", "The prompt is empty"), ("gate " * 40_000, "The prompt has")):
        find(page, bad)
        expect(page.locator("#find-error")).to_contain_text(cause)
        expect(page.locator("#found")).to_be_hidden()


def test_a_question_and_an_upload_can_be_cancelled(page):
    page.click("#samples button")
    page.locator("#status button").click()
    settle(page)
    expect(page.locator("#status span")).to_have_text("Cancelled.")
    assert page.locator(".answer").all_text_contents()[2:] in ([], [""])

    page.route("**/demo/documents", lambda _: None)  # It is held, so that it cannot finish first.
    page.click("#add summary")
    page.fill("#pasted", "Zorblax law.")
    page.click("#add-button")
    page.click("#add-cancel")
    expect(page.locator("#add-status")).to_contain_text("Cancelled")
    expect(page.locator("#pasted")).to_have_value("Zorblax law.")
    ask(page)
    assert (page.locator(".error:visible").count(), len(names(page))) == (0, 5)


def test_the_form_for_adding_opens_in_place_after_scrolling(page):
    page.set_viewport_size({"width": 1280, "height": 800})
    ask(page)
    page.evaluate("scrollTo(0, 400)")
    summary = page.locator("#add summary")
    summary.scroll_into_view_if_needed()
    before = summary.bounding_box()
    summary.click()
    assert (summary.bounding_box(), page.evaluate("scrollY")) == (before, 400)


def test_an_empty_store_says_how_to_begin(page, demo):
    try:
        demo[1].remove(CORPUS)
        page.reload()
        expect(page.locator("#empty")).to_be_visible()
        assert page.locator("#samples button").count() == 0
    finally:
        demo[1].add(CORPUS)


@pytest.mark.parametrize("used_since", [False, True])
def test_a_first_start_that_was_interrupted_resumes(tiny, open_rag, store, docs, monkeypatch, used_since):
    monkeypatch.setattr("qcfuse_demo.app.CORPUS", docs / "fleet")

    def documents_after_start():
        folder = StoreFolder(store)
        settings = folder.settings.overridden(model=str(tiny()))
        with closing(start_service(folder, settings, "cpu", samples=not folder.exists())) as service:
            return [d.id for d in service.runtime.corpus.catalogue.documents("default")]

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Runtime, "add", interrupt)
        documents_after_start()
    if used_since:
        open_rag().add(docs / "pets.md")
    assert documents_after_start() == [str(docs / ("pets.md" if used_since else "fleet/tern.md"))]
    open_rag().remove(docs)
    assert documents_after_start() == []


def test_on_a_phone_the_headline_is_in_view_and_a_prompt_that_the_prefix_cache_held_says_so(page):
    page.set_viewport_size({"width": 390, "height": 740})
    for _ in range(2):
        find(page, "".join(f"Wexmoor lock {number} opens at dawn.\n" for number in range(60)) + "When?")
        expect(page.locator("#found-share")).to_be_in_viewport(ratio=1)
    expect(page.locator("#found-share")).to_contain_text("The prefix cache already held")
    expect(page.locator("#found-none")).to_be_hidden()


def test_finding_can_be_cancelled_and_a_question_says_that_it_waits_for_it(page):
    page.route("**/demo/find", lambda route: None)  # It is never answered.
    page.fill("#prompt", "Anything?")
    page.click("#find")
    page.click("#samples button")
    expect(page.locator("#status span")).to_have_text("Waiting for “Find passages” to finish…")
    page.click("#find-cancel")
    expect(page.locator("#find-status")).to_have_text("Cancelled.")
    settle(page)
    assert marked(page)

    answers = page.locator(".answer").all_text_contents()
    page.fill("#question", " ")
    page.click("#again")
    expect(page.locator("#view-error")).to_have_text("Type a question first.")
    assert page.locator(".answer").all_text_contents() == answers


def test_the_sample_gives_back_the_prompt_that_it_replaced(page):
    page.fill("#prompt", "My own prompt.")
    for _ in range(2):
        page.click("#find-sample")
        expect(page.locator("#find")).to_have_attribute("aria-disabled", "false")
    expect(page.locator("#prompt")).to_have_value(re.compile(QUESTION))
    page.click("#find-undo")
    expect(page.locator("#prompt")).to_have_value("My own prompt.")


def test_learned_text_is_listed_as_text_and_can_be_removed(page):
    text = f"{HOSTILE} " + " ".join(f"Tolliver pier {number} is closed today." for number in range(6))
    for start in ("Read this.", "Some notes:"):
        find(page, f"Which is first, {start}?\n\n{text}")
    page.click("#learned-list summary")
    item = page.locator("#learned li", has_text="Tolliver pier 3")
    expect(item).to_contain_text("Expires")
    assert (page.evaluate("window.ran"), page.locator("#bold, #learned img").count()) == (None, 0)
    item.get_by_role("button").click()
    expect(item).to_have_count(0)
    assert find(page, f"Once more:\n{text}\n\nAnd now?")["found"] == ""


@pytest.mark.parametrize("route", ["retrieve", "run", "attention"])
def test_a_question_that_is_far_too_long_is_refused_in_plain_words(demo, route):
    rest = {"top_k": 1} if route == "retrieve" else {"passages": ["a"], "method": "qcfuse", "ratio": 0.2}
    reply = httpx.post(f"{demo[0]}/demo/{route}", json={"question": "why " * 300_000, **rest})
    assert reply.json()["error"]["message"].startswith("The question is too long")


def test_a_pasted_prompt_is_answered_without_thinking(tiny, store):
    with (
        closing(start_service(StoreFolder(store), Settings(str(tiny("qwen3"))), "cpu", samples=False)) as own,
        serving(create_demo(own)) as url,
    ):
        reply = httpx.post(f"{url}/demo/find", json={"prompt": "Why?", "method": "qcfuse", "ratio": 0.2})
    runs = json.loads(reply.text.splitlines()[0])["prefill"]["runs"]
    assert "".join(run["text"] for run in runs).rstrip().endswith("</think>")


ZORBLAX = (
    "Zorblax law says that every ferry must carry two lamps, three oars and a bell of brass at all times."
)


def test_a_removed_document_stays_removed_when_the_question_is_asked_again(page):
    add(page, ("law.txt", ZORBLAX.encode()))
    ask(page, "What does Zorblax law say?")
    assert names(page)[0] == "law.txt"
    page.click("#list summary")
    page.get_by_role("button", name="Remove law.txt").click()
    expect(page.locator("#remove-status")).to_have_text("Removed law.txt.")
    page.click("#again")
    settle(page)
    assert (len(names(page)), "Zorblax" in page.text_content("#chunks")) == (4, False)
    assert find(page, f"Read this.\n{ZORBLAX}\n\nHow many lamps?")["found"] == ""


@pytest.mark.parametrize("is_slow", [False, True])
def test_a_double_click_removes_one_document(page, is_slow):
    add(page, *((f"{name}.txt", f"Zorblax law {name}.".encode()) for name in "abc"))
    page.click("#list summary")
    (button := page.get_by_role("button", name="Remove a.txt")).scroll_into_view_if_needed()
    box = button.bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    if is_slow:  # The second press finds the next row there.
        expect(page.locator("#remove-status")).to_have_text("Removed a.txt.")
    for act in (page.mouse.down, page.mouse.up):
        act(click_count=2)
    expect(page.locator("#remove-status")).to_have_text("Removed a.txt.")
    page.reload()
    settle(page)
    assert (listed(page)[:2], page.locator(".error:visible").count()) == (["b.txt", "c.txt"], 0)


def test_long_learned_passages_keep_their_buttons_in_view_and_go_one_at_a_time_or_after_asking(page, demo):
    finder, asked = demo[1]._runtime.finder, []
    finder.unlearn([own.id for own in finder.learned("default")], "default")
    for name in ("Harrow", "Kestrel"):
        text = " ".join(f"{name} berth {number} takes {name.lower()} boats." for number in range(40))
        for start in ("Read this.", "Some notes:"):
            find(page, f"Which is first, {start}?\n\n{text}")
    expect(page.locator("#found-lesson")).to_contain_text("was learned, and will be found")
    page.click("#learned-list summary")
    page.locator("#unlearn-all").scroll_into_view_if_needed()
    expect(buttons := page.locator("#learned button")).to_have_count(2)
    for button in buttons.all():
        expect(button).to_be_in_viewport(ratio=0.99)

    buttons.first.click()
    expect(buttons).to_have_count(1)
    for act in (page.mouse.down, page.mouse.up):
        act(click_count=2)
    page.once("dialog", lambda dialog: (asked.append(dialog.message), dialog.dismiss()))
    page.click("#unlearn-all")
    assert (asked, len(finder.learned("default"))) == (["Remove all learned text? Passages: 1."], 1)
    page.once("dialog", lambda dialog: dialog.accept())
    page.click("#unlearn-all")
    expect(page.locator("#learned")).to_have_text("Nothing has been learned.")


def test_every_prompt_that_a_sample_replaced_comes_back(page):
    for prompt in ("My own prompt.", "The sample, edited."):
        page.fill("#prompt", prompt)
        page.click("#find-sample")
        expect(page.locator("#prompt")).to_have_value(re.compile(QUESTION))
    for prompt in ("The sample, edited.", "My own prompt."):
        page.click("#find-undo")
        expect(page.locator("#prompt")).to_have_value(prompt)
    expect(page.locator("#find-undo")).to_be_hidden()


def test_on_a_phone_the_answers_come_into_view(page):
    page.set_viewport_size({"width": 360, "height": 640})
    for button in ("#samples button", "#again"):
        page.click(button)
        settle(page)
        expect(page.locator("#verdict")).to_be_in_viewport(ratio=0.99)
        expect(page.locator(".answer").first).to_be_in_viewport(ratio=0.99)
    find(page, "".join(f"Orrin buoy {number} is red.\n" for number in range(60)) + "Which?")
    expect(page.locator("#found-answer")).to_be_in_viewport(ratio=0.99)
