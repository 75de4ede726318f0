"""Noise for differential privacy, and masks for secure aggregation."""
