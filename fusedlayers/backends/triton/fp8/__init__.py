"""Kernels that make E4M3 operands, and the launchers of their products."""
