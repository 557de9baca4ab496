"""Adds the page to a scheduler's web server. All use of Dask's undocumented names is here."""

from pathlib import Path
from typing import Any

import distributed.http
from tornado import web

from .board import Board
from .page import Page

NAME = "gpuflow"
_STATICS = "statics/(.*)$"


class _Handler(web.RequestHandler):
    def initialize(self, page: Page) -> None:
        self._page = page

    def get(self) -> None:
        self.set_header("Cache-Control", "no-store")
        self.write(self._page.render(self.get_query_argument("job", "")))


def add_tab(scheduler: Any, board: Board) -> str:
    """Returns the dashboard's prefix, which starts and ends with a slash."""
    application = scheduler.http_application
    patterns = (rule.matcher.regex.pattern for rule in application.wildcard_router.rules)
    prefix = next((p.removesuffix(_STATICS) for p in patterns if p.endswith(_STATICS)), "/")
    templates = Path(distributed.http.__file__).with_name("templates")
    page = Page(board, lambda: _names(scheduler), templates, _navigation(scheduler))
    application.add_handlers(".*$", [(f"{prefix}{NAME}", _Handler, {"page": page})])
    return prefix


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
