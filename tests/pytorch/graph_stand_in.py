"""Without a GPU, stands in for a CUDA graph: a replay computes again into the first results."""

import contextlib
from types import SimpleNamespace
from unittest import mock

from torch.utils import _pytree as pytree

from fusedlayers_torch import GraphedEncoder, serving
from tests.support.environment import ON_GPU


def _record(encoder, call, device):
    outputs = call()

    def replay():
        for old, new in zip(pytree.tree_leaves(outputs), pytree.tree_leaves(call()), strict=True):
            old.copy_(new)

    return replay, outputs


@contextlib.contextmanager
def counted_recordings():
    record, recordings = GraphedEncoder._record if ON_GPU else _record, SimpleNamespace(call_count=0)

    def counted(*arguments):  # a mock would keep the graphs until some later test's garbage collection
        recordings.call_count += 1
        return record(*arguments)

    with (
        contextlib.nullcontext() if ON_GPU else mock.patch.object(serving, "_can_record", return_value=True),
        mock.patch.object(GraphedEncoder, "_record", counted),
    ):
        yield recordings
