"""Starts real servers in seconds, as forks of one process that has done the slow imports.

SGLang is three processes or more, and each would otherwise import it afresh.
"""

import multiprocessing
import os
import runpy
import signal
import subprocess
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from pkgutil import iter_modules, resolve_name
from unittest import mock

_FAMILIES = {
    "llama",
    "mistral",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "mixtral",
    "granite",
    "granitemoehybrid",
    "gemma2",
    "gemma3_causal",
    "glm4",
    "gpt_oss",
    "deepseek_v2",
    "transformers",
}
_IMPORTS = [
    "sglang.srt.entrypoints.http_server",
    *(f"sglang.srt.models.{family}" for family in _FAMILIES),
    "sentence_transformers",
]
# A fork copies no threads, so none may be relied on. Compiling SGLang's few helpers would take minutes.
_SETTINGS = {"OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}
_Popen = subprocess.Popen


def quick_start():
    """For the environment. SGLang would otherwise import the code of hundreds of models."""
    folder = Path(find_spec("sglang").origin).parent / "srt" / "models"
    unused = {model.name for model in iter_modules([folder])} - _FAMILIES
    return {"SGLANG_DISABLED_MODEL_ARCHS": ",".join(unused), **_SETTINGS}


def _run_forking(module):
    """SGLang's own children are forks too, although it asks for new processes."""
    multiprocessing.set_start_method("fork", force=True)
    multiprocessing.set_start_method = lambda *_, **__: None
    runpy.run_module(module, run_name="__main__", alter_sys=True)


def _run(module, arguments, environment, stdin):
    os.setsid()
    os.dup2(stdin.fileno(), 0)
    if "SERVER_LOG" in environment:
        os.dup2(os.open(environment["SERVER_LOG"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    os.dup2(2, 1)
    os.environ.clear()
    os.environ.update(environment, **quick_start())
    sys.argv[1:] = arguments
    if setup := environment.get("SERVER_SETUP"):
        resolve_name(f"setups:{setup}")()
    # It read these when it was imported.
    scheduler = sys.modules["sglang.srt.managers.scheduler"]
    scheduler.TEST_RETRACT = scheduler.envs.SGLANG_TEST_RETRACT.get()
    scheduler.TEST_RETRACT_INTERVAL = scheduler.envs.SGLANG_TEST_RETRACT_INTERVAL.get()
    _run_forking(module)


class _Fork:
    """As much of `Popen` as a server's launcher uses. Stopping it does not wait for requests to drain."""

    def __init__(self, module, arguments, environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(_IMPORTS)
        stdin, self._stdin = context.Pipe(duplex=False)
        self._process = context.Process(target=_run, args=(module, arguments, environment, stdin))
        with stdin, mock.patch.dict(os.environ, _SETTINGS):
            os.environ.pop("TRITON_INTERPRET", None)
            self._process.start()
        self.pid = self._process.pid

    def poll(self):
        return self._process.exitcode

    def terminate(self):
        with suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        self._process.kill()

    def wait(self, timeout=None):
        self._process.join(timeout)

    def communicate(self):
        self._stdin.close()
        self.wait()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.communicate()


def _is_ours(command):
    return command[:2] == [sys.executable, "-m"] and command[2].startswith("qcfuse")


def preloaded():
    """Within it, `python -m qcfuse...` starts as a fork. It needs SGLang to be installed."""

    def start(command, *args, **options):
        if _is_ours(command):
            return _Fork(command[2], command[3:], dict(options.get("env") or os.environ))
        return _Popen(command, *args, **options)

    return mock.patch("subprocess.Popen", start)


def interpreted():
    """Within it, SGLang's kernels run under Triton's interpreter, which is chosen as they are imported."""

    def start(command, *args, **options):
        if _is_ours(command):
            command = [sys.executable, __file__, *command[2:]]
            options["env"] |= {"TRITON_INTERPRET": "1", **quick_start()}
        return _Popen(command, *args, **options)

    return mock.patch("subprocess.Popen", start)


if __name__ == "__main__":
    _run_forking(sys.argv.pop(1))
