"""The dashboard and the API's own page. They hold no data, and load nothing from elsewhere."""

from importlib.resources import files

from fastapi import FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles
from starlette.types import Scope

_FOLDER = files("fedfit_coordinator") / "dashboard"

_OWN_ONLY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_POLICIES = {
    "index.html": f"{_OWN_ONLY}; img-src 'self'; require-trusted-types-for 'script'",
    "docs.html": f"{_OWN_ONLY}; img-src 'self' data:",
}

# Without this a browser could mix two releases' scripts after an upgrade.
_ALWAYS_ASK = {"Cache-Control": "no-cache"}


class _Assets(StaticFiles):
    # By our own table: Windows' registry can call a script plain text, which then does not run.
    _TYPES = {"js": "text/javascript", "css": "text/css", "svg": "image/svg+xml"}  # noqa: RUF012

    async def get_response(self, path: str, scope: Scope) -> Response:
        response = await super().get_response(path, scope)
        media_type = self._TYPES.get(path.rpartition(".")[2], "text/plain")
        response.headers.update(_ALWAYS_ASK | {"Content-Type": f"{media_type}; charset=utf-8"})
        return response


def install_pages(app: FastAPI) -> None:
    for path, name in (("/", "index.html"), ("/docs", "docs.html")):

        async def page(_: Request, name: str = name) -> Response:
            headers = {"Content-Security-Policy": _POLICIES[name], "Referrer-Policy": "no-referrer"}
            return FileResponse(str(_FOLDER / name), headers=_ALWAYS_ASK | headers)

        app.add_route(path, page, include_in_schema=False)
    app.mount("/assets", _Assets(directory=str(_FOLDER / "assets")))
    app.mount("/swagger", _Assets(packages=[("fastapi_offline", "static")]))
