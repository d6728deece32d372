"""Ops: options, input checks, and forward and backward as sequences of kernel calls."""
