"""The cases that are measured, and the implementations that are compared on them."""

import random
from typing import Any, Dict, List, NamedTuple, Tuple

from workload import Workload

_WORK_PER_CASE = 4e8  # in ids * (dim + 40); a static table needs a few seconds for it
# Keeps glibc from returning large buffers to the system, which would cost the peers page faults in every step.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 34)}


class Case(NamedTuple):
    """One training or evaluation step. Without a `model`, the rows get a constant gradient."""

    workload: Workload
    dim: int = 16
    table_count: int = 1
    optimizer: str = "adagrad"
    is_train: bool = True
    model: str = ""  # a key of measurement.MODELS

    def __str__(self) -> str:
        parts = [self.model, str(self.workload), f"dim {self.dim}"]
        if self.table_count > 1:
            parts.append(f"{self.table_count} tables")
        if self.optimizer != "adagrad":
            parts.append(self.optimizer)
        if not self.is_train:
            parts.append("evaluation")
        return ", ".join(filter(None, parts))


def create_case(dim: int = 16, **options: Any) -> Case:
    """Returns a case with a step count that suits its size. `options` are fields of `Workload` or `Case`."""
    workload = Workload(**{name: options.pop(name) for name in Workload._fields if name in options})
    step_count = min(max(int(_WORK_PER_CASE / (workload.id_count * (dim + 40))), 16), 400)
    return Case(workload._replace(step_count=step_count), dim, **options)


def draw_random_cases(count: int) -> List[Case]:
    """Returns cases that differ from run to run, so that the code cannot be tuned to them."""
    return [
        create_case(
            4 * random.randint(2, 32),
            batch_size=int(2 ** random.uniform(9, 14)),
            field_count=random.randint(10, 50),
            max_cardinality=10 ** random.randint(5, 7),
            zipf_exponent=round(random.uniform(1, 1.3), 2),
        )
        for _ in range(count)
    ]


LARGE_CASE = create_case()
SMALL_CASE = create_case(batch_size=512)
TINY_CASE = create_case(batch_size=32)
MAIN_CASES = [
    LARGE_CASE,
    create_case(optimizer="lazy_adam"),
    create_case(is_train=False),
    create_case(64),
    create_case(128),
    create_case(batch_size=4096, key_pattern="all new"),
    create_case(batch_size=512, field_count=200, max_cardinality=1_000_000, table_count=200),
    create_case(64, batch_size=512, max_bag_size=100),
    SMALL_CASE,
    create_case(batch_size=32, table_count=26),
]
GRID_CASES = [
    *(create_case(dim) for dim in (1, 8, 20, 32)),
    *(create_case(optimizer=name) for name in ("gradient_descent", "rowwise_adagrad", "adamw", "ftrl")),
    create_case(table_count=26),
    *(create_case(32, max_cardinality=cardinality) for cardinality in (10_000, 100_000_000)),
    create_case(32, zipf_exponent=0),
    *(create_case(32, key_pattern=pattern) for pattern in ("sequential", "equal low bits")),
    create_case(batch_size=65536),
    *(create_case(dim, batch_size=512) for dim in (128, 1024)),
    *(create_case(dim, batch_size=32) for dim in (16, 128)),
    *(create_case(dim, batch_size=512, max_bag_size=100) for dim in (16, 128)),
]
MODEL_CASES = [
    Case(Workload(batch_size=4096, step_count=50), model=model) for model in ("MMoE", "small DLRM", "standard DLRM")
]


def draw_rank_cases() -> List[Tuple[Case, str]]:
    """Returns cases of random sizes and dims, each with an interface. The last is a whole model."""
    cases = []
    for id_count, table_count, max_bag_size, interface in [
        (20_000, 1, 0, "modifier"),
        (20_000, 26, 5, "modifier"),
        (20_000, 200, 0, "feature-spec"),
        (20_000, 26, 0, "keras"),
        (200_000, 1, 5, "keras"),
        (200_000, 1, 0, "modifier"),
        (200_000, 26, 0, "feature-spec"),
        (200_000, 200, 5, "modifier"),
    ]:
        field_count = max(table_count, 26)
        batch_size = int(random.uniform(0.8, 1.2) * id_count / field_count * 2 / (1 + max(max_bag_size, 1)))
        workload = Workload(batch_size, field_count, 1_000_000, max_bag_size=max_bag_size)
        workload = workload._replace(step_count=200 if id_count < 100_000 else 50)
        cases.append((Case(workload, 4 * random.randint(2, 8), table_count), interface))
    return [*cases, (MODEL_CASES[1]._replace(table_count=26), "modifier")]


class Implementation(NamedTuple):
    """A kind of table, and how to run it. Of its `variants`, the fastest is reported."""

    name: str
    backend: str
    variants: Tuple[str, ...]
    script: str = "tensorflow_step.py"
    environment: str = "current"
    variables: Dict[str, str] = TUNED_MALLOC

    def supports(self, case: Case) -> bool:
        if self.backend == "torchrec":
            return case.dim % 4 == 0 and case.optimizer == "adagrad" and case.is_train and not case.model
        if self.backend == "fbgemm":
            return case.dim % 4 == 0 and case.optimizer in ("gradient_descent", "adagrad", "rowwise_adagrad")
        return self.backend in ("mx_rec", "floor") or not (
            case.workload.max_bag_size or case.optimizer == "rowwise_adagrad"
        )


MX_REC = Implementation("mx_rec", "mx_rec", ("modifier",), variables={})
VARIABLE = Implementation("TensorFlow variable", "variable", ("plain", "unique"))
TF1_VARIABLE = VARIABLE._replace(name="1.15 variable", environment="tensorflow-1.15")
FBGEMM = Implementation("FBGEMM", "fbgemm", ("table-per-field", "one-table"), "fbgemm_step.py", "torch")
ADDONS = Implementation("Addons", "addons", ("unique",), environment="addons")
TORCHREC = Implementation("TorchRec", "torchrec", ("table-per-field",), "torchrec_step.py", "torch")
FLOOR = Implementation("floor", "floor", ("plain",), "floor_step.py")
STATIC_TABLES = (VARIABLE, TF1_VARIABLE, FBGEMM)

_GRAPH_FEATURES = {
    "modifier": "graph, with the modifier",
    "no-modifier": "graph, without it",
    "feature-spec": "`FeatureSpec` mode",
    "admission": "admission and expiry by thresholds",
    "show-click": "`ShowClick` policy",
    "delta": "tracking changes for deltas",
    "ssd": "three quarters of the rows on SSD",
    "device": "device placement, on the CPU",
    "user-optimizer": "user-written optimizer",
}
_EAGER_FEATURES = {
    "function": "`tf.function` with `prefetch`",
    "keras": "the same through the Keras layer",
    "eager": "eager, with `prefetch`",
}
FEATURES = [
    *(MX_REC._replace(name=name, variants=(variant,)) for variant, name in _GRAPH_FEATURES.items()),
    MX_REC._replace(name="graph, on TensorFlow 1.15", environment="tensorflow-1.15"),
    *(
        MX_REC._replace(name=name, variants=(variant,), script="eager_step.py")
        for variant, name in _EAGER_FEATURES.items()
    ),
]
