"""The coordinator without its HTTP: a database, a clock and the operations on them."""

from collections.abc import Callable

from fedfit_coordinator.admin.access import Access
from fedfit_coordinator.admin.federations import Administration
from fedfit_coordinator.admin.inspection import Inspection
from fedfit_coordinator.admin.upgrades import Upgrades
from fedfit_coordinator.admin.validation import Validation
from fedfit_coordinator.batch_lists import BatchLists
from fedfit_coordinator.channels.masked import Groups
from fedfit_coordinator.registry import Registry
from fedfit_coordinator.rounds.closing import Closing
from fedfit_coordinator.rounds.deadlines import SteadyClock
from fedfit_coordinator.rounds.downloads import Downloads, LatestVersions
from fedfit_coordinator.rounds.settling import Settling
from fedfit_coordinator.rounds.tasks import Leasing, Uploads
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.store.listings import Listings
from fedfit_coordinator.store.pieces import Pieces
from fedfit_core.messages.protocol import SILENCE_SECONDS


class Coordinator:
    def __init__(
        self,
        database: Database,
        clock: Callable[[], float] | None = None,
        *,
        silence_seconds: float = SILENCE_SECONDS,
    ) -> None:
        clock, latest = clock or SteadyClock(), LatestVersions()
        self.settling = settling = Settling(database, clock, latest)
        self.administration = Administration(database, clock, settling)
        self.inspection = Inspection(database, clock)
        self.listings = Listings(database, clock)
        self.access = Access(database, clock, settling)
        self.upgrades = Upgrades(database, clock)
        self.registry = Registry(database, clock, self.upgrades.review)
        self.leasing = Leasing(database, clock, silence_seconds)
        self.downloads = Downloads(database, clock, latest)
        self.uploads = Uploads(database, clock, silence_seconds)
        self.batch_lists = BatchLists(database, clock, settling)
        self.pieces = Pieces(database, clock)
        self.validating = Validation(database, clock, latest)
        self.groups = Groups(database, clock)
        self.closing = Closing(database, clock, latest)
