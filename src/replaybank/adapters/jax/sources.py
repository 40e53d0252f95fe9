"""The banks behind what a function was given, which may be a view or a mixture."""

from typing import Any

from replaybank.bank.internals import Internals, Summary
from replaybank.bank.mixture import Mixture
from replaybank.bank.reading.readable import Readable


def sources(bank: Any) -> tuple[Readable, ...]:
    if not isinstance(bank, Readable | Mixture):
        raise TypeError(
            f"Expected a Bank, a View or a Mixture, not a {type(bank).__name__}. Our SB3 buffers have theirs "
            "as .bank."
        )
    return bank.banks if isinstance(bank, Mixture) else (bank,)


def summaries(bank: Any) -> list[Summary]:
    return [Internals(each).summary() for each in sources(bank)]
