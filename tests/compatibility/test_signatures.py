"""The released names and arguments still work, and the version stands in one place."""

import importlib
import json
import tomllib
import unittest
from unittest import mock

import fusedlayers
from tests.compatibility.signatures import RELEASED, broken, keeps, parameters
from tests.support.environment import ROOT, for_each, require


def released(package):
    return json.loads((RELEASED / f"{package}.json").read_text())


class SignatureTest(unittest.TestCase):
    maxDiff = None

    def test_the_core(self):
        self.assertEqual(broken(released("fusedlayers")), [])

    @for_each(torch="torch", paddle="paddle")
    def test_the_adapter_for(self, framework):
        require(framework)
        self.assertEqual(broken(released(f"fusedlayers_{framework}")), [])

    def test_only_keyword_only_additions_with_defaults_are_allowed(self):
        old = parameters(lambda a, b=1, *, c=2: None)
        self.assertTrue(keeps(old, parameters(lambda a, b=1, *, new=0, c=2: None)))
        changes = {
            "renamed": lambda x, b=1, *, c=2: None,
            "removed": lambda a, b=1: None,
            "another default": lambda a, b=0, *, c=2: None,
            "another keyword default": lambda a, b=1, *, c=0: None,
            "no longer positional": lambda a, *, b=1, c=2: None,
            "no longer a keyword": lambda a, /, b=1, *, c=2: None,
            "a positional addition": lambda a, b=1, new=0, *, c=2: None,
            "a required addition": lambda a, b=1, *, c=2, new: None,
        }
        self.assertEqual([name for name, new in changes.items() if keeps(old, parameters(new))], [])

    def test_a_lost_name_is_reported(self):
        with mock.patch.dict(vars(fusedlayers)):
            del fusedlayers.trace
            (problem,) = broken(released("fusedlayers"))
        self.assertIn("fusedlayers:trace is gone", problem)


class VersionTest(unittest.TestCase):
    def test_the_distribution_takes_it_from_the_package(self):
        settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
        self.assertNotIn("version", settings["project"])
        self.assertEqual(
            settings["tool"]["setuptools"]["dynamic"]["version"], {"attr": "fusedlayers.__version__"}
        )
        self.assertRegex(fusedlayers.__version__, r"^\d+\.\d+\.\d+")

    def test_each_adapter_has_it_with_or_without_its_framework(self):
        for adapter in ("fusedlayers_torch", "fusedlayers_paddle"):
            self.assertEqual(importlib.import_module(adapter).__version__, fusedlayers.__version__)
