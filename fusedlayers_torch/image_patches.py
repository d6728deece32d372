"""The convolution that cuts an image into patches, as one matrix product.

cuDNN is slow on so few channels: it takes a third of the time of CLIP ViT-B/32.
"""

import torch.nn.functional as F
from torch import Tensor, nn

_MOST_CHANNELS = 4


def cuts_patches(module: nn.Module) -> bool:
    return (
        type(module) is nn.Conv2d
        and module.kernel_size == module.stride != (1, 1)
        and module.padding in ("valid", (0, 0))
        and (module.dilation, module.groups) == ((1, 1), 1)
        and module.in_channels <= _MOST_CHANNELS
    )


def project_patches(images: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As `conv2d` with a stride of the kernel's size, down to the result's layout."""
    height, width = weight.shape[2:]
    down, across = images.shape[2] // height, images.shape[3] // width
    grid = images[:, :, : down * height, : across * width].unflatten(3, (across, width))
    patches = grid.unflatten(2, (down, height)).permute(0, 2, 4, 1, 3, 5)  # [batch, down, across, *patch]
    return F.linear(patches.flatten(3), weight.flatten(1), bias).permute(0, 3, 1, 2).contiguous()


class PatchConv2d(nn.Conv2d):
    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if (
            isinstance(input, Tensor)  # torch.fx gives a proxy
            and input.is_cuda
            and input.dim() == 4
            and input.is_contiguous()
            and input.shape[1] == weight.shape[1]
            and input.shape[2] >= weight.shape[2]
            and input.shape[3] >= weight.shape[3]
            and self.stride == weight.shape[2:]  # users shorten it to get overlapping patches
            and self.padding in ("valid", (0, 0))
        ):
            return project_patches(input, weight, self.bias)
        return super().forward(input)


PatchConv2d.__name__ = "Conv2d"  # as for fused layers, since tools find modules by their class's name
