"""Read a Parquet shard of a Hugging Face data set, which has its samples inside."""

import json
from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

from edge_sdk.data.examples import UNLABELLED
from edge_sdk.data.items import LABEL_KEYS, SAMPLE_KEYS, encoded_in, first_key
from fedfit_core.support.classes import Labeller
from fedfit_core.support.errors import DataError
from fedfit_core.support.extras import require_extra
from fedfit_export.inputs import Modality
from fedfit_export.inputs.samples import Samples

_ROWS_AT_A_TIME = 16


def read_parquet(path: str, modality: Modality, classes: Labeller) -> Iterator[tuple[Samples, int]]:
    require_extra("parquet", "reading Parquet")
    import pyarrow
    import pyarrow.parquet

    row = 0
    try:
        with Path(path).open("rb") as file:
            shard = pyarrow.parquet.ParquetFile(file)
            schema = shard.schema_arrow
            sample, label = (first_key(schema.names, keys) for keys in (SAMPLE_KEYS, LABEL_KEYS))
            if not (sample and label):
                raise DataError(f"it needs the columns image and label, and has {schema.names}")
            about = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
            features = about.get("info", {}).get("features") or {}
            names = features.get(label, {}).get("names")
            for batch in shard.iter_batches(_ROWS_AT_A_TIME, columns=[sample, label]):
                for item in batch.to_pylist():
                    row, own = row + 1, item[label]
                    is_unlabelled = own in (None, UNLABELLED)
                    index = UNLABELLED if is_unlabelled else classes(names[own] if names else own)
                    yield from zip(modality.examples(encoded_in(item[sample])), repeat(index))
    except (
        OSError,
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        pyarrow.ArrowException,
    ) as error:
        place = f"row {row} of " if row else ""
        raise DataError(f"cannot read {place}{path}: {error}") from error
