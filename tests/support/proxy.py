"""A loopback proxy that cuts connections in the middle of replies."""

import contextlib
import socket
import socketserver
import struct
import threading
from urllib.parse import urlsplit


class _Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 512


class _Connection(socketserver.BaseRequestHandler):
    def handle(self):
        proxy, client = self.server, self.request
        with proxy.lock:
            allowance = next(proxy.allowances, float("inf"))
        with socket.create_connection(proxy.upstream) as upstream, contextlib.suppress(OSError):
            threading.Thread(target=self.send_requests, args=[upstream], daemon=True).start()
            while (data := upstream.recv(65536)) and len(data) <= allowance:
                client.sendall(data)
                allowance -= len(data)
            if data:
                client.sendall(data[:allowance])
                proxy.cuts.append(data[:allowance])
            upstream.shutdown(socket.SHUT_RDWR)
            if allowance % 2:  # a reset in place of an orderly end
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                client.shutdown(socket.SHUT_RD)
                client.close()

    def send_requests(self, upstream):
        with contextlib.suppress(OSError):
            while data := self.request.recv(65536):
                self.server.methods += [m for m in (b"GET", b"POST") if data.startswith(m)]
                upstream.sendall(data)
            upstream.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def cutting_proxy(url, allowances):
    """Each connection carries the next allowance of reply bytes. After the last, none is cut."""
    with _Proxy(("127.0.0.1", 0), _Connection) as proxy:
        proxy.upstream = ("127.0.0.1", urlsplit(url).port)
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.allowances, proxy.lock = iter(allowances), threading.Lock()
        proxy.cuts, proxy.methods = [], []
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
