"""What every benchmark shares: its command, the model that it runs on, and its report.

A benchmark is a function whose parameters become its command's flags. Two are special: `target` expands to a
flag for each field of its class, and `scratch` is a temporary folder that is deleted afterwards.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import typer

from qcfuse import cli_options as options
from qcfuse.config import Settings
from qcfuse.engines.choice import EngineChoice
from qcfuse.example import Example
from qcfuse.runtime import Runtime
from qcfuse.store.folder import StoreFolder
from qcfuse.utils.terminal import show, writing
from qcfuse_eval.machine import hardware

if TYPE_CHECKING:
    from qcfuse.server.service import Service

T = TypeVar("T")
Json = dict[str, Any]


class Report(NamedTuple):
    """A benchmark's outcome: `result` is printed with `--json`, and `text` without it."""

    result: Json
    text: str
    files: Mapping[Path | None, Callable[[Path], object]] = {}
    """A writer for each output file. They run after printing, so that a failed write loses no figure."""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder in the working directory, since the system's one is often in memory."""
    with TemporaryDirectory(prefix=".qcfuse-bench-", dir=".") as path:
        yield Path(path)


@dataclass(frozen=True)
class Target:
    """The model that a benchmark runs on, with the embedded engine."""

    model: options.TimedModel = Settings.model
    device: options.Device = "auto"
    dtype: options.TimedDtype = "auto"

    @property
    def choice(self) -> EngineChoice:
        return EngineChoice()

    @property
    def arguments(self) -> list[str]:
        """The flags that make `qcfuse serve` run this target."""
        return [*(f"--{name}={value}" for name, value in vars(self).items()), "--log-level=warning"]

    @contextmanager
    def runtime(
        self, store: Path | None = None, embedder: str | None = None, tiers: bool = True, **overrides: Any
    ) -> Iterator[Runtime]:
        """Open a runtime on `store`, or else on a scratch folder. Keywords override its settings."""
        with nullcontext(store) if store else scratch_folder() as path:
            folder = StoreFolder(path)
            settings = folder.settings.overridden(model=self.model, dtype=self.dtype, **overrides)
            with closing(
                Runtime.open(folder, settings, self.choice, self.device, embedder, tiers=tiers)
            ) as opened:
                yield opened

    @contextmanager
    def service(
        self, ratio: float | None, tiers: bool = True
    ) -> Iterator[tuple["Service", Callable[..., Json]]]:
        """Start the service in this process. Also yields a function that asks it and returns the stats."""
        from fastapi.testclient import TestClient  # A GPU's machine may have no FastAPI.

        from qcfuse.server.app import create_app
        from qcfuse.server.service import Defaults, Service, Workers

        def ask(example: Example, **fields: Any) -> Json:
            body = {"messages": [user_message(example.question)], "documents": documents(example), **fields}
            return http.post("/v1/chat/completions", json=body).raise_for_status().json()["qcfuse"]["stats"]

        with ExitStack() as stack:
            workers, opening = Workers(1, in_process=self.choice.in_process), self.runtime(tiers=tiers)
            service = Service.start(lambda: stack.enter_context(opening), workers, Defaults(ratio=ratio))
            http = stack.enter_context(TestClient(create_app(service, {}, 1, local=False)))
            yield service, ask


@dataclass(frozen=True)
class AnyEngine(Target):
    """A target whose engine the user chooses with `--engine`."""

    engine: options.Engine = "transformers"

    @property
    def choice(self) -> EngineChoice:
        return EngineChoice(self.engine)


def model_report(runtime: Runtime, about: str, result: Json, *parts: str) -> Report:
    """Make a `Report` whose title and result name the model and the hardware."""
    model, machine = runtime.spec.name, hardware(runtime.device)
    text = "\n\n".join([f"{model} on {machine}: {about}", *parts])
    return Report({"model": model, "hardware": machine, **result}, text)


def user_message(text: str) -> Json:
    return {"role": "user", "content": text}


def documents(example: Example) -> list[Json]:
    return [{"text": passage.text, "title": passage.title} for passage in example.passages]


def run_in_subprocess(function: Callable[..., T], *arguments: Any) -> T:
    """Call `function` in a new process, so that its peak memory is measured apart from this one's."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def as_command(name: str, summary: str, measure: Callable[..., Report]) -> Any:
    """Turn a benchmark's `measure` into a command. The module's docstring gives the rules."""
    flags = dict(inspect.signature(measure).parameters)
    target = flags.pop("target").annotation if "target" in flags else None
    target_flags = inspect.signature(target).parameters if target else {}
    has_scratch = flags.pop("scratch", None)

    def command(as_json: options.Json = False, **values: Any) -> None:
        if target:
            values["target"] = target(**{option: values.pop(option) for option in target_flags})
        with scratch_folder() if has_scratch else nullcontext() as scratch:
            result, text, files = measure(**values, **({"scratch": scratch} if scratch else {}))
        show(result, text, as_json)
        for path in filter(None, files):
            with writing(path):
                files[path](path)

    parameters = [*flags.values(), *target_flags.values(), inspect.signature(command).parameters["as_json"]]
    vars(command)["__signature__"], command.__annotations__ = inspect.Signature(parameters), {}
    app = typer.Typer(add_completion=False, rich_markup_mode=None)
    app.command(name, help=summary)(command)
    return typer.main.get_command(app)
