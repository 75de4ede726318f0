"""The weights that an admin gives a federation to start from."""

from dataclasses import dataclass, field

from fedfit_core import wire
from fedfit_core.federation import FederationSpec, NewFederation
from fedfit_core.model import Arrays
from fedfit_core.records import validating
from fedfit_core.repairs import REPAIR, repair_forms


@dataclass(frozen=True)
class Start:
    weights: Arrays
    repairs: Arrays = field(default_factory=dict)

    def check(self, spec: FederationSpec) -> None:
        """Raise `FormatError` unless these are exactly the tensors that the federation needs."""
        layout = spec.layout
        forms = wire.weight_forms(layout, layout.widths)
        kinds = {name: forms[name].kind if name in forms else "" for name in self.weights}
        payload = wire.Payload({}, self.weights, kinds).with_extras(self.repairs, REPAIR)
        repairs = repair_forms(spec.blueprint, spec.ladder) if spec.origin.repaired else {}
        wire.check_tensors(payload, forms | repairs)
        wire.check_variances(layout, self.weights)


def encode_creation(request: NewFederation, start: Start) -> bytes:
    payload = wire.Payload().with_extras(start.weights, "start").with_extras(start.repairs, REPAIR)
    return wire.encode(payload, request)


def decode_creation(body: bytes) -> tuple[NewFederation, Start]:
    payload, facts = wire.decode(body)
    weights, repairs = payload.split_off(REPAIR)
    with validating("the federation"):
        return NewFederation.model_validate(facts), Start(weights.arrays, repairs)
