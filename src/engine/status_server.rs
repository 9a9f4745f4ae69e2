//! A member's end of its connections with `ringfuse status`. No call blocks.

use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use proto::{Layout, MemberId, Node, Purpose, RankSet, Report};

use crate::bootstrap::framed::{Frame, FramedConn};
use crate::bootstrap::listen::poll_same_user;
use crate::sys::Poller;
use crate::telemetry::status::{
    JobDescription, StatusAddress, StatusReply, StatusRequest, VERSION,
};
use crate::transport::{Link, Listener};

/// A further connection replaces the oldest, so that commands which were stopped use up no descriptors.
const CLIENTS: usize = 16;

pub(super) struct StatusServer {
    /// `None` if the socket could not be made, which is no reason to fail the job.
    listener: Option<Listener>,
    /// Each connection has the number of its query, once its request has come.
    clients: Vec<(FramedConn, Option<u64>)>,
    layout: Arc<Layout>,
    me: MemberId,
    job_start: Instant,
}

impl StatusServer {
    pub fn new(
        job: String,
        layout: Arc<Layout>,
        me: MemberId,
        job_start: Instant,
        poller: &Arc<Poller>,
    ) -> Self {
        let address =
            StatusAddress { job, member: me, version: VERSION.to_owned() }.socket_address();
        let listener = address.and_then(|address| Listener::unix(&address, poller)).ok();
        Self { listener, clients: Vec::new(), layout, me, job_start }
    }

    /// Must be called after the sockets have been polled. Passes each new request to `node` as a query.
    pub fn serve(&mut self, node: &mut Node) {
        while let Some(Poll::Ready(Ok(socket))) = self.listener.as_ref().map(poll_same_user) {
            if self.clients.len() == CLIENTS {
                self.clients.remove(0);
            }
            self.clients.push((FramedConn::new(Link::Socket(socket), String::new()), None));
        }
        for (client, query) in &mut self.clients {
            client.progress();
            if let Some(Ok(StatusRequest { wants_stacks })) = client.take()
                && !client.is_closed()
            {
                let words: Vec<_> =
                    std::env::args_os().map(|word| word.display().to_string()).collect();
                let age = self.job_start.elapsed();
                let members = self.layout.members().to_vec();
                client.send(Frame::of(&StatusReply::Job(JobDescription {
                    command: words.join(" "),
                    age,
                    members,
                })));
                *query = Some(
                    node.ask(answered_for(&self.layout, self.me), Purpose::Status { wants_stacks }),
                );
            }
        }
        self.clients.retain(|(client, _)| !client.is_closed());
    }

    /// Sends a member's answer to the command that has made the query.
    pub fn forward(&mut self, number: u64, report: Box<Report>) {
        if let Some((client, _)) = self.clients.iter_mut().find(|(_, query)| *query == Some(number))
        {
            client.send(Frame::of(&StatusReply::Report(report)));
        }
    }
}

/// The ranks whose reports the member passes on. The command asks each member of its own host directly,
/// so a frozen one hides none of the others.
fn answered_for(layout: &Layout, me: MemberId) -> RankSet {
    let members = layout.members().iter().enumerate();
    let is_lowest = layout.members()[me].host == me;
    members
        .filter(|(id, it)| *id == me || is_lowest && it.host != me)
        .flat_map(|(_, it)| it.ranks.clone())
        .collect()
}
