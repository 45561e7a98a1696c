"""The background threads of a save or a restore, during interpreter shutdown."""

from cluster import run_python

SAVES_AT_EXIT = """
import atexit, sys
import tensorflow.compat.v1 as tf
import mx_rec

tf.disable_eager_execution()
mx_rec.init()
table = mx_rec.create_table(tf.int64, 1, "items", tf.zeros_initializer())
table.assign([4], [[2]])
saver = tf.train.Saver()
session = tf.Session()


@atexit.register
def save_and_restore():
    prefix = saver.save(session, sys.argv[1])
    table.assign([4], [[3]])
    saver.restore(session, prefix)
    print(table.get([4]))
"""


def test_save_in_an_atexit_handler_succeeds(tmp_path):
    (tmp_path / "main.py").write_text(SAVES_AT_EXIT)
    result = run_python(tmp_path / "main.py", tmp_path / "model", use_new_interpreter=True)
    assert result.stdout.strip() == "[[2.]]", result.stderr
