"""Opens the gateway's sockets, and says why if it cannot."""

import errno
import ipaddress
import socket

from workers.errors import ServingError
from workers.runtime.links import join_address

GRACE_S = 2  # For the last replies to get out when a port closes.


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        families = {entry[0] for entry in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
        family = socket.AF_INET if socket.AF_INET in families else socket.AF_INET6
        both = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server((host, port), family=family, dualstack_ipv6=both)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ServingError(
                f"port {port} on {host} is already in use; choose another with {flag}"
            ) from error
        raise ServingError(f"cannot listen on {join_address(host, port)}: {error}") from error


def is_loopback(host: str) -> bool:
    found = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in found)
