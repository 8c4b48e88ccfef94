//! Which of a peer's several addresses is dialled: the first, until that does not reach it.
//!
//! An address such as loopback or a bridge's may lead to another host than the peer's. A refusal
//! there must not pass for a death, by which survivors could go on without a majority.

use std::io::{self, ErrorKind};

use parking_lot::Mutex;
use ringlet_sys::descriptors::EXHAUSTED;

#[derive(Default)]
pub(super) struct Failover(Mutex<State>);

#[derive(Default)]
struct State {
    in_use: usize,
    /// The last at which the peer has proved itself.
    proven: Option<usize>,
    /// How many addresses in a row have refused.
    refusals: usize,
}

impl Failover {
    pub(super) fn in_use(&self) -> usize {
        self.0.lock().in_use
    }

    pub(super) fn succeeded(&self, tried: usize) {
        *self.0.lock() = State { in_use: tried, proven: Some(tried), refusals: 0 };
    }

    /// Moves on from the address `tried` of `count`, and returns what `error` says of the peer.
    pub(super) fn failed(&self, tried: usize, count: usize, error: io::Error) -> io::Error {
        let mut state = self.0.lock();
        // The second is a failed handshake.
        let is_refusal = matches!(error.kind(), ErrorKind::ConnectionRefused | ErrorKind::Other);
        if error.kind() == EXHAUSTED || (is_refusal && state.proven == Some(tried)) {
            return error;
        }
        if state.in_use == tried {
            state.in_use = (tried + 1) % count;
            state.refusals = if is_refusal { state.refusals + 1 } else { 0 };
        }
        if is_refusal && state.refusals < count { ErrorKind::HostUnreachable.into() } else { error }
    }
}

#[cfg(test)]
mod tests {
    use ErrorKind::{ConnectionRefused as Refused, HostUnreachable as Unknown, TimedOut};

    use super::*;

    fn verdicts<const N: usize>(failover: &Failover, errors: [ErrorKind; N]) -> [ErrorKind; N] {
        errors.map(|error| failover.failed(failover.in_use(), 2, error.into()).kind())
    }

    #[test]
    fn a_refusal_counts_at_a_proven_address_or_at_all_of_them() {
        assert_eq!(verdicts(&Failover::default(), [Refused; 3]), [Unknown, Refused, Refused]);
        let failover = Failover::default();
        let errors = [Refused, TimedOut, Refused, TimedOut];
        assert_eq!(verdicts(&failover, errors), [Unknown, TimedOut, Unknown, TimedOut]);
        failover.succeeded(1);
        assert_eq!(verdicts(&failover, [TimedOut, Refused, Refused]), [TimedOut, Unknown, Refused]);
    }
}
