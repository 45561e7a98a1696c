"""Writes the files of this directory: `mpirun -n 2 python generate.py OUTPUT_DIRECTORY`.

The committed files are from release 9b48df5, and must not be regenerated. For that release, `gather_contents` read the
blocks with `snapshot.read_blocks(table.store, snapshot.list_keys(table.store))`, from `mx_rec.engine`.
"""

import json
import pathlib
import sys

import keras
import numpy as np
from mpi4py import MPI

import mx_rec

output_directory = pathlib.Path(sys.argv[1])
keras.utils.set_random_seed(0)
inputs = keras.Input((2,), dtype="int64")
admission = {"policy": mx_rec.KeyLimit(100), "access_and_evict_config": {"access_threshold": 2}}
users = mx_rec.keras.Embedding(2, "sum", learning_rate=0.001, name="users", **admission)
items = mx_rec.keras.Embedding(2, None, "adagrad", 0.05, name="items")
pooled_items = keras.layers.GlobalAveragePooling1D()(items(inputs))
model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Concatenate()([users(inputs), pooled_items])))
model.compile(mx_rec.keras.DistributedOptimizer(keras.optimizers.Adam(0.02)), "mse")
ids = np.random.RandomState(mx_rec.get_rank_id()).randint(-1, 20, size=(12, 2))
model.fit(ids, ids[:, 0] % 2, batch_size=4, shuffle=False, verbose=0)
model.save(output_directory / "model.keras")
model.save_weights(output_directory / "model.weights.h5")


def gather_contents(table):
    blocks = [block for _, block in table.storage.export_blocks()]
    entries = [
        (int(key), [metadata.tolist(), values.tolist()]) for block in blocks for key, metadata, values in zip(*block)
    ]
    return dict(sorted(MPI.COMM_WORLD.allreduce(entries)))


query_ids = np.array([[1, 2], [3, -1], [7, 99]])
expected = {
    "tables": {layer.name: gather_contents(layer.table) for layer in (users, items)},
    "optimizer": [variable.numpy().tolist() for variable in model.optimizer.variables],
    "query_ids": query_ids.tolist(),
    "predictions": model.predict(query_ids, verbose=0).tolist(),
}
model.train_on_batch(query_ids, np.ones(3))
expected["predictions_after_step"] = model.predict(query_ids, verbose=0).tolist()
if mx_rec.get_rank_id() == 0:
    (output_directory / "expected.json").write_text(json.dumps(expected) + "\n")
