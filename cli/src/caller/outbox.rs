// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! The orders that wait for the agent.

use std::collections::VecDeque;
use std::io::{PipeWriter, Write};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use crate::protocol::order::Order;

pub struct Outbox {
    orders: Mutex<VecDeque<Order>>,
    emptied: Condvar,
    bell: PipeWriter,
}

const POISON: &str = "nothing panics under this lock";

impl Outbox {
    pub fn new(bell: PipeWriter) -> Arc<Self> {
        Arc::new(Self {
            orders: Mutex::default(),
            emptied: Condvar::new(),
            bell,
        })
    }

    /// Adds an order, and returns whether the agent has taken it within `patience`.
    pub fn post(&self, order: Order, patience: Duration) -> bool {
        self.orders.lock().expect(POISON).push_back(order);
        // It fails only once the machine has stopped.
        let _ = (&self.bell).write(&[0]);
        let orders = self.orders.lock().expect(POISON);
        let waited =
            (self.emptied).wait_timeout_while(orders, patience, |orders| !orders.is_empty());
        !waited.expect(POISON).1.timed_out()
    }

    pub fn take(&self) -> Option<Order> {
        let order = self.orders.lock().expect(POISON).pop_front();
        self.emptied.notify_all();
        order
    }
}
