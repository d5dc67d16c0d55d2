import argparse
import asyncio
import os
import platform

from bench import admission, container_start, doctor, footprint, install, lifecycle, nri, scrape
from gpulet.cli.output import print_table

SUITES = {
    "admission": admission.measure,
    "lifecycle": lifecycle.measure,
    "scrape": scrape.measure,
    "footprint": footprint.measure,
    "nri": nri.measure,
    "container-start": container_start.measure,
    "install": install.measure,
    "doctor": doctor.measure,
}


async def main(names: list[str]) -> int:
    figures = [figure for name in names async for figure in SUITES[name]()]
    print(f"{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print_table(["measure", "median", "p99", "target", ""], [figure.row() for figure in figures])
    return 0 if all(figure.is_met for figure in figures) else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m bench")
    parser.add_argument("--only", action="append", choices=SUITES)
    raise SystemExit(asyncio.run(main(parser.parse_args().only or list(SUITES))))
