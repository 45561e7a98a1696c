"""Runs an exported model without mx_rec: `plain_serving.py EXPORT INPUTS.npz OUTPUTS.npz`."""

import concurrent.futures
import sys

import numpy as np
import tensorflow as tf


def run_saved_model(directory, inputs):
    """Returns the outputs of the default signature, after checking that concurrent requests agree."""
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        signature = tf.compat.v1.saved_model.load(session, ["serve"], str(directory)).signature_def["serving_default"]
        fetches = {name: output.name for name, output in signature.outputs.items()}
        feeds = {signature.inputs[name].name: values for name, values in inputs.items()}
        with concurrent.futures.ThreadPoolExecutor(4) as executor:
            first_result, *other_results = executor.map(lambda _: session.run(fetches, feeds), range(8))
    assert all(np.array_equal(first_result[name], result[name]) for result in other_results for name in first_result)
    return first_result


if __name__ == "__main__":
    sys.modules.update(mx_rec=None, numba=None, mpi4py=None)
    inputs = dict(np.load(sys.argv[2]))
    outputs = run_saved_model(sys.argv[1], inputs)
    if tf.executing_eagerly():
        function = tf.saved_model.load(sys.argv[1]).signatures["serving_default"]
        for name, values in function(**{name: tf.constant(values) for name, values in inputs.items()}).items():
            np.testing.assert_allclose(values, outputs[name], atol=1e-5)
    np.savez(sys.argv[3], **outputs)
