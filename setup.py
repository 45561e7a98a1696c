"""Builds the C bridge. It uses neither Python's headers nor TensorFlow's, so one wheel serves every version."""

import os
from glob import glob
from typing import List, Tuple

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

try:
    from setuptools.command.bdist_wheel import bdist_wheel
except ImportError:  # the last setuptools for Python 3.7
    from wheel.bdist_wheel import bdist_wheel


class BuildPlainLibrary(build_ext):
    def get_ext_filename(self, fullname: str) -> str:
        return os.path.join(*fullname.split(".")) + ".so"

    def get_export_symbols(self, ext: Extension) -> List[str]:
        return []


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> Tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[
        Extension(
            "mx_rec.tf.ops.libmxrec_bridge",
            sources=sorted(glob("ops/*.c")),
            depends=sorted(glob("ops/*.h")),
            libraries=["dl", "pthread"],
            extra_compile_args=["-std=gnu11", "-O2", "-Wall", "-Wextra", "-fvisibility=hidden"],
        )
    ],
    cmdclass={"build_ext": BuildPlainLibrary, "bdist_wheel": WheelForAnyPython},
)
