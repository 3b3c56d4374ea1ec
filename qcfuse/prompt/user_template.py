"""Rendering a caller's Jinja template for the message that holds the passages and the question.

Jinja's sandbox keeps a template away from Python, but does not limit its time or memory. So only a subset of
the language is allowed, and the template is rewritten to report each step to a `_Meter`.
"""

import json
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from time import thread_time
from typing import Any

from jinja2 import StrictUndefined, Template, TemplateSyntaxError, Undefined, nodes, pass_context
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from qcfuse.errors import RequestError
from qcfuse.prompt.messages import check_text, render_passage
from qcfuse.prompt.tokens import Chunk, Span
from qcfuse.types import Passage

MAX_SIZE = 16_000
_MAX_NODES = 1000  # In the parsed template. This bounds the time that it takes to compile.
MAX_OUTPUT = 1_000_000  # Characters in the output, or in any one intermediate value.
_MAX_WORK = 32 * MAX_OUTPUT  # Characters in all intermediate values together.
_MAX_SECONDS = 0.5

_FILTERS = (
    "capitalize count d default e escape first float int items join last length list lower map reject "
    "rejectattr replace reverse round select selectattr sort string title tojson trim truncate unique upper"
)
_TESTS = "defined undefined none string number mapping eq equalto ne lt le gt ge in == != < <= > >="
_METHODS = "cycle endswith get items keys lower lstrip replace rstrip split startswith strip upper values"
_COMBINING = (nodes.Output, nodes.Concat, nodes.Add, nodes.List, nodes.Tuple, nodes.Pair)
_STATEMENTS = (nodes.Output, nodes.For, nodes.If, nodes.Assign)
_METER = "the meter"  # No template can spell this name.

NUMBERED = "numbered"  # The name of the built-in template.

_SHIPPED = {NUMBERED: Path(__file__).with_name("numbered.jinja").read_text("utf-8")}
_VARIABLES = frozenset({"question", "passages"})
_MIN_RUN = 8
_TAKEN = chr(0x10FFFF)


def _size(value: Any) -> int:
    return len(value if isinstance(value, str) else repr(value))


def _check_size(characters: int, limit: int) -> None:
    if characters > limit:
        raise RequestError(f"it makes more than {limit:,} characters")


class _Meter:
    """Limits the CPU time of one rendering, and the size of the values that it makes."""

    def __init__(self) -> None:
        self._deadline, self._work = thread_time() + _MAX_SECONDS, 0

    def count(self, value: Any) -> Any:
        if thread_time() > self._deadline:
            raise RequestError(f"it runs for more than {_MAX_SECONDS} seconds")
        _check_size(size := _size(value), MAX_OUTPUT)
        self._work += size
        _check_size(self._work, _MAX_WORK)
        return value

    def check_call_cost(self, subject: Any, arguments: Iterable[Any]) -> None:
        """Refuse a costly call in advance. None costs more than its subject's size times its arguments'."""
        if size := sum(_size(self.count(argument)) for argument in arguments):
            _check_size(size * _size(subject), _MAX_WORK)


@pass_context
def _counted(context: Context, value: Any) -> Any:
    return context[_METER].count(value)


@pass_context
def _each(context: Context, items: Iterable[Any]) -> Iterator[Any]:
    return map(context[_METER].count, items)


@pass_context
def _filtered(context: Context, value: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    context[_METER].check_call_cost(value, [*args, *kwargs.values()])
    result = context.environment.call_filter(name, value, args, kwargs, context)
    return list(_each(context, result)) if isinstance(result, Iterator) else result


class _Missing(Undefined):
    """An undefined value, which a template may test for but not print."""

    __str__ = StrictUndefined.__str__


class _Sandbox(ImmutableSandboxedEnvironment):
    """A Jinja environment with only the allowed filters, tests and methods."""

    intercepted_binops = frozenset({"*", "%"})

    def __init__(self) -> None:
        super().__init__(undefined=_Missing, optimized=False)
        overrides: dict[str, Callable[..., Any]] = {
            "tojson": lambda value: json.dumps(value, ensure_ascii=False, default=vars),
            "round": lambda value, precision=0: round(float(value), precision),
        }
        self.filters = {name: overrides.get(name) or self.filters[name] for name in _FILTERS.split()}
        self.filters |= {step.__name__: step for step in (_counted, _each, _filtered)}
        self.tests = {name: self.tests[name] for name in _TESTS.split()}
        self.globals = {}

    def call(self, context: Context, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(method, Undefined):
            return method()  # This raises an error that names the undefined value.
        if method.__name__ not in _METHODS.split():
            raise RequestError(f"the methods that it may call are {_METHODS}")
        context[_METER].check_call_cost(method.__self__, [*args, *kwargs.values()])
        return super().call(context, method, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        for repeated, times in ((left, right), (right, left)):
            if isinstance(repeated, str | list | tuple):
                if operator == "%":
                    raise RequestError("% takes only numbers")
                _check_size(_size(repeated) * times if isinstance(times, int) else 0, MAX_OUTPUT)
        return super().call_binop(context, operator, left, right)


def _wrap_in_filter(step: Callable[..., Any], node: nodes.Node) -> nodes.Filter:
    return nodes.Filter(node, step.__name__, [], [], None, None, lineno=node.lineno)


class _Metered(NodeTransformer):
    """Rewrites a template to count each value that it makes, and each operand before it is combined."""

    def visit(self, node: nodes.Node, combined: bool = False) -> nodes.Node:
        unknown = isinstance(node, nodes.Stmt) and not isinstance(node, _STATEMENTS)
        if unknown or isinstance(node, nodes.Pow) or getattr(node, "recursive", False):
            raise TemplateSyntaxError("it may use for, if and set, but no other tag and no **", node.lineno)
        self.generic_visit(node, isinstance(node, _COMBINING))
        if isinstance(node, nodes.For):
            node.iter = _wrap_in_filter(_each, node.iter)
        if isinstance(node, nodes.Filter):
            if node.name not in _FILTERS.split():
                raise TemplateSyntaxError(f"the filters that it may use are {_FILTERS}", node.lineno)
            node.args.insert(0, nodes.Const(node.name))
            node.name = _filtered.__name__
        named = isinstance(node, nodes.Name | nodes.Getattr) and not combined
        value = isinstance(node, nodes.Expr) and not isinstance(node, nodes.Slice | nodes.TemplateData)
        if value and not named and getattr(node, "ctx", "load") == "load":
            return _wrap_in_filter(_counted, node)
        return node


def _refusal(error: Exception) -> RequestError:
    line = f" at line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
    return RequestError(f"The template fails{line}: {str(error)[:400].rstrip('.')}.")


@lru_cache(64)
def compile_template(source: str, variables: frozenset[str]) -> Template:
    """Compile an untrusted template, which must use all of `variables` and no others."""
    if len(source) > MAX_SIZE:
        raise RequestError(f"The template has {len(source):,} characters. It may have {MAX_SIZE:,}.")
    sandbox = _Sandbox()
    try:
        tree = sandbox.parse(source)
        if len(parts := list(tree.find_all(nodes.Node))) > _MAX_NODES:
            raise RequestError(f"it has more than {_MAX_NODES:,} names, values and operations")
        metered: Any = _Metered().visit(tree)
        template = sandbox.from_string(metered.set_environment(sandbox))
    except Exception as error:  # Python's own compiler refuses what is nested too deep.
        raise _refusal(error) from error
    names = [part for part in parts if isinstance(part, nodes.Name)]
    local_names = {"loop", *(name.name for name in names if name.ctx != "load")} - variables
    if (used := {name.name for name in names} - local_names) != variables:
        name = min(used - variables or variables - used)
        fault = f"uses `{name[:40]}`" if name in used else f"does not use `{name}`"
        raise RequestError(f"The template {fault}. Its variables are {' and '.join(sorted(variables))}.")
    return template


def render_template(template: Template, variables: Mapping[str, Any]) -> str:
    pieces, length = [], 0
    try:
        for piece in template.generate({**variables, _METER: _Meter()}):
            _check_size(length := length + len(piece), MAX_OUTPUT)
            pieces.append(piece)
    except Exception as error:  # An expression can raise anything.
        raise _refusal(error) from error
    return "".join(pieces)


@dataclass(frozen=True)
class _TemplatePassage:
    """A passage as a template sees it."""

    number: int
    text: str
    title: str
    id: Any
    metadata: dict[str, Any]

    def __str__(self) -> str:
        return render_passage(Passage(self.text, self.title)).removesuffix("\n\n")


def _compiled(template: str) -> Template:
    return compile_template(_SHIPPED.get(template, template), _VARIABLES)


def read_template(name: str | None) -> str | None:
    """Read and check the file that `--template` names. A built-in template's name is returned as it is."""
    if name is None or name in _SHIPPED:
        return name
    try:
        template = Path(name).read_text("utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise RequestError(f"Cannot read the template {name}: {error}. Give a UTF-8 file.") from error
    _compiled(template)
    return template


def render_user_turn(template: str, question: str, passages: Sequence[Passage]) -> str:
    """Render the template into the content of the user's message."""
    shown = [
        _TemplatePassage(
            number,
            passage.text,
            passage.title or "",
            "" if passage.id is None else passage.id,
            passage.metadata,
        )
        for number, passage in enumerate(passages, 1)
    ]
    turn = render_template(_compiled(template), {"question": question, "passages": shown})
    return check_text(turn, "The template's output")


def _longest_run(part: str, whole: str) -> slice:
    """The longest slice of `part` that is in `whole`."""
    best, first = slice(0, 0), 0
    while (end := first + best.stop - best.start + 1) <= len(part):
        if part[first:end] in whole:
            extra = bisect(range(end, len(part)), False, key=lambda last: part[first : last + 1] not in whole)
            best = slice(first, end + extra)
        first += 1
    return best


def locate_chunks(
    chunks: Sequence[Chunk], tokens: Sequence[int], turn: range, unchanged: Callable[[int, Span], bool]
) -> tuple[Span, ...]:
    """Find each chunk's longest run of tokens within `turn` that comes after no edit to its text.

    A chunk's edges may be cut, or merged with a label. `unchanged(chunk index, span)` checks for an edit.
    """
    spans, free = [], "".join(map(chr, tokens[turn.start : turn.stop]))  # As text, which is quick to search.
    for number, chunk in enumerate(chunks):
        needle = "".join(map(chr, chunk.tokens))
        # A shorter run would match by chance.
        while len(run := needle[found := _longest_run(needle, free)]) >= min(_MIN_RUN, len(chunk.tokens) / 3):
            if unchanged(number, span := Span(chunk, turn.start + free.index(run), found.start, len(run))):
                spans.append(span)
                free = free.replace(run, _TAKEN * len(run), 1)
                break
            needle = needle[: found.start]
    return tuple(sorted(spans, key=lambda span: span.start))
