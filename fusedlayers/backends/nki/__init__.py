"""Kernels for AWS Trainium."""
