"""The benchmark of whole jobs: its batches, its check, its processes and its report."""

import itertools
import json
import os
import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import torch

from benchmarks import cold_start, job_report, job_variants, jobs, profiling, publish, report, texts, workers
from tests.support.environment import for_each, installed, run_python

needs_transformers = unittest.skipUnless(installed("transformers"), "needs transformers")


def sound():
    yield {}
    yield {"ms": 1}


def raises_late():
    yield from sound()
    raise ValueError("too late")


def dies():
    os._exit(3)


def hangs():
    time.sleep(600)


class BatchesTest(unittest.TestCase):
    @for_each(tuning=jobs.SHORT, embedding=jobs.MINILM)
    def test_the_graphed_peer_gets_the_same_texts_in(self, job):
        ours, graphed = (next(jobs.Batches(job, "cpu", to_cap=to_cap).rounds(0)) for to_cap in (False, True))
        for batch, padded in zip(ours, graphed, strict=True):
            length = batch["input_ids"].shape[1]
            self.assertEqual(length, padded["attention_mask"].sum(1).max())
            self.assertEqual(padded["input_ids"].shape, (job.batch, job.cap))
            self.assertTrue(torch.equal(batch["input_ids"], padded["input_ids"][:, :length]))
        lengths = torch.cat([batch["attention_mask"].sum(1) for batch in ours])
        self.assertEqual(lengths.median(), job.median)

    def test_no_batch_comes_twice(self):
        rounds = jobs.Batches(jobs.SHORT, "cpu").rounds(0)
        masks = [batch["attention_mask"] for _ in range(3) for batch in next(rounds)]
        self.assertEqual(len({tuple(mask.sum(1).tolist()) for mask in masks}), len(masks))

    @for_each(**{job.label.replace("-", "_"): job for job in jobs.JOBS if job.is_text})
    def test_a_cold_start_cuts_all_tensors_alike_in(self, job):
        batches = list(itertools.islice(cold_start.changing_batches(jobs.Batches(job.tiny(), "cpu")), 100))
        self.assertGreater(len({len(batch["input_ids"]) for batch in batches}), 1)
        for batch in batches:
            self.assertTrue(batch["attention_mask"][:, -1].any())
            for tensor in batch.values():
                self.assertEqual(tensor.shape, batch["input_ids"].shape[: tensor.dim()])

    @needs_transformers
    def test_texts_have_the_job_s_lengths(self):
        tokenizer = texts.tokenizer(jobs.SHORT)
        tokens = tokenizer(texts.texts(jobs.SHORT, 50, seed=1))["input_ids"]
        lengths = jobs.draw_lengths(jobs.SHORT, 50, torch.Generator().manual_seed(1))
        self.assertEqual(list(map(len, tokens)), lengths.tolist())
        self.assertFalse(any(tokenizer.unk_token_id in text for text in tokens))


@needs_transformers
class CheckTest(unittest.TestCase):
    def assert_refused(self, job, spoil, message):
        run = job_variants.JobVariant(job.tiny(), job_variants.FUSED, job_variants.Options("cpu"))
        with mock.patch.object(job_variants, "patch_model", lambda model, **_: spoil(model)):
            self.assertRaisesRegex(RuntimeError, message, run.convert_and_check)

    @for_each(**{job.label.replace("-", "_"): job for job in jobs.JOBS if job.model or job.lora_rank})
    def test_the_fused_variant_passes(self, job):
        run = job_variants.JobVariant(job.tiny(), job_variants.FUSED, job_variants.Options("cpu"))
        self.assertEqual(run.convert_and_check(), ["portable"])

    def test_a_wrong_output(self):
        self.assert_refused(jobs.MINILM, lambda model: model.encoder.layer.pop(0), "error in the output")

    def test_a_wrong_gradient(self):
        def spoil(model):
            model.bert.encoder.layer[0].attention.output.dense.weight.register_hook(torch.neg)

        self.assert_refused(jobs.SHORT, spoil, "error in the gradients of layer.0")

    def test_a_missing_gradient(self):
        self.assert_refused(jobs.SHORT, lambda model: model.bert.embeddings.requires_grad_(False), "missing")


class ProcessesTest(unittest.TestCase):
    def figures(self, works, deadline):
        found = {work.__name__: {} for work in works}
        for task, figures in workers.run([workers.Task(w.__name__, "", w) for w in works], 2, deadline):
            found[task.name] |= figures
        return found

    def test_a_failure_costs_only_its_own_figures(self):
        found = self.figures([dies, raises_late, sound], 120)
        self.assertEqual(found["dies"], {"error": "its process ended with code 3"})
        self.assertEqual(
            (found["raises_late"]["ms"], found["raises_late"]["error"]), (1, "ValueError: too late")
        )
        self.assertEqual(found["sound"].keys(), {"prepared_seconds", "ms"})

    def test_the_deadline(self):
        self.assertEqual(self.figures([hangs], 0.5), {"hangs": {"error": "it missed its deadline"}})

    @needs_transformers
    def test_the_command(self):
        with tempfile.TemporaryDirectory() as folder:
            words = ["job", "MiniLM", "--tiny", "--variants", "fused,eager", "--profile", "--output", folder]
            result = run_python("-m", "benchmarks", *words)
            self.assertEqual(result.returncode, 0, result.stderr)
            variants = json.loads(Path(folder, "results.json").read_text())["models"]["job MiniLM embedding"]
            self.assertIn("host function", Path(folder, "profile.txt").read_text())
        self.assertEqual({name for name in variants if variants[name]["ms"] > 0}, {"fused", "eager"})
        self.assertIn("MiniLM-L6 embedding", result.stdout)

    def test_a_cell_of_the_first_release_selects_its_job(self):
        with tempfile.TemporaryDirectory() as folder:
            words = ["BERT-varying", "--tiny", "--variants", "eager", "--output", folder]
            result = run_python("-m", "benchmarks", *words)
        self.assertIn("BERT-base tuning, long texts", result.stdout, result.stderr)


class ReportTest(unittest.TestCase):
    def test_a_ratio_needs_a_peer_that_ran_as_a_graph(self):
        job = {"fused": {"ms": 2}, "eager": {"ms": 20}, "compiled": {"ms": 3}}
        self.assertIsNone(job_report.ratio(job))
        self.assertIsNone(job_report.ratio(job | {"graphed": {"ms": 4, "graph_skips": 1}}))
        self.assertEqual(job_report.ratio(job | {"graphed": {"ms": 4}}), (1.5, "compiled"))

    def test_a_failure_is_shown(self):
        job = {"fused": {"ms": 2}, "graphed": {"error": "out of memory"}}
        tables = report.tables({"models": {"job ViT tuning": job}, "cells": []})
        self.assertIn("job ViT tuning, graphed failed: out of memory", tables)

    def test_kernels_that_overlap_count_once(self):
        spans = [(0, 4), (1, 2), (3, 5), (8, 9)]
        kernels = [profiling.Kernel(start * 10**6, end * 10**6, "") for start, end in spans]
        self.assertEqual(profiling.busy_milliseconds(kernels), 6)

    def test_a_published_ratio_comes_from_one_run(self):
        machine = {"card": "H200", "torch": "2.11", "triton": "3.6", "cells": []}
        first = machine | {"models": {"a": {"fused": {}, "graphed": {}}, "b": {"fused": {}}}}
        second = machine | {"models": {"a": {"fused": {}}}}
        self.assertEqual(publish.joined([first, second])["models"], {"a": {"fused": {}}, "b": {"fused": {}}})
        self.assertRaisesRegex(ValueError, "card", publish.joined, [first, second | {"card": "H100"}])

    def test_jobs_and_cells_may_come_from_two_cards(self):
        first = {
            "card": "H200",
            "torch": "2.11",
            "triton": "3.6",
            "models": {"a": {}},
            "cells": [{"cell": "c"}],
        }
        both = publish.joined([first, first | {"card": "H100", "cells": []}])
        self.assertEqual((both["job_card"], both["card"]), ("H100", "H200"))
        self.assertEqual(publish.joined([both]), both)
