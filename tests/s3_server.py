"""A real S3 server, SeaweedFS, that listens only on loopback and knows only dummy keys."""

import contextlib
import http.client
import http.server
import json
import socket
import subprocess
import threading
import time

from support import wait_until

KEY, SECRET = "dummy-access-key", "dummy-secret-key"
BUCKET = "traces"
# About 20 s after it starts, the server briefly answers with older versions of objects.
_SETTLE_SECONDS = 30
_started = {}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


def await_settled(port):
    time.sleep(max(_started[port] + _SETTLE_SECONDS - time.monotonic(), 0))


def options_for(port):
    return {
        "key": KEY,
        "secret": SECRET,
        "endpoint_url": f"http://127.0.0.1:{port}",
        "client_kwargs": {"region_name": "us-east-1"},
    }


@contextlib.contextmanager
def running_server(weed, folder):
    """Run the server in `folder`, and yield its S3 port."""
    import s3fs

    services = [
        f"{s}.port{kind}" for s in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")
    ]
    ports = dict(zip(services, free_ports(len(services)), strict=True))
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = {
        **ports,
        **dict.fromkeys(["ip", "ip.bind", "s3.ip.bind"], "127.0.0.1"),
        "dir": ".",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.port.iceberg": 0,
        "s3.localSocket": "s3.sock",
        "filer.localSocket": "filer.sock",
        "master.telemetry": "false",
        "master.volumeSizeLimitMB": 1024,
        "volume.max": 100,
        "volume.minFreeSpace": 0,
    }
    command = [weed, "server", *(f"-{name}={value}" for name, value in flags.items())]

    def serving():
        assert process.poll() is None, (folder / "log").read_text()[-2000:]
        try:
            socket.create_connection(("127.0.0.1", ports["s3.port"])).close()
            fs.makedirs(BUCKET, exist_ok=True)
            fs.pipe_file(f"{BUCKET}/ready", b"yes")
        except OSError:
            return False
        return True

    fs = s3fs.S3FileSystem(**options_for(ports["s3.port"]))
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(serving)
            _started[ports["s3.port"]] = time.monotonic()
            yield ports["s3.port"]
        finally:
            process.kill()


@contextlib.contextmanager
def relay(port):
    """Run a `Relay`: a route to the server that a test can break."""
    with Relay(port) as server:
        thread = threading.Thread(target=server.serve_forever, args=(0.05,))
        thread.start()
        try:
            yield server
        finally:
            server.shutdown()
            thread.join()


class Relay(http.server.ThreadingHTTPServer):
    """Passes requests on, but answers 503 to those for which `refuses(method, path)` is true.

    If `cuts(method, path)` is, the server gets only the headers, as from a client that then died.
    """

    def __init__(self, upstream):
        super().__init__(("127.0.0.1", 0), _Relayed)
        self.upstream, self.refused = upstream, 0
        self.refuses = self.cuts = lambda method, path: False
        self.options = options_for(self.server_port)


class _Relayed(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, headers, answer = 503, {"Content-Length": "0"}, b""
        if self.server.refuses(self.command, self.path):
            self.server.refused += 1
        elif self.server.cuts(self.command, self.path):
            with socket.create_connection(("127.0.0.1", self.server.upstream)) as upstream:
                lines = [self.requestline, *(f"{k}: {v}" for k, v in self.headers.items())]
                upstream.sendall("\r\n".join([*lines, "", ""]).encode())
                time.sleep(0.1)
                upstream.shutdown(socket.SHUT_WR)
                upstream.makefile("rb").read()
        else:
            upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream)
            with contextlib.closing(upstream):
                upstream.request(self.command, self.path, body, dict(self.headers))
                response = upstream.getresponse()
                status, headers, answer = response.status, dict(response.headers), response.read()
        if headers.pop("Transfer-Encoding", None):
            headers["Content-Length"] = str(len(answer))
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_PUT = do_POST = do_HEAD = do_DELETE = relay

    def log_message(self, *arguments):
        pass
