"""Every instruction set of the C kernel, under the sanitisers, and under an emulator where this CPU lacks it.

The C files beside this one are a driver, which holds the checks and their oracles. This module builds and runs it.
Where a tool is missing the tests skip, unless `REQUIRE_NATIVE_TOOLS` is set, as `.ci/run` sets it.
"""

import ast
import contextlib
import fcntl
import functools
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from maskloop.sizing.device import KERNEL

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the kernel is built only on Linux")
needs_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="it runs this machine's own x86 code")

HERE = Path(__file__).parent
ROOT = HERE.parents[4]
NATIVE = ROOT / "maskloop/engine/backends/cpu/native"
DRIVER = [HERE / f"{name}.c" for name in ("driver", "matrices", "attention", "decoder")]
VNNI = HERE / "vnni.c"
ARM_COMPILER = "aarch64-linux-gnu-gcc"

SANITISERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
# Inlined tiles are large, and slow to compile with checks. Following a null pointer still ends a run.
QUICK_BUILD = ["-O0", "--param=asan-instrumentation-with-call-threshold=0", "-fno-sanitize=null"]
# The driver frees nothing, and qemu can't run the leak checker. The kernel's work space starts as NaN.
ASAN_OPTIONS = "detect_leaks=0:malloc_fill_byte=255:max_malloc_fill_size=100000000"

CHECKS = ["matrices", "attention", "decoder"]
X86_FLAGS = {
    "sse2": {"sse2"},
    "avx2": {"avx2", "fma"},
    "avx_vnni": {"avx2", "avx_vnni"},
    "avx512": {"avx512f", "avx512bw"},
    "avx512_vnni": {"avx512bw", "avx512_vnni"},
    "avx512_bf16": {"avx512bw", "avx512_vnni", "avx512_bf16"},
}
ARM_FLAGS = {"neon": {"asimd"}, "sdot": {"asimddp"}, "i8mm": {"asimddp", "i8mm"}}
# Each set runs on a CPU that has no later one, so an instruction from a later set is a crash.
ARM_CPUS = {"neon": "cortex-a53", "sdot": "neoverse-n1", "i8mm": "max,pauth=off"}
X86_CPUS = {"sse2": "qemu64", "avx2": "Haswell"}


def own_sets():
    """Going by the system's list of this CPU's features, and not by the kernel's."""
    flags = set(Path("/proc/cpuinfo").read_text().split()) if sys.platform == "linux" else set()
    return [name for name, needed in (X86_FLAGS | ARM_FLAGS).items() if needed <= flags]


def lacking(what):
    if os.environ.get("REQUIRE_NATIVE_TOOLS"):
        pytest.fail(f"{what} is missing, and REQUIRE_NATIVE_TOOLS is set")
    pytest.skip(f"{what} is missing; .ci/run names the Debian packages that these tests use")


def tool(name):
    return shutil.which(name) or lacking(name)


def run(*command):
    environment = os.environ | {"ASAN_OPTIONS": ASAN_OPTIONS}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280, check=False)
    assert done.returncode == 0, done.stderr
    return done


def install_flags():
    """What setup.py compiles the kernel with."""
    nodes = ast.walk(ast.parse((ROOT / "setup.py").read_text()))
    return next(ast.literal_eval(node.value) for node in nodes if getattr(node, "arg", None) == "extra_compile_args")


class Builds:
    """Each is made once, in a folder that xdist's workers share. A method gives the command that runs a driver."""

    def __init__(self, folder):
        self._folder = folder

    def installed(self, *, vnni=False):
        """Around the library that users run."""
        spec = importlib.util.find_spec(KERNEL) or lacking("the kernel's library")
        return [self._link("installed", "gcc", spec.origin, vnni=vnni)]

    def sanitised(self, *, vnni=False):
        objects = self._objects("sanitised", "gcc", NATIVE.rglob("*.c"), *SANITISERS, *QUICK_BUILD)
        objects = [each for each in objects if not (vnni and each.name == "sets.o")]
        return [self._link("sanitised", "gcc", *objects, *SANITISERS, vnni=vnni)]

    def arm(self, cpu, *, sanitised=False):
        emulator, name = tool("qemu-aarch64"), "arm-sanitised" if sanitised else "arm"
        flags = [*SANITISERS, *QUICK_BUILD] if sanitised else []
        objects = self._objects(name, ARM_COMPILER, NATIVE.rglob("*.c"), *flags)
        libraries = Path(run(ARM_COMPILER, "-print-file-name=libc.so.6").stdout.strip()).resolve().parents[1]
        return [emulator, "-L", libraries, "-cpu", cpu, self._link(name, ARM_COMPILER, *objects, *flags)]

    def old_x86(self, cpu):
        return [tool("qemu-x86_64"), "-cpu", cpu, *self.installed()]

    def _objects(self, name, compiler, sources, *flags):
        """A worker first compiles the files that no other has taken, and then waits for the rest."""
        jobs = [(f"{name}/{each.stem}.o", compiler, *install_flags(), *flags, "-c", each) for each in sorted(sources)]
        for job in jobs:
            with contextlib.suppress(BlockingIOError):
                self._make(*job, locking=fcntl.LOCK_EX | fcntl.LOCK_NB)
        return [self._make(*job) for job in jobs]

    def _link(self, name, compiler, *inputs, vnni=False):
        driver = self._objects(f"driver-{compiler}", compiler, DRIVER, f"-I{NATIVE}", "-ffp-contract=off")
        if vnni:
            name, driver = f"{name}-vnni", [*driver, "-O2", VNNI]
        return self._make(f"linked-{name}", compiler, f"-I{NATIVE}", "-pthread", *driver, *inputs, "-lm")

    def _make(self, name, compiler, *arguments, locking=fcntl.LOCK_EX):
        target = self._folder / name
        target.parent.mkdir(parents=True, exist_ok=True)
        with target.with_suffix(".lock").open("w") as lock:
            fcntl.flock(lock, locking)
            if not target.exists():
                run(tool(compiler), "-Wall", "-Wextra", "-Werror", *arguments, "-o", target)
        return target


@pytest.fixture(scope="module")
def builds(tmp_path_factory):
    own = tmp_path_factory.getbasetemp()
    return Builds((own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / "native")


def arrays_of(printed):
    return {name: np.array(values, float) for name, *values in map(str.split, printed.splitlines())}


@pytest.fixture(scope="module")
def check(builds):
    """Runs a check on a set. The decoder's results are held to those of the installed library's plainest set."""

    @functools.cache
    def reference():
        return arrays_of(run(*builds.installed(), own_sets()[0], "decoder").stdout)

    def check(driver, name, part):
        done = run(*driver, name, part)
        if part == "decoder":
            found = arrays_of(done.stdout)
            assert found.keys() == reference().keys() != set()
            for array, right in reference().items():
                # Sets add floats in different orders, so a few values round to the other side in the cache's 16 bits,
                # or in a quantised input's 8. One set also rounds its inputs to bfloat16.
                is_coarse = array == "quantised.logits" or (name, array) == ("avx512_bf16", "bfloat16.logits")
                allowed = (0.06 if is_coarse else 0.002) * np.sqrt(np.mean(right**2))
                assert np.abs(found[array] - right).max() < allowed, array
        return done

    return check


def listed(driver):
    return run(*driver).stdout.split()


def test_this_cpu_is_offered_the_sets_that_its_features_allow(builds):
    assert sorted(listed(builds.installed())) == sorted(own_sets())


@pytest.mark.parametrize("part", CHECKS)
@pytest.mark.parametrize("name", own_sets())
def test_a_set_of_this_cpu_is_right_as_it_was_installed(builds, check, name, part):
    check(builds.installed(), name, part)


@pytest.mark.parametrize("part", CHECKS)
@pytest.mark.parametrize("name", own_sets())
def test_a_set_of_this_cpu_is_right_under_the_sanitisers(builds, check, name, part):
    check(builds.sanitised(), name, part)


@needs_x86
@pytest.mark.skipif("avx2" not in own_sets(), reason="only two instructions are emulated, and the rest are AVX2")
class TestAvxVnni:
    def test_it_is_preferred_to_avx2(self, builds):
        assert listed(builds.installed(vnni=True))[-3:] == ["avx_vnni", "avx2", "sse2"]

    @pytest.mark.parametrize("part", CHECKS)
    def test_it_is_right_and_in_the_encoding_that_needs_no_avx512(self, builds, check, part):
        done = check(builds.installed(vnni=True), "avx_vnni", part)
        assert ("emulated VEX" in done.stderr) == ("avx_vnni" not in own_sets())

    def test_its_products_are_right_under_the_sanitisers(self, builds, check):
        check(builds.sanitised(vnni=True), "avx_vnni", "matrices")


@needs_x86
@pytest.mark.parametrize(
    ("cpu", "sets"), [("qemu64", ["sse2"]), ("SandyBridge", ["sse2"]), ("Haswell", ["avx2", "sse2"])]
)
def test_an_older_x86_cpu_is_offered_only_the_sets_that_it_runs(builds, cpu, sets):
    assert listed(builds.old_x86(cpu)) == sets


@needs_x86
@pytest.mark.parametrize("part", CHECKS)
@pytest.mark.parametrize("name", X86_CPUS)
def test_an_x86_set_is_right_on_the_oldest_cpu_that_is_offered_it(builds, check, name, part):
    check(builds.old_x86(X86_CPUS[name]), name, part)


@pytest.mark.parametrize("sets", [["neon"], ["sdot", "neon"], ["i8mm", "sdot", "neon"]], ids=list(ARM_CPUS))
def test_an_arm_cpu_is_offered_the_sets_that_it_runs_with_the_fastest_first(builds, sets):
    assert listed(builds.arm(ARM_CPUS[sets[0]])) == sets


@pytest.mark.parametrize("part", CHECKS)
@pytest.mark.parametrize("name", ARM_CPUS)
def test_an_arm_set_is_right_under_an_emulator(builds, check, name, part):
    check(builds.arm(ARM_CPUS[name]), name, part)


# The Arm sets differ only in their products of bytes, so one of them stands for all in the other checks.
@pytest.mark.parametrize(
    ("name", "part"), [*((name, "matrices") for name in ARM_CPUS), ("neon", "attention"), ("neon", "decoder")]
)
def test_an_arm_set_is_right_under_the_sanitisers(builds, check, name, part):
    check(builds.arm(ARM_CPUS[name], sanitised=True), name, part)
