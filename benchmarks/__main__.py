"""Times the operators beside their peers, and prints the tables of docs/benchmarks.md or writes them there."""

import argparse
import importlib
import os

from benchmarks import page
from napari_medgpu import compute

TITLES = {
    "commands": "Whole commands, later and with empty caches",
    "small_jobs": "Small commands: the default device beside the CPU",
    "cores": "The CPU path on all cores",
    "other_cores": "The CPU path on all cores: the other operators",
    "window": "The window: a panel's first Run, adding layers, and the demo",
    "planes": "Moving the crosshair",
    "denoising": "Denoising",
    "convolution": "Convolution, the monomial method, and denoising a file",
    "registration": "Registration",
    "deformable": "Deformable registration, and following labels",
    "fireants_peer": "Deformable registration beside FireANTs",
    "distortion": "Correcting distortion",
    "preprocessing": "Preprocessing fMRI",
    "subject": "One subject's fMRI",
    "group": "Group statistics",
    "realtime": "Real-time fMRI",
    "realtime_folder": "Real-time fMRI from a folder",
    "regions": "Regions",
    "dwi_preprocessing": "Preprocessing diffusion scans",
    "diffusion": "Diffusion",
    "microstructure": "Free water, the spherical mean, SANDI and the Standard Model",
    "deconvolution": "Spherical deconvolution",
    "tracking": "Tractography",
    "diffusion_limits": "Diffusion: first use, little memory, threads for each voxel",
    "clustering": "k-means",
    "tissues": "Tissue classes",
    "files": "Files",
    "resampling": "Resampling",
    "transforms": "Applying transforms",
    "anatomy": "Brain masks and bias fields",
    "lighting": "Activity as light",
    "sharing": "One job on two workers",
    "cohort": "Cohorts",
    "study": "A whole study",
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of {', '.join(TITLES)}; by default all")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--quick", action="store_true", help="small sizes, for a laptop")
    parser.add_argument("--write", action="store_true", help="put the tables in this machine's part of the page")
    options = parser.parse_args()
    if unknown := set(options.names) - set(TITLES):
        parser.error(f"there is no benchmark {unknown.pop()}")

    backend = compute.choose(options.device).backend
    device, _, card = backend.description.partition(" ")
    machine = f"On an {card.strip('()')} with {os.cpu_count()} CPU cores" if backend.is_gpu else _on_the_cpu()
    machine += ", at small sizes" * options.quick
    print(f"## {machine}\n")
    for name in options.names or TITLES:
        table = page.table(list(importlib.import_module(f"benchmarks.{name}").run(device, options.quick)))
        print(f"### {TITLES[name]}\n\n{table}\n", flush=True)
        if options.write:
            text = page.with_table(page.PAGE.read_text("utf-8"), machine, TITLES[name], table, TITLES.values())
            page.PAGE.write_text(text, "utf-8")


def _on_the_cpu() -> str:
    threads = compute.thread_count()
    return f"On {threads} CPU core{'s' * (threads > 1)}"


main()
