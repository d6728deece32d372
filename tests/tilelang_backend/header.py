"""Precompiles the header of TileLang's CPU kernels, which is most of the C++ compiler's work on each."""

import atexit
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path


@functools.cache
def _flags():
    from tilelang.contrib.cc import get_cplus_compiler
    from tilelang.env import TILELANG_TEMPLATE_PATH

    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder)
    header = Path(folder, "common.h")
    header.write_text("#include <tl_templates/cpp/common.h>\n")
    options = ["-std=c++17", "-fPIC", f"-I{TILELANG_TEMPLATE_PATH}", "-x", "c++-header"]
    subprocess.run([get_cplus_compiler(), *options, header, "-o", f"{header}.gch"], check=True)
    return ["-include", str(header)]


def precompile_when_needed():
    from tilelang.cpu import toolchain

    own_flags = toolchain.get_compile_flags
    toolchain.get_compile_flags = lambda *given, **named: [*own_flags(*given, **named), *_flags()]
