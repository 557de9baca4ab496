"""The system's C compiler and NVRTC. Neither needs a device."""

import os
import re
import shlex
import subprocess
from functools import cache
from pathlib import Path

from ..codegen.dialects import render_c, render_cuda
from ..codegen.source import Code
from ..errors import Error

# No implicit contraction, so fusing kernels never changes an elementwise result.
_C_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC", "-w"]
_CUDA_FLAGS = ["--fmad=false", "--std=c++17", "-w"]


class CCompiler:
    def __init__(self, command: str) -> None:
        self.command = shlex.split(command)
        macros = self._macros([])
        if macros is None:
            raise Error(f"no C compiler: install gcc or clang, or set CC (tried {self.command[0]})")
        self.flags = list(_C_FLAGS)
        for flag in ("-march=native", "-fopenmp"):
            if (with_flag := self._macros([*self.flags, flag])) is not None:
                self.flags.append(flag)
                macros = with_flag
        self.version = "".join(re.findall(r'#define __VERSION__ "(.*)"', macros))
        # The predefined macros name the compiler's version and this processor's instructions.
        self.identity = " ".join([*self.flags, *sorted(macros.splitlines())])

    def _macros(self, flags: list[str]) -> str | None:
        try:
            probe = self._run([*flags, "-E", "-dM"], "#ifdef _OPENMP\n#include <omp.h>\n#endif\n")
        except OSError:
            return None
        return None if probe.returncode else probe.stdout

    def _run(self, arguments: list[str], text: str) -> subprocess.CompletedProcess[str]:
        command = [*self.command, "-x", "c", "-", *arguments]
        return subprocess.run(command, input=text, capture_output=True, text=True, check=False)

    def render(self, code: Code) -> str:
        return render_c(code)

    def compile(self, text: str, target: Path) -> None:
        result = self._run([*self.flags, "-shared", "-o", str(target), "-lm"], text)
        if result.returncode:
            raise Error(f"{self.command[0]} could not compile a kernel:\n{result.stderr}")


_probed = cache(CCompiler)


def c_compiler() -> CCompiler:
    return _probed(os.environ.get("CC") or "cc")


class CUDACompiler:
    def __init__(self, capability: str) -> None:
        from cupy.cuda import nvrtc

        self._nvrtc = nvrtc
        self._flags = [*_CUDA_FLAGS, f"--gpu-architecture=sm_{capability}"]
        self.identity = f"{nvrtc.getVersion()} {self._flags}"

    def render(self, code: Code) -> str:
        return render_cuda(code)

    def compile(self, text: str, target: Path) -> None:
        nvrtc = self._nvrtc
        program = nvrtc.createProgram(text, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, self._flags)
            # CuPy drops the last byte, taking it for a string's terminator.
            target.write_bytes(nvrtc.getCUBIN(program) + b"\0")
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise Error(f"NVRTC could not compile a kernel:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)
