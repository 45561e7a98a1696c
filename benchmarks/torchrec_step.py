"""Times a step of TorchRec's `DistributedModelParallel` over Gloo, with a static table per field, under `mpirun`."""

import os
from typing import Dict, Optional

import numpy as np
import torch
import torch.distributed as dist
import torchrec
from measurement import INITIAL_ACCUMULATOR, LEARNING_RATE, measure_steps, serve_requests
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel, comm_ops
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from workload import generate_gradient, read_batches


def _join_process_group(directory: str) -> None:
    """Connects the ranks of this machine, and gives each one core."""
    rank = int(os.environ.get("PMI_RANK") or os.environ["OMPI_COMM_WORLD_RANK"])
    rank_count = int(os.environ.get("PMI_SIZE") or os.environ["OMPI_COMM_WORLD_SIZE"])
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, [cores[rank % len(cores)]])
    torch.set_num_threads(1)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", LOCAL_WORLD_SIZE=str(rank_count))
    store_path = os.path.join(directory, f"gloo-{os.getppid()}")  # the launcher is the parent of all ranks
    dist.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=rank_count)


def measure(directory: str, dim: int, **_: object) -> Optional[Dict[str, float]]:
    _join_process_group(directory)
    batches, row_counts, row_splits = read_batches(directory, uses_keys=False, rank=dist.get_rank())
    gradient = generate_gradient(batches, row_splits, dim)
    if row_splits is None:
        batches = batches.swapaxes(1, 2)
        row_splits = np.arange(batches[0].size + 1)
    else:
        gradient = gradient.reshape(len(row_counts), -1, dim).swapaxes(0, 1)
    batches = np.ascontiguousarray(batches - (np.cumsum(row_counts) - row_counts)[:, None])
    ids = iter(torch.from_numpy(batches.reshape(len(batches), -1)))
    lengths = torch.from_numpy(np.diff(row_splits).astype(np.int32))

    names = [f"field_{index}" for index in range(len(row_counts))]
    configs = [
        torchrec.EmbeddingBagConfig(name=name, num_embeddings=int(row_count), embedding_dim=dim, feature_names=[name])
        for name, row_count in zip(names, row_counts)
    ]
    tables = torchrec.EmbeddingBagCollection(configs, device=torch.device("meta"))
    _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": LEARNING_RATE, "eps": 0.0})
    comm_ops.set_gradient_division(False)  # the ranks' gradients are summed, as in mx_rec
    # A data-parallel table would have a dense gradient and no fused optimizer.
    constraints = {
        name: ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"]) for name in names
    }
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), "cpu"), constraints=constraints)
    plan = planner.collective_plan(tables, [EmbeddingBagCollectionSharder()], dist.group.WORLD)
    model = DistributedModelParallel(tables, device=torch.device("cpu"), plan=plan)
    for state in model.fused_optimizer.state.values():
        for accumulator in state.values():
            for shard in accumulator.local_shards():
                shard.tensor.fill_(INITIAL_ACCUMULATOR)

    # The output has the fields in the order of their shards.
    output_names = model(
        torchrec.KeyedJaggedTensor(names, torch.from_numpy(batches[0].ravel()), lengths=lengths)
    ).keys()
    gradient = gradient[:, list(map(names.index, output_names))]
    output_gradient = torch.from_numpy(np.ascontiguousarray(gradient).reshape(len(gradient), -1))

    def run_step() -> torch.Tensor:
        rows = model(torchrec.KeyedJaggedTensor(names, next(ids), lengths=lengths)).values()
        rows.backward(output_gradient)
        return rows

    result = measure_steps(len(batches), run_step, lambda: run_step().detach().numpy(), dim * int(row_counts.sum()))
    is_first_rank = dist.get_rank() == 0
    dist.destroy_process_group()
    return result if is_first_rank else None


if __name__ == "__main__":
    serve_requests(measure)
