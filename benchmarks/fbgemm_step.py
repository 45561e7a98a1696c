"""Times a step on the fused CPU tables of FBGEMM, alone or in PyTorch versions of the models."""

from typing import Dict, Sequence

import numpy as np
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import BoundsCheckMode, EmbeddingLocation
from fbgemm_gpu.split_table_batched_embeddings_ops_training import ComputeDevice, SplitTableBatchedEmbeddingBagsCodegen
from measurement import DENSE_FEATURE_COUNT, INITIAL_ACCUMULATOR, LEARNING_RATE, MODELS, measure_steps, serve_requests
from torch import nn
from workload import generate_gradient, read_batches

_OPTIMIZERS = {
    "gradient_descent": EmbOptimType.EXACT_SGD,
    "adagrad": EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


def _create_tables(row_counts: np.ndarray, dim: int, optimizer: str) -> nn.Module:
    tables = SplitTableBatchedEmbeddingBagsCodegen(
        [(int(row_count), dim, EmbeddingLocation.HOST, ComputeDevice.CPU) for row_count in row_counts],
        optimizer=_OPTIMIZERS[optimizer],
        learning_rate=LEARNING_RATE,
        eps=0.0,
        bounds_check_mode=BoundsCheckMode.NONE,
        device="cpu",
    )
    if optimizer.endswith("adagrad"):
        for (accumulator,) in tables.split_optimizer_states():
            accumulator.fill_(INITIAL_ACCUMULATOR)
    return tables


def _create_mlp(widths: Sequence[int]) -> nn.Module:
    return nn.Sequential(*(layer for pair in zip(widths, widths[1:]) for layer in (nn.Linear(*pair), nn.ReLU())))


class _Dlrm(nn.Module):
    def __init__(self, field_count: int, dim: int, bottom_widths: Sequence[int], top_widths: Sequence[int]) -> None:
        super().__init__()
        self.pair_indices = torch.from_numpy(np.flatnonzero(np.tri(field_count + 1, k=-1)))
        self.bottom = _create_mlp([DENSE_FEATURE_COUNT, *bottom_widths, dim])
        self.dense_projection = nn.Linear(dim, top_widths[0])
        self.pair_weights = nn.Parameter(torch.randn(len(self.pair_indices), top_widths[0]) / 20)
        self.top = nn.Sequential(nn.ReLU(), _create_mlp(top_widths), nn.Linear(top_widths[-1], 1))

    def forward(self, rows: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        dense_vector = self.bottom(dense)
        vectors = torch.cat([dense_vector[:, None], rows], 1)
        products = (vectors @ vectors.mT).flatten(1)
        weights = self.pair_weights
        if weights.shape[1] <= 128:  # as in the example
            weights = weights.new_zeros(products.shape[1], weights.shape[1]).index_copy(0, self.pair_indices, weights)
        else:
            products = products.index_select(1, self.pair_indices)
        return self.top(self.dense_projection(dense_vector) + products @ weights)


class _Mmoe(nn.Module):
    def __init__(self, field_count: int, dim: int) -> None:
        super().__init__()
        input_width = field_count * dim + DENSE_FEATURE_COUNT
        self.experts = _create_mlp([input_width, 8 * 16])
        self.gates = nn.ModuleList(nn.Linear(input_width, 8) for _ in range(2))
        self.towers = nn.ModuleList(nn.Sequential(_create_mlp([16, 8]), nn.Linear(8, 1)) for _ in range(2))

    def forward(self, rows: torch.Tensor, dense: torch.Tensor) -> torch.Tensor:
        inputs = torch.cat([rows.flatten(1), dense], 1)
        experts = self.experts(inputs).view(-1, 8, 16)
        mixtures = [(experts * gate(inputs).softmax(1)[:, :, None]).sum(1) for gate in self.gates]
        return torch.cat([tower(mixture) for tower, mixture in zip(self.towers, mixtures)], 1)


def measure(
    directory: str, variant: str, dim: int, optimizer: str, is_train: bool, model: str, **_: object
) -> Dict[str, float]:
    batches, row_counts, row_splits = read_batches(directory, uses_keys=False)
    step_count, batch_size, field_count = batches.shape  # the last two are used only without bags
    gradient = generate_gradient(batches, row_splits, dim)
    if variant == "one-table":
        row_counts = row_counts.sum(keepdims=True)
    else:
        if row_splits is None:
            batches = batches.swapaxes(1, 2)
        else:
            gradient = gradient.reshape(len(row_counts), -1, dim).swapaxes(0, 1)
        batches = batches - (np.cumsum(row_counts) - row_counts)[:, None]
    output_gradient = torch.from_numpy(np.ascontiguousarray(gradient).reshape(-1, dim * len(row_counts)))
    ids = iter(torch.from_numpy(np.ascontiguousarray(batches).reshape(step_count, -1)))
    offsets = torch.arange(batches[0].size + 1) if row_splits is None else torch.from_numpy(row_splits)
    tables = _create_tables(row_counts, dim, optimizer)
    if model:
        dense = torch.rand(batch_size, DENSE_FEATURE_COUNT)
        network = _Mmoe(field_count, dim) if model == "MMoE" else _Dlrm(field_count, dim, *MODELS[model])
        dense_optimizer = torch.optim.SGD(network.parameters(), 0.01)
    torch.set_grad_enabled(is_train)

    def run_step() -> torch.Tensor:
        rows = tables(next(ids), offsets)
        if model:
            logits = network(rows.view(batch_size, field_count, dim), dense)
            dense_optimizer.zero_grad()
            nn.functional.softplus(logits * dense[:, : logits.shape[1]]).mean().backward()
            dense_optimizer.step()
        elif is_train:
            rows.backward(output_gradient)
        return rows

    result = measure_steps(step_count, run_step, lambda: run_step().detach().numpy(), dim * int(row_counts.sum()))
    return {"milliseconds": result["milliseconds"]} if model else result


if __name__ == "__main__":
    serve_requests(measure)
