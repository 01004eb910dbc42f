//! Four bits a number, in which drift correction sends its trackers. The numbers must be finite.
//!
//! A *row* of 64 numbers shares a scale, its largest magnitude. A number is sent as the nearest of
//! the levels 0, 1, 4, 9, ... 49, in 49ths of the scale, with its sign. Evenly spaced levels would
//! round to zero whatever is 14 times smaller than the scale; these do so only from 196 times on.
//!
//! Byte i of a row holds numbers i and i + 32. The scale follows, cut short to a bfloat16.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;

use std::array::from_fn;

use bytemuck::{Pod, Zeroable};

use super::real::Real;

pub(crate) const ROW: usize = 64;
pub(crate) const ROW_LEN: usize = PACKED + 2;
const PACKED: usize = ROW / 2;
/// The root of the highest level.
const TOP: u8 = 7;
const LEAST_SCALE: f64 = 1e-36;

/// A row is worked on in parts of this many numbers.
pub(crate) const LANES: usize = 8;
pub(crate) const PARTS: usize = ROW / LANES;

/// An encoded row.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(crate) struct Code {
    levels: [[u8; LANES]; PARTS / 2],
    scale: [u8; 2],
}

impl Code {
    #[inline(always)]
    fn new(levels: [u8; PACKED], scale: f32) -> Self {
        Self {
            levels: bytemuck::cast(levels),
            scale: ((scale.to_bits() >> 16) as u16).to_ne_bytes(),
        }
    }

    /// The number at level 1.
    #[inline(always)]
    fn unit(&self) -> f32 {
        f32::from_bits(u32::from(u16::from_ne_bytes(self.scale)) << 16) / f32::from(TOP * TOP)
    }
}

/// [`LANES`] numbers, with the arithmetic that drift correction needs.
pub(crate) trait Part: Pod {
    fn splat(number: f64) -> Self;
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// With one rounding.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn finite_or_zero(self) -> Self;
    fn encode(row: [Self; PARTS]) -> Code;
    /// The part with this index in each half of the row.
    fn decode(code: &Code, index: usize) -> [Self; 2];
}

impl<T: Real> Part for [T; LANES] {
    #[inline(always)]
    fn splat(number: f64) -> Self {
        [T::of(number); LANES]
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        from_fn(|at| self[at] + other[at])
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        from_fn(|at| self[at] - other[at])
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        from_fn(|at| self[at] * other[at])
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        from_fn(|at| self[at].mul_add(factor[at], term[at]))
    }

    #[inline(always)]
    fn finite_or_zero(self) -> Self {
        self.map(|number| if number.abs() < T::infinity() { number } else { T::zero() })
    }

    #[inline(always)]
    fn encode(row: [Self; PARTS]) -> Code {
        let larger = |a: T, b: T| if a > b { a } else { b };
        let most = |most: Self, part: &Self| from_fn(|at| larger(part[at].abs(), most[at]));
        let scale =
            row.iter().fold(Self::splat(LEAST_SCALE), most).into_iter().fold(T::zero(), larger);
        // Adding this rounds to a whole number, which is then the sum's lowest bits.
        let shift = T::epsilon().recip() * T::of(1.5);
        let (row, factor) = (row.as_flattened(), T::of((TOP * TOP).into()) / scale);
        let level = |number: T| {
            let root = (number.abs() * factor).sqrt().copysign(number);
            (root + shift).low_bits().wrapping_add(TOP.into())
        };
        let levels = from_fn(|at| (level(row[at]) | level(row[at + PACKED]) << 4) as u8);
        Code::new(levels, f32::of(scale.into()))
    }

    #[inline(always)]
    fn decode(code: &Code, index: usize) -> [Self; 2] {
        let (bytes, unit) = (code.levels[index].map(i32::from), T::of(code.unit().into()));
        let number = |level: i32| {
            let root = T::whole(level - i32::from(TOP));
            root * root.abs() * unit
        };
        [bytes.map(|byte| number(byte & 15)), bytes.map(|byte| number(byte >> 4))]
    }
}

pub(crate) fn encode<T: Real>(v: &[T], bytes: &mut Vec<u8>) {
    for numbers in v.chunks(ROW) {
        let mut row = [[T::zero(); LANES]; PARTS];
        row.as_flattened_mut()[..numbers.len()].copy_from_slice(numbers);
        bytes.extend(bytemuck::bytes_of(&Part::encode(row)));
    }
}

pub(crate) fn decode<T: Real>(bytes: &[u8], v: &mut [T]) {
    for (code, numbers) in bytemuck::cast_slice::<_, Code>(bytes).iter().zip(v.chunks_mut(ROW)) {
        let mut row = [[T::zero(); LANES]; PARTS];
        for index in 0..PARTS / 2 {
            [row[index], row[index + PARTS / 2]] = Part::decode(code, index);
        }
        numbers.copy_from_slice(&row.as_flattened()[..numbers.len()]);
    }
}
