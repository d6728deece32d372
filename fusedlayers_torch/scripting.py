"""For modules that have no stock twin to give `torch.jit.script`."""

from typing import NoReturn

from torch import nn


class Unscriptable(nn.Module):
    def __prepare_scriptable__(self) -> NoReturn:
        raise RuntimeError(
            f"torch.jit.script cannot compile {type(self).__name__}: use torch.export or torch.jit.trace"
        )
