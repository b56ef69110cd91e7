import sys
from http.server import ThreadingHTTPServer


class StandInServer(ThreadingHTTPServer):
    def handle_error(self, request, client_address):
        """A late answer to a client that has given up must not print into a later test."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)
