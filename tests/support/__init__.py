"""Helpers that the suites of both frameworks share."""
