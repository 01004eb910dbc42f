//! Four bits a number, in which drift correction sends its trackers. The numbers must be finite.
//!
//! A *row* of 64 numbers shares a scale, its largest magnitude. A number is sent as the nearest of
//! the levels 0, 1, 4, 9, ... 49, in 49ths of the scale, with its sign. Evenly spaced levels would
//! round to zero whatever is 14 times smaller than the scale; these do so only from 196 times on.
//!
//! Byte i of a row holds numbers i and i + 32. The scale follows, cut short to a bfloat16.

use super::real::Real;

pub(crate) const ROW: usize = 64;
pub(crate) const ROW_LEN: usize = PACKED + 2;
const PACKED: usize = ROW / 2;
/// The root of the highest level.
const TOP: u8 = 7;

#[inline(always)]
pub(crate) fn encode_row<T: Real>(row: &[T; ROW]) -> [u8; ROW_LEN] {
    let (top, least) = (T::of(TOP.into()), T::of(1e-36));
    // Adding this rounds to a whole number, which is then the sum's lowest bits.
    let shift = T::epsilon().recip() * T::of(1.5);
    let larger = |a: T, b: T| if a > b { a } else { b };
    let mut lanes = [least; 8];
    for eight in row.as_chunks::<8>().0 {
        for lane in 0..8 {
            lanes[lane] = larger(eight[lane].abs(), lanes[lane]);
        }
    }
    let scale = lanes.into_iter().fold(least, larger);
    let factor = top * top / scale;
    let level = |number: T| {
        let root = (number.abs() * factor).sqrt().copysign(number);
        (root + shift).low_bits().wrapping_add(TOP.into())
    };
    let mut bytes = [0; ROW_LEN];
    for at in 0..PACKED {
        bytes[at] = (level(row[at]) | level(row[at + PACKED]) << 4) as u8;
    }
    let scale = (f32::of(scale.into()).to_bits() >> 16) as u16;
    bytes[PACKED..].copy_from_slice(&scale.to_ne_bytes());
    bytes
}

#[inline(always)]
pub(crate) fn decode_row<T: Real>(bytes: &[u8; ROW_LEN]) -> [T; ROW] {
    let scale = u32::from(u16::from_ne_bytes([bytes[PACKED], bytes[PACKED + 1]])) << 16;
    let unit = T::of((f32::from_bits(scale) / f32::from(TOP * TOP)).into());
    let number = |level: i32| {
        let root = T::whole(level - i32::from(TOP));
        root * root.abs() * unit
    };
    let mut row = [T::zero(); ROW];
    for at in 0..PACKED {
        let byte = i32::from(bytes[at]);
        (row[at], row[at + PACKED]) = (number(byte & 15), number(byte >> 4));
    }
    row
}

pub(crate) fn encode<T: Real>(v: &[T], bytes: &mut Vec<u8>) {
    for numbers in v.chunks(ROW) {
        let mut row = [T::zero(); ROW];
        row[..numbers.len()].copy_from_slice(numbers);
        bytes.extend(encode_row(&row));
    }
}

pub(crate) fn decode<T: Real>(bytes: &[u8], v: &mut [T]) {
    for (bytes, numbers) in bytes.as_chunks().0.iter().zip(v.chunks_mut(ROW)) {
        numbers.copy_from_slice(&decode_row(bytes)[..numbers.len()]);
    }
}
