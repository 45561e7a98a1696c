"""Aggregates the ranks' statistics of a table into the metrics of the whole job."""

from typing import Any, Dict, Mapping, Sequence

import numpy as np

from mx_rec.runtime.table import Table

Stats = Mapping[str, Any]  # the result of `Table.stats` on one rank

_HIT_RATE_TIERS = {"hit_rate": "table", "device_hit_rate": "device", "host_hit_rate": "host"}  # by key of `Stats`


def compute_imbalance(loads: Sequence[float]) -> float:
    """Returns the ratio of the largest of `loads` to their mean."""
    return float(max(loads) / np.mean(loads)) if any(loads) else 1.0


def compute_table_metrics(name: str, table: Table, stats_by_rank: Sequence[Stats]) -> Dict[str, float]:
    """Returns a table's metrics by TensorBoard tag. It omits those of a tier or a policy that the table lacks.

    Args:
        name: The table's name in the tags.
        table: The table.
        stats_by_rank: Every rank's `table.stats()`.
    """
    holder_stats = [stats_by_rank[rank] for rank in table.holders]
    owner_stats = holder_stats[: table.sharded_table.sharding_spec.owner_count]  # other holders have the same keys

    def count_keys(field: str) -> int:
        return sum(stats[field] for stats in owner_stats)

    def count_bytes(*fields: str) -> int:
        return sum(stats[field] for stats in holder_stats for field in fields)

    metrics: Dict[str, float] = {
        f"keys/{name}/all": count_keys("rows"),
        f"bytes/{name}/host": count_bytes("row_bytes", "index_bytes", "policy_bytes", "directory_bytes"),
        f"admission_and_eviction/{name}/admitted": count_keys("admitted"),
    }
    if table.sharded_table.device is not None:
        metrics[f"keys/{name}/device"] = count_keys("rows_on_device")
        metrics[f"bytes/{name}/device"] = count_bytes("device_bytes")
    if table.config.ssd_directories:
        metrics[f"keys/{name}/ssd"] = count_keys("rows_on_ssd")
        metrics[f"bytes/{name}/ssd"] = count_bytes("ssd_bytes")
        metrics[f"keys/{name}/host"] = count_keys("rows") - count_keys("rows_on_ssd")
    if table.has_admission:
        metrics[f"keys/{name}/waiting"] = count_keys("waiting_keys")
        metrics[f"admission_and_eviction/{name}/refused"] = count_keys("refused")
    if count_keys("unsound_updates"):
        metrics[f"unsound_updates/{name}"] = max(stats["unsound_updates"] for stats in holder_stats)
    if table.has_eviction:
        metrics[f"admission_and_eviction/{name}/evicted"] = count_keys("evicted")
    rates_by_tag = {
        f"hit_rate/{name}/{tier}": [stats[field] for stats in holder_stats] for field, tier in _HIT_RATE_TIERS.items()
    }
    rates_by_tag[f"duplicate_share/{name}"] = [stats["duplicate_share"] for stats in stats_by_rank]
    for tag, rates in rates_by_tag.items():
        measured_rates = [rate for rate in rates if rate is not None]
        if measured_rates:
            metrics[tag] = float(np.mean(measured_rates))
    if len(owner_stats) > 1:
        metrics[f"imbalance/{name}/keys"] = compute_imbalance([stats["rows"] for stats in owner_stats])
    return metrics
