"""Small files in each format, written from its specification or by nibabel. Each header names a patient."""

import gzip
import itertools

import h5py
import nibabel
import numpy as np
from hypothesis import strategies as st
from scipy.io import netcdf_file
from scipy.spatial.transform import Rotation

PATIENT = "Quixote^Dulcinea"
AFFINE = np.array([[0, 1.9, 0.5, -30], [-2, 0, 0, 12], [0, -0.5, 1.9, 7], [0, 0, 0, 1]])
VALUES = np.random.default_rng(0).integers(1, 100, (3, 4, 5, 6)).astype("<i2")
LPS = np.diag([-1, -1, 1, 1])


@st.composite
def affines(draw):
    """Any of the 48 voxel orders, tilted and shifted, with unequal voxels."""
    order = np.eye(3)[list(draw(st.sampled_from(list(itertools.permutations(range(3))))))]
    signs = draw(st.tuples(*[st.sampled_from([-1, 1])] * 3))
    rng = np.random.default_rng(draw(st.integers(0, 999)))
    axes = Rotation.from_rotvec(rng.uniform(-0.4, 0.4, 3)).as_matrix() @ order * signs * rng.uniform(0.3, 5, 3)
    return nibabel.affines.from_matvec(axes, rng.uniform(-200, 200, 3))


def nifti(path, values, affine, tr):
    image = nibabel.Nifti1Image(values.T, affine)
    image.header["pixdim"][4] = tr
    image.header.set_xyzt_units("mm", "sec")
    for field in ("descrip", "aux_file", "db_name", "intent_name"):
        image.header[field] = PATIENT
    image.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", PATIENT.encode()))
    nibabel.save(image, path)
    return path


def mgh(path, values, affine, tr):
    image = nibabel.MGHImage(values.T, affine)
    image.header["tr"] = 1000 * tr
    content = image.to_bytes() + PATIENT.encode()
    path.write_bytes(gzip.compress(content) if path.suffix == ".mgz" else content)
    return path


def _minc_axes(values, affine, tr):
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    cosines = affine[:3, :3] / steps
    starts = np.linalg.solve(cosines, affine[:3, 3])
    axes = {"time": {"step": np.float64(tr)}} if values.ndim == 4 else {}
    for axis, name in ((2, "yspace"), (1, "zspace"), (0, "xspace")):
        axes[name] = {"step": steps[axis], "start": starts[axis], "direction_cosines": cosines[:, axis].copy()}
    return axes


def minc1(path, values, affine, tr):
    with netcdf_file(path, "w") as file:
        file.history = file.createVariable("patient", "i", ()).full_name = PATIENT
        axes = _minc_axes(values, affine, tr)
        for (name, about), length in zip(axes.items(), values.shape, strict=True):
            file.createDimension(name, length)
            variable = file.createVariable(name, "i", ())
            for key, value in about.items():
                setattr(variable, key, np.atleast_1d(value))
        file.createVariable("image", "h", tuple(axes))[:] = values
    path.write_bytes(gzip.compress(path.read_bytes()))
    return path


def minc2(path, values, affine, tr):
    with h5py.File(path, "w") as file:
        axes = _minc_axes(values, affine, tr)
        for name, about in axes.items():
            file.create_dataset(f"minc-2.0/dimensions/{name}", data=0).attrs.update(about)
        image = file.create_dataset("minc-2.0/image/0/image", data=values)
        image.attrs.update(dimorder=np.bytes_(",".join(axes)), valid_range=[0.0, 4095.0])
        file["minc-2.0/image/0/image-min"], file["minc-2.0/image/0/image-max"] = 0.0, 4095.0
        file["minc-2.0"].attrs["history"] = np.bytes_(PATIENT)
        file.create_dataset("minc-2.0/info/patient", data=0).attrs["full_name"] = np.bytes_(PATIENT)
    return path


def afni(path, values, affine, tr, **changes):
    count = len(values) if values.ndim == 4 else 1
    attributes = {
        "DATASET_RANK": [3, count],
        "DATASET_DIMENSIONS": values.shape[:-4:-1],
        "BRICK_TYPES": [{"i": 1, "c": 5}[values.dtype.kind]] * count,
        "IJK_TO_DICOM_REAL": (LPS @ affine)[:3].ravel(),
        "TAXIS_NUMS": [count, 0, 77002],
        "TAXIS_FLOATS": [0, tr],
    } | changes
    blocks = [f"type = string-attribute\nname = HISTORY_NOTE\ncount = {len(PATIENT) + 1}\n'{PATIENT}~"]
    for name, numbers in attributes.items():
        if numbers is not None:
            blocks.append(f"type = float-attribute\nname = {name}\ncount = {len(numbers)}\n {words(numbers)}")
    path.write_text("\n" + "\n\n".join(blocks) + "\n")
    path.with_suffix(".brik").write_bytes(values.tobytes())
    return path


def nrrd_file(path, values, affine, tr, **changes):
    lps, timed = LPS @ affine, values.ndim == 4
    fields = {
        "content": PATIENT,
        "type": {"i": "signed short int", "f": "float"}[values.dtype.kind],
        "dimension": values.ndim,
        "space": "left-posterior-superior",
        "sizes": words(values.shape[::-1]),
        "space directions": vectors(lps[:3, :3].T) + " none" * timed,
        "space origin": vectors([lps[:3, 3]]),
        "spacings": "nan nan nan" + f" {tr}" * timed,
        "endian": "little",
        "encoding": "gzip" if path.suffix == ".nrrd" else "raw",
        "DICOM.PatientName": f"={PATIENT}",
    } | changes
    text = "NRRD0005\n" + "".join(f"{key}:{' ' * (str(value)[0] != '=')}{value}\n" for key, value in fields.items())
    if path.suffix == ".nrrd":
        path.write_bytes(f"{text}\n".encode() + gzip.compress(values.tobytes()))
    else:
        path.write_text(f"{text}data file: {path.stem}.raw\n", "utf-8")
        path.with_suffix(".raw").write_bytes(values.tobytes())
    return path


def metaimage(path, values, affine, tr, content=None, **changes):
    lps, count = LPS @ affine, values.ndim
    spacing, axes = [*np.linalg.norm(lps[:3, :3], axis=0), tr][:count], np.eye(count)
    axes[:3, :3] = (lps[:3, :3] / spacing[:3]).T
    fields = {
        "ObjectType": "Image",
        "Name": PATIENT,
        "0010|0010": PATIENT,
        "NDims": count,
        "DimSize": words(values.shape[::-1]),
        "TransformMatrix": words(axes.ravel()),
        "Offset": words([*lps[:3, 3], 0][:count]),
        "ElementSpacing": words(spacing),
        "ElementType": "MET_SHORT",
        **changes,
        "ElementDataFile": "LOCAL" if path.suffix == ".mha" else f"{path.stem}.raw",
    }
    path.write_text("".join(f"{key} = {value}\n" for key, value in fields.items()), "utf-8")
    with (path if path.suffix == ".mha" else path.with_suffix(".raw")).open(
        "ab" if path.suffix == ".mha" else "wb"
    ) as file:
        file.write(content or values.tobytes())
    return path


def mif(path, values, affine, tr, ranks=(1, 2, 0, 3), signs="-+-+", keys=""):
    """Stored in the order of `values`, under a header whose axes are in another order and direction."""
    ranks, sizes = ranks[: values.ndim], values.shape[::-1]
    described = affine[:, [*ranks[:3], 3]]
    for axis in range(3):
        if signs[axis] == "-":
            described[:, 3] += described[:, axis] * (sizes[ranks[axis]] - 1)
            described[:, axis] *= -1
    spacing = np.linalg.norm(described[:3, :3], axis=0)
    lines = [
        "mrtrix image",
        f"dim: {','.join(str(sizes[rank]) for rank in ranks)}",
        f"vox: {','.join(map(str, [*spacing, tr][: values.ndim]))}",
        f"layout: {','.join(f'{sign}{rank}' for sign, rank in zip(signs, ranks, strict=False))}",
        f"datatype: {({'i': 'Int16LE', 'c': 'CFloat32LE'})[values.dtype.kind]}",
        *(f"transform: {','.join(map(str, row))}" for row in described[:3] / [*spacing, 1]),
        f"comments: {PATIENT} (0042) [MR] rest",
        f"{keys}file: . 1024\nEND\n",
    ]
    content = "\n".join(lines).encode().ljust(1024, b"\0") + values.tobytes()
    path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)
    return path


def words(numbers):
    return " ".join(map(str, numbers))


def vectors(rows):
    return " ".join(f"({','.join(map(str, row))})" for row in rows)


WRITERS = {
    **dict.fromkeys((".nii", ".nii.gz", ".hdr"), nifti),
    **dict.fromkeys((".mgh", ".mgz"), mgh),
    **{".mnc.gz": minc1, ".mnc": minc2, ".head": afni},
    **dict.fromkeys((".nrrd", ".nhdr"), nrrd_file),
    **dict.fromkeys((".mha", ".mhd"), metaimage),
    **dict.fromkeys((".mif", ".mif.gz"), mif),
}
