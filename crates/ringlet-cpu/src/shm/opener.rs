//! Makes the memory of each lane: a host's first rank maps it, and sends it to the others.

use std::collections::VecDeque;

use ringlet_call::Fold;
use ringlet_work::{Monitor, Rank, Result, Spin};

use super::Lane;
use super::layout::ShmLayout;
use super::slots::Slots;
use crate::control::{Channel, Connector, Endpoint};
use crate::membership::Membership;

pub(super) struct Opener {
    /// The group's ranks on this host, and this one's place among them.
    pub(super) ranks: Vec<Rank>,
    pub(super) me: Rank,
    pub(super) layout: ShmLayout,
    spin: Spin,
    connector: Connector,
    arrivals: VecDeque<(Rank, Endpoint)>,
}

impl Opener {
    pub(super) fn new(group: &Membership, ranks: &[Rank]) -> Self {
        Self {
            ranks: ranks.to_vec(),
            me: ranks.partition_point(|&rank| rank < group.rank_info.rank),
            layout: ShmLayout::new(ranks.len(), group.settings.slot_size, group.spin()),
            spin: group.spin(),
            connector: group.connector(Channel::Slots),
            arrivals: VecDeque::new(),
        }
    }

    /// The next lane. All ranks open as many. `first` is the first rank, as `monitor` numbers it.
    pub(super) fn open(&mut self, first: Rank, monitor: &mut dyn Monitor) -> Result<Lane> {
        let region = if self.me == 0 {
            self.connector.share(self.layout.bytes(), &self.ranks[1..])?
        } else {
            loop {
                if let Some((_, Endpoint::Memory(region))) = self.arrivals.pop_front() {
                    monitor.resumed();
                    break region;
                }
                self.arrivals.extend(self.connector.wait(monitor.blocked(&[first])?));
            }
        };
        let slots = Slots::new(region, self.layout, self.me, self.spin)?;
        Ok(Lane { slots, fold: Fold::default() })
    }
}
