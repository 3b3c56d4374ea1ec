"""Starting SGLang as a child process that cannot outlive its parent."""

import os
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
import weakref
from argparse import ArgumentParser
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import httpx

from qcfuse.config import Settings
from qcfuse.engines.sglang.internals import check_version
from qcfuse.engines.sglang.support import CPU_POOL_TOKENS
from qcfuse.errors import EngineError
from qcfuse.utils.files import ScratchFolder

if TYPE_CHECKING:
    import torch

    from qcfuse.models.spec import ModelSpec

_START_S = 1800
_STOP_S = 15
_RESERVED_OPTIONS = ("--model", "--model-path", "--host", "--port")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _stop(process: subprocess.Popen[bytes], scratch: ScratchFolder) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_STOP_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    scratch.remove()


@dataclass(frozen=True)
class LaunchedServer:
    """An SGLang server that QCFuse started, with every socket on loopback."""

    url: str
    api_key: str | None
    process: subprocess.Popen[bytes]
    stop: Callable[[], object]

    def require_alive(self) -> None:
        if (status := self.process.poll()) is not None:
            how = f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"
            raise EngineError(f"The SGLang that QCFuse started {how}. Look at its log, and start again.")


def launch(
    spec: "ModelSpec",
    store: Path,
    settings: Settings,
    device: "torch.device",
    dtype: "torch.dtype",
    arguments: Sequence[str] = (),
    variables: Mapping[str, str] | None = None,
) -> LaunchedServer:
    """Start SGLang, and return once it is ready. `arguments` override QCFuse's defaults."""
    check_version()
    if clash := [argument for argument in arguments if argument.split("=")[0] in _RESERVED_OPTIONS]:
        raise EngineError(f"QCFuse sets SGLang's {clash[0]} itself. Start SGLang yourself and give its URL.")
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--api-key")
    api_key = parser.parse_known_args(arguments)[0].api_key
    spec.weight_files()
    port, scratch = free_port(), ScratchFolder()
    url = f"http://127.0.0.1:{port}"
    command = [sys.executable, "-m", __name__, "--model-path", str(spec.folder)]
    command += ["--host", "127.0.0.1", "--port", str(port), "--log-level", "warning"]
    command += ["--device", device.type, "--dtype", str(dtype).removeprefix("torch.")]
    command += ["--disable-hybrid-swa-memory"]  # Fusion needs one pool for all layers.
    if device.type == "cpu":
        # SGLang would otherwise take most of the memory, and spin on a core while it is idle.
        command += ["--max-total-tokens", str(CPU_POOL_TOKENS), "--sleep-on-idle"]
    elif device.index:
        command += ["--base-gpu-id", str(device.index)]
    environment = {
        "SGLANG_HOST_IP": "127.0.0.1",
        "SGLANG_RETURN_ORIGINAL_LOGPROB": "1",  # Before the temperature, as on the embedded engine.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "SGLANG_DISTRIBUTED_INIT_METHOD_OVERRIDE": f"file://{scratch.path}/rendezvous",
        **os.environ,
        "QCFUSE_STORE": str(store),
        **settings.as_environment(),
        **(variables or {}),
    }
    # Its output goes to our standard error, which leaves standard output to `--json`.
    process = subprocess.Popen(
        [*command, *arguments], env=environment, stdin=subprocess.PIPE, stdout=2, start_new_session=True
    )
    launched = LaunchedServer(url, api_key, process, lambda: stop())
    stop = weakref.finalize(launched, _stop, process, scratch)
    try:
        _wait_until_ready(launched)
    except BaseException:
        stop()
        raise
    return launched


def _wait_until_ready(launched: LaunchedServer) -> None:
    deadline = time.monotonic() + _START_S
    with httpx.Client(trust_env=False, timeout=30) as http:
        while launched.process.poll() is None and time.monotonic() < deadline:
            with suppress(httpx.HTTPError):
                if http.get(f"{launched.url}/ready").is_success:
                    return
            time.sleep(0.25)
    raise EngineError("SGLang did not start. Its own message is above, on standard error.")


def _die_with_parent() -> None:
    os.read(0, 1)  # Returns only when the parent's end of the pipe closes.
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    threading.Thread(target=_die_with_parent, daemon=True).start()
    runpy.run_module("sglang.launch_server", run_name="__main__", alter_sys=True)
