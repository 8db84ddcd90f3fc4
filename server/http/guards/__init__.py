"""The checks that come before any route. Each guard is plain ASGI, so streams and disconnects pass through."""
