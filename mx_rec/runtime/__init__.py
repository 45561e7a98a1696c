"""The per-process context and the framework-neutral table."""
