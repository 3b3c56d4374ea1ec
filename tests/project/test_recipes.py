"""The recipes in docs/python.md, as they stand there."""

import re

from helpers import ROOT, A, B, C


def run_recipe(heading, **names):
    text = (ROOT / "docs" / "python.md").read_text()
    exec(re.search(rf"## {heading}\n+```python\n(.*?)```", text, re.DOTALL)[1], names)
    return names


def test_langchain(rag, monkeypatch):
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    from langchain_core.embeddings import DeterministicFakeEmbedding
    from langchain_core.vectorstores import InMemoryVectorStore

    retriever = InMemoryVectorStore.from_texts([A, B, C], DeterministicFakeEmbedding(size=8)).as_retriever()
    names = run_recipe("LangChain", rag=rag, retriever=retriever)
    passages = [document.page_content for document in retriever.invoke("Who approves travel?")]
    expected = rag.ask("Who approves travel?", passages=passages, max_tokens=64)
    assert (names["text"], expected.stats.chunk_hits) == (expected.text, 3)
    assert len(list(names["chain"].stream("Who approves travel?"))) > 1


def test_llamaindex(rag):
    from llama_index.core import SummaryIndex
    from llama_index.core.schema import TextNode

    rag.precompute([A, B, C])
    retriever = SummaryIndex([TextNode(text=text) for text in (A, B, C)]).as_retriever()
    response = run_recipe("LlamaIndex", rag=rag, retriever=retriever)["response"]
    assert str(response) == rag.ask("Who approves travel?", passages=[A, B, C], max_tokens=64).text
    assert (len(response.source_nodes), response.metadata["stats"].chunk_hits) == (3, 3)
