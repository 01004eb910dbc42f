//! Drift correction's arithmetic on the host: one pass before its exchange, and one after.
//!
//! docs/drift.md has the method. The products are fused with the sums where torch's operations fuse
//! them, so that both ways give the same bits. No store bypasses the cache: beside the others, such
//! stores made the second pass take more than twice as long.

use crate::codec::four_bits::{ROW, ROW_LEN, decode_row, encode_row};
use crate::codec::real::Real;
use crate::rows::{Rows, vectorized};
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
    Rows::of(&tensor.region).next().unwrap_or(Rows::EMPTY)
}

impl Trackers {
    /// t <- t + rate (g + c - t), or zero where that is not finite. Encodes t into `message`.
    pub fn track(&mut self, rate: f64, message: &mut Tensor) -> Result<(), CodecError> {
        match self.check(&self.correction, [&*message])? {
            4 => self.track_as::<f32>(rate, message),
            _ => self.track_as::<f64>(rate, message),
        }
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
        match self.check(result, heard.terms.iter().map(|term| &term.0).chain([&heard.own]))? {
            4 => self.correct_as::<f32>(heard, boost, result),
            _ => self.correct_as::<f64>(heard, boost, result),
        }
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
    fn for_each_row<T: Real>(&self, mut visit: impl FnMut(usize, [T; ROW], [T; ROW], [T; ROW])) {
        let (tracker, correction, mut first) = (rows(&self.tracker), rows(&self.correction), 0);
        for (count, gradient) in &self.gradients {
            let gradient = gradient.as_ref().map_or(Rows::EMPTY, rows);
            for row in first..first + count {
                visit(row, tracker.get(row), correction.get(row), gradient.get(row - first));
            }
            first += count;
        }
    }

    fn track_as<T: Real>(&self, rate: f64, message: &Tensor) {
        let (rate, tracker, message) = (T::of(rate), rows(&self.tracker), rows(message));
        vectorized(
            #[inline(always)]
            || {
                self.for_each_row::<T>(
                    #[inline(always)]
                    |row, mut t, c, g| {
                        for at in 0..ROW {
                            let new = rate.mul_add(g[at], rate.mul_add(c[at] - t[at], t[at]));
                            t[at] = if new.abs() < T::infinity() { new } else { T::zero() };
                        }
                        tracker.set(row, t);
                        message.set(row, encode_row(&t));
                    },
                )
            },
        );
    }

    fn correct_as<T: Real>(&self, heard: &Heard, boost: f64, result: &Tensor) {
        let (tracker, correction) = (rows(&self.tracker), rows(&self.correction));
        let (boost, result, own) = (T::of(boost), rows(result), rows(&heard.own));
        let terms: Vec<(Rows<u8, ROW_LEN>, T)> =
            heard.terms.iter().map(|(message, weight)| (rows(message), T::of(*weight))).collect();
        vectorized(
            #[inline(always)]
            || {
                self.for_each_row::<T>(
                    #[inline(always)]
                    |row, mut t, mut c, mut g| {
                        let (own, mut d) = (decode_row::<T>(&own.get(row)), [T::zero(); ROW]);
                        for &(message, weight) in &terms {
                            let theirs = decode_row::<T>(&message.get(row));
                            for at in 0..ROW {
                                d[at] = d[at] + weight * (theirs[at] - own[at]);
                            }
                        }
                        for at in 0..ROW {
                            t[at] = t[at] + d[at];
                            c[at] = if heard.resets { T::zero() } else { c[at] + d[at] };
                            g[at] = boost.mul_add(d[at], c[at]) + g[at];
                        }
                        tracker.set(row, t);
                        correction.set(row, c);
                        result.set(row, g);
                    },
                )
            },
        );
    }
}
