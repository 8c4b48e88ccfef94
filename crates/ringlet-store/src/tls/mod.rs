//! TLS as torch's `TCPStore` has it: each end shows a certificate that the other's CA has signed.
//!
//! The protocol runs unchanged inside it, from the first byte. rustls does all the cryptography.

mod failure;
mod files;
mod settings;
mod verifier;

use std::io;
use std::net::IpAddr;
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::server::{NoServerSessionStorage, WebPkiClientVerifier};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, ClientConnection, Connection, RootCertStore};
use rustls::{ServerConfig, ServerConnection};

pub use failure::TlsFailure;
pub use settings::TlsArguments;

use settings::Files;
use verifier::AnyName;

/// The first byte that either end of a TLS connection sends, unless it is an alert.
pub(crate) const HANDSHAKE_RECORD: u8 = 22;
pub(crate) const ALERT_RECORD: u8 = 21;

/// A certificate, its key and the CAs to trust, for either end. Equal if their paths are.
#[derive(Clone, Debug)]
pub struct Tls {
    files: Files,
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

impl Tls {
    /// Reads the files that `arguments` name, or else the variables. `None` if TLS is off.
    pub fn load(arguments: TlsArguments) -> ringlet_work::Result<Option<Self>> {
        let tls = arguments.resolve()?.map(Self::read).transpose();
        tls.map_err(ringlet_work::Error::Value)
    }

    fn read(files: Files) -> Result<Self, String> {
        let provider = provider();
        let identity = files::identity(&files.cert, &files.key, &provider)?;
        let identity = Arc::new(SingleCertAndKey::from(identity));
        let roots = Arc::new(files::roots(&files.ca)?);

        let servers = AnyName::new(roots.clone(), &provider);
        let mut client = ClientConfig::builder_with_provider(provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .dangerous()
            .with_custom_certificate_verifier(Arc::new(servers))
            .with_client_cert_resolver(identity.clone());
        client.resumption = Resumption::disabled();

        let clients = WebPkiClientVerifier::builder_with_provider(roots, provider.clone())
            .clear_root_hint_subjects()
            .build()
            .map_err(|error| error.to_string())?;
        let mut server = ServerConfig::builder_with_provider(provider)
            .with_safe_default_protocol_versions()
            .map_err(|error| error.to_string())?
            .with_client_cert_verifier(clients)
            .with_cert_resolver(identity);
        // Nobody resumes, and a ticket left unread would turn a client's close into a reset.
        server.send_tls13_tickets = 0;
        server.session_storage = Arc::new(NoServerSessionStorage {});
        Ok(Self { files, client: client.into(), server: server.into() })
    }

    pub(crate) fn dial(&self, server: IpAddr) -> io::Result<Connection> {
        let session = ClientConnection::new(self.client.clone(), server.into());
        session.map(Connection::from).map_err(io::Error::other)
    }

    pub(crate) fn accept(&self) -> io::Result<Connection> {
        ServerConnection::new(self.server.clone()).map(Connection::from).map_err(io::Error::other)
    }
}

impl PartialEq for Tls {
    fn eq(&self, other: &Self) -> bool {
        self.files == other.files
    }
}

#[allow(deprecated, reason = "ring lacks post-quantum algorithms, but aws-lc is slow to build")]
fn provider() -> Arc<CryptoProvider> {
    ring::default_provider().into()
}

/// How a TLS client opens, for one that has no certificate and will go no further.
pub(crate) fn client_hello(server: IpAddr) -> io::Result<Vec<u8>> {
    let config = ClientConfig::builder_with_provider(provider())
        .with_safe_default_protocol_versions()
        .map_err(io::Error::other)?
        .with_root_certificates(RootCertStore::empty())
        .with_no_client_auth();
    let mut session =
        ClientConnection::new(config.into(), server.into()).map_err(io::Error::other)?;
    let mut hello = Vec::new();
    session.write_tls(&mut hello).map(|_| hello)
}
