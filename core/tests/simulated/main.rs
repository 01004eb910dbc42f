//! The protocol, on the simulated link. A failing property prints its seed and its inputs.

mod aborts;
mod collectives;
mod faults;
mod fuzz;
mod gathers;
mod gossip;
mod machines;
mod pairs;
mod poll_interval;
mod subgroups;
mod swaps;
mod waits;
mod windows;

use bluefog_core::ops::{Operands, Weights};
use bluefog_core::simulation::Simulation;
use bluefog_core::{Error, Handle, Rank, Tensor};

/// Values that differ in every element, rank and salt.
fn sample(rank: Rank, len: usize, salt: usize) -> Vec<f64> {
    (0..len).map(|i| (i as f64 * 0.7 + rank as f64 * 1.3 + salt as f64 * 2.1).sin()).collect()
}

fn operands<T: bluefog_core::Element>(values: Vec<T>, in_place: bool) -> Operands {
    let output = Tensor::from(vec![T::zeroed(); values.len()]);
    match in_place {
        true => Operands::in_place(values.into()),
        false => Operands::new(values.into(), output).unwrap(),
    }
}

/// Equal weights over the given edges.
fn edges(sources: &[Rank], destinations: &[Rank]) -> Weights {
    let own = 1.0 / (sources.len() + 1) as f64;
    let sources = sources.iter().map(|&rank| (rank, own)).collect();
    let destinations = destinations.iter().map(|&rank| (rank, 1.0)).collect();
    Weights { own, sources, destinations, declined: Vec::new() }
}

fn values<T: bluefog_core::Element>(sim: &mut Simulation, handle: Handle) -> Vec<T> {
    sim.wait(handle).expect("the job hangs").unwrap().unwrap().to_vec().unwrap()
}

fn error(sim: &mut Simulation, handle: Handle) -> Error {
    sim.wait(handle).expect("the job hangs").unwrap_err()
}

fn assert_close(got: &[f64], want: &[f64]) {
    assert_eq!(got.len(), want.len());
    assert!(got.iter().zip(want).all(|(a, b)| (a - b).abs() <= 1e-14), "{got:?} != {want:?}");
}

fn assert_nothing_is_left(sim: &mut Simulation) {
    sim.settle();
    assert_eq!(sim.backlog(), 0);
}
