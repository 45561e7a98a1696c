"""The functions that kernels call by address, and the fields of `TABLE` that hold those addresses."""

from typing import Callable, Dict, Tuple

from mx_rec.native.intrinsics import Kernel, Task
from mx_rec.storage.host import admission, gather, gradients, pooling, ssd_cache, update, values

FUNCTION_FIELDS: Dict[Callable[..., int], str] = {
    admission.apply_policy: "apply_policy_function",
    admission.check_admission_task: "check_admission_task",
    admission.record_accesses_task: "record_accesses_task",
    gather.gather_task: "gather_task",
    gather.gather_unique_task: "gather_unique_task",
    gradients.scaled_sum_task: "scaled_sum_task",
    gradients.sum_task: "sum_task",
    pooling.pooling_task: "pooling_task",
    ssd_cache.load_from_ssd: "load_from_ssd_function",
    ssd_cache.read_through: "read_through_function",
    values.initialize_task: "initialize_task",
    values.pack_value: "pack_function",
    values.round_row: "round_row_function",
    values.unpack_value: "unpack_function",
}

# The tasks that a kernel needs on every table. The other functions depend on the table's configuration.
KERNEL_TASKS: Dict[Kernel, Tuple[Task, ...]] = {
    gather.gather_rows: (values.initialize_task, gather.gather_task),
    gradients.sum_gradients: (gradients.sum_task,),
    update.apply_gradients: (values.initialize_task,),
    values.transfer_values: (values.initialize_task,),
}
