"""Converts the embedding variables of an existing graph into tables."""
