"""`medgpu denoise`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from napari_medgpu.cli.running import Device, Mask, Scheduler, Workers, check_destination, read, report, run, warn


def denoise(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A 2D, 3D or 4D scan.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="A .nii or .nii.gz file.")],
    method: Annotated[
        str | None,
        typer.Option(metavar="multiscale|monomial", help="monomial is the published filter. By default multiscale."),
    ] = None,
    strength: Annotated[float | None, typer.Option(help="Above 1 smooths more, below 1 less. By default 1.")] = None,
    refine: Annotated[
        bool | None, typer.Option("--refine/--no-refine", help="The second stage: slower and better. On by default.")
    ] = None,
    dimensions: Annotated[
        int | None,
        typer.Option(
            metavar="2|3|4", help="2 filters each slice alone, 3 each frame. By default all axes, but 3 for fMRI."
        ),
    ] = None,
    fourth_axis: Annotated[
        str | None,
        typer.Option(
            metavar="auto|time|cyclic|channels",
            help="cyclic: the first frame follows the last. channels: directions or echoes. By default auto.",
        ),
    ] = None,
    noise: Annotated[
        str | None,
        typer.Option(
            metavar="auto|gaussian|rician|poisson",
            help="rician removes the bias of MR magnitudes; poisson is for counts. auto may rise with intensity.",
        ),
    ] = None,
    sigma: Annotated[float | None, typer.Option(help="The noise's standard deviation. By default estimated.")] = None,
    correlated: Annotated[
        bool | None,
        typer.Option("--correlated/--white", help="Whether nearby voxels share noise, as in CT. By default detected."),
    ] = None,
    varying: Annotated[
        bool | None, typer.Option("--varying/--even", help="Whether noise varies over the image. By default detected.")
    ] = None,
    per_frame: Annotated[
        bool | None,
        typer.Option("--per-frame/--no-per-frame", help="Whether each frame has its own level. By default detected."),
    ] = None,
    noise_region: Annotated[Path | None, typer.Option(help="Measure the noise where this image is not 0.")] = None,
    mask: Mask = None,
    convolution: Annotated[
        str | None,
        typer.Option(metavar="auto|spatial|fft", help="How the monomial method convolves. By default the faster way."),
    ] = None,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Remove noise, keeping edges, vessels and motion.

    The frames of fMRI are filtered one by one, since filtering across them invalidates later statistics.

    Eklund, Andersson and Knutsson 2011, doi 10.1155/2011/952819.
    """
    from napari_medgpu.denoise.operator import adaptive_result
    from napari_medgpu.io.streaming import streamed

    check_destination(destination, [source, noise_region, mask], is_folder=False)
    options: dict[str, Any] = {"method": method, "strength": strength, "refine": refine, "device": device}
    options |= {"noise": noise, "sigma": sigma, "correlated": correlated, "varying": varying, "per_frame": per_frame}
    options |= {"noise_region": read(noise_region), "mask": read(mask), "convolution": convolution}
    with streamed(source, destination) as stream:
        warn(stream.volume.notes)
        options |= {"dimensions": dimensions, "fourth_axis": fourth_axis, "workers": workers, "scheduler": scheduler}
        result = run(adaptive_result, stream.volume, **options, out=stream.out, caution=lambda text: warn([text]))
        stream.save(result["denoised"])
    report(result, destination)
