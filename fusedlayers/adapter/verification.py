"""Compares a user's entry for a family with the layer's own code, on a small input in float64."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from typing import Any

import numpy as np

from fusedlayers.adapter.framework import Framework
from fusedlayers.adapter.layer_calls import argument_names
from fusedlayers.encoder import checks
from fusedlayers.encoder.description import ATTENTION, MLP, AttentionBlock, Original, kind_of
from fusedlayers.encoder.families import PADDING, SCORES, VISIBLE, Family, ModuleKinds
from fusedlayers.encoder.finder import Finder, joined
from fusedlayers.encoder.formulas import Formula
from fusedlayers.encoder.masks import batch_of
from fusedlayers.encoder.reader import Reader, form_found
from fusedlayers.encoder.watch import Look
from fusedlayers.runtime.host import Tensor

_LENGTHS = 37, 20
_TOLERANCE = 2e-6  # of the largest value: some layers take their softmax or norm in fp32
_COARSE_TOLERANCE = 1e-3  # where that rounding grows: in gradients, and with large scores
_LARGE = 16  # the factor on the first weights of each block, which brings out a clamp
_NO_MASK, _BOOLEAN = "none", "boolean"  # what a layer is given besides a mask of its form
_BLOCKS = {ATTENTION: "the attention block", MLP: "the MLP block"}
# An entry's strings are paths from the layer, except for these.
_ATTRIBUTES = "heads", "head_size", "weights_dropout", "scale", "window", "batch_first"
_NOT_NAMES = "obstacle", "fixed_activation"


class FamilyMismatch(ValueError):
    """A family's entry does not describe what its layer computes."""


def _at(layer: Any, path: str) -> Any:
    return functools.reduce(
        lambda module, name: getattr(module, name, None), filter(None, path.split(".")), layer
    )


def _hints(layer: Any, family: Family) -> str:
    """The fields that name nothing. They are no mismatch by themselves, since a part may be optional."""
    named = {"norm_first": family.norm_first}
    for block, entry in (("attention", family.attention), ("mlp", family.mlp)):
        for field, name in entry._asdict().items():
            if isinstance(name, str) and field not in _NOT_NAMES and name != entry._field_defaults.get(field):
                is_own = field in _ATTRIBUTES and name and "." not in name
                named[f"{block}.{field}"] = joined(family.attention.module, name) if is_own else name
    return "".join(
        f"; {field} names {path!r}, which the layer lacks"
        for field, path in named.items()
        if isinstance(path, str) and not path.endswith("_") and _at(layer, path) is None
    )


class Bench(ABC):
    """What the comparison needs of a framework. Its tensors are on the CPU."""

    framework: Framework
    kinds: ModuleKinds

    @abstractmethod
    def copy(self, layer: Any) -> Any:
        """In float64, with no hook, and with parameters that want no gradient."""

    @abstractmethod
    def keeping_generator(self) -> AbstractContextManager[Any]:
        """Puts the CPU's random generator back afterwards."""

    @abstractmethod
    def tensor(self, values: np.ndarray) -> Tensor: ...

    @abstractmethod
    def assign(self, parameter: Tensor, values: np.ndarray) -> None: ...

    @abstractmethod
    def gradients(self, loss: Callable[[], Tensor], leaves: Sequence[Tensor]) -> list[np.ndarray]:
        """Zeros for a leaf that gets none. The leaves want gradients only during the call."""

    def verify(self, layer: Any, family: Family) -> None:
        finder = Finder(Reader(self.kinds, Look()), layer, family.module)
        family = family._replace(
            attention=form_found(finder, family.attention), mlp=form_found(finder, family.mlp)
        )
        try:
            with self.keeping_generator():
                problem = _Comparison(self, self.copy(layer), family).problem()
        except Exception as error:
            raise FamilyMismatch(
                f"the entry for {family.name} could not be compared with its code: {error!r}"
                + _hints(layer, family)
            ) from error
        if problem:
            raise FamilyMismatch(
                f"the entry for {family.name} does not match its code: {problem}{_hints(layer, family)}"
            )


class _Comparison:
    def __init__(self, bench: Bench, layer: Any, family: Family) -> None:
        self.bench, self.layer, self.family = bench, layer, family
        self.random, self.mask_form = np.random.default_rng(0), family.calls.mask_form
        self.lengths = _LENGTHS
        for parameter in layer.parameters():
            shape = tuple(parameter.shape)
            bench.assign(
                parameter, self.random.normal(size=shape) * (max(shape) ** -0.5 if len(shape) > 1 else 0.7)
            )

    def _read(self) -> Reader:
        reader = Reader(self.bench.kinds, Look())
        reader.read_layer(self.layer, self.family, type(self.layer))
        return reader

    def _set_rate(self, path: str, rate: float) -> None:
        found, (owner, _, name) = _at(self.layer, path), path.rpartition(".")
        if isinstance(found, int | float):
            setattr(_at(self.layer, owner), name, rate)
        for attribute in ("p", "drop_prob"):
            if hasattr(found, attribute):
                setattr(found, attribute, rate)

    def problem(self) -> str | None:
        self.layer.eval()
        return (
            self._obstacle()
            or self._culprit()
            or self._problem_with_other_masks()
            or self._problem_in_training()
            or self._problem_with_gradients()
            or self._problem_with_large_values()
        )

    def _obstacle(self) -> str | None:
        reader = self._read()
        for _, block in reader.blocks:
            reason = (
                block.reason
                if isinstance(block, Original)
                else checks.block_obstacle(block, reader.parameters)
            )
            reason = reason or (
                "the batch does not come first" if getattr(block, "sequence_first", False) else None
            )
            if reason:
                return f"in {_BLOCKS.get(kind_of(block), 'the layer')}, {reason}"
        return None

    def _problem_with_other_masks(self) -> str | None:
        others = {_NO_MASK: "without a mask, {}"}
        if self.mask_form == SCORES and not self.family.model_class:  # whose attention implementation decides
            others[_BOOLEAN] = "with a mask that is true where visible, {}; is its mask_form 'additive'?"
        for form, message in others.items():
            self.mask_form = form
            with suppress(Exception):  # then no call of a user's has such a mask either
                if found := self._culprit():
                    return message.format(found)
        self.mask_form = self.family.calls.mask_form
        return None

    def _is_drop_path(self, path: str) -> bool:
        """Whether it zeroes whole sequences, and scales the others up to make good."""
        self._set_rate(path, 0.5)
        values = _at(self.layer, path)(self.bench.tensor(np.ones((64, 2, 2)))).numpy().reshape(64, -1)
        return {tuple(row) for row in values} == {(0.0,) * 4, (2.0,) * 4}

    def _problem_in_training(self) -> str | None:
        attention, mlp = self.family.attention, self.family.mlp
        weights = attention.weights_dropout
        if not isinstance(weights, str):
            weights = weights(lambda name: _at(self.layer, joined(attention.module, name)))
        weights = weights if "." in weights or not weights else joined(attention.module, weights)
        dropouts = [path for path in (weights, attention.dropout, mlp.inner_dropout, mlp.dropout) if path]
        self.layer.train()
        for path in (*attention.projections, attention.out, *mlp.projections, mlp.out):
            if not path.endswith("_"):
                _at(self.layer, path).eval()  # an adapter's dropout
        paths = [path for path in (attention.branch.drop_path, mlp.branch.drop_path) if path]
        for path in paths:
            if hasattr(_at(self.layer, path), "drop_prob") and not self._is_drop_path(path):
                return f"{path} does not drop whole sequences and divide the others by 1 - drop_prob"
        for path in (*dropouts, *paths):
            self._set_rate(path, 0.0)
        if found := self._obstacle():
            return f"in training, {found}"
        if found := self._culprit():
            return f"in training, {found}; does the entry name each dropout?"
        for path in dropouts:
            self._set_rate(path, 1.0)  # at which it draws nothing
            if found := self._culprit():
                return f"with {path} at a rate of 1, {found}; is that dropout where the entry says?"
            self._set_rate(path, 0.0)
        return None

    def _problem_with_gradients(self) -> str | None:
        with suppress(Exception):  # a layer for inference may have no backward
            # It has to show on two inputs, since one may put a unit within rounding of ReLU's kink.
            if self._error(True) > _COARSE_TOLERANCE and (found := self._culprit(_COARSE_TOLERANCE, True)):
                return f"in the gradients, {found}; is something detached?"
        return None

    def _problem_with_large_values(self) -> str | None:
        reader = self._read()
        for name in [part.weight for _, block in reader.blocks for part in block.projections]:  # type: ignore[union-attr]
            self.bench.assign(reader.parameters[name], reader.parameters[name].numpy() * _LARGE)
        self.lengths = (max(_LENGTHS),) * 2  # such scores could outweigh a layer's finite value for padding
        # NaN passes: a softmax that is written out may overflow, as it would for the user.
        if self._error() > _COARSE_TOLERANCE and (found := self._culprit(_COARSE_TOLERANCE)):
            return f"with large values, {found}; is something clamped?"
        return None

    def _culprit(self, tolerance: float = _TOLERANCE, gradients: bool = False) -> str | None:
        """If the layer differs, each block's branch is switched off in turn, to see which is at fault."""
        error = self._error(gradients)
        if error <= tolerance:
            return None
        reader, culprit = self._read(), "the two blocks together differ"
        outs = {kind_of(block): [name for name in block.out[:2] if name] for _, block in reader.blocks}  # type: ignore[union-attr]
        kept = {name: np.array(reader.parameters[name].numpy()) for names in outs.values() for name in names}
        for on, verdict in (
            (None, "the norms or the residuals of the two blocks differ"),
            *((kind, f"{name} differs") for kind, name in _BLOCKS.items()),
        ):
            for kind, names in outs.items():
                for name in names:
                    self.bench.assign(reader.parameters[name], kept[name] * (kind == on))
            if not self._error(gradients) <= tolerance:
                culprit = verdict
                break
        return f"{culprit}, by {error:.2g} of the largest value"

    def _arguments(self, head_size: int, real: np.ndarray) -> dict[str, Any]:
        calls, tensor, arguments = self.family.calls, self.bench.tensor, dict[str, Any]()
        names = argument_names(type(self.layer).forward)
        if calls.mask in names:
            masks = {VISIBLE: real, PADDING: ~real, _BOOLEAN: real[:, None, None]}
            mask = masks.get(self.mask_form, ~real[:, None, None] * -1e9)
            arguments[calls.mask] = None if self.mask_form == _NO_MASK else tensor(mask)
        if self.family.rotary:
            angles = np.tile(self.random.uniform(0, 6, (1, real.shape[1], head_size // 2)), 2)
            angles = angles if self.family.model_class else angles[0]
            arguments[self.family.rotary] = tensor(np.cos(angles)), tensor(np.sin(angles))
        if self.family.model_class and "is_causal" not in self.family.attention.unset:
            arguments["is_causal"] = False  # or transformers' SDPA makes a call without a mask causal
        if "position_ids" in names and "position_ids" in calls.unused:
            arguments["position_ids"] = tensor(np.arange(real.shape[1])[None])
        return arguments

    def _error(self, gradients: bool = False) -> float:
        bench, family, reader = self.bench, self.family, self._read()
        blocks: list[Any] = [block for _, block in reader.blocks]
        attention = next(block for block in blocks if isinstance(block, AttentionBlock))
        real = np.arange(max(_LENGTHS)) < np.array(self.lengths)[:, None]
        width = checks.sides(attention.out, reader.parameters)[1]
        x = bench.tensor(self.random.normal(size=(*real.shape, width)))
        arguments = self._arguments(attention.heads.head_size, real)

        def own_code() -> Tensor:
            out = self.layer(x.clone(), **arguments)  # it may work in place
            out = out[0] if family.calls.result else out
            if not bench.framework.is_tensor(out):
                raise TypeError(f"forward returns a {type(out).__name__}, so the entry needs calls.result")
            return out

        def by_entry() -> Tensor:
            out, mask = x, arguments.get(family.calls.mask)
            if family.model_class and family.calls.bias:
                terms = [term for term in family.calls.bias(self.layer, x, arguments) if term is not None]
                mask = sum(terms) if terms else None
            batch = batch_of(bench.framework, x, mask, family.calls.mask_form, False)
            tables = [table.reshape([1, *table.shape[-2:]]) for table in arguments.get(family.rotary, ())]
            for block in blocks:
                checks.check_block(block, reader.parameters, width)
                formula = Formula(bench.framework, block, reader.parameters)
                out = formula.on_grid(out, batch, dict(zip(("cos", "sin"), tables, strict=False)))
            return out

        upstream = bench.tensor(self.random.normal(size=x.shape) * real[..., None])

        def values(run: Callable[[], Tensor]) -> np.ndarray:
            if not gradients:
                return run().numpy()[real]
            found = bench.gradients(lambda: (run() * upstream).sum(), [x, *reader.parameters.values()])
            return np.concatenate(found, None)

        theirs, ours = values(own_code), values(by_entry)
        return float(np.abs(ours - theirs).max() / np.abs(theirs).max())
