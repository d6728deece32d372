"""Turns the layers of any family, in either framework, into a description."""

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
    Original,
    Projection,
    Stack,
    Table,
    Tail,
    parameter_names,
)
from fusedlayers.encoder.families import Attention, Family, Mlp, ModuleKinds
from fusedlayers.encoder.finder import Finder
from fusedlayers.encoder.fp8 import wants_fp8
from fusedlayers.encoder.modules import Modules
from fusedlayers.encoder.watch import Look
from fusedlayers.runtime.host import Tensor


def _heads(
    finder: Finder, entry: Attention, projections: Sequence[Projection], out: Projection, windows: bool
) -> HeadLayout | None:
    def setting(name: str) -> Any:
        return finder.setting(entry.module, name)

    width = finder.shape(out.weight)[1 if out.out_first else 0]  # of all the heads
    count = int(setting(entry.heads) or 0)
    size = int(setting(entry.head_size) or 0) if entry.head_size else width // max(1, count)
    count = count or width // max(1, size)
    if not width or count * size != width:
        finder.refuse(f"{entry.module}'s heads do not make up the input of {entry.out}")
        return None
    keys = sum([finder.shape(part.weight)[0 if part.out_first else 1] for part in projections]) - width
    key_heads = keys // (2 * size)
    key_heads = key_heads if key_heads > 0 and count % key_heads == 0 else count  # the checks then refuse it
    scale = setting(entry.scale) if isinstance(entry.scale, str) else entry.scale(setting)
    scale = size**-0.5 if scale is None else finder.kinds.number(scale)
    return HeadLayout(count, key_heads, size, scale, int(setting(entry.window) or 0) if windows else 0)


def _weights_dropout(finder: Finder, entry: Attention) -> float:
    name = entry.weights_dropout
    name = name if isinstance(name, str) else name(lambda own: finder.setting(entry.module, own))
    if "." in name or not name:
        return finder.dropout(name)
    rate = finder.rate(entry.module, name)
    if not entry.module and finder.dropout(name) != rate:  # the name is a path too, so it may be called
        finder.refuse(f"only one of {name} and its layer is in training mode")
    return rate


def _attention(finder: Finder, entry: Attention, norm_first: bool, windows: bool) -> AttentionBlock | None:
    finder.refuse(entry.obstacle or None)
    modules, module = finder.modules, finder.container(entry.module)
    projections = tuple([finder.projection(path) for path in entry.projections])
    out, norm, dropout = finder.projection(entry.out), finder.norm(entry.norm), finder.dropout(entry.dropout)
    head_norms, tail = tuple([finder.norm(path) for path in entry.head_norms]), finder.tail(entry.branch)
    if finder.reason:
        return None
    for name in entry.unset:
        if modules.is_set(module, name):
            finder.refuse(f"{entry.module} has {name} set")
    if all([own.skipped for own in head_norms]):
        head_norms = ()
    elif any([own.skipped for own in head_norms]):
        finder.refuse("only one of Q and K has a norm")
    heads = _heads(finder, entry, projections, out, windows)
    inner_dropout = _weights_dropout(finder, entry)
    sequence_first = bool(entry.batch_first) and not modules.setting(module, entry.batch_first)
    return heads and AttentionBlock(
        projections, out, norm, norm_first, inner_dropout, dropout, heads, sequence_first, head_norms, tail
    )


def _mlp(finder: Finder, entry: Mlp, norm_first: bool) -> MlpBlock:
    projections = tuple([finder.projection(path) for path in entry.projections])
    out, norm = finder.projection(entry.out), finder.norm(entry.norm)
    rates = finder.dropout(entry.inner_dropout), finder.dropout(entry.dropout)
    name = entry.fixed_activation
    activation = None if name else finder.child(entry.activation)
    if activation is not None:
        name = finder.modules.activation_name(activation)
        if hasattr(type(activation), "forward"):
            finder.look.type_of(activation)
            if name or not finder.kinds.activation_modules:
                finder.refuse(finder.modules.change(activation, entry.activation, bool(name)))
    tail = finder.tail(entry.branch)
    return MlpBlock(projections, out, norm, norm_first, *rates, name, entry.gated, entry.gate_first, tail)


def _landmarks(entry: Attention | Mlp) -> tuple[str, ...]:
    """The paths that tell one form of a block from its `otherwise`."""
    has_activation = isinstance(entry, Mlp) and not entry.fixed_activation
    return (*entry.projections, entry.activation) if has_activation else entry.projections  # type: ignore[union-attr]


def form_found(finder: Finder, entry: Any) -> Any:
    """`entry`, or the `otherwise` of it that the layer has."""
    while entry.otherwise is not None and not all([finder.exists(path) for path in _landmarks(entry)]):
        entry = entry.otherwise
    return entry


class Reader(Modules):
    """Collects a `stack`, and the `parameters` that it names, in the order of its blocks."""

    def __init__(self, kinds: ModuleKinds, look: Look) -> None:
        super().__init__(kinds, look)
        self.blocks: list[tuple[int, Block | Original]] = []
        self.embeddings: Embeddings | None = None
        self.parameters: dict[str, Tensor] = {}
        self._layer_count = 0
        self._fp8_layers: list[int] = []

    @property
    def stack(self) -> Stack:
        return Stack(tuple(self.blocks), self.embeddings, tuple(self._fp8_layers))

    def _take(self, finder: Finder, part: Block | Embeddings) -> None:
        for name in parameter_names(part):
            self.parameters[name] = self.look.parameter(*finder.places[name])

    def read_layer(
        self, layer: Any, family: Family, stock: type, prefix: str = "", windows: bool = False
    ) -> None:
        """`stock` is the class whose `forward` the fused one stands in for.

        With `windows`, the caller gives no mask for a layer's sliding window.
        """
        index, self._layer_count = self._layer_count, self._layer_count + 1
        if not self.keeps_method(stock, "forward", stock):
            self.blocks.append((index, Original(LAYER, f"{stock.__name__}.forward is replaced")))
            return
        if wants_fp8(layer):
            self._fp8_layers.append(index)
        setting = family.norm_first
        norm_first = bool(self.setting(layer, setting) if isinstance(setting, str) else setting)
        for kind, entry in ((ATTENTION, family.attention), (MLP, family.mlp)):
            finder = Finder(self, layer, stock.__module__, prefix, family.classes, family.own_norm)
            entry = form_found(finder, entry)
            finder.require_methods(entry.methods, stock)
            block: Block | None
            if isinstance(entry, Attention):
                block = _attention(finder, entry, norm_first, windows)
            else:
                block = _mlp(finder, entry, norm_first)
            finder.require_functions(entry.functions)
            finder.require_absent(entry.absent)
            if block is not None and not norm_first and block.norm.skipped:
                finder.refuse(f"{entry.norm or 'the norm'} is an Identity, in a post-norm block")
            if block is not None and not norm_first and block.tail != Tail(clamps=block.tail.clamps):
                finder.refuse("a post-norm block has LayerScale, drop-path or a second norm")
            names = [] if block is None else parameter_names(block)
            for place, name in enumerate(names):  # a route gives each name one place among its tensors
                if name in self.parameters or name in names[:place]:
                    finder.refuse(f"{name.removeprefix(prefix)} is used twice")
            if block is None or finder.reason:
                self.blocks.append((index, Original(kind, finder.reason or "")))
            else:
                self.blocks.append((index, block))
                self._take(finder, block)

    def plain_layers(self, model: Any, path: str, home: str) -> list[Any] | None:
        """The layers in the list at `path`, if only the library's own loop sees what passes between them.

        An empty path means that `model` is the list, and that the caller has its own loop.
        """
        finder = Finder(self, model, home)
        found = finder.child(path) if path else model
        if path and (finder.reason or self.look.type_of(found) not in self.kinds.lists):
            return None
        table = self.look.own(found, self.kinds.children)
        layers = [self.look.entry(table, key) for key in self.look.keys(table)]
        for layer in layers:
            if layer is None or self.has_hook(layer) or self.look.has_own_method(layer, "forward"):
                return None
        return layers or None

    def is_stock(
        self, model: Any, home: str, paths: Sequence[str], methods: Sequence[str], stock: type
    ) -> bool:
        """Whether these submodules and methods of `model` are as the Python module `home` defines them."""
        finder = Finder(self, model, home)
        for path in paths:
            finder.container(path)
        finder.require_methods(methods, stock)
        return finder.reason is None

    def read_embeddings(
        self, model: Any, home: str, tables: Sequence[tuple[str, str]], norm: str, dropout: str
    ) -> None:
        """Each table comes as its path and the name of its ids. Call this before `read_layer`."""
        finder, found = Finder(self, model, home), []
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
        if not finder.reason and not embeddings.norm.skipped:
            self.embeddings = embeddings
            self._take(finder, embeddings)
