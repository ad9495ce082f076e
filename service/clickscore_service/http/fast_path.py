"""What every request meets first: the token, the request id, and the direct way to the scoring routes.

Those routes skip FastAPI's routing and middleware, which would cost as much as a small model does.
"""

import hmac
import re
from collections.abc import MutableMapping
from typing import Any

from starlette.types import ASGIApp, Receive, Scope, Send

from clickscore_service.http.errors import Headers, count_refusal, error_response
from clickscore_service.http.predict import INFER_PATH, PredictEndpoint

_OPEN_PATHS = frozenset(["/healthz", "/readyz", "/v2/health/live", "/v2/health/ready"])
_REQUEST_ID = re.compile(rb"[ -~]{1,200}")


class FastPathMiddleware:
    def __init__(self, routes: ASGIApp, predict: PredictEndpoint, token: str | None) -> None:
        self._routes, self._predict, self._token = routes, predict, token and token.encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._routes(scope, receive, send)
            return
        path, headers = scope["path"], dict(scope["headers"])
        infer = None if path == "/predict" else INFER_PATH.fullmatch(path)
        request_id = headers.get(b"x-request-id")
        echoed = [(b"x-request-id", request_id)] if request_id and _REQUEST_ID.fullmatch(request_id) else []
        if self._token and path not in _OPEN_PATHS and not self._knows(headers.get(b"authorization", b"")):
            reply = error_response(401, "send the header 'Authorization: Bearer TOKEN', with the server's token", path)
            count_refusal(401)
        elif path != "/predict" and not infer:
            await self._routes(scope, receive, _adding(echoed + _closing(scope, headers), send))
            return
        elif scope["method"] != "POST":
            reply = error_response(405, "this route takes POST", path)
            reply.headers.append((b"allow", b"POST"))
            count_refusal(405)
        else:
            reply = await self._predict(scope, headers, receive, echoed[0][1].decode() if echoed else None, infer)
        reply.headers = [*reply.headers, *echoed, (b"content-length", b"%d" % len(reply.body))]
        if not (send_at_once := scope.get("send_at_once")) or not send_at_once(scope, reply):
            reply.headers += _closing(scope, headers)
            await send({"type": "http.response.start", "status": reply.status, "headers": reply.headers})
            await send({"type": "http.response.body", "body": reply.body})

    def _knows(self, authorization: bytes) -> bool:
        scheme, _, token = authorization.partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(token.strip(), self._token or b"")


def _closing(scope: Scope, headers: dict[bytes, bytes]) -> Headers:
    """A client that waits for `100 Continue` may never send its body, and its next request would be read as that."""
    return [(b"connection", b"close")] if b"expect" in headers and "caller" not in scope else []


def _adding(headers: Headers, send: Send) -> Send:
    async def send_with_headers(message: MutableMapping[str, Any]) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *headers]
        await send(message)

    return send_with_headers
