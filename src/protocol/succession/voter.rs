//! A member of a generation: it answers leaders, and becomes one if none is heard.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use super::campaign::Campaign;
use super::letter::{Ballot, Count};
use super::{Desk, Note, Peer, PeerId, Roster, Vote, is_due};
use crate::error::{Error, error};

/// How long a member leaves the lead to each one that ranks before it.
const STAGGER: Duration = Duration::from_millis(300);

#[derive(Default)]
pub(super) struct Voter {
    pub vote: Vote,
    /// Since when the generation has needed a successor.
    troubled: Option<Duration>,
    /// When this member last heard of a ballot that is not its own, and the highest such.
    rival: Option<(Duration, Ballot)>,
    alarmed: Option<Duration>,
    campaign: Option<Campaign>,
    /// Members at whose address nothing listens.
    absent: BTreeSet<PeerId>,
    count: Count,
}

impl Voter {
    pub fn alarm(&mut self, now: Duration) {
        self.troubled.get_or_insert(now);
    }

    pub fn stop_waiting_for(&mut self, id: PeerId) {
        self.absent.insert(id);
    }

    /// Takes a note that is about this generation.
    pub fn hear(&mut self, desk: &mut Desk, from: &Peer, note: Note, now: Duration) {
        if !desk.roster().has(from.id) {
            return;
        }
        self.absent.remove(&from.id);
        match note {
            Note::Alarm => self.alarm(now),
            Note::Canvass { ballot, proposal, count } => {
                self.alarm(now);
                if self.cast(ballot, proposal) {
                    self.count = count;
                    self.give_way(ballot, now);
                }
                let (vote, newcomers) =
                    (self.vote.clone(), desk.lobby.waiting().cloned().collect());
                desk.send(from, Note::Report { vote, deaths: last_votes(desk), newcomers });
            }
            Note::Report { vote, deaths, newcomers } => {
                for (id, vote) in deaths {
                    desk.deaths.insert(id, (desk.stamp(), vote));
                }
                match &mut self.campaign {
                    Some(own) if vote.promised > own.ballot => self.give_way(vote.promised, now),
                    Some(own) => own.note(from.id, vote, newcomers, now),
                    None => {}
                }
            }
            _ => {}
        }
    }

    /// Returns the next roster, once this member has led a ballot that chose it.
    pub fn advance(&mut self, desk: &mut Desk, now: Duration) -> Option<Arc<Roster>> {
        let troubled = self.troubled?;
        if desk.is_work_done {
            desk.give_up(error!(Closed, "the job has finished its work"));
            return None;
        } else if now - troubled > desk.terms.start_timeout {
            desk.give_up(shortfall(desk, self.count));
            return None;
        }

        let (roster, deaths) = (desk.roster(), last_votes(desk));
        let highest = (deaths.iter().map(|(_, vote)| vote.promised))
            .chain(self.rival.map(|(_, ballot)| ballot))
            .fold(self.vote.promised, Ballot::max);
        let before: Vec<_> = (roster.members.iter().take_while(|peer| peer.id != desk.me.id))
            .filter(|peer| !desk.deaths.contains_key(&peer.id) && !self.absent.contains(&peer.id))
            .collect();
        let turn = match self.rival {
            Some((heard, ballot)) if !desk.deaths.contains_key(&ballot.leader) => heard + STAGGER,
            Some((heard, _)) => heard,
            None => troubled,
        };
        let starts = match &self.campaign {
            Some(campaign) => campaign.ballot < highest,
            None => now >= turn + STAGGER * before.len() as u32,
        };
        if starts {
            let ballot = Ballot { round: highest.round + 1, leader: desk.me.id };
            self.campaign = Some(Campaign::new(ballot, now));
            self.cast(ballot, None);
        }

        let Some(mut campaign) = self.campaign.take() else {
            if let Some(first) = before.first().filter(|_| is_due(&mut self.alarmed, now)) {
                desk.send(first, Note::Alarm);
            }
            return None;
        };
        campaign.note(desk.me.id, self.vote.clone(), desk.lobby.waiting().cloned().collect(), now);
        if let Some(proposal) = campaign.propose(desk, &deaths, &self.absent, now) {
            self.cast(campaign.ballot, Some(proposal));
            campaign.note(desk.me.id, self.vote.clone(), Vec::new(), now);
        }
        self.count = campaign.count(desk, now);
        let chosen = campaign.chosen(desk);
        if chosen.is_none() {
            campaign.canvass(desk, self.count, now);
        }
        self.campaign = Some(campaign);
        chosen
    }

    /// Promises `ballot` and accepts its proposal, unless a higher one has been promised.
    fn cast(&mut self, ballot: Ballot, proposal: Option<Arc<Roster>>) -> bool {
        if ballot < self.vote.promised {
            return false;
        }
        self.vote.promised = ballot;
        if let Some(proposal) = proposal {
            self.vote.accepted = Some((ballot, proposal));
        }
        true
    }

    fn give_way(&mut self, ballot: Ballot, now: Duration) {
        self.campaign = None;
        self.rival = Some((now, self.rival.map_or(ballot, |(_, known)| known.max(ballot))));
    }
}

/// The members that are proven dead. One that never got as far as this generation has cast no vote.
fn last_votes(desk: &Desk) -> Vec<(PeerId, Vote)> {
    let last_vote = |member: &Peer| {
        let (stamp, vote) = desk.deaths.get(&member.id)?;
        Some((member.id, if *stamp == desk.stamp() { vote.clone() } else { Vote::default() }))
    };
    desk.roster().members.iter().filter_map(last_vote).collect()
}

fn shortfall(desk: &Desk, Count { present, voters, newcomers }: Count) -> Error {
    let (has, needs) = (present + newcomers, desk.terms.min_ranks);
    let ranks = |count| if count == 1 { "1 rank".to_owned() } else { format!("{count} ranks") };
    if has < needs && 2 * present > voters {
        error!(
            PeerLost,
            "the job has {} and needs {needs} (RINGFUSE_MIN_RANKS). No others came within \
             RINGFUSE_START_TIMEOUT",
            ranks(has)
        )
    } else {
        error!(
            PeerLost,
            "the job has {} and needs {}, a majority of the {voters} that are not known to be dead. \
             The others were silent for RINGFUSE_START_TIMEOUT, and may have gone on beyond a \
             partition",
            ranks(present),
            voters / 2 + 1
        )
    }
}
