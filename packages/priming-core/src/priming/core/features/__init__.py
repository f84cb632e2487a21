"""Frozen encoders, and the scales of their branches."""
