"""The assignment of a node's cores to its ranks."""

from mx_rec.distributed.topology import partition_cores


def test_partition_cores_assigns_each_core_to_one_rank():
    assert [partition_cores([0, 1, 2, 3, 8, 9, 10], index, 3) for index in range(3)] == [[0, 1], [2, 3], [8, 9, 10]]
