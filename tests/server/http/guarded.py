"""The guards around an application that only echoes, and the settings of the shared real server."""

import asyncio

import httpx
from starlette.requests import Request
from starlette.responses import Response

from trueodds.server.flags import ServeFlags
from trueodds.server.http.guards.stack import GuardedApp

KEY, OTHER_KEY = "first-secret-key", "second-secret-key"
ROWS, WAITING, MAX_UNREAD = 8, 16, 1024


async def echo(scope, receive, send):
    request = Request(scope, receive)
    await Response(await request.body(), media_type=request.headers["content-type"])(scope, receive, send)


def ask(path="/v1/echo", *, flags=None, method="POST", url="http://127.0.0.1:8000", **request):
    async def call():
        app = GuardedApp(echo, ServeFlags(model="echo", **flags or {}), count=lambda status: None)
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url=url) as client:
            return await client.request(method, path, **request)

    return asyncio.run(call())


def error_of(reply, status):
    assert reply.status_code == status, reply.text
    error = reply.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error
