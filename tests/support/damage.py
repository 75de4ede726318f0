"""What a power cut or a worn card does to a file."""


def _truncate(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def _zero_fill(file):
    file.write_bytes(bytes(file.stat().st_size))


DAMAGES = {"truncated": _truncate, "zero-filled": _zero_fill, "deleted": lambda file: file.unlink()}
