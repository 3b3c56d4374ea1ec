"""A `Backend` is all that the cache needs of the place where KV is kept."""

from dataclasses import dataclass

import pytest

from helpers import QUESTION, A, B, C, assert_same_distribution, counts, kv_files
from qcfuse.store.kv_files import DISK, passage_id_of_entry

ASK = {"passages": [A, B, C], "max_tokens": 2, "top_logprobs": 3}


@dataclass
class Bytes:
    data: bytes
    place = DISK

    @property
    def size(self):
        return len(self.data)

    def read(self, offset, into):
        for buffer in into:
            buffer.cast("B")[:] = self.data[offset : (offset := offset + buffer.nbytes)]
        return sum(buffer.nbytes for buffer in into)


class InMemory(dict):
    open = dict.get

    def write(self, contents, in_use):
        self.update({name: Bytes(b"".join(parts)) for name, parts in contents.items()})

    def room(self):
        return 10**9

    def touch(self, names):
        pass

    def names(self, passage_ids):
        return [name for name in self if passage_ids is None or passage_id_of_entry(name) in passage_ids]

    def remove(self, names):
        for name in names:
            del self[name]

    def discard(self, name, place):
        del self[name]


@pytest.mark.parametrize("cpu_budget", [0, "10MB"])
def test_another_backend_serves_repairs_and_forgets_as_the_disk_does(
    open_rag, store, tmp_path, monkeypatch, cpu_budget
):
    expected, backend = open_rag(store=tmp_path / "disk").ask(QUESTION, **ASK), InMemory()
    monkeypatch.setattr("qcfuse.cache.kv_cache.DiskBackend.recovered", lambda *_: backend)
    rag = open_rag(cpu_budget=cpu_budget)
    assert (rag.precompute([A, B, C]), len(backend), kv_files(store)) == (3, 3, [])
    blob = next(iter(backend.values()))
    blob.data = blob.data[:-1] + bytes([blob.data[-1] ^ 1])
    for hits in ((2, 1), (3, 0)):
        assert_same_distribution(answer := rag.ask(QUESTION, **ASK), expected)
        assert counts(answer) == hits
    assert (rag.forget([A, B]), len(backend)) == (2, 1)
