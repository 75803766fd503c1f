"""randomise's flags, with its defaults."""

from typing import Annotated, Any

import typer

from napari_medgpu.cli.fsl.randomise.flags import Flags
from napari_medgpu.cli.running import Device, Scheduler, Workers
from napari_medgpu.errors import MedGPUError

CONTEXT = {"ignore_unknown_options": True, "allow_extra_args": True}
"""Lets the flags that we lack through, to be refused with a reason."""

_ONE_RUN = "Run this command once, in place of randomise_parallel."
_LACKING = {
    "--vxl": "Voxelwise regressors need FSL's own program.",
    "--vxf": "Voxelwise regressors need FSL's own program.",
    "--twopass": "Cluster normalisation needs FSL's own program.",
    "--multi": "Multivariate tests need FSL's own program.",
    "--film": "Use --glm_output for the estimates and their variances.",
    "--effective_design": "Use -e to restrict the shuffles.",
    "--detectNull": "Use -e to restrict the shuffles.",
    "--permout": "Use -P for the shuffles and -N for their maxima.",
    "--debug": "Leave it out.",
    "-U": "Leave it out: nuisance is always handled by Freedman-Lane, randomise's default.",
    "-Q": _ONE_RUN,
    "--skipTo": _ONE_RUN,
}


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar or " ", help=text)


def randomise(
    context: typer.Context,
    image: Annotated[str, _option("-i", "IMAGE", "A 4D image with a frame for each row of the design.")],
    root: Annotated[str, _option("-o", "ROOT", "The start of each output's name.")],
    design: Annotated[str | None, _option("-d", "design.mat", "The design matrix.")] = None,
    contrasts: Annotated[str | None, _option("-t", "design.con", "The t contrasts.")] = None,
    f_tests: Annotated[str | None, _option("-f", "design.fts", "The F tests.")] = None,
    blocks: Annotated[str | None, _option("-e", "design.grp", "Exchangeability blocks.")] = None,
    mask: Annotated[str | None, _option("-m", "IMAGE", "The mask.")] = None,
    one_sample: Annotated[bool, _option("-1", "", "Flip signs. Without -d, test the mean.")] = False,
    demean: Annotated[bool, _option("-D", "", "Remove the mean from the data and the design.")] = False,
    n_permutations: Annotated[int, _option("-n", "N", "The number of shuffles; 0 for all.")] = 5000,
    voxelwise: Annotated[bool, _option("-x", "", "Voxelwise inference.")] = False,
    tfce: Annotated[bool, _option("-T", "", "Threshold-free cluster enhancement.")] = False,
    tfce_2d: Annotated[bool, _option("--T2", "", "TFCE for skeletons: H = 2, E = 1, 26 neighbours.")] = False,
    t_extent: Annotated[float | None, _option("-c", "T", "Cluster extent above this t.")] = None,
    t_mass: Annotated[float | None, _option("-C", "T", "Cluster mass above this t.")] = None,
    f_extent: Annotated[float | None, _option("-F", "F", "Cluster extent above this F.")] = None,
    f_mass: Annotated[float | None, _option("-S", "F", "Cluster mass above this F.")] = None,
    variance_sigma: Annotated[float, _option("-v", "MM", "Smooth the variance of t: sigma, not FWHM.")] = 0.0,
    raw: Annotated[bool, _option("-R", "", "Write the cluster and TFCE statistics too.")] = False,
    uncorrected: Annotated[bool, _option("--uncorrp", "", "Write uncorrected 1 - p for -x and TFCE.")] = False,
    null_text: Annotated[bool, _option("-N", "", "Write each null distribution as text.")] = False,
    shuffles_text: Annotated[bool, _option("-P", "", "Write the shuffles as text.")] = False,
    count_only: Annotated[bool, _option("-q", "", "Print how many shuffles there are, and stop.")] = False,
    seed: Annotated[int, _option("--seed", "N", "The same seed gives the same result.")] = 0,
    f_only: Annotated[bool, _option("--fonly", "", "Do only the F tests.")] = False,
    whole_blocks: Annotated[bool, _option("--permuteBlocks", "", "Shuffle whole blocks.")] = False,
    tfce_height: Annotated[float | None, _option("--tfce_H", "H", "The power of height. By default 2.")] = None,
    tfce_extent: Annotated[float | None, _option("--tfce_E", "E", "The power of extent. By default 0.5.")] = None,
    tfce_connectivity: Annotated[float | None, _option("--tfce_C", "6|18|26", "Neighbours. By default 6.")] = None,
    tfce_step: Annotated[float | None, _option("--tfce_D", "STEP", "By default a hundredth of the peak.")] = None,
    glm_output: Annotated[bool, _option("--glm_output", "", "Write pe, cope, varcope and sigmasqr.")] = False,
    keep_constant: Annotated[bool, _option("--norcmask", "", "Keep constant voxels in --glm_output.")] = False,
    quiet: Annotated[bool, _option("--quiet", "", "Print only warnings and errors.")] = False,
    verbose: Annotated[bool, _option("-V", "", "Print messages, as is done without it.")] = False,
    device: Device = "auto",
    workers: Workers = None,
    scheduler: Scheduler = None,
) -> None:
    """Run a group test with the flags of FSL's randomise.

    Conventions and file names are randomise's too, so the p maps hold 1 - p. Random shuffles are not FSL's own, so
    p values differ by sampling error.

    Winkler et al. 2014, doi 10.1016/j.neuroimage.2014.01.060.
    """
    from napari_medgpu.cli.fsl.randomise.run import run_randomise

    for argument in context.args:
        if (flag := argument.partition("=")[0]) in _LACKING:
            raise MedGPUError(f"randomise's {flag} is not supported. {_LACKING[flag]}")
    if context.args:
        raise MedGPUError(f"{context.args[0]} is no flag of randomise. See medgpu randomise --help.")
    run_randomise(Flags(**{name: value for name, value in context.params.items() if name != "verbose"}))
