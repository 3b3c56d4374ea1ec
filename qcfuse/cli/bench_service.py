"""`qcfuse bench upload`, `qcfuse bench audit` and `qcfuse bench plugin`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import show
from qcfuse.config import Settings, parse_size
from qcfuse.errors import RequestError
from qcfuse.query import check_number


def upload(
    size: Annotated[str, Option("--size", metavar="SIZE", help="The uploaded document's text.")] = "3MB",
    chats: Annotated[int, Option(min=1, help="Chats in each phase.")] = 10,
    model: options.TimedModel = Settings.model,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time one tenant's short chats while another uploads a large document."""
    check_number(characters := parse_size(size, "size"), "size", 1, 15 * 10**6)
    from qcfuse_eval.bench import scratch_folder
    from qcfuse_eval.bench.upload import describe, measure_upload

    arguments = ["--model", model, "--engine", engine, "--device", device, "--dtype", dtype]
    with scratch_folder() as scratch:
        result = measure_upload(Path(scratch), [*arguments, "--log-level", "warning"], characters, chats)
    show(result, describe(result), as_json)


def audit(
    data: options.Data = None,
    limit: options.Limit = 5,
    audit_rate: Annotated[float, Option(metavar="SHARE", help="The share that is audited.")] = 0.05,
    block: Annotated[int, Option(min=1, help="Requests in each of four blocks, two of them audited.")] = 20,
    pause: Annotated[
        float, Option(metavar="SECONDS", help="Between requests. Audits start after 0.25.")
    ] = 0.3,
    ratio: options.Ratio = None,
    model: options.TimedModel = Settings.model,
    engine: options.Engine = "transformers",
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time the service's first token with audits and without."""
    check_number(audit_rate, "--audit-rate", 0.001, 1)
    check_number(pause, "--pause", 0)
    check_number(ratio or 0, "ratio", 0, 1)
    examples = options.examples(data)[:limit]
    from qcfuse.server.service import Defaults, Service
    from qcfuse_eval.bench.auditing import describe, measure_audits
    from qcfuse_eval.bench.running import open_runtime

    opening, defaults = open_runtime(None, device, engine, model=model, dtype=dtype), Defaults(ratio=ratio)
    with ExitStack() as stack:
        embedded = engine != "sglang"
        service = Service(
            lambda: stack.enter_context(opening), embedded=embedded, running=1, defaults=defaults
        )
        result = measure_audits(service, examples, audit_rate, block, pause)
    show(result, describe(result), as_json)


def plugin(
    sglang_args: Annotated[list[str] | None, Argument(metavar="[-- SGLANG ARGS]")] = None,
    data: options.Data = None,
    limit: options.Limit = 8,
    context_tokens: Annotated[int | None, Option(min=1, help="Make prompts of this length.")] = None,
    clients: Annotated[int, Option(min=1, help="Requests at once, for the throughput.")] = 8,
    requests: Annotated[int, Option(min=1, help="Requests with nothing to find, in each run.")] = 32,
    rounds: Annotated[int, Option(min=1, help="Starts of SGLang for each side.")] = 2,
    max_tokens: options.MaxTokens = 16,
    model: options.TimedModel = Settings.model,
    device: options.Device = "auto",
    dtype: options.TimedDtype = "auto",
    as_json: options.Json = False,
) -> None:
    """Time SGLang's own server with the plugin on and off."""
    from qcfuse.cli.bench_ttft import at_length
    from qcfuse.models.spec import ModelSpec
    from qcfuse.prompt.builder import PromptBuilder
    from qcfuse_eval.bench.plugin import Setup, describe, measure_plugin, unique_prose

    if context_tokens:
        prompts = PromptBuilder(ModelSpec.find(model))
        if data:
            examples = at_length(prompts, data, limit + 1, context_tokens)
        else:
            examples = [unique_prose(prompts, seed, context_tokens) for seed in range(limit + 1)]
    else:
        examples = options.examples(data)[: limit + 1]
    if len(examples) < 2:
        raise RequestError("It needs two questions or more, since the first only warms SGLang up.")
    setup = Setup(model, device, dtype, clients, requests, max_tokens, sglang_args or ())
    result = measure_plugin(setup, examples, rounds)
    show(result, describe(result), as_json)
