"""TLS credentials that prove that a process has the run's key.

The key determines a certificate authority, so each process signs its own certificate, and trusts any other that this
authority has signed. `cryptography` is imported on first use, since a run without a key never needs it.
"""

import datetime
import functools
import hashlib
import ssl
import tempfile
from typing import NamedTuple

# The dates are fixed, so that no host's clock matters.
_VALID_FROM, _VALID_UNTIL = datetime.datetime(1970, 1, 2), datetime.datetime(9999, 1, 1)


class Credentials(NamedTuple):
    """Three PEM texts, in the order that `grpc.ssl_channel_credentials` takes them."""

    authority: bytes
    private_key: bytes
    certificate: bytes


def host_name(run: str) -> str:
    """Returns the name in the certificate of a run's gateway. It tells apart runs that share a key."""
    return f"{hashlib.sha256(run.encode(errors='backslashreplace')).hexdigest()[:32]}.distrl.invalid"


@functools.cache
def credentials(key: str, name: str = "client.distrl.invalid") -> Credentials:
    """Makes a private key, and a certificate for it that the authority of the run's `key` has signed."""
    from cryptography import x509
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec
    from cryptography.hazmat.primitives.kdf.hkdf import HKDF

    # Any number of 31 bytes is below the order of the curve. gRPC takes no Ed25519 certificates.
    seed = HKDF(hashes.SHA256(), length=31, salt=None, info=b"distrl certificate authority").derive(key.encode())
    authority = ec.derive_private_key(1 + int.from_bytes(seed, "big"), ec.SECP256R1())
    own = ec.generate_private_key(ec.SECP256R1())

    def signed(subject: str, holder: ec.EllipticCurvePrivateKey, extension: x509.ExtensionType) -> bytes:
        issuer, named = (x509.Name.from_rfc4514_string(f"CN={one}") for one in ("distrl", subject))
        serial = x509.random_serial_number()
        builder = x509.CertificateBuilder(issuer, named, holder.public_key(), serial, _VALID_FROM, _VALID_UNTIL)
        certificate = builder.add_extension(extension, critical=True).sign(authority, hashes.SHA256())
        return certificate.public_bytes(serialization.Encoding.PEM)

    return Credentials(
        signed("distrl", authority, x509.BasicConstraints(ca=True, path_length=0)),
        own.private_bytes(serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()),
        signed(name, own, x509.SubjectAlternativeName([x509.DNSName(name)])),
    )


def server_context(key: str, run: str) -> ssl.SSLContext:
    """Returns the context of a gateway, which admits only clients that have `key`."""
    context = _context(ssl.PROTOCOL_TLS_SERVER, credentials(key, host_name(run)))
    context.set_alpn_protocols(["h2"])
    context.num_tickets = 0  # type: ignore[attr-defined]
    return context


@functools.cache
def client_context(key: str) -> ssl.SSLContext:
    """Returns a context that trusts any gateway that has `key`. The gateway's greeting then names its run."""
    return _context(ssl.PROTOCOL_TLS_CLIENT, credentials(key))


def _context(protocol: int, own: Credentials) -> ssl.SSLContext:
    context = ssl.SSLContext(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.check_hostname, context.verify_mode = False, ssl.CERT_REQUIRED
    context.load_verify_locations(cadata=own.authority.decode())
    with tempfile.NamedTemporaryFile(buffering=0) as file:  # `ssl` loads a private key from a file only.
        file.write(own.private_key + own.certificate)
        context.load_cert_chain(file.name)
    return context
