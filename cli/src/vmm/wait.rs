// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The main thread's event loop.

use std::time::Duration;

use anyhow::Result;
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use vmm_sys_util::eventfd::EventFd;
use vmm_sys_util::timerfd::TimerFd;

/// Notes whether its descriptor has become readable.
struct Watch {
    events: Events,
    ready: bool,
}

impl MutEventSubscriber for Watch {
    fn init(&mut self, ops: &mut EventOps) {
        ops.add(self.events)
            .expect("the descriptor is new to epoll");
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        self.ready = true;
    }
}

/// Sleeps until `ended` is signalled, or for `timeout`, which is not zero. Returns whether it was.
pub fn until_ended(ended: &EventFd, timeout: Option<Duration>) -> Result<bool> {
    let mut timer = TimerFd::new()?;
    if let Some(limit) = timeout {
        timer.reset(limit, None)?;
    }
    let mut manager = EventManager::new()?;
    let mut watch = |events| {
        let ready = false;
        manager.add_subscriber(Watch { events, ready })
    };
    let ended = watch(Events::new(ended, EventSet::IN));
    let expired = watch(Events::new(&timer, EventSet::IN));
    loop {
        manager.run()?;
        if manager.subscriber_mut(ended)?.ready {
            return Ok(true);
        }
        if manager.subscriber_mut(expired)?.ready {
            return Ok(false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_ends_with_a_vcpu_or_the_time() {
        let ended = EventFd::new(0).unwrap();
        assert!(!until_ended(&ended, Some(Duration::from_millis(1))).unwrap());
        ended.write(1).unwrap();
        assert!(until_ended(&ended, None).unwrap());
    }
}
