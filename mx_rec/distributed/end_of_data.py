"""Agreement on the end of data, for loops that can consult the other ranks before each step.

A graph cannot, so its iterators use `Communicator.wait_at_end_of_data`, which applies the same rule.
"""

from typing import NamedTuple

from mx_rec.distributed.communicator import Communicator


class BatchAgreement(NamedTuple):
    batch_count: int  # that every rank runs in this step; 0 ends the epoch
    shortest_rank: int  # the first of the ranks that have the fewest batches


def agree_on_batch_count(
    communicator: Communicator, name: str, local_batch_count: int, is_train: bool
) -> BatchAgreement:
    """Returns how many batches all ranks run next. All ranks must call it before each step.

    Training ends when the data of any rank does. Evaluation continues until the data of all ranks has ended, and a
    rank that has too few batches must run substitutes, in order to serve the others' lookups.

    Args:
        communicator: Connects the ranks.
        name: Identifies the loop on all ranks, and appears in error messages.
        local_batch_count: The number of batches that this rank has for the step.
        is_train: Whether the loop trains.
    """
    batch_counts = communicator.all_gather_object(name, local_batch_count)
    min_count = min(batch_counts)
    return BatchAgreement(min_count if is_train else max(batch_counts), batch_counts.index(min_count))
