"""The demo's page in real Chromium, on the real pipeline."""

import os
import shutil

import pytest

from qcfuse import QCFuse, QueryAttention
from qcfuse_eval.bench.local_service import local_service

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


def recomputed(rag, **options):
    """What the engine recomputes, counted from the first passage token."""
    first = rag.ask(QUESTION, max_tokens=1, **options | {"method": "full"}).recomputed_positions[0]
    return [position - first for position in rag.ask(QUESTION, max_tokens=1, **options).recomputed_positions]


def test_the_marks_are_the_engines_at_every_ratio_layer_and_method(page, demo):
    rag = demo[1]
    page.get_by_role("button", name=QUESTION).click()
    settle(page)
    assert marked(page) == recomputed(rag) != []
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
    answers = [demo[1].ask(QUESTION, method=m, max_tokens=48).text for m in ("qcfuse", "full", "reuse")]
    assert [text.removesuffix("…") for text in page.locator(".answer").all_text_contents()] == answers
    expect(page.locator("#verdict")).to_contain_text("than full prefill")
    assert page.locator(".lane .time").all_inner_texts()[0].endswith(" ms")
    spans = [
        page.locator(f"#timeline .{kind}").count() for kind in ("layer.probe", "layer.recompute", "read")
    ]
    assert spans == [3, 4, 5]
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
    assert names(page) == [before[index] for index in order]
    assert page.locator("#chunks .badge.hit").count() == 4
    assert marked(page) == recomputed(demo[1], passages=[sources[index] for index in order])


def test_an_added_document_is_retrieved_and_its_markup_shows_as_text(page):
    page.click("#add summary")
    files = [("<i>law.txt", HOSTILE.encode()), ("photo.png", b"\x89PNG")]
    page.set_input_files("#files", [{"name": n, "mimeType": "text/plain", "buffer": b} for n, b in files])
    page.click("#add-button")
    expect(page.locator("#add-status")).to_contain_text("Added 1 of 2")
    expect(page.locator("#add-error")).to_contain_text("photo.png was not added")
    ask(page, "What is Zorblax law?")
    assert names(page)[0] == "<i>law.txt"
    assert page.locator(".passage").first.text_content() == HOSTILE + "\n\n"
    assert (page.evaluate("window.ran"), page.locator("#bold, #chunks img, #chunks i").count()) == (None, 0)


def test_an_error_is_shown_and_the_page_recovers(page):
    ask(page, "   ")
    expect(page.locator("#error")).to_contain_text("The question is empty")
    ask(page)
    expect(page.locator("#error")).to_be_hidden()


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 360, "height": 740})
    ask(page)
    assert page.evaluate("document.documentElement.scrollWidth") <= 360


def test_an_empty_store_says_how_to_begin(browser, open_rag, store):
    open_rag().close()
    page = browser.new_page()
    with local_service(["--store", store, "--no-browser"], "demo") as url:
        page.goto(url)
        expect(page.locator("#empty")).to_be_visible()
        assert page.locator("#samples button").count() == 0
    ask(page)
    expect(page.locator("#error")).to_contain_text("does not answer")
