"""Showing where a method's answer diverges from full prefill's, and which cached tokens may be the cause."""

from collections.abc import Mapping
from contextlib import ExitStack, closing
from dataclasses import fields, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from qcfuse.errors import RequestError
from qcfuse.fusion.registry import resolve_method
from qcfuse.generation import Generation
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse_eval.data.datasets import TaskOptions, load_task
from qcfuse_eval.quality.journal import open_journal
from qcfuse_eval.quality.report import read_results
from qcfuse_eval.quality.trials import TENANT, Conditions, TrialRunner
from qcfuse_eval.quality.variants import FULL, Variant
from qcfuse_eval.tables import table

_TOP_LOGPROBS, _SUSPECTS, _TOKENS_BEFORE = 5, 10, 6


def _suspects(runtime: Runtime, fused: Generation, shared: list[int]) -> list[dict[str, Any]]:
    """Rank the cached tokens by their error times the attention that they get after the `shared` tokens."""
    prompt = fused.request.prompt
    longer = replace(prompt, tokens=(*prompt.tokens, *shared), question=(*prompt.question, *shared))
    request = replace(fused.request, prompt=longer, forced_positions=(), scored=(), is_shadow=True)
    context = runtime.engine.inspect(request).context
    attention, error = context.draft(1).attention[0], context.drift(max(context.critical_layers)).sqrt()
    decode, recomputed = runtime.prompts.tokenizer.decode, set(fused.prefill.recomputed)
    return [
        {
            "position": (position := int(context.positions[row])),
            "before": decode(prompt.tokens[max(0, position - _TOKENS_BEFORE) : position]),
            "token": decode([prompt.tokens[position]]),
            "attention": float(attention[row]),
            "error": float(error[row] / error.mean().clamp(min=1e-12)),
            "recomputed": position in recomputed,
        }
        for row in (attention * error).argsort(descending=True)[:_SUSPECTS].tolist()
    ]


def _compared(runtime: Runtime, full: Generation, fused: Generation) -> dict[str, Any]:
    answers = {"full": full.finish(), "method": fused.finish()}
    result: dict[str, Any] = {
        "answers": {side: answer.text for side, answer in answers.items()},
        "parting": None,
    }
    pairs = zip(*(answer.token_ids for answer in answers.values()), strict=False)
    if (place := next((i for i, (first, second) in enumerate(pairs) if first != second), None)) is None:
        return result
    shared, token_text = answers["full"].token_ids[:place], runtime.prompts.offset_decoder.token
    likeliest = {
        side: [[token_text(token), logprob] for token, logprob in answer.top_logprobs[place].items()]
        for side, answer in answers.items()
    }
    suspects = _suspects(runtime, fused, shared) if fused.prefill.fused else []
    return result | {"parting": {"token": place, "likeliest": likeliest, "suspects": suspects}}


def explain(
    results: Path, number: int, data: str | None, method: str | None, store: Path | None, device: str
) -> dict[str, Any]:
    """Ask a finished run's question again, greedily and on the embedded engine, and compare the answers."""
    rows, settings = read_results(results)
    data = settings["data"][0] if data is None else data
    asked = [row for row in rows if (row["data"], row["number"]) == (data, number) and row["encoding"]]
    if not (row := next((row for row in asked if method in (None, row["method"])), None)):
        raise RequestError(
            f"{results} has no question {number} of {data} for {method or 'a fusion method'}. "
            f"It has {', '.join(settings['data'])}, with {', '.join(settings['methods'])}."
        )
    by_default = row.get("by_default", False)
    variant = Variant(
        row["method"], resolve_method(row["method"].partition("@")[0]), row["ratio"], by_default
    )
    given = {field.name: settings[field.name] for field in fields(Conditions) if field.name in settings}
    conditions = replace(Conditions(**given, keep_kv=False), temperature=0.0)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix=".kv-", dir=results)))
        folder = StoreFolder(store).require() if store else StoreFolder(scratch / "store")
        chosen = folder.settings.overridden(
            **{name: settings[name] for name in ("model", "dtype", "kv_dtype")}
        )
        runtime = stack.enter_context(closing(Runtime.open(folder, chosen, device=device, tiers=False)))
        shape = TaskOptions(
            **{field.name: settings.get(field.name, field.default) for field in fields(TaskOptions)}
        )
        tasks = {
            name: load_task(name, shape, lambda text: len(runtime.prompts.text_tokens(text)))
            for name in settings["data"]
        }
        if [example.question for example in tasks[data][number - 1 : number]] != [row["question"]]:
            raise RequestError(f"{data} has changed since that run. Run `qcfuse eval` again.")
        runner = TrialRunner(runtime, stack.enter_context(open_journal(scratch)), conditions)
        stack.enter_context(runner.pool([example for examples in tasks.values() for example in examples]))
        example = tasks[data][number - 1]
        stack.callback(runtime.forget, [*example.passages, *example.known], TENANT)
        full, fused = (runner.ask(example, side, top_logprobs=_TOP_LOGPROBS) for side in (FULL, variant))
        return {"question": row["question"], "method": row["method"], **_compared(runtime, full, fused)}


def describe(result: Mapping[str, Any]) -> str:
    method, answers = result["method"], result["answers"]
    lines = [repr(result["question"]), f"full: {answers['full']!r}", f"{method}: {answers['method']!r}", ""]
    if not (parting := result["parting"]):
        return "\n".join([*lines, "The answers do not part."])
    likeliest = [
        (repr(full_token), full_logprob, repr(token), logprob)
        for (full_token, full_logprob), (token, logprob) in zip(*parting["likeliest"].values(), strict=False)
    ]
    columns = {
        "full prefill": "{}",
        "its log-probability": "{:.2f}",
        "method": "{}",
        "log-probability": "{:.2f}",
    }
    lines += [
        f"They part at token {parting['token'] + 1}. The likeliest there are:",
        table(columns, likeliest),
    ]
    if parting["suspects"]:
        rows = [
            (s["position"], repr(s["before"]), repr(s["token"]), s["attention"], s["error"], mark)
            for s in parting["suspects"]
            for mark in ["yes" if s["recomputed"] else "no"]
        ]
        columns = {"position": "{}", "after": "{}", "token": "{}", "attention": "{:.1%}", "error": "{:.1f}x"}
        lines += [
            "These cached tokens have the most attention there, times their error as a multiple of the mean:",
            table(columns | {"recomputed": "{}"}, rows),
        ]
    return "\n".join(lines)
