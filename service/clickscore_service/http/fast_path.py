"""The innermost middleware: the token, the request id, and a direct way to the scoring routes."""

import hmac
import re

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from clickscore_service.http.errors import Headers, count_refusal, error_response
from clickscore_service.http.predict import INFER_PATH, PredictEndpoint
from clickscore_service.http.protocol import CONNECTION, HttpProtocol

_PATHS_WITHOUT_TOKEN = frozenset(["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"])
_REQUEST_ID = re.compile(rb"[ -~]{1,200}")


def is_scoring_path(path: str) -> bool:
    return path == "/predict" or bool(INFER_PATH.fullmatch(path))


def route_path(scope: Scope) -> str:
    """A request's path within this application, which may be mounted under a prefix."""
    path: str = scope["path"]
    prefix = scope.get("root_path")
    return path.removeprefix(prefix) if prefix and path.startswith(f"{prefix}/") else path


class FastPathMiddleware:
    """Checks the token and echoes the request id. Scoring requests go straight to `endpoint`, and others to `app`."""

    def __init__(self, app: ASGIApp, endpoint: PredictEndpoint, token: str | None) -> None:
        self.app, self._endpoint, self._token = app, endpoint, token and token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self.app(scope, receive, send)
            return
        path, headers = route_path(scope), dict(scope["headers"])
        infer_match = None if path == "/predict" else INFER_PATH.fullmatch(path)
        request_id = headers.get(b"x-request-id")
        echoed = [(b"x-request-id", request_id)] if request_id and _REQUEST_ID.fullmatch(request_id) else []
        if self._token and path not in _PATHS_WITHOUT_TOKEN and not self._is_authorized(headers):
            response = error_response(
                401, "send the header 'Authorization: Bearer TOKEN', with the server's token", path
            )
            count_refusal(401)
        elif path != "/predict" and not infer_match:
            await self.app(scope, receive, _add_headers(send, echoed + _close_if_unread(scope, headers)))
            return
        elif scope["method"] != "POST":
            response = error_response(405, "this route takes POST", path)
            response.headers.append((b"allow", b"POST"))
            count_refusal(405)
        else:
            response = await self._endpoint(
                scope, headers, receive, echoed[0][1].decode() if echoed else None, infer_match
            )
        response.headers = [*response.headers, *echoed, (b"content-length", b"%d" % len(response.body))]
        connection: HttpProtocol | None = scope.get(CONNECTION)
        if not (connection and connection.try_write(send, response)):
            response.headers += _close_if_unread(scope, headers)
            await send({"type": "http.response.start", "status": response.status, "headers": response.headers})
            await send({"type": "http.response.body", "body": response.body})

    def _is_authorized(self, headers: dict[bytes, bytes]) -> bool:
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token or b"")


def _close_if_unread(scope: Scope, headers: dict[bytes, bytes]) -> Headers:
    """The header that ends a connection on which a body may still be owed.

    A client that waits for `100 Continue` may never send its body, and its next request would be read as that.
    """
    return [(b"connection", b"close")] if b"expect" in headers and CONNECTION not in scope else []


def _add_headers(send: Send, headers: Headers) -> Send:
    async def send_with_headers(message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message.get("headers", ()), *headers]
        await send(message)

    return send_with_headers
