"""A test double of the W&B server, which the real wandb client talks to over loopback."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from lightning_wandb_xla.testing.backend import Backend, Json
from lightning_wandb_xla.testing.reader import Run


class LocalServer:
    """A W&B server on loopback.

    Use it as a context manager, and give ``env`` to the process under test. It keeps what wandb sends. It is no
    evidence of how the real server behaves.
    """

    def __init__(self) -> None:
        #: While true, every request is answered with 503.
        self.down = False
        self._lock = threading.Lock()
        self._http = _Server(self)
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        self.env = {"WANDB_BASE_URL": self.url, "WANDB_API_KEY": "0" * 40, "WANDB_MODE": "online"}
        self._backend = Backend(self.url)

    def __enter__(self) -> "LocalServer":
        threading.Thread(target=self._http.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._http.shutdown()
        self._http.server_close()

    @property
    def runs(self) -> list[Run]:
        """What the server holds now, oldest run first."""
        with self._lock:
            return self._backend.runs()

    def _answer(self, path: str, body: bytes) -> tuple[int, Json]:
        with self._lock:
            try:
                return (503, {}) if self.down else (200, self._backend.handle(path, body))
            except Exception as error:  # not 5xx, which wandb would try again for ever
                return 400, {"errors": [{"message": f"The test server cannot answer this: {error!r}"}]}


class _Server(ThreadingHTTPServer):
    def __init__(self, owner: LocalServer) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.owner = owner

    def handle_error(self, *args: object) -> None:
        """Say nothing, since tests kill their clients."""


class _Handler(BaseHTTPRequestHandler):
    server: _Server
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def _body(self) -> bytes:
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def do_POST(self) -> None:
        status, answer = self.server.owner._answer(self.path, self._body())
        data = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_PUT = do_GET = do_POST

    def log_message(self, *args: object) -> None:
        pass
