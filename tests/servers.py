"""Servers on the loopback address: S3, by moto, and a web server. Both count bytes, and take faults."""

import logging
import os
import re
import socket
import threading
import time
from contextlib import contextmanager, suppress
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


class Traffic:
    """`fault` is given each request's method, path and range, and may name what goes wrong with it."""

    def __init__(self):
        self.reset()

    def reset(self):
        self.fault, self.served, self.requests = lambda *_: None, [], []

    def meet(self, method, path, asked):
        found = re.fullmatch(r"bytes=(\d+)-(\d+)", asked or "")
        span = found and (int(found[1]), int(found[2]) + 1)
        self.requests.append((method, path))
        return span, self.fault(method, path, span)

    def bytes_of(self, ending=".safetensors"):
        return sum(size for path, size in self.served if path.endswith(ending))


@contextmanager
def _running(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    try:
        yield f"http://127.0.0.1:{server.server_port}"
    finally:
        server.shutdown()
        server.server_close()


def s3_server(traffic):
    """A fault is an HTTP status."""
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    def app(environ, start_response):
        path, query = environ["PATH_INFO"], environ["QUERY_STRING"]
        request = environ["REQUEST_METHOD"], path + "?" * bool(query) + query
        span, status = traffic.meet(*request, environ.get("HTTP_RANGE"))
        if status:
            environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
            start_response(f"{status} Injected", [])
            return [
                b"<Error><Code>%s</Code></Error>"
                % (b"SlowDown" if status == 503 else b"AccessDenied")
            ]
        if span:
            traffic.served.append((path, span[1] - span[0]))
        return moto(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    moto = create_backend_app("s3")
    return _running(make_server("127.0.0.1", 0, app, threaded=True))


def web_server(root, traffic, delay=0.0, rate=None):
    """A fault is a status, "drop", "stall", "short" or "whole". `rate` is in bytes a second, for each."""

    class Handler(SimpleHTTPRequestHandler):
        protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

        def do_GET(self):
            time.sleep(delay)
            span, fault = traffic.meet("GET", self.path, self.headers["Range"])
            if isinstance(fault, int):
                return self.send_error(fault)
            if not os.path.isfile(path := self.translate_path(self.path)):
                return super().do_GET()
            status = os.stat(path)
            start, end = span if span and fault != "whole" else (0, status.st_size)
            end = min(end, status.st_size)
            self.send_response(206 if span and fault != "whole" else 200)
            self.send_header("ETag", f'"{status.st_mtime_ns}"')
            self.send_header("Content-Range", f"bytes {start}-{end - 1}/{status.st_size}")
            self.send_header("Content-Length", end - start - (fault == "short"))
            self.end_headers()
            time.sleep(1 if fault == "stall" else 0)
            self.send_body(path, start, end - (fault in ("short", "drop")))
            if fault == "drop":
                self.connection.shutdown(socket.SHUT_RDWR)
            return traffic.served.append((urlsplit(self.path).path, end - start))

        def send_body(self, path, start, end):
            began = time.monotonic()
            with open(path, "rb") as file, suppress(ConnectionError):
                for at in range(start, end, 1 << 18):
                    size = min(1 << 18, end - at)
                    time.sleep(
                        max(began + (at + size - start) / rate - time.monotonic(), 0) if rate else 0
                    )
                    self.connection.sendfile(file, at, size)

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

        def handle_error(self, *_):
            pass  # a client may hang up

    return _running(Server(("127.0.0.1", 0), lambda *own: Handler(*own, directory=str(root))))
