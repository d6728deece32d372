"""Device code, in the subset of Python that NKI's parser accepts.

That subset has no `is` (hence `== None`), comprehensions, `enumerate` or `zip`. It all runs at compile
time: loops unroll, and only the `nisa` calls reach the device.
"""
