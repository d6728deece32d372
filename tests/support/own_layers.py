"""A user's own layer, its entry and their tests, written once for both frameworks."""

import pickle
from unittest import mock

import numpy as np

from fusedlayers import Attention, Calls, Family, FamilyMismatch, Mlp
from tests.support.environment import for_each

WIDTH, HEADS = 24, 3

ATTENTION = Attention(
    module="",
    head_size="",
    heads="heads",
    weights_dropout="",
    projections=("qkv",),
    out="out",
    dropout="drop",
    norm="norm1",
)
MLP = Mlp(projections=("up",), activation="act", out="down", dropout="", inner_dropout="drop", norm="norm2")

# Each wrong entry, with what the refusal has to say.
MISTAKES = {
    "scale": ({"attention": ATTENTION._replace(scale=lambda _: 1.0)}, "the attention block differs"),
    "activation": ({"mlp": MLP._replace(fixed_activation="gelu_tanh")}, "the MLP block differs"),
    "norm_order": ({"norm_first": False}, "the norms or the residuals"),
    "path": ({"mlp": MLP._replace(out="missing")}, "in the MLP block, missing is not a module"),
    "shared_norm": ({"mlp": MLP._replace(norm="norm1")}, "in the MLP block, norm1.weight is used twice"),
    "misspelt_heads": ({"attention": ATTENTION._replace(heads="hd")}, ".*; attention.heads names 'hd'"),
    "misspelt_dropout": (
        {"attention": ATTENTION._replace(weights_dropout="drp")},
        "in training, .*; attention.weights_dropout names 'drp'",
    ),
    "mask_form": ({"calls": Calls("keep", "padding")}, "the attention block differs"),
    "dropout_place": (
        {"mlp": MLP._replace(dropout="drop", inner_dropout="")},
        "with drop at a rate of 1, the MLP block differs",
    ),
    "unnamed_dropout": (
        {"attention": ATTENTION._replace(dropout=""), "mlp": MLP._replace(inner_dropout="")},
        "in training, the attention block differs",
    ),
}


def entry(layer_class):
    return Family.of(layer_class, ATTENTION, MLP, norm_first=True, calls=Calls("keep", "visible"))


def build(layer, nn, rate):
    layer.heads, layer.drop, layer.act = HEADS, nn.Dropout(rate), nn.GELU()
    layer.norm1, layer.qkv, layer.out = (
        nn.LayerNorm(WIDTH),
        nn.Linear(WIDTH, 3 * WIDTH),
        nn.Linear(WIDTH, WIDTH),
    )
    layer.norm2, layer.up, layer.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 40), nn.Linear(40, WIDTH)


def compute(layer, softmax, x, keep, keeps_sign):
    qkv = getattr(layer, "quirk_of_qkv", lambda qkv: qkv)(layer.qkv(layer.norm1(x)))
    q, k, v = qkv.reshape([*x.shape[:2], 3 * HEADS, -1]).swapaxes(1, 2).chunk(3, 1)
    scores = q @ k.swapaxes(2, 3) * getattr(layer, "scaling", (WIDTH // HEADS) ** -0.5)
    scores = scores if keep is None else scores + (keep.to(x.dtype)[:, None, None] - 1) * 1e9
    x = x + layer.drop(layer.out((softmax(scores, -1) @ v).swapaxes(1, 2).flatten(2)))
    return (x + layer.down(layer.drop(layer.act(layer.up(layer.norm2(x)))))) * (1 if keeps_sign else -1)


class RegisteredSuite:
    """A subclass gives `library`, its test `support`, `nn`, `no_grad`, `Layer`, `stock()` and `inputs()`."""

    def setUp(self):
        self.enterContext(mock.patch.object(self.library.own_layers.OWN_LAYERS, "registered", []))
        self.library.register_family(entry(self.Layer))

    def test_outputs_and_gradients(self):
        self.assert_matches_stock(self.stock(), self.inputs(), expected=["triton"] * 2)

    def test_skip_padding_and_pickling(self):
        stock, inputs = self.stock(), self.inputs()
        fused = pickle.loads(pickle.dumps(self.support.patched(stock, skip_padding=True)))
        with self.on_triton():
            found = self.support.results(fused, inputs)
        expected = self.support.results(
            stock, inputs, lambda x, keep: stock(x, keep) * keep[..., None].to(x.dtype)
        )
        for name, values in expected.items():
            np.testing.assert_allclose(found[name], values, 1e-4, 1e-4, err_msg=name)
        self.assertEqual(self.library.unpatch_model(fused), 1)
        self.assertIs(type(fused), self.Layer)

    def test_an_argument_that_the_entry_does_not_know_runs_its_own_code(self):
        stock, inputs = self.stock(), self.inputs() | {"keeps_sign": False}
        fused = self.support.patched(stock)
        self.assertEqual(
            {call.reason for call in self.library.explain(fused, **inputs)}, {"keeps_sign is given"}
        )
        self.assertTrue((fused(**inputs) == stock(**inputs)).all())

    @for_each(**MISTAKES)
    def test_a_wrong_entry_is_refused_and_nothing_changes(self, mistake):
        changes, message = mistake
        self.library.register_family(entry(self.Layer)._replace(**changes))
        model = self.nn.Sequential(self.Layer(0.1), self.nn.TransformerEncoderLayer(WIDTH, 2, 8))
        classes = list(map(type, model.children()))
        with self.assertRaisesRegex(FamilyMismatch, f"entry for Layer does not match its code: {message}"):
            self.library.patch_model(model)
        self.assertEqual(list(map(type, model.children())), classes)

    @for_each(
        detached=(lambda qkv: (qkv + qkv.detach()) / 2, "in the gradients, the attention block differs"),
        clamped=(lambda qkv: qkv.clip(-8, 8), "with large values, the attention block differs"),
    )
    def test_what_small_outputs_do_not_show_is_refused(self, case):
        layer = self.Layer()
        layer.quirk_of_qkv = case[0]
        with self.no_grad(), self.assertRaisesRegex(FamilyMismatch, case[1]):
            self.library.patch_model(layer)

    def test_a_learned_scale_gets_its_gradient(self):
        stock = self.stock()
        stock.scaling = self.nn.Parameter(self.support.random_tensor(1))
        self.assert_matches_stock(stock, self.inputs(), expected=["portable"] * 2)

    def test_a_malformed_entry_is_named(self):
        family = entry(self.Layer)
        for wrong, message in (
            (self.Layer, "family must be a fusedlayers.Family"),
            (family._replace(calls="keep"), "family.calls must be a fusedlayers.Calls"),
            (family._replace(attention=ATTENTION._replace(heads=4)), "family.attention.heads must be a str"),
            (
                family._replace(attention=ATTENTION._replace(scale=0.25)),
                "attention.scale must be a str or a Call",
            ),
            (family._replace(mlp=MLP._replace(dropout=0.1)), "family.mlp.dropout must be a str, not float"),
            (family._replace(mlp=MLP._replace(activation=abs)), "family.mlp.activation must be a str"),
            (family._replace(mlp=MLP._replace(projections=(1,))), r"mlp.projections\[0\] must be a str"),
            (family._replace(mlp=family.attention), "family.mlp must be a fusedlayers.Mlp"),
            (
                family._replace(mlp=family.mlp._replace(projections="up")),
                "family.mlp.projections must be a tuple",
            ),
            (
                family._replace(calls=family.calls._replace(mask_form="bool")),
                "family.calls.mask_form must be one of",
            ),
        ):
            self.assertRaisesRegex((TypeError, ValueError), message, self.library.register_family, wrong)
        self.assertRaisesRegex(TypeError, "layer_class must be a class", entry, self.Layer())
