"""Ranks, the collectives between them, and tables that are sharded over them."""
