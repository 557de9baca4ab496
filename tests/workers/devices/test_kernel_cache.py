"""The kernel cache, and the compiler's deadline. A hang trips pytest's timeout."""

import fcntl
import os
import shutil
import signal
import stat
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import chain

import dask.config
import psutil
import pytest

import gpuflow as gf
from gpuflow_workers.devices import kernel_cache
from gpuflow_workers.devices.compilers import CCompiler
from gpuflow_workers.devices.kernel_cache import binaries
from tests.helpers import total

SIZE = 4000


class Echo:
    """A compiler whose binary is its source, padded."""

    identity = "echo"
    render = str

    def __init__(self, meanwhile=lambda: None):
        self.meanwhile = meanwhile

    def batches(self, texts):
        return {text: [text] for text in texts}

    def compile(self, text, target, cancelled):
        self.meanwhile()
        target.write_text(text.ljust(SIZE))


def from_disk(text, compiler=None):
    (binary,) = binaries(compiler or Echo(), [text])
    assert binary.contents.decode() == str(text).ljust(SIZE)
    return binary.from_disk


def entries(folder):
    return sorted(folder.glob("?" * 64))


@pytest.fixture(autouse=True)
def folder(tmp_path):
    with dask.config.set({"gpuflow.cache-directory": tmp_path / "cache"}):
        yield tmp_path / "cache" / f"kernels-{os.geteuid()}"


def flip_a_bit(contents):
    return contents[:-99] + bytes([contents[-99] ^ 1]) + contents[-98:]


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:-1], lambda b: b + b, flip_a_bit])
def test_a_damaged_entry_is_rebuilt(folder, damage):
    from_disk("a")
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [from_disk("a"), from_disk("a")] == [False, True]


def test_an_entry_does_not_pass_for_another(folder):
    binaries(Echo(), "ab")
    shutil.copy(*entries(folder))
    assert from_disk("a") != from_disk("b")


def test_damage_reaches_neither_a_running_engine_nor_the_next(folder):
    with gf.Engine(device="cpu"):
        assert float(gf.sync_in(1) + 1) == 2
        for entry in entries(folder):
            os.truncate(entry, 1000)
        assert float(gf.sync_in(2) + 1) == 3
    with gf.Engine(device="cpu") as engine:
        assert float(gf.sync_in(3) + 1) == 4
        assert total(engine, "kernels_compiled") > 0 == total(engine, "kernels_from_disk")


def test_what_others_could_have_written_is_not_loaded(folder):
    from_disk("a")
    (entry,) = entries(folder)
    for path in (folder.parent, folder, entry):
        path.chmod(0o777)
    assert [from_disk("a"), from_disk("a")] == [False, True]
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder.parent, folder, entry)]
    assert modes == [0o777, 0o700, 0o600]


def test_another_users_folder_is_refused(folder, monkeypatch):
    from_disk("a")
    other = os.geteuid() + 1
    folder.rename(folder.with_name(f"kernels-{other}"))
    monkeypatch.setattr(os, "geteuid", lambda: other)
    with pytest.raises(gf.Error, match=r"another user; set gpuflow\.cache-directory"):
        from_disk("a")


def test_a_link_in_place_of_the_folder_is_refused(folder, tmp_path):
    folder.parent.mkdir()
    folder.symlink_to(tmp_path)
    with pytest.raises(gf.Error, match="cache-directory"):
        from_disk("a")


def test_the_least_recently_used_go_first_and_other_files_stay(folder):
    from_disk("favourite")
    users_files = [folder.parent / ("0" * 64), folder / "notes"]
    left_by_a_killed_writer = folder / ("1" * 64)
    for path in (*users_files, left_by_a_killed_writer):
        path.touch()
    with dask.config.set({"gpuflow.cache-size": "40 kiB"}):
        for number in range(25):
            for entry in entries(folder):  # the file system's clock is coarse
                os.utime(entry, (0, entry.stat().st_mtime - 1))
            assert from_disk("favourite") and not from_disk(number)
            assert sum(path.stat().st_size for path in folder.iterdir()) <= 40 * 1024
    assert from_disk(24) and from_disk(18) and not from_disk(0)
    assert all(path.exists() for path in users_files) and not left_by_a_killed_writer.exists()


def test_a_large_cache_is_seldom_scanned_and_stays_in_its_limit(folder, monkeypatch):
    limit, trim, found = 400 * SIZE, kernel_cache._Folder._trim, []

    def measure_and_trim(self):
        found.append(sum(entry.stat().st_size for entry in entries(folder)))
        trim(self)

    monkeypatch.setattr(kernel_cache._Folder, "_trim", measure_and_trim)
    folder.mkdir(parents=True)
    with (folder / ("1" * 64)).open("wb") as old:
        old.truncate(limit * 8 // 10)
    with dask.config.set({"gpuflow.cache-size": limit}):
        for number in range(60):
            from_disk(number)
    assert 0 < len(found) < 30 and 0.9 * limit < max(found) <= limit


def test_a_cache_of_no_size_keeps_nothing(folder):
    with dask.config.set({"gpuflow.cache-size": 0}):
        assert not from_disk("a") and not entries(folder)


@pytest.mark.parametrize("setting", ["gpuflow.cache-size", "gpuflow.compile-timeout"])
@pytest.mark.parametrize("value", ["plenty", -1, None])
def test_a_bad_setting_is_named(setting, value):
    with dask.config.set({setting: value}), pytest.raises(gf.Error, match=setting):
        from_disk("a")
        CCompiler("cc")


def test_concurrent_writers_compile_a_kernel_once():
    slow = Echo(lambda: time.sleep(0.05))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(from_disk, "aaaa", [slow] * 4)) == [False, True, True, True]


def test_writers_of_overlapping_batches_each_get_all_their_kernels():
    joining = Echo(lambda: time.sleep(0.02))
    joining.batches = lambda texts: {"".join(texts): texts}
    wanted = ["abc", "cba", "cd", "da"]
    with ThreadPoolExecutor(4) as pool:
        served = zip(
            "".join(wanted), chain(*pool.map(binaries, [joining] * 4, wanted)), strict=True
        )
    compiled = []
    for text, binary in served:
        assert text in binary.contents.decode()
        compiled += text * (not binary.from_disk)
    assert sorted(compiled) == list("abcd")


def test_the_folder_may_be_deleted_at_any_time(folder):
    deleting = Echo(lambda: shutil.rmtree(folder.parent, ignore_errors=True))
    assert not from_disk("a", deleting)
    with dask.config.set({"gpuflow.cache-size": "12 kiB"}), ThreadPoolExecutor(4) as pool:
        served = pool.map(from_disk, "abcde" * 30, [deleting, Echo(), Echo()] * 50)
        assert len(list(served)) == 150


def test_a_frozen_writer_is_overtaken(folder, monkeypatch):
    monkeypatch.setattr(kernel_cache, "_PATIENCE_SECONDS", 0.05)
    from_disk("a")
    with entries(folder)[0].open("wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert [from_disk("a"), from_disk("a")] == [False, True]


@pytest.fixture
def hanging(tmp_path):
    """A C compiler that waits for a child, and a function that gives the child once it runs."""
    pipe, compiler = tmp_path / "child", CCompiler("cc")
    os.mkfifo(pipe)
    compiler.command = ["sh", "-c", f"sleep 1000 & echo $! > {pipe}; wait"]
    compiler.render = str
    with ThreadPoolExecutor(1) as pool:
        yield compiler, pool.submit(lambda: int(pipe.read_text())).result


def wait_for_the_end_of(pid):
    with suppress(psutil.NoSuchProcess):
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.01)


def test_a_compiler_that_hangs_is_stopped_with_its_children(hanging, monkeypatch):
    compiler, child = hanging
    wait = compiler._wait  # the deadline counts from when the child runs
    monkeypatch.setattr(compiler, "_wait", lambda *args: child() and wait(*args))
    deadline = dask.config.set({"gpuflow.compile-timeout": "100 ms"})
    with deadline, pytest.raises(gf.Error, match=r"stopped after 0\.1 seconds.*compile-timeout"):
        binaries(compiler, ["a"])
    wait_for_the_end_of(child())


def test_an_interrupt_stops_the_compiler(hanging):
    compiler, child = hanging

    def interrupt():
        child()
        signal.raise_signal(signal.SIGINT)  # in this thread, so it does not wake the main one

    with dask.config.set({"gpuflow.compile-timeout": "1 hour"}), pytest.raises(KeyboardInterrupt):
        threading.Thread(target=interrupt).start()
        binaries(compiler, ["a"])
    wait_for_the_end_of(child())
