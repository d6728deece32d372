"""A small tagging task, and the rule for following the stock model's loss curve on it."""

import copy

import numpy as np
import torch

from tests.pytorch.support import DEVICE, patched
from tests.support.seeds import rng


def tagging_batches(steps, batch=4, length=13):
    """Each token's tag is its id modulo 4, but one tag in ten is noise, so the loss cannot reach zero."""
    generator = rng(5)
    for _ in range(steps):
        ids = generator.integers(3, 15, (batch, length))
        visible = np.arange(length) < generator.integers(4, length + 1, (batch, 1))
        tags = np.where(generator.random(ids.shape) < 0.1, generator.integers(0, 4, ids.shape), ids % 4)
        columns = {"input_ids": ids, "attention_mask": visible * 1, "labels": np.where(visible, tags, -100)}
        yield {name: torch.from_numpy(values) for name, values in columns.items()}


def loss_curve(model, steps, rate, autocast):
    optimizer, losses = torch.optim.AdamW(model.parameters(), rate), []
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)
    for batch in tagging_batches(steps):
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
            loss = model(**{name: value.to(DEVICE) for name, value in batch.items()}).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    return np.array(losses)


def assert_follows_stock(test, stock, layers, steps, autocast):
    """The last tenth's mean loss is within 2% of stock's, or within stock's own gap from bf16 to fp32."""
    # In bf16, a change of 1e-4 in the stock weights moves the end by up to 3.5% at 1e-2, and 0.14% at 3e-3.
    rate = 3e-3 if autocast else 1e-2
    with test.on_triton(["triton"] * 2 * layers * steps):
        ours = loss_curve(patched(stock, skip_padding=True), steps, rate, autocast)
    theirs, in_fp32 = (
        loss_curve(copy.deepcopy(stock), steps, rate, setting) for setting in (autocast, False)
    )
    end, stock_end, fp32_end = (curve[-steps // 10 :].mean() for curve in (ours, theirs, in_fp32))
    test.assertLess(stock_end, theirs[0] / 2)
    test.assertLessEqual(abs(end - stock_end), max(0.02 * stock_end, abs(stock_end - fp32_end)))
