"""Scoring generated samples against real ones."""
