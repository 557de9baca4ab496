"""A cluster started from the command line, jobs sent to it, and the tab in a real browser."""

import inspect
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import count
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from scipy import sparse

import gpuflow as gf
from gpuflow.dashboard.board import KEPT_JOBS
from tests.dashboard.test_record import ENDLESS, named, running
from tests.engine.harm import doom_after_a_checkpoint, eventually, one_warning, open_engine
from tests.helpers import T

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NAME = "<img src=x onerror=alert(1)> & co.npz"
WIDTHS = 960, 1280
PATIENCE = 60_000
POINTS = "document.querySelector('polyline')?.points.length"
HAS_GREEN = """() => !getComputedStyle(document.querySelector("main")).filter.includes("grayscale")
  && [...document.querySelectorAll(":is(#job, #converging, #waiting, #residual, .shown) *")]
    .map((node) => getComputedStyle(node))
    .flatMap((style) => [style.color, style.fill, style.stroke])
    .map((colour) => (colour.match(/\\d+/g) ?? []).map(Number))
    .some(([red, green, blue]) => green > red + 30 && green > blue + 30)"""

pytestmark = [pytest.mark.alone, pytest.mark.skipif(not CHROMIUM, reason="it needs Chromium")]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its scheduler and its workers are processes of their own, which a test may stop."""
    folder = tmp_path_factory.mktemp("cluster")
    file = folder / "scheduler.json"
    common = [f"--scheduler-file={file}", "--host=127.0.0.1", "--dashboard-address=127.0.0.1:0"]
    with ExitStack() as stack:

        def start(*command):
            log = stack.enter_context((folder / "log").open("a"))
            process = subprocess.Popen([sys.executable, "-m", *command], stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            return process

        def add_worker(name):
            options = ["--nthreads=1", "--no-nanny", "--no-dashboard", f"--name={name}"]
            return start("dask", "worker", *common, *options)

        scheduler = start("dask", "scheduler", *common, "--port=0", "--dashboard-prefix=/proxy")
        workers = {name: add_worker(name) for name in ("left", "<b>right")}
        eventually(lambda: file.exists() and file.read_text().endswith("}"), "no scheduler")
        found = json.loads(file.read_text())
        client = stack.enter_context(Client(found["address"], set_as_default=False))
        client.wait_for_workers(2, timeout=120)
        url = f"http://127.0.0.1:{found['services']['dashboard']}/proxy"
        yield SimpleNamespace(
            client=client,
            url=url,
            scheduler=scheduler,
            workers=workers,
            start=start,
            add_worker=add_worker,
        )


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=PATIENCE)
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM)


@pytest.fixture
def engine(cluster):
    with gf.Engine(cluster.client, device="cpu") as engine:
        yield engine


@pytest.fixture
def pages(browser, cluster, engine):
    """The tab at each width. They are open throughout a test, and no script may fail in them."""
    pages, problems = [], []
    for width in WIDTHS:
        pages.append(page := browser.new_page(viewport={"width": width, "height": 700}))
        page.set_default_timeout(PATIENCE)
        page.on("console", lambda message: problems.append(message.text))
        page.on("pageerror", lambda error: problems.append(error.message))
        page.on("dialog", lambda dialog: problems.append(dialog.message))
        page.goto(f"{cluster.url}/gpuflow")
    yield pages
    for page in pages:
        page.close()
    assert not problems


@contextmanager
def stopped(process):
    os.kill(process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(process.pid, signal.SIGCONT)


def converging_for_ever():
    def step(t):
        gf.watch(np.exp(-0.01 * t.sum()))
        return t + 1

    return gf.loop(step, gf.sync_in(np.zeros(2), split=gf.split.Block()), steps=ENDLESS)


def brief_job(name):
    with gf.job(name):
        float(gf.zeros(3).sum())


def verdict(page):
    return expect(page.locator("#converging .answer"))


def await_new_figures(page):
    for _ in range(2):
        expect(page.locator("#job")).not_to_have_text(page.inner_text("#job"), use_inner_text=True)


def test_the_curve_of_a_command_grows_in_the_tab(cluster, pages, tmp_path):
    sparse.save_npz(tmp_path / NAME, T(500_000), compressed=False)
    address = cluster.client.scheduler.address
    how = ["--method=cg", "--precond=none", "--device=cpu", f"--scheduler={address}"]
    job, page = cluster.start("gpuflow", "solve", tmp_path / NAME, *how), pages[0]
    try:
        with page.context.browser.new_page() as other:
            other.goto(f"{cluster.url}/graph")
            other.click(".navbar >> text=gpuflow")
            other.wait_for_selector("#job")
        expect(page.locator("#job .answer")).to_have_text(f"{NAME}: cg")
        page.wait_for_function(f"{POINTS} > 1")
        page.wait_for_function(f"{POINTS} > {min(page.evaluate(POINTS) + 3, 200)}")
        assert sorted(page.locator("#workers .worker").all_inner_texts()) == ["<b>right", "left"]
        page.wait_for_selector("#timeline >> text=product")
    finally:
        job.kill()
    verdict(page).to_have_text("Cancelled")


def test_a_loop_that_has_diverged_says_so(pages):
    A, b = gf.gallery.poisson2d(300), np.ones(90_000)

    def richardson(x):
        r = b - A @ x
        gf.watch(np.linalg.norm(r), target=1e-3)
        return x + 0.3 * r

    with gf.job("plate"):
        assert np.isnan(gf.loop(richardson, np.zeros(90_000), steps=2500).compute()).any()
    for page in pages:
        verdict(page).to_have_text("Diverged")
        expect(page.locator("#converging")).to_contain_text("residual nan, target 1.0e-03")
        assert not page.evaluate(HAS_GREEN)


def test_a_solve_that_outlives_a_worker_is_one_job_with_its_whole_curve(cluster, pages):
    def is_spare(dask_worker):
        return dask_worker.name == "spare"

    client, n = cluster.client, 20_000
    cluster.add_worker("spare")
    client.wait_for_workers(3, timeout=120)
    spare = next(address for address, is_it in client.run(is_spare).items() if is_it)
    with open_engine(client) as engine:
        doom_after_a_checkpoint(client, choose=lambda _: spare)
        with gf.job("hardy"), one_warning("from a checkpoint"):
            _, info = gf.linalg.cg(T(n), np.ones(n))
        residuals = named(engine, "hardy", "cg")["residuals"]
    assert residuals[0][0] <= 32 and len(residuals) > 100
    for page in pages:
        verdict(page).to_have_text("Converged")
        expect(page.locator("#job")).to_contain_text(f"{info.iterations:,} iterations")
        expect(page.locator("#job")).to_contain_text("resumed once")
        assert page.locator("#jobs tr", has_text="hardy: cg").count() == 1
        assert page.locator("#jobs tr:has-text('hardy') .bad").count() == 0
        assert page.evaluate(POINTS) >= len(residuals) - 1 and page.evaluate(HAS_GREEN)


def test_a_plateau_is_stalled_until_its_limit(pages):
    class SeenError(Exception):
        pass

    def hold(x):
        if next(cycles) == 15:
            has_been_seen.wait()
            raise SeenError

    n, cycles, has_been_seen = 40_000, count(1), threading.Event()
    b = 0.2 + np.random.default_rng(0).normal(size=n)
    options = {"restart": 3, "maxiter": 8000, "rtol": 1e-12, "callback_type": "x"}
    with ThreadPoolExecutor(1) as thread:
        solving = thread.submit(gf.linalg.gmres, T(n), b, callback=hold, **options)
        try:
            for page in pages:
                verdict(page).to_have_text("Stalled", timeout=3 * PATIENCE)  # it compiles first
                expect(page.locator("#job")).to_contain_text(re.compile("at most .* left"))
        finally:
            has_been_seen.set()
        assert isinstance(solving.exception(), SeenError)


def test_a_frozen_worker_or_scheduler_is_named_even_in_a_card_with_a_selection(
    cluster, engine, pages
):
    def select_the_verdict():
        for page in pages:
            verdict(page).to_have_text("Converging")
            page.dblclick("#converging .answer", position={"x": 20, "y": 12})
            page.wait_for_function(HAS_GREEN)

    with running(engine, converging_for_ever(), bool):
        select_the_verdict()
        with stopped(cluster.workers["<b>right"]):
            for page in pages:
                verdict(page).to_have_text(re.compile(r"No word from worker <b>right for \d"))
                expect(page.locator("#converging")).to_contain_text("figures of this job are old")
                expect(page.locator("#workers tr", has_text="right")).to_contain_text("silent for")
                assert "left</b>" not in page.inner_html("#job") and not page.evaluate(HAS_GREEN)
        select_the_verdict()
        with stopped(cluster.scheduler):
            for page in pages:
                expect(page.locator("#offline")).to_be_in_viewport(ratio=1)
                expect(page.locator("#offline")).to_contain_text(re.compile(r"are \d+ s old"))
                assert not page.evaluate(HAS_GREEN)
        for page in pages:
            expect(page.locator("#offline")).to_be_hidden()


def test_scroll_focus_and_selection_stay_while_a_job_runs(engine, pages):
    scrolled = "[scrollY, document.querySelector('.scroll').scrollTop]"
    focused = "document.activeElement.textContent"
    for number in range(24):
        brief_job(f"row {number}")
    with running(engine, converging_for_ever(), lambda job: job["iterations"]):
        for page in pages:
            # The page may still show an earlier test's job of this name.
            expect(page.locator("#jobs a").nth(1)).to_have_text("row 23: sync")
            expect(page.locator("#job")).to_contain_text("iterations")
            page.focus("#jobs >> text=under test")
            for name in ("row 23", "row 22"):
                page.keyboard.press("Tab")
                await_new_figures(page)
                assert page.evaluate(focused) == f"{name}: sync"

            page.evaluate("""() => {
              const text = document.querySelector("#job p > b").nextSibling;
              const at = text.data.indexOf("iterations");
              getSelection().setBaseAndExtent(text, at, text, at + 10);
            }""")
            await_new_figures(page)
            assert page.evaluate("getSelection().toString()") == "iterations"

            link = page.get_by_role("link", name="row 1: sync")
            page.evaluate("scrollTo(0, 40)")
            link.scroll_into_view_if_needed()
            before = page.evaluate(scrolled)
            link.click()
            expect(page.locator("#job .answer")).to_have_text("row 1: sync")
            assert all(before) and page.evaluate(scrolled)[1] == before[1]
            expect(link).to_be_in_viewport()
            expect(link).to_be_focused()
            page.go_back()
            expect(page.locator("#job .answer")).to_have_text("under test: loop")


def test_a_chosen_job_stays_when_its_script_runs_again_and_is_then_said_to_be_gone(
    cluster, engine, pages
):
    def script():
        with gf.Engine(cluster.client, device="cpu"):
            brief_job("again")
            brief_job("afterwards")

    script()
    for page in pages:
        page.click("#jobs >> text=again: sync")
        expect(page.locator("#job h2")).to_contain_text("Chosen job")
    eventually(lambda: script() or named(engine, "again")["runs"] > 2, "no run was brief")
    brief_job("latest")
    for page in pages:
        expect(page.locator("#jobs")).to_contain_text("latest")
        expect(page.locator("#job .answer")).to_have_text("again: sync")
        expect(page.locator(".shown")).to_contain_text("again: sync")
    for number in range(KEPT_JOBS):
        brief_job(f"filler {number}")
    for page in pages:
        expect(page.locator("#job .answer")).to_have_text("This job is gone")
        assert page.locator(".shown").count() == 0
        page.click("text=follow the latest")
        expect(page.locator("#job .answer")).to_contain_text("filler")


def test_nothing_is_covered_or_cut_off_at_any_width(engine, pages):
    cut_off = """[...document.querySelectorAll("html, section, section p, .scroll, #workers td")]
      .filter((node) => node.scrollWidth > node.clientWidth).map((node) => node.outerHTML)"""
    with gf.job("a long name " * 9):
        gf.linalg.cg(gf.gallery.poisson2d(400), np.ones(160_000), maxiter=300)
    page = pages[0]
    verdict(page).to_have_text("Not converged (maxiter)")
    for width in (400, 850, 900, 901, *WIDTHS, 1024, 1151, 1920):
        page.set_viewport_size({"width": width, "height": 700})
        bar, main = (page.locator(part).bounding_box() for part in (".navbar", "main"))
        assert bar["y"] + bar["height"] <= main["y"]
        assert width < 850 or not page.evaluate(cut_off)
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_failed_job_shows_the_line_that_raised(pages):
    def reader(x):
        return json.loads(f"<img src=x onerror=alert({len(x)})>")

    with gf.job("named"), pytest.raises(json.JSONDecodeError):
        gf.on_host(reader, gf.zeros(3), like=np.zeros(3)).compute()
    line = inspect.getsourcelines(reader)[1] + 1
    for page in pages:
        verdict(page).to_contain_text("JSONDecodeError: Expecting value")
        for place in (
            f"raised at test_browser.py:{line}",
            f"started at test_browser.py:{line + 3}",
        ):
            expect(page.get_by_text(place)).to_be_in_viewport(ratio=1)
        assert not page.evaluate(HAS_GREEN)
