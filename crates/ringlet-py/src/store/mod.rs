//! `StoreServer`, `StoreClient` and `StoreTls`, which need no torch.

mod client;
mod convert;
mod server;
mod tls;

pub(crate) use self::client::StoreClient;
pub(crate) use self::server::StoreServer;
pub(crate) use self::tls::StoreTls;
