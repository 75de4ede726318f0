"""The teacher's parts in a state folder, which the app and the worker both read."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edge_sdk.state.blobs import Blobs
from edge_sdk.state.folder import StateFolder
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.model.blueprint import ImageFormat
from fedfit_core.model.teacher import Teacher
from fedfit_core.model.tensors import Arrays, Widths
from fedfit_core.model.transformer import TEACHER
from fedfit_core.support.errors import StateError
from fedfit_export.teacher import StagedTeacher, with_teacher


class DamagedTeacherError(StateError):
    pass


@dataclass(frozen=True)
class TeacherFiles:
    teacher: Teacher
    image: ImageFormat
    files: Sequence[Path]

    @classmethod
    def of(cls, state: StateFolder, spec: FederationSpec) -> "TeacherFiles | None":
        """None until every part is there."""
        if not spec.teacher or missing_stages(state, spec):
            return None
        files = [state.blob_path(state.saved.teacher[name]) for name in spec.teacher.parts]
        return cls(spec.teacher, spec.blueprint.image, files)

    def read(self, stage: int) -> Arrays:
        """A damaged part is deleted, so that it is fetched again."""
        file = self.files[stage]
        if (content := Blobs(file.parent).read(file.name)) is None:
            file.unlink(missing_ok=True)
            raise DamagedTeacherError(
                "a part of the teacher was damaged, and has to be fetched again"
            )
        return wire.decode(content)[0].arrays

    def open(self, widths: Widths, threads: int, *, stays_open: bool = False) -> StagedTeacher:
        node = self.teacher.node(widths[TEACHER])
        return StagedTeacher(node, self.image, self.read, threads, stays_open=stays_open)

    def put_into(self, onnx_file: bytes, widths: Widths) -> bytes:
        return with_teacher(onnx_file, self.teacher.node(widths[TEACHER]), self.image, self.read)


def missing_stages(state: StateFolder, spec: FederationSpec) -> list[int]:
    kept, parts = state.saved.teacher, spec.teacher.parts if spec.teacher else ()
    here = {name for name, file in kept.items() if state.blob_path(file).exists()}
    return [stage for stage, name in enumerate(parts) if name not in here]


def features_name(teacher: Teacher, patches: int) -> str:
    """Under which the feature store keeps what the teacher gives at that size."""
    return f"{hashlib.sha256(''.join(teacher.parts).encode()).hexdigest()[:16]}/{patches}"
