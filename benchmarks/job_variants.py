"""The ways of running a job's step, and the check that each must pass before it is timed."""

import contextlib
import copy
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from benchmarks.jobs import IGNORED, Batch, Batches, Job, stock_model
from fusedlayers import trace
from fusedlayers_torch import patch_model

FUSED, FUSED_COMPILED = OUR_VARIANTS = ("fused", "fused-compiled")
GRAPHED, COMPILED, EAGER = PEERS = ("graphed", "compiled", "eager")
VARIANTS = (FUSED, *PEERS, FUSED_COMPILED)
_PIECE = 8  # rows


class Options(NamedTuple):
    device: str = "cuda"
    seconds: float = 0.5  # of a timed window, and of the warm-up before it
    profile: bool = False
    compile_threads: int = 1


def _classify(model: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
    out = model(**batch)
    return out.loss, (out.logits if batch["labels"].dim() == 1 else out.loss[None]).detach()


def _embed(model: nn.Module, batch: Batch) -> Tensor:
    if "attention_mask" not in batch:
        return model(**batch).last_hidden_state.mean(1)
    mask = batch["attention_mask"][..., None]
    return (model(**batch).last_hidden_state * mask).sum(1) / mask.sum(1)


def _compiled(forward: Callable, job: Job, variant: str, options: Options) -> Callable:
    import torch._inductor.config

    torch._inductor.config.compile_threads = options.compile_threads
    torch._dynamo.config.recompile_limit = 64  # past it, the model would run eagerly
    dynamic = job.is_text and variant != GRAPHED
    if options.device == "cpu":
        return torch.compile(forward, dynamic=dynamic, backend="aot_eager")
    return torch.compile(forward, dynamic=dynamic, mode="reduce-overhead" if variant == GRAPHED else None)


class JobVariant:
    """One variant of a job. It sets process-wide options of torch, and so needs a process of its own."""

    def __init__(self, job: Job, variant: str, options: Options) -> None:
        self.job, self.variant, self.options = job, variant, options
        self.model = stock_model(job, options.device)
        self.batches = Batches(job, options.device, to_cap=variant == GRAPHED)
        self.forward: Callable = functools.partial(_classify if job.training else _embed, self.model)
        if job.training:
            trained = [parameter for parameter in self.model.parameters() if parameter.requires_grad]
            self.optimizer = torch.optim.AdamW(trained, lr=2e-5, fused=True)

    def convert(self) -> None:
        """Turn the stock model into the variant."""
        if self.variant in OUR_VARIANTS:
            patch_model(self.model, skip_padding=True, fused_loss=self.job.is_masked_lm)
        elif self.job.is_text and self.variant != GRAPHED:
            torch.backends.cuda.enable_cudnn_sdp(False)  # it would make a plan for each new shape
        if self.variant not in (FUSED, EAGER):
            forward = _classify if self.job.training else _embed
            self.forward = functools.partial(
                _compiled(forward, self.job, self.variant, self.options), self.model
            )

    def _run(self, batch: Batch) -> Tensor:
        if self.variant == GRAPHED:
            torch.compiler.cudagraph_mark_step_begin()
        if not self.job.training:
            with torch.inference_mode():
                return self.forward(batch)
        with torch.autocast(self.options.device, torch.bfloat16):
            loss, logits = self.forward(batch)
        loss.backward()
        return logits

    def step(self, batch: Batch) -> Tensor:
        out = self._run(batch)
        if self.job.training:
            self.optimizer.step()
            self.optimizer.zero_grad()
        return out

    def convert_and_check(self) -> list[str]:
        """Convert, raise if the results are wrong, and return the back ends that ran, where that is known.

        The output and each layer's gradients must be about as near those of fp32 without dropout as the stock
        model's are. Dropout stays on, so that the code that is checked is the code that is timed.
        """
        batch = self.batches.for_checking()
        expected = self._in_pieces(copy.deepcopy(self.model).float().eval(), batch, autocast=False)
        allowed = _errors(self._in_pieces(self.model, batch, autocast=self.job.training), expected)
        torch.cuda.empty_cache()  # the other processes need the memory while this one compiles
        self.convert()
        with contextlib.ExitStack() as stack:
            calls = stack.enter_context(trace()) if self.variant == FUSED else []
            errors = _errors(_parts(self.model, self._run(batch)), expected)
        slack = 1e-2 if self.job.training else 2e-3  # about two roundings in bf16 or fp16
        for part, error in errors.items():
            if not error <= 2 * allowed[part] + slack:
                raise RuntimeError(f"the error in {part} is {error:.2g}, and stock's is {allowed[part]:.2g}")
        return sorted({call.backend for call in calls})

    def _in_pieces(self, model: nn.Module, batch: Batch, *, autocast: bool) -> dict[str, Tensor]:
        """A stock model's results. All processes need them at once, and whole batches would fill the GPU."""
        outputs = []
        for tensors in zip(*(tensor.split(_PIECE) for tensor in batch.values()), strict=True):
            piece = dict(zip(batch, tensors, strict=True))
            if self.job.training:
                with torch.autocast(self.options.device, torch.bfloat16, autocast):
                    loss, out = _classify(model, piece)
                share = (piece["labels"] != IGNORED).sum() / (batch["labels"] != IGNORED).sum()
                (loss * share).backward()
                out = out * share if self.job.is_masked_lm else out  # whose output is the loss
            else:
                with torch.no_grad():
                    out = _embed(model, piece)
            outputs.append(out)
        return _parts(model, torch.stack(outputs).sum(0) if self.job.is_masked_lm else torch.cat(outputs))


def _errors(found: dict[str, Tensor], expected: dict[str, Tensor]) -> dict[str, float]:
    if missing := expected.keys() - found.keys():
        raise RuntimeError(f"{min(missing)} are missing")
    return {part: float((found[part] - exact).norm() / exact.norm()) for part, exact in expected.items()}


def _parts(model: nn.Module, out: Tensor) -> dict[str, Tensor]:
    """Takes the gradients, and joins them by layer: a small tensor's error varies too much with dropout."""
    groups = {"the output": [out]}
    for name, parameter in model.named_parameters():
        if parameter.grad is not None:
            owner = re.search(r"layers?\.\d+|embeddings", name)
            part = f"the gradients of {owner[0] if owner else 'the head'}"
            groups.setdefault(part, []).append(parameter.grad)
    model.zero_grad()
    return {part: torch.cat([tensor.flatten() for tensor in group]).float() for part, group in groups.items()}
