"""Limit how often one token is used, on one replica."""

import time
from collections import OrderedDict
from collections.abc import Callable

from fedfit_core.errors import Refusal, RefusedError

REQUESTS_A_SECOND = 200
BURST = 1000

_TOKENS_REMEMBERED = 20_000


class Rates:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._rested_at = OrderedDict[str, float]()
        """When each token's allowance will be whole again."""

    def spend(self, token_hash: str) -> None:
        now = self._clock()
        rested_at = max(now, self._rested_at.get(token_hash, now)) + 1 / REQUESTS_A_SECOND
        if rested_at - now > BURST / REQUESTS_A_SECOND:
            raise RefusedError(
                Refusal.TOO_OFTEN, f"a token may make {REQUESTS_A_SECOND} requests a second"
            )
        self._rested_at[token_hash] = rested_at
        self._rested_at.move_to_end(token_hash)
        if len(self._rested_at) > _TOKENS_REMEMBERED:
            self._rested_at.popitem(last=False)
