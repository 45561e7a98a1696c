"""The host pipeline: dataset stages that prepare lookups ahead of the step, and the graph rewrites that add them."""
