//! Drift correction's arithmetic on the host: one pass before its exchange, and one after.
//!
//! docs/drift.md has the method. The products are fused with the sums where torch's operations fuse
//! them, so that both ways give the same bits.

use crate::codec::four_bits::{Code, LANES, PARTS, Part, ROW};
use crate::rows::{Place, Rows, vectorized};
use crate::{Codec, CodecError, Tensor};

/// The trackers t and corrections c of some parameters, each of which starts a row of 64 numbers.
pub struct Trackers {
    /// All t, in whole rows.
    pub tracker: Tensor,
    /// All c, in the same form.
    pub correction: Tensor,
    /// For each parameter, its rows and its gradient g. `None` stands for zero.
    pub gradients: Vec<(usize, Option<Tensor>)>,
}

/// What an exchange has brought. The change d is the weighted sum of the terms minus the own.
pub struct Heard {
    /// This rank's message.
    pub own: Tensor,
    /// The peers' messages, with their weights.
    pub terms: Vec<(Tensor, f64)>,
    /// Whether c is to become zero.
    pub resets: bool,
}

fn rows<T: bytemuck::Pod, const N: usize>(tensor: &Tensor) -> Rows<'_, T, N> {
    Rows::of(&tensor.region).next().unwrap_or(Rows::empty())
}

type Row<P> = [Place<P>; PARTS];

/// Calls a method with the fastest [`Part`] for numbers of this many bytes.
macro_rules! by_width {
    ($width:expr, $trackers:ident.$method:ident $arguments:tt) => {
        match $width {
            #[cfg(target_arch = "x86_64")]
            4 if crate::rows::has_avx2() => $trackers.$method::<crate::codec::four_bits::avx2::Avx2> $arguments,
            4 => $trackers.$method::<[f32; LANES]> $arguments,
            _ => $trackers.$method::<[f64; LANES]> $arguments,
        }
    };
}

impl Trackers {
    /// t <- t + rate (g + c - t), or zero where that is not finite. Encodes t into `message`.
    pub fn track(&mut self, rate: f64, message: &mut Tensor) -> Result<(), CodecError> {
        let width = self.check(&self.correction, [&*message])?;
        by_width!(width, self.track_as(rate, message));
        Ok(())
    }

    /// Adds d to t and to c, and overwrites `result` with g + c + boost d. A gradient may be its
    /// own part of `result`.
    pub fn correct(
        &mut self,
        heard: &Heard,
        boost: f64,
        result: &mut Tensor,
    ) -> Result<(), CodecError> {
        let width =
            self.check(result, heard.terms.iter().map(|term| &term.0).chain([&heard.own]))?;
        by_width!(width, self.correct_as(heard, boost, result));
        Ok(())
    }

    /// Gives the bytes in a number.
    fn check<'a>(
        &'a self,
        like: &Tensor,
        messages: impl IntoIterator<Item = &'a Tensor> + Clone,
    ) -> Result<usize, CodecError> {
        let width = Codec::FourBits.check(None, &self.tracker, messages.clone())?;
        let is_plain = |it: &Tensor| it.device().is_none() && !it.region.is_scattered();
        let fits = |(count, gradient): &(usize, Option<Tensor>)| {
            gradient.as_ref().is_none_or(|it| {
                is_plain(it)
                    && Codec::FourBits.width(it) == Ok(width)
                    && it.region.len().div_ceil(ROW * width) == *count
            })
        };
        let count: usize = self.gradients.iter().map(|gradient| gradient.0).sum();
        let is_alike = |it: &Tensor| is_plain(it) && it.is_like(&self.tracker);
        let is_right = count * ROW * width == self.tracker.region.len()
            && [&self.tracker, &self.correction, like].into_iter().all(is_alike)
            && messages.into_iter().all(is_plain)
            && self.gradients.iter().all(fits);
        is_right.then_some(width).ok_or(CodecError::Trackers)
    }

    /// Calls `visit` with the number of each row, and its t, c and g.
    #[inline(always)]
    fn for_each_row<P: Part>(&self, mut visit: impl FnMut(usize, [&Row<P>; 3])) {
        let (tracker, correction) = (rows(&self.tracker).whole, rows(&self.correction).whole);
        vectorized(
            #[inline(always)]
            move || {
                let mut first = 0;
                for (count, gradient) in &self.gradients {
                    let gradient = gradient.as_ref().map_or(Rows::empty(), rows);
                    for row in first..first + count {
                        visit(row, [&tracker[row], &correction[row], gradient.get(row - first)]);
                    }
                    first += count;
                }
            },
        )
    }

    fn track_as<P: Part>(&self, rate: f64, message: &Tensor) {
        let (rate, message) = (P::splat(rate), rows::<Code, 1>(message).whole);
        self.for_each_row::<P>(
            #[inline(always)]
            move |row, [t, c, g]| {
                let mut new = [P::zeroed(); PARTS];
                for at in 0..PARTS {
                    let faded = rate.mul_add(c[at].get().sub(t[at].get()), t[at].get());
                    new[at] = rate.mul_add(g[at].get(), faded).finite_or_zero();
                    t[at].set(new[at]);
                }
                message[row][0].set(P::encode(new));
            },
        );
    }

    fn correct_as<P: Part>(&self, heard: &Heard, boost: f64, result: &Tensor) {
        let (boost, resets) = (P::splat(boost), heard.resets);
        let (result, own) = (rows(result).whole, rows::<Code, 1>(&heard.own).whole);
        let terms = heard.terms.iter().map(|it| (rows::<Code, 1>(&it.0).whole, P::splat(it.1)));
        let terms = &Vec::from_iter(terms)[..];
        self.for_each_row::<P>(
            #[inline(always)]
            move |row, [t, c, g]| {
                let (own, result): (_, &Row<P>) = (own[row][0].get(), &result[row]);
                let mut d = [P::zeroed(); PARTS];
                for &(message, weight) in terms {
                    let theirs = message[row][0].get();
                    for index in 0..PARTS / 2 {
                        let (theirs, own) = (P::decode(&theirs, index), P::decode(&own, index));
                        for (half, at) in [(0, index), (1, index + PARTS / 2)] {
                            d[at] = d[at].add(weight.mul(theirs[half].sub(own[half])));
                        }
                    }
                }
                for at in 0..PARTS {
                    let corrected = if resets { P::zeroed() } else { c[at].get().add(d[at]) };
                    t[at].set(t[at].get().add(d[at]));
                    c[at].set(corrected);
                    result[at].set(boost.mul_add(d[at], corrected).add(g[at].get()));
                }
            },
        );
    }
}
