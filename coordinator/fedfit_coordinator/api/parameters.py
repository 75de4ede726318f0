"""Path and query parameters that several routes share."""

from typing import Annotated

from fastapi import Depends, Path, Query

from fedfit_coordinator.store.paging import Window

# PostgreSQL cannot hold a NUL, nor even look for one.
_TEXT = r"^[^\x00]*$"

Name = Annotated[str, Path(max_length=64, pattern=_TEXT, examples=["pets"])]
Id = Annotated[int, Path(ge=1, lt=2**63)]
Number = Annotated[int, Path(ge=0, lt=2**31)]
Text = Annotated[str | None, Query(max_length=200, pattern=_TEXT)]


async def _window(
    cursor: Annotated[
        int | None, Query(ge=0, lt=2**53, description="The `next` of the page before")
    ] = None,
    limit: Annotated[int, Query(ge=1, le=1000)] = 100,
) -> Window:
    return Window(cursor, limit)


Paging = Annotated[Window, Depends(_window)]
