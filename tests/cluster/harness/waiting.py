import time

POLL_SECONDS = 0.1


def wait_until(
    description, condition, *, explain=None, timeout_seconds=30, poll_seconds=POLL_SECONDS
):
    """Return the first true value of `condition()`. On timeout, `explain()` says what is so."""
    deadline = time.monotonic() + timeout_seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            found = f"; found {explain()}" if explain else ""
            raise TimeoutError(f"waited {timeout_seconds} s until {description}{found}")
        time.sleep(poll_seconds)
    return value
