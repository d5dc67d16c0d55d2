import signal
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "stall",
    ["os.kill(os.getpid(), signal.SIGSTOP)", "re.match('(a+)+b', 'a' * 99)"],
    ids=["stopped", "holding the GIL"],
)
def test_the_watchdog_ends_a_process_only_once_its_loop_stalls(stall):
    program = f"""
import asyncio, os, re, signal
from gpulet.system import watchdog
watchdog.STALL_SECONDS = 2
async def main():
    running = asyncio.create_task(watchdog.Watchdog().run())
    await asyncio.sleep(2.5)
    print("alive", flush=True)
    {stall}
asyncio.run(main())
"""
    ended = subprocess.run([sys.executable, "-c", program], capture_output=True, timeout=60)
    assert (ended.returncode, ended.stdout) == (-signal.SIGKILL, b"alive\n")
    assert "SIGSTOP" in stall or b"in main" in ended.stderr
