"""Take in what devices report about their models."""

from fedfit_coordinator.operations import Operations
from fedfit_coordinator.store import devices, federations, reports
from fedfit_coordinator.store.devices import Device
from fedfit_coordinator.store.federations import check_rung
from fedfit_core.messages.protocol import (
    ModelReport,
)
from fedfit_core.support.errors import Refusal, RefusedError


class Reports(Operations):
    def accept(self, device: Device, report: ModelReport) -> None:
        with self._database.write(durable=False) as connection:
            federation = federations.get(connection, device.federation_id, lock=True)
            check_rung(federation, report.rung)
            if report.version > federation.version:
                raise RefusedError(Refusal.INVALID, f"there is no version {report.version}")
            counted = devices.get(connection, device.id).reported_version
            if report.hold_out_images and (counted is None or report.version > counted):
                reports.add(connection, federation.id, report)
                counted = report.version
            values = {"report": report.model_dump(), "reported_version": counted}
            devices.record_contact(connection, device, self._clock(), **values)
            federations.count_on(connection, federation.id, served_bytes=report.download_bytes)
