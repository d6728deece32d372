"""Launches kernels, graphs and BLAS on an NVIDIA GPU from plain addresses, at little cost to the host."""
