//! What one in-neighbour has written, and the mutex of that edge.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bluefog_tensor::{Alias, DType, Operand, Region, Stores, Terms, mix};
use tokio::sync::{Mutex as AsyncMutex, MutexGuard, OwnedMutexGuard};

use crate::{Call, Fault, Rank};

/// A buffer that transfers queue for. It is allocated on first use.
#[derive(Default)]
pub(super) struct Staging(AsyncMutex<Option<Region>>);

/// A transfer's use of a [`Staging`].
pub(super) struct Staged<'a>(MutexGuard<'a, Option<Region>>);

impl Staging {
    /// The right to the buffer, and the buffer.
    pub async fn acquire(&self, call: &Call, len: usize) -> Result<(Staged<'_>, Region), Fault> {
        let mut buffer = self.0.lock().await;
        let region = buffer.take().map_or_else(|| call.allocate(len), Ok)?;
        *buffer = Some(region.share());
        Ok((Staged(buffer), region))
    }
}

/// The two ranks that can hold an edge's mutex.
#[derive(Clone, Copy)]
pub(super) enum End {
    Owner,
    Neighbour,
}

/// A slot, apart from its tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SlotFacts {
    /// The puts, accumulates and gets that have ever reached it.
    pub writes: u64,
    /// The time since the last of them.
    pub age: Option<Duration>,
    /// Its push-sum weight.
    pub p: f64,
}

/// Its value is `scale` times `data`, so that neither scaling nor zeroing takes a pass.
#[derive(Default)]
pub(super) struct Slot {
    pub source: Rank,
    /// Whether it came after the window's creation, and so holds nothing until written.
    is_added: bool,
    data: Option<Region>,
    scale: f64,
    pub p: f64,
    pub version: u64,
    pub writes: u64,
    written: Option<Instant>,
    /// Waiters are served in order.
    mutex: Arc<AsyncMutex<()>>,
    /// The mutex, by [`End`], while a program holds it between calls.
    kept: [Option<OwnedMutexGuard<()>>; 2],
}

impl Slot {
    pub fn new(source: Rank) -> Self {
        Self { source, ..Self::default() }
    }

    pub fn added(source: Rank) -> Self {
        Self { is_added: true, ..Self::new(source) }
    }

    pub fn is_vacant(&self) -> bool {
        self.is_added && self.writes == 0
    }

    pub fn start_as(&mut self, tensor: &Region, data: Region) {
        data.copy_from(tensor);
        (self.data, self.scale) = (Some(data), 1.0);
    }

    /// The slot as a term of a sum, unless it adds nothing.
    pub fn term(&self, weight: f64) -> Option<(Operand<'static>, f64)> {
        term(self.data.as_ref()?, self.scale * weight)
    }

    /// Overwrites the slot with `scale` times the staged bytes, or adds that to it.
    pub fn commit(
        &mut self,
        call: &Call,
        dtype: DType,
        mut staged: Staged<'_>,
        adds: bool,
        scale: f64,
        p: Option<f64>,
    ) {
        // In 16 bits, a sum of push-sum's shares would drift or overflow. Their mean does neither.
        let keeps_mean = p.is_some() && dtype.size() == 2 && dtype.is_float();
        let total = if keeps_mean && self.scale * scale > 0.0 { self.scale + scale } else { 1.0 };
        self.scale = match (self.term(1.0 / total).filter(|_| adds), &self.data, &*staged.0) {
            (Some(old), Some(data), Some(new)) => {
                sum_into(dtype, [Some(old), term(new, scale / total)], data);
                total
            }
            _ => {
                std::mem::swap(&mut self.data, &mut staged.0);
                scale
            }
        };
        if let Some(p) = p {
            self.p = if adds { self.p + p } else { p };
        }
        self.version += u64::from(!adds);
        self.writes += 1;
        self.written = Some((call.context().clock)());
    }

    pub fn reset(&mut self, with_p: bool) {
        self.scale = 0.0;
        if with_p {
            self.p = 0.0;
        }
    }

    pub fn facts(&self, now: Instant) -> SlotFacts {
        SlotFacts { writes: self.writes, age: self.written.map(|time| now - time), p: self.p }
    }

    /// Waits for the mutex, unless it is not `wanted` or that end holds it already.
    pub fn lock(
        &self,
        end: End,
        wanted: bool,
    ) -> impl Future<Output = Option<OwnedMutexGuard<()>>> + use<> {
        let mutex = (wanted && self.kept[end as usize].is_none()).then(|| self.mutex.clone());
        async { Some(mutex?.lock_owned().await) }
    }

    /// Holds on to what `lock` gave, until `unlock`.
    pub fn keep(&mut self, end: End, guard: Option<OwnedMutexGuard<()>>) {
        if guard.is_some() {
            self.kept[end as usize] = guard;
        }
    }

    pub fn unlock(&mut self, end: End) {
        self.kept[end as usize] = None;
    }
}

/// A term of a sum, unless its weight is zero.
pub(super) fn term(data: &Region, weight: f64) -> Option<(Operand<'static>, f64)> {
    (weight != 0.0).then(|| (Operand::Region(data.share()), weight))
}

pub(super) fn sum_into(
    dtype: DType,
    terms: impl IntoIterator<Item = Option<(Operand<'static>, f64)>>,
    output: &Region,
) {
    mix(dtype, &terms.into_iter().flatten().collect::<Terms>(), output, Stores::Cached);
}
