"""A TCP relay on loopback that drops each connection after so many bytes from the server."""

import contextlib
import select
import socket
import socketserver
import threading


class Relay(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, port, drop_after):
        super().__init__(("127.0.0.1", 0), None)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.drops, self._port, self._drop_after = 0, port, drop_after
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, client, client_address):
        left = self._drop_after
        with (
            socket.create_connection(("127.0.0.1", self._port)) as server,
            contextlib.suppress(OSError),
        ):
            while left > 0:
                for source in select.select([client, server], [], [], 60)[0]:
                    if not (data := source.recv(65536 if source is client else left)):
                        return
                    (server if source is client else client).sendall(data)
                    left -= len(data) * (source is server)
            self.drops += 1
