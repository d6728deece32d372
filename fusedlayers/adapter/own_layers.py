"""Fuses layer classes that stand alone: those that users register, and those of libraries such as timm."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from fusedlayers.adapter.framework import Framework
from fusedlayers.adapter.layer_calls import argument_defaults, unknown_argument
from fusedlayers.adapter.subclasses import Subclasses
from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.description import ATTENTION, MLP
from fusedlayers.encoder.families import (
    ADDITIVE,
    PADDING,
    SCORES,
    VISIBLE,
    Attention,
    Family,
    Mlp,
    ModuleKinds,
)
from fusedlayers.encoder.masks import batch_of, mask_problem
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers.functional.checks import check_choice
from fusedlayers.runtime.host import Tensor

RUNNER = "_fused_own_runner"  # an attribute of each fused class
SKIP_PADDING = "_skip_padding"  # and one of each layer


def check_family(family: Any) -> None:
    if not isinstance(family, Family):
        raise TypeError(f"family must be a fusedlayers.Family, not {type(family).__name__}")
    for name, kind in (("attention", Attention), ("mlp", Mlp)):
        entry = getattr(family, name)
        if not isinstance(entry, kind):
            raise TypeError(
                f"family.{name} must be a fusedlayers.{kind.__name__}, not {type(entry).__name__}"
            )
        counts = (1, 3) if kind is Attention else (1, 2) if entry.gated else (1,)  # type: ignore[union-attr]
        if not isinstance(entry.projections, tuple) or len(entry.projections) not in counts:
            raise ValueError(
                f"family.{name}.projections must be a tuple of {' or '.join(map(str, counts))} paths"
            )
    if len(family.attention.head_norms) not in (0, 2):
        raise ValueError("family.attention.head_norms must hold the paths of Q's norm and of K's")
    check_choice("family.calls.mask_form", family.calls.mask_form, (SCORES, ADDITIVE, VISIBLE, PADDING))


def is_named(kind: type, family: Family) -> bool:
    return kind.__qualname__ == family.layer_class and kind.__module__ == family.module


class Runner:
    """Reads and runs any layer of one class."""

    def __init__(self, framework: Framework, kinds: ModuleKinds, stock: Any, family: Family) -> None:
        self.framework, self.stock, self.family = framework, stock, family
        self.defaults, self.source = argument_defaults(stock.forward), Source(framework, kinds, self._read)
        self.names = tuple(self.defaults)
        self.style = Style(self.names[0], whole_layers=not family.has_originals)

    def _read(self, reader: Reader, layer: Any, variant: None) -> Style:
        reader.read_layer(layer, self.family, self.stock)
        return self.style

    def _obstacle(self, x: Tensor, arguments: Mapping[str, Any]) -> str | None:
        calls, rotary, framework = self.family.calls, self.family.rotary, self.framework
        mask, tables = arguments.get(calls.mask), arguments.get(rotary) if rotary else None
        if x.ndim != 3:
            return f"{self.names[0]} is not [batch, length, width]"
        if mask is not None and (problem := mask_problem(framework, x, mask, calls.mask_form)):
            return f"{calls.mask} {problem}"
        if tables is not None and any(
            [one.ndim not in (2, 3) or framework.wants_gradient(one) for one in tables]
        ):
            return f"{rotary} needs a gradient, or is not two tables of [length, head size]"
        return unknown_argument(arguments, arguments, self.defaults, (calls.mask, rotary, *calls.unused))

    def run(self, layer: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        framework, family, calls = self.framework, self.family, self.family.calls
        arguments = {**dict(zip(self.names, args, strict=False)), **kwargs}
        x: Any = arguments.pop(self.names[0], None)
        if not framework.is_tensor(x) or len(args) > len(self.names):  # such as a tracer's placeholder
            return self.stock.forward(layer, *args, **kwargs)
        if reason := self._obstacle(x, arguments):
            for op in (ATTENTION, MLP):
                framework.record(op, PORTABLE, reason, x)
            return self.stock.forward(layer, *args, **kwargs)

        def original(index: int, kind: str, x: Tensor) -> Tensor:
            if kind == ATTENTION and family.attention.original:
                others = {name: value for name, value in arguments.items() if name != calls.mask}
                return family.attention.original(layer, x, mask, **others)
            if kind == MLP and family.mlp.original:
                return family.mlp.original(layer, x)
            out = self.stock.forward(layer, x, **arguments)
            return out[0] if calls.result else out

        mask, tables = arguments.get(calls.mask), arguments.get(family.rotary) or ()
        terms = {
            name: one if one.ndim == 3 else one[None]
            for name, one in zip(("cos", "sin"), tables, strict=False)
        }
        batch = batch_of(framework, x, mask, calls.mask_form, bool(vars(layer).get(SKIP_PADDING)))
        job: Any = prepare(self.source, layer, x, batch, x.shape, None, terms)
        out = job.run(x, original, terms)
        return calls.result(out, None) if calls.result else out


class OwnLayers:
    """One framework's families. `make_members` gives a fused class's `forward`, which calls its `Runner`."""

    def __init__(
        self,
        framework: Framework,
        kinds: ModuleKinds,
        families: Sequence[Family],
        make_members: Callable[[Runner], dict[str, Any]],
        rebuild: Callable[[type], Any],
    ) -> None:
        self.framework, self.kinds, self._make_members = framework, kinds, make_members
        self.built_in, self.registered = families, list[Family]()
        self.classes = Subclasses(self._members, rebuild)

    def register(self, family: Family) -> None:
        if family.calls.bias is not None:
            raise ValueError("family.calls.bias serves only transformers models; pass the bias as the mask")
        self.registered.insert(0, family)
        self.classes.forget()

    def family_of(self, kind: type) -> Family | None:
        return next((family for family in (*self.registered, *self.built_in) if is_named(kind, family)), None)

    def _members(self, stock: type) -> dict[str, Any]:
        family = self.family_of(stock)
        if family is None:
            raise LookupError(f"call register_family for {stock.__qualname__} before loading a fused one")
        runner = Runner(self.framework, self.kinds, stock, family)
        return {RUNNER: runner, **self._make_members(runner)}

    def changes(self, modules: Iterable[Any], verify: Callable[[Any, Family], None]) -> dict[Any, type]:
        """The new class of each layer that is not fused yet. It raises if a user's entry is wrong."""
        found = {}
        for module in modules:
            is_stock = "forward" not in vars(module) and not self.classes.holds(module)
            if is_stock and (family := self.family_of(type(module))):
                if any(family is own for own in self.registered):
                    verify(module, family)
                found[module] = self.classes.of(type(module))
        return found

    def unpatch(self, module: Any) -> bool:
        """Whether it was a fused layer."""
        stock = self.classes.stock.get(type(module))
        if stock is not None:
            module.__class__ = stock
            vars(module).pop(SKIP_PADDING, None)
        return stock is not None
