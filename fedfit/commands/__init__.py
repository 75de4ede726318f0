"""A function `run_NAME(arguments)` for each command."""

_SHARED_MODULES = {
    "federations": ("set", "pause", "resume", "extend", "delete"),
    "versions": ("versions", "validation", "download", "pin", "unpin", "rollback"),
    "access": ("token", "audit"),
    "backups": ("backup", "restore"),
    "predictions": ("predict", "evaluate"),
    "diagnosis": ("profile", "doctor"),
}


def module_of(command: str) -> str:
    shared = (module for module, commands in _SHARED_MODULES.items() if command in commands)
    return f"{__name__}.{next(shared, command)}"
