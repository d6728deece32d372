"""Reads an encoder's modules into one description, and runs that description."""
