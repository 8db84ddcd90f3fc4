"""Bounds on what a client may hold before its request reaches the application; uvicorn sets none."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

# Counted in whole reads, one of which may begin with the previous request's body, so it is well above a read's size.
MAX_HEAD_BYTES = 2**20


class BoundedHttp(HttpToolsProtocol):
    """A connection with no request in progress has the keep-alive time to deliver a whole request head.

    uvicorn's own timer starts only after a reply, and any byte cancels it.
    """

    _deadline: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None  # None outside a head.

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response("The request's headers are too long.")

    def on_message_begin(self) -> None:
        self._head_bytes = 0
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._cancel_deadline()
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        if not self.pipeline and not self.transport.is_closing():
            self._start_deadline()
        super().on_response_complete()

    def _start_deadline(self) -> None:
        self._cancel_deadline()
        self._deadline = self.loop.call_later(self.timeout_keep_alive, self.transport.close)

    def _cancel_deadline(self) -> None:
        if self._deadline is not None:
            self._deadline.cancel()
