"""`qcfuse bench`: the table of benchmarks. One is imported only when it is named, since most need torch."""

from importlib import import_module
from typing import Any

from typer import Typer
from typer.core import TyperGroup

# Maps each benchmark to its module in `qcfuse_eval.bench`, whose `measure` function runs it, and its help.
CASES = {
    "ttft": ("ttft", "Time the first token against an unfused prefill of the same tokens."),
    "serve": ("serving", "Time the service under concurrent clients, fused against unfused."),
    "plugin": ("plugin", "Time SGLang's own server with the plugin on and off."),
    "rate": ("rate", "Find the most requests a second that SGLang holds with the plugin on and off."),
    "shadow": ("shadow", "Compare the answers and TTFT of SGLang in shadow mode with those of plain SGLang."),
    "planner": ("planner", "Time the service with its reads capped: planned, always fused, and never fused."),
    "find": ("finding", "Compare passages that are found in a prompt with the same ones given as documents."),
    "prefix": (
        "prefix",
        "Time the first token against prompt length: with no cache, a prefix cache, and fusion.",
    ),
    "decode": ("decoding", "Compare decoding with stock Transformers', and within KV budgets (H2O)."),
    "lookup": ("lookup", "Train a tiny latent or hybrid model to look facts up, and fuse it."),
    "kernel": (
        "kernels",
        "Time the attention kernel against masked SDPA and FlexAttention, on the same rows.",
    ),
    "load": (
        "load",
        "Time the host's share of a request from each tier, beside plain reads of the same bytes.",
    ),
    "host": ("host", "Time what a fused request costs the host, on a model with depth and no width."),
    "drift": ("drift", "Compare a busy server's hit rate with an idle one's, as passages come and go."),
    "cache": ("eviction", "Replay traffic through the eviction policies, and compare their hit rates."),
    "audit": ("auditing", "Time the service's first token with audits and without."),
    "upload": ("upload", "Time one tenant's short chats while another uploads a large document."),
    "index": (
        "indexing",
        "Time indexing, and take its peak memory, for some text and for ten times as much.",
    ),
    "scale": ("scale", "Time retrieval and the first token on a tiny model, as the store grows."),
    "search": ("search", "Time a search of a large store, also with filters and just after a removal."),
    "recall": ("recall", "Compare the recall of hybrid search with that of embeddings alone."),
}


class _Cases(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        return list(CASES)

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name not in CASES:
            return None
        from qcfuse_eval.bench.harness import as_command

        module, summary = CASES[cmd_name]
        return as_command(cmd_name, summary, import_module(f"qcfuse_eval.bench.{module}").measure)

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, summary) for name, (_, summary) in CASES.items()])


app = Typer(cls=_Cases, help="Measure speed.", no_args_is_help=True)
