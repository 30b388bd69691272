"""Sampling, pseudo-labelling, optimization and cross-validation."""
