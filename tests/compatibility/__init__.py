"""What users of commit 2b44be0 rely on: its public signatures, and the modules that it pickled.

The files in `released/` are records of that commit. When a test here fails, mend the library, not the record.
"""
