"""Several blocks of an encoder as one op."""
