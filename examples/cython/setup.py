"""Build with `python setup.py build_ext --inplace`, and then run main.py."""

from Cython.Build import cythonize
from setuptools import Extension, setup

import kvcore

extension = Extension("decoding", ["decoding.pyx"], include_dirs=[kvcore.get_include()])
setup(name="decoding", ext_modules=cythonize([extension]))
