"""The certificate authority. It is in SQL, so that replicas and backups have the same one."""

from sqlalchemy import Connection, insert, select

from fedfit_coordinator.certificates import KeyPair
from fedfit_coordinator.store.tables import authority


def find(connection: Connection) -> KeyPair | None:
    row = connection.execute(select(authority.c.certificate, authority.c.key)).first()
    return KeyPair(*row) if row else None


def add(connection: Connection, pair: KeyPair) -> None:
    """With a fixed id, so that the second of two replicas fails."""
    connection.execute(insert(authority).values(id=1, **pair._asdict()))
