import gc
import json
import os
import sys
from functools import cache

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads this when it is imported.
os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"

from helpers import QUESTION, A, B, C
from qcfuse import QCFuse
from qcfuse.cli import main
from qcfuse.rag import corpus
from tiny import FAMILIES, save_model

pytest_plugins = ["servers"]

# These groups start first, so that the short ones can even out the two processes at the end.
LONGEST = [
    "worker",
    "test_sglang_tiny",
    "test_sglang_families",
    "test_sglang_install",
    "test_gpu_kit",
    "test_install",
    "test_kernels",
    "test_demo",
    "test_crashes",
]


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")


def pytest_configure(config):
    config.addinivalue_line("markers", "slow: runs only with --all")
    config.addinivalue_line("markers", "sglang: needs SGLang, and so is slow")
    config.addinivalue_line("markers", "gpu: needs a CUDA device")


def group_of(item):
    """The tests that one process runs: a file, or all that share the SGLang worker."""
    if mark := item.get_closest_marker("xdist_group"):
        return mark.args[0]
    return "worker" if "worker" in item.fixturenames else item.path.stem


@pytest.hookimpl(tryfirst=True)  # Before xdist reads the groups.
def pytest_collection_modifyitems(config, items):
    ranks = {group: rank for rank, group in enumerate(LONGEST)}
    items.sort(key=lambda item: ranks.get(group_of(item), len(ranks)))
    for item in items:
        item.add_marker(pytest.mark.xdist_group(group_of(item)))
        if group_of(item) == "worker":
            item.add_marker(pytest.mark.sglang)
        if item.get_closest_marker("sglang"):
            item.add_marker(pytest.mark.slow)
        if item.get_closest_marker("slow") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="needs --all"))
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


def pytest_collection_finish():
    gc.freeze()  # Every full collection would otherwise walk all that has been imported.


def pytest_unconfigure():
    gc.unfreeze()  # Or Triton reports its objects as leaked.


@pytest.fixture(scope="session", autouse=True)
def _load_each_embedder_once():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(corpus, "Embedder", cache(corpus.Embedder))
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Gives the folder of a family's tiny model."""
    return cache(lambda family="llama": save_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(params=FAMILIES)
def family_folder(request, tiny):
    return tiny(request.param)


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def open_rag(tiny, store):
    """Opens a QCFuse, by default on the tiny Llama and this test's store, and closes it afterwards."""
    opened = []

    def open_(model=None, **options):
        defaults = {"store": store, "device": "cpu", "dtype": "float32"}
        opened.append(QCFuse(model or tiny(), **defaults | options))
        return opened[-1]

    yield open_
    for rag in opened:
        rag.close()


@pytest.fixture
def rag(open_rag):
    return open_rag()


@pytest.fixture
def docs(tmp_path):
    folder = tmp_path / "docs"
    (folder / "fleet").mkdir(parents=True)
    (folder / "fleet" / "tern.md").write_text(
        "# Marigold Tern\n\nThe ferry's captain is Ysolde Brackwater.\n"
    )
    (folder / "refunds.txt").write_text("Refunds are paid within ten days at the harbour office.\n")
    (folder / "pets.md").write_text("Dogs travel free, but they must stay on a lead.\n")
    return folder


@pytest.fixture
def data(tmp_path):
    """A file of questions with their answers and passages."""
    orders = [[A, B, C], [C, A, B], [B, C]]
    records = [{"question": QUESTION, "answers": ["Ysolde Brackwater"], "passages": p} for p in orders]
    (tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, records)))
    return tmp_path / "data.jsonl"


@pytest.fixture
def cli(monkeypatch, capsys):
    """Runs the command in this process. Returns its exit status, output and errors."""

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["qcfuse", *map(str, args)])
        monkeypatch.setattr("qcfuse.cli.show_warnings", lambda: None)
        monkeypatch.setenv("QCFUSE_PLUGINS", "")  # So that what --plugin adds to it is undone.
        capsys.readouterr()
        with pytest.raises(SystemExit) as exit_:
            main()
        output, errors = capsys.readouterr()
        return exit_.value.code, json.loads(output) if output and "--json" in args else output, errors

    return run


@pytest.fixture(autouse=True)
def _brief_training(monkeypatch):
    """A tiny model's ranker has little to learn."""
    monkeypatch.setattr("qcfuse.calibration.fit._MIN_STEPS", 100)
