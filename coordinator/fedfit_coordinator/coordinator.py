"""The coordinator without its HTTP: a database, a clock and the operations on them."""

import time
from collections.abc import Callable

from fedfit_coordinator.access import Access
from fedfit_coordinator.administration import Administration
from fedfit_coordinator.closing import Closing
from fedfit_coordinator.downloads import Downloads
from fedfit_coordinator.inspection import Inspection
from fedfit_coordinator.latest import LatestVersions
from fedfit_coordinator.leasing import Leasing
from fedfit_coordinator.registry import Registry
from fedfit_coordinator.reporting import Reporting
from fedfit_coordinator.store.database import Database
from fedfit_coordinator.uploads import Uploads
from fedfit_coordinator.validating import Validating
from fedfit_coordinator.versioning import Versioning


class Coordinator:
    def __init__(self, database: Database, clock: Callable[[], float] = time.time) -> None:
        latest = LatestVersions()
        self.administration = Administration(database, clock)
        self.versioning = Versioning(database, clock)
        self.inspection = Inspection(database, clock)
        self.access = Access(database, clock)
        self.registry = Registry(database, clock)
        self.leasing = Leasing(database, clock)
        self.downloads = Downloads(database, latest)
        self.uploads = Uploads(database, clock)
        self.reporting = Reporting(database, clock)
        self.validating = Validating(database, clock, latest)
        self.closing = Closing(database, clock, latest)
