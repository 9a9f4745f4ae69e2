use std::sync::Arc;

use loom::cell::UnsafeCell;
use loom::thread;

use super::atomic::AtomicU32;
use super::{Sleeper, model};
use crate::SleepState;
use crate::slot_queue::{Receiver, Sender, Slots};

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

#[test]
fn messages_arrive_whole_and_in_order_through_a_full_queue() {
    model(3, || {
        let (mut sender, mut receiver) = queue();
        let [sending, receiving] = [Sleeper::new(), Sleeper::new()];
        let [to_sender, to_receiver] = [sending.notifier.clone(), receiving.notifier.clone()];
        let thread = thread::spawn(move || {
            for number in 1..=3 {
                sending.until(SleepState::Waiting, || {
                    sender.send(number.into(), |slot| slot.fill(number))
                });
                to_receiver.notify(false);
            }
            sending
        });
        for number in 1..=3 {
            receiving.until(SleepState::Waiting, || receiver.peek().is_some());
            assert_eq!(receiver.peek().unwrap(), vec![number; number.into()]);
            if receiver.release() {
                to_sender.notify(false);
            }
        }
        thread.join().unwrap();
    });
}

#[test]
fn lent_slots_come_back_with_their_answers_behind_a_plain_message() {
    model(3, || {
        let (mut sender, mut receiver) = queue();
        let [sending, receiving] = [Sleeper::new(), Sleeper::new()];
        let [to_sender, to_receiver] = [sending.notifier.clone(), receiving.notifier.clone()];
        assert!(sender.send(1, |slot| slot[0] = 0));
        let thread = thread::spawn(move || {
            for question in [1, 2] {
                sending.until(SleepState::Waiting, || sender.lend(1, |slot| slot[0] = question));
                to_receiver.notify(false);
            }
            for answer in [10, 20] {
                sending.until(SleepState::Waiting, || {
                    sender.reclaim(|slot| assert_eq!(slot, [answer]))
                });
            }
            assert!(!sender.has_lent() && sender.has_room());
            sending
        });
        assert_eq!(receiver.peek().unwrap(), [0]);
        if receiver.release() {
            to_sender.notify(false);
        }
        for _ in 0..2 {
            receiving.until(SleepState::Waiting, || receiver.peek().is_some());
            receiver.peek().unwrap()[0] *= 10;
            receiver.give_back();
            to_sender.notify(false);
        }
        thread.join().unwrap();
    });
}
