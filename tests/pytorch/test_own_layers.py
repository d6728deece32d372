"""`register_family`, and the ViT blocks of timm and torchvision."""

import copy
from unittest import mock

import torch
from torch import nn

import fusedlayers_torch
from fusedlayers import Branch, Calls, FamilyMismatch
from fusedlayers_torch import bridge, explain, patch_model, register_family, unpatch_model
from fusedlayers_torch.own_layers import OWN_LAYERS
from tests.pytorch import support
from tests.pytorch.support import (
    DEVICE,
    TorchTest,
    in_float64,
    patched,
    poisoned_buffers,
    random_tensor,
    randomized,
    results,
)
from tests.support.accuracy import assert_accurate, with_qkv_biases_joined
from tests.support.environment import DTYPES, for_each, require
from tests.support.own_layers import ATTENTION, HEADS, MLP, WIDTH, RegisteredSuite, build, compute, entry


class Layer(nn.Module):
    def __init__(self, rate=0.0):
        super().__init__()
        build(self, nn, rate)

    def forward(self, x, keep=None, keeps_sign=True):
        return compute(self, torch.softmax, x, keep, keeps_sign)


class RegisteredTest(RegisteredSuite, TorchTest):
    library, support, nn, Layer = fusedlayers_torch, support, nn, Layer
    no_grad = torch.inference_mode

    def stock(self):
        return randomized(Layer()).to(DEVICE)

    def inputs(self):
        return {
            "x": random_tensor(2, 9, WIDTH).requires_grad_(),
            "keep": (torch.arange(9) < torch.tensor([[9], [4]])).to(DEVICE),
        }


class VisionLibrariesTest(TorchTest):
    def timm_model(self, **options):
        require("timm")
        import timm

        sizes = {
            "img_size": 12,
            "patch_size": 4,
            "embed_dim": 32,
            "depth": 2,
            "num_heads": 2,
            "num_classes": 5,
        }
        return randomized(timm.create_model("vit_tiny_patch16_224", **sizes, **options)).to(DEVICE)

    def torchvision_model(self, **options):
        require("torchvision")
        from torchvision.models import VisionTransformer

        return randomized(VisionTransformer(12, 4, 2, 2, 32, 40, num_classes=5, **options)).to(DEVICE)

    def check(self, stock, dtype="float32", expected=("triton",) * 4, **inputs):
        inputs["x"] = random_tensor(3, 3, 12, 12, dtype=dtype).requires_grad_()
        stock = stock.to(getattr(torch, dtype))
        with self.on_triton(list(expected)), poisoned_buffers():
            ours = results(patched(stock), inputs)
        sides = ours, results(stock, inputs), results(copy.deepcopy(stock).double(), in_float64(inputs))
        assert_accurate(*map(with_qkv_biases_joined, sides), dtype)

    @for_each(float32="float32", half=DTYPES[-1])
    def test_timm_with_layer_scale_and_norms_on_q_and_k(self, dtype):
        self.check(self.timm_model(init_values=0.1, qk_norm=True, act_layer="quick_gelu"), dtype)

    def test_timm_with_a_mask(self):
        self.check(
            self.timm_model(qkv_bias=False),
            attn_mask=torch.ones(10, 10, dtype=torch.bool, device=DEVICE).tril(),
        )

    def test_timm_parts_without_a_kernel_run_its_own_code(self):
        self.check(self.timm_model(scale_mlp_norm=True), expected=["portable"] * 4)

    @for_each(called=(False, "portable"), only_read=(True, "triton"))
    def test_a_hook_on_timms_attention_dropout(self, case):
        stock = self.timm_model()
        stock.blocks[0].attn.fused_attn = case[0]
        stock.blocks[0].attn.attn_drop.register_forward_hook(lambda _, __, weights: weights * 2)
        self.check(stock, expected=[case[1]] * 2 + ["triton"] * 2)

    def test_timms_attention_dropout_is_off_or_an_identity(self):
        stock = self.timm_model(attn_drop_rate=0.5)
        first, second = (block.attn for block in stock.blocks)
        first.fused_attn = second.fused_attn = False
        first.attn_drop, second.attn_drop.training = nn.Identity(), False
        self.check(stock)

    def test_torchvision(self):
        self.check(self.torchvision_model())

    @for_each(timm="timm_model", torchvision="torchvision_model")
    def test_dropout_acts_where_stock_has_it(self, builder):
        stock = getattr(self, builder)()
        for name, module in stock.named_modules():
            if hasattr(module, "fused_attn"):
                module.fused_attn = False  # SDPA's kernels differ on a rate of 1
            if isinstance(module, nn.Dropout) and ("blocks.1" in name or "layer_1" in name):
                with self.subTest(name), mock.patch.object(module, "p", 1.0), torch.no_grad():
                    self.check(stock)

    @for_each(timm="timm_model", torchvision="torchvision_model")
    def test_inference_is_one_plan_until_it_is_unpatched(self, builder):
        stock = getattr(self, builder)().eval()
        fused = patched(stock)
        with torch.no_grad(), self.on_triton(), mock.patch.object(bridge, "run", wraps=bridge.run) as run:
            fused(random_tensor(1, 3, 12, 12))
        self.assertEqual((run.call_count, unpatch_model(fused)), (1, 2))
        self.assertEqual(list(map(type, fused.modules())), list(map(type, stock.modules())))

    def test_scripting_says_what_to_do(self):
        with self.assertRaisesRegex(RuntimeError, "unpatch_model first"):
            torch.jit.script(patched(self.torchvision_model()))


class OtherMasks(Layer):
    """`quirk` is what it does with no mask, or with a boolean one."""

    def __init__(self, quirk):
        super().__init__()
        self.quirk, self.path = quirk, UnscaledDropPath()

    def forward(self, x, mask=None):
        if mask is None:
            return compute(self, torch.softmax, x, None, self.quirk != "no mask")
        is_inverted = self.quirk == "boolean" and mask.dtype == torch.bool
        keep = (mask if mask.dtype == torch.bool else mask == 0)[:, 0, 0]
        return compute(self, torch.softmax, x, ~keep if is_inverted else keep, True)


class UnscaledDropPath(nn.Module):
    drop_prob = 0.0

    def forward(self, x):
        return x * (torch.rand(len(x), 1, 1) >= self.drop_prob)


class ComparisonTest(TorchTest):
    def register(self, calls, **changes):
        self.enterContext(mock.patch.object(OWN_LAYERS, "registered", []))
        register_family(entry(OtherMasks)._replace(calls=calls, **changes))

    @for_each(no_mask=("no mask", "without a mask"), boolean=("boolean", "true where visible"))
    def test_it_tries_every_kind_of_mask(self, case):
        self.register(Calls("mask"))
        self.assertRaisesRegex(FamilyMismatch, case[1], patch_model, OtherMasks(case[0]))

    def test_a_layer_of_additive_masks_keeps_booleans_to_itself(self):
        self.register(Calls("mask", "additive"))
        fused, x = patched(OtherMasks("boolean").to(DEVICE)), random_tensor(1, 5, WIDTH)
        report = explain(fused, x, torch.ones(1, 1, 1, 5, dtype=torch.bool, device=DEVICE))
        self.assertRegex(report[0].reason, "mask must be floating point")

    def test_a_drop_path_must_scale_what_it_keeps(self):
        self.register(Calls("mask"), mlp=MLP._replace(branch=Branch(drop_path="path")))
        layer, state = OtherMasks(""), torch.get_rng_state()
        self.assertRaisesRegex(FamilyMismatch, "path does not drop whole sequences", patch_model, layer)
        self.assertTrue(torch.equal(torch.get_rng_state(), state))


class Sdpa(Layer):
    """It lays masks of fewer than four axes out by itself, and takes rotary tables of any size."""

    def __init__(self):
        super().__init__()
        self.weights_drop = nn.Dropout(0.0)

    def attend(self, q, k, v, mask):
        return nn.functional.scaled_dot_product_attention(q, k, v, mask)

    def forward(self, x, mask=None, rope=None, **ignored):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if mask is not None and mask.dim() < 4:
            mask = mask[:, None] if mask.dim() == 3 else mask[:, None, None]
        if rope is not None:
            q, k = (rotated(one, *(table[: x.shape[1]].to(x) for table in rope)) for one in (q, k))
        x = x + self.drop(self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2)))
        return x + self.down(self.drop(self.act(self.up(self.norm2(x)))))


def rotated(heads, cos, sin):
    half = cos.shape[-1] // 2
    first, second, rest = heads.split([half, half, heads.shape[-1] - 2 * half], -1)
    return torch.cat([torch.cat([first, second], -1) * cos + torch.cat([-second, first], -1) * sin, rest], -1)


class Eager(Sdpa):
    def attend(self, q, k, v, mask):
        return self.weights_drop((q @ k.mT * q.shape[-1] ** -0.5).softmax(-1, torch.float32)).to(v) @ v


class UnusualLayerTest(TorchTest):
    def stock(self, kind=Sdpa, **changes):
        self.enterContext(mock.patch.object(OWN_LAYERS, "registered", []))
        register_family(entry(kind)._replace(**{"calls": Calls()} | changes))
        return randomized(kind()).to(DEVICE)

    def assert_falls_back(self, stock, reason, fused=None, **inputs):
        inputs["x"] = random_tensor(HEADS, HEADS, WIDTH)  # so that axes can be mistaken for each other
        with self.on_triton(["portable"] * 2) as calls:
            self.assertTrue(torch.equal((fused or patched(stock))(**inputs), stock(**inputs)))
        self.assertRegex(calls[0].reason, reason)

    def test_a_hook_on_the_dropout_of_the_weights(self):
        stock = self.stock(Eager, attention=ATTENTION._replace(weights_dropout="weights_drop"))
        stock.weights_drop.register_forward_hook(lambda _, __, weights: weights * 2)
        self.assert_falls_back(stock, "weights_drop has a hook")

    @for_each(two_axes=2, three_axes=3)
    def test_a_mask_that_the_layer_may_lay_out_by_itself(self, axes):
        stock = self.stock(calls=Calls("mask"))
        self.assert_falls_back(stock, "all four axes", mask=random_tensor(*[HEADS] * axes))

    def test_a_mask_that_forward_does_not_name(self):
        mask = random_tensor(HEADS, 1, 1, HEADS)
        self.assert_falls_back(self.stock(), "attention_mask is given", attention_mask=mask)

    def test_floats_in_place_of_a_boolean_mask(self):
        stock = self.stock(calls=Calls("mask", "visible"))
        self.assert_falls_back(stock, "boolean or integer", mask=random_tensor(HEADS, HEADS))

    @for_each(
        long=lambda tables: tuple(table.repeat(2, 1) for table in tables),
        narrow=lambda tables: tuple(table[:, ::2] for table in tables),
        stacked=torch.stack,
        for_each_head=lambda tables: tuple(torch.stack([table, -table, table]) for table in tables),
        missing=lambda tables: None,
    )
    def test_rotary_tables_that_are(self, change):
        stock, angles = self.stock(rotary="rope"), random_tensor(HEADS, WIDTH // HEADS // 2).repeat(1, 2)
        fused, tables = patched(stock), (angles.cos(), angles.sin())
        self.assert_matches_stock(stock, {"x": random_tensor(2, HEADS, WIDTH), "rope": tables}, fused=fused)
        self.assert_falls_back(stock, "^rope ", fused, rope=change(tables))

    def test_compile_with_a_mask_and_rotary_tables(self):
        stock, angles = self.stock(rotary="rope", calls=Calls("mask")), random_tensor(5, 4).repeat(1, 2)
        inputs = random_tensor(2, 5, WIDTH), random_tensor(2, 1, 5, 5), (angles.cos(), angles.sin())
        self.addCleanup(torch.compiler.reset)
        with self.on_triton():
            found = torch.compile(patched(stock), fullgraph=True, dynamic=True, backend="aot_eager")(*inputs)
        torch.testing.assert_close(found, stock(*inputs))

    def test_patching_on_the_meta_device(self):
        stock = self.stock()
        with torch.device("meta"):
            fused = Sdpa()
            self.assertEqual(patch_model(fused), 1)
        fused.load_state_dict(stock.state_dict(), assign=True)
        self.assert_matches_stock(stock, {"x": random_tensor(2, 5, WIDTH)}, fused=fused)
