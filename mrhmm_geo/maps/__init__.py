"""Readers and writers of maps, and of the vector files that are derived from them."""
