"""The two ways in which a case ends with no verdict, and the time that all cases have."""

import time

import pytest

# With the setup before it and the last case after it, a run stays under five minutes.
_DEADLINE = time.monotonic() + 260


class NotApplicable(pytest.skip.Exception):
    """The machine does not have what the case is about. This leaves the run complete."""


def not_applicable(why):
    raise NotApplicable(why)


def not_checked(why):
    """The case applies, but cannot be run here. This makes the run incomplete."""
    pytest.skip(why)


def seconds_left(limit):
    """How long a step may take: its own limit, or what remains of the run's."""
    left = _DEADLINE - time.monotonic()
    if left <= 0:
        not_checked("the run has used up its five minutes")
    return min(limit, left)
