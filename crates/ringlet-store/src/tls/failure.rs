//! Why TLS failed with a peer, and what to do about it.

use std::{fmt, io};

use rustls::{AlertDescription as Alert, CertificateError as Certificate, Error, InvalidMessage};

pub(super) const KEY_KINDS: &str = "ECDSA P-256 or P-384, Ed25519, or RSA of 2048 to 4096 bits";
pub(super) const LEAF_REMEDY: &str = "ringlet needs X.509 version 3, and no CA's own certificate, \
    so issue one with the extension basicConstraints=CA:FALSE";
const SAME_AT_BOTH_ENDS: &str = "give both ends tls_cert, tls_key and tls_ca \
    (or TORCH_TCPSTORE_TLS_CERT, _KEY and _CA), or neither";
const PURPOSES: &str = "the extended key usages serverAuth and clientAuth, or none";

/// Its message calls the peer "it", whether that is a server or a client.
#[derive(Debug)]
pub enum TlsFailure {
    /// Only the peer has TLS.
    OffHere,
    /// Only this end has it.
    OffThere,
    /// Both have it.
    Session(Error),
}

impl TlsFailure {
    /// The failure that `error` carries, or else `error`.
    pub(crate) fn of(error: io::Error) -> Result<Self, io::Error> {
        error.downcast().map(|error| match error {
            // That alert is how torch's server says that its TLS is off.
            Error::InvalidMessage(InvalidMessage::InvalidContentType)
            | Error::AlertReceived(Alert::ProtocolVersion) => Self::OffThere,
            error => Self::Session(error),
        })
    }

    /// Whether this end has rejected the peer's certificate, or its lack of one.
    pub(crate) fn is_of_certificate(&self) -> bool {
        matches!(self, Self::Session(Error::InvalidCertificate(_) | Error::NoCertificatesPresented))
    }
}

impl fmt::Display for TlsFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::OffHere => write!(f, "it uses TLS, and this end does not; {SAME_AT_BOTH_ENDS}"),
            Self::OffThere => write!(f, "this end uses TLS, and it does not; {SAME_AT_BOTH_ENDS}"),
            Self::Session(Error::InvalidCertificate(error)) => {
                write!(f, "its TLS certificate {}", flaw(error))
            }
            Self::Session(Error::NoCertificatesPresented) => {
                write!(f, "it showed no TLS certificate; give it one whose key is {KEY_KINDS}")
            }
            Self::Session(Error::AlertReceived(
                alert @ (Alert::UnknownCA
                | Alert::BadCertificate
                | Alert::CertificateExpired
                | Alert::CertificateUnknown
                | Alert::UnsupportedCertificate
                | Alert::DecryptError),
            )) => write!(
                f,
                "it rejected this end's TLS certificate ({alert:?}); that must be signed by a CA \
                 in its tls_ca, be in date, be no CA's own, and have {PURPOSES}"
            ),
            Self::Session(error) => write!(
                f,
                "TLS failed ({error}); both ends need certificates, not a pre-shared key \
                 (tls_psk), and keys that are {KEY_KINDS}"
            ),
        }
    }
}

fn flaw(error: &Certificate) -> String {
    use Certificate::*;
    match error {
        UnknownIssuer | BadSignature => "is not signed by a CA that this end trusts; add its CA \
            to the file in tls_ca or TORCH_TCPSTORE_TLS_CA"
            .into(),
        Expired | ExpiredContext { .. } | NotValidYet | NotValidYetContext { .. } => {
            format!("is out of date ({error}); renew it, or set the hosts' clocks")
        }
        InvalidPurpose | InvalidPurposeContext { .. } => {
            format!("is for another purpose; issue one with {PURPOSES}")
        }
        Other(cause) => format!("cannot be used ({cause}); {LEAF_REMEDY}"),
        UnsupportedSignatureAlgorithmContext { .. }
        | UnsupportedSignatureAlgorithmForPublicKeyContext { .. } => {
            format!("has a signature of an unsupported kind; sign with SHA-2 and {KEY_KINDS}")
        }
        _ => format!("cannot be used ({error}); issue another"),
    }
}
