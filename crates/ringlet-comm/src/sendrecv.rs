//! A send and a receive that are under way together, so that a ring of them cannot deadlock.

use ringlet_call::{Call, Device};
use ringlet_cpu::WaitOptions;
use ringlet_work::{Error, Result};

use crate::{CallOptions, Communicator};

impl Communicator {
    /// Returns when both have ended, even if one fails. The receive may overwrite what is sent.
    pub fn sendrecv(
        &self,
        mut send: Option<Call>,
        receive: Option<Call>,
        wait: WaitOptions<'_>,
    ) -> Result<()> {
        if let Some(call) = send.iter().chain(&receive).find(|call| call.device() != Device::Cpu) {
            return Err(Error::Value(format!(
                "sendrecv runs on the CPU only, but an array is on {}; copy it to the host, or \
                 use send and recv",
                call.device()
            )));
        }
        if let (Some(send), Some(receive)) = (&mut send, &receive) {
            send.copy_input_apart_from(receive).map_err(|error| self.group().fail(error))?;
        }
        let options = CallOptions { async_op: true, wait, streams: None };
        let start = |mut call: Call| match self.try_run(&mut call, wait) {
            Some(outcome) => outcome.map(|()| None),
            None => self.submit(vec![call], options).map(Some),
        };
        let sending = send.map(start).transpose()?.flatten();
        let receiving = receive.map(start).transpose().map(Option::flatten);
        let received = receiving.and_then(|it| it.map_or(Ok(()), |work| work.wait(wait, &[])));
        received.and(sending.map_or(Ok(()), |work| work.wait(wait, &[])))
    }
}
