//! Lossy messages: a tensor of floats in fewer bytes.
//!
//! A message's length follows from the tensor's form alone, so both ends of an edge know it. The
//! tensors of a bucket are encoded one by one, each in pieces, and no piece depends on another.

mod formats;
pub(crate) mod four_bits;
pub(crate) mod real;
#[cfg(test)]
mod tests;

use std::ops::Range;

use rand::SeedableRng;
use rand::rngs::SmallRng;

pub use self::formats::Codec;
use self::real::Real;
use crate::{Alias, DType, Device, Region, Tensor};

/// Why a tensor cannot be encoded or decoded.
#[derive(Debug, PartialEq, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message explains it")]
pub enum CodecError {
    #[error("levels must be from 1 to 127, not {0}")]
    Levels(u8),
    #[error("a block of signs must be a multiple of 8, up to 1,024, not {0}")]
    Block(u16),
    #[error("fraction must be above 0 and at most 1, not {0}")]
    Fraction(f64),
    #[error("cannot compress a tensor of {0}")]
    DType(DType),
    #[error("a tensor or its message is on another device than the one that does the coding")]
    Device,
    #[error("on a GPU, a message must be one run of bytes that is aligned to four")]
    Misaligned,
    #[error("the message has {found} bytes, but this tensor's has {expected}")]
    Length { found: usize, expected: usize },
    #[error("the trackers, corrections and gradients do not fit one another")]
    Trackers,
}

/// The bytes of some numbers in their tensor, and in its message.
struct Piece {
    values: Range<usize>,
    message: Range<usize>,
}

impl Codec {
    /// The bytes in the message of a tensor like this.
    pub fn message_len(self, like: &Tensor) -> Result<usize, CodecError> {
        let width = self.width(like)?;
        Ok(like.region.runs().map(|(_, len)| self.run_len(len / width, width)).sum())
    }

    /// The same for one run of `count` adjoining numbers, each of `width` bytes.
    pub fn run_len(self, count: usize, width: usize) -> usize {
        let (longest, rest) = (self.longest_piece(), count % self.longest_piece());
        let last = if rest > 0 { self.piece_len(rest, width) } else { 0 };
        count / longest * self.piece_len(longest, width) + last
    }

    /// Overwrites `message` with that of `values`. `seed` decides any rounding at random.
    pub fn encode(
        self,
        values: &Tensor,
        message: &mut Tensor,
        seed: u64,
    ) -> Result<(), CodecError> {
        match self.check(None, values, [&*message])? {
            4 => self.encode_as::<f32>(&values.region, &message.region, seed),
            _ => self.encode_as::<f64>(&values.region, &message.region, seed),
        }
        Ok(())
    }

    /// Adds `weight * (message - base)` to `target` for each term, with the messages decoded.
    ///
    /// Two ranks that swap messages, and take their own as the base, thus add exact opposites.
    pub fn add(
        self,
        target: &mut Tensor,
        terms: &[(Tensor, f64)],
        base: Option<&Tensor>,
    ) -> Result<(), CodecError> {
        match self.check(None, target, terms.iter().map(|term| &term.0).chain(base))? {
            4 => self.add_as::<f32>(&target.region, terms, base),
            _ => self.add_as::<f64>(&target.region, terms, base),
        }
        Ok(())
    }

    /// The bytes in each of the tensor's real numbers.
    pub(crate) fn width(self, tensor: &Tensor) -> Result<usize, CodecError> {
        match (self, tensor.dtype) {
            (Self::Quantized { levels: levels @ (0 | 128..) }, _) => {
                Err(CodecError::Levels(levels))
            }
            (Self::Sign { block }, _) if !(block % 8 == 0 && (8..=1024).contains(&block)) => {
                Err(CodecError::Block(block))
            }
            (Self::TopK { fraction }, _) if !(fraction > 0.0 && fraction <= 1.0) => {
                Err(CodecError::Fraction(fraction))
            }
            (_, DType::Float32 | DType::Complex64) => Ok(4),
            (_, DType::Float64 | DType::Complex128) => Ok(8),
            (_, other) => Err(CodecError::DType(other)),
        }
    }

    /// Checks that all are on `device`, and that the messages fit the values. Gives the bytes in
    /// each of their real numbers.
    pub fn check<'a>(
        self,
        device: Option<Device>,
        values: &'a Tensor,
        messages: impl IntoIterator<Item = &'a Tensor>,
    ) -> Result<usize, CodecError> {
        let in_place =
            |it: &Tensor| (it.device() == device).then_some(()).ok_or(CodecError::Device);
        in_place(values)?;
        let expected = self.message_len(values)?;
        for message in messages {
            in_place(message)?;
            if message.region.len() != expected {
                return Err(CodecError::Length { found: message.region.len(), expected });
            }
        }
        self.width(values)
    }

    fn pieces(self, region: &Region, width: usize) -> impl Iterator<Item = Piece> {
        let most = self.longest_piece() * width;
        let lengths = region
            .runs()
            .flat_map(move |(_, len)| (0..len).step_by(most).map(move |at| most.min(len - at)));
        lengths.scan((0, 0), move |ends, len| {
            let starts = *ends;
            *ends = (starts.0 + len, starts.1 + self.piece_len(len / width, width));
            Some(Piece { values: starts.0..ends.0, message: starts.1..ends.1 })
        })
    }

    fn encode_as<T: Real>(self, values: &Region, message: &Region, seed: u64) {
        let mut random = SmallRng::seed_from_u64(seed);
        let (mut numbers, mut bytes) = (Vec::<T>::new(), Vec::new());
        for piece in self.pieces(values, size_of::<T>()) {
            values.slice(piece.values).read_into(&mut numbers);
            bytes.clear();
            self.encode_piece(&numbers, &mut bytes, &mut random);
            message.slice(piece.message).write(&bytes);
        }
    }

    fn add_as<T: Real>(self, target: &Region, terms: &[(Tensor, f64)], base: Option<&Tensor>) {
        let [mut sums, mut bases, mut numbers]: [Vec<T>; 3] = Default::default();
        let mut bytes = Vec::new();
        for piece in self.pieces(target, size_of::<T>()) {
            let part = target.slice(piece.values);
            part.read_into(&mut sums);
            let count = sums.len();
            let mut decode = |message: Option<&Tensor>, numbers: &mut Vec<T>| {
                numbers.clear();
                numbers.resize(count, T::zero());
                if let Some(message) = message {
                    message.region.slice(piece.message.clone()).read_into(&mut bytes);
                    self.decode_piece(&bytes, numbers);
                }
            };
            decode(base, &mut bases);
            for (message, weight) in terms {
                decode(Some(message), &mut numbers);
                let weight = T::of(*weight);
                for ((sum, &number), &base) in sums.iter_mut().zip(&numbers).zip(&bases) {
                    *sum = *sum + weight * (number - base);
                }
            }
            part.write(bytemuck::cast_slice(&sums));
        }
    }
}
