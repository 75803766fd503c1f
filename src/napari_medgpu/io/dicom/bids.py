"""The BIDS fields that are passed on. Any other may identify a person, a place or a day, and is dropped."""

import math
from collections.abc import Mapping
from typing import Any

from napari_medgpu.io.metadata.privacy import IDENTIFYING, identifiers, reveals
from napari_medgpu.io.metadata.sidecars import DIRECTIONS

_NUMBERS = """
    MagneticFieldStrength ImagingFrequency SeriesNumber SliceThickness SpacingBetweenSlices EchoNumber EchoTime
    EchoTime1 EchoTime2 InversionTime FlipAngle RepetitionTime RepetitionTimeExcitation RepetitionTimePreparation
    VolumeTiming DelayTime AcquisitionDuration PartialFourier EchoTrainLength PixelBandwidth DwellTime
    EffectiveEchoSpacing TotalReadoutTime EstimatedEffectiveEchoSpacing EstimatedTotalReadoutTime
    BandwidthPerPixelPhaseEncode AcquisitionMatrixPE ReconMatrixPE ParallelReductionFactorInPlane
    ParallelReductionFactorOutOfPlane MultibandAccelerationFactor NonlinearGradientCorrection MTState ShimSetting
    PostLabelingDelay LabelingDuration
    BackgroundSuppression PhilipsRescaleSlope PhilipsRescaleIntercept PhilipsScaleSlope CardiacNumberOfImages
    CardiacRRIntervalSpecified NominalPercentageOfCardiacPhase TriggerTimes KVP GantryDetectorTilt FrameTimesStart
    FrameDuration FrameReferenceTime DecayCorrectionFactor InjectedRadioactivity RadionuclideTotalDose
    RadionuclideHalfLife
"""
_WORDS = """
    Modality Manufacturer ManufacturersModelName SoftwareVersions PatientPosition MRAcquisitionType ScanningSequence
    SequenceVariant ScanOptions SequenceName PulseSequenceName PulseSequenceType ImageType ReceiveCoilName
    PhaseEncodingAxis ArterialSpinLabelingType ConvolutionKernel Units TracerName TracerRadionuclide TaskName
    InjectedRadioactivityUnits DecayCorrection AttenuationCorrection ReconstructionMethod PhotometricInterpretation
"""


def harmless(fields: Mapping[str, Any], private: frozenset[str] = frozenset()) -> dict[str, Any]:
    """The useful ones of a sidecar's fields. `private` are the patient's words, beside any that `fields` give."""
    private |= identifiers(fields[key] for key in IDENTIFYING if key in fields)

    def items(key: str) -> list[Any]:
        return value if isinstance(value := fields.get(key), list) and value else [value]

    words = [key for key in _WORDS.split() if all(isinstance(x, str) and not reveals(x, private) for x in items(key))]
    numbers = [key for key in _NUMBERS.split() if all(map(_is_number, items(key)))]
    direction = ["PhaseEncodingDirection"] if fields.get("PhaseEncodingDirection") in DIRECTIONS else []
    return {key: fields[key] for key in (*words, *numbers, *direction)}


def _is_number(value: object) -> bool:
    return isinstance(value, int) or (isinstance(value, float) and math.isfinite(value))
