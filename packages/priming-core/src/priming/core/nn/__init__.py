"""Layers that the generators share."""
