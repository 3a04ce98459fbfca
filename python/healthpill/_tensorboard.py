"""A TensorBoard plugin, with which its Graphs page draws the pills of a store in its logdir.

That page still asks a plugin named `debugger` for pills, though TensorBoard no longer has one.
This one passes the questions on to `healthpill view`.
"""

import http.client
import json
import os
import re
import secrets
import shutil
import subprocess
import sysconfig
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tensorboard.plugins import base_plugin
from werkzeug import Request, Response

_STORE_FILE = "healthpill.db"
_TIMEOUT_SECONDS = 120

# Each route's method, and what it answers while there is no store.
_ROUTES = {"/health_pills": ("POST", "{}"), "/numerics_alert_report": ("GET", "[]")}
# By the last three, `healthpill view` tells a post from another site.
_PASSED_HEADERS = ("Content-Type", "Host", "Origin", "Sec-Fetch-Site")
_HEADERS = {"X-Content-Type-Options": "nosniff", "Cache-Control": "no-store"}

# Becomes the command in its arguments, and ends its own process group when its input closes.
# That happens however we end, also by SIGKILL.
_UNTIL_INPUT_CLOSES = 'exec 3<&0; { read -r _ <&3; kill 0; } >&- 2>&- & exec "$@"'

# TensorBoard gives every plugin a tab, which would be blank without this.
_TAB = """export function render() {
  document.body.style = "margin: 0; padding: 2em; font: 15px sans-serif; background: white";
  document.body.textContent =
    'Open Graphs and turn on "Show health pills". ' +
    "They come from the healthpill store in TensorBoard's --logdir.";
}
"""


class DebuggerPlugin(base_plugin.TBPlugin):
    plugin_name = "debugger"

    def __init__(self, context: Any) -> None:
        # Under --logdir_spec there is no logdir.
        self._logdir = Path(os.path.expanduser(context.logdir)) if context.logdir else None
        self._lock = threading.Lock()
        self._view: _View | None = None  # Guarded by _lock.

    def is_active(self) -> bool:
        return self._logdir is not None and os.path.isfile(self._logdir / _STORE_FILE)

    def frontend_metadata(self) -> Any:
        return base_plugin.FrontendMetadata(
            tab_name="Health pills", es_module_path="/tab.js", disable_reload=True
        )

    def get_plugin_apps(self) -> dict[str, Callable[..., Any]]:
        tab = Response(_TAB, headers=_HEADERS, content_type="text/javascript")
        return {"/tab.js": tab, **dict.fromkeys(_ROUTES, Request.application(self._answer))}

    def _answer(self, request: Request) -> Response:
        route = request.path[request.path.rindex("/") :]
        if not self.is_active():
            return _answer_without_store(request, route)
        try:
            return self._running_view().ask(request, route)
        except (OSError, http.client.HTTPException) as error:
            return _error(500, f"cannot read the pills in {self._logdir}: {error}")

    def _running_view(self) -> "_View":
        assert self._logdir is not None
        with self._lock:
            if self._view is None or self._view.has_ended():
                self._view = _View(self._logdir)
            return self._view


class _View:
    """A `healthpill view` on loopback, which answers only this process and ends with it."""

    def __init__(self, logdir: Path) -> None:
        command = [_find_program(), "view", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0"]
        self._token = secrets.token_hex(16)
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _UNTIL_INPUT_CLOSES, "sh", *command],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"HEALTHPILL_TOKEN": self._token},
            start_new_session=True,
        )
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if address := re.search(rb" at http://127\.0\.0\.1:(\d+)/$", line):
                self._port = int(address[1])
                return
        self._process.communicate()
        raise OSError("`healthpill view` did not start; TensorBoard's own output says why")

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask(self, request: Request, route: str) -> Response:
        path = f"/data/plugin/debugger{route}?{request.query_string.decode('latin-1')}"
        headers = {key: request.headers[key] for key in _PASSED_HEADERS if key in request.headers}
        headers["Authorization"] = f"Bearer {self._token}"
        # Unlike urllib, this ignores any proxy in the environment.
        connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=_TIMEOUT_SECONDS)
        try:
            connection.request(request.method, path, request.get_data() or None, headers)
            answer = connection.getresponse()
            response = _json(answer.status, answer.read())
        finally:
            connection.close()
        if allowed := answer.getheader("Allow"):
            response.headers["Allow"] = allowed
        return response


def _find_program() -> str:
    beside_python = shutil.which("healthpill", path=sysconfig.get_path("scripts"))
    program = beside_python or shutil.which("healthpill")
    if program is None:
        raise OSError("the healthpill program is neither beside Python nor on the PATH")
    return program


def _answer_without_store(request: Request, route: str) -> Response:
    # The Graphs page offers pills even if the plugin is inactive, so having none is no error.
    method, nothing = _ROUTES[route]
    if request.method.replace("HEAD", "GET") == method:
        return _json(200, nothing)
    response = _error(405, f"{request.path} takes {method}")
    response.headers["Allow"] = method
    return response


def _error(status: int, why: str) -> Response:
    return _json(status, json.dumps({"error": why}))


def _json(status: int, body: str | bytes) -> Response:
    return Response(body, status, _HEADERS, content_type="application/json")
