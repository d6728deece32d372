"""Runs a layer as it ran before, for as long as nothing in it has changed.

Reading a layer's submodules and choosing its kernels takes longer than launching them. Comparing the layer
with a snapshot takes a tenth of that. No parameter is kept: each call reads them from their modules.
"""

import functools
import operator
import types
import weakref
from collections.abc import Callable, Hashable, Sequence
from itertools import chain as joined
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fusedlayers import dispatch
from fusedlayers.encoder.layer import LayerBlock, run_layer
from fusedlayers.encoder.padding import Packing
from fusedlayers.ops.chain import Chain, Move, Stage, between_moves, link, needs_seed
from fusedlayers.ops.op import MAX_ROWS
from fusedlayers_torch import bridge, children
from fusedlayers_torch.framework import TORCH
from fusedlayers_torch.host import host_for

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_SETTING_TYPES = (int, float, str, types.FunctionType, types.BuiltinFunctionType, functools.partial)


class _Route(NamedTuple):
    chain: Chain
    pick: Callable[[list[Any]], tuple[Any, ...]]  # the blocks' tensors, from the parameters and the given
    parameters_match: Callable[..., bool]
    needs_seed: bool


class _Snapshot:
    """A layer's settings and submodules. It must not refer to the layer, or to that layer's own hooks."""

    def __init__(self, layer: nn.Module) -> None:
        self.routes: dict[Hashable, _Route] = {}
        self._settings = [name for name, value in vars(layer).items() if isinstance(value, _SETTING_TYPES)]
        self._modules = list(layer.modules())[1:]
        self._live = [table for module in self._modules for table in (vars(module), module._modules)]
        self._hooks = [vars(module)[name] for module in self._modules for name in _HOOKS]
        self._copies = [dict(table) for table in self._live]
        self._summary = self._summarize(layer)
        found = [(module._parameters, name) for module in self._modules for name in module._parameters]
        self._tables, self._names = zip(*found, strict=True)
        self._types = list(map(type, self._read()))

    def _summarize(self, layer: nn.Module) -> list[Any]:
        own = vars(layer)
        settings = len(own), *map(own.get, self._settings), *own["_modules"].items()
        return [*settings, *map(type, self._modules), *joined(*filter(None, self._hooks))]

    def _read(self) -> list[Any]:
        return list(map(dict.get, self._tables, self._names))

    def parameters(self, layer: nn.Module) -> list[Tensor] | None:
        """Those of the layer's submodules, or None if the layer has changed."""
        found = self._read()
        try:
            unchanged = self._live == self._copies and self._summarize(layer) == self._summary
        except (RuntimeError, ValueError):  # a new value is an array, which `==` does not make a bool of
            return None
        if unchanged and list(map(type, found)) == self._types:
            return [parameter for parameter in found if parameter is not None]
        return None


_snapshots: weakref.WeakKeyDictionary[nn.Module, _Snapshot] = weakref.WeakKeyDictionary()


def run(
    layer: nn.Module,
    x: Tensor,
    describe: Callable[[], tuple[LayerBlock, LayerBlock]],
    given: dict[str, Tensor | None],
    settings: Hashable,
    packing: Packing | None,
    padded: bool,
) -> Tensor:
    """`run_layer` on the blocks that `describe` returns.

    These may depend on the layer, the dtype and device of `x`, the `settings`, and which fields of
    `BlockInputs` are `given`.
    """
    if (
        bridge.is_traced()
        or bridge.transform_in_progress(x)
        or children.global_hooks()
        or x.numel() > MAX_ROWS
    ):
        return run_layer(TORCH, x, *describe(), packing, padded)
    key: Hashable = None
    if packing is not None:
        given, key = given | packing.attention_inputs, packing.kind
    modes = dispatch.named_backends, torch.is_grad_enabled(), children.autocast_dtype(x)
    key = key, settings, padded, modes, x.dtype, x.device, *[tensor is None for tensor in given.values()]

    snapshot = _snapshots.get(layer)
    parameters = snapshot and snapshot.parameters(layer)
    if snapshot and parameters is None:
        _snapshots.pop(layer, None)
        snapshot = None
    route = snapshot and snapshot.routes.get(key)
    if route and parameters and route.parameters_match(*parameters):
        move = packing.stage if padded and packing is not None else None  # type: ignore[attr-defined]
        return _follow(route, x, route.pick([*parameters, *given.values()]), move)

    def remember(stages: Sequence[Stage], move: Move | None) -> None:
        _remember(layer, snapshot, key, given, stages, move)

    return run_layer(TORCH, x, *describe(), packing, padded, remember)


def _follow(route: _Route, x: Tensor, tensors: Sequence[Tensor], move: Move | None) -> Tensor:
    x, host = x.contiguous(), host_for(x.device)
    seed = bridge.draw_seed(host) if route.needs_seed else None
    moved = [] if move is None else [tensor for tensor in move(True).inputs if tensor is not None]
    return bridge.run_chain(host, route.chain, [x, seed, *moved, *tensors, *moved])


def _remember(
    layer: nn.Module,
    snapshot: _Snapshot | None,
    key: Hashable,
    given: dict[str, Tensor | None],
    stages: Sequence[Stage],
    move: Move | None,
) -> None:
    if stages[0].call.backend == dispatch.NKI or not (snapshot or _is_self_contained(layer)):
        return
    snapshot = snapshot or _Snapshot(layer)
    parameters = snapshot.parameters(layer) or []
    by_identity = {id(parameter): index for index, parameter in enumerate(parameters)}
    by_name = {name: index for index, name in enumerate(given, len(parameters))}
    sources, indices = [*parameters, *given.values()], []
    for _, _, inputs in stages:
        for name, tensor in zip(inputs._fields[1:], inputs[1:], strict=True):
            if tensor is not None:
                indices.append(by_name.get(name, by_identity.get(id(tensor), -1)))
                if sources[indices[-1]] is not tensor:
                    return  # a copy, which each call has to make
    if len(by_identity) == len(parameters):  # or else some are tied, and might not stay so
        guards = torch._C._dynamo.guards.TensorGuards(  # type: ignore[attr-defined]
            *parameters, dynamic_dims_sizes=None, dynamic_dims_strides=None
        )
        chain = link(None, None, between_moves(stages, move))[0]
        pick = operator.itemgetter(*indices)
        snapshot.routes[key] = _Route(chain, pick, guards.check, needs_seed(stages))
        _snapshots[layer] = snapshot


def _is_self_contained(layer: nn.Module) -> bool:
    """Not if a submodule has hooks, which may refer to the layer, or loose tensors, as FSDP1 gives it."""
    return not any(
        children.has_user_hooks(module) or any(isinstance(value, Tensor) for value in vars(module).values())
        for module in list(layer.modules())[1:]
    )
