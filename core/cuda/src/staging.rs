//! Payloads that pass between a GPU and the host's links, in pieces that overlap with the transfer.

use std::collections::VecDeque;

use bluefog_engine::{Fault, Incoming, Outgoing};
use bluefog_tensor::{Alias, Region};

use crate::driver::Space;
use crate::work::{Completion, GpuContext, Work};

const PIECE: usize = 1 << 20;

/// A region on the GPU, and its twin in pinned memory.
pub(crate) struct Staging {
    pub device: Region,
    pinned: Completion,
    /// The bytes for which copies have been ordered, and those that have been copied.
    ordered: usize,
    copied: usize,
    /// The unfinished copies, each with the offset of its end.
    pieces: VecDeque<(usize, Completion)>,
    /// For an upload, the bytes that are in the twin.
    arrived: usize,
}

impl Staging {
    pub fn new(gpu: &GpuContext, device: Region) -> Self {
        let pinned = gpu.submit(Work::Allocate(Space::Pinned, device.len()));
        Self { device, pinned, ordered: 0, copied: 0, pieces: VecDeque::new(), arrived: 0 }
    }

    pub fn is_done(&self) -> bool {
        self.copied == self.device.len()
    }

    fn twin(&self) -> Result<Option<Region>, Fault> {
        Ok(self.pinned.region()?.map(|block| block.slice(0..self.device.len())))
    }

    /// Orders copies for the whole pieces within the first `available` bytes.
    fn copy(
        &mut self,
        gpu: &GpuContext,
        [target, source]: [&Region; 2],
        available: usize,
    ) -> Result<(), Fault> {
        loop {
            let piece = self.ordered..source.len().min(self.ordered + PIECE);
            if piece.is_empty() || piece.end > available {
                break;
            }
            self.ordered = piece.end;
            let copy =
                Work::Copy { target: target.slice(piece.clone()), source: source.slice(piece) };
            self.pieces.push_back((self.ordered, gpu.submit(copy)));
        }
        while let Some((end, completion)) = self.pieces.front()
            && completion.is_done()?
        {
            self.copied = *end;
            self.pieces.pop_front();
        }
        Ok(())
    }

    /// Lets the edge send what has reached the host. Several edges may share one download.
    pub fn download(&mut self, gpu: &GpuContext, out: &mut Outgoing) -> Result<(), Fault> {
        if let Some(pinned) = self.twin()? {
            self.copy(gpu, [&pinned, &self.device.share()], pinned.len())?;
            (out.data, out.readable) = (pinned, self.copied);
        }
        Ok(())
    }

    /// Takes what the edge has received.
    pub fn upload(&mut self, gpu: &GpuContext, incoming: &mut Incoming) -> Result<(), Fault> {
        let Some(pinned) = self.twin()? else { return Ok(()) };
        for chunk in incoming.chunks.drain(..) {
            pinned.slice(self.arrived..self.arrived + chunk.len()).write(&chunk);
            self.arrived += chunk.len();
        }
        self.copy(gpu, [&self.device.share(), &pinned], self.arrived)
    }
}
