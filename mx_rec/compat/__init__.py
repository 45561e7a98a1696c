"""Lets scripts that were written for Ascend hardware run without it."""
