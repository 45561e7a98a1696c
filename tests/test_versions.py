"""Supported and unsupported releases of TensorFlow."""

import pytest

from mx_rec.tf.internals.version import parse_version


@pytest.mark.parametrize(
    "version, expected", [("1.15.0", (1, 15)), ("2.6.5", (2, 6)), ("2.10.0-rc1", (2, 10)), ("3.0.0.dev1", (3, 0))]
)
def test_parse_version_of_supported_release_returns_major_and_minor(version, expected):
    assert parse_version(version) == expected


@pytest.mark.parametrize("version", ["1.14.0", "2.0.4", "2.5.3"])
def test_parse_version_of_unsupported_release_raises_with_version(version):
    with pytest.raises(ImportError, match=f"1.15, and 2.6 or later, but TensorFlow {version} is installed"):
        parse_version(version)
