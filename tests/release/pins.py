"""What a release promised, as lines of `subject: its names`. A subject or a name may not go."""

from pathlib import Path


def read_pins(path: Path):
    lines = (line.partition(":") for line in path.read_text().splitlines())
    return {subject: set(names.split()) for subject, _, names in lines}


def add_pins(path: Path, present):
    pins = read_pins(path)
    for subject, names in present.items():
        pins.setdefault(subject, set()).update(names)
    lines = (" ".join([f"{subject}:", *sorted(pins[subject])]) for subject in sorted(pins))
    path.write_text("\n".join(lines) + "\n")


def missing(pins, present):
    """For each subject that lost something, the names that it lost."""
    lost = {subject: names - present.get(subject, set()) for subject, names in pins.items()}
    return {subject: names for subject, names in lost.items() if names or subject not in present}
