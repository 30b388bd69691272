"""Radiometric normalization and anomaly detection."""
