"""The patch convolution as a product, against `conv2d`."""

import copy
import pickle
from unittest import mock

import torch
from torch import nn

from fusedlayers_torch import image_patches, patch_model, unpatch_model
from tests.pytorch.support import DEVICE, TorchTest, in_float64, random_tensor, randomized, results
from tests.support.accuracy import assert_accurate
from tests.support.environment import DTYPES, ON_GPU, for_each, require


def vision_model():
    require("torchvision")
    from torchvision.models import VisionTransformer

    return randomized(VisionTransformer(12, 4, 1, 2, 32, 40, num_classes=5)).to(DEVICE)


class ImagePatchesTest(TorchTest):
    @for_each(**{dtype: dtype for dtype in DTYPES})
    def test_results_and_gradients(self, dtype):
        for kernel, bias in (((4, 4), True), ((3, 5), False)):  # the second leaves an edge over
            conv = randomized(nn.Conv2d(3, 24, kernel, kernel, bias=bias)).to(DEVICE, getattr(torch, dtype))
            inputs = {"input": random_tensor(2, 3, 16, 12, dtype=dtype).requires_grad_()}

            def project(input, conv=conv):
                return image_patches.project_patches(input, conv.weight, conv.bias)

            self.assertEqual(project(**inputs).stride(), conv(**inputs).stride())
            exact = results(copy.deepcopy(conv).double(), in_float64(inputs))
            assert_accurate(results(conv, inputs, project), results(conv, inputs), exact, dtype)

    def test_it_runs_on_a_gpu_until_the_model_is_unpatched(self):
        model, images = vision_model(), random_tensor(2, 3, 12, 12)
        patch_model(model)
        model = pickle.loads(pickle.dumps(model))
        with mock.patch.object(image_patches, "project_patches", wraps=image_patches.project_patches) as ran:
            model.conv_proj(images)
            model.conv_proj.stride = (2, 2)
            self.assertEqual(model.conv_proj(images).shape, (2, 32, 5, 5))
        self.assertEqual((type(model.conv_proj), ran.call_count), (image_patches.PatchConv2d, int(ON_GPU)))
        unpatch_model(model)
        self.assertIs(type(model.conv_proj), nn.Conv2d)

    def test_features_can_be_extracted_with_fx(self):
        model, images = vision_model().eval(), random_tensor(2, 3, 12, 12)
        from torchvision.models.feature_extraction import create_feature_extractor

        expected = create_feature_extractor(model, ["encoder.ln"])(images)
        patch_model(model)
        torch.testing.assert_close(create_feature_extractor(model, ["encoder.ln"])(images), expected)

    def test_other_convolutions_stay(self):
        others = [
            nn.Conv2d(3, 8, 4, 2),
            nn.Conv2d(3, 8, 4, 4, padding=1),
            nn.Conv2d(3, 8, 4, 4, dilation=2),
            nn.Conv2d(3, 9, 4, 4, groups=3),
            nn.Conv2d(16, 8, 4, 4),
        ]
        patch_model(nn.ModuleList([vision_model(), *others]))
        self.assertEqual(set(map(type, others)), {nn.Conv2d})
