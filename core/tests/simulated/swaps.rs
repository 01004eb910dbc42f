use bluefog_core::ops::neighbor_swap;
use bluefog_tensor::Alias;

use super::*;

#[test]
fn each_output_is_one_whole_tensor_whenever_a_source_dies() {
    let mut outcomes = [0; 2];
    for seed in 0..400 {
        let mut sim = Simulation::new(3, seed);
        sim.set_survival(true);
        let calls = [0, 1, 2].map(|rank| {
            let peers = || [1, 2].map(|shift| ((rank + shift) % 3, 1.0)).into();
            let edges = Weights { sources: peers(), destinations: peers(), ..Weights::default() };
            let outputs = [(); 2].map(|()| Tensor::from(vec![-1.0; 50]));
            let shared = outputs.iter().map(|it| it.with_region(it.region().share())).collect();
            let swap = neighbor_swap(vec![rank as f64; 50].into(), shared, edges);
            (sim.start(rank, swap), outputs)
        });
        for _ in 0..seed {
            sim.step();
        }
        sim.kill(0);
        for (rank, (handle, outputs)) in calls.into_iter().enumerate().skip(1) {
            sim.wait(handle).expect("the job hangs").unwrap();
            let [living, dead] = [rank - 1, 2 - rank].map(|i| outputs[i].to_vec::<f64>());
            assert_eq!(living.unwrap(), [3.0 - rank as f64; 50], "seed {seed}");
            let has_come = dead.as_deref() == Some(&[0.0; 50]);
            assert!(has_come || dead.unwrap() == [rank as f64; 50], "seed {seed}");
            outcomes[usize::from(has_come)] += 1;
        }
    }
    assert!(outcomes.iter().all(|&count| count > 0), "{outcomes:?}");
}
