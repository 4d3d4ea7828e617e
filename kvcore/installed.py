"""Where the package keeps what C, C++ and Cython code is built with."""

import os

from kvcore import _core

# In an editable install, the compiled files lie apart from the sources.
_FOLDER = os.path.dirname(_core.__file__)


def get_include() -> str:
    """The folder to put on the include path, for `<kvcore/kvcore.h>` and `kvcore.native`."""
    return os.path.join(_FOLDER, "include")


def get_cmake_dir() -> str:
    """The value of `kvcore_DIR` with which `find_package(kvcore)` finds this package."""
    return os.path.join(_FOLDER, "lib", "cmake", "kvcore")
