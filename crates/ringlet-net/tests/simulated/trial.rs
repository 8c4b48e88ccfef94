//! Runs a case on the network, and checks what must hold for any.

use ringlet_call::CollectiveArgs;
use ringlet_net::Endpoint;

use crate::case::{Case, Party};
use crate::network::{self, Conditions, Outcome, Record};

impl Case {
    pub fn hosts(&self) -> Vec<Endpoint> {
        (0..self.hosts).map(|_| Endpoint::new(self.tuning)).collect()
    }

    pub fn parties(&self) -> Vec<Party> {
        (0..self.hosts).map(|me| self.party(me)).collect()
    }

    /// Runs the case, and checks the arrays of each host that finished.
    pub fn run_on(&self, hosts: &[Endpoint], conditions: Conditions) -> Vec<Record> {
        let mut parties = self.parties();
        let records = run(hosts, &mut parties, conditions);
        let check = self.checker();
        for (me, (party, record)) in parties.iter().zip(&records).enumerate() {
            if let Outcome::Finished(fingerprint) = record.outcome {
                assert!(fingerprint.is_agreed(), "{self:?} {conditions:?}");
                check(me, party);
            }
        }
        records
    }

    /// Like [`Case::run_on`], and every host must finish, leaving no byte unread.
    pub fn complete_on(&self, hosts: &[Endpoint], conditions: Conditions) -> Vec<Record> {
        let records = self.run_on(hosts, conditions);
        assert_settled(&records, self);
        records
    }

    pub fn complete(&self, conditions: Conditions) -> Vec<Record> {
        self.complete_on(&self.hosts(), conditions)
    }
}

pub fn run(hosts: &[Endpoint], parties: &mut [Party], conditions: Conditions) -> Vec<Record> {
    let mut rooms = vec![Default::default(); parties.len()];
    let exchanges: Vec<_> = parties
        .iter_mut()
        .zip(&mut rooms)
        .map(|(party, room)| CollectiveArgs::of(&mut party.call, room))
        .collect();
    network::run(hosts, &exchanges, conditions)
}

/// All hosts finished with one fingerprint, none before all had entered, and no byte was left unread.
pub fn assert_settled(records: &[Record], case: &Case) {
    assert!(matches!(records[0].outcome, Outcome::Finished(_)), "{case:?}: {records:?}");
    let last_in = records.iter().map(|record| record.started).max().unwrap();
    for record in records {
        assert_eq!(record.outcome, records[0].outcome, "{case:?}");
        assert!(record.ended >= last_in, "{case:?}");
    }
    let total = |of: fn(&Record) -> usize| records.iter().map(of).sum::<usize>();
    assert_eq!(total(|record| record.sent), total(|record| record.received), "{case:?}");
}
