"""Exit with 0 if this machine's coordinator is ready. For a container, which has no curl."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def main() -> int:
    port = int(os.environ.get("FEDFIT_PORT") or 8470)
    connection = HTTPConnection("127.0.0.1", port, timeout=8)
    if os.environ.get("FEDFIT_TLS_CERT"):
        # Its certificate is for its public name, and nothing secret is sent.
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection("127.0.0.1", port, timeout=8, context=context)
    try:
        connection.request("HEAD", "/readyz")
        return int(connection.getresponse().status != 200)
    except (OSError, HTTPException):
        return 1


if __name__ == "__main__":
    sys.exit(main())
