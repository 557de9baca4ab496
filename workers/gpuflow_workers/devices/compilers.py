"""The system's C compiler and NVRTC. Neither needs a device."""

import math
import os
import re
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from functools import cache
from pathlib import Path
from threading import Event

from dask.system import CPU_COUNT

from ..codegen.ctext.dialects import render_c, render_cuda
from ..codegen.ctext.source import Code
from ..contract.errors import Error
from ..support.settings import setting
from .batches import batches, symbol

# No implicit contraction, so fusing kernels never changes an elementwise result.
_C_FLAGS = ["-O3", "-ffp-contract=off", "-fno-math-errno", "-fno-strict-aliasing", "-fPIC", "-w"]
_C_FLAGS += ["-fopenmp-simd"]
_CUDA_FLAGS = ["--fmad=false", "--std=c++17", "-w"]
_POLL_SECONDS = 0.1


class CCompiler:
    def __init__(self, command: str) -> None:
        self.command = shlex.split(command)
        macros = self._macros([])
        if macros is None:
            raise Error(f"no C compiler: install gcc or clang, or set CC (tried {self.command[0]})")
        self.flags = list(_C_FLAGS)
        for flag in ("-march=native", "-pthread"):
            if (with_flag := self._macros([*self.flags, flag])) is not None:
                self.flags.append(flag)
                macros = with_flag
        self.version = "".join(re.findall(r'#define __VERSION__ "(.*)"', macros))
        # The predefined macros name the compiler's version and this processor's instructions.
        # A binary is also of no use if its functions are named in another way.
        self.identity = " ".join([symbol(""), *self.flags, *sorted(macros.splitlines())])

    def _macros(self, flags: list[str]) -> str | None:
        try:
            probe = self._run([*flags, "-E", "-dM"], "")
        except OSError:
            return None
        return None if probe.returncode else probe.stdout

    def _run(
        self, arguments: list[str], text: str, cancelled: Event | None = None
    ) -> subprocess.CompletedProcess[str]:
        command = [*self.command, "-x", "c", "-", *arguments]
        with tempfile.TemporaryDirectory(prefix="gpuflow-") as scratch:
            source = Path(scratch, "kernel.c")
            source.write_text(text)
            with (
                source.open() as stdin,
                subprocess.Popen(
                    command,
                    stdin=stdin,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    text=True,
                    env=os.environ | {"TMPDIR": scratch},  # a killed compiler leaves its files
                    start_new_session=True,
                ) as process,
            ):
                try:
                    output = self._wait(process, cancelled)
                except BaseException:
                    with suppress(ProcessLookupError):
                        os.killpg(process.pid, signal.SIGKILL)
                    raise
        return subprocess.CompletedProcess(command, process.returncode, *output)

    def _wait(self, process: subprocess.Popen[str], cancelled: Event | None) -> tuple[str, str]:
        """Waits for the compiler.

        The deadline counts polls, so time spent suspended is left out.
        """
        seconds = setting("gpuflow.compile-timeout")
        for _ in range(math.ceil(seconds / _POLL_SECONDS)):
            with suppress(subprocess.TimeoutExpired):
                return process.communicate(timeout=_POLL_SECONDS)
            if cancelled and cancelled.is_set():
                raise CancelledError
        remedy = "set CC to another compiler, or raise gpuflow.compile-timeout in Dask's config"
        raise Error(f"{self.command[0]} was stopped after {seconds:g} seconds; {remedy}")

    def render(self, code: Code) -> str:
        return render_c(code)

    def batches(self, texts: Sequence[str]) -> dict[str, Sequence[str]]:
        return batches(texts, CPU_COUNT)

    def compile(self, text: str, target: Path, cancelled: Event | None = None) -> None:
        result = self._run([*self.flags, "-shared", "-o", str(target), "-lm"], text, cancelled)
        if result.returncode:
            raise Error(f"{self.command[0]} could not compile a kernel:\n{result.stderr}")


_probed = cache(CCompiler)


def c_compiler() -> CCompiler:
    return _probed(os.environ.get("CC") or "cc")


class CUDACompiler:
    def __init__(self, capability: str) -> None:
        from cupy.cuda import nvrtc

        self._nvrtc = nvrtc
        self.architecture = _architecture(int(capability), nvrtc.getSupportedArchs())
        self._flags = [*_CUDA_FLAGS, f"--gpu-architecture={self.architecture}"]
        self.identity = f"{nvrtc.getVersion()} {self._flags}"

    def render(self, code: Code) -> str:
        return render_cuda(code)

    def batches(self, texts: Sequence[str]) -> dict[str, Sequence[str]]:
        return {text: [text] for text in texts}

    def compile(self, text: str, target: Path, cancelled: Event | None = None) -> None:
        nvrtc = self._nvrtc
        program = nvrtc.createProgram(text, "kernel.cu", [], [])
        try:
            nvrtc.compileProgram(program, self._flags)
            read = nvrtc.getCUBIN if self.architecture.startswith("sm_") else nvrtc.getPTX
            # CuPy drops the last byte, taking it for a string's terminator.
            target.write_bytes(read(program) + b"\0")
        except nvrtc.NVRTCError as error:
            log = nvrtc.getProgramLog(program)
            raise Error(f"NVRTC could not compile a kernel:\n{log}") from error
        finally:
            nvrtc.destroyProgram(program)


def _architecture(capability: int, known: Sequence[int]) -> str:
    """The target to compile for. A GPU newer than NVRTC gets PTX, which its driver compiles."""
    if capability in known:
        return f"sm_{capability}"
    if earlier := [other for other in known if other < capability]:
        return f"compute_{max(earlier)}"
    raise Error(
        f"this GPU is sm_{capability}, and this CUDA starts at sm_{min(known)}; install gpuflow "
        'with its cu12 extra, or ask for the CPU with device="cpu"'
    )
