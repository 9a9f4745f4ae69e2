//! How a node switches the timeline on and off, and passes traces to member 0.

use super::{Event, Node, PARENT, Phase};
use crate::{Message, Trace};

impl Node {
    /// Starts or stops the timeline on this member and all below it.
    pub fn record(&mut self, on: bool) {
        for link in self.child_links() {
            self.neighbours[link].has_traces_to_send = !on;
            self.send(link, Message::Record(on), true);
        }
        self.events.push_back(Event::Record(on));
    }

    /// Passes a trace towards member 0.
    pub fn trace(&mut self, trace: Trace) {
        match self.phase {
            Phase::Closing | Phase::Ended => {}
            _ if self.coordinator.is_some() => self.events.push_back(Event::Traced(trace)),
            _ => self.send(PARENT, Message::Trace(trace), false),
        }
    }

    /// Says that this member's own traces have all been passed on. Returns whether the traces of
    /// its whole subtree have been passed on too. The engine must call this until it returns true.
    pub fn recorded(&mut self) -> bool {
        let is_complete =
            !self.neighbours.iter().any(|child| child.open && child.has_traces_to_send);
        if is_complete && self.coordinator.is_none() && self.phase != Phase::Closing {
            self.send(PARENT, Message::Recorded, true);
        }
        is_complete
    }
}
