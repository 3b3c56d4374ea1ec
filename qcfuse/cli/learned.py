"""`qcfuse store learned` and `qcfuse store forget`."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from qcfuse.cli import options
from qcfuse.cli.output import one_line, show
from qcfuse.errors import RequestError
from qcfuse.prompt.passages import as_sources
from qcfuse.query import check_tenant
from qcfuse.rag.catalogue import Catalogue
from qcfuse.store.folder import StoreFolder
from qcfuse.store.janitor import Janitor

if TYPE_CHECKING:
    from qcfuse.finding.finder import Finder

_PASSED_ON_S, _LOOK_S = 2.0, 0.02


def show_removal(folder: StoreFolder, facts: dict[str, Any], text: str, as_json: bool) -> None:
    """A command cannot reach a shared store, so it waits a moment for the service on its store to do so."""
    from qcfuse.store.forgetting import UNSHARED, Forgetter

    forgetter, deadline = Forgetter(folder), time.monotonic() + _PASSED_ON_S
    while (is_unshared := forgetter.is_unshared()) and time.monotonic() < deadline:
        time.sleep(_LOOK_S)
    if is_unshared:
        facts, text = facts | {"warning": UNSHARED}, f"{text} {UNSHARED}"
    show(facts, text, as_json)


@contextmanager
def _finder(store: Path) -> Iterator["Finder"]:
    """It loads the model's tokenizer, and no weights."""
    folder = StoreFolder(store).require()
    from qcfuse.finding.finder import Finder
    from qcfuse.models.spec import ModelSpec
    from qcfuse.prompt.builder import PromptBuilder
    from qcfuse.store.forgetting import Forgetter
    from qcfuse.upkeep import scrub

    prompts = PromptBuilder(ModelSpec.find(folder.settings.model))
    with closing(Finder(folder, prompts, Forgetter(folder), Catalogue(folder.catalogue))) as finder:
        try:
            yield finder
        finally:  # Even a listing removes what has expired.
            Janitor.attempt(lambda: scrub(folder))


def show_learned(
    store: options.Store = options.STORE, tenant: options.Tenant = None, as_json: options.Json = False
) -> None:
    """List the text that has been learned from a tenant's prompts."""
    with _finder(store) as finder:
        learned = finder.learned(check_tenant(tenant))
    lines = [f"{own.id}  expires {own.expires}  {one_line(own.text)}" for own in learned]
    show({"learned": learned}, "\n".join([*lines, f"Learned passages: {len(learned)}."]), as_json)


def forget(
    given: Annotated[
        list[str] | None, Argument(metavar="[ID_OR_TEXT]...", help="Ids from `store learned`, or any text.")
    ] = None,
    everything: Annotated[bool, Option("--all", help="All that the tenant's prompts have taught.")] = False,
    store: options.Store = options.STORE,
    tenant: options.Tenant = None,
    as_json: options.Json = False,
) -> None:
    """Remove learned text and its KV: by its id, or all that holds a text such as a name."""
    tenant = check_tenant(tenant)
    if bool(given) == everything:
        raise RequestError("Give ids or text to forget, or else --all.")
    Catalogue(StoreFolder(store).require().catalogue).database.require_writable()
    with _finder(store) as finder:
        before = {own.id for own in finder.learned(tenant)}
        finder.unlearn(None if everything else before.intersection(given or ()), tenant)
        finder.forget(as_sources([text for text in given or () if text not in before]), tenant)
        removed = len(before - {own.id for own in finder.learned(tenant)})
    show_removal(StoreFolder(store), {"removed": removed}, f"Learned passages removed: {removed}.", as_json)
