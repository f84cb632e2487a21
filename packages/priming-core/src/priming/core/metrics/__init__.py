"""Scores that compare two sets of features."""
