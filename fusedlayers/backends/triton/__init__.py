"""Triton kernels, each beside its launcher. `backend` is what ops see of them."""
