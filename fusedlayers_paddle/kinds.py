"""Paddle's stock layers, as the core's reader needs to know them."""

import paddle
import paddle.nn.functional as F
from paddle import nn

from fusedlayers.encoder.families import ModuleKinds, NormKind
from fusedlayers.encoder.modules import Modules
from fusedlayers.encoder.watch import Look
from fusedlayers.functional.checks import as_number
from fusedlayers_paddle import compat, paddlenlp_patch
from fusedlayers_paddle.framework import LARGEST_EPS

KINDS = ModuleKinds(
    children="_sub_layers",
    hooks=("_forward_pre_hooks", "_forward_post_hooks"),
    tensors=(compat.Parameter, paddle.Tensor, paddle.pir.Value),
    lists=(nn.LayerList,),
    linears=(nn.Linear,),
    out_first=False,
    attention=(nn.MultiHeadAttention,),
    norms={nn.LayerNorm: NormKind("_epsilon", "_normalized_shape")},
    dropouts=(nn.Dropout,),
    activations=((F.relu, "relu"), (F.gelu, "gelu"), (F.silu, "silu"), (F.swish, "silu")),
    identities=(nn.Identity,),
    is_constant=lambda value: value.stop_gradient and not isinstance(value, paddle.pir.Value),
    number=lambda value: float(as_number("a dropout rate or an epsilon", value)),
    dropout_settings=(("axis", None), ("mode", "upscale_in_train")),
    largest_eps=LARGEST_EPS,  # a static graph could not follow with more
    activation_modules=False,
    adopted_methods=paddlenlp_patch.FORWARDS,
)
MODULES = Modules(KINDS, Look())
