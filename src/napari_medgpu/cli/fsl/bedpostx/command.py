"""The flags of bedpostx, and those of xfibres that it passes on, with bedpostx's defaults."""

from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from napari_medgpu.cli.fsl.bedpostx.flags import Flags
from napari_medgpu.cli.running import Device, Scheduler, Workers


def bedpostx(
    context: typer.Context,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Holds data, nodif_brain_mask, bvals and bvecs.")],
    sticks: Annotated[int, Option("-n", "--nf", "--nfibres", min=1, max=3, help="Fibres in each voxel.")] = 3,
    weight: Annotated[float, Option("-w", "--fudge", min=0, help="ARD's weight; more gives fewer fibres.")] = 1.0,
    burn_in: Annotated[int, Option("-b", "--bi", "--burnin", min=0, help="Sweeps that are discarded.")] = 1000,
    jumps: Annotated[int, Option("-j", "--nj", "--njumps", min=1, help="Sweeps after those.")] = 1250,
    every: Annotated[int, Option("-s", "--se", "--sampleevery", min=1, help="Sweeps for each sample.")] = 25,
    model: Annotated[
        int,
        Option("-model", "--model", min=1, max=3, help="1: sticks. 2: with a range of diffusivities. 3: zeppelins."),
    ] = 2,
    deviations: Annotated[bool, Option("-g", help="Correct for gradient non-linearity, by DIR/grad_dev.")] = False,
    rician: Annotated[bool, Option("--rician", help="Rician noise in place of Gaussian.")] = False,
    floor: Annotated[bool, Option("--f0", help="Fit a share of the signal that does not decay.")] = False,
    floor_ard: Annotated[bool, Option("--ardf0", help="With --f0, give that share an ARD prior.")] = False,
    no_ard: Annotated[bool, Option("--noard", help="No ARD on any fibre.")] = False,
    all_ard: Annotated[bool, Option("--allard", help="ARD on the first fibre too.")] = False,
    ratio_mean: Annotated[float, Option("--Rmean", min=0, max=1, help="The prior mean of R, in model 3.")] = 0.13,
    ratio_sd: Annotated[float, Option("--Rstd", min=1e-6, help="Its prior standard deviation.")] = 0.03,
    b_scaling: Annotated[
        bool | None,
        Option(
            "--b-scaling/--no-b-scaling",
            help="Multiply each b-value by its vector's squared length. By default the signal tells.",
        ),
    ] = None,
    match_gains: Annotated[
        bool, Option("--match-gains/--no-match-gains", help="Bring series that were joined to one scale.")
    ] = True,
    gradient_check: Annotated[
        str,
        Option(
            metavar="refuse|correct|skip",
            help="What to do if the anatomy shows that the bvecs' axes are flipped or exchanged.",
        ),
    ] = "refuse",
    seed: Annotated[int, Option(min=0, help="The same seed gives the same result.")] = 0,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
    # These choose FSL's start, and how its jobs are queued. Here the start is always the constrained least-squares fit.
    start: Annotated[bool, Option("--cnonlinear", "--nonlinear", "--nospat", "-c", hidden=True)] = False,
    queue: Annotated[str | None, Option("-NJOBS", "-Q", hidden=True)] = None,
) -> None:
    """Sample crossing fibres with the flags of FSL's bedpostx.

    Writes DIR.bedpostX for probtrackx. Angles and dyads are in the frame of the bvecs. The draws are not FSL's own, so
    samples agree only in distribution.

    Behrens et al. 2007, doi 10.1016/j.neuroimage.2006.09.018. Jbabdi et al. 2012, doi 10.1002/mrm.24204.
    """
    from napari_medgpu.cli.fsl.bedpostx.run import run_bedpostx

    given = {name: value for name, value in context.params.items() if name not in ("start", "queue")}
    given["folder"] = folder
    run_bedpostx(Flags(**given))
