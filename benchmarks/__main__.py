"""Prints the table in docs/benchmarks.md: `python -m benchmarks [NAME...] [--device cpu] [--quick]`."""

import argparse
import importlib
import os
import platform

from napari_medgpu import compute

NAMES = (
    *("denoising", "convolution", "preprocessing", "group", "subject"),
    *("diffusion", "diffusion_limits", "clustering", "tissues"),
    *("files", "resampling", "lighting", "realtime", "realtime_folder", "sharing", "cohort"),
)


def _time(seconds: object) -> str:
    if not isinstance(seconds, float):
        return ""
    return f"{1000 * seconds:.3g} ms" if seconds < 0.1 else f"{seconds:.3g} s" if seconds < 999 else f"{seconds:,.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(NAMES)}; by default all")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quick", action="store_true", help="small sizes, for a laptop")
    options = parser.parse_args()
    if unknown := set(options.names) - set(NAMES):
        parser.error(f"there is no benchmark {unknown.pop()}")

    backend = compute.choose(options.device).backend
    device = backend.description.split()[0]
    print(f"{backend.description}; {os.cpu_count()} CPU cores, Python {platform.python_version()}\n")
    print("| Job | Time | First call | Peer | Peer's time | Note |\n|---|---|---|---|---|---|")
    for name in options.names or NAMES:
        for row in importlib.import_module(f"benchmarks.{name}").run(device, options.quick):
            times = [_time(row.get(key)) for key in ("seconds", "first_call_seconds", "peer_seconds")]
            cells = [row["job"], *times[:2], row.get("peer") or "", times[2], row.get("note") or ""]
            print(f"| {' | '.join(map(str, cells))} |", flush=True)


main()
