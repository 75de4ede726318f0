"""The items of other libraries' data sets: their usual keys, and their own class names."""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any

from fedfit_core.support.errors import DataError

SAMPLE_KEYS = (
    *("image", "images", "img", "pixel_values", "x", "X", "input", "inputs", "data", "jpg", "png"),
    "audio",
    *(
        "image_path",
        "image_file_path",
        "path",
        "file_path",
        "filepath",
        "file",
        "file_name",
        "filename",
    ),
)
LABEL_KEYS = (
    *("label", "labels", "target", "targets", "y", "Y", "class", "cls", "category"),
    *("class_name", "label_name", "fine_label"),
)


def sample_and_label(item: Any) -> tuple[Any, Any]:
    if isinstance(item, Mapping):
        sample, label = (first_key(item, keys) for keys in (SAMPLE_KEYS, LABEL_KEYS))
        if sample is None:
            raise DataError(f"it has none of the keys image, img, pixel_values or x: {list(item)}")
        return encoded_in(item[sample]), None if label is None else item[label]
    if isinstance(item, tuple | list) and len(item) in (1, 2):
        return item[0], item[1] if len(item) == 2 else None
    return item, None


def first_key(item: Any, keys: Sequence[str]) -> str | None:
    return next((key for key in keys if key in item), None)


def encoded_in(sample: Any) -> Any:
    """Hugging Face holds a sample that it has not decoded as its bytes or its path."""
    if isinstance(sample, Mapping) and {"array", "sampling_rate"} <= sample.keys():
        return sample["array"], sample["sampling_rate"]
    return (sample.get("bytes") or sample.get("path")) if isinstance(sample, Mapping) else sample


def own_classes(dataset: Any, index: int) -> Sequence[object]:
    """A data set such as `ImageFolder` numbers its own classes, and so may each part of one."""
    while not hasattr(dataset, "classes"):
        if isinstance(features := getattr(dataset, "features", None), Mapping):
            return getattr(features.get(first_key(features, LABEL_KEYS)), "names", ())
        if hasattr(dataset, "cumulative_sizes"):
            part = bisect_right(dataset.cumulative_sizes, index)
            index -= dataset.cumulative_sizes[part - 1] if part else 0
            dataset = dataset.datasets[part]
        elif hasattr(dataset, "dataset"):
            index = int(dataset.indices[index]) if hasattr(dataset, "indices") else index
            dataset = dataset.dataset
        else:
            return ()
    return dataset.classes if isinstance(dataset.classes, Sequence) else ()
