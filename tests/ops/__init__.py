"""Suites for the stand-alone ops, written once and run for each framework and back end."""
