"""Turns the layers of any family, in either framework, into a description."""

import sys
from collections.abc import Sequence
from typing import Any

from fusedlayers.encoder.description import (
    ATTENTION,
    LAYER,
    MLP,
    AttentionBlock,
    Block,
    Embeddings,
    HeadLayout,
    MlpBlock,
    Norm,
    Original,
    Projection,
    Stack,
    Table,
    parameter_names,
)
from fusedlayers.encoder.families import Attention, Family, Mlp, ModuleKinds
from fusedlayers.encoder.modules import Modules, is_library_code
from fusedlayers.encoder.watch import Look
from fusedlayers.runtime.host import Tensor


class _Finder:
    """Finds the modules and parameters of one block. After the first `reason`, its results mean nothing."""

    def __init__(self, modules: Modules, root: Any, home: str, prefix: str) -> None:
        self.modules, self.kinds, self.look = modules, modules.kinds, modules.look
        self.home, self.prefix = home, prefix
        self.found: dict[str, Any] = {"": root}
        self.places: dict[str, tuple[Any, str]] = {}  # of each parameter
        self.reason: str | None = None

    def refuse(self, reason: str | None) -> None:
        self.reason = self.reason or reason

    def child(self, path: str) -> Any:
        parent_path, _, name = path.rpartition(".")
        parent = self.container(parent_path)
        return None if self.reason else self.modules.attribute(parent, name)

    def module(self, path: str, types: Sequence[type], home: str = "") -> Any:
        """It must be of one of `types`, or of a class that the Python module `home` defines."""
        if path not in self.found:
            module = self.found[path] = self.child(path)
            if module is None:
                self.refuse(f"{path} is not a module")
            else:
                kind = self.look.type_of(module)
                self.refuse(self.modules.change(module, path, kind in types or kind.__module__ == home))
        return self.found[path]

    def container(self, path: str) -> Any:
        return self.module(path, self.kinds.attention, self.home)

    def parameter(self, module: Any, path: str, name: str) -> str | None:
        table = None if self.reason else self.modules.parameter_table(module, name)
        if table is None:
            return None
        if type(table[name]) not in self.kinds.tensors:
            self.refuse(f"{path} holds a {type(table[name]).__name__}")
            self.look.setting(table[name])  # FSDP swaps it for a plain one
        self.places[f"{self.prefix}{path}.{name}"] = table, name
        return f"{self.prefix}{path}.{name}"

    def shape(self, name: str) -> Sequence[int]:
        table, key = self.places[name]
        return table[key].shape

    def matrix(self, module: Any, path: str, name: str) -> str:
        found = self.parameter(module, path, name)
        if found is None or len(self.shape(found)) != 2:
            self.refuse(f"{path}.{name} is not a matrix")
        return found or ""

    def projection(self, path: str) -> Projection:
        start = ""
        if path.endswith("_"):
            path, _, start = path.rpartition(".")
        module = self.container(path) if start else self.module(path, self.kinds.linears)
        weight = self.matrix(module, path, f"{start}weight")
        return Projection(weight, self.parameter(module, path, f"{start}bias"), self.kinds.out_first)

    def norm(self, path: str) -> Norm:
        modules, found = self.modules, self.child(path)
        kind = modules.norm_kind(type(found), self.home)
        module = self.module(path, (type(found),) if kind else ())
        if self.reason or kind is None:
            return Norm(None, None, 0.0)
        eps, shape = modules.setting(module, kind.eps), kind.shape and modules.attribute(module, kind.shape)
        if eps is None or (shape and len(shape) != 1):
            self.refuse(f"{path} has no eps" if eps is None else f"{path} is over several axes")
            return Norm(None, None, 0.0)
        eps = self.kinds.number(eps)
        if not 0 <= eps <= self.kinds.largest_eps:
            raise ValueError(f"{path}'s epsilon must be between 0 and {self.kinds.largest_eps}, but is {eps}")
        bias = None if kind.rms else self.parameter(module, path, "bias")
        return Norm(self.parameter(module, path, "weight"), bias, eps, kind.rms)

    def dropout(self, path: str) -> float:
        module = self.child(path) if path else None
        if module is not None:
            self.refuse(self.modules.dropout_change(module, path))
        return 0.0 if self.reason else self.modules.dropout_rate(module)

    def require_methods(self, paths: Sequence[str], stock: type | None) -> None:
        for path in paths:
            owner_path, _, name = path.rpartition(".")
            owner = self.container(owner_path)
            if not self.reason and self.modules.overrides(owner, name, None if owner_path else stock):
                self.refuse(f"{path} is overridden")

    def attention(self, entry: Attention, norm_first: bool) -> AttentionBlock | None:
        modules, module = self.modules, self.container(entry.module)
        projections = tuple([self.projection(path) for path in entry.projections])
        out, norm, dropout = self.projection(entry.out), self.norm(entry.norm), self.dropout(entry.dropout)
        if self.reason:
            return None
        for name in entry.unset:
            if modules.is_set(module, name):
                self.refuse(f"{entry.module} has {name} set")
        for name in entry.functions:
            function = self.look.member(sys.modules.get(self.home), name)
            if function is not None and not is_library_code(function, self.home, (), name):
                self.refuse(f"{name} is replaced")

        width = self.shape(out.weight)[1 if out.out_first else 0]  # of all the heads
        count = int(modules.setting(module, entry.heads)) if entry.heads else 0
        size = int(modules.setting(module, entry.head_size)) if entry.head_size else width // max(1, count)
        count = count or width // max(1, size)
        if not width or count * size != width:
            self.refuse(f"{entry.module}'s heads do not make up the input of {entry.out}")
            return None
        scale = modules.setting(module, "scaling")
        heads = HeadLayout(count, count, size, size**-0.5 if scale is None else self.kinds.number(scale))
        inner_dropout = modules.dropout_rate(module, entry.weights_dropout)
        sequence_first = bool(entry.batch_first) and not modules.setting(module, entry.batch_first)
        return AttentionBlock(
            projections, out, norm, norm_first, inner_dropout, dropout, heads, sequence_first
        )

    def mlp(self, entry: Mlp, norm_first: bool) -> MlpBlock | None:
        projections = tuple([self.projection(path) for path in entry.projections])
        out, norm = self.projection(entry.out), self.norm(entry.norm)
        rates = self.dropout(entry.inner_dropout), self.dropout(entry.dropout)
        activation = self.child(entry.activation)
        if hasattr(type(activation), "forward"):
            self.look.type_of(activation)
            name = self.modules.activation_name(activation)
            if name or not self.kinds.activation_modules:
                self.refuse(self.modules.change(activation, entry.activation, bool(name)))
        else:
            name = self.modules.activation_name(activation)
        return MlpBlock(projections, out, norm, norm_first, *rates, name, entry.gated)


class Reader(Modules):
    """Collects a `stack`, and the `parameters` that it names, in the order of its blocks."""

    def __init__(self, kinds: ModuleKinds, look: Look) -> None:
        super().__init__(kinds, look)
        self.blocks: list[tuple[int, Block | Original]] = []
        self.embeddings: Embeddings | None = None
        self.parameters: dict[str, Tensor] = {}
        self._layer_count = 0

    @property
    def stack(self) -> Stack:
        return Stack(tuple(self.blocks), self.embeddings)

    def _take(self, finder: _Finder, part: Block | Embeddings) -> None:
        for name in parameter_names(part):
            self.parameters[name] = self.look.parameter(*finder.places[name])

    def read_layer(self, layer: Any, family: Family, stock: type, prefix: str = "") -> None:
        """`stock` is the class whose `forward` the fused one stands in for."""
        index, self._layer_count = self._layer_count, self._layer_count + 1
        if not self.keeps_method(stock, "forward", stock):
            self.blocks.append((index, Original(LAYER, f"{stock.__name__}.forward is replaced")))
            return
        setting = family.norm_first
        norm_first = bool(self.setting(layer, setting) if isinstance(setting, str) else setting)
        for kind, entry in ((ATTENTION, family.attention), (MLP, family.mlp)):
            finder = _Finder(self, layer, stock.__module__, prefix)
            finder.require_methods(entry.methods, stock)
            block: Block | None
            if isinstance(entry, Attention):
                block = finder.attention(entry, norm_first)
            else:
                block = finder.mlp(entry, norm_first)
            if block is None or finder.reason:
                self.blocks.append((index, Original(kind, finder.reason or "")))
            else:
                self.blocks.append((index, block))
                self._take(finder, block)

    def plain_layers(self, model: Any, path: str, home: str) -> list[Any] | None:
        """The layers in the list at `path`, if only the library's own loop sees what passes between them."""
        finder = _Finder(self, model, home, "")
        found = finder.child(path)
        if finder.reason or self.look.type_of(found) not in self.kinds.lists:
            return None
        table = self.look.own(found, self.kinds.children)
        layers = [self.look.entry(table, key) for key in self.look.keys(table)]
        for layer in layers:
            if layer is None or self.has_hook(layer) or self.look.own(layer, "forward") is not None:
                return None
        return layers or None

    def is_stock(
        self, model: Any, home: str, paths: Sequence[str], methods: Sequence[str], stock: type
    ) -> bool:
        """Whether these submodules and methods of `model` are as the Python module `home` defines them."""
        finder = _Finder(self, model, home, "")
        for path in paths:
            finder.container(path)
        finder.require_methods(methods, stock)
        return finder.reason is None

    def read_embeddings(
        self, model: Any, home: str, tables: Sequence[tuple[str, str]], norm: str, dropout: str
    ) -> None:
        """Each table comes as its path and the name of its ids. Call this before `read_layer`."""
        finder, found = _Finder(self, model, home, ""), []
        for path, ids in tables:
            module = finder.module(path, self.kinds.embeddings)
            weight = finder.matrix(module, path, "weight")
            if finder.reason or self.attribute(module, "max_norm") is not None:
                return
            if self.setting(module, "sparse") or self.setting(module, "scale_grad_by_freq"):
                return
            frozen = self.setting(module, "padding_idx")
            found.append(Table(weight, ids, -1 if frozen is None else int(frozen) % finder.shape(weight)[0]))
        embeddings = Embeddings(tuple(found), finder.norm(norm), finder.dropout(dropout))
        if not finder.reason:
            self.embeddings = embeddings
            self._take(finder, embeddings)
