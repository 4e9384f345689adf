//! The destinations that wait for a thread, or for a time.

use std::collections::{BTreeMap, BTreeSet};

use crate::clock::Timestamp;
use crate::retry::Destination;

/// Each line has its own share of the threads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Line {
    /// Healthy, with nothing in flight.
    First,
    /// Healthy, and wanting one more.
    More,
    Failing,
}

impl Line {
    pub const ALL: [Self; 3] = [Self::First, Self::More, Self::Failing];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Precedence {
    /// The destination has just claimed mail. Sending that first keeps claimed mail from piling up in memory.
    HasClaimed,
    Normal,
}

/// The lowest goes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ticket {
    pub precedence: Precedence,
    number: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Place {
    #[default]
    Nowhere,
    InLine(Line, Ticket),
    Asleep(Timestamp),
}

#[derive(Default)]
pub struct WaitingList {
    lines: [BTreeMap<Ticket, Destination>; 3],
    sleepers: BTreeSet<(Timestamp, Destination)>,
    tickets_given: u64,
}

impl WaitingList {
    /// A destination that changes lines keeps its ticket.
    pub fn ticket_for(&mut self, place: Place) -> Ticket {
        if let Place::InLine(_, ticket) = place {
            return ticket;
        }
        self.tickets_given += 1;
        Ticket { precedence: Precedence::Normal, number: self.tickets_given }
    }

    pub fn move_to(&mut self, destination: &Destination, place: &mut Place, new: Place) {
        if *place == new {
            return;
        }
        match *place {
            Place::InLine(line, ticket) => {
                self.lines[line as usize].remove(&ticket);
            }
            Place::Asleep(at) => {
                self.sleepers.remove(&(at, destination.clone()));
            }
            Place::Nowhere => {}
        }
        match new {
            Place::InLine(line, ticket) => {
                self.lines[line as usize].insert(ticket, destination.clone());
            }
            Place::Asleep(at) => {
                self.sleepers.insert((at, destination.clone()));
            }
            Place::Nowhere => {}
        }
        *place = new;
    }

    /// The destination that has waited longest in any of `lines`.
    pub fn head(&self, lines: impl Iterator<Item = Line>) -> Option<Destination> {
        let heads = lines.filter_map(|line| self.lines[line as usize].first_key_value());
        heads.min_by_key(|(ticket, _)| **ticket).map(|(_, destination)| destination.clone())
    }

    /// The destination that has waited least for a first thread.
    pub fn newcomer(&self) -> Option<Destination> {
        self.lines[Line::First as usize].last_key_value().map(|(_, destination)| destination.clone())
    }

    pub fn is_empty(&self) -> bool {
        self.lines.iter().all(BTreeMap::is_empty)
    }

    pub fn first_sleeper(&self) -> Option<&(Timestamp, Destination)> {
        self.sleepers.first()
    }
}
