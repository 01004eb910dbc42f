//! The Base-(k+1) graph of arXiv 2305.11420, in integer arithmetic.
//!
//! A size is smooth if it has no prime factor above k + 1, and a hyper-cuboid then reaches the
//! mean. Any other size is cut into smooth blocks, one for each digit in base k + 1. The blocks take
//! their own means. Then each in turn, from the largest, trades with all later ones just enough to
//! hold the mean of all ranks, and averages within itself again.

use crate::plan::{Cuboid, Plan, Row, clique, moved};

/// Runs of places reach their own means in parallel; then a cuboid averages across the runs.
pub(crate) struct BaseK {
    /// None if the size is smooth, so that each run is one place.
    run: Option<Blocks>,
    across: Cuboid,
}

impl BaseK {
    pub fn new(size: usize, k: usize) -> Self {
        let base = k.saturating_add(1);
        let across = Cuboid::within(size, base);
        if across.size() == size {
            return Self { run: None, across };
        }
        let composite = Self { run: Some(Blocks::new(size / across.size(), base)), across };
        let whole = Self { run: Some(Blocks::new(size, base)), across: Cuboid { radices: vec![] } };
        if whole.length() < composite.length() { whole } else { composite }
    }

    fn rounds_within_runs(&self) -> usize {
        self.run.as_ref().map_or(0, Blocks::length)
    }
}

impl Plan for BaseK {
    fn length(&self) -> usize {
        self.rounds_within_runs() + self.across.length()
    }

    fn row(&self, place: usize, t: usize) -> Row {
        let Some(run) = &self.run else { return self.across.row(place, t) };
        let (index, offset) = (place / run.size, place % run.size);
        match t.checked_sub(run.length()) {
            None => moved(run.row(offset, t), |offset| index * run.size + offset),
            Some(t) => moved(self.across.row(index, t), |index| index * run.size + offset),
        }
    }

    fn width(&self, t: usize) -> usize {
        match &self.run {
            Some(run) if t < run.length() => run.base,
            _ => self.across.width(t - self.rounds_within_runs()),
        }
    }
}

/// The paper's Simple Base-(k+1) graph, for a size that is not smooth.
struct Blocks {
    size: usize,
    base: usize,
    /// At least two, from the largest down.
    blocks: Vec<Block>,
}

/// The places of one digit: as many cells as the digit, each as large as its power.
struct Block {
    start: usize,
    cells: usize,
    cell_size: usize,
    whole: Cuboid,
    cell: Cuboid,
}

impl Block {
    fn end(&self) -> usize {
        self.start + self.cells * self.cell_size
    }

    /// Plays `cuboid` in each part of the block that it covers.
    fn play(&self, cuboid: &Cuboid, place: usize, t: usize) -> Row {
        let offset = (place - self.start) % cuboid.size();
        moved(cuboid.row(offset, t), |other| place - offset + other)
    }
}

impl Blocks {
    fn new(size: usize, base: usize) -> Self {
        let mut blocks: Vec<Block> = Vec::new();
        let mut start = 0;
        while start < size {
            let cell_size = base.pow((size - start).ilog(base));
            let cells = (size - start) / cell_size;
            let (whole, cell) =
                (Cuboid::within(cells * cell_size, base), Cuboid::within(cell_size, base));
            blocks.push(Block { start, cells, cell_size, whole, cell });
            start += cells * cell_size;
        }
        Self { size, base, blocks }
    }

    fn length(&self) -> usize {
        self.blocks[0].whole.length() + self.blocks[0].cell.length() + 1
    }

    fn row(&self, place: usize, t: usize) -> Row {
        let index = self.blocks.partition_point(|block| block.end() <= place);
        let block = &self.blocks[index];
        let Some(turn) = t.checked_sub(self.blocks[0].whole.length()) else {
            return block.play(&block.whole, place, t);
        };
        let finish = (index + 1).min(self.blocks.len() - 1);
        if turn >= finish {
            let cuboid = if block.cell_size == 1 { &block.whole } else { &block.cell };
            block.play(cuboid, place, turn - finish)
        } else if turn == index {
            self.donor_row(block, place)
        } else {
            self.guest_row(&self.blocks[turn], block, place)
        }
    }

    /// The weight of each of a donor's links, as a fraction.
    fn share(&self, donor: &Block) -> (usize, usize) {
        (donor.cell_size, self.size - donor.start)
    }

    /// The guests queue by block from the last, and take each cell's places from its end.
    fn guest_row(&self, donor: &Block, block: &Block, place: usize) -> Row {
        let queued = self.size - block.end() + place - block.start;
        let hosts = (1..=donor.cells).map(|cell| donor.start + cell * donor.cell_size - 1 - queued);
        trade(place, hosts, self.share(donor))
    }

    fn donor_row(&self, donor: &Block, place: usize) -> Row {
        let offset = place - donor.start;
        let (cell, within) = (offset / donor.cell_size, offset % donor.cell_size);
        let unused = donor.cell_size - (self.size - donor.end());
        if within >= unused {
            let queued = donor.cell_size - 1 - within;
            let block = &self.blocks[self.blocks.partition_point(|b| b.end() < self.size - queued)];
            let guest = block.start + queued - (self.size - block.end());
            return trade(place, [guest].into_iter(), self.share(donor));
        }
        let first = (cell * unused + within) / self.base * self.base;
        let group = first..(first + self.base).min(donor.cells * unused);
        clique(group.map(|at| donor.start + at / unused * donor.cell_size + at % unused))
    }
}

/// Gives each peer the same share, and keeps the rest.
fn trade(place: usize, peers: impl Iterator<Item = usize>, (part, whole): (usize, usize)) -> Row {
    let mut row: Row = peers.map(|peer| (peer, part as f64 / whole as f64)).collect();
    row.push((place, (whole - row.len() * part) as f64 / whole as f64));
    row
}
