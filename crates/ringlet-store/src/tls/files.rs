//! Certificates and keys, from PEM files. The parser's errors quote lines, so none is passed on.

use std::fmt::Display;
use std::fs;

use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::sign::CertifiedKey;
use rustls::{Error, RootCertStore};

use super::failure::{KEY_KINDS, LEAF_REMEDY};
use super::settings::File;

/// A chain, and the key of its first certificate.
pub(super) fn identity(
    cert: &File,
    key: &File,
    provider: &CryptoProvider,
) -> Result<CertifiedKey, String> {
    let chain = certificates(cert)?;
    let secret = PrivateKeyDer::from_pem_slice(&read(key)?).map_err(|_| {
        complaint(key, "holds no unencrypted PEM private key; `openssl pkey` writes one")
    })?;
    CertifiedKey::from_der(chain, secret, provider).map_err(|error| match error {
        Error::InconsistentKeys(_) => {
            let cert = cert.setting;
            complaint(key, format!("is not the key of the first certificate in {cert}; give that"))
        }
        Error::InvalidCertificate(_) => {
            complaint(cert, format!("holds a certificate that cannot be used; {LEAF_REMEDY}"))
        }
        _ => complaint(key, format!("holds a key that cannot be used; use {KEY_KINDS}")),
    })
}

pub(super) fn roots(ca: &File) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    for certificate in certificates(ca)? {
        let damaged = |_| complaint(ca, "holds a damaged certificate; remove or replace it");
        roots.add(certificate).map_err(damaged)?;
    }
    Ok(roots)
}

fn certificates(file: &File) -> Result<Vec<CertificateDer<'static>>, String> {
    let found = CertificateDer::pem_slice_iter(&read(file)?).collect::<Result<Vec<_>, _>>();
    found.ok().filter(|found| !found.is_empty()).ok_or_else(|| {
        complaint(file, "holds no PEM certificate, or a damaged one; `openssl x509` writes one")
    })
}

fn read(file: &File) -> Result<Vec<u8>, String> {
    const REMEDY: &str = "give the path of a PEM file";
    // A pipe or a device might never end.
    if fs::metadata(&file.path).is_ok_and(|metadata| !metadata.is_file()) {
        return Err(complaint(file, format!("is not a regular file; {REMEDY}")));
    }
    fs::read(&file.path)
        .map_err(|error| complaint(file, format!("cannot be read: {error}; {REMEDY}")))
}

fn complaint(file: &File, what: impl Display) -> String {
    format!("the file that {} names {what}", file.setting)
}
