"""The TLS key that admits an account to its own Dask clusters. Whoever reaches a worker can run code as its owner."""

import datetime
import os
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from distributed import Security

from napari_medgpu.errors import MedGPUError

_OPEN_TO_OTHERS = 0o077


def key_file() -> Path:
    return platformdirs.user_config_path("napari-medgpu", appauthor=False) / "dask.pem"


def account_security() -> Security:
    """Dask's settings for this account's key, which is made on first use.

    The key is kept, so that the account's other programs and jobs can join a cluster by its address alone. Dask is
    given its path, never its text, since dask-jobqueue writes these settings on the workers' command lines.
    """
    path = key_file()
    try:
        if not path.exists():
            _create(path)
        status = path.stat()
    except OSError as error:
        raise MedGPUError(
            f"The cluster key {path} cannot be made: {error.strerror}. Set XDG_CONFIG_HOME to a folder of your own."
        ) from error
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & _OPEN_TO_OTHERS):
        raise MedGPUError(f"The cluster key {path} is open to other accounts. Delete it, and a new one is made.")
    files = {f"tls_{role}_{part}": str(path) for role in ("client", "scheduler", "worker") for part in ("cert", "key")}
    security = Security(require_encryption=True, tls_ca_file=str(path), **files)
    try:
        security.get_connection_args("client")
    except OSError as error:
        raise MedGPUError(f"The cluster key {path} is damaged. Delete it, and a new one is made.") from error
    return security


def local_security() -> Security:
    """The account's key or, where none can be kept, as under a read-only home, a key for one cluster alone."""
    try:
        return account_security()
    except MedGPUError:
        return Security.temporary()


def _create(path: Path) -> None:
    """Write the file whole, for its owner alone. Of two programs that start at once, the first one's key stays."""
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=path.parent) as file, suppress(FileExistsError):
        file.write(_key_and_certificate())
        file.flush()
        os.link(file.name, path)


def _key_and_certificate() -> bytes:
    """A new key with its self-signed certificate. Dask's own would expire after a year, in the middle of a job."""
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "napari-medgpu")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=key.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=datetime.datetime(2000, 1, 1),
        not_valid_after=datetime.datetime(9999, 12, 31),
    ).sign(key, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())
    return secret + certificate.public_bytes(pem)
