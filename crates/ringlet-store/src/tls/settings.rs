//! Which files `TCPStore`'s `tls_*` arguments and variables name.
//!
//! No message quotes a value: a key may have been given in place of its path.

use std::path::PathBuf;

use ringlet_work::{Error, Result, setting};

const ARGUMENTS: [&str; 5] = ["tls_cert", "tls_key", "tls_ca", "tls_psk", "tls_psk_file"];
const VARIABLES: [&str; 5] = [
    "TORCH_TCPSTORE_TLS_CERT",
    "TORCH_TCPSTORE_TLS_KEY",
    "TORCH_TCPSTORE_TLS_CA",
    "TORCH_TCPSTORE_TLS_PSK",
    "TORCH_TCPSTORE_TLS_PSK_FILE",
];
const REQUIRE: &str = "TORCH_TCPSTORE_TLS_REQUIRE";

/// `tls_cert`, `tls_key`, `tls_ca`, `tls_psk` and `tls_psk_file`. If one is given, even an empty
/// one, the five variables are not read.
#[derive(Default)]
pub struct TlsArguments(pub [Option<PathBuf>; 5]);

/// A path, and the argument or variable that gave it.
#[derive(Clone, Debug)]
pub(super) struct File {
    pub setting: &'static str,
    pub path: PathBuf,
}

impl PartialEq for File {
    fn eq(&self, other: &Self) -> bool {
        self.path == other.path
    }
}

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Files {
    pub cert: File,
    pub key: File,
    pub ca: File,
}

impl TlsArguments {
    pub(super) fn resolve(self) -> Result<Option<Files>> {
        let is_required = setting::variable(REQUIRE, switch)? == Some(true);
        let (names, values) = match self.0 {
            [None, None, None, None, None] => {
                (VARIABLES, VARIABLES.map(|name| std::env::var_os(name).map(PathBuf::from)))
            }
            given => (ARGUMENTS, given),
        };
        let files: [_; 5] = std::array::from_fn(|index| {
            let path = values[index].clone().filter(|path| !path.as_os_str().is_empty())?;
            Some(File { setting: names[index], path })
        });
        let all = format!("{}, {} and {}", names[0], names[1], names[2]);
        Err(Error::Value(match &files {
            [.., Some(psk), _] | [.., Some(psk)] => format!(
                "{} asks for TLS with a pre-shared key, which ringlet's store does not have; \
                 use certificates ({all}) in its place, or torch's TCPStore",
                psk.setting
            ),
            [Some(cert), Some(key), Some(ca), ..] => {
                return Ok(Some(Files { cert: cert.clone(), key: key.clone(), ca: ca.clone() }));
            }
            [None, None, None, ..] if !is_required => return Ok(None),
            [None, None, None, ..] => format!("{REQUIRE} is 1, but TLS is off; set {all}"),
            _ => {
                let missing = (0..3).filter(|&index| files[index].is_none());
                let missing: Vec<_> = missing.map(|index| names[index]).collect();
                format!("TLS needs all of {all}; set {} too", missing.join(" and "))
            }
        }))
    }
}

fn switch(text: &str) -> setting::Parsed<bool> {
    matches!(text, "0" | "1").then_some(text == "1").ok_or("0 or 1".into())
}
