"""The five gates of an embedding model: a patched 16-bit model against the stock one in fp32 on the CPU."""

import copy

import torch
import torch.nn.functional as F
import transformers

from tests.huggingface.support import MINILM, HuggingFaceTest, config_class, stock_model
from tests.huggingface.texts import PASSAGES, documents_and_queries
from tests.pytorch.support import DEVICE, patched
from tests.support.accuracy import assert_accurate
from tests.support.environment import DTYPES, for_each, needs_gpu
from tests.support.seeds import shifted

SHAPES = ((128, 32), (256, 32), (512, 3), (768, 3), (1024, 8))  # (length, batch)


def each_shape(longest):
    return for_each(**{f"{length}x{batch}": (length, batch) for length, batch in SHAPES if length <= longest})


def minilm():
    return transformers.AutoModel.from_pretrained(MINILM, dtype=torch.float32).eval()


def random_gte_base():
    """The published multilingual model's shape and rotary settings, with a smaller vocabulary."""
    rope = {"rope_type": "linear", "rope_theta": 20000.0 * 8, "factor": 8 ** (2 / 64)}
    sizes = {
        "hidden_size": 768,
        "num_attention_heads": 12,
        "num_hidden_layers": 12,
        "intermediate_size": 3072,
    }
    config = config_class("Gte")(
        vocab_size=30528, max_position_embeddings=8192, rope_parameters=rope, **sizes
    )
    torch.manual_seed(shifted(0))
    with torch.device(DEVICE):
        model = transformers.GteModel(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:  # norms and biases start as constants
            parameter.data += 0.05 * torch.randn_like(parameter)
    return model.cpu().eval()


def with_parameters_in(model, dtype):
    """As `from_pretrained(dtype=...)` loads it: rotary frequencies stay fp32."""
    model = copy.deepcopy(model).to(DEVICE)
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def hidden_states(model, tokens):
    """Zero at padding."""
    tokens = {name: tokens[name].to(model.device) for name in ("input_ids", "attention_mask")}
    with torch.no_grad():
        return (model(**tokens).last_hidden_state.double() * tokens["attention_mask"][..., None]).cpu()


def embed(model, tokens):
    return F.normalize(hidden_states(model, tokens).sum(1), dim=1)  # the direction of the mean


def embed_one_by_one(model, tokens):
    """Spares the CPU reference the padding."""
    ids, mask = tokens["input_ids"], tokens["attention_mask"]
    rows = [
        {"input_ids": ids[None, row, :length], "attention_mask": mask[None, row, :length]}
        for row, length in enumerate(mask.sum(1).tolist())
    ]
    return torch.cat([embed(model, row) for row in rows])


class EmbeddingGateTest(HuggingFaceTest):
    def assert_gates_hold(self, reference, length, batch, dtype):
        tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)

        def tokenize(texts, padding="max_length"):
            return tokenizer(texts, padding=padding, truncation=True, max_length=length, return_tensors="pt")

        texts, questions = documents_and_queries(tokenizer, length, batch)
        documents, queries = tokenize(texts), tokenize(questions, "longest")
        self.assertEqual(documents["attention_mask"].sum(1).max(), length)
        true_documents, true_queries = (embed_one_by_one(reference, part) for part in (documents, queries))
        true_choices = (true_queries @ true_documents.T).argmax(1)

        def score(embedded_documents, embedded_queries):
            cosines = (embedded_documents * true_documents).sum(1)
            agreed = (embedded_queries @ embedded_documents.T).argmax(1) == true_choices
            return cosines.mean().item(), cosines.min().item(), agreed.sum().item()

        stock = with_parameters_in(reference, getattr(torch, dtype))
        stock_mean, stock_worst, stock_agreed = score(embed(stock, documents), embed(stock, queries))
        stock_states, exact_states = (
            {"hidden states": hidden_states(model, documents).numpy()}
            for model in (stock, with_parameters_in(stock, torch.float64))
        )
        kept = batch // 2
        others = tokenize([texts[row] if row == kept else PASSAGES[-1 - row] for row in range(batch)])

        for skip_padding in (True, False):
            with self.subTest(skip_padding=skip_padding):
                fused = patched(stock, skip_padding=skip_padding)
                with self.on_triton() as calls:
                    states = hidden_states(fused, documents)
                with self.on_triton():
                    embedded_queries, among_others = embed(fused, queries), hidden_states(fused, others)
                mean, worst, agreed = score(F.normalize(states.sum(1), dim=1), embedded_queries)
                print(
                    f"{type(stock).__name__} {length}x{batch} {skip_padding=}: mean cosine {mean:.6f} "
                    f"(stock {stock_mean:.6f}), worst {worst:.6f} ({stock_worst:.6f}), "
                    f"top-1 {agreed} ({stock_agreed}) of {batch}"
                )
                self.assertGreaterEqual(mean, min(0.9999, stock_mean))
                self.assertGreaterEqual(worst, stock_worst - 1e-3)
                self.assertGreaterEqual(agreed, stock_agreed)
                self.assertTrue(torch.equal(among_others[kept], states[kept]), "the other texts left a mark")
                self.assertEqual(
                    [call.op for call in calls], ["attention", "mlp"] * stock.config.num_hidden_layers
                )
                assert_accurate({"hidden states": states.numpy()}, stock_states, exact_states, dtype)

    @for_each(Bert="Bert", Gte="Gte")
    def test_tiny(self, family):
        self.assert_gates_hold(stock_model(family, vocab_size=30522).cpu().eval(), 24, 3, DTYPES[-1])

    @each_shape(512)
    @needs_gpu
    def test_minilm(self, shape):
        self.assert_gates_hold(minilm(), *shape, "bfloat16")

    @each_shape(1024)
    @needs_gpu
    def test_gte_base(self, shape):
        self.assert_gates_hold(random_gte_base(), *shape, "bfloat16")
