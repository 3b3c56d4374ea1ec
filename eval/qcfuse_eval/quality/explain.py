"""Showing where a method's answer parts from full prefill's, and which cached tokens may have caused that."""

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
from qcfuse_eval.data.datasets import Shape, load_task
from qcfuse_eval.quality.journal import open_journal
from qcfuse_eval.quality.report import read_results
from qcfuse_eval.quality.trials import TENANT, Conditions, TrialRunner
from qcfuse_eval.quality.variants import FULL, Variant
from qcfuse_eval.tables import table

_LIKELIEST, _SUSPECTS, _TOKENS_BEFORE = 5, 10, 6


def _suspects(runtime: Runtime, ours: Generation, shared: list[int]) -> list[dict[str, Any]]:
    """The cached tokens whose error, times the attention that they get after the `shared` tokens, is most."""
    prompt = ours.request.prompt
    longer = replace(prompt, tokens=(*prompt.tokens, *shared), question=(*prompt.question, *shared))
    request = replace(ours.request, prompt=longer, forced_positions=(), scored=(), is_shadow=True)
    context = runtime.engine.inspect(request).context
    attention, error = context.draft(1).attention[0], context.drift(max(context.critical_layers)).sqrt()
    decode, recomputed = runtime.prompts.tokenizer.decode, set(ours.prefill.recomputed)
    return [
        {
            "position": (at := int(context.positions[row])),
            "before": decode(prompt.tokens[max(0, at - _TOKENS_BEFORE) : at]),
            "token": decode([prompt.tokens[at]]),
            "attention": float(attention[row]),
            "error": float(error[row] / error.mean().clamp(min=1e-12)),
            "recomputed": at in recomputed,
        }
        for row in (attention * error).argsort(descending=True)[:_SUSPECTS].tolist()
    ]


def _compared(runtime: Runtime, full: Generation, ours: Generation) -> dict[str, Any]:
    answers = {"full": full.finish(), "method": ours.finish()}
    result: dict[str, Any] = {"answers": {side: own.text for side, own in answers.items()}, "parting": None}
    pairs = zip(*(own.token_ids for own in answers.values()), strict=False)
    if (place := next((at for at, (first, second) in enumerate(pairs) if first != second), None)) is None:
        return result
    shared, spell = answers["full"].token_ids[:place], runtime.prompts.offset_decoder.token
    likeliest = {
        side: [[spell(token), logprob] for token, logprob in own.top_logprobs[place].items()]
        for side, own in answers.items()
    }
    suspects = _suspects(runtime, ours, shared) if ours.prefill.fused else []
    return result | {"parting": {"token": place, "likeliest": likeliest, "suspects": suspects}}


def explain(
    results: Path, number: int, data: str | None, method: str | None, store: Path | None, device: str
) -> dict[str, Any]:
    """It asks that question again, greedily and on the embedded engine."""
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
    given = {own.name: settings[own.name] for own in fields(Conditions) if own.name in settings}
    conditions = replace(Conditions(**given, keep_kv=False), temperature=0.0)
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(TemporaryDirectory(prefix=".kv-", dir=results)))
        folder = StoreFolder(store).require() if store else StoreFolder(scratch / "store")
        chosen = folder.settings.overridden(
            **{name: settings[name] for name in ("model", "dtype", "kv_dtype")}
        )
        runtime = stack.enter_context(closing(Runtime.open(folder, chosen, device=device, tiers=False)))
        shape = Shape(**{own.name: settings[own.name] for own in fields(Shape)})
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
        full, ours = (runner.ask(example, own, top_logprobs=_LIKELIEST) for own in (FULL, variant))
        return {"question": row["question"], "method": row["method"], **_compared(runtime, full, ours)}


def describe(result: Mapping[str, Any]) -> str:
    method, answers = result["method"], result["answers"]
    lines = [repr(result["question"]), f"full: {answers['full']!r}", f"{method}: {answers['method']!r}", ""]
    if not (parting := result["parting"]):
        return "\n".join([*lines, "The answers do not part."])
    likeliest = [
        (repr(theirs), their_logprob, repr(ours), our_logprob)
        for (theirs, their_logprob), (ours, our_logprob) in zip(*parting["likeliest"].values(), strict=False)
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
            (own["position"], repr(own["before"]), repr(own["token"]), own["attention"], own["error"], mark)
            for own in parting["suspects"]
            for mark in ["yes" if own["recomputed"] else "no"]
        ]
        columns = {"position": "{}", "after": "{}", "token": "{}", "attention": "{:.1%}", "error": "{:.1f}x"}
        lines += [
            "These cached tokens have the most attention there, times their error as a multiple of the mean:",
            table(columns | {"recomputed": "{}"}, rows),
        ]
    return "\n".join(lines)
