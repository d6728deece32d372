"""The docs' Paddle examples run."""

import unittest

from tests.support.environment import for_each, snippets


class SnippetTest(unittest.TestCase):
    @for_each(**{name: f"docs/{name}.md" for name in ("paddle", "cross_entropy", "ada_norm", "mhc")})
    def test_snippets_run(self, page):
        self.assertTrue(snippets(page, "paddle"))
        for snippet in snippets(page, "paddle"):
            exec(snippet, {})
