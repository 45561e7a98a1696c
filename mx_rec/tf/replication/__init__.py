"""Keeps dense variables and metrics equal on all ranks."""
