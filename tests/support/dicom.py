"""Writes DICOM series with a known truth, as classic slices, Siemens mosaics or enhanced multi-frame files.

`data` are (slices, rows, columns), and `affine` takes (column, row, slice, 1) to RAS mm.
"""

import math
import struct
from pathlib import Path

import numpy as np
import pydicom
from pydicom import Dataset, uid

PATIENT = {"PatientName": "Müller^Zoë", "PatientID": "Q7041985", "PatientBirthDate": "19610412"}
SECRETS = ("müller", "muller", "mueller", "zoë", "7041985", "19610412")
AXIAL = np.array([[-1.5, 0, 0, 20], [0, -2, 0, 30], [0, 0, 3, -10], [0, 0, 0, 1]])


def item(**fields):
    dataset = Dataset()
    for keyword, value in fields.items():
        if value is not None:
            setattr(dataset, keyword, value)
    return dataset


def decimals(values):
    return [f"{value:.9g}" for value in values]


def clock(seconds):
    """A time of day, `seconds` after ten in the morning."""
    return f"{10 + int(seconds // 3600):02}{int(seconds // 60 % 60):02}{seconds % 60:09.6f}"


def geometry(affine, index=0):
    lps = np.diag([-1, -1, 1]) @ np.asarray(affine, float)[:3]
    sizes = np.linalg.norm(lps[:, :3], axis=0)
    return {
        "ImagePositionPatient": decimals(lps @ (0, 0, index, 1)),
        "ImageOrientationPatient": decimals((lps[:, :2] / sizes[:2]).T.ravel()),
        "PixelSpacing": decimals(sizes[1::-1]),
        "SliceThickness": decimals(sizes)[2],
    }


def image(pixels, *, series=1, **fields):
    """A dataset that holds `pixels`. A field of None is left out."""
    is_ct = fields.get("Modality") == "CT"
    usual = {
        "SpecificCharacterSet": "ISO_IR 192",
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL" if is_ct else "M"],
        "SOPClassUID": uid.CTImageStorage if is_ct else uid.MRImageStorage,
        "SOPInstanceUID": uid.generate_uid(),
        "Modality": "MR",
        "StudyDate": "20240131",
        "StudyTime": "095500",
        "StudyInstanceUID": "2.25.7",
        "FrameOfReferenceUID": "2.25.8",
        "SeriesInstanceUID": f"2.25.9{series}",
        "SeriesNumber": series,
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "Rows": pixels.shape[-2],
        "Columns": pixels.shape[-1],
        "BitsAllocated": 8 * pixels.itemsize,
        "BitsStored": 8 * pixels.itemsize,
        "HighBit": 8 * pixels.itemsize - 1,
        "PixelRepresentation": int(pixels.dtype.kind == "i"),
        "PixelData": pixels.tobytes(),
    }
    dataset = item(**usual | PATIENT | fields)
    dataset.file_meta = pydicom.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    return dataset


def save(dataset, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    dataset.save_as(path, enforce_file_format=True)
    return Path(path)


def write_slices(folder, data, affine=AXIAL, *, first=1, at=None, **fields):
    """A file a slice, numbered from `first`. `at` gives each its place along the third axis, if not 0, 1, 2..."""
    datasets = [
        image(
            pixels, **geometry(affine, index if at is None else at[index]) | {"InstanceNumber": first + index} | fields
        )
        for index, pixels in enumerate(data)
    ]
    return [save(one, Path(folder, f"S{one.SeriesNumber}I{first + index}")) for index, one in enumerate(datasets)]


def mosaic(data, affine=AXIAL, *, number=1, tr=2.0, slice_times=None, csa=None, **fields):
    """Volume `number` of a run, counting from 1. `csa` are further lists of numbers for Siemens's own header."""
    count, rows, columns = data.shape
    across = math.ceil(math.sqrt(count))
    tiles = np.zeros((across * rows, across * columns), data.dtype)
    for index, pixels in enumerate(data):
        row, column = divmod(index, across)
        tiles[row * rows : (row + 1) * rows, column * columns : (column + 1) * columns] = pixels
    enlarged = np.array(affine, float)
    enlarged[:, 3] = enlarged @ (-(across - 1) * columns / 2, -(across - 1) * rows / 2, 0, 1)
    own = geometry(enlarged) | {
        "ImageType": ["ORIGINAL", "PRIMARY", "M", "ND", "MOSAIC"],
        "Manufacturer": "SIEMENS",
        "SpacingBetweenSlices": geometry(affine)["SliceThickness"],
        "RepetitionTime": tr * 1000,
        "EchoTime": 30,
        "InstanceNumber": number,
        "AcquisitionNumber": number,
        "AcquisitionTime": clock((number - 1) * tr),
    }
    dataset = image(tiles, **own | fields)
    normal = enlarged[:3, 2] * (-1, -1, 1) / np.linalg.norm(enlarged[:3, 2])
    listed = {"NumberOfImagesInMosaic": [count], "SliceNormalVector": normal} | (csa or {})
    listed |= {} if slice_times is None else {"MosaicRefAcqTimes": np.multiply(slice_times, 1000)}
    dataset.private_block(0x0029, "SIEMENS CSA HEADER", create=True).add_new(0x10, "OB", _csa(listed))
    return dataset


def _csa(fields):
    parts = [b"SV10\4\3\2\1", struct.pack("<II", len(fields), 77)]
    for name, values in fields.items():
        parts.append(struct.pack("<64si4siii", name.encode(), len(values), b"FD", 4, len(values), 77))
        for text in decimals(values):
            size = len(text) + 1
            parts.append(struct.pack("<4i", size, size, 77, size) + text.encode().ljust(-(-size // 4) * 4, b"\0"))
    return b"".join(parts)


def enhanced(data, affine=AXIAL, *, number=1, tr=2.0, slice_times=None, order=None, groups=None, **fields):
    """One volume or, with 4D `data`, several, from `number` on. `groups(t, k)` gives a frame's further groups."""
    data = data.reshape(-1, *data.shape[-3:])
    frames = list(np.ndindex(data.shape[:2]))
    frames = frames if order is None else [frames[index] for index in order]
    shape = geometry(affine)

    def described(t, k):
        moment = (number - 1 + t) * tr + (0 if slice_times is None else slice_times[k])
        content = item(
            FrameAcquisitionDateTime=f"20240131{clock(moment)}",
            StackID="1",
            InStackPositionNumber=k + 1,
            TemporalPositionIndex=number + t,
            DimensionIndexValues=[1, k + 1, number + t],
        )
        place = item(ImagePositionPatient=geometry(affine, k)["ImagePositionPatient"])
        return item(FrameContentSequence=[content], PlanePositionSequence=[place], **(groups(t, k) if groups else {}))

    shared = item(
        PlaneOrientationSequence=[item(ImageOrientationPatient=shape["ImageOrientationPatient"])],
        PixelMeasuresSequence=[item(PixelSpacing=shape["PixelSpacing"], SliceThickness=shape["SliceThickness"])],
        MRTimingAndRelatedParametersSequence=[item(RepetitionTime=tr * 1000)],
    )
    own = {
        "SOPClassUID": uid.EnhancedMRImageStorage,
        "InstanceNumber": number,
        "AcquisitionNumber": number,
        "NumberOfFrames": len(frames),
        "SharedFunctionalGroupsSequence": [shared],
        "PerFrameFunctionalGroupsSequence": [described(*frame) for frame in frames],
    }
    return image(np.array([data[frame] for frame in frames]), **own | fields)
