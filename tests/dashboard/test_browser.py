"""A cluster started from the command line, a job sent to it, and the tab in a real browser."""

import json
import shutil
import subprocess
import sys
from contextlib import ExitStack

import pytest
from scipy import sparse

from tests.engine.harm import eventually
from tests.helpers import T

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NAME = "<img src=x onerror=alert(1)> & co.npz"
POINTS = "document.querySelector('polyline')?.points.length"

pytestmark = [pytest.mark.alone, pytest.mark.skipif(not CHROMIUM, reason="it needs Chromium")]


@pytest.fixture
def start(tmp_path):
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((tmp_path / "log").open("a"))
            process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        yield start


def test_the_curve_grows_in_the_tab_with_no_errors(start, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api")
    file, loopback = tmp_path / "scheduler.json", ["--host", "127.0.0.1"]
    web = ["--dashboard-address", "127.0.0.1:0"]
    scheduler = start(
        "dask",
        "scheduler",
        *loopback,
        *web,
        "--port=0",
        "--dashboard-prefix=/proxy",
        f"--scheduler-file={file}",
    )
    for name in ("left", "<b>right"):
        options = ["--nthreads=1", "--no-nanny", "--no-dashboard", f"--name={name}"]
        start("dask", "worker", f"--scheduler-file={file}", *loopback, *web, *options)
    sparse.save_npz(tmp_path / NAME, T(500_000), compressed=False)
    eventually(lambda: file.exists() and file.read_text().endswith("}"), "no scheduler")
    found = json.loads(file.read_text())
    eventually(lambda: (tmp_path / "log").read_text().count("Registered to:") == 2, "no workers")
    how = ["--method=cg", "--precond=none", "--device=cpu", f"--scheduler={found['address']}"]
    job = start("gpuflow", "solve", tmp_path / NAME, *how)

    with playwright.sync_playwright() as driver:
        page, problems = driver.chromium.launch(executable_path=CHROMIUM).new_page(), []
        url = f"http://127.0.0.1:{found['services']['dashboard']}/proxy"
        eventually(lambda: page.request.get(f"{url}/gpuflow").ok, "no tab")
        page.goto(f"{url}/graph")
        page.click(".navbar >> text=gpuflow")
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.reload()
        page.wait_for_function(f"{POINTS} > 1", timeout=90_000)
        page.wait_for_function(f"{POINTS} > {min(page.evaluate(POINTS) + 3, 200)}")
        assert page.inner_text("#job .answer") == f"{NAME}: cg"
        assert sorted(page.locator("#workers .worker").all_inner_texts()) == ["<b>right", "left"]
        page.wait_for_selector("#timeline >> text=product")
        for width in (1280, 1920):
            page.set_viewport_size({"width": width, "height": 900})
            assert page.evaluate("document.documentElement.scrollWidth") <= width

        job.kill()
        page.wait_for_selector("#converging >> text=cancelled")
        page.click("#jobs >> text=prepare")
        page.wait_for_selector("#job >> text=Chosen job")
        assert not problems
        scheduler.kill()
        page.wait_for_selector("#offline")
