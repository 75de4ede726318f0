"""Keep a state folder true when the federation's classes change."""

from dataclasses import replace
from typing import Any

from edge_sdk.state.folder import StateFolder
from edge_sdk.state.saved import Kept, PendingUpdate, Saved
from fedfit_core.formats import wire
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.messages.protocol import Enrolment
from fedfit_core.model.class_rows import ClassRows, head_tensors
from fedfit_core.support.classes import KnownClass, comparable
from fedfit_core.support.errors import PrivacyError


def adopt(state: StateFolder, enrolment: Enrolment, **changes: Any) -> None:
    """Commit an enrolment in the same federation, whose classes may be other than the last."""
    with state.changing:
        saved, spec = state.saved, enrolment.spec
        if saved.enrolment and (agreed := saved.enrolment.spec.privacy) != spec.privacy:
            raise PrivacyError(
                f"the coordinator has changed the federation's protection from {agreed.describe()} "
                f"to {spec.privacy.describe()}, so this device sends nothing more"
            )
        if saved.enrolment and saved.enrolment.spec.roster_id != spec.roster_id:
            changes["added_labels"], old = labels_with_all_names(saved), saved.enrolment.spec
            if old.network_id == spec.network_id:
                changes |= {
                    "model": saved.withdrawn_model,
                    "shared": None,
                    "pending": _in_a_sum(state, old, spec),
                    "kept": _carried(state, saved.kept, old, spec),
                }
        state.commit(enrolment=enrolment, **changes)


def labels_with_all_names(saved: Saved) -> tuple[tuple[str, ...], ...]:
    """Other classes, as after a restore or in another federation, may have only one of them."""
    if saved.enrolment is None:
        return saved.labels
    classes = saved.enrolment.spec.class_index

    def with_all(names: tuple[str, ...]) -> tuple[str, ...]:
        number = classes.find(*names)
        known = () if number is None else classes.roster[number].names
        return tuple(dict.fromkeys((*known, *names)))

    return tuple(map(with_all, saved.labels))


def own_label(state: StateFolder, known: KnownClass) -> int:
    """The label under which an image of this class is added."""
    with state.changing:
        labels, name = state.saved.labels, comparable(known.name)
        for label, names in enumerate(labels):
            if comparable(names[0]) == name:
                return label
        state.commit(added_labels=(*labels, known.names))
        return len(labels)


def _in_a_sum(state: StateFolder, old: FederationSpec, new: FederationSpec) -> PendingUpdate | None:
    if not ((pending := state.saved.pending) and pending.may_be_in_a_sum):
        return None
    return pending.model_copy(update={"kept": _carried(state, pending.kept, old, new)})


def _carried(state: StateFolder, kept: Kept, old: FederationSpec, new: FederationSpec) -> Kept:
    classes = new.class_index
    # By name, as a restored coordinator can give a number to another class.
    found = [classes.find(*one.names) for one in old.class_index.roster if not one.removed]
    before = [-1 if number is None else number for number in found]
    if before != classes.numbers[: len(before)]:
        kept = kept.model_copy(update={"source": None})
    memory = None
    if content := state.read_blob(kept.memory):
        payload, rows = wire.decode(content)[0], ClassRows(before, classes.numbers)
        masks = dict(payload.masks)
        for name in masks.keys() & head_tensors(new.blueprint):
            masks[name] = rows.with_zeros(masks[name])
            masks[name][rows.is_new] = True
        arrays = rows.carried_model(payload.arrays, new.blueprint)
        content = wire.encode(replace(payload, arrays=arrays, masks=masks))
        memory = state.write_blob(content)
    return kept.model_copy(update={"memory": memory, "remainder": None})
