"""Read the names of the classes from the data itself."""

import re
from pathlib import Path

from edge_sdk.data.archives import opened_archive, plain_labels
from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.folders import subfolders
from edge_sdk.data.location import Location, Remarks, log_warnings
from edge_sdk.data.sources import list_sources, read_source
from fedfit_core.model.signals import InputKind
from fedfit_core.support.classes import comparable
from fedfit_export.inputs import MODALITIES, ImageModality


def classes_in(data: Location, kind: InputKind = "image") -> list[str]:
    """Those that have a sample, in order of name, or of number where the labels are numbers."""
    names: dict[str, str] = {}

    def note(label: str | int) -> int:
        names.setdefault(comparable(str(label)), str(label).strip())
        return 0

    for source in list_sources(data, note, Remarks(), is_sample=MODALITIES[kind].may_be_sample):
        if source.label is None and source.path.lower().endswith(".npz"):
            with opened_archive(source.path) as archive:
                for label in plain_labels(archive["y"], "y") if "y" in archive else ():
                    if label != UNLABELLED:
                        note(label)
        elif source.label is None:
            for _ in read_source(source, ImageModality((1, 1, 1)), note):
                pass
    found = sorted(names.values())
    if all(re.fullmatch("[0-9]{1,9}", name) for name in found):
        found.sort(key=int)
    if Path(data).is_dir():
        folders = [one for one in subfolders(Path(data)) if one.name in found]
        inner = [{each.name for each in subfolders(one)} for one in folders]
        if len(inner) > 1 and len(set.intersection(*inner)) > 1:
            log_warnings([f"taking the top folders as classes; if they are not, give {folders[0]}"])
    return found
