"""Adds the page to a scheduler's web server. All use of Dask's undocumented names is here."""

from pathlib import Path
from typing import Any

import distributed.http
from distributed.diagnostics.task_stream import TaskStreamPlugin
from tornado import web

from .board import Board
from .jobs import JobRecord
from .page import Page

NAME = "gpuflow"
_STATICS = "statics/(.*)$"


class _Handler(web.RequestHandler):
    def initialize(self, page: Page) -> None:
        self._page = page

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(self._page.render(self.get_query_argument("job", "")))


def add_tab(scheduler: Any, board: Board) -> tuple[str, bool]:
    """Returns the dashboard's prefix, between slashes, and whether it is served over TLS."""
    application = scheduler.http_application
    patterns = (rule.matcher.regex.pattern for rule in application.wildcard_router.rules)
    prefix = next((p.removesuffix(_STATICS) for p in patterns if p.endswith(_STATICS)), "/")
    templates = Path(distributed.http.__file__).with_name("templates")
    page = Page(board, lambda: _names(scheduler), templates, _navigation(scheduler))
    application.add_handlers(".*$", [(f"{prefix}{NAME}", _Handler, {"page": page})])
    return prefix, bool(scheduler.http_server.ssl_options)


def _names(scheduler: Any) -> dict[str, str]:
    return {address: str(worker.name) for address, worker in scheduler.workers.items()}


def _navigation(scheduler: Any) -> dict[str, Any]:
    """The bar's variables, which Dask's own pages share. Without those pages it has only ours."""
    if not any(hasattr(app, "app_paths") for app in scheduler.http_application.applications):
        return {"pages": [NAME]}
    from distributed.dashboard.scheduler import template_variables

    variables = template_variables(scheduler)
    if NAME not in variables["pages"]:
        variables["pages"].append(NAME)
    return variables


def add_to_task_stream(scheduler: Any, job: JobRecord) -> None:
    """Shows a job as a task on each worker. Dask sees only leases, which run many jobs each."""
    if (stream := scheduler.plugins.get(TaskStreamPlugin.name)) and job.started:
        span = {"action": "compute", "start": job.started, "stop": job.ended}
        status = "error" if job.state in ("failed", "lost") else "OK"
        for rank, address in enumerate(job.members):
            facts = {"worker": address, "thread": 0, "status": status, "nbytes": 0}
            stream.transition(
                f"{job.gang}-{rank}", "processing", "memory", startstops=[span], **facts
            )
