"""Run a coordinator from Python. The admin commands are thin layers over this."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar
from urllib.parse import quote

from pydantic import BaseModel

from edge_sdk.files import write_atomically
from edge_sdk.network.http import HttpClient, clean_token
from fedfit.admin_token import find_admin_token
from fedfit.arguments import DEFAULT_PORT
from fedfit_core.admin import (
    CreatedFederation,
    CreatedToken,
    DeviceList,
    DeviceStatus,
    FederationList,
    FederationStatus,
    FederationSummary,
    NewToken,
    TokenList,
    TokenStatus,
)
from fedfit_core.errors import InputError, Refusal, RefusedError, UnreachableError
from fedfit_core.federation import NewFederation
from fedfit_core.records import validating

if TYPE_CHECKING:
    from torch import nn

    from edge_sdk.data.given import DataLike

Reply = TypeVar("Reply", bound=BaseModel)
Listed = TypeVar("Listed", TokenStatus, DeviceStatus)

_FEDERATIONS = "v1/federations"
_PAGE = 1000
_LARGEST_ANSWER_BYTES = 2**30


class Admin:
    """By default `url` is `FEDFIT_URL` or this machine's coordinator, and `token` is
    `FEDFIT_ADMIN_TOKEN` or the one that `fedfit serve` made for this user."""

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        ca_file: str | os.PathLike[str] | None = None,
    ) -> None:
        self._ca_file = ca_file
        self._url = url or os.environ.get("FEDFIT_URL") or f"http://127.0.0.1:{DEFAULT_PORT}"
        self._token = clean_token(token) if token else None

    def create(
        self,
        name: str,
        *,
        classes: Sequence[str],
        model: "str | nn.Module | None" = None,
        weights: str | os.PathLike[str] | None = None,
        calibration: "DataLike | None" = None,
        pretrained: bool | None = None,
        freeze: Sequence[str] = (),
        batch_norm: Literal["fixed", "shared"] | None = None,
        mean: Sequence[float] | None = None,
        std: Sequence[float] | None = None,
        **fields: Any,
    ) -> CreatedFederation:
        """Takes what `fedfit create` does, with `settings` as a dict. `model` may be a module.

        Only the blueprint and numbers are uploaded: no code, and no calibration image.
        """
        from edge_sdk.resources.profile import read_profile
        from fedfit.models.calibration import load_calibration
        from fedfit.models.choice import ModelChoice
        from fedfit.models.preparing import prepare
        from fedfit_core.start import encode_creation

        if not (model is None or isinstance(model, str) or hasattr(model, "state_dict")):
            raise InputError(f"model is a name or a torch.nn.Module, not a {type(model).__name__}")
        with validating("cannot create the federation"):
            request = NewFederation.model_validate({"name": name, "classes": classes, **fields})
            options = {"pretrained": pretrained, "batch_norm": batch_norm, "mean": mean, "std": std}
            named = {
                "model": model if isinstance(model, str) else None,
                "weights": weights and os.fspath(weights),
                "freeze": (freeze,) if isinstance(freeze, str) else freeze,
            }
            choice = ModelChoice.model_validate(options | named)
        # Before a download and a minute of ranking, not after.
        self._require_unused(name)
        request, start = prepare(
            request,
            choice,
            module=None if isinstance(model, str) else model,
            calibration=None if calibration is None else partial(load_calibration, calibration),
            threads=read_profile().cores,
        )
        if start is None:
            return self._fetch(CreatedFederation, "POST", _FEDERATIONS, request)
        body = encode_creation(request, start)
        return self._fetch(CreatedFederation, "POST", f"{_FEDERATIONS}/with-weights", body)

    def federations(self) -> list[FederationSummary]:
        return self._fetch(FederationList, "GET", _FEDERATIONS).federations

    def status(self, name: str) -> FederationStatus:
        return self._fetch(FederationStatus, "GET", _path_of(name))

    def download(
        self, name: str, path: str | os.PathLike[str], *, macs_fraction: float = 1
    ) -> Path:
        """Write the shared model's largest trained size within the limit.

        The path's ending, `.onnx` or `.safetensors`, chooses the format.
        """
        target = Path(path).expanduser()
        if (kind := target.suffix.lower()) not in (".onnx", ".safetensors"):
            raise InputError(f"{target} must end in .onnx or .safetensors")
        content = self._send("GET", f"{_path_of(name)}/model{kind}", macs_fraction=macs_fraction)
        write_atomically(target, content)
        return target

    def create_token(self, role: Literal["admin", "read", "join"], **fields: Any) -> CreatedToken:
        """`fields` are `federation` and `max_uses` for a join token, `label` and `days`."""
        with validating("cannot create the token"):
            request = NewToken(role=role, **fields)
        return self._fetch(CreatedToken, "POST", "v1/tokens", request)

    def tokens(self) -> list[TokenStatus]:
        return _all_pages(lambda query: self._fetch(TokenList, "GET", "v1/tokens", **query).tokens)

    def revoke_token(self, token_id: int) -> TokenStatus:
        return self._fetch(TokenStatus, "DELETE", f"v1/tokens/{token_id:d}")

    def devices(self, name: str) -> list[DeviceStatus]:
        path = f"{_path_of(name)}/devices"
        return _all_pages(lambda query: self._fetch(DeviceList, "GET", path, **query).devices)

    def revoke_device(self, name: str, device_id: int) -> DeviceStatus:
        return self._fetch(DeviceStatus, "DELETE", f"{_path_of(name)}/devices/{device_id:d}/token")

    def _require_unused(self, name: str) -> None:
        try:
            self.status(name)
        except RefusedError as error:
            if error.code != Refusal.NOT_FOUND:
                raise
        else:
            raise RefusedError(Refusal.CONFLICT, f"a federation named {name!r} exists already")

    def _fetch(
        self,
        reply: type[Reply],
        method: str,
        path: str,
        body: BaseModel | bytes | None = None,
        **query: float,
    ) -> Reply:
        content = self._send(method, path, body, **query)
        with validating("the answer is not a fedfit coordinator's"):
            return reply.model_validate_json(content)

    def _send(
        self, method: str, path: str, body: BaseModel | bytes | None = None, **query: float
    ) -> bytes:
        if (token := self._token or find_admin_token()) is None:
            raise InputError(
                "no admin token: run `fedfit serve` as this user first, or set FEDFIT_ADMIN_TOKEN"
            )
        with HttpClient(self._url, ca_file=self._ca_file) as client:
            try:
                return client.send(method, path, token, body, _LARGEST_ANSWER_BYTES, **query)
            except UnreachableError as error:
                raise UnreachableError(
                    f"{error}. Start `fedfit serve`, or set FEDFIT_URL"
                ) from error


def _all_pages(read: Callable[[dict[str, Any]], list[Listed]]) -> list[Listed]:
    found = page = read({"limit": _PAGE})
    while len(page) == _PAGE:
        page = read({"limit": _PAGE, "after": page[-1].id})
        found = found + page
    return found


def _path_of(name: str) -> str:
    # A bare dot or two would be resolved as a folder.
    return f"{_FEDERATIONS}/{quote(name, safe='', errors='replace').replace('.', '%2E')}"
