"""Device settings."""

from mx_rec.common.validation import check_integer


def set_device_sat_mode(mode: int) -> None:
    """Has no effect: floats overflow to infinity in either mode, as they always do in TensorFlow.

    Args:
        mode: 0 or 1.
    """
    check_integer("mode", mode, 0, 1)
