"""An admin's change to a federation's classes, and the federation that results."""

import secrets

from pydantic import Field

from fedfit_core.creation import check_cost
from fedfit_core.messages.federation import FederationSpec
from fedfit_core.options import MOST_CLASSES, Label
from fedfit_core.support.classes import ClassIndex, KnownClass, comparable
from fedfit_core.support.errors import InputError
from fedfit_core.support.records import StrictRecord

_MOST_NAMES = 2 * MOST_CLASSES


class ClassChange(StrictRecord):
    add: tuple[Label, ...] = Field(default=(), max_length=MOST_CLASSES)
    rename: dict[Label, Label] = Field(
        default={}, max_length=MOST_CLASSES, description="From the old name to the new"
    )
    remove: tuple[Label, ...] = Field(default=(), max_length=MOST_CLASSES)
    dry_run: bool = Field(default=False, description="Only say what would happen")

    def applied_to(self, spec: FederationSpec) -> FederationSpec:
        """Adding a class that was removed brings it back, with the photos that devices kept."""
        if not (self.add or self.rename or self.remove):
            raise InputError("there is nothing to change: give classes to add, rename or remove")
        before = spec.class_index
        self._check_names(before)
        roster = list(before.roster)
        for name in self.remove:
            number = before.number(name)
            roster[number] = roster[number].model_copy(update={"removed": True})
        for old, new in self.rename.items():
            number = before.number(old)
            roster[number] = _named(roster[number], new)
        for name in self.add:
            if (known := before.find(name)) is None:
                roster.append(KnownClass(name=name))
            else:
                roster[known] = _named(roster[known], name)
        classes = tuple(one.name for one in roster if not one.removed)
        if not 2 <= len(classes) <= MOST_CLASSES:
            raise InputError(f"a federation has 2 to {MOST_CLASSES:,} classes, not {len(classes)}")
        if all(roster[number].removed for number in before.numbers):
            raise InputError("no class would stay: create a new federation instead")
        if sum(len(one.names) for one in roster) > _MOST_NAMES:
            raise InputError(f"a federation remembers at most {_MOST_NAMES:,} class names")
        changed = spec.model_copy(
            update={
                "classes": classes,
                "blueprint": spec.blueprint.with_classes(len(classes)),
                "roster": tuple(roster),
                "roster_id": secrets.token_hex(8),
            }
        )
        check_cost(changed.layout)
        return changed

    def _check_names(self, before: ClassIndex) -> None:
        touched = set[int | str]()

        def touch(key: int | str, name: str) -> None:
            if key in touched:
                raise InputError(f"the class {name!r} is named twice")
            touched.add(key)

        for name in (*self.remove, *self.rename):
            if before.roster[number := before.number(name)].removed:
                raise InputError(f"the class {name!r} has been removed already")
            touch(number, name)
        owners = [(new, before.number(old)) for old, new in self.rename.items()]
        for name, owner in (*owners, *((name, None) for name in self.add)):
            touch(comparable(name), name)
            if (found := before.find(name)) is None or found == owner:
                continue
            if owner is None and before.roster[found].removed:
                touch(found, name)
            elif comparable((holder := before.roster[found]).name) != comparable(name):
                raise InputError(
                    f"{name!r} is a former name of {holder.name!r}, and its folders still count "
                    "for that class: choose another name"
                )
            else:
                kind = "a removed class" if holder.removed else "a class"
                raise InputError(f"there is {kind} {holder.name!r} already")


def _named(known: KnownClass, name: str) -> KnownClass:
    former = tuple(one for one in known.names if comparable(one) != comparable(name))
    return KnownClass(name=name, former_names=former)
