"""Replays a whole model as a CUDA graph, for batches so small that the host is their limit."""

import inspect
import operator
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fusedlayers import dispatch
from fusedlayers_torch import hf, modes, recording

_SOURCES = ("input_ids", "inputs_embeds", "src")
_MASKS = ("attention_mask", "src_key_padding_mask")
_BY_TOKEN = (*_SOURCES, *_MASKS, "token_type_ids", "position_ids")
_SHAPE_AND_DTYPE = operator.attrgetter("shape", "dtype")


class _Bucket(NamedTuple):
    inputs: dict[str, Tensor]
    replay: Callable[[], object]
    outputs: list[Any]
    structure: Any
    length_axes: list[list[int]]  # of each output


class GraphedEncoder(nn.Module):
    """Serves `model`, which should be patched and in eval mode, from one CUDA graph for each input size.

    A call is padded to the next of `lengths`, and its results are cut back and copied. The first call of a
    size records its graph. Longer inputs, batches above `max_batch` and unusual arguments go to `model`
    itself. No call records gradients.
    """

    def __init__(
        self, model: nn.Module, *, lengths: Sequence[int] = (32, 64, 128, 256, 384, 512), max_batch: int = 8
    ) -> None:
        super().__init__()
        if not isinstance(model, nn.Module):
            raise TypeError(f"model must be an nn.Module, not {type(model).__name__}")
        self._names = list(inspect.signature(model.forward).parameters)
        self._mask_name = next((name for name in _MASKS if name in self._names), "")
        if not self._mask_name or not set(_SOURCES).intersection(self._names):
            raise TypeError(f"model must take one of {', '.join(_SOURCES)}, and one of {', '.join(_MASKS)}")
        if not (isinstance(lengths, Sequence) and lengths and all(type(n) is int and n > 1 for n in lengths)):
            raise ValueError(f"lengths must be one or more integers above 1, not {lengths!r}")
        if type(max_batch) is not int or max_batch < 1:
            raise ValueError(f"max_batch must be a positive integer, not {max_batch!r}")

        config = getattr(model, "config", None)
        self._pad_token = getattr(config, "pad_token_id", None) or 0
        longest = getattr(config, "max_position_embeddings", max(lengths))
        self.model, self.max_batch, self._given_lengths = model, max_batch, tuple(lengths)
        self.lengths = sorted(length for length in lengths if length <= longest)
        attentions = [module for module in model.modules() if isinstance(module, nn.MultiheadAttention)]
        self._src_axis = 0 if attentions and not attentions[0].batch_first else 1
        self._lock = threading.RLock()
        self._recorders: dict[torch.device, recording.Recorder] = {}
        self.reset()

    def reset(self) -> None:
        """Drop the graphs and free their memory. Needed after a submodule or a setting has changed."""
        with self._lock:
            self._drop_graphs()
            self._reads_end = {ids: hf.reads_last_position(self.model, ids) for ids in (False, True)}
            tables: list[Any] = [
                table for module in self.model.modules() for table in (module._parameters, module._buffers)
            ]
            self._sources = [(table, name) for table in tables for name in table if table[name] is not None]
            # The graphs read this memory.
            self._held = [table[name].detach() for table, name in self._sources]
            self._layouts = _layouts(self._held)

    def _drop_graphs(self) -> None:
        self._buckets: dict[Hashable, _Bucket] = {}
        self._stream = None
        self._most_tokens = self._pooled_tokens = 0
        while self._recorders:
            self._recorders.popitem()[1].close()

    def _weights_moved(self) -> bool:
        try:
            return _layouts([table[name] for table, name in self._sources]) != self._layouts
        except (KeyError, TypeError):  # one was deleted, or set to None
            return True

    def __reduce__(self) -> Any:
        return _rebuilt, (self.model, self._given_lengths, self.max_batch)

    @torch.no_grad()
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if self.model.training:
            raise RuntimeError("model is in training mode: call eval() first")
        arguments = dict(zip(self._names, args, strict=False)) | kwargs
        tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
        others = {
            name: value for name, value in arguments.items() if name not in tensors and value is not None
        }
        size = self._size(tensors) if all(isinstance(value, int | str) for value in others.values()) else None
        if size is None or len(arguments) != len(args) + len(kwargs) or not self._may_pad(arguments, size[1]):
            return self.model(*args, **kwargs)

        batch, length = size
        source = next(iter(tensors.values()))
        if self._mask_name not in tensors:
            hidden = source.new_zeros(size, dtype=torch.bool)
            tensors[self._mask_name] = ~hidden if self._mask_name == "attention_mask" else hidden
        padded = next(bucket for bucket in self.lengths if bucket >= length)
        layouts = [(name, tensor.dtype, tensor.shape[2:]) for name, tensor in tensors.items()]
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        key = (batch, padded, source.device, autocast, dispatch.named_backends, *layouts, *others.items())
        with self._lock:
            results = self._serve(key, tensors, others, length, padded)
            if self._weights_moved():  # checked while the GPU works
                self.reset()
                results = self._serve(key, tensors, others, length, padded)
        return results

    def _may_pad(self, arguments: dict[str, Any], length: int) -> bool:
        """Whether padding and its mask leave the answer as it is."""
        if arguments.get("position_ids") is not None and arguments.get(self._mask_name) is None:
            return False  # the positions may put several sequences in a row, which a mask would join
        reads_end = self._reads_end[arguments.get("input_ids") is not None] or arguments.get("logits_to_keep")
        return not reads_end or length in self.lengths

    def _axis(self, name: str) -> int:
        return self._src_axis if name == "src" else 1

    def _size(self, tensors: dict[str, Tensor]) -> tuple[int, int] | None:
        """The batch size and the length, if a graph can serve these."""
        sizes = set()
        for name, tensor in tensors.items():
            rank = 3 if name in ("src", "inputs_embeds") else 2
            if name not in _BY_TOKEN or tensor.dim() != rank or not _can_record(tensor):
                return None
            sizes.add((tensor.shape[1 - self._axis(name)], tensor.shape[self._axis(name)], tensor.device))
        if len(sizes) != 1 or not set(_SOURCES).intersection(tensors):
            return None
        batch, length, _ = sizes.pop()
        return (
            (batch, length)
            if 0 < batch <= self.max_batch and 0 < length <= max(self.lengths, default=0)
            else None
        )

    def _serve(
        self, key: Hashable, tensors: dict[str, Tensor], others: dict[str, Any], length: int, padded: int
    ) -> Any:
        source = next(iter(tensors.values()))
        if key not in self._buckets:
            self._make_room(tensors[self._mask_name].shape[0] * padded)
        if source.is_cuda:  # all graphs share their buffers, so calls on different streams take turns
            stream: Any = torch.cuda.current_stream(source.device)
            if self._stream is not None and self._stream != stream:
                stream.wait_stream(self._stream)
            self._stream = stream
        if key not in self._buckets:
            with recording.one_at_a_time:
                self._buckets[key] = self._new_bucket(tensors, others, length, padded)
        bucket = self._buckets[key]
        self._fill(bucket.inputs, tensors, length)
        bucket.replay()
        results = []
        for output, axes in zip(bucket.outputs, bucket.length_axes, strict=True):
            for axis in axes:
                output = output.narrow(axis, 0, output.shape[axis] - padded + length)
            results.append(output.clone() if isinstance(output, Tensor) else output)
        return pytree.tree_unflatten(results, bucket.structure)

    def _make_room(self, tokens: int) -> None:
        """Keep the graphs' pool within twice what the largest size needs.

        A size reuses the memory of a larger one that was recorded earlier, but not that of smaller ones.
        """
        if self._weights_moved():
            self.reset()
        if tokens > self._most_tokens:
            if self._pooled_tokens > tokens:
                self._drop_graphs()
            self._most_tokens, self._pooled_tokens = tokens, self._pooled_tokens + tokens

    def _fill(self, inputs: dict[str, Tensor], tensors: dict[str, Tensor], length: int) -> None:
        for name, tensor in tensors.items():
            target, axis = inputs[name], self._axis(name)
            if target.shape[axis] > length:
                target.narrow(axis, length, target.shape[axis] - length).fill_(self._padding(name, tensor))
                target = target.narrow(axis, 0, length)
            target.copy_(tensor)

    def _padding(self, name: str, tensor: Tensor) -> float:
        if name == "src_key_padding_mask":
            return float("-inf") if tensor.is_floating_point() else True
        return self._pad_token if name == "input_ids" else 0

    def _new_bucket(
        self, tensors: dict[str, Tensor], others: dict[str, Any], length: int, padded: int
    ) -> _Bucket:
        with torch.inference_mode(False), torch.no_grad():  # so that the buffers serve either mode
            inputs = {}
            for name, tensor in tensors.items():
                shape = list(tensor.shape)
                shape[self._axis(name)] = padded
                inputs[name] = torch.empty(shape, dtype=tensor.dtype, device=tensor.device)
            self._fill(inputs, tensors, length)
            # Whichever axes change with the length have to be cut back.
            cut = {name: tensor.narrow(self._axis(name), 0, padded - 1) for name, tensor in inputs.items()}
            shorter = pytree.tree_leaves(self.model(**cut, **others))
            replay, recorded = self._record(
                lambda: self.model(**inputs, **others), inputs[self._mask_name].device
            )
        outputs, structure = pytree.tree_flatten(recorded)
        length_axes = [
            [axis for axis in range(full.dim()) if full.shape[axis] != short.shape[axis]]
            if isinstance(full, Tensor)
            else []
            for full, short in zip(outputs, shorter, strict=True)
        ]
        return _Bucket(inputs, replay, outputs, structure, length_axes)

    def _record(self, call: Callable[[], Any], device: torch.device) -> tuple[Callable[[], object], Any]:
        # Weights that autocast has cached would be freed while the graph still reads them.
        autocast = torch.autocast(
            "cuda", torch.get_autocast_dtype("cuda"), torch.is_autocast_enabled("cuda"), cache_enabled=False
        )
        with torch.cuda.device(device), autocast:
            call()  # compiles and loads the kernels
            if device not in self._recorders:
                self._recorders[device] = recording.Recorder(device)
            return self._recorders[device].record(call)


def _layouts(tensors: list[Tensor]) -> list[list[Any]]:
    """All that a graph fixes of each tensor."""
    return [list(map(read, tensors)) for read in (Tensor.data_ptr, Tensor.stride, _SHAPE_AND_DTYPE)]


def _can_record(tensor: Tensor) -> bool:
    if not tensor.is_cuda or tensor.is_nested or modes.is_traced() or modes.transform_in_progress(tensor):
        return False
    return not torch.cuda.is_current_stream_capturing()


def _rebuilt(model: nn.Module, lengths: Sequence[int], max_batch: int) -> GraphedEncoder:
    return GraphedEncoder(model, lengths=lengths, max_batch=max_batch)
