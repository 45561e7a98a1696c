"""The reference implementation for all tests: a dictionary of rows, updated step by step in float64."""

import math

import numpy as np


def apply_gradient_descent(row, gradient, state, step, learning_rate, weight_decay=0.0):
    return row - learning_rate * (gradient + weight_decay * row)


def apply_adagrad(row, gradient, state, step, learning_rate, initial_accumulator_value=0.9, epsilon=0.0):
    state["accumulator"] = state.get("accumulator", initial_accumulator_value) + gradient**2
    return row - learning_rate * gradient / (np.sqrt(state["accumulator"]) + epsilon)


def apply_lazy_adam(row, gradient, state, step, learning_rate, beta1=0.9, beta2=0.999, epsilon=1e-8):
    state["momentum"] = beta1 * state.get("momentum", 0) + (1 - beta1) * gradient
    state["velocity"] = beta2 * state.get("velocity", 0) + (1 - beta2) * gradient**2
    corrected_learning_rate = learning_rate * np.sqrt(1 - beta2**step) / (1 - beta1**step)
    return row - corrected_learning_rate * state["momentum"] / (np.sqrt(state["velocity"]) + epsilon)


def apply_adamw(row, gradient, state, step, learning_rate, weight_decay=0.01):
    return apply_lazy_adam(row * (1 - learning_rate * weight_decay), gradient, state, step, learning_rate)


def apply_rowwise_adagrad(row, gradient, state, step, learning_rate, initial_accumulator_value=0.9):
    state["accumulator"] = state.get("accumulator", initial_accumulator_value) + np.mean(gradient**2)
    return row - learning_rate * gradient / np.sqrt(state["accumulator"])


def apply_ftrl(
    row,
    gradient,
    state,
    step,
    learning_rate,
    learning_rate_power=-0.5,
    initial_accumulator_value=0.1,
    l1_regularization_strength=0.0,
    l2_regularization_strength=0.0,
    l2_shrinkage_regularization_strength=0.0,
):
    old_accumulator = state.get("accumulator", initial_accumulator_value)
    accumulator = old_accumulator + gradient**2
    sigma = (accumulator**-learning_rate_power - old_accumulator**-learning_rate_power) / learning_rate
    linear = state.get("linear", 0) + gradient + 2 * l2_shrinkage_regularization_strength * row - sigma * row
    state.update(accumulator=accumulator, linear=linear)
    quadratic = accumulator**-learning_rate_power / learning_rate + 2 * l2_regularization_strength
    new_row = (np.sign(linear) * l1_regularization_strength - linear) / quadratic
    return np.where(abs(linear) > l1_regularization_strength, new_row, 0)


# By the name of the optimizer's module in mx_rec.
UPDATE_FUNCTIONS = {
    "gradient_descent": apply_gradient_descent,
    "adagrad": apply_adagrad,
    "lazy_adam": apply_lazy_adam,
    "adamw": apply_adamw,
    "rowwise_adagrad": apply_rowwise_adagrad,
    "ftrl": apply_ftrl,
}


class ReferenceTable:
    """A table whose new keys all get `initial_row`. `optimizer` is a key of `UPDATE_FUNCTIONS`."""

    def __init__(self, initial_row, optimizer, **hyperparameters):
        self.initial_row = np.array(initial_row, np.float64)
        self.rows = {}
        self._optimizer_states = {}
        self._update_count = 0
        self._update_function = UPDATE_FUNCTIONS[optimizer]
        self._hyperparameters = hyperparameters

    def _read_rows(self, ids):
        rows = [self.rows.get(key, 0 * self.initial_row) for key in np.ravel(ids).tolist()]
        return np.reshape(rows, (*np.shape(ids), self.initial_row.size))

    def look_up(self, ids, is_train=True):
        if is_train:
            for key in np.ravel(ids).tolist():
                if key != -1:
                    self.rows.setdefault(key, self.initial_row)
        return self._read_rows(ids)

    def apply_gradients(self, gradients):
        """Runs one update. `gradients` maps each key to its summed gradient."""
        self._update_count += 1
        for key, gradient in gradients.items():
            row = self.rows.get(key, self.initial_row)
            state = self._optimizer_states.setdefault(key, {})
            self.rows[key] = self._update_function(row, gradient, state, self._update_count, **self._hyperparameters)

    def assign(self, keys, rows):
        self.rows.update(zip(np.ravel(keys).tolist(), rows))

    def assert_items_match(self, *shards, tolerance=1e-5):
        """Asserts that the shards together equal this table. Each shard is one rank's `items()`."""
        keys, rows = (np.concatenate(arrays) for arrays in zip(*shards))
        assert sorted(keys.tolist()) == sorted(self.rows)
        assert_close(rows, self._read_rows(keys), tolerance)


class PolicyReferenceTable(ReferenceTable):
    """A reference table with admission and eviction. A training step calls `record_accesses` before `look_up`."""

    def __init__(self, initial_row, optimizer, policy, **hyperparameters):
        super().__init__(initial_row, optimizer, **hyperparameters)
        self.policy = policy
        self.key_metadata = {}
        self.clock = 0
        self.step_count = 0

    def record_accesses(self, batches, timestamps):
        """Counts one step. `batches` holds pairs of ids and a click count for each id."""
        self.step_count += 1
        self.clock = max([self.clock, *timestamps]) if self.policy.has_timestamps else self.step_count
        for ids, clicks in batches:
            for key, click_count in zip(np.ravel(ids).tolist(), np.ravel(clicks).tolist()):
                if key != -1:
                    metadata = self.key_metadata.setdefault(key, {"shows": 0, "clicks": 0})
                    metadata["shows"] += 1
                    metadata["clicks"] += click_count
                    metadata.update(last_time=self.clock, last_step=self.step_count)
        for key, metadata in self.key_metadata.items():
            if metadata["last_step"] == self.step_count and self._is_admitted(key):
                score = self._compute_admission_score(key)
                metadata["score"] = (metadata["score"] + score) * self.policy.decay if "score" in metadata else score

    def _compute_admission_score(self, key):
        metadata = self.key_metadata[key]
        return self.policy.alpha * metadata["shows"] + self.policy.beta * metadata["clicks"]

    def _is_admitted(self, key):
        return key in self.key_metadata and self._compute_admission_score(key) >= self.policy.threshold

    def look_up(self, ids, is_train=True):
        admitted_ids = [key if self._is_admitted(key) else -1 for key in np.ravel(ids).tolist()]
        admitted_ids = np.reshape(np.array(admitted_ids, np.int64), np.shape(ids))
        rows = super().look_up(admitted_ids, is_train)
        return np.where((admitted_ids == -1)[..., None], self.policy.default_value, rows)

    def apply_gradients(self, gradients):
        updated_keys = [key for key in gradients if self._is_admitted(key) and key not in self.policy.padding_keys]
        super().apply_gradients({key: gradients[key] for key in updated_keys})
        max_keys = self.policy.max_keys
        if max_keys and len(self.key_metadata) > max_keys:
            field = "last_step" if self.policy.order == "lru" else "shows"
            self._remove_keys(self._sort_keys(self.key_metadata, field)[: -math.ceil(max_keys * 9 / 10)])

    def evict(self):
        time_to_live = self.policy.time_to_live
        if time_to_live:
            ages = {key: self.clock - metadata["last_time"] for key, metadata in self.key_metadata.items()}
            self._remove_keys([key for key, age in ages.items() if age >= time_to_live])
        if self.policy.eviction_fraction and self.rows:
            evicted_count = max(1, int(len(self.rows) * self.policy.eviction_fraction))
            self._remove_keys(self._sort_keys(self.rows, "score")[:evicted_count])

    def _sort_keys(self, keys, field):
        return sorted(keys, key=lambda key: (self.key_metadata[key][field], key))

    def _remove_keys(self, keys):
        for key in keys:
            for mapping in (self.key_metadata, self.rows, self._optimizer_states):
                mapping.pop(key, None)


def sum_by_key(batches):
    """Returns the summed gradient of each key. `batches` holds pairs of ids and a gradient for each id."""
    sums = {}
    for ids, gradients in batches:
        for key, gradient in zip(np.ravel(ids).tolist(), np.reshape(gradients, (-1, np.shape(gradients)[-1]))):
            if key != -1:
                sums[key] = sums.get(key, 0) + gradient.astype(np.float64)
    return sums


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance)
