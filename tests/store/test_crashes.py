"""Real processes that are killed, run out of disk, lack permission or run at once."""

import inspect
import json
import random
import re
import shutil
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from forker import NO_NAMESPACES
from helpers import QUESTION, A, counts, kv_files, python
from qcfuse.rag.catalogue import Catalogue
from qcfuse.store import database
from qcfuse.store.kv_ledger import Ledger


@pytest.fixture(scope="module")
def together():
    """Runs jobs at once, each in a process of its own."""
    with python("import forker; forker.serve()", stdin=subprocess.PIPE) as server:

        def run(*jobs):
            print(json.dumps(jobs, default=str), file=server.stdin, flush=True)
            return [SimpleNamespace(**result) for result in json.loads(server.stdout.readline())]

        yield run
        server.kill()


@pytest.fixture(scope="module")
def indexing(tiny):
    def job(docs, store, *more, **faults):
        arguments = ["index", docs, "--store", store, "--model", tiny(), "--device", "cpu", "--json", *more]
        return {"arguments": arguments, **faults}

    return job


def write_notes(folder, numbers, word="ferry"):
    folder.mkdir(exist_ok=True)
    for number in numbers:
        (folder / f"{number}.txt").write_text(f"Note {number} is about the {word}.")
    return folder


def texts(store):
    catalogue = Catalogue(store / "catalogue")
    documents = catalogue.documents("default")
    return {d.id: [catalogue.source("default", number).text for number in d.chunks] for d in documents}


def contents(store):
    return texts(store), [path.name for path in kv_files(store)], Ledger(store / "kv").usage()


def is_sound(cli, store):
    return cli("store", "verify", "--store", store)[0] == 0


@pytest.fixture(scope="module")
def scenes(together, indexing, tmp_path_factory):
    """A first indexing, and an update that adds, changes and removes. Each is rehearsed with no kill."""
    root = tmp_path_factory.mktemp("scenes")
    docs = write_notes(root / "docs", range(6))
    together(indexing(docs, root / "old"))
    write_notes(docs, range(4, 14), "harbour")
    (docs / "0.txt").unlink()
    shutil.copytree(root / "old", root / "update")
    scenes = []
    for name, start in (("first", None), ("update", root / "old")):
        (rehearsal,) = together(indexing(docs, root / name, kill_at=None))
        assert rehearsal.status == 0, rehearsal.errors
        lines = json.loads(rehearsal.lines)
        scenes.append(
            SimpleNamespace(docs=docs, start=start, lines=lines, seconds=rehearsal.seconds, end=root / name)
        )
    return scenes


def kill_and_resume(scene, together, indexing, cli, store, **kill):
    if scene.start:
        shutil.copytree(scene.start, store)
    (killed,) = together(indexing(scene.docs, store, **kill))
    if (store / "qcfuse-store.json").exists():
        assert is_sound(cli, store)
        before, now, after = texts(scene.start) if scene.start else {}, texts(store), texts(scene.end)
        for name in before.keys() | now.keys():
            assert now.get(name) in (before.get(name), after.get(name)), (
                "each document is old or new, and whole"
            )
    assert cli(*indexing(scene.docs, store)["arguments"])[0] == 0
    assert is_sound(cli, store)
    assert contents(store) == contents(scene.end)
    assert list(store.glob("kv/drafts/*")) == []
    return killed.status


@pytest.mark.parametrize("seed", range(20))
@pytest.mark.slow
def test_a_kill_at_a_seeded_line_leaves_a_sound_store_and_a_rerun_finishes(
    scenes, together, indexing, cli, store, seed
):
    draw, scene = random.Random(seed), scenes[seed % 2]
    line = draw.choice(sorted(scene.lines))
    kill_at = [line, draw.randint(1, scene.lines[line])]
    assert kill_and_resume(scene, together, indexing, cli, store, kill_at=kill_at) == -signal.SIGKILL


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_so_does_a_kill_at_a_seeded_time(scenes, together, indexing, cli, store, seed):
    """These can land inside LMDB or a system call."""
    scene = scenes[seed % 2]
    delay = random.Random(seed).uniform(0.3, 0.9) * scene.seconds
    while (status := kill_and_resume(scene, together, indexing, cli, store, kill_after_s=delay)) == 0:
        shutil.rmtree(store)  # It had finished, which proves nothing.
        delay /= 2
    assert status == -signal.SIGKILL


def test_two_indexers_at_once(scenes, together, indexing, cli, store):
    first = scenes[0]
    results = together(indexing(first.docs, store), indexing(first.docs, store))
    assert [result.status for result in results] == [0, 0]
    assert is_sound(cli, store)
    assert contents(store) == contents(first.end)


def test_indexing_while_serving(together, indexing, open_rag, cli, docs, store):
    rag = open_rag()
    rag.add(docs)
    expected = rag.ask(QUESTION, top_k=1, max_tokens=3)
    (docs / "pets.md").unlink()
    write_notes(docs, range(30), "weather")
    with ThreadPoolExecutor(1) as pool:
        indexer = pool.submit(together, indexing(docs, store))
        while not indexer.done():
            assert rag.ask(QUESTION, top_k=1, max_tokens=3).token_ids == expected.token_ids
            assert is_sound(cli, store)
    assert indexer.result()[0].status == 0
    answer = rag.ask(QUESTION, top_k=99, max_tokens=1)
    assert counts(answer) == (32, 0)
    assert not any("Dogs" in source.text for source in answer.sources)


def test_a_read_only_store_answers_and_refuses_changes(together, indexing, cli, docs, store):
    cli(*indexing(docs, store)["arguments"])
    ask = ["ask", QUESTION, "--device", "cpu", "--max-tokens", "3", "--json"]
    expected = cli(*ask, "--store", store)[1]
    Ledger(store / "kv").remove([kv_files(store)[0].stem])
    write_notes(docs, [1])
    subprocess.run(["chmod", "-R", "a-w", store], check=True)
    before = {path: path.read_bytes() for path in store.rglob("*") if path.is_file()}
    commands = [ask, ["store", "verify"], ["store", "remove", docs], ["store", "gc"]]
    asked, verified, *refused = together(
        *({"arguments": [*command, "--store", store], "unprivileged": True} for command in commands),
        indexing(docs, store, unprivileged=True),
        indexing(docs, store / "new", unprivileged=True),
    )
    subprocess.run(["chmod", "-R", "u+w", store], check=True)
    if asked.status == NO_NAMESPACES:
        pytest.skip("root cannot give up its privileges here")
    assert json.loads(asked.output)["token_ids"] == expected["token_ids"]
    assert ("not kept" in asked.errors, verified.status) == (True, 0)
    assert [(result.status, "writable" in result.errors) for result in refused] == [(2, True)] * 4
    assert {path: path.read_bytes() for path in store.rglob("*") if path.is_file()} == before


def test_a_write_that_the_system_cuts_short_is_an_error_and_loses_nothing(
    together, indexing, cli, docs, store
):
    cli(*indexing(docs, store)["arguments"])
    before = contents(store)
    (result,) = together(indexing(write_notes(docs, range(9)), store, file_size_limit=20_000))
    assert (result.status, "Error: Cannot write" in result.errors) == (2, True)
    assert is_sound(cli, store)
    assert contents(store) == before


@pytest.fixture
def small_disk(tmp_path):
    disk = tmp_path / "disk"
    disk.mkdir()
    mount = f"mount -t tmpfs -o size=2m none '{disk}'"
    if subprocess.run(mount, shell=True, capture_output=True, check=False).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def fill(disk, leaving):
    (disk / "filler").write_bytes(bytes(shutil.disk_usage(disk).free - leaving))


@pytest.mark.parametrize("room", [0, 12, 56, 100, 180])
def test_a_disk_that_fills_under_a_new_store(scenes, together, indexing, cli, small_disk, room):
    first, store = scenes[0], small_disk / "store"
    fill(small_disk, room << 10)
    (result,) = together(indexing(first.docs, store))
    assert (result.status, "room" in result.errors.splitlines()[-1]) == (2, True), result.errors
    (small_disk / "filler").unlink()
    assert cli(*indexing(first.docs, store)["arguments"])[0] == 0
    assert is_sound(cli, store)
    assert contents(store) == contents(first.end)


def test_a_store_on_a_full_disk_answers_and_keeps_what_it_had(open_rag, cli, docs, small_disk, caplog):
    store = small_disk / "store"
    with open_rag(store=store) as rag:
        rag.add(docs)
        expected, before = rag.ask(QUESTION, max_tokens=3), texts(store)
    fill(small_disk, 0)
    with open_rag(store=store) as rag:
        assert rag.ask(QUESTION, max_tokens=3).token_ids == expected.token_ids
        assert counts(rag.ask(QUESTION, passages=[A], max_tokens=1)) == (0, 1)
    assert "not kept" in caplog.text
    status, _, errors = cli("index", write_notes(docs, range(40)), "--store", store)
    assert (status, "room" in errors, is_sound(cli, store)) == (2, True, True)
    assert before.items() <= texts(store).items()


def test_a_kill_at_any_step_of_a_scrub_loses_nothing_else(scenes, together, cli, tmp_path):
    def gc(name, **kill):
        shutil.copytree(scenes[1].end, tmp_path / name)
        return {"arguments": ["store", "gc", "--store", tmp_path / name], **kill}

    (rehearsal,) = together(gc("rehearsal", kill_at=None))
    source, times = inspect.getsource(database).splitlines(), json.loads(rehearsal.lines)
    steps = [
        f"database.py:{at}" for at, text in enumerate(source, 1) if re.search(r"/ name\)$|putm|sync\(", text)
    ]
    lines = [[step, time] for step in steps if step in times for time in (1, 2)]
    assert len(lines) >= 6
    for number, line in enumerate(lines):
        (killed,) = together(gc(str(number), kill_at=line))
        store = tmp_path / str(number)
        assert (killed.status, contents(store)) == (-signal.SIGKILL, contents(scenes[1].end))
        assert cli("store", "gc", "--store", store)[0] == 0
        assert contents(store) == contents(scenes[1].end)
        assert not any(b"Note 0 is" in path.read_bytes() for path in store.rglob("*") if path.is_file())
