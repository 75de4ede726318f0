"""Routes for tokens, and for the log of what their holders did."""

import time

from fedfit_coordinator.api import guards
from fedfit_coordinator.api.context import Id, Paging, PublicUrl, Running, Text
from fedfit_coordinator.api.guards import By
from fedfit_core.messages.admin import AuditEntry, CreatedToken, Identity, Page, TokenStatus
from fedfit_core.options import NewToken

router = guards.guarded_router(guards.admin, "/v1", "access")


@router.get("/whoami")
async def read_identity(by: By, url: PublicUrl) -> Identity:
    """Whether this token is an admin's, or read-only."""
    return Identity(name=by.name, role=by.role, url=url, time=time.time())


@router.post("/tokens", status_code=201)
def create_token(service: Running, by: By, body: NewToken) -> CreatedToken:
    """This is the only response that shows the token."""
    return service.coordinator.access.create_token(by, body)


@router.get("/tokens")
def list_tokens(service: Running, window: Paging, federation: Text = None) -> Page[TokenStatus]:
    return service.coordinator.inspection.tokens(window, federation)


@router.get("/tokens/{token_id}")
def read_token(service: Running, token_id: Id) -> TokenStatus:
    return service.coordinator.inspection.token(token_id)


@router.delete("/tokens/{token_id}")
def revoke_token(service: Running, by: By, token_id: Id) -> TokenStatus:
    """Devices that have joined with a join token stay."""
    return service.coordinator.access.revoke_token(by, token_id)


@router.get("/audit")
def read_audit_log(service: Running, window: Paging, federation: Text = None) -> Page[AuditEntry]:
    """Every change that an admin has made, the newest first."""
    return service.coordinator.inspection.audit_log(federation, window)
