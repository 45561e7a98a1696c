"""Steps that all ranks run together, and that fail on all of them if they fail on one."""

import os
from typing import Callable, List, Optional, Sequence, Tuple, TypeVar, cast

from mx_rec.checkpoint import files
from mx_rec.checkpoint.errors import CheckpointError
from mx_rec.distributed.communicator import Communicator

_Result = TypeVar("_Result")
_Item = TypeVar("_Item")


class RankGroup:
    """The ranks that take part in one save, restore or export. All must call the same methods in the same order.

    Args:
        communicator: connects the ranks.
        operation_name: names the collectives, and the operation in error messages.
    """

    def __init__(self, communicator: Communicator, operation_name: str) -> None:
        self.communicator = communicator
        self.operation_name = operation_name
        self.rank = communicator.rank
        self.size = communicator.size

    def run_on_all_ranks(self, function: Callable[[], _Result]) -> List[_Result]:
        """Calls `function` and returns the results of all ranks, which must be picklable.

        If it raises on any rank, that rank raises the same error and the others raise a CheckpointError.
        """
        local_error: Optional[Exception] = None
        outcome: Tuple[Optional[str], Optional[_Result]]
        try:
            outcome = (None, function())
        except Exception as error:
            local_error = error
            outcome = (str(error) or repr(error), None)
        outcomes = self.communicator.all_gather_object(self.operation_name, outcome)
        if local_error is not None:
            raise local_error
        for rank, (error_message, _) in enumerate(outcomes):
            if error_message is not None:
                raise CheckpointError(f"{self.operation_name} failed on rank {rank}: {error_message}")
        return [cast(_Result, result) for _, result in outcomes]

    def run_on_root(self, function: Callable[[], _Result]) -> _Result:
        """Calls `function` on rank 0 only, and returns its result on all ranks."""
        results = self.run_on_all_ranks(lambda: function() if self.rank == 0 else None)
        return cast(_Result, results[0])

    def wait_for_all_ranks(self) -> None:
        self.run_on_all_ranks(lambda: None)

    def select_local_items(self, items: Sequence[_Item]) -> Sequence[_Item]:
        """Returns this rank's round-robin share of `items`."""
        return items[self.rank :: self.size]

    def check_equal_on_ranks(self, description: str, value: object) -> None:
        values = self.run_on_all_ranks(lambda: value)
        for rank, other_value in enumerate(values):
            if other_value != values[0]:
                raise CheckpointError(
                    f"{self.operation_name} needs the same {description} on all ranks, but rank 0 has {values[0]} and "
                    f"rank {rank} has {other_value}"
                )

    def check_shared_directory(self, directory: str, token: str) -> None:
        """Raises unless rank 0 sees the marker that each rank creates in `directory`, which must be a temporary one."""
        if self.size == 1:
            return

        def check_markers() -> None:
            names = set(files.list_directory(directory))
            for rank in range(self.size):
                if f"rank-{rank}-{token}" not in names:
                    raise CheckpointError(
                        f"{self.operation_name} needs a directory that all ranks share, but {directory} on rank {rank} "
                        "is not the same as on rank 0"
                    )

        self.run_on_all_ranks(lambda: files.create_directory(os.path.join(directory, f"rank-{self.rank}-{token}")))
        self.run_on_root(check_markers)
