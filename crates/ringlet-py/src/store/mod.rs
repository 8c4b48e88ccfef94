//! `StoreServer` and `StoreClient`, which need no torch.

mod client;
mod convert;
mod server;

pub(crate) use self::client::StoreClient;
pub(crate) use self::server::StoreServer;
