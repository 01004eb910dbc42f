//! Weights for any undirected graph, after Xiao and Boyd, "Fast linear iterations for distributed
//! averaging", 2004.

use std::slice;

use crate::eigenvalues::{eigenvalue, largest_eigenvalue};
use crate::properties::parts;
use crate::spectrum::mean;
use crate::{Error, Graph, Result, Watch};

/// The weight of each link. Each rank keeps the rest, so the matrix is symmetric and keeps the mean.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Rule {
    /// `1 / (1 + the larger degree of the two ends)`.
    Metropolis,
    /// `1 / (1 + the largest degree in the graph)`.
    MaxDegree,
    /// The one weight with the widest gap: `2 / (the second + the largest eigenvalue)` of the
    /// Laplacian. What a rank keeps can be negative. The graph must be connected.
    BestConstant,
}

impl Graph {
    /// The same edges, which must all go both ways, with their weights set by `rule`.
    ///
    /// ```
    /// use bluefog_topology::{Rule, Watch, graphs};
    ///
    /// let star = graphs::star(3, 0)?.with_rule(Rule::MaxDegree, &mut Watch::default())?;
    /// assert_eq!(star.weights(1)?.sources, [(0, 1.0 / 3.0)]);
    /// # Ok::<(), bluefog_topology::Error>(())
    /// ```
    pub fn with_rule(&self, rule: Rule, watch: &mut Watch) -> Result<Self> {
        let ends: Vec<_> = self.edges()?.map(|(sender, receiver, _)| (sender, receiver)).collect();
        if let Some(&(sender, receiver)) =
            ends.iter().find(|&&(from, to)| ends.binary_search(&(to, from)).is_err())
        {
            return Err(Error::OneWay { sender, receiver });
        }
        let links = Links::new(self.size(), ends);
        let constant = match rule {
            Rule::Metropolis => return links.metropolis(),
            Rule::MaxDegree => even_share(links.0.iter().map(Vec::len).fold(0, usize::max)),
            Rule::BestConstant => links.best_constant(watch)?,
        };
        links.weighted(|_, _| constant)
    }
}

/// The neighbours of each rank in an undirected graph.
pub(crate) struct Links(Vec<Vec<usize>>);

impl Links {
    /// Repeated links count once, and self loops not at all.
    pub fn new(size: usize, links: impl IntoIterator<Item = (usize, usize)>) -> Self {
        let mut neighbours = vec![Vec::new(); size];
        for (a, b) in links.into_iter().filter(|(a, b)| a != b) {
            neighbours[a].push(b);
            neighbours[b].push(a);
        }
        for list in &mut neighbours {
            list.sort_unstable();
            list.dedup();
        }
        Self(neighbours)
    }

    pub fn metropolis(&self) -> Result<Graph> {
        self.weighted(|a, b| even_share(self.0[a].len().max(self.0[b].len())))
    }

    fn weighted(&self, weight: impl Fn(usize, usize) -> f64) -> Result<Graph> {
        let mut edges = Vec::new();
        for (rank, neighbours) in self.0.iter().enumerate() {
            // Counting from the plain mean, not from 1, gives a regular graph equal weights exactly.
            let share = even_share(neighbours.len());
            let spared: f64 = neighbours.iter().map(|&other| share - weight(rank, other)).sum();
            edges.push((rank, rank, share + spared));
            edges.extend(neighbours.iter().map(|&other| (rank, other, weight(rank, other))));
        }
        Graph::from_edges(self.0.len(), edges)
    }

    fn best_constant(&self, watch: &mut Watch) -> Result<f64> {
        let size = self.0.len();
        let entries = self.0.iter().enumerate().flat_map(|(rank, neighbours)| {
            let links = neighbours.iter().map(move |&other| (rank, other, -1.0));
            links.chain([(rank, rank, neighbours.len() as f64)])
        });
        let laplacian = Graph::from_edges(size, entries)?;
        match parts(slice::from_ref(&laplacian)) {
            1 if size == 1 => Ok(0.0),
            1 => extremes(&laplacian, watch).map(|(second, largest)| 2.0 / (second + largest)),
            parts => Err(Error::Disconnected(parts)),
        }
    }
}

fn even_share(degree: usize) -> f64 {
    1.0 / (1 + degree) as f64
}

/// The second and the largest eigenvalue of a Laplacian.
fn extremes(laplacian: &Graph, watch: &mut Watch) -> Result<(f64, f64)> {
    let size = laplacian.size();
    if let Some(shifts) = laplacian.shifts() {
        let values = (1..=size / 2).map(|frequency| eigenvalue(shifts, frequency, size).re);
        return Ok(values.fold((f64::MAX, 0.0), |(low, high), x| (x.min(low), x.max(high))));
    }
    let largest = largest_eigenvalue(size, |x| laplacian.times(x, false, watch))?;
    // Flipping the spectrum, but for the 0 of the constant vector, puts the second on top.
    let flipped = largest_eigenvalue(size, |x| {
        Ok((x - mean(x)) * largest - laplacian.times(x, false, watch)?)
    })?;
    Ok((largest - flipped, largest))
}
