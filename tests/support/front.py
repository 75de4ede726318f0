"""What stands around a coordinator in production: nginx with the shipped sample, and PgBouncer."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest
import trustme

from tests.support.server import eventually

DEPLOY = Path(__file__).parents[2] / "coordinator/deploy"


def _program(name):
    """Debian keeps them in /usr/sbin, which is off a user's path."""
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or pytest.skip(
        f"{name} is not installed; on Debian: apt install {name}"
    )


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def _listening(command, port, **options):
    def is_up():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, **options) as process:
        try:
            eventually(is_up)
            yield
        finally:
            process.terminate()


@contextmanager
def nginx(folder, coordinator_port):
    """Gives the coordinator's URL. Its authority is `ca.pem` in the folder."""
    port, authority = _free_port(), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    issued = authority.issue_cert("127.0.0.1")
    issued.cert_chain_pems[0].write_to_path(folder / "chain.pem")
    issued.private_key_pem.write_to_path(folder / "key.pem")
    sample = (DEPLOY / "nginx.conf").read_text().replace("/etc/fedfit", str(folder))
    sample = sample.replace(":8470", f":{coordinator_port}").replace(" 443", f" 127.0.0.1:{port}")
    kinds = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder}/{kind};" for kind in kinds)
    (folder / "nginx.conf").write_text(
        f"daemon off; master_process off; pid {folder}/pid; events {{}}\n"
        f"http {{ access_log {folder}/access.log; {paths}\n{sample}}}"
    )
    user = ["-g", "user root;"] if os.geteuid() == 0 else []
    flags = ["-c", folder / "nginx.conf", "-e", folder / "error.log", *user]
    with _listening([_program("nginx"), *flags], port):
        yield f"https://127.0.0.1:{port}/fedfit"


@contextmanager
def pgbouncer(postgres):
    """In transaction mode, with so few connections that they change hands all the time."""
    port = _free_port()
    with tempfile.TemporaryDirectory() as name:
        (folder := Path(name)).chmod(0o755)
        (folder / "users").write_text('"test" ""')
        (folder / "ini").write_text(
            f"[databases]\npostgres = host=127.0.0.1 port={postgres.port}\n[pgbouncer]\n"
            f"listen_addr = 127.0.0.1\nlisten_port = {port}\nunix_socket_dir =\nauth_type = trust\n"
            f"auth_file = {folder}/users\npool_mode = transaction\ndefault_pool_size = 3\n"
            "server_round_robin = 1\n"
        )
        user = "nobody" if os.geteuid() == 0 else None
        with _listening([_program("pgbouncer"), "-q", folder / "ini"], port, user=user):
            yield f"postgresql://test@127.0.0.1:{port}/postgres"
