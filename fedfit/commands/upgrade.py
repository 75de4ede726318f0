from __future__ import annotations

from pydantic import Field

from fedfit.commands._admin import FederationCommand
from fedfit.commands._federation_file import ModelOptions
from fedfit.terminal import is_interactive, live_line, note
from fedfit_core.options import NetworkChoice
from fedfit_core.support.errors import InputError


class Upgrade(FederationCommand, ModelOptions, NetworkChoice):
    groups = {"model": ModelOptions, "input and sizes": NetworkChoice}

    finish: bool = Field(False, description="Let the network on trial serve now, as it is")

    def run(self) -> None:
        given = self.given(ModelOptions, NetworkChoice)
        if self.finish:
            if given:
                raise InputError("--finish is for the network on trial, so it takes no other")
            status = self.admin.finish_upgrade(self.name)
            self.report(status, f"The new network serves from version {status.version} on.")
            return
        before = self.admin.status(self.name)
        with live_line() as show:
            status = self.admin.upgrade(
                self.name, **given, on_progress=show if is_interactive() else note
            )
        lines = [f"{status.name} has a new network. Devices move to it when they next run."]
        if status.upgrade:
            lines.append(
                "The old model serves until the new one knows every class and is no worse."
            )
        if before.rounds:
            lines.append("The federation no longer has a last round.")
        if status.validation_images and (before.image_shape, before.resize) != (
            status.image_shape,
            status.resize,
        ):
            lines.append("The validation set has been rescaled. Set it again for exact scores.")
        self.report(status, "\n".join(lines))
