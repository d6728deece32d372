"""paddle2onnx's file runs in ONNX Runtime at other sizes."""

import tempfile

import paddle
from paddle import nn
from paddle.static import InputSpec

from tests.paddlepaddle.support import (
    SMALL,
    PaddleTest,
    keep_mask,
    patched,
    random_tensor,
    randomized,
    stock_layer,
)
from tests.support.environment import for_each, require


class OnnxTest(PaddleTest):
    @for_each(boolean_mask="bool", integer_mask="int64", float_mask="float32")
    def test_skip_padding_with_dynamic_shapes_and_a(self, dtype):
        require("paddle2onnx")
        require("onnxruntime")
        import onnxruntime
        import paddle2onnx

        stock = randomized(nn.TransformerEncoder(stock_layer(), 2, nn.LayerNorm(SMALL.width)))
        specs = [
            InputSpec([None, None, SMALL.width], name="src"),
            InputSpec([None, 1, 1, None], dtype, "mask"),
        ]
        with tempfile.TemporaryDirectory() as folder:
            paddle.jit.save(patched(stock, skip_padding=True), f"{folder}/model", specs)
            files = [f"{folder}/model.{suffix}" for suffix in ("json", "pdiparams", "onnx")]
            paddle2onnx.export(*files, opset_version=17, optimize_tool="None", verbose=False)
            session = onnxruntime.InferenceSession(files[-1])
        for lengths in ((5, 3, 4), (9, 2)):
            src, keep = (
                random_tensor(len(lengths), max(lengths), SMALL.width),
                keep_mask(lengths).astype(dtype),
            )
            mask = (keep - 1) * 1e4 if dtype == "float32" else keep
            (found,) = session.run(None, {"src": src.numpy(), "mask": mask.numpy()})
            expected = stock(src, mask) * keep[:, 0, 0, :, None].astype("float32")
            self.assert_close({"output": found}, {"output": expected.numpy()})
