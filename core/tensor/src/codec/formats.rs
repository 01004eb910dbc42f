//! The bytes of one piece. Scales and kept values have the tensor's own precision.
//!
//! `core/cuda/kernels/codecs.cu` writes and reads the same bytes on a GPU.

use bytemuck::{bytes_of, cast_slice, cast_slice_mut, pod_read_unaligned};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use rand::Rng;

use super::four_bits;
use super::real::Real;
use crate::mix::{narrow_bf16, widen_bf16};

/// How many numbers share a scale. A scale for a whole tensor would suit only its largest rows.
const BLOCK: usize = 1024;
/// Among how many numbers the largest are sought. It bounds scratch memory.
const FIELD: usize = 1 << 20;

const BF16_MAX: f32 = bf16::MAX.to_f32_const();
const F16_MAX: f32 = f16::MAX.to_f32_const();

type Position = u32;

/// How a piece `v` of `d` numbers is written. A complex number counts as two.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Codec {
    /// The nearest bfloat16. Finite numbers stay finite.
    BFloat16,
    /// The nearest float16, so at most 65,504 unless infinite.
    Float16,
    /// A byte for each number: a multiple of `|v| / levels`, rounded up or down at random, and
    /// shrunk so that the error is expected to be less than `v`. This is QSGD, arXiv 1610.02132.
    Quantized {
        /// From 1 to 127.
        levels: u8,
    },
    /// A bit for each number: its sign, times the mean magnitude.
    Sign {
        /// How many numbers share a magnitude: a multiple of 8, up to 1,024. Error feedback gathers
        /// what is left in a few numbers, of which a long block's mean then sends little.
        block: u16,
    },
    /// Four bits for each number, for drift correction. `four_bits.rs` has the levels.
    FourBits,
    /// The largest magnitudes, with their positions. Among equals the first are kept.
    TopK {
        /// How many of the numbers are kept, rounded up.
        fraction: f64,
    },
}

/// Rounded up, since a step size that suits `fraction` diverges on a tensor that sends less.
fn kept(fraction: f64, count: usize) -> usize {
    // Or 0.1 of 30 would be 4.
    ((fraction * count as f64 - 1e-9).ceil() as usize).max(1)
}

impl Codec {
    /// How many numbers are encoded together.
    pub fn longest_piece(self) -> usize {
        match self {
            Self::TopK { .. } => FIELD,
            Self::Sign { block } => block.into(),
            _ => BLOCK,
        }
    }

    /// The bytes for `count` numbers of `width` bytes each.
    pub(super) fn piece_len(self, count: usize, width: usize) -> usize {
        match self {
            Self::BFloat16 | Self::Float16 => 2 * count,
            Self::Quantized { .. } => width + count,
            Self::Sign { .. } => width + count.div_ceil(8),
            Self::FourBits => count.div_ceil(four_bits::ROW) * four_bits::ROW_LEN,
            Self::TopK { fraction } => kept(fraction, count) * (size_of::<Position>() + width),
        }
    }

    /// Appends to `bytes`.
    pub(super) fn encode_piece<T: Real>(self, v: &[T], bytes: &mut Vec<u8>, random: &mut impl Rng) {
        match self {
            Self::BFloat16 => {
                let narrow = |&number| narrow_bf16(clamped(number, BF16_MAX)).to_ne_bytes();
                bytes.extend(v.iter().flat_map(narrow));
            }
            Self::Float16 => narrow_to_f16(v, bytes),
            Self::Quantized { levels } => quantize(v, levels.into(), bytes, random),
            Self::Sign { .. } => {
                let total: f64 = v.iter().map(|number| number.abs().into()).sum();
                bytes.extend(bytes_of(&T::of(total / v.len() as f64)));
                let shift_in = |bits: u8, &number: &T| bits << 1 | u8::from(number < T::zero());
                bytes.extend(v.chunks(8).map(|eight| eight.iter().rev().fold(0, shift_in)));
            }
            Self::FourBits => four_bits::encode(v, bytes),
            Self::TopK { fraction } => keep_largest(v, kept(fraction, v.len()), bytes),
        }
    }

    /// `v` starts as zeros.
    pub(super) fn decode_piece<T: Real>(self, bytes: &[u8], v: &mut [T]) {
        let scaled = || {
            let (scale, rest) = bytes.split_at(size_of::<T>());
            (pod_read_unaligned::<T>(scale), rest)
        };
        match self {
            Self::BFloat16 => {
                for (number, &half) in v.iter_mut().zip(bytes.as_chunks().0) {
                    *number = T::of(widen_bf16(bf16::from_ne_bytes(half)).into());
                }
            }
            Self::Float16 => widen_from_f16(bytes, v),
            Self::Quantized { .. } => {
                let (scale, levels) = scaled();
                for (number, &level) in v.iter_mut().zip(levels) {
                    *number = scale * T::of(level.cast_signed().into());
                }
            }
            Self::Sign { .. } => {
                let (scale, signs) = scaled();
                for (eight, bits) in v.chunks_mut(8).zip(signs) {
                    for (place, number) in eight.iter_mut().enumerate() {
                        *number = if bits >> place & 1 == 1 { -scale } else { scale };
                    }
                }
            }
            Self::FourBits => four_bits::decode(bytes, v),
            Self::TopK { .. } => {
                for entry in bytes.chunks_exact(size_of::<Position>() + size_of::<T>()) {
                    let (position, value) = entry.split_at(size_of::<Position>());
                    if let Some(number) =
                        v.get_mut(pod_read_unaligned::<Position>(position) as usize)
                    {
                        *number = pod_read_unaligned(value);
                    }
                }
            }
        }
    }
}

/// Keeps a finite number within `most`, so that it stays finite.
fn clamped<T: Real>(number: T, most: f32) -> f32 {
    let most = T::of(most.into());
    let is_beyond = (number.abs() > most) & (number.abs() < T::infinity());
    f32::of(if is_beyond { most.copysign(number) } else { number }.into())
}

fn narrow_to_f16<T: Real>(v: &[T], bytes: &mut Vec<u8>) {
    let (mut singles, mut halves) = ([0.0; BLOCK], [f16::ZERO; BLOCK]);
    singles.iter_mut().zip(v).for_each(|(single, &number)| *single = clamped(number, F16_MAX));
    halves[..v.len()].convert_from_f32_slice(&singles[..v.len()]);
    bytes.extend(cast_slice(&halves[..v.len()]));
}

fn widen_from_f16<T: Real>(bytes: &[u8], v: &mut [T]) {
    let (mut singles, mut halves) = ([0.0; BLOCK], [f16::ZERO; BLOCK]);
    cast_slice_mut(&mut halves[..v.len()]).copy_from_slice(bytes);
    halves[..v.len()].convert_to_f32_slice(&mut singles[..v.len()]);
    v.iter_mut().zip(singles).for_each(|(number, single)| *number = T::of(single.into()));
}

fn quantize<T: Real>(v: &[T], levels: f64, bytes: &mut Vec<u8>, random: &mut impl Rng) {
    let norm = v.iter().map(|&number| number.into().powi(2)).sum::<f64>().sqrt();
    let ratio = (v.len() as f64).sqrt() / levels;
    let shrinkage = 1.0 / (1.0 + ratio.min(ratio * ratio));
    bytes.extend(bytes_of(&T::of(shrinkage * norm / levels)));
    let factor = if norm > 0.0 { levels / norm } else { 0.0 };
    bytes.extend(v.iter().map(|&number| {
        let level = (number.abs().into() * factor + random.random::<f64>()).min(levels);
        (level.copysign(number.into()) as i8).cast_unsigned()
    }));
}

fn keep_largest<T: Real>(v: &[T], count: usize, bytes: &mut Vec<u8>) {
    // Magnitudes sort as their bits do, with NaN above all.
    let size = |number: &T| number.abs().into().to_bits();
    let mut sizes: Vec<u64> = v.iter().map(size).collect();
    let (_, &mut least, above) = sizes.select_nth_unstable(v.len() - count);
    let mut ties = count - above.iter().filter(|&&other| other > least).count();
    for (position, number) in v.iter().enumerate() {
        let is_tie = size(number) == least && ties > 0;
        if size(number) > least || is_tie {
            ties -= usize::from(is_tie);
            bytes.extend(bytes_of(&(position as Position)));
            bytes.extend(bytes_of(number));
        }
    }
}
