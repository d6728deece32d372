"""Fuses layer classes that stand alone: those that users register, and those of libraries such as timm."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from fusedlayers.adapter.framework import Framework
from fusedlayers.adapter.layer_calls import argument_defaults, unknown_argument
from fusedlayers.adapter.subclasses import Subclasses
from fusedlayers.dispatch import PORTABLE
from fusedlayers.encoder.description import ATTENTION, MLP, AttentionBlock, Original
from fusedlayers.encoder.families import ADDITIVE, PADDING, SCORES, VISIBLE, Family, ModuleKinds
from fusedlayers.encoder.masks import batch_of, mask_problem
from fusedlayers.encoder.prepare import Source, prepare
from fusedlayers.encoder.reader import Reader
from fusedlayers.encoder.route import Style
from fusedlayers.functional.checks import check_choice
from fusedlayers.runtime.host import FLOAT_DTYPES, Tensor

RUNNER = "_fused_own_runner"  # an attribute of each fused class
SKIP_PADDING = "_skip_padding"  # and one of each layer


def _check_type(name: str, value: Any, hint: Any) -> None:
    """Against the annotations in `families.py`, at any depth."""
    if hint is Any:
        return
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    kinds = tuple([get_origin(option) or option for option in options])
    if not isinstance(value, kinds):
        expected = " or a ".join(
            f"fusedlayers.{kind.__name__}" if hasattr(kind, "_fields") else kind.__name__ for kind in kinds
        )
        raise TypeError(f"{name} must be a {expected}, not {type(value).__name__}")
    if hasattr(value, "_fields"):
        for field, own in get_type_hints(type(value)).items():
            _check_type(f"{name}.{field}", getattr(value, field), own)
        if getattr(value, "otherwise", None) is not None:
            _check_type(f"{name}.otherwise", value.otherwise, type(value))
    elif isinstance(value, tuple):
        for index, item in enumerate(value):
            _check_type(f"{name}[{index}]", item, get_args(hint)[0])


def check_family(family: Any) -> None:
    _check_type("family", family, Family)
    for name, counts in (("attention", (1, 3)), ("mlp", (1, 2) if family.mlp.gated else (1,))):
        if len(getattr(family, name).projections) not in counts:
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

    def __init__(
        self, framework: Framework, kinds: ModuleKinds, stock: Any, family: Family, is_built_in: bool
    ) -> None:
        self.framework, self.stock, self.family, self.is_built_in = framework, stock, family, is_built_in
        self.defaults, self.source = argument_defaults(stock.forward), Source(framework, kinds, self._read)
        self.names = tuple(self.defaults)
        # Nothing says what a layer does with a mask that reaches it through `**kwargs`.
        self.mask_name = family.calls.mask if family.calls.mask in self.names else ""
        self.style = Style(self.names[0], whole_layers=not family.has_originals)

    def _read(self, reader: Reader, layer: Any, table_width: int | None) -> Style:
        reader.read_layer(layer, self.family, self.stock)
        index, block = reader.blocks[0]
        size = block.heads.head_size if isinstance(block, AttentionBlock) else 0
        if size and table_width is not None and table_width != size // 2 * 2:
            reader.blocks[0] = index, Original(ATTENTION, f"{self.family.rotary} is not as wide as a head")
        return self.style

    def _mask_problem(self, x: Tensor, mask: Any) -> str | None:
        """Layers differ in what they make of masks that the comparison has not tried."""
        form = self.family.calls.mask_form
        if self.framework.is_tensor(mask) and not self.is_built_in:
            if form in (PADDING, VISIBLE) and mask.is_floating_point():
                return "must be boolean or integer, since the layer might add floats to its scores"
            if form in (SCORES, ADDITIVE) and mask.ndim != 4:
                return "must have all four axes of [batch, heads, length, length]; each but the last may be 1"
        return mask_problem(self.framework, x, mask, form)

    def _is_table(self, x: Tensor, table: Any) -> bool:
        framework = self.framework
        return (
            framework.is_tensor(table)
            and table.ndim == 2
            and table.shape[0] == x.shape[1]
            and framework.device(table) == framework.device(x)
            and (table.dtype == x.dtype or framework.dtype_name(table) in FLOAT_DTYPES)
            and not framework.wants_gradient(table)
        )

    def _are_tables(self, x: Tensor, tables: Any) -> bool:
        is_pair = isinstance(tables, tuple | list) and len(tables) == 2
        return (
            is_pair and all([self._is_table(x, one) for one in tables]) and tables[0].shape == tables[1].shape
        )

    def _obstacle(self, x: Tensor, arguments: Mapping[str, Any]) -> str | None:
        calls, rotary, mask = self.family.calls, self.family.rotary, arguments.get(self.mask_name)
        if x.ndim != 3:
            return f"{self.names[0]} is not [batch, length, width]"
        if mask is not None and (problem := self._mask_problem(x, mask)):
            return f"{calls.mask} {problem}"
        if rotary and not self._are_tables(x, arguments.get(rotary)):
            return (
                f"{rotary} must be a tuple of two tables of [length, head size], on the input's device, "
                "that are not float64 and need no gradient"
            )
        return unknown_argument(arguments, arguments, self.defaults, (self.mask_name, rotary, *calls.unused))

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

        mask, tables = arguments.get(self.mask_name), arguments.get(family.rotary, ())
        terms = {name: one[None] for name, one in zip(("cos", "sin"), tables, strict=False)}
        batch = batch_of(framework, x, mask, calls.mask_form, bool(vars(layer).get(SKIP_PADDING)))
        job: Any = prepare(
            self.source, layer, x, batch, x.shape, tables[0].shape[1] if tables else None, terms
        )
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
        runner = Runner(
            self.framework, self.kinds, stock, family, any(family is own for own in self.built_in)
        )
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
