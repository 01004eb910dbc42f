//! Aligns the ranks' clocks, from samples that both ends of an edge take of the same call.
//!
//! In a call, each end sends the other a header. Neither can have the other's header before it was
//! sent, which bounds the offset between their clocks on both sides. Whichever end is late, both
//! have the two headers at nearly the same moment, which gives the estimate. Each rank is aligned
//! with the lowest one along the path with the tightest bounds.

use std::collections::{BTreeMap, HashMap};

use bluefog_trace::Rank;

/// Clocks drift, so each stretch of this many microseconds gets an estimate of its own.
const WINDOW: f64 = 2e6;
/// How far two processes may seem to differ in reading one clock.
const JITTER: f64 = 5.0;

#[derive(Clone, Copy)]
pub struct ClockSample {
    /// Before this rank sent its header.
    pub opened: f64,
    /// After it got the peer's.
    pub agreed: f64,
}

/// All the samples of one rank.
#[derive(Default)]
pub struct ClockSamples {
    pub host: String,
    /// By peer, and then by an id that both ends share.
    pub by_peer: BTreeMap<Rank, HashMap<u64, ClockSample>>,
}

/// Turns one rank's times into another's.
#[derive(Default)]
pub struct Clock {
    /// Times in order, each with what to add to it. Between them the offset changes evenly.
    offsets: Vec<(f64, f64)>,
    /// How wrong it could be in a typical window. `None` if nothing ties it to the lowest rank.
    pub uncertainty: Option<f64>,
}

impl Clock {
    pub fn offset(&self, time: f64) -> f64 {
        let (before, after) = self.offsets.split_at(self.offsets.partition_point(|it| it.0 < time));
        match (before.last(), after.first()) {
            (Some(a), Some(b)) => a.1 + (b.1 - a.1) * (time - a.0) / (b.0 - a.0),
            (a, b) => a.or(b).map_or(0.0, |nearest| nearest.1),
        }
    }

    pub fn correct(&self, time: f64) -> f64 {
        time + self.offset(time)
    }

    fn then(mut self, next: &Self) -> Self {
        for (time, offset) in &mut self.offsets {
            *offset += next.offset(*time + *offset);
        }
        Self { uncertainty: self.uncertainty.zip(next.uncertainty).map(|(a, b)| a + b), ..self }
    }
}

fn median(values: impl Iterator<Item = f64>) -> f64 {
    let mut values: Vec<_> = values.collect();
    let middle = values.len() / 2;
    *values.select_nth_unstable_by(middle, f64::total_cmp).1
}

/// What to add to the first clock to get the second, and how wrong that could be.
fn estimate(pairs: &[(ClockSample, ClockSample)], share_host: bool) -> (f64, f64) {
    let least = pairs.iter().map(|(a, b)| b.opened - a.agreed).fold(f64::MIN, f64::max);
    let most = pairs.iter().map(|(a, b)| b.agreed - a.opened).fold(f64::MAX, f64::min);
    if share_host && least <= JITTER && -JITTER <= most {
        return (0.0, 0.0);
    }
    let likely = median(pairs.iter().map(|(a, b)| b.agreed - a.agreed));
    // The bounds cross where the drift within a window exceeds the latency.
    let offset = if least <= most { likely.clamp(least, most) } else { likely };
    (offset, (offset - least).abs().max((most - offset).abs()))
}

/// From the first rank's times to the second's, if they have sampled a call together.
fn compare(
    (from, ours): (Rank, &ClockSamples),
    (to, theirs): (Rank, &ClockSamples),
) -> Option<Clock> {
    let (own, others) = (ours.by_peer.get(&to)?, theirs.by_peer.get(&from)?);
    let mut pairs: Vec<_> =
        own.iter().filter_map(|(id, it)| Some((*it, *others.get(id)?))).collect();
    pairs.sort_by(|a, b| a.0.agreed.total_cmp(&b.0.agreed));
    let (mut rest, mut offsets, mut uncertainties) = (&pairs[..], Vec::new(), Vec::new());
    while let Some(first) = rest.first().map(|it| it.0.agreed) {
        let len = rest.partition_point(|it| it.0.agreed <= first + WINDOW).max(1);
        let (offset, uncertainty) = estimate(&rest[..len], ours.host == theirs.host);
        offsets.push((first.midpoint(rest[len - 1].0.agreed), offset));
        uncertainties.push(uncertainty);
        rest = &rest[len..];
    }
    (!offsets.is_empty())
        .then(|| Clock { offsets, uncertainty: Some(median(uncertainties.into_iter())) })
}

/// Each process's clock, by Dijkstra's algorithm. Those that nothing ties to the first are still
/// aligned among themselves.
pub fn align(processes: &[(Rank, &ClockSamples)]) -> Vec<Clock> {
    let mut clocks = BTreeMap::new();
    for root in 0..processes.len() {
        let unmoved = Clock { offsets: Vec::new(), uncertainty: clocks.is_empty().then_some(0.0) };
        let mut queue = BTreeMap::from([((0, root), unmoved)]);
        while let Some(((distance, index), clock)) = queue.pop_first() {
            if clocks.contains_key(&index) {
                continue;
            }
            for peer in (0..processes.len()).filter(|peer| !clocks.contains_key(peer)) {
                if let Some(step) = compare(processes[peer], processes[index]) {
                    let further = step.uncertainty.unwrap_or_default() as u64;
                    queue.insert((further.saturating_add(distance), peer), step.then(&clock));
                }
            }
            clocks.insert(index, clock);
        }
    }
    clocks.into_values().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LATENCY: f64 = 40.0;

    /// Neighbours in a chain exchange every 50 ms for a minute. The higher one is 10 ms late.
    fn all_samples(hosts: &[&str], read: impl Fn(Rank, f64) -> f64) -> Vec<ClockSamples> {
        let samples = |(rank, host): (Rank, &&str)| {
            let with = |peer: Rank| {
                let (opened, agreed) = if peer < rank { (1e4, 1e4) } else { (0.0, 1e4 + LATENCY) };
                let at = |id: u64, delay| read(rank, id as f64 * 5e4 + delay);
                let sample = |id| ClockSample { opened: at(id, opened), agreed: at(id, agreed) };
                (peer, (0..1200).map(|id| (id, sample(id))).collect())
            };
            let peers = (0..hosts.len()).filter(|peer| peer.abs_diff(rank) == 1);
            ClockSamples { host: host.to_string(), by_peer: peers.map(with).collect() }
        };
        hosts.iter().enumerate().map(samples).collect()
    }

    #[test]
    fn offsets_and_drift_are_undone_along_a_chain_though_one_end_is_always_late() {
        let read =
            |rank: Rank, time: f64| [0.0, 7e6, -3e8][rank] + time * [1.0, 1.0001, 0.99995][rank];
        let all_samples = all_samples(&["a", "b", "c"], read);
        for (rank, clock) in
            align(&Vec::from_iter(all_samples.iter().enumerate())).iter().enumerate()
        {
            for time in [2e6, 31e6, 58e6] {
                let error = (clock.correct(read(rank, time)) - time).abs();
                // Each hop may add its latency, and its drift in half a window.
                let limit = (LATENCY + 150e-6 * WINDOW / 2.0) * rank as f64;
                assert!(error <= limit, "rank {rank} is off by {error}");
                assert!(error <= clock.uncertainty.unwrap());
            }
        }
    }

    #[test]
    fn ranks_of_one_host_stay_as_they_are_and_unconnected_ones_are_marked() {
        let mut all_samples = all_samples(&["a", "a", "b"], |_, time| time);
        all_samples[2].by_peer.clear();
        let clocks = align(&Vec::from_iter(all_samples.iter().enumerate()));
        let found: Vec<_> = clocks.iter().map(|it| (it.offset(5e6), it.uncertainty)).collect();
        assert_eq!(found, [(0.0, Some(0.0)), (0.0, Some(0.0)), (0.0, None)]);
    }
}
