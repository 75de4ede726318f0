"""Exit with 0 if this machine's coordinator is ready. For a container, which has no curl."""

import os
import ssl
import sys
from contextlib import closing, suppress
from http.client import HTTPConnection, HTTPException, HTTPSConnection


def main() -> int:
    port = os.environ.get("FEDFIT_PORT", "")
    address = ("127.0.0.1", int(port) if port.isdecimal() else 8470)
    # Nothing secret is sent, so any certificate will do.
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    secure = HTTPSConnection(*address, timeout=4, context=context)
    for connection in (HTTPConnection(*address, timeout=4), secure):
        with suppress(OSError, HTTPException), closing(connection):
            connection.request("HEAD", "/readyz")
            return int(connection.getresponse().status != 200)
    return 1


if __name__ == "__main__":
    sys.exit(main())
