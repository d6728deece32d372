"""The way in for an adapter: from a module to a job, by a route that the module remembers."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from fusedlayers import dispatch
from fusedlayers.adapter.framework import Conditions, Framework
from fusedlayers.encoder.batch import Batch, BatchKind
from fusedlayers.encoder.description import Stack
from fusedlayers.encoder.families import ModuleKinds
from fusedlayers.encoder.job import Job
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import BlockUse, Route, Style, find_route
from fusedlayers.encoder.watch import Look, Watch
from fusedlayers.ops.program import program_for
from fusedlayers.runtime.host import Tensor

ROUTES = "_fusedlayers_routes"  # an attribute of the module
_MOST_ROUTES = 32


class Source(NamedTuple):
    """One way to read a module."""

    framework: Framework
    kinds: ModuleKinds
    # Called with the module and a variant. It returns None if the module cannot be read in this way.
    read: Callable[[Reader, Any, Any], Style | None]


class _Remembered(NamedTuple):
    watch: Watch
    matches: Callable[..., bool]  # given the parameters
    route: Route | None


class _Routes(dict[Hashable, _Remembered]):
    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a pickle or a copy starts afresh


def forget_routes(module: Any) -> None:
    vars(module).pop(ROUTES, None)


def prepare(
    source: Source,
    module: Any,
    like: Tensor,
    batch: Batch,
    grid: Sequence[int],
    variant: Hashable = None,
    terms: Mapping[str, Tensor] | None = None,
) -> Job | None:
    """`like` has the dtype and device of the hidden states, and `grid` is their first two sizes.

    Returns None if `module` cannot run as one job.
    """
    framework = source.framework
    conditions = framework.conditions(like)
    kind = batch.kind(0 if conditions.reason else grid[0] * grid[1])  # an exporter's sizes must stay open
    # A compiler has guards of its own, and NKI's choice depends on each call's shape.
    remembers = not (framework.is_traced() or conditions.reason or dispatch.NKI in dispatch.named_backends)
    key: Hashable = None
    if remembers:
        key = source.read, variant, module.training, kind, conditions, dispatch.named_backends, like.dtype
        known = (vars(module).get(ROUTES) or {}).get(key)
        if known is not None:
            parameters = known.watch.parameters(module)
            if parameters is not None and known.matches(*parameters):
                return known.route and Job(framework, known.route, parameters, batch, conditions.precision)
            forget_routes(module)

    look = Watch(module) if remembers else Look()
    reader = Reader(source.kinds, look)
    style = source.read(reader, module, variant)
    job = style and job_for(
        framework, reader.stack, reader.parameters, like, batch, kind, style, terms, conditions
    )
    if isinstance(look, Watch) and look.is_reliable:
        _remember(framework, module, key, look, list(reader.parameters.values()), job, like)
    return job


def job_for(
    framework: Framework,
    stack: Stack,
    parameters: Mapping[str, Tensor],
    like: Tensor,
    batch: Batch,
    kind: BatchKind,
    style: Style,
    terms: Mapping[str, Tensor] | None = None,
    conditions: Conditions | None = None,
) -> Job | None:
    """For a description that is already made. `parameters` are in the order of its blocks."""
    conditions = conditions or framework.conditions(like)
    tensors = {"key_mask": batch.key_mask, "mask": batch.mask, **(terms or {})}
    route = find_route(
        framework, stack, BlockUse(like, parameters, tensors, batch.causal), kind, conditions, style
    )
    if route is None:
        return None
    given = list(parameters.values())
    if any([len(leg.pieces) > 0 for leg in route.legs]):
        given = [framework.contiguous(parameter) for parameter in given]
    return Job(framework, route, given, batch, conditions.precision)


def _remember(
    framework: Framework,
    module: Any,
    key: Hashable,
    watch: Watch,
    read: list[Tensor],
    job: Job | None,
    like: Tensor,
) -> None:
    if job is not None:
        if any(copy is not parameter for copy, parameter in zip(job.parameters, read, strict=True)):
            return  # each call has to copy a strided parameter
        legs = [
            leg._replace(
                pieces=tuple(
                    piece._replace(
                        program=program_for(
                            framework.host(like), piece.request, read[slice(*piece.parameters)]
                        )
                    )
                    for piece in leg.pieces
                )
            )
            for leg in job.route.legs
        ]
        job.route = job.route._replace(legs=tuple(legs))
    watch.finish()
    routes = vars(module).get(ROUTES) or {}
    kept = routes if len(routes) < _MOST_ROUTES else {}
    # A new dictionary, since a shallow copy of the module shares the old one.
    vars(module)[ROUTES] = _Routes(
        {**kept, key: _Remembered(watch, framework.guard(read), job.route if job else None)}
    )
