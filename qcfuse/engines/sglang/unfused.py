"""In SGLang's HTTP server: the jobs besides generating, under an option with which nothing is fused."""

from typing import Any

from qcfuse.engines.sglang import wire
from qcfuse.engines.sglang.store import open_store
from qcfuse.kv.backend import owner_in
from qcfuse.kv.disk.files import EntryFiles
from qcfuse.models.spec import ModelSpec


def control_unfused(job: wire.Job, arguments: Any, reason: str) -> wire.Report:
    """Nothing is encoded. KV from an earlier start is still removed when its text is."""
    if isinstance(job, wire.Hello):
        spec = ModelSpec.find(arguments.model_path, arguments.revision, arguments.download_dir)
        greeting = wire.Greeting(
            protocol=wire.PROTOCOL,
            model=spec.name,
            signature=spec.signature(),
            kv_dtype="bfloat16",
            memory="No KV is kept.",
            unfused=reason,
        )
        return wire.Report(greeting=greeting)
    if isinstance(job, wire.Forget) and (folder := open_store().kv).exists():
        files = EntryFiles(folder).recover()
        owners = list(map(owner_in, files.names())) if job.everything else job.owners
        return wire.Report(count=len(files.forget(owners)))
    return wire.Report()
