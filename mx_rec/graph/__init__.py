"""Ascend mx_rec's import paths for the graph modifier. This package only re-exports."""

from mx_rec.common.lazy_exports import define_lazy_exports

__all__, __getattr__, __dir__ = define_lazy_exports(
    __name__,
    {
        "GraphModifierHook": ".modifier",
        "LookupSubgraphSlicerHook": ".hooks",
        "OrphanLookupKeySlicerHook": ".hooks",
        "do_merge_lookup": ".merge_lookup",
        "modify_graph_and_start_emb_cache": ".modifier",
        "run": "mx_rec.compat.patched_methods",
    },
)
