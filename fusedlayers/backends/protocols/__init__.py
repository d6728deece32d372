"""What an op may ask of a back end: a Protocol for each kernel family, and the records that it takes.

A launcher adds launches to a plan and never sees a tensor. In the encoder's families the batch size, the
length and the row count may be symbolic (`runtime/sizes.py`), so they never go into a kernel's constants.
"""
