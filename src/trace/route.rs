// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause

//! Finds the fewest stops that take a vCPU along a forecast.
//!
//! A breakpoint stops the vCPU at its first visit, so a place in a loop cannot be reached in one
//! go. A position can be reached from an earlier one if its instruction does not run in between, or
//! if the step before it touches memory that nothing in between does. A loop that walks through
//! memory therefore takes a watchpoint, not a stop for each round.

use std::ops::Range;

/// Two addresses that share a slot only make a route longer.
const SLOTS: usize = 8192;
const GRANULE: u64 = 8;

/// What stops the vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Trigger {
    /// A breakpoint on the position's instruction.
    Code,
    /// A watchpoint on the address that the step before it accesses.
    Data,
}

/// The position at which each address was last seen.
struct Visits {
    /// Positions count on from one forecast to the next, so nothing has to be cleared.
    last: Box<[u32]>,
}

impl Visits {
    fn new() -> Self {
        let last = vec![0; SLOTS].into();
        Self { last }
    }

    fn slot(&mut self, key: u64) -> &mut u32 {
        &mut self.last[(key ^ key >> 13 ^ key >> 26) as usize % SLOTS]
    }
}

/// The stops of one forecast. Position `n` is the state after `n` steps.
pub(super) struct Route {
    code: Visits,
    data: Visits,
    base: u32,
    /// For each position, the furthest that a breakpoint reaches from it, and a watchpoint.
    reach: Vec<[u16; 2]>,
}

impl Route {
    pub(super) fn new(capacity: usize) -> Self {
        Self {
            code: Visits::new(),
            data: Visits::new(),
            base: 0,
            reach: Vec::with_capacity(capacity),
        }
    }

    pub(super) fn clear(&mut self) {
        self.base += self.reach.len() as u32;
        if self.base > u32::MAX / 2 {
            self.code.last.fill(0);
            self.data.last.fill(0);
            self.base = 0;
        }
        self.reach.clear();
    }

    /// Adds a step that touches `touched` and leads to `next`. `watched` is the address, among
    /// those, on which a watchpoint would go.
    pub(super) fn push(&mut self, next: u64, watched: Option<u64>, touched: &[Range<u64>]) {
        self.reach.push([0; 2]);
        let (base, position) = (self.base, self.reach.len() as u16);
        let stamp = base + u32::from(position);
        let previous = std::mem::replace(self.code.slot(next), stamp);
        self.reach[previous.saturating_sub(base) as usize][0] = position;
        if let Some(address) = watched {
            let previous = *self.data.slot(address / GRANULE);
            self.reach[previous.saturating_sub(base) as usize][1] = position;
        }
        for range in touched {
            for granule in range.start / GRANULE..range.end.div_ceil(GRANULE) {
                *self.data.slot(granule) = stamp;
            }
        }
    }

    /// Makes an empty route one of `len` steps with a single stop, which `trigger` makes.
    pub(super) fn in_one_hop(&mut self, len: u16, trigger: Trigger) {
        let reach = match trigger {
            Trigger::Code => [len, 0],
            Trigger::Data => [0, len],
        };
        self.reach.resize(len.into(), reach);
    }

    /// Call once, after the last step.
    pub(super) fn finish(&mut self) {
        let mut furthest = [0; 2];
        for reach in &mut self.reach {
            furthest = [furthest[0].max(reach[0]), furthest[1].max(reach[1])];
            *reach = furthest;
        }
    }

    /// The next stop after `position`, which is not the last.
    pub(super) fn hop(&self, position: usize) -> (usize, Trigger) {
        let [code, data] = self.reach[position].map(usize::from);
        if data > code {
            (data, Trigger::Data)
        } else {
            (code, Trigger::Code)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A step's successor, and the byte that it accesses.
    type Path = [(u64, Option<u64>)];

    fn stops(route: &mut Route, path: &Path) -> Vec<(usize, Trigger)> {
        route.clear();
        for (next, address) in path {
            let touched = address.map(|address| address..address + 1);
            route.push(*next, *address, touched.as_slice());
        }
        route.finish();
        let next = |(at, _): &(usize, _)| (*at < path.len()).then(|| route.hop(*at));
        std::iter::successors(Some(route.hop(0)), next).collect()
    }

    #[test]
    fn a_loop_is_crossed_in_one_go_if_it_ends_or_walks_through_memory() {
        let mut route = Route::new(64);
        let mut path: Vec<_> = (0..40).map(|step| (step % 2, None)).collect();
        assert_eq!(stops(&mut route, &path).len(), 20);
        path[39].1 = Some(0x1000);
        assert_eq!(stops(&mut route, &path), [(40, Trigger::Data)]);
        path.push((2, None));
        assert_eq!(stops(&mut route, &path), [(41, Trigger::Code)]);
    }

    #[test]
    fn no_stop_fires_early() {
        let mut rng = fastrand::Rng::with_seed(7);
        let mut random = |below: u64| rng.u64(..below);
        let mut route = Route::new(200);
        for _ in 0..500 {
            let (places, len) = (1 + random(30), 1 + random(200));
            let step = |_| (random(places), (random(3) == 0).then(|| random(100)));
            let path: Vec<_> = (0..len).map(step).collect();
            let mut from = 0;
            for (to, trigger) in stops(&mut route, &path) {
                let fires = |step: &(u64, Option<u64>)| match trigger {
                    Trigger::Code => step.0 == path[to - 1].0,
                    Trigger::Data => step.1.is_some() && step.1 == path[to - 1].1,
                };
                assert_eq!(path[from..].iter().position(fires), Some(to - 1 - from));
                from = to;
            }
            assert_eq!(from, path.len());
        }
    }
}
