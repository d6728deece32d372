"""Attention in Gluon, for Hopper. Triton's interpreter cannot run these kernels."""
