//! Every interleaving of the shared-memory queue and the wake-up handshake, under loom's model of
//! atomics. The two source files are the library's own, built on loom's types.
#![allow(unsafe_code)]

#[path = "../src/transport/doorbell.rs"]
mod doorbell;
#[path = "../src/transport/queue.rs"]
mod queue;

use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{self, AtomicBool, AtomicU32, Ordering::Relaxed};
use loom::sync::mpsc;
use loom::thread;

use self::doorbell::{Doorbell, Rest};
use self::queue::{Receiver, Sender, Slots};

#[derive(Clone)]
struct Memory(Arc<[(AtomicU32, UnsafeCell<[u8; 4]>); 2]>);

// SAFETY: loom checks every access to the cells.
unsafe impl Send for Memory {}

impl Slots for Memory {
    fn count(&self) -> usize {
        self.0.len()
    }

    fn state(&self, slot: usize) -> &AtomicU32 {
        &self.0[slot].0
    }

    unsafe fn payload(&mut self, slot: usize, len: usize) -> &mut [u8] {
        // SAFETY: loom fails the test if this races with the other side's access.
        &mut self.0[slot].1.with_mut(|payload| unsafe { &mut *payload })[..len]
    }
}

#[expect(clippy::arc_with_non_send_sync, reason = "`Memory` is sent, and loom checks its cells")]
fn queue() -> (Sender<Memory>, Receiver<Memory>) {
    let memory = Memory(Arc::new([(); 2].map(|()| (AtomicU32::new(0), UnsafeCell::new([0; 4])))));
    // SAFETY: these are the only two ends.
    unsafe { (Sender::new(memory.clone()), Receiver::new(memory)) }
}

#[derive(Clone)]
struct Bell {
    word: Arc<AtomicU32>,
    chime: mpsc::Sender<()>,
}

/// Sleeps as the engine does, with no timeout. So loom reports a lost wake-up as a deadlock.
struct Sleeper {
    bell: Bell,
    chimes: mpsc::Receiver<()>,
}

impl Bell {
    fn ring(&self, urgent: bool) {
        if Doorbell(&self.word).ring(urgent) {
            self.chime.send(()).unwrap();
        }
    }
}

impl Sleeper {
    fn new() -> Self {
        let (chime, chimes) = mpsc::channel();
        Self { bell: Bell { word: Arc::new(AtomicU32::new(0)), chime }, chimes }
    }

    fn until(&self, rest: Rest, mut done: impl FnMut() -> bool) {
        let doorbell = Doorbell(&self.bell.word);
        while !done() {
            doorbell.arm(rest);
            if done() {
                return doorbell.disarm();
            }
            self.chimes.recv().unwrap();
            doorbell.disarm();
        }
    }
}

fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(test);
}

#[test]
fn messages_arrive_whole_and_in_order_through_a_full_queue() {
    model(|| {
        let (mut sender, mut receiver) = queue();
        let [sending, receiving] = [Sleeper::new(), Sleeper::new()];
        let [senders_bell, receivers_bell] = [sending.bell.clone(), receiving.bell.clone()];
        let thread = thread::spawn(move || {
            for number in 1..=3 {
                sending
                    .until(Rest::Waiting, || sender.send(number.into(), |slot| slot.fill(number)));
                receivers_bell.ring(false);
            }
            sending
        });
        for number in 1..=3 {
            receiving.until(Rest::Waiting, || receiver.peek().is_some());
            assert_eq!(receiver.peek().unwrap(), vec![number; number.into()]);
            if receiver.release() {
                senders_bell.ring(false);
            }
        }
        thread.join().unwrap();
    });
}

#[test]
fn lent_slots_come_back_with_their_answers_behind_a_plain_message() {
    model(|| {
        let (mut sender, mut receiver) = queue();
        let [sending, receiving] = [Sleeper::new(), Sleeper::new()];
        let [senders_bell, receivers_bell] = [sending.bell.clone(), receiving.bell.clone()];
        assert!(sender.send(1, |slot| slot[0] = 0));
        let thread = thread::spawn(move || {
            for question in [1, 2] {
                sending.until(Rest::Waiting, || sender.lend(1, |slot| slot[0] = question));
                receivers_bell.ring(false);
            }
            for answer in [10, 20] {
                sending.until(Rest::Waiting, || sender.reclaim(|slot| assert_eq!(slot, [answer])));
            }
            assert!(!sender.has_lent() && sender.has_room());
            sending
        });
        assert_eq!(receiver.peek().unwrap(), [0]);
        if receiver.release() {
            senders_bell.ring(false);
        }
        for _ in 0..2 {
            receiving.until(Rest::Waiting, || receiver.peek().is_some());
            receiver.peek().unwrap()[0] *= 10;
            receiver.give_back();
            senders_bell.ring(false);
        }
        thread.join().unwrap();
    });
}

#[test]
fn a_sleeper_misses_no_news_from_two_sources() {
    for (rest, urgent) in [(Rest::Waiting, false), (Rest::Idle, true)] {
        model(move || {
            let sleeper = Sleeper::new();
            let news = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
            let threads = news.clone().map(|news| {
                let bell = sleeper.bell.clone();
                thread::spawn(move || {
                    news.store(true, Relaxed);
                    bell.ring(urgent);
                })
            });
            sleeper.until(rest, || news.iter().all(|news| news.load(Relaxed)));
            threads.into_iter().for_each(|thread| thread.join().unwrap());
        });
    }
}

#[test]
fn only_urgent_news_disturbs_an_idle_engine_and_only_once() {
    model(|| {
        let word = AtomicU32::new(0);
        let doorbell = Doorbell(&word);
        doorbell.arm(Rest::Idle);
        assert!(!doorbell.ring(false) && doorbell.is_armed(Rest::Idle));
        assert!(doorbell.ring(true) && !doorbell.ring(true));
    });
}
